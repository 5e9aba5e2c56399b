"""The optimizer and the learning-rate schedule of `DetectionModule`."""

import math

import torch
from torch.optim.lr_scheduler import LambdaLR

from lit_collate.models.adapters.base import DetectorAdapter, traits_of
from lit_collate.problems import INVALID_ARGUMENT

_WARM_UP_SHARE = 0.05
_TRAINED_BACKBONE_SCALE = 0.1


def build_adamw(
    adapter: DetectorAdapter, lr: float, backbone_lr_scale: float | None, weight_decay: float
) -> torch.optim.AdamW:
    *stages, rest = (list(group) for group in adapter.parameter_groups())
    backbone = [parameter for stage in stages for parameter in stage]
    if any(parameter.dtype == torch.float16 for parameter in rest):
        raise INVALID_ARGUMENT.exception(
            "AdamW cannot train float16 weights: its epsilon rounds to 0, and they become NaN. "
            'Use precision="16-mixed" or "bf16-mixed".'
        )
    if backbone_lr_scale is None:
        is_frozen_in_part = not all(parameter.requires_grad for parameter in backbone)
        is_trained = is_frozen_in_part or traits_of(adapter).has_trained_backbone
        backbone_lr_scale = _TRAINED_BACKBONE_SCALE if is_trained else 1.0
    groups = []
    for parameters, group_lr in ((rest, lr), (backbone, lr * backbone_lr_scale)):
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        weights = [parameter for parameter in trained if parameter.ndim > 1]
        biases_and_norms = [parameter for parameter in trained if parameter.ndim <= 1]
        for chosen, decay in ((weights, weight_decay), (biases_and_norms, 0.0)):
            if chosen:
                groups.append({"params": chosen, "lr": group_lr, "weight_decay": decay})
    return torch.optim.AdamW(groups)


def warm_up_and_decay(optimizer: torch.optim.Optimizer, steps: float) -> LambdaLR:
    def share(step: int) -> float:
        if not 0 < steps < math.inf:  # a stream of unknown length
            return min(1.0, (step + 1) / 100)
        decay = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
        return min((step + 1) / (_WARM_UP_SHARE * steps), decay)

    return LambdaLR(optimizer, share)
