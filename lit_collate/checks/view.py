"""One view of the batch forms that the checks accept, with no repair of what is in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.checks.problems import Problem, problem
from lit_collate.core.batch import DetectionBatch
from lit_collate.core.boxes import BOX_FORMATS, to_xyxy
from lit_collate.core.geometry import Size
from lit_collate.core.pixels import as_chw, is_channels_last
from lit_collate.core.sample import plain_id, sample_name


@dataclass
class SampleView:
    name: str
    image: Tensor
    boxes: Any = None
    """The real rows, in pixels. None if the sample is not labelled for detection."""
    labels: Any = None
    unresized: tuple[np.ndarray, Size] | None = None
    """The boxes and the size that the data set gave, where the batch remembers them."""
    problems: list[Problem] = field(default_factory=list)
    """Faults in the padding, which has been taken out."""

    @property
    def size(self) -> Size:
        shape = tuple(self.image.shape)
        return (
            (shape[-3], shape[-2])
            if len(shape) > 2 and is_channels_last(shape)
            else (shape[-2], shape[-1])
        )


@dataclass
class BatchView:
    samples: list[SampleView]
    problems: list[Problem] = field(default_factory=list)
    """Faults of the form itself."""
    changes: Mapping[str, int] = field(default_factory=dict)


def view(batch: Any) -> BatchView | None:
    """None for a batch that holds no images."""
    if isinstance(batch, DetectionBatch):
        return _of_detection_batch(batch)
    if isinstance(batch, Mapping):
        key = next((key for key in ("image", "images", "pixel_values") if key in batch), None)
        targets = batch if "boxes" in batch else batch.get("targets", batch.get("target"))
        parts = [batch[key], targets] if key else []
    else:
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    if not parts or (images := _images(parts[0], detection=_has_boxes(parts))) is None:
        return None
    result = BatchView([SampleView(sample_name(i, None), image) for i, image in enumerate(images)])
    if _has_boxes(parts):
        if isinstance(parts[1], Mapping):
            _add_columns(result, parts[1])
        elif len(parts[1]) and isinstance(parts[1][0], Mapping):
            _add_dicts(result, parts[1])
        else:
            mask = (
                parts[3]
                if len(parts) > 3 and getattr(parts[3], "dtype", None) == torch.bool
                else None
            )
            _add_padded(result, parts[1], parts[2], mask)
            result.changes = getattr(getattr(parts[0], "origins", None), "changes", {})
    return result


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3


def _plain(value: Any) -> Any:
    """A plain tensor where the value can be one; ragged lists and strings stay as they are."""
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    try:
        return torch.tensor(np.asarray(value))
    except (TypeError, ValueError, RuntimeError):
        return value


def _images(value: Any, detection: bool) -> list[Tensor] | None:
    """Without boxes, only what is plainly a batch of images counts as one."""
    if isinstance(value, Tensor | np.ndarray):
        stacked = _plain(value)
        return list(stacked) if value.ndim == 4 or (detection and value.ndim > 2) else None
    if isinstance(value, tuple | list) and value:
        least = 2 if detection else 3
        if all(_is_image(one) or getattr(one, "ndim", 0) >= least for one in value):
            return [as_chw(one) if isinstance(one, Image.Image) else _plain(one) for one in value]
    return None


def _has_boxes(parts: list[Any]) -> bool:
    second = parts[1] if len(parts) > 1 else None
    if isinstance(second, Mapping):
        return "boxes" in second
    if isinstance(second, tuple | list) and second and all(isinstance(t, Mapping) for t in second):
        return any("boxes" in target for target in second)
    if len(parts) < 3:
        return False
    if isinstance(second, tuple | list):
        return any(getattr(boxes, "shape", ())[1:] == (4,) for boxes in second)
    rows_of_four = getattr(second, "shape", ())[2:] == (4,)
    return _is_fastai(second) or (rows_of_four and getattr(parts[2], "ndim", 0) == 2)


def _is_fastai(boxes: Any) -> bool:
    return any(kind.__name__ == "TensorBBox" for kind in type(boxes).__mro__)


def _lengths_agree(result: BatchView, *columns: Any) -> bool:
    if (odd := next((len(c) for c in columns if len(c) != len(result.samples)), None)) is not None:
        result.problems.append(
            problem("count-mismatch", "targets", images=len(result.samples), targets=odd)
        )
    return odd is None


def _add_dicts(result: BatchView, targets: Any) -> None:
    if not _lengths_agree(result, targets):
        return
    for position, (sample, target) in enumerate(zip(result.samples, targets)):
        sample.name = sample_name(position, plain_id(target.get("image_id")))
        if (boxes := target.get("boxes")) is not None:
            sample.boxes, sample.labels = _plain(boxes), _plain(target.get("labels", ()))
            own = getattr(getattr(boxes, "format", None), "value", "xyxy").lower()
            if own != "xyxy" and own in BOX_FORMATS:
                sample.boxes = to_xyxy(sample.boxes.float(), own, sample.size)


def _add_columns(result: BatchView, targets: Mapping[str, Any]) -> None:
    """A dict of columns is padded on purpose if it has a mask, and stacked by accident if not."""
    boxes, labels = targets["boxes"], targets.get("labels")
    mask = next((v for k, v in targets.items() if k in ("mask", "valid", "box_mask")), None)
    if isinstance(boxes, Tensor) and mask is None:
        result.problems.append(problem("not-stackable", "stacked", shape=tuple(boxes.shape)))
    if hasattr(labels, "__len__") and all(getattr(rows, "ndim", 0) == 2 for rows in boxes):
        _add_padded(result, boxes, labels, mask)


def _add_padded(result: BatchView, boxes: Any, labels: Any, mask: Any) -> None:
    if not _lengths_agree(result, boxes, labels):
        return
    stacked = hasattr(boxes, "ndim")
    centred = _is_fastai(boxes) or (stacked and mask is None and _within_unit_square(_plain(boxes)))
    for i, sample in enumerate(result.samples):
        sample.boxes, sample.labels = rows, names = _plain(boxes[i]), _plain(labels[i])
        if stacked and rows.shape[1:] == (4,) and getattr(names, "shape", None) == rows.shape[:1]:
            _take_out_padding(sample, None if mask is None else _plain(mask[i]).bool())
            if centred and rows.dtype in (torch.float32, torch.float64):
                sample.boxes = (sample.boxes + 1) / 2 * rows.new_tensor(sample.size[::-1] * 2)


def _take_out_padding(sample: SampleView, mask: Tensor | None) -> None:
    """With no mask, padding is a box that is a point, with a label that is no class."""
    rows, labels = sample.boxes, sample.labels
    blank = (rows == 0).all(dim=1) | (rows == -1).all(dim=1)
    real = (labels > 0) | (rows[:, :2] != rows[:, 2:]).any(dim=1) if mask is None else mask
    if (real & blank).any():
        sample.problems.append(problem("padding", "marked real"))
    elif mask is None and not (blank | real).all():
        sample.problems.append(problem("padding", "moved"))
    sample.boxes, sample.labels = rows[real & ~blank], labels[real & ~blank]


def _within_unit_square(boxes: Tensor) -> bool:
    """fastai's -1..1, in a tensor that has lost its type."""
    return bool(
        boxes.is_floating_point()
        and (boxes.abs() <= 1).all()
        and ((boxes < 0) & (boxes > -1)).any()
    )


def _of_detection_batch(batch: DetectionBatch) -> BatchView:
    images = batch.images.detach()
    result = BatchView(
        [SampleView(sample_name(i, batch.ids[i]), image) for i, image in enumerate(images)],
        changes=batch.changes,
    )
    _add_padded(result, batch.boxes, batch.labels, batch.mask)
    for sample, labelled, truth, geometry in zip(
        result.samples, batch.labelled.tolist(), batch._truths, batch._geometries
    ):
        sample.unresized = truth["boxes"], geometry.original
        sample.boxes = sample.boxes if labelled else None
    hidden = ~batch.mask
    if batch.boxes.shape[:2] == batch.labels.shape == hidden.shape and (
        batch.boxes[hidden].any() or (batch.labels[hidden] != -1).any()
    ):
        result.problems.append(problem("padding", "changed"))
    return result
