"""Two FCOS detectors that are small enough to train on a CPU.

Exported learners pickle `Pyramid` and `TinyBody` by this module's path.
"""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork

from lit_collate.problems import INVALID_ARGUMENT, import_extra

_STRIDES = (8, 16, 32)


def memory_format_for(device: torch.device) -> torch.memory_format:
    """Choose channels last, which is faster, except on Apple's GPUs, where BatchNorm crashed."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


class Pyramid(nn.Module):
    """A feature pyramid over a body that returns one map for each of the three strides."""

    def __init__(self, body: nn.Module, channels: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.body, self.out_channels = body, out_channels
        self.fpn = FeaturePyramidNetwork(list(channels), out_channels, norm_layer=group_norm)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body(images.contiguous(memory_format=memory_format_for(images.device)))
        return self.fpn({str(level): values for level, values in enumerate(maps)})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Give moved weights the new device's memory format. This overrides a private method."""

        def move(values: Tensor) -> Tensor:
            moved = fn(values)
            if moved.ndim == 4 and moved.device != values.device:
                return moved.contiguous(memory_format=memory_format_for(moved.device))
            return moved

        return super()._apply(move, recurse)


class TinyBody(nn.Module):
    """A backbone of eight convolutions."""

    channels = (48, 64, 96)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            Conv2dNormActivation(3, 16, stride=2), Conv2dNormActivation(16, 32, stride=2)
        )
        self.stages = nn.ModuleList(
            nn.Sequential(
                Conv2dNormActivation(before, after, stride=2), Conv2dNormActivation(after, after)
            )
            for before, after in zip((32, *self.channels), self.channels)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def fcos_tiny(num_classes: int, pretrained: bool, download: bool) -> FCOS:
    if pretrained:
        raise INVALID_ARGUMENT.exception(
            'fcos_tiny has no pretrained weights. Use "fcos_resnet18" on a CPU.'
        )
    return _fcos(Pyramid(TinyBody(), TinyBody.channels, 64), num_classes)


def fcos_resnet18(num_classes: int, pretrained: bool, download: bool) -> FCOS:
    return _fcos(resnet18_pyramid(96, pretrained, download), num_classes)


def resnet18_pyramid(out_channels: int, pretrained: bool, download: bool) -> Pyramid:
    """If ResNet-18 is pretrained, its BatchNorm and its first stage are frozen."""
    timm = import_extra("timm", "timm")
    body = timm.create_model(
        "resnet18.a1_in1k",
        pretrained=pretrained and download,
        features_only=True,
        out_indices=(2, 3, 4),
    )
    if pretrained:
        timm.layers.freeze_batch_norm_2d(body)
        body.conv1.requires_grad_(False)
        body.layer1.requires_grad_(False)
    return Pyramid(body, body.feature_info.channels(), out_channels)


def group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(16, channels)


def _fcos(backbone: Pyramid, num_classes: int) -> FCOS:
    # FCOS gives a level the objects that reach 4 to 8 anchors from a point. Its usual anchors, as
    # large as the stride, are meant for 800 px; halved, they spread small images over the levels.
    anchors = AnchorGenerator([(stride // 2,) for stride in _STRIDES], [(1.0,)] * len(_STRIDES))
    head = FCOSHead(backbone.out_channels, 1, num_classes, num_convs=1)
    # Boxes start at a likely size; from zero, the first hundreds of steps go into growing them.
    nn.init.constant_(head.regression_head.bbox_reg.bias, 4.0)
    model = FCOS(
        backbone,
        num_classes,
        anchor_generator=anchors,
        head=head,
        center_sampling_radius=3.0,
        score_thresh=0.05,
        nms_thresh=0.5,
        topk_candidates=300,
    )
    return model.to(memory_format=torch.channels_last)
