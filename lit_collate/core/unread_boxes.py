"""Noticing boxes in a sample in which no form found any."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lit_collate.core.numbers import as_array
from lit_collate.core.sample_forms.base import is_records

_BOX_WORD = re.compile("box|rect|roi|coord|bound", re.IGNORECASE)
_CORNER_KEYS = (
    {"xmin", "ymin"},
    {"x_min", "y_min"},
    {"x1", "y1"},
    {"left", "top"},
    {"x", "y", "w"},
)
_MAX_DEPTH = 3


def find_box_like(value: Any, path: str = "", depth: int = 0) -> Iterator[str]:
    """The dotted path of each value that looks like boxes."""
    if isinstance(value, Mapping):
        if any(keys <= value.keys() for keys in _CORNER_KEYS):
            yield path or ", ".join(map(str, value))
        elif depth < _MAX_DEPTH:
            for key, part in value.items():
                yield from find_box_like(part, f"{path}.{key}" if path else str(key), depth + 1)
    elif is_records(value) and len(value):
        yield from find_box_like(value[0], path, depth)
    elif _looks_like_boxes(value, path):
        yield path


def _looks_like_boxes(value: Any, path: str) -> bool:
    """Rows of four numbers, perhaps with a label and a score; or one such row, by its name."""
    shape = getattr(value, "shape", None)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "object":
        try:
            shape = as_array(value).shape
        except (TypeError, ValueError):
            return False
    if shape is None or not 1 <= len(shape) <= 2 or not shape[0]:
        return False
    if len(shape) == 1:
        return shape[0] == 4 and _BOX_WORD.search(path) is not None
    return shape[1] in (4, 5, 6)
