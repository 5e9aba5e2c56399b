"""Padding the annotations of resized samples into one batch."""

import numpy as np
import torch
from torch import Tensor

from lit_collate.problems.codes import batch_error
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.changes import warn_once
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.sample import Sample, field_rows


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
    records = BatchRecords([sample.record for sample in samples])
    records.skipped = skipped
    warn_once(records, warning_scope)

    mask = _real_rows(samples, max_boxes)
    field_names = dict.fromkeys(name for sample in samples for name in sample.fields)
    meta_names = dict.fromkeys(name for sample in samples for name in sample.meta)
    original_sizes = np.array([geometry.original for geometry in records.geometries], np.int64)
    return DetectionBatch(
        images,
        _pad([sample.boxes for sample in samples] or [np.zeros((0, 4), np.float32)], mask),
        _pad([sample.labels for sample in samples] or [np.zeros(0, np.int64)], mask, fill=-1),
        torch.from_numpy(mask),
        extras={name: _pad(field_rows(samples, name), mask) for name in field_names},
        meta={name: [sample.meta.get(name) for sample in samples] for name in meta_names},
        ids=records.ids,
        original_sizes=torch.from_numpy(original_sizes.reshape(-1, 2)),
        labelled=torch.from_numpy(np.array([record.labelled for record in records], bool)),
        changes=records.changes,
        origins=records,
        warning_scope=warning_scope,
    )


def _real_rows(samples: list[Sample], max_boxes: int | None) -> np.ndarray:
    """The ``(B, M)`` mask of the rows that are not padding."""
    counts = [len(sample.boxes) for sample in samples]
    most = max(counts, default=0)
    if max_boxes is not None and most > max_boxes:
        position = counts.index(most)
        ref = samples[position].ref(position)
        cause = "max_boxes" if samples[position].record.cut_on_purpose is None else "mosaic"
        raise batch_error("not-stackable", cause, ref, count=most, max_boxes=max_boxes)
    return np.arange(max_boxes or max(most, 1)) < np.array(counts)[:, None]


def _pad(rows: list[np.ndarray], mask: np.ndarray, fill: int = 0) -> Tensor:
    values = np.concatenate(rows)
    padded = np.full(mask.shape + values.shape[1:], fill, values.dtype)
    padded[mask] = values
    return torch.from_numpy(padded)
