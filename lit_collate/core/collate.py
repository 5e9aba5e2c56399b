"""The padded collate."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.boxes import BOX_FORMATS
from lit_collate.core.changes import announce
from lit_collate.core.errors import BatchError, check_choice, check_count
from lit_collate.core.forms import as_sample
from lit_collate.core.geometry import MODES, Geometry, Mode, SizeLike, as_size, fit, unscaled
from lit_collate.core.pixels import CHANNEL_COUNTS, paint
from lit_collate.core.sample import Sample, sample_name
from lit_collate.core.transport import new_images

OUTPUTS = ("padded", "torchvision")


class DetectionCollate:
    """A configurable, picklable ``collate_fn`` for images with any number of boxes.

    A sample is ``(image, target_dict)``, ``(image, boxes, labels)``, a dict with an ``image`` key,
    ``(image, anything_else)`` or a bare image.

    Args:
        size: resize every image to this; None pads them to the largest in the batch.
        mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
        max_boxes: pad to exactly this many rows, for fixed shapes. More boxes raise.
        box_format: ``xyxy``, ``xywh`` or ``cxcywh``, with a trailing ``n`` for 0..1.
        on_bad_box: ``"raise"`` or ``"drop"``, for non-finite, inverted or wholly outside boxes.
            Either way a box that pokes out is clipped, and one of zero area is dropped.
        per_box: the names of your own per-box fields.
        output: ``"padded"`` for a `DetectionBatch`, ``"torchvision"`` for ``(images, targets)``.
        min_box_size: drop boxes with a side under this many pixels after the resize.

    Example:
        >>> samples = [(torch.zeros(3, 40, 80), [[0, 0, 40, 20]], [1]), torch.zeros(3, 9, 9)]
        >>> DetectionCollate(size=32)(samples).boxes[:, 0]
        tensor([[ 0.,  0., 16.,  8.],
                [ 0.,  0.,  0.,  0.]])
    """

    def __init__(
        self,
        size: SizeLike | None = None,
        mode: Mode = "letterbox",
        max_boxes: int | None = None,
        box_format: str = "xyxy",
        on_bad_box: str = "raise",
        per_box: Sequence[str] = (),
        output: str = "padded",
        *,
        min_box_size: float = 0.0,
    ) -> None:
        check_choice("mode", mode, MODES)
        check_count("max_boxes", max_boxes)
        check_choice("box_format", box_format, BOX_FORMATS)
        check_choice("on_bad_box", on_bad_box, ("raise", "drop"))
        check_choice("output", output, OUTPUTS)
        self.size = None if size is None else as_size(size)
        self.mode, self.max_boxes, self.min_box_size = mode, max_boxes, min_box_size
        self.box_format, self.on_bad_box, self.output = box_format, on_bad_box, output
        self.per_box = (per_box,) if isinstance(per_box, str) else tuple(per_box)
        self._speaker: str | None = uuid.uuid4().hex

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch = self.pad([self.parse(raw, position) for position, raw in enumerate(samples)])
        if self.output == "padded":
            return batch
        return batch.to_torchvision() if get_worker_info() is None else _ConvertsOnArrival(batch)

    def parse(self, raw: Any, position: int | None = None) -> Sample:
        """Read one sample and apply the rules for a valid box."""
        sample = as_sample(raw, self.box_format, self.per_box, position)
        sample.clean(self.on_bad_box, position)
        return sample

    def pad(self, samples: list[Sample]) -> DetectionBatch:
        """Resize parsed samples into one batch. The samples are used up."""
        heights, widths = zip((1, 1), *(sample.size for sample in samples))
        canvas = self.size or (max(heights), max(widths))
        steps = [
            fit(sample.size, canvas, self.mode) if self.size else unscaled(sample.size, canvas)
            for sample in samples
        ]
        images = _stack_images(samples, steps, canvas)
        changes: dict[str, int] = {}
        for sample, step in zip(samples, steps):
            sample.move(step)
            if self.min_box_size:
                sides = sample.boxes[:, 2:] - sample.boxes[:, :2]
                sample.drop(sides.min(axis=1) < self.min_box_size, "small")
            for kind, count in sample.changes.items():
                changes[kind] = changes.get(kind, 0) + count
        announce(changes, self._speaker)

        mask = self._mask(samples)
        field_names = dict.fromkeys(name for sample in samples for name in sample.fields)
        meta_names = dict.fromkeys(name for sample in samples for name in sample.meta)
        geometries = [sample.geometry for sample in samples if sample.geometry]
        original_sizes = np.array([geometry.original for geometry in geometries], np.int64)
        return DetectionBatch(
            images,
            _padded([sample.boxes for sample in samples] or [np.zeros((0, 4), np.float32)], mask),
            _padded([sample.labels for sample in samples] or [np.zeros(0, np.int64)], mask, -1),
            torch.from_numpy(mask),
            extras={name: _padded(_field_rows(samples, name), mask) for name in field_names},
            meta={name: [sample.meta.get(name) for sample in samples] for name in meta_names},
            ids=[sample.id for sample in samples],
            original_sizes=torch.from_numpy(original_sizes.reshape(-1, 2)),
            labelled=torch.from_numpy(np.array([sample.labelled for sample in samples], bool)),
            changes=changes,
            geometries=geometries,
            truths=[sample.truth for sample in samples if sample.truth],
            speaker=self._speaker,
        )

    def _mask(self, samples: list[Sample]) -> np.ndarray:
        counts = [len(sample.boxes) for sample in samples]
        most = max(counts, default=0)
        if self.max_boxes is not None and most > self.max_boxes:
            position = counts.index(most)
            raise BatchError(
                f"{sample_name(position, samples[position].id)} has {most} boxes, more than "
                f"max_boxes={self.max_boxes}. Raise max_boxes, or leave it out."
            )
        return np.arange(self.max_boxes or max(most, 1)) < np.array(counts)[:, None]


_DEFAULT = DetectionCollate()
_DEFAULT._speaker = None  # shared by every loader, so it cannot speak once for each


def detection_collate(samples: Sequence[Any]) -> DetectionBatch:
    """A drop-in ``collate_fn``: it pads images to the largest, and boxes to the most.

    Example:
        >>> samples = [(torch.zeros(3, 20, 25), {"boxes": [[1, 2, 9, 9]], "labels": [1]}),
        ...            (torch.zeros(3, 23, 27), {"boxes": [], "labels": []})]
        >>> detection_collate(samples)
        DetectionBatch(images=(2, 3, 23, 27) torch.float32, 1 box, extras=[])
    """
    return _DEFAULT(samples)


def _stack_images(samples: list[Sample], steps: list[Geometry], canvas: tuple[int, int]) -> Tensor:
    if not samples:
        return torch.empty((0, 3, *canvas), dtype=torch.uint8)
    pictures = [sample.image for sample in samples]
    kinds = {(picture.dtype, picture.shape) for picture in pictures}
    if len({(dtype, shape[0]) for dtype, shape in kinds}) > 1:
        pictures = _all_rgb(samples)
    images = new_images((len(samples), pictures[0].shape[0], *canvas), pictures[0].dtype)
    if all(shape[1:] == canvas for _, shape in kinds) and not any(
        sample.mirrored or sample.size != canvas or sample.image.requires_grad for sample in samples
    ):
        return torch.stack(pictures, out=images)
    for slot, picture, sample, step in zip(images.unbind(), pictures, samples, steps):
        paint(slot, picture, step, sample.mirrored)
    return images


def _all_rgb(samples: list[Sample]) -> list[Tensor]:
    """Grey or RGBA beside RGB is converted; any other mixture is refused."""
    first = samples[0].image
    for position, sample in enumerate(samples):
        if sample.image.dtype != first.dtype or len(sample.image) not in CHANNEL_COUNTS:
            kinds = sorted({f"{len(one.image)} channels of {one.image.dtype}" for one in samples})
            raise BatchError(
                f"{sample_name(position, sample.id)} is in a batch whose images have "
                f"{' and '.join(kinds)}. Convert every image in the same way."
            )
    return [sample.image[:3].expand(3, -1, -1) for sample in samples]


def _padded(rows: list[np.ndarray], mask: np.ndarray, fill: int = 0) -> Tensor:
    values = np.concatenate(rows)
    padded = np.full(mask.shape + values.shape[1:], fill, values.dtype)
    padded[mask] = values
    return torch.from_numpy(padded)


def _field_rows(samples: list[Sample], name: str) -> list[np.ndarray]:
    """One field of every sample. Empty samples may lack it, and have no say in its dtype."""
    rows: list[np.ndarray] = []
    for position, sample in enumerate(samples):
        if not len(sample.boxes):
            continue
        values = sample.fields.get(name)
        if values is None and name in ("iscrowd", "difficult", "truncated"):
            values = np.zeros(len(sample.boxes), bool)  # a flag that is left out is not set
        if values is None or (rows and values.shape[1:] != rows[0].shape[1:]):
            found = "none" if values is None else f"rows of shape {values.shape[1:]}"
            raise BatchError(
                f'{sample_name(position, sample.id)} differs from the others in "{name}": it has '
                f"{found}. Give that field, in one row shape, in every sample that has boxes."
            )
        rows.append(values)
    return rows or [next(sample.fields[name] for sample in samples if name in sample.fields)]


class _ConvertsOnArrival:
    """``(images, targets)`` in a worker: it crosses to the main process as one uint8 batch."""

    def __init__(self, batch: DetectionBatch) -> None:
        self.batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        return DetectionBatch.to_torchvision, (self.batch,)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batch.to_torchvision())

    def __getitem__(self, index: int) -> Any:
        return self.batch.to_torchvision()[index]
