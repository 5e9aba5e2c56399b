"""Convert between fastai's batches and `DetectionBatch`, and look into fastai's loaders.

fastai's boxes are in -1..1, which is called "unit" here, and its padding has the label 0.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from fastai.data.core import TfmdDL
from fastai.data.transforms import Normalize
from fastai.learner import Learner
from fastai.torch_core import TensorImage, TensorMultiCategory, to_device
from fastai.vision.core import TensorBBox
from fasttransform import Transform
from PIL import Image
from torch import Tensor

from fastai_ext.fastai_private import start_pass
from fastai_ext.fields import attach_fields, checked_fields, fields_of, find_fields, pad_fields
from lit_collate.inputs.rebatch import batch_of
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.carrier import attach_records, find_records
from lit_collate.structures.devices import cpu_values, to_cpu
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.sample import Sample
from lit_collate.structures.targets import Target
from lit_collate.structures.torch_private import tree_leaves

AnyImage = Image.Image | Tensor
Item = tuple[Any, ...]
"""What the blocks make of one image: ``(image, boxes, labels, ...)``, or the start of that."""
Batch = Item
"""The same parts, stacked."""


def size_of(image: AnyImage) -> Size:
    if isinstance(image, Tensor):
        return image.shape[-2], image.shape[-1]
    return image.height, image.width


def plain(tensor: Tensor) -> Tensor:
    """The tensor without fastai's subclass, which slows every operation down."""
    return tensor.as_subclass(Tensor)


def to_unit(boxes: Tensor, size: Size) -> TensorBBox:
    boxes = plain(boxes)
    return TensorBBox(boxes * 2 / boxes.new_tensor(size[::-1] * 2) - 1, img_size=size[::-1])


def to_pixels(boxes: Tensor, size: Size) -> Tensor:
    boxes = plain(boxes).float()
    return (boxes + 1) * boxes.new_tensor(size[::-1] * 2) / 2


def in_order(boxes: Tensor) -> Tensor:
    """Swap back the corners that a flip has swapped."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low.minimum(high), low.maximum(high)], dim=-1)


def to_fastai(
    batch: DetectionBatch, prepared: Sequence[object], image_type: type = TensorImage
) -> Batch:
    """Convert the batch that was collated from ``prepared``, whose masks are still compact.

    fastai's targets have no flags, so crowds become padding. mAP gets them from the records.
    """
    samples = [sample for sample in prepared if isinstance(sample, Sample)]
    images, real = image_type(batch.images), batch.mask.clone()
    for rows, sample in zip(real.numpy(), samples):
        if (crowds := sample.fields.get("iscrowd")) is not None:
            rows[: len(crowds)] = crowds == 0
    attach_records(batch.origins, images)
    size = size_of(batch.images)
    boxes = plain(to_unit(batch.boxes, size)).where(real[..., None], 0)
    targets = TensorBBox(boxes, img_size=size[::-1]), TensorMultiCategory(batch.labels * real)
    attach_fields(fields_of(samples, targets), images, *targets)
    return images, *targets


def from_fastai(xb: Sequence[Tensor], yb: Sequence[Tensor], loader: TfmdDL) -> DetectionBatch:
    """Convert a Learner's inputs and targets to the batch that a `DetectorAdapter` takes."""
    images = plain(xb[0])
    records, fields = find_records(*xb, *yb), find_fields(*xb, *yb)
    yb = to_cpu(yb[:2])
    targets = to_targets(yb[0], yb[1], size_of(images)) if yb else []
    batch = batch_of(images, targets, records or None, normalisation_of(loader))
    if yb and fields:
        fields = checked_fields(fields, yb, size_of(images), "A callback or a step of the loader")
        real = _real_rows(to_pixels(yb[0], size_of(images)), plain(yb[1])).numpy()
        batch.extras |= pad_fields([one.select(r) for one, r in zip(fields, real)], batch.mask)
    return batch


def with_facts_of(source: Batch, moved: Batch) -> Batch:
    """Attach the records and the fields again, after a move to another device."""
    for before, after in zip(tree_leaves(source), tree_leaves(moved)):
        if isinstance(before, Tensor):
            vars(after).update(vars(before))
    return moved


def one_pass(loader: TfmdDL) -> Iterator[Batch]:
    """Iterate with fastai's hooks. The batches keep their facts on the way to the device."""
    loader.randomize()
    loader.before_iter()
    for batch in start_pass(loader):
        if loader.pin_memory and type(batch) is list:  # pinning has made it one
            batch = tuple(batch)
        if (device := loader.device) is not None:
            batch = with_facts_of(batch, to_device(batch, device, device.type == "cuda"))
        yield loader.after_batch(batch)
    loader.after_iter()
    vars(loader).pop("it", None)  # fastai's iterator over the dataset cannot be pickled


def normalisation_of(loader: TfmdDL) -> Normalisation | None:
    for tfm in transforms_of(loader, "after_batch"):
        if isinstance(tfm, Normalize):
            return Normalisation.of(cpu_values(tfm.mean).tolist(), cpu_values(tfm.std).tolist())
    return None


def to_targets(boxes: Tensor, labels: Tensor, size: Size) -> list[Target]:
    """Convert to torchvision's targets: one dict per image, in pixels, with no padding."""
    pixels, labels = to_pixels(boxes, size), plain(labels).to(torch.int64)
    real = _real_rows(pixels, labels)
    return [
        {"boxes": b[rows], "labels": names[rows]} for b, names, rows in zip(pixels, labels, real)
    ]


def _real_rows(pixels: Tensor, labels: Tensor) -> Tensor:
    return (labels != 0) & (pixels[..., 2:] > pixels[..., :2]).all(dim=-1)


def own_loader(loader: TfmdDL) -> TfmdDL:
    """The user's loader, without the wrappers of the validator and of distributed training."""
    loader = vars(loader).get("wrapped_loader", loader) if hasattr(loader, "__dict__") else loader
    return loader.dl if is_distributed(loader) else loader


class OneBatch(list[Batch]):
    """Stands in for a loader, to run a Learner on a batch that was prepared as that one's are."""

    def __init__(self, batch: Batch, loader: TfmdDL) -> None:
        super().__init__([batch])
        self.loader = loader


def loader_of(learn: Learner) -> TfmdDL:
    """The loader that prepared the current batch."""
    loader = learn.dls.valid if learn.dl is None else own_loader(learn.dl)
    return loader.loader if isinstance(loader, OneBatch) else loader


def transforms_of(
    loader: TfmdDL, hook: Literal["after_item", "before_batch", "after_batch"]
) -> list[Transform]:
    """A loader's item or batch transforms. A loader that is not fastai's has none."""
    return list(getattr(getattr(own_loader(loader), hook, None), "fs", ()))


def is_distributed(loader: TfmdDL) -> bool:
    return is_instance(loader, "fastai.distributed", "DistributedDL")


def is_instance(value: object, module: str, name: str) -> bool:
    """``isinstance`` for a class whose module may need extras, or would patch every Learner."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
