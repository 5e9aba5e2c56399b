"""The DataLoader that `SafeBBoxBlock` brings with it."""

import os
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from fastai.data.core import TfmdDL
from fastai.data.load import fa_collate
from fastai.data.transforms import ToTensor
from fastai.torch_core import TensorMultiCategory
from fastai.vision.core import BBoxLabeler, TensorBBox
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info

from fastai_ext.advice import advice
from fastai_ext.convert import Origins, origins_of, plain, size_of, to_fastai, to_pixels
from fastai_ext.pipeline import BoxPipeline, Item
from fastai_ext.records import Record, target_of, to_pil
from fastai_ext.show import show_results
from fastai_ext.transforms import SquareResize
from lit_collate.core.collate import DetectionCollate
from lit_collate.core.errors import BatchError, DataWarning
from lit_collate.core.forms import as_sample
from lit_collate.core.geometry import Mode, Size, fit, unscaled
from lit_collate.core.sample import Sample
from lit_collate.data.parallel import ahead


class DetectionDL(TfmdDL):
    """Pads in ``create_batch``, since a user's own ``before_batch`` would replace a block's.

    ``on_bad_box`` is as in `lit_collate.DetectionCollate`, and can be passed to ``dataloaders``.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        do_setup: bool = True,
        on_bad_box: str = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, do_setup=False, **kwargs)
        self.on_bad_box, self.speaker = on_bad_box, uuid.uuid4().hex
        self.after_item: Any = BoxPipeline(self.after_item)
        self.after_batch: Any = BoxPipeline(self.after_batch)
        self.after_batch.speaker = self.speaker
        if do_setup:
            for pipeline in (self.after_item, self.before_batch, self.after_batch):
                pipeline.setup(self)
            if found := list(advice([*self.after_item.fs, *self.after_batch.fs])):
                warnings.warn("\n".join(found), DataWarning, stacklevel=2)

    def new(self, dataset: Any = None, cls: Any = None, **kwargs: Any) -> Any:
        loader = super().new(dataset, cls, **{"on_bad_box": self.on_bad_box, **kwargs})
        loader.speaker = loader.after_batch.speaker = self.speaker
        return loader

    def create_item(self, s: int | None) -> Any:
        """Apply the rules for a valid box while it is in its own pixels, and note its origin."""
        if (record := self._record(s)) is not None:
            sample = self._checked(record.source[record.index], s)
            sample.move(fit(sample.size, size_of(sample.image), "stretch"))  # to a cached size
            parts = (to_pil(sample.image), None, None)
        else:
            parts = super().create_item(s)
            sample = self._checked(_as_sample(parts, s, self._id(s)), s)
            sample.move(unscaled(sample.size, sample.size))
        annotations = (
            TensorBBox(torch.tensor(sample.boxes)),
            TensorMultiCategory(torch.tensor(sample.labels)),
        )
        item = Item((parts[0], *annotations[: len(parts) - 1], *parts[3:]))
        assert sample.geometry and sample.truth  # set by move
        item.origins = Origins([sample.id], [sample.geometry], [sample.truth], sample.changes)
        return item

    def create_batch(self, items: Any) -> Any:
        if self.prebatched:
            return super().create_batch(items)
        collate = self._collate()
        samples = []
        for position, (image, *annotations) in enumerate(items):
            target = dict(zip(("boxes", "labels"), annotations))
            if annotations:
                target["boxes"] = to_pixels(target["boxes"], size_of(image))
                target.setdefault("labels", [1] * len(target["boxes"]))
            origins = origins_of((image, *annotations))
            sample = collate.parse(
                (image, {**target, "image_id": origins and origins.ids[0]}), position
            )
            if origins:
                sample.geometry, sample.truth = origins.geometries[0], origins.truths[0]
                for kind, count in origins.changes.items():
                    sample.count(kind, count)
            samples.append(sample)
        batch = to_fastai(collate.pad(samples), type(items[0][0]))[: len(items[0])]
        return (*batch, *fa_collate([item[3:] for item in items])) if len(items[0]) > 3 else batch

    def create_batches(self, indices: Iterable[int]) -> Iterator[Any]:
        """With nothing but a `SquareResize` to do, records go straight into the batch."""
        steps = [
            tfm
            for tfm in (*self.after_item.fs, *self.before_batch.fs)
            if getattr(tfm, "moves_boxes", True)
            and not isinstance(tfm, ToTensor | BBoxLabeler)
            and tfm.name != "noop"
        ]
        overridden = vars(self).keys() & {"create_item", "create_batch", "do_batch"}
        record = None if overridden or self.prebatched else self._record(0)
        if record is None or [type(tfm) for tfm in steps] != [SquareResize]:
            return super().create_batches(indices)
        collate, records = self._collate(steps[0].size, steps[0].mode), self.dataset.items

        def build(chunk: list[int]) -> Any:
            samples = [self._checked(records[i].source[records[i].index], i) for i in chunk]
            return to_fastai(collate.pad(samples))

        return ahead(build, self.chunkify(indices), 0 if get_worker_info() else record.threads)

    def show_results(self, b: Any, out: Any, max_n: int = 9, **kwargs: Any) -> None:
        """``out`` is one dict an image in the batch's pixels, or fastai's boxes and labels."""
        show_results(self, b, out, max_n, **kwargs)

    def _collate(self, size: Size | None = None, mode: Mode = "letterbox") -> DetectionCollate:
        collate = DetectionCollate(size, mode, on_bad_box=self.on_bad_box)
        collate._speaker = self.speaker
        return collate

    def _checked(self, sample: Sample, position: int | None) -> Sample:
        sample.clean(self.on_bad_box, position or 0)
        if getattr(self.dataset, "split_idx", None) == 0:
            sample.drop_crowds()
        return sample

    def _source_item(self, s: int | None) -> Any:
        items: Any = getattr(self.dataset, "items", None)
        is_sequence = hasattr(items, "__len__") and not hasattr(items, "iloc")
        return items[s or 0] if is_sequence and len(items) else None

    def _record(self, s: int | None) -> Record | None:
        item = self._source_item(s)
        return item if isinstance(item, Record) and len(self.dataset.tls) == 3 else None

    def _id(self, s: int | None) -> Any:
        item = self._source_item(s)
        if isinstance(item, Record):
            return target_of(item)["image_id"]
        return Path(item).stem if isinstance(item, str | os.PathLike) else None


def _as_sample(parts: tuple[Any, ...], position: int | None, image_id: Any) -> Sample:
    image, *annotations = parts
    if not isinstance(image, Image.Image | Tensor) or (
        annotations and not isinstance(annotations[0], TensorBBox)
    ):
        raise BatchError(
            f"An item is made of {[type(part).__name__ for part in parts]}. "
            "Order the blocks as (ImageBlock, SafeBBoxBlock, BBoxLblBlock)."
        )
    target = {"image_id": image_id}
    if annotations:
        boxes, labels = annotations[0], annotations[1:2] or [[1] * len(annotations[0])]
        target |= {**getattr(boxes, "target", {}), "boxes": plain(boxes), "labels": labels[0]}
    # Only the size counts here, so a stand-in saves converting the pixels.
    stand_in = torch.empty(()).expand(1, *size_of(image))
    return as_sample((stand_in, target), position=position or 0)
