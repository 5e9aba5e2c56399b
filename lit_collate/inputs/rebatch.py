"""Building a `DetectionBatch` from images and targets that a framework holds in another form."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lit_collate.structures.arrays import as_array
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.devices import to_cpu
from lit_collate.structures.fields import BOX_FIELDS, USERS_OWN, box_field
from lit_collate.structures.geometry import Size, as_size, padding_geometry
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.record import BatchRecords, SampleRecord, plain_id
from lit_collate.structures.types import BoxDict

_OWN_ATTRIBUTES = ("boxes", "labels", "image_id")


def batch_of(
    images: Tensor | Sequence[Tensor],
    targets: Sequence[BoxDict],
    records: BatchRecords | None = None,
    normalisation: Normalisation | None = None,
) -> DetectionBatch:
    """Pad images and targets into a batch on their device. Unlabelled images have no targets."""
    targets = to_cpu(targets)
    sizes = [as_size(tuple(image.shape[-2:])) for image in images]
    canvas = max(height for height, _ in sizes), max(width for _, width in sizes)
    if not isinstance(images, Tensor):
        images = torch.stack([_on_canvas(image, canvas) for image in images])
    if records is None:
        ids = [plain_id(target.get("image_id")) for target in targets] or [None] * len(sizes)
        records = BatchRecords(
            SampleRecord(image_id, None, bool(targets), padding_geometry(size, canvas))
            for image_id, size in zip(ids, sizes)
        )
    counts = [len(target["boxes"]) for target in targets] or [0] * len(sizes)
    real = np.arange(max(1, *counts)) < np.array(counts)[:, None]

    def padded(name: str, dtype: type[np.generic], *row: int, fill: int = 0) -> Tensor:
        parts = [as_array(target[name]).reshape(-1, *row) for target in targets]
        rows = np.concatenate([np.zeros((0, *row)), *parts]).astype(dtype)
        return torch.from_numpy(USERS_OWN.pad(rows, real, canvas, fill))

    names = dict.fromkeys(key for one in targets for key in one if key not in _OWN_ATTRIBUTES)
    fields = [name for name in names if _is_per_box(name, targets, records[0].field_names)]
    batch = DetectionBatch(
        images,
        padded("boxes", np.float32, 4),
        padded("labels", np.int64, fill=-1),
        torch.from_numpy(real),
        extras={name: _joined_rows(name, targets, canvas) for name in fields},
        meta={name: [one.get(name) for one in targets] for name in names if name not in fields},
        ids=records.ids,
        original_sizes=torch.tensor([geometry.original for geometry in records.geometries]),
        labelled=torch.full((len(sizes),), bool(targets)),
        changes={},
        origins=records,
    )
    batch.normalisation = normalisation
    return batch.to(images.device)


def _on_canvas(pixels: Tensor, canvas: Size) -> Tensor:
    return F.pad(pixels, (0, canvas[1] - pixels.shape[-1], 0, canvas[0] - pixels.shape[-2]))


def _is_per_box(name: str, targets: Sequence[BoxDict], collated: Sequence[str] | None) -> bool:
    """Whether a key has one row per box. Our collate has said which keys may."""
    if collated is not None and name not in (*collated, *BOX_FIELDS):
        return False
    row_shapes = set()
    for target in _with_rows(name, targets):
        values = target.get(name)
        shape = values.shape if isinstance(values, Tensor | np.ndarray) else ()
        if shape[:1] != (len(target["boxes"]),):
            return False
        shape = target[name].shape[1:]
        row_shapes.add(shape[:-2] if name == "masks" else shape)
    return len(row_shapes) == 1


def _with_rows(name: str, targets: Sequence[BoxDict]) -> list[BoxDict]:
    """A target with no boxes may lack a field, or give it any shape."""
    filled = [target for target in targets if len(target["boxes"])]
    return filled or [next(target for target in targets if name in target)]


def _joined_rows(name: str, targets: Sequence[BoxDict], canvas: Size) -> np.ndarray:
    parts = [target[name] for target in _with_rows(name, targets)]
    if name == "masks":
        parts = [
            _on_canvas(torch.as_tensor(masks), canvas) for masks in parts if len(masks)
        ] or parts
    return np.concatenate([box_field(name).encode(as_array(part)) for part in parts])
