"""Between fastai's batches, with boxes in -1..1 and label 0 for padding, and the core's."""

from collections.abc import Sequence
from typing import Any

import torch
from fastai.data.transforms import Normalize
from fastai.torch_core import TensorImage, TensorMultiCategory
from fastai.vision.core import TensorBBox
from torch import Tensor

from lit_collate.inputs.rebatch import batch_of
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.carrier import attach_records, find_records
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.types import Target


def own_loader(loader: Any) -> Any:
    """The loader inside the validator's wrapper, and inside fastai's for several ranks."""
    loader = vars(loader).get("wrapped_loader", loader) if hasattr(loader, "__dict__") else loader
    return loader.dl if is_distributed(loader) else loader


def is_distributed(loader: Any) -> bool:
    """By its name: importing fastai's module would add its methods to every Learner."""
    return any(cls.__name__ == "DistributedDL" for cls in type(loader).__mro__)


def size_of(image: Any) -> Size:
    if isinstance(image, Tensor):
        return image.shape[-2], image.shape[-1]
    return image.height, image.width


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


def to_unit(boxes: Tensor, size: Size) -> TensorBBox:
    boxes = plain(boxes)
    return TensorBBox(boxes * 2 / boxes.new_tensor(size[::-1] * 2) - 1, img_size=size[::-1])


def to_pixels(boxes: Tensor, size: Size) -> Tensor:
    boxes = plain(boxes).float()
    return (boxes + 1) * boxes.new_tensor(size[::-1] * 2) / 2


def to_fastai(batch: DetectionBatch, image_type: type = TensorImage) -> tuple[Any, Any, Any]:
    images = image_type(batch.images)
    attach_records(batch.origins, images)
    size = size_of(batch.images)
    boxes = plain(to_unit(batch.boxes, size)).where(batch.mask[..., None], 0)
    return (
        images,
        TensorBBox(boxes, img_size=size[::-1]),
        TensorMultiCategory(batch.labels * batch.mask),
    )


def from_fastai(xb: Sequence[Any], yb: Sequence[Any], loader: Any) -> DetectionBatch:
    """The batch that a `DetectorAdapter` takes."""
    images = plain(xb[0])
    targets = to_targets(yb[0], yb[1], size_of(images)) if yb else []
    normalisation = None
    for tfm in getattr(getattr(own_loader(loader), "after_batch", None), "fs", ()):
        if isinstance(tfm, Normalize):
            normalisation = Normalisation.of(tfm.mean.tolist(), tfm.std.tolist())
    return batch_of(images, targets, find_records(*xb, *yb) or None, normalisation)


def to_targets(boxes: Tensor, labels: Tensor, size: Size) -> list[Target]:
    """torchvision's targets: one dict per image, in pixels, with no padding."""
    pixels, labels = to_pixels(boxes, size), plain(labels).to(torch.int64)
    real = (labels != 0) & (pixels[..., 2:] > pixels[..., :2]).all(dim=-1)
    return [
        {"boxes": b[rows], "labels": names[rows]} for b, names, rows in zip(pixels, labels, real)
    ]
