"""What both metrics share: collecting every image's boxes, from every rank."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from lit_collate.core.errors import BatchError, check_count
from lit_collate.core.sample import plain_id

Pair = tuple[dict[str, Any], dict[str, Any]]
"""One image's prediction and target, as NumPy arrays."""


class Collector(nn.Module):
    """Keeps predictions and targets until `compute`: a mean of batches' APs is not the mAP."""

    def __init__(self, num_classes: int, first_label: int, sync: bool) -> None:
        super().__init__()
        check_count("num_classes", num_classes)
        self.num_classes, self.first_label, self.sync = num_classes, first_label, sync
        self._pairs: list[Pair] = []

    def update(
        self, preds: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add one dict an image: ``boxes``, ``scores`` and ``labels``; ``boxes`` and ``labels``.

        A target may also hold ``difficult``, ``iscrowd``, ``area`` and ``image_id``.
        """
        if len(preds) != len(targets):
            raise BatchError(f"{len(preds)} predictions for {len(targets)} targets: give one each.")
        for found, target in zip(preds, targets):
            truth = as_arrays(target, ("boxes", "labels", "difficult", "iscrowd", "area"))
            if (highest := truth["labels"].max(initial=0)) >= self.num_classes:
                raise BatchError(
                    f"A target has the label {highest:.0f}, and num_classes={self.num_classes}. "
                    "num_classes counts the background too."
                )
            truth["image_id"] = plain_id(target.get("image_id"))
            self._pairs.append((as_arrays(found, ("boxes", "labels", "scores")), truth))

    def reset(self) -> None:
        self._pairs = []

    def _gathered(self) -> list[Pair]:
        if not (self.sync and distributed.is_available() and distributed.is_initialized()):
            return self._pairs
        shards: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(shards, self._pairs)
        return [pair for shard in shards for pair in shard]


def as_arrays(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    arrays = {}
    for name in names:
        if name in values:
            value = values[name]
            value = value.detach().cpu().double().numpy() if torch.is_tensor(value) else value
            arrays[name] = np.array(value, np.float64).reshape((-1, 4) if name == "boxes" else -1)
    return arrays
