"""Showing predictions beside the true boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib import pyplot

from fastai_ext.convert import plain, size_of, to_targets
from lit_collate.problems.errors import BatchError
from lit_collate.structures.types import BoxDict
from lit_collate.viz.drawing import MIN_SCORE, draw_grid


def show_results(
    loader: Any,
    batch: Any,
    found: Any,
    max_n: int,
    min_score: float = MIN_SCORE,
    figsize: Any = None,
    **_: Any,
) -> None:
    images = plain(loader.after_batch.decode(batch)[0][:max_n]).cpu()
    if not images.is_floating_point():
        images = images.to(torch.uint8)
    size = size_of(images)
    if not isinstance(found[0], Mapping):
        if len(found) != 2 or any(not torch.is_tensor(part) for part in found):
            raise BatchError(
                "To be shown, predictions must decode to (boxes, labels), like a batch's."
            )
        found = to_targets(found[0], found[1], size)
    truths: Sequence[BoxDict] = [{"boxes": torch.zeros(0, 4)}] * len(images)
    if len(batch) > 2:
        truths = to_targets(batch[1], batch[2], size)
    grid = draw_grid(images, truths, found, list(getattr(loader, "vocab", ())), min_score)
    axes = pyplot.figure(figsize=figsize or (grid.width / 100, grid.height / 100)).add_axes(
        (0, 0, 1, 1)
    )
    axes.imshow(grid)
    axes.set_axis_off()
