"""The two calls that both hosts make to a torchvision detector."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_MODEL_FIELDS = ("boxes", "labels", "masks", "keypoints")


def losses(
    model: nn.Module, images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]]
) -> dict[str, Tensor]:
    """A detector's losses by name. Crowd regions are no training targets."""
    kept = []
    for target in targets:
        rows = target["iscrowd"] == 0 if "iscrowd" in target else slice(None)
        kept.append({name: target[name][rows] for name in _MODEL_FIELDS if name in target})
    return model(list(images), kept)


def detect(
    model: nn.Module, images: Sequence[Tensor], first_label: int = 1
) -> list[dict[str, Tensor]]:
    """Detections in the images' own pixels, less the background that RetinaNet and FCOS score."""
    if not len(images):
        return []
    dtype = images[0].dtype
    # torchvision's NMS has no half-precision kernel on a CPU; under autocast it runs in float32.
    with torch.autocast(images[0].device.type, dtype) if dtype.itemsize == 2 else nullcontext():
        found = model(list(images))
    real = [one["labels"] >= first_label for one in found]
    return [{name: values[rows] for name, values in one.items()} for one, rows in zip(found, real)]
