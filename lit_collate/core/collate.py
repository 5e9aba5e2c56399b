"""Resizing parsed samples into one padded batch."""

import numpy as np
import torch
from torch import Tensor

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.boxes import box_areas
from lit_collate.core.changes import warn_once
from lit_collate.core.fields import box_field
from lit_collate.core.geometry import Geometry, Mode, Size, padding_geometry, resize_geometry
from lit_collate.core.origin import Origins
from lit_collate.core.pixels import CHANNEL_COUNTS, resize_into
from lit_collate.core.problems import batch_error
from lit_collate.core.sample import Sample
from lit_collate.core.transport import new_images


def resize_samples(samples: list[Sample], size: Size | None, mode: Mode) -> Tensor:
    """The images on one canvas; with no ``size``, padded to the largest. The samples' annotations
    are moved onto it."""
    if size is None:
        canvas = largest_size(samples)
        geometries = [padding_geometry(sample.size, canvas) for sample in samples]
    else:
        canvas = size
        geometries = [resize_geometry(sample.size, canvas, mode) for sample in samples]
    images = _stack_images(samples, geometries, canvas)
    for sample, geometry in zip(samples, geometries):
        sample.apply_geometry(geometry)
    return images


def largest_size(samples: list[Sample]) -> Size:
    heights, widths = zip((1, 1), *(sample.size for sample in samples))
    return max(heights), max(widths)


def pad_samples(
    images: Tensor,
    samples: list[Sample],
    max_boxes: int | None,
    min_box_size: float,
    warning_scope: str | None,
    skipped: int = 0,
) -> DetectionBatch:
    """The batch of these images, from samples whose annotations are on them already."""
    if min_box_size:
        for sample in samples:
            sides = sample.boxes[:, 2:] - sample.boxes[:, :2]
            sample.drop_boxes(sides.min(axis=1) < min_box_size, "small")
    origins = Origins([sample.origin for sample in samples])
    origins.skipped = skipped
    warn_once(origins, warning_scope)

    mask = _real_rows(samples, max_boxes)
    field_names = dict.fromkeys(name for sample in samples for name in sample.fields)
    meta_names = dict.fromkeys(name for sample in samples for name in sample.meta)
    original_sizes = np.array([geometry.original for geometry in origins.geometries], np.int64)
    return DetectionBatch(
        images,
        _pad([sample.boxes for sample in samples] or [np.zeros((0, 4), np.float32)], mask),
        _pad([sample.labels for sample in samples] or [np.zeros(0, np.int64)], mask, fill=-1),
        torch.from_numpy(mask),
        extras={name: _pad(field_rows(samples, name), mask) for name in field_names},
        meta={name: [sample.meta.get(name) for sample in samples] for name in meta_names},
        ids=origins.ids,
        original_sizes=torch.from_numpy(original_sizes.reshape(-1, 2)),
        labelled=torch.from_numpy(np.array([origin.labelled for origin in origins], bool)),
        changes=origins.changes,
        origins=origins,
        warning_scope=warning_scope,
    )


def _stack_images(samples: list[Sample], geometries: list[Geometry], canvas: Size) -> Tensor:
    if not samples:
        return torch.empty((0, 3, *canvas), dtype=torch.uint8)
    unify_images(samples)
    pictures = [sample.image for sample in samples]
    images = new_images((len(samples), pictures[0].shape[0], *canvas), pictures[0].dtype)
    if all(picture.shape[1:] == canvas for picture in pictures) and not any(
        sample.flip_pending or sample.size != canvas or sample.image.requires_grad
        for sample in samples
    ):
        return torch.stack(pictures, out=images)
    for slot, picture, sample, geometry in zip(images.unbind(), pictures, samples, geometries):
        resize_into(slot, picture, geometry, sample.flip_pending)
    return images


def unify_images(samples: list[Sample]) -> None:
    """Give all one dtype and one number of channels. Grey or RGBA beside RGB is converted; any
    other mixture is refused."""
    for sample in samples:
        if sample.image.dtype == torch.float64:  # as from pixels / 255; models take float32
            sample.image = sample.image.float()
    if len({(sample.image.dtype, sample.image.shape[0]) for sample in samples}) == 1:
        return
    first = samples[0].image
    for position, sample in enumerate(samples):
        if sample.image.dtype != first.dtype or len(sample.image) not in CHANNEL_COUNTS:
            kinds = sorted({f"{len(one.image)} channels of {one.image.dtype}" for one in samples})
            raise batch_error(
                "not-stackable", "image kinds", sample.ref(position), kinds=" and ".join(kinds)
            )
    for sample in samples:
        sample.image = sample.image[:3].expand(3, -1, -1)


def _real_rows(samples: list[Sample], max_boxes: int | None) -> np.ndarray:
    """The ``(B, M)`` mask of the rows that are not padding."""
    counts = [len(sample.boxes) for sample in samples]
    most = max(counts, default=0)
    if max_boxes is not None and most > max_boxes:
        position = counts.index(most)
        ref = samples[position].ref(position)
        cause = "max_boxes" if samples[position].origin.cut_on_purpose is None else "mosaic"
        raise batch_error("not-stackable", cause, ref, count=most, max_boxes=max_boxes)
    return np.arange(max_boxes or max(most, 1)) < np.array(counts)[:, None]


def _pad(rows: list[np.ndarray], mask: np.ndarray, fill: int = 0) -> Tensor:
    values = np.concatenate(rows)
    padded = np.full(mask.shape + values.shape[1:], fill, values.dtype)
    padded[mask] = values
    return torch.from_numpy(padded)


def field_rows(samples: list[Sample], name: str, any_shape: bool = False) -> list[np.ndarray]:
    """One field of every sample. Samples with no boxes may lack it, and do not set its dtype."""
    rows: list[np.ndarray] = []
    default = box_field(name).default
    for position, sample in enumerate(samples):
        if not len(sample.boxes):
            continue
        values = sample.fields.get(name)
        if values is None and default is not None:
            values = np.full(len(sample.boxes), default)
        elif values is None and box_field(name).moves == "with box area" and _are_joined(samples):
            values = box_areas(sample.boxes)
        if values is None or (rows and not any_shape and values.shape[1:] != rows[0].shape[1:]):
            found = "none" if values is None else f"rows of shape {values.shape[1:]}"
            ref = sample.ref(position)
            raise batch_error("not-stackable", "field", ref, name=name, found=found)
        rows.append(values)
    return rows or [next(sample.fields[name] for sample in samples if name in sample.fields)]


def _are_joined(samples: list[Sample]) -> bool:
    """Whether they come from several datasets, going by their keys. One dataset that gives areas
    only at times has a fault."""
    keys = {frozenset({*sample.meta, *sample.fields} - {"area"}) for sample in samples}
    return len(keys) > 1
