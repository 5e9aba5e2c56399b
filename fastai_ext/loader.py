"""The DataLoader that `SafeBBoxBlock` brings with it."""

import os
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

from fastai_ext.convert import origins_of, plain, size_of, to_fastai, to_pixels
from fastai_ext.pipeline import BoxPipeline, Item
from fastai_ext.records import Record, target_of, to_pil
from fastai_ext.show import show_results
from fastai_ext.transform_warnings import transform_warnings
from fastai_ext.transforms import SquareResize
from lit_collate.core.changes import new_warning_scope
from lit_collate.core.errors import DataWarning
from lit_collate.core.geometry import resize_geometry
from lit_collate.core.origin import ORIGIN_KEY, Origins
from lit_collate.core.problems import batch_error
from lit_collate.core.types import OnBadBox
from lit_collate.loading.options import PipelineOptions
from lit_collate.loading.pipeline import SamplePipeline
from lit_collate.loading.prefetch import prefetch_map


class DetectionDL(TfmdDL):
    """The pipeline in fastai's hooks, with fastai's item transforms between its two halves.

    ``create_item`` prepares a sample, and ``create_batch`` collates. A block's ``before_batch``
    would not do for that, since a user's own replaces it.

    ``on_bad_box`` is as in `lit_collate.DetectionCollate`, and can be passed to ``dataloaders``.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        do_setup: bool = True,
        on_bad_box: OnBadBox = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, do_setup=False, **kwargs)
        self.on_bad_box, self.warning_scope = on_bad_box, new_warning_scope()
        self.after_item: Any = BoxPipeline(self.after_item)
        self.after_batch: Any = BoxPipeline(self.after_batch)
        self.after_batch.warning_scope = self.warning_scope
        if do_setup:
            for pipeline in (self.after_item, self.before_batch, self.after_batch):
                pipeline.setup(self)
            if found := list(transform_warnings([*self.after_item.fs, *self.after_batch.fs])):
                warnings.warn("\n".join(found), DataWarning, stacklevel=2)

    def new(self, dataset: Any = None, cls: Any = None, **kwargs: Any) -> Any:
        loader = super().new(dataset, cls, **{"on_bad_box": self.on_bad_box, **kwargs})
        loader.warning_scope = loader.after_batch.warning_scope = self.warning_scope
        return loader

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "speaker" in state:  # the name of the scope in exported learners of format 1
            self.warning_scope = self.__dict__.pop("speaker")

    def create_item(self, s: int | None) -> Any:
        """Apply the rules for a valid box while it is in its own pixels, and note its origin."""
        if (record := self._record(s)) is not None:
            sample = self._pipeline().prepare(record.source[record.index], s or 0)
            parts = (to_pil(sample.image), None, None)
        else:
            parts = super().create_item(s)
            sample = self._pipeline().prepare(_raw_sample(parts, self._id(s)), s or 0)
            sample.origin.path = self._path(s)
        # A cached image is smaller than the frame of its boxes.
        sample.apply_geometry(resize_geometry(sample.size, size_of(sample.image), "stretch"))
        boxes = TensorBBox(torch.tensor(sample.boxes))
        labels = TensorMultiCategory(torch.tensor(sample.labels))
        annotations = (boxes, labels)[: len(parts) - 1]  # an unlabelled item has neither
        item = Item((parts[0], *annotations, *parts[3:]))
        item.origins = Origins([sample.origin])
        return item

    def create_batch(self, items: Any) -> Any:
        if self.prebatched:
            return super().create_batch(items)
        batch = self._pipeline()([_transformed_sample(item) for item in items])
        first = items[0]
        parts = to_fastai(batch, type(first[0]))[: len(first)]
        if len(first) > 3:  # the items of further blocks
            return (*parts, *fa_collate([item[3:] for item in items]))
        return parts

    def create_batches(self, indices: Iterable[int]) -> Iterator[Any]:
        """With nothing but a `SquareResize` to do, records go straight into the batch."""
        record, resize = self._record(0), self._lone_resize()
        if record is None or resize is None:
            return super().create_batches(indices)
        pipeline, records = self._pipeline(resize), self.dataset.items

        def build(chunk: list[int]) -> Any:
            samples = [pipeline.prepare(records[i].source[records[i].index], i) for i in chunk]
            return to_fastai(pipeline.collate(samples))

        threads = record.threads if get_worker_info() is None else 0
        return prefetch_map(build, self.chunkify(indices), threads)

    def show_results(self, b: Any, out: Any, max_n: int = 9, **kwargs: Any) -> None:
        """``out`` is one dict per image in the batch's pixels, or fastai's boxes and labels."""
        show_results(self, b, out, max_n, **kwargs)

    def _pipeline(self, resize: SquareResize | None = None) -> SamplePipeline:
        options = PipelineOptions(on_bad_box=self.on_bad_box)
        if resize is not None:
            options.size, options.mode = resize.size, resize.mode
        training = getattr(self.dataset, "split_idx", None) == 0
        return SamplePipeline(options, training, warning_scope=self.warning_scope)

    def _lone_resize(self) -> SquareResize | None:
        """The `SquareResize`, if the user has added no other step between an item and its batch."""
        if self.prebatched or vars(self).keys() & {"create_item", "create_batch", "do_batch"}:
            return None
        steps = [
            tfm
            for tfm in (*self.after_item.fs, *self.before_batch.fs)
            if getattr(tfm, "moves_boxes", True)
            and not isinstance(tfm, ToTensor | BBoxLabeler)
            and tfm.name != "noop"
        ]
        return steps[0] if len(steps) == 1 and type(steps[0]) is SquareResize else None

    def _source_item(self, s: int | None) -> Any:
        items: Any = getattr(self.dataset, "items", None)
        is_sequence = hasattr(items, "__len__") and not hasattr(items, "iloc")
        return items[s or 0] if is_sequence and len(items) else None

    def _record(self, s: int | None) -> Record | None:
        item = self._source_item(s)
        return item if isinstance(item, Record) and len(self.dataset.tls) == 3 else None

    def _path(self, s: int | None) -> str | None:
        item = self._source_item(s)
        return os.fspath(item) if isinstance(item, str | os.PathLike) else None

    def _id(self, s: int | None) -> object:
        if isinstance(item := self._source_item(s), Record):
            return target_of(item)["image_id"]
        path = self._path(s)
        return None if path is None else Path(path).stem


def _raw_sample(parts: tuple[Any, ...], image_id: object) -> tuple[Tensor, dict[str, object]]:
    """What the blocks made, before any item transform: boxes are in pixels."""
    image, *annotations = parts
    boxes_follow = not annotations or isinstance(annotations[0], TensorBBox)
    if not isinstance(image, Image.Image | Tensor) or not boxes_follow:
        kinds = [type(part).__name__ for part in parts]
        raise batch_error("unreadable-sample", "block order", kinds=kinds)
    target = {"image_id": image_id}
    if annotations:
        boxes = annotations[0]
        target |= getattr(boxes, "target", {})
        target |= {"boxes": plain(boxes), "labels": _labels(annotations)}
    # Only the size counts here, so a stand-in saves converting the pixels.
    return torch.empty(()).expand(1, *size_of(image)), target


def _transformed_sample(item: tuple[Any, ...]) -> tuple[Tensor, dict[str, object]]:
    """An item after its transforms: boxes are in -1..1, and it holds its origin."""
    image, *annotations = item
    target: dict[str, object] = {"image_id": None}
    if annotations:
        target["boxes"] = to_pixels(annotations[0], size_of(image))
        target["labels"] = _labels(annotations)
    if origins := origins_of(item):
        origin, canvas = origins[0].copy(), origins.geometries[0].canvas
        if size_of(image) != canvas:  # a user's before_batch has resized it
            origin.add_geometry(resize_geometry(canvas, size_of(image), "stretch"))
        target |= {"image_id": origin.id, ORIGIN_KEY: origin}
    return image, target


def _labels(annotations: list[Any]) -> object:
    """With no block for labels, every box is of class 1."""
    return annotations[1] if len(annotations) > 1 else [1] * len(annotations[0])
