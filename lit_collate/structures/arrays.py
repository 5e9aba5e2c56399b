"""Turning tensors, lists and pandas' columns into plain arrays of numbers."""

from typing import Any

import numpy as np
from torch import Tensor

from lit_collate.problems import Code, SampleRef

UNREADABLE_SAMPLE = Code(
    "unreadable-sample",
    "error",
    meaning="A sample raises or is in no known form, or a transform cannot handle it.",
    fix="Return `(image, target)` with `boxes` and `labels`, or say where they are with `keys=`.",
)


def as_array(values: Any) -> np.ndarray:
    """An array of whatever type the values have. Raises ValueError for rows of unequal length."""
    if isinstance(values, Tensor):
        values = values if type(values) is Tensor else values.as_subclass(Tensor)
        try:
            return values.numpy()
        except (TypeError, RuntimeError):  # bfloat16, on a device, or part of a graph
            values = values.detach().cpu()
            return (values.float() if values.is_floating_point() else values).numpy()
    if values is None:
        return np.zeros(0)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [as_array(row) for row in values]
    array = np.asarray(values)
    return np.asarray(_unbox(array.tolist())) if array.dtype == object else array


def _unbox(value: Any) -> Any:
    """What an array of objects holds, as nested lists. A missing value becomes NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_unbox(item) for item in value]
    return np.nan if value is None or type(value).__name__ == "NAType" else value


def as_numbers(values: object, name: str, sample: SampleRef) -> np.ndarray:
    try:
        array = as_array(values)
    except ValueError:
        raise UNREADABLE_SAMPLE.exception(
            f"{sample} has {name} in rows of unequal length. Give one row per box.", sample
        ) from None
    if array.dtype.kind in "biuf":
        return array
    if not array.size:
        return np.zeros(0)
    example = array.reshape(-1)[:1].tolist()[0]
    raise UNREADABLE_SAMPLE.exception(
        f"{sample} has {name} that are not numbers, e.g. {example!r}. Convert them to numbers in "
        "the dataset.",
        sample,
    )


def as_names(values: Any) -> list[str] | None:
    """The values as a list of strings; None if they are anything else."""
    if isinstance(values, Tensor):
        return None
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str):
        return [values]
    try:
        names = list(values)
    except TypeError:
        return None
    return names if names and all(isinstance(name, str) for name in names) else None
