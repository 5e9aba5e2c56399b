"""Saying what no batch form has read, unless it is plainly no boxes."""

import os
import re
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lit_collate.inputs.batch_view import NOT_CHECKED, BatchView, as_mapping, as_plain_tensor
from lit_collate.problems.codes import Problem, make_problem
from lit_collate.structures.geometry import Size

_BOX_WORD = re.compile("box|(?<![a-z])(rect|roi|[xy]_?(min|1\\b))", re.IGNORECASE)
_PLAIN = (str, bytes, Number, np.generic, os.PathLike, type(None))
_MAX_DEPTH, _MAX_ITEMS, _MAX_NAMED = 5, 32, 3
_SMALLEST_PICTURE = 16


def unread_problems(batch: object, view: BatchView) -> list[Problem]:
    """For a batch with images. Its class labels, masks, ids and names need no checking."""
    sizes = {sample.size for sample in view.samples}
    others = [(path, value) for path, value in _parts(batch) if not _is_picture(value, sizes)]
    unread = [(path, value) for path, value in others if _may_be_boxes(path, value)]
    return (
        [
            NOT_CHECKED.warning(
                f"the images were checked, and no boxes were: {_describe(unread)} could not be read as "
                'boxes. Give batches as (images, targets), with one dict of "boxes" and "labels" per '
                "image, or pass that form to check_batch in your step.",
                cause="part",
            )
        ]
        if unread
        else []
    )


def no_images_problem(batch: object) -> Problem:
    parts = list(_parts(batch))
    is_plain = all(_is_plain_data(path, value) for path, value in parts)
    cause = "plain data" if is_plain else "form"
    return make_problem("not-checked", cause, kind=type(batch).__name__, parts=_describe(parts))


def are_class_scores(values: object) -> bool:
    """One-hot rows, several classes per row, or shares that add up to 1, as after a mixup."""
    scores = as_plain_tensor(values)
    if not isinstance(scores, Tensor) or scores.ndim != 2 or not len(scores):
        return False
    scores = scores.float()
    add_up = ((scores.sum(dim=1) - 1).abs() < 1e-2).all()
    return bool(add_up or ((scores == 0) | (scores == 1)).all())


def _parts(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each array, and each thing that cannot be looked into, with the way to it."""
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        numbers = as_plain_tensor(value) if _starts_with_number(value) else None
        if isinstance(numbers, Tensor):
            yield path, numbers
            return
        for position, part in enumerate(value[:_MAX_ITEMS]):
            yield from _parts(part, f"{path}[{position}]", depth + 1)
    elif (isinstance(value, Mapping) or as_mapping(value)) and depth < _MAX_DEPTH:
        for key, part in as_mapping(value).items():
            yield from _parts(part, f"{path}[{key!r}]", depth + 1)
    else:
        yield path, value


def _starts_with_number(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number)


def _may_be_boxes(path: str, value: Any) -> bool:
    if _BOX_WORD.search(path) and value is not None:
        return True
    if not isinstance(value, Tensor | np.ndarray):
        return not isinstance(value, (*_PLAIN, Image.Image))
    return value.ndim >= 2 and value.shape[-1] >= 4 and not are_class_scores(value)


def _is_picture(value: object, image_sizes: set[Size]) -> bool:
    """An image, a mask or a heat map."""
    sides = tuple(getattr(value, "shape", ()))[-2:]
    return len(sides) == 2 and (sides in image_sizes or min(sides) >= _SMALLEST_PICTURE)


def _is_plain_data(path: str, value: Any) -> bool:
    """Numbers and text, in which neither an image nor a box could be."""
    if _BOX_WORD.search(path):
        return False
    if isinstance(value, Tensor | np.ndarray):
        may_be_image = value.ndim > 3 or (value.ndim == 3 and {1, 3} & set(value.shape[::2]))
        may_be_rows = value.ndim > 1 and 4 <= value.shape[-1] <= 6
        return not may_be_image and not may_be_rows
    return isinstance(value, _PLAIN)


def _describe(parts: list[tuple[str, Any]]) -> str:
    described = []
    for path, value in parts[:_MAX_NAMED]:
        kind = tuple(value.shape) if hasattr(value, "shape") else type(value).__name__
        described.append(f"{path} {kind}".strip())
    if len(parts) > _MAX_NAMED:
        described.append("...")
    return ", ".join(described) or "nothing"
