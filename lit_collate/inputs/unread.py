"""Noticing boxes that no form has read, in a sample or in a batch."""

import os
from collections.abc import Iterator, Mapping
from numbers import Number

import numpy as np
from PIL import Image
from torch import Tensor

from lit_collate.inputs.annotations import BOXES_NOT_READ
from lit_collate.inputs.batch_view import (
    NOT_CHECKED,
    USE_A_KNOWN_FORM,
    BatchView,
    as_mapping,
    as_plain_tensor,
    boxes_not_checked,
    shape_of,
)
from lit_collate.inputs.key_names import (
    BOX_WORD_IN_BATCH,
    BOX_WORD_IN_SAMPLE,
    CORNER_KEYS,
    MISNAMED_BOX_KEYS,
)
from lit_collate.inputs.key_paths import describe_keys
from lit_collate.inputs.sample_forms import is_records
from lit_collate.problems import Problem, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array
from lit_collate.structures.geometry import Size
from lit_collate.structures.record import SampleRecord

_PLAIN = (str, bytes, Number, np.generic, os.PathLike, type(None))
_MAX_DEPTH_IN_SAMPLE = 3
_MAX_DEPTH, _MAX_ITEMS, _MAX_NAMED = 5, 32, 3
_SMALLEST_IMAGE_SIDE = 16


def note_unread_boxes(target: Mapping[str, object], record: SampleRecord, ref: SampleRef) -> None:
    """Check a sample in which no form found boxes. That is valid if it is not for detection."""
    if misnamed := [key for key in MISNAMED_BOX_KEYS if key in target]:
        raise UNREADABLE_SAMPLE.exception(
            f'{ref} has the key "{misnamed[0]}" but no "boxes". Rename it to "boxes", or pass '
            f'keys={{"boxes": "{misnamed[0]}", "labels": ...}}.',
            ref,
        )
    record.keys_without_boxes = describe_keys(target)
    if path := next(_find_box_like(target), None):
        record.warn(
            BOXES_NOT_READ.warning(
                f"{ref} has what looks like boxes under {path!r}. They are not read as boxes, and "
                "stay unmoved in batch.meta. Say where the boxes and the labels are with "
                'keys={"boxes": ..., "labels": ...}.',
                ref,
                cause="looks like boxes",
            )
        )


def _find_box_like(value: object, path: str = "", depth: int = 0) -> Iterator[str]:
    """The dotted path of each value that looks like boxes."""
    if isinstance(value, Mapping):
        if any(keys <= value.keys() for keys in CORNER_KEYS):
            yield path or ", ".join(map(str, value))
        elif depth < _MAX_DEPTH_IN_SAMPLE:
            for key, part in value.items():
                yield from _find_box_like(part, f"{path}.{key}" if path else str(key), depth + 1)
    elif is_records(value) and len(value):
        yield from _find_box_like(value[0], path, depth)
    elif _looks_like_boxes(value, path):
        yield path


def _looks_like_boxes(value: object, path: str) -> bool:
    """Whether it is rows of four to six numbers, or four numbers under a name for a box."""
    shape = shape_of(value)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "object":
        try:
            shape = as_array(value).shape
        except (TypeError, ValueError):
            return False
    if shape == (4,):
        return BOX_WORD_IN_SAMPLE.search(path) is not None
    return len(shape) == 2 and shape[0] > 0 and shape[1] in (4, 5, 6)


def unread_problems(batch: object, view: BatchView) -> list[Problem]:
    """Warn of the parts of a batch that may be boxes. Class labels, masks, ids and names pass."""
    sizes = {sample.size for sample in view.samples}
    others = [(path, value) for path, value in _parts(batch) if not _is_image_like(value, sizes)]
    unread = [(path, value) for path, value in others if _may_be_boxes(path, value)]
    return [boxes_not_checked(_describe(unread))] if unread else []


def no_images_problem(batch: object) -> Problem:
    """The warning for a batch in which no form found images."""
    parts = list(_parts(batch))
    found = f"so nothing was checked. It is a {type(batch).__name__} that holds {_describe(parts)}"
    if all(_is_plain_data(path, value) for path, value in parts):
        return NOT_CHECKED.warning(
            f"the batch holds no images, {found}. The validator is for batches of images.",
            cause="plain data",
        )
    return NOT_CHECKED.warning(
        f"no images were found in the batch, {found}. {USE_A_KNOWN_FORM}", cause="form"
    )


def are_class_scores(values: object) -> bool:
    """Whether the rows are one-hot or multi-hot, or add up to 1, as after a mixup."""
    scores = as_plain_tensor(values)
    if not isinstance(scores, Tensor) or scores.ndim != 2 or not len(scores):
        return False
    scores = scores.float()
    add_up = ((scores.sum(dim=1) - 1).abs() < 1e-2).all()
    return bool(add_up or ((scores == 0) | (scores == 1)).all())


def _parts(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Each array or other leaf of a nested batch, with its path."""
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


def _may_be_boxes(path: str, value: object) -> bool:
    if BOX_WORD_IN_BATCH.search(path) and value is not None:
        return True
    if not isinstance(value, Tensor | np.ndarray):
        return not isinstance(value, (*_PLAIN, Image.Image))
    return value.ndim >= 2 and value.shape[-1] >= 4 and not are_class_scores(value)


def _is_image_like(value: object, image_sizes: set[Size]) -> bool:
    """Whether it is an image, a mask or a heat map."""
    sides = shape_of(value)[-2:]
    return len(sides) == 2 and (sides in image_sizes or min(sides) >= _SMALLEST_IMAGE_SIDE)


def _is_plain_data(path: str, value: object) -> bool:
    """Whether it is numbers or text that can hold neither an image nor a box."""
    if BOX_WORD_IN_BATCH.search(path):
        return False
    if isinstance(value, Tensor | np.ndarray):
        may_be_image = value.ndim > 3 or (value.ndim == 3 and {1, 3} & set(value.shape[::2]))
        may_be_rows = value.ndim > 1 and 4 <= value.shape[-1] <= 6
        return not may_be_image and not may_be_rows
    return isinstance(value, _PLAIN)


def _describe(parts: list[tuple[str, object]]) -> str:
    described = []
    for path, value in parts[:_MAX_NAMED]:
        kind = shape_of(value) if hasattr(value, "shape") else type(value).__name__
        described.append(f"{path} {kind}".strip())
    if len(parts) > _MAX_NAMED:
        described.append("...")
    return ", ".join(described) or "nothing"
