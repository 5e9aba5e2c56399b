"""Naming what loses or spoils boxes under fastai's own ``BBoxBlock``.

That block drops every box with no area in view just before it pads, and says nothing. So a few
items go through the transforms one by one, and their boxes are counted after each.
"""

import contextlib
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from fastai.vision.augment import AffineCoordTfm, RandomResizedCropGPU
from fastai.vision.core import PointScaler, TensorBBox
from torch import Tensor

from fastai_ext.batches import plain, size_of, to_unit
from fastai_ext.loader import DetectionDL
from lit_collate.checks.reloading import Reloader, with_reloader
from lit_collate.checks.rules import BOXES_LOST
from lit_collate.problems.codes import Problem
from lit_collate.problems.messages import plural
from lit_collate.structures.box_problems import FORMAT_CAUSES

_MAX_ITEMS, _MAX_SECONDS = 48, 0.3
_ENOUGH_TO_TELL = 3
_LEAST_SHARE = 0.2
"""A crop that loses fewer boxes is an ordinary augmentation."""
_WAYS = {
    "inverted": ("it swaps their corners", "Use SafeBBoxBlock, under which it is right."),
    "given": (
        "the getter gives them outside their image, or with no area",
        "Give x1, y1, x2, y2 in the pixels of the image as it is opened.",
    ),
    "cut": (
        "it moves them out of the image or removes them",
        "If it flips or turns them, use SafeBBoxBlock. If it crops, crop less.",
    ),
}
_BATCH_TRANSFORMS = (
    "BBoxBlock does not clip or reorder boxes after {names} in batch_tfms. Use SafeBBoxBlock."
)
_FORMAT = (
    "BBoxBlock takes x1, y1, x2, y2 in pixels. Convert them in the getter, or use SafeBBoxBlock "
    "and pass their box_format to dataloaders."
)


def has_stock_block(loader: Any) -> bool:
    steps = getattr(getattr(loader, "after_item", None), "fs", ())
    return not isinstance(loader, DetectionDL) and any(isinstance(t, PointScaler) for t in steps)


def with_stock_cause(problem: Problem, loader: Any) -> Problem:
    """The general advice does not suit that block, which converts and clips nothing."""
    moving = (AffineCoordTfm, RandomResizedCropGPU)
    names = [type(tfm).__name__ for tfm in loader.after_batch.fs if isinstance(tfm, moving)]
    if problem.code not in ("box-outside", "box-inverted", "box-shape", "box-normalised"):
        return problem
    if names:
        fix = _BATCH_TRANSFORMS.format(names=", ".join(names))
    elif problem.cause in FORMAT_CAUSES:
        fix = _FORMAT
    else:
        return problem
    found = problem.message.partition("\n")[0]
    return replace(problem, message=f"{found}\n{fix}")


def lost_box_problems(loader: Any) -> list[Problem]:
    lost, total, images = with_reloader(loader, None, partial(_trace_some, loader)) or (
        Counter(),
        0,
        0,
    )
    for (name, way), count in lost.most_common():
        if way == "inverted" or count >= max(_ENOUGH_TO_TELL, _LEAST_SHARE * total):
            how, fix = _WAYS[way]
            return [
                BOXES_LOST.warning(
                    f"{name} loses {count} of {total} boxes in {plural(images, 'image')}: {how}, and "
                    f"BBoxBlock then drops them in silence. {fix}"
                )
            ]
    return []


def _trace_some(loader: Any, reloader: Reloader) -> tuple[Counter[tuple[str, str]], int, int]:
    """What was lost, by its cause, and of how many boxes in how many images."""
    lost: Counter[tuple[str, str]] = Counter()
    total = images = 0
    reloader.allow(_MAX_SECONDS)
    for position in reloader.spread(_MAX_ITEMS):
        if not reloader.has_time:
            break
        with contextlib.suppress(Exception):  # the loader raises it when it gets there
            total += _trace(loader, position, lost)
            images += 1
    return lost, total, images


def _trace(loader: Any, position: int, lost: Counter[tuple[str, str]]) -> int:
    """Add what each transform loses of one item's boxes, and return how many there were."""
    item, is_scaled = loader.create_item(position), False
    first = len(next(part for part in item if isinstance(part, TensorBBox)))
    kept, inverted = _count(item, is_scaled)
    lost["The block", "given"] += first - kept
    for tfm in loader.after_item.fs:
        item = tfm(item, split_idx=loader.after_item.split_idx)
        is_scaled = is_scaled or isinstance(tfm, PointScaler)
        now_kept, now_inverted = _count(item, is_scaled)
        if now_kept < kept:
            name = type(tfm).__name__ if type(tfm).__name__ != "Transform" else tfm.name
            lost[name, "inverted" if now_inverted > inverted else "cut"] += kept - now_kept
        kept, inverted = now_kept, now_inverted
    return first


def _count(item: Any, is_scaled: bool) -> tuple[int, int]:
    """The boxes that fastai would keep, and those whose corners are swapped on one axis."""
    boxes = next(part for part in item if isinstance(part, TensorBBox))
    corners = plain(boxes if is_scaled else to_unit(boxes, size_of(item[0])))
    return int((_areas(corners.clamp(-1, 1)) > 0).sum()), int((_areas(corners) < 0).sum())


def _areas(corners: Tensor) -> Tensor:
    return (corners[:, 2:] - corners[:, :2]).prod(dim=1)
