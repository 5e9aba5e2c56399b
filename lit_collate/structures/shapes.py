"""Read the masks, keypoints and corners of a target or a prediction, to check or draw them."""

import numpy as np

from lit_collate.problems import Code
from lit_collate.structures.affine import Size
from lit_collate.structures.arrays import as_array
from lit_collate.structures.fields import HALF, SHAPE_FIELDS, Shapes, box_field
from lit_collate.structures.masks import Mask, mask_rows
from lit_collate.structures.types import BoxDict

FIELD_SHAPE = Code(
    "field-shape",
    "error or warning",
    meaning="Masks, keypoints or corners are in a shape that cannot be checked or drawn.",
    fix="Give masks as `(N, H, W)` at the image's size, keypoints as `(N, K, 3)` and corners as "
    "`(N, 4, 2)`, with one row per box.",
)


def read_shapes(
    found: BoxDict, count: int, size: Size
) -> tuple[Shapes, dict[str, tuple[int, ...]]]:
    """Give the fields that fit ``count`` boxes on an image, and the shape of each of the others.

    Masks may be soft, and may have the shape ``(N, 1, H, W)``, as torchvision predicts them.
    """
    shapes, misfits = {}, {}
    for name in SHAPE_FIELDS:
        if (given := found.get(name)) is None:
            continue
        if _are_encoded_masks(given, count):
            shapes[name] = mask_rows(given)
            continue
        values = _as_numbers(given)
        if not count and not values.size:
            continue
        if values.shape not in _fitting_shapes(name, count, size, values.shape):
            misfits[name] = values.shape
        elif name == "masks":
            shapes[name] = box_field(name).encode(values.reshape(count, *size) > HALF)
        else:
            shapes[name] = values.astype(np.float64)
    return shapes, misfits


def _are_encoded_masks(given: object, count: int) -> bool:
    if isinstance(given, list) or (isinstance(given, np.ndarray) and given.ndim == 1):
        return len(given) == count > 0 and all(isinstance(one, Mask) for one in given)
    return False


def _as_numbers(given: object) -> np.ndarray:
    """Anything but an array of numbers, such as lists of polygons, gets the shape ``()``."""
    try:
        values = as_array(given)
    except ValueError:
        return np.zeros(())
    return values if values.dtype.kind in "biuf" else np.zeros(())


def _fitting_shapes(
    name: str, count: int, size: Size, given: tuple[int, ...]
) -> list[tuple[int, ...]]:
    if name == "masks":
        return [(count, *size), (count, 1, *size)]
    if name == "keypoints":
        return [(count, given[1], 2), (count, given[1], 3)] if len(given) == 3 else []
    return [(count, 4, 2)]


def describe_misfit(name: str, shape: tuple[int, ...], count: int, size: Size) -> str:
    """Say what a field is and what it should be, in words that follow "it has"."""
    wanted = {"masks": (count, *size), "keypoints": f"({count}, K, 3)", "corners": (count, 4, 2)}
    found = f"of shape {shape}" if shape else "that are no array of numbers"
    return f"{name} {found}. Give them as {wanted[name]}, with one row per box."
