"""Reading masks in COCO's forms, and finding the boxes of objects that come only as shapes."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from lit_collate.inputs.key_names import MISNAMED_BOX_KEYS
from lit_collate.io.formats.coco_shapes import read_segmentation
from lit_collate.io.index.shapes import bad_shape
from lit_collate.problems import DatasetError, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array, as_numbers
from lit_collate.structures.geometry import Size
from lit_collate.structures.masks import Mask, Patch, Polygons, mask_rows

_FARTHEST = 10
"""In sides of the image. Filling a polygon takes as long as its outline is."""


def are_rotated(boxes: Any) -> bool:
    """Whether they are torchvision's ``BoundingBoxes`` in a rotated format."""
    return hasattr(boxes, "canvas_size") and boxes.shape[-1] > 4


def rotated_corners(boxes: Any) -> np.ndarray:
    """Convert rotated ``BoundingBoxes`` to ``(N, 4, 2)``."""
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    numbers = convert_bounding_box_format(
        boxes.data.float(), old_format=boxes.format, new_format=type(boxes.format).XYXYXYXY
    )
    return as_array(numbers).reshape(-1, 4, 2)


def boxes_of_shapes(target: Mapping[str, Any], size: Size, ref: SampleRef) -> np.ndarray | None:
    """The boxes around the corners or masks of a target that has labels. None if it has neither."""
    if "labels" not in target or not target.keys().isdisjoint(MISNAMED_BOX_KEYS):
        return None
    if (given := target.get("corners")) is not None:
        corners = as_numbers(given, "corners", ref)
        if corners.size and corners.shape[-2:] != (4, 2):
            raise corners_error(corners.shape, ref)
        corners = corners.reshape(-1, 4, 2)
        return np.hstack([corners.min(axis=1), corners.max(axis=1)])
    if (given := target.get("masks")) is None:
        return None
    if (masks := coco_masks(given, size, ref)) is None:
        pixels = as_numbers(given, "masks", ref)
        if pixels.size and pixels.shape[-2:] != size:
            raise masks_error(pixels.shape, size, ref)
        masks = mask_rows(map(Patch.of, pixels.reshape(-1, *size)))
    return np.reshape([mask.extent for mask in masks], (-1, 4))


def corners_error(shape: tuple[int, ...], ref: SampleRef) -> Exception:
    return UNREADABLE_SAMPLE.exception(
        f"{ref} has corners of shape {shape}. Give (N, 4, 2), in order round each box.", ref
    )


def masks_error(shape: tuple[int, ...], size: Size, ref: SampleRef) -> Exception:
    return UNREADABLE_SAMPLE.exception(
        f"{ref} has masks of shape {shape} and an image of {size}. Give (N, H, W) at the size of "
        "the image, or COCO's polygons or RLE for each object.",
        ref,
    )


def coco_masks(given: object, size: Size, ref: SampleRef) -> np.ndarray | None:
    """Read a list with each object's ``segmentation``. None for masks that are given as pixels."""
    if not isinstance(given, list | tuple) or not given or _are_pixels(given[0], size):
        return None
    try:
        return mask_rows(_coco_mask(segmentation, size) for segmentation in given)
    except (KeyError, TypeError, ValueError) as error:
        cause = error.reason if isinstance(error, DatasetError) else f"{error}."
        raise UNREADABLE_SAMPLE.exception(
            f"{ref} has masks that cannot be read: {cause} Give each object pixels, polygons as "
            f"[[x, y, x, y, ...], ...], or RLE, for an image of {size}.",
            ref,
        ) from None


def _are_pixels(mask: object, size: Size) -> bool:
    """Whether it is an array, or the lists of a mask's rows, or one such row."""
    if not isinstance(mask, list | tuple):
        return hasattr(mask, "shape")
    return bool(mask) and (not np.ndim(mask[0]) or (len(mask), len(mask[0])) == size)


def _as_json(value: object) -> object:
    return value.decode() if isinstance(value, bytes) else as_array(value).tolist()


def _coco_mask(segmentation: Any, size: Size) -> Mask:
    if isinstance(segmentation, Mapping):
        rle = json.dumps(dict(segmentation), default=_as_json)
        runs = read_segmentation(msgspec.Raw(rle.encode()), origin=0).run_lengths
        if runs is None or runs.size != size:
            raise bad_shape(f"an RLE has the size {segmentation['size']}")
        return runs
    if not segmentation:
        raise bad_shape("an object has no segmentation")
    parts = [np.asarray(part, np.float64).reshape(-1, 2) for part in segmentation]
    if not all(len(part) and (abs(part) < _FARTHEST * max(size)).all() for part in parts):
        raise bad_shape("a polygon is empty, or far outside the image")
    return Polygons(size, parts)
