"""Find the transform that loses or spoils boxes under fastai's own ``BBoxBlock``.

That block drops every box with no area in view just before it pads, and says nothing. So a few
items go through the transforms one by one, and their boxes are counted after each.
"""

import contextlib
from collections import Counter
from dataclasses import replace
from functools import partial

from fastai.data.core import TfmdDL
from fastai.vision.augment import AffineCoordTfm, RandomResizedCropGPU
from fastai.vision.core import PointScaler, TensorBBox
from torch import Tensor

from fastai_ext.batches import Item, plain, size_of, to_unit, transforms_of
from fastai_ext.loader import DetectionDL
from lit_collate.checks.reloading import Reloader, with_reloader
from lit_collate.checks.rules import BOXES_LOST
from lit_collate.problems import Problem, plural
from lit_collate.structures.box_problems import FORMAT_CAUSES

_MAX_ITEMS, _MAX_SECONDS = 48, 0.3
_ENOUGH_TO_TELL = 3
_LEAST_SHARE = 0.2
_CAUSES_AND_FIXES = {
    "inverted": ("it swaps their corners", "Use SafeBBoxBlock, under which it is right."),
    "given": (
        "the getter gives them outside their image, or with no area",
        "Give x1, y1, x2, y2 in the pixels of the image as it is opened.",
    ),
    "cut": (
        "it moves them out of the image",
        "Use SafeBBoxBlock, which gives it boxes in -1..1.",
    ),
}
_BATCH_TRANSFORMS_FIX = (
    "BBoxBlock does not clip or reorder boxes after {names} in batch_tfms. Use SafeBBoxBlock."
)
_FORMAT_FIX = (
    "BBoxBlock takes x1, y1, x2, y2 in pixels. Convert them in the getter, or use SafeBBoxBlock "
    "and pass their box_format to dataloaders."
)


def has_bbox_block(loader: TfmdDL) -> bool:
    steps = transforms_of(loader, "after_item")
    return not isinstance(loader, DetectionDL) and any(isinstance(t, PointScaler) for t in steps)


def with_bbox_block_fix(problem: Problem, loader: TfmdDL) -> Problem:
    """Replace a problem's general advice with the one for that block, which clips nothing."""
    moving = (AffineCoordTfm, RandomResizedCropGPU)
    names = [type(tfm).__name__ for tfm in loader.after_batch.fs if isinstance(tfm, moving)]
    if problem.code not in ("box-outside", "box-inverted", "box-shape", "box-normalised"):
        return problem
    if names:
        fix = _BATCH_TRANSFORMS_FIX.format(names=", ".join(names))
    elif problem.cause in FORMAT_CAUSES:
        fix = _FORMAT_FIX
    else:
        return problem
    found = problem.message.partition("\n")[0]
    return replace(problem, message=f"{found}\n{fix}")


def lost_box_problems(loader: TfmdDL) -> list[Problem]:
    """An error for the transform that loses the most boxes, if it loses enough to matter."""
    if (traced := with_reloader(loader, None, partial(_trace_some, loader))) is None:
        return []
    lost, total, images = traced
    for (name, kind), count in lost.most_common():
        if kind == "inverted" or count >= max(_ENOUGH_TO_TELL, _LEAST_SHARE * total):
            cause, fix = _CAUSES_AND_FIXES[kind]
            message = (
                f"{name} loses {count} of {total} boxes in {plural(images, 'image')}: {cause}, and "
                f"BBoxBlock then drops them in silence. {fix}"
            )
            return [BOXES_LOST.error(message)]
    return []


def _trace_some(loader: TfmdDL, reloader: Reloader) -> tuple[Counter[tuple[str, str]], int, int]:
    """Count the lost boxes by transform and cause. Also count all boxes, and the images."""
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


def _trace(loader: TfmdDL, position: int, lost: Counter[tuple[str, str]]) -> int:
    """Add what each transform loses of one item's boxes, and return how many there were."""
    item, is_scaled = loader.create_item(position), False
    first = len(next(part for part in item if isinstance(part, TensorBBox)))
    kept, inverted = _count(item, is_scaled)
    lost["The block", "given"] += first - kept
    for tfm in loader.after_item.fs:
        size, rows = size_of(item[0]), len(item[1])
        item = tfm(item, split_idx=loader.after_item.split_idx)
        is_scaled = is_scaled or isinstance(tfm, PointScaler)
        now_kept, now_inverted = _count(item, is_scaled)
        # A crop or a filter loses boxes on purpose. fastai's own need them scaled for that.
        is_meant = size_of(item[0]) != size or len(item[1]) < rows
        is_meant &= is_scaled or not type(tfm).__module__.startswith("fastai.")
        if now_kept < kept and (now_inverted > inverted or not is_meant):
            name = type(tfm).__name__ if type(tfm).__name__ != "Transform" else tfm.name
            lost[name, "inverted" if now_inverted > inverted else "cut"] += kept - now_kept
        kept, inverted = now_kept, now_inverted
    return first


def _count(item: Item, is_scaled: bool) -> tuple[int, int]:
    """Count the boxes that fastai would keep, and those whose corners are swapped on one axis."""
    boxes = next(part for part in item if isinstance(part, TensorBBox))
    corners = plain(boxes if is_scaled else to_unit(boxes, size_of(item[0])))
    return int((_areas(corners.clamp(-1, 1)) > 0).sum()), int((_areas(corners) < 0).sum())


def _areas(corners: Tensor) -> Tensor:
    return (corners[:, 2:] - corners[:, :2]).prod(dim=1)
