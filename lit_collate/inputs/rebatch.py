"""Building a `DetectionBatch` from images and targets that a framework holds in another form."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.fields import SCORED_FLAGS
from lit_collate.structures.geometry import as_size, padding_geometry
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.record import BatchRecords, SampleRecord, plain_id
from lit_collate.structures.types import BoxDict


def batch_of(
    images: Tensor | Sequence[Tensor],
    targets: Sequence[BoxDict],
    records: BatchRecords | None = None,
    normalisation: Normalisation | None = None,
) -> DetectionBatch:
    """Pad images and targets into a batch on their device. Unlabelled images have no targets."""
    sizes = [as_size(tuple(image.shape[-2:])) for image in images]
    canvas = max(height for height, _ in sizes), max(width for _, width in sizes)
    if not isinstance(images, Tensor):
        margins = [(0, canvas[1] - width, 0, canvas[0] - height) for height, width in sizes]
        images = torch.stack([F.pad(image, margin) for image, margin in zip(images, margins)])
    if records is None:
        ids = [plain_id(target.get("image_id")) for target in targets] or [None] * len(sizes)
        records = BatchRecords(
            SampleRecord(image_id, None, bool(targets), padding_geometry(size, canvas))
            for image_id, size in zip(ids, sizes)
        )
    counts = [len(target["boxes"]) for target in targets] or [0] * len(sizes)
    rows = torch.arange(max(1, *counts), device=images.device)
    mask = rows < torch.tensor(counts, device=images.device)[:, None]

    def padded(name: str, fill: Tensor) -> Tensor:
        if targets:
            values = torch.cat([torch.as_tensor(target[name]) for target in targets])
            fill[mask] = values.as_subclass(Tensor).to(fill).reshape(-1, *fill.shape[2:])
        return fill

    def zeros(*trailing: int) -> Tensor:
        return mask.new_zeros((*mask.shape, *trailing), dtype=torch.float32)

    shared = [name for name in SCORED_FLAGS if targets and all(name in one for one in targets)]
    batch = DetectionBatch(
        images,
        padded("boxes", zeros(4)),
        padded("labels", zeros().long() - 1),
        mask,
        extras={name: padded(name, zeros()) for name in shared},
        meta={},
        ids=records.ids,
        original_sizes=torch.tensor([geometry.original for geometry in records.geometries]),
        labelled=torch.full((len(sizes),), bool(targets)),
        changes={},
        origins=records,
    )
    batch.normalisation = normalisation
    return batch
