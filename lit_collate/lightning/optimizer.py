"""The optimizer and the learning-rate schedule of `DetectionModule`."""

import math
from collections.abc import Iterable

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from lit_collate.lightning.lightning_private import Checkpoint, set_hyperparameters
from lit_collate.lightning.recorded_module import RecordedModule
from lit_collate.models.adapters.base import DetectorAdapter, traits_of
from lit_collate.problems import INVALID_ARGUMENT

_WARM_UP_SHARE = 0.05
_TRAINED_BACKBONE_SCALE = 0.1
_SETTINGS = ("lr", "backbone_lr_scale", "weight_decay")


def decayed_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that get weight decay: all but biases and those of norm layers.

    FSDP makes every parameter flat. After that, only the weights of known layers are found.
    """
    layers = (
        one for one in model.modules() if isinstance(one, nn.Conv2d | nn.Linear | nn.Embedding)
    )
    named = (pair for layer in layers for pair in layer.named_parameters(recurse=False))
    weights = [parameter for name, parameter in named if name == "weight"]
    return weights + [parameter for parameter in model.parameters() if parameter.ndim > 1]


def build_adamw(
    adapter: DetectorAdapter,
    lr: float,
    backbone_lr_scale: float | None,
    weight_decay: float,
    decayed: Iterable[nn.Parameter],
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
    groups, decayed = [], set(decayed)
    for parameters, group_lr in ((rest, lr), (backbone, lr * backbone_lr_scale)):
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        weights = [parameter for parameter in trained if parameter in decayed]
        biases_and_norms = [parameter for parameter in trained if parameter not in decayed]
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


class OptimizerSettings(Callback):
    """Keeps a module's ``lr`` and its ``hparams`` true to the optimizer that is in use.

    Lightning restores the optimizer of a resumed run, whatever the module was given.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule):
            values = {name: getattr(pl_module, name) for name in _SETTINGS}
            plain = {name: one if one is None else float(one) for name, one in values.items()}
            set_hyperparameters(pl_module, plain)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        # The Tuner restores a checkpoint of step 0, around the lr that it finds.
        is_resumed = trainer.state.fn == "fit" and checkpoint.get("global_step")
        if not is_resumed or not isinstance(pl_module, RecordedModule):
            return
        saved = checkpoint.get(pl_module.CHECKPOINT_HYPER_PARAMS_KEY, {})
        for name in _SETTINGS:
            if name in saved and saved[name] != (given := getattr(pl_module, name)):
                setattr(pl_module, name, saved[name])
                set_hyperparameters(pl_module, {name: saved[name]})
                rank_zero_info(
                    f"The run goes on with its own {name}={saved[name]}, not {given}. To change "
                    f"it, start a new fit from load_from_checkpoint(path, {name}={given})."
                )
        if trainer.strategy.restore_checkpoint_after_setup and trainer.enable_autolog_hparams:
            for logger in trainer.loggers:  # they have had the hparams already
                logger.log_hyperparams(dict(pl_module.hparams_initial))
