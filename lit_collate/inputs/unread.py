"""Noticing boxes that no form has read, in a sample or in a batch."""

import os
import re
from collections.abc import Iterator, Mapping, Sized
from numbers import Number
from typing import Any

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
from lit_collate.structures.boxes import classify_boxes, look_normalised, to_xyxy
from lit_collate.structures.geometry import Size
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import BOX_FORMATS

_PLAIN = (str, bytes, Number, np.generic, os.PathLike, type(None))
_MAX_DEPTH_IN_SAMPLE = 3
_MAX_DEPTH, _MAX_ITEMS, _MAX_NAMED = 5, 32, 3
_SMALLEST_IMAGE_SIDE = 16
_COORDINATES_IN_TEXT = re.compile(r"(?:\b\d+(?:\.\d+)?[\s,;]+){3}\d|<xmin>")


def note_unread_boxes(target: Mapping[str, object], record: SampleRecord, ref: SampleRef) -> None:
    """Check a sample in which no form found boxes. That is valid if it is not for detection."""
    if misnamed := [key for key in MISNAMED_BOX_KEYS if key in target]:
        raise UNREADABLE_SAMPLE.exception(
            f'{ref} has the key "{misnamed[0]}" but no "boxes". Rename it to "boxes", or pass '
            f'keys={{"boxes": "{misnamed[0]}", "labels": ...}}.',
            ref,
        )
    record.keys_without_boxes = describe_keys(target)


def has_place_for_boxes(record: SampleRecord) -> bool:
    return record.labelled and record.keys_without_boxes is None


def unread_boxes_problem(
    sample: Sample, position: int | None, is_detection: bool = False
) -> Problem | None:
    """The error for a sample that has no key for boxes, and holds what looks like boxes.

    Where the task ``is_detection``, polygons and coordinates in text count too.
    """
    if not sample.record.keys_without_boxes:
        return None
    size = sample.record.geometry.original if sample.record.geometry else sample.size
    for path, value in _values(sample.meta):
        if _looks_like_boxes(value, path, size) or (is_detection and _is_outline(value, size)):
            break
    else:
        return None
    ref = sample.ref(position)
    return BOXES_NOT_READ.error(
        f"{ref} has what looks like objects under {path!r}. They are not read, so the image would "
        f"count as background. Its keys are {sample.record.keys_without_boxes}. Say where the "
        'boxes and the labels are with keys={"boxes": ..., "labels": ...}. If they are no boxes, '
        'give the sample a dict with "boxes": [].',
        ref,
    )


def _values(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Each value in a target, with its dotted path. A list of records is known by its first."""
    is_list = isinstance(value, list | tuple) or is_records(value)
    if is_list and len(value) and _fields_of(value[0]):
        value = value[0]
    fields = _fields_of(value)
    yield path or ", ".join(map(str, fields)), value
    if depth < _MAX_DEPTH_IN_SAMPLE:
        for key, part in fields.items():
            yield from _values(part, f"{path}.{key}" if path else str(key), depth + 1)


def _fields_of(value: object) -> Mapping[str, object]:
    """The parts of a dict, a named tuple or a dataclass. Empty for anything else."""
    return value._asdict() if hasattr(value, "_asdict") else as_mapping(value)


def _looks_like_boxes(value: object, path: str, size: Size) -> bool:
    """Whether it has keys for corners, or is rows that have a name for boxes or fit as boxes."""
    if fields := _fields_of(value):
        return any(keys <= fields.keys() for keys in CORNER_KEYS)
    if not isinstance(value, list | tuple) and not shape_of(value):
        return False
    try:
        rows = as_array(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    is_named = BOX_WORD_IN_SAMPLE.search(path) is not None
    if rows.shape == (4,):
        return is_named
    if rows.ndim != 2 or not len(rows) or rows.shape[1] not in (4, 5, 6) or rows.shape == size:
        return False
    fours = (rows[:, start : start + 4] for start in range(rows.shape[1] - 3))
    return is_named or any(_fit_as_boxes(numbers, size) for numbers in fours)


def _fit_as_boxes(values: np.ndarray, size: Size) -> bool:
    """Whether most rows are valid boxes of the image in one of the formats."""
    try:
        numbers = values.astype(np.float64)
    except (TypeError, ValueError):
        return False
    is_unit = look_normalised(numbers, size)
    readings = (to_xyxy(numbers, one, size) for one in BOX_FORMATS if one.endswith("n") == is_unit)
    return any((classify_boxes(boxes, size, slack=1) == 0).mean() > 0.5 for boxes in readings)


def _is_outline(value: Any, size: Size, is_listed: bool = False) -> bool:
    """Whether it is a polygon in the image, or coordinates as text, or a list that starts so."""
    if isinstance(value, str):
        return _COORDINATES_IN_TEXT.search(value) is not None
    shape = shape_of(value)
    if not (isinstance(value, list | tuple) or shape) or not len(value) or shape[-2:] == size:
        return False
    first = value[0] if isinstance(value, list | tuple | np.ndarray | Tensor) else None
    is_flat = isinstance(first, Number) or len(shape) == 1
    is_points = not is_flat and isinstance(first, Sized) and len(first) == 2 and len(value) >= 3
    if not (is_points or (is_flat and is_listed)):
        return _is_outline(first, size, is_listed=True)
    try:
        points = as_array(value).astype(np.float64).reshape(-1, 2)
    except (TypeError, ValueError):
        return False
    return len(points) >= 3 and bool(((points >= 0) & (points <= size[::-1])).all())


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
