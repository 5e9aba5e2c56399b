"""The DataLoader that `SafeBBoxBlock` brings with it."""

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from fastai.data.core import TfmdDL
from fastai.data.load import SkipItemException, fa_collate
from fastai.data.transforms import ToTensor
from fastai.torch_core import TensorMultiCategory
from fastai.vision.core import BBoxLabeler, TensorBBox
from fasttransform import retain_type
from PIL import Image
from torch.utils.data import get_worker_info

from fastai_ext import item_sources, items
from fastai_ext.augmenting import Augmenting, take_augmentations
from fastai_ext.convert import size_of, to_fastai
from fastai_ext.loader_options import check_keywords, set_vocab, with_normalize
from fastai_ext.pipeline import BoxPipeline
from fastai_ext.records import to_pil
from fastai_ext.show import show_results
from fastai_ext.transform_warnings import transform_warnings
from fastai_ext.transforms import SquareResize
from lit_collate.io.images import apply_exif_rule
from lit_collate.loading.pipeline import NoSample, PipelineOptions, SamplePipeline
from lit_collate.loading.samplers import (
    SeededIndex,
    draw_images,
    draw_index,
    epoch_length,
    expected_draws,
    repeat_factors,
)
from lit_collate.loading.workers import choose_parallelism, local_ranks, prefetch_map
from lit_collate.problems.errors import BatchError, DataWarning
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.carrier import attach_records
from lit_collate.structures.changes import new_warning_scope
from lit_collate.structures.geometry import resize_geometry
from lit_collate.structures.normalisation import Normalisation, PerChannel
from lit_collate.structures.pixels import CHANNEL_COUNTS, as_chw, as_float
from lit_collate.structures.record import BatchRecords, plain_id
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import BoxFormat, ExifRule, OnBadBox
from lit_collate.transforms.augment_batch import DrawSample
from lit_collate.transforms.augmentation import AugmentLike

_INHERITED = ("on_bad_box", "box_format", "keys", "exif", "skip_none", "max_boxes", "min_box_size")
"""The options that a loader passes on to those made from it."""
_KEYWORDS = (*_INHERITED, "classes", "mean", "std", "balance", "sample_weights", "augment")
_WEIGHTS_UNUSED = (
    "balance and sample_weights have no effect with shuffle=False, or in weighted_dataloaders and "
    "partial_dataloaders. Use one of them alone."
)


class DetectionDL(TfmdDL):
    """The loader behind `SafeBBoxBlock` and `DetectionDataLoaders`, which pass their options to it.

    It is the pipeline in fastai's hooks, with fastai's item transforms between its two halves:
    ``create_item`` prepares a sample, and ``create_batch`` collates. A block's ``before_batch``
    would not do for that, since a user's own replaces it.

    Args:
        dataset: fastai's ``Datasets``, which ``dataloaders`` makes.
        args: those of ``TfmdDL``.
        do_setup: True for the training loader, from which the others are made.
        on_bad_box: ``"raise"`` or ``"drop"``, for non-finite, inverted or wholly outside boxes.
        box_format: ``xyxy``, ``xywh`` or ``cxcywh``, with a trailing ``n`` for 0..1. None is the
            sample form's own convention, and otherwise ``xyxy``.
        keys: where the parts are, as dotted paths. In a DataBlock they lead into the dict that the
            getter of the boxes returns.
        classes: the class names, in the order of the labels from 1.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation. ``ImageBlock`` ignores it, so with
            ``"auto"`` a turned photograph gives a warning.
        skip_none: leave out, and count, samples that are None.
        max_boxes: pad to exactly this many rows, for fixed shapes. More boxes raise.
        min_box_size: drop boxes with a side under this many pixels after the resize.
        mean: subtracted from each channel, after the images are made floats in 0..1. Not for
            torchvision's detectors, which normalise their input themselves.
        std: what they are then divided by.
        balance: show images with rare classes more than once in each epoch.
        sample_weights: one relative weight per training image, for how often it is drawn.
        augment: a `lit_collate.Augment`, or a v2 or albumentations transform, for training only.
        kwargs: those of ``TfmdDL``. A keyword that it does not know raises.

    Example:
        >>> import lit_collate as lc
        >>> from fastai_ext import DetectionDataLoaders, DetectionDL
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dls = DetectionDataLoaders.from_path(path, size=64, bs=4, max_boxes=20)
        >>> isinstance(dls.train, DetectionDL), tuple(dls.one_batch()[1].shape)
        (True, (4, 20, 4))
    """

    # What a loader from an exported learner of format 1 lacks.
    box_format: BoxFormat | None = None
    keys: Mapping[str, str] | None = None
    exif: ExifRule = "auto"
    skip_none = False
    max_boxes: int | None = None
    min_box_size = 0.0
    draws: np.ndarray | None = None
    repeated_ids: Mapping[str, str] = {}
    augmenting: Augmenting | None = None
    _skipped = 0

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        do_setup: bool = True,
        on_bad_box: OnBadBox = "raise",
        box_format: BoxFormat | None = None,
        keys: Mapping[str, str] | None = None,
        classes: Sequence[str] | None = None,
        exif: ExifRule = "auto",
        skip_none: bool = False,
        max_boxes: int | None = None,
        min_box_size: float = 0.0,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        balance: bool = False,
        sample_weights: Sequence[float] | None = None,
        augment: AugmentLike | Augmenting | None = None,
        **kwargs: Any,
    ) -> None:
        check_keywords(kwargs, _KEYWORDS)
        kwargs["after_item"], augmentations = take_augmentations(kwargs.get("after_item"))
        if (normalisation := Normalisation.of(mean, std)) is not None:
            kwargs["after_batch"] = with_normalize(kwargs.get("after_batch"), normalisation)
        if kwargs.get("num_workers") is None and len(args) < 3:
            kwargs["num_workers"] = choose_parallelism(False, False, local_ranks()).workers
        if classes is not None and do_setup:
            set_vocab(dataset, classes)
        super().__init__(dataset, *args, do_setup=False, **kwargs)
        self.on_bad_box, self.box_format, self.keys = on_bad_box, box_format, keys
        self.exif, self.skip_none = exif, skip_none
        self.max_boxes, self.min_box_size = max_boxes, min_box_size
        self.repeated_ids = item_sources.repeated_ids(self.dataset)
        self.warning_scope = new_warning_scope()
        self.after_item: Any = BoxPipeline(self.after_item)
        self.after_batch: Any = BoxPipeline(self.after_batch)
        self.after_batch.warning_scope = self.warning_scope
        if do_setup:  # only the training loader is made so; the others are made from it
            if isinstance(augment, Augmenting):
                self.augmenting = augment
            elif augmentations or augment is not None:
                self.augmenting = Augmenting(*augmentations, augment)
            if self.augmenting and len(getattr(dataset, "tls", ())) > 3:
                raise UNREADABLE_SAMPLE.exception(
                    "The items have blocks after the labels, which augment= cannot move with the "
                    "image. Use fastai's own transforms for this DataBlock."
                )
            repeats = repeat_factors(item_sources.labels_per_item(dataset)) if balance else None
            self._set_draws(expected_draws(len(dataset), repeats, sample_weights))
            has_own_order = type(self).get_idxs is not DetectionDL.get_idxs
            if self.draws is not None and (has_own_order or not self.shuffle):
                warnings.warn(_WEIGHTS_UNUSED, DataWarning, stacklevel=2)
            for pipeline in (self.after_item, self.before_batch, self.after_batch):
                pipeline.setup(self)
            if found := list(transform_warnings([*self.after_item.fs, *self.after_batch.fs])):
                warnings.warn("\n".join(found), DataWarning, stacklevel=2)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "speaker" in state:  # the name of the scope in exported learners of format 1
            self.warning_scope = self.__dict__.pop("speaker")

    def new(self, dataset: Any = None, cls: Any = None, **kwargs: Any) -> Any:
        inherited = {name: getattr(self, name) for name in _INHERITED}
        loader = super().new(dataset, cls, **inherited | kwargs)
        loader.warning_scope = loader.after_batch.warning_scope = self.warning_scope
        if loader.dataset is self.dataset and isinstance(loader, DetectionDL):
            loader._set_draws(self.draws)  # noqa: SLF001
            loader.augmenting = self.augmenting
            if "augment" in kwargs:
                loader.augmenting = Augmenting(kwargs["augment"])
        return loader

    def without_augment(self) -> "DetectionDL":
        """This loader with its transforms, and with no `Augment`.

        :meta private:
        """
        loader = copy.copy(self)
        loader.augmenting = self.augmenting and self.augmenting.without_augment()
        return loader

    def before_iter(self) -> None:
        super().before_iter()
        if augmenting := self._augmenting():
            augmenting.start_epoch(self.rng)

    def after_iter(self) -> None:
        if augmenting := self._augmenting():
            augmenting.end_epoch()

    def sample(self) -> Any:
        return self.with_seeds(super().sample(), self.num_workers, self.offs)

    def with_seeds(self, indices: Any, workers: int, worker: int) -> Any:
        """The indices of one of several workers, each with the seed of its augmentation.

        :meta private:
        """
        if (augmenting := self._augmenting()) is None or not self.indexed:
            return indices
        return augmenting.with_seeds(indices, self.bs or 1, workers, worker)

    def get_idxs(self) -> Any:
        if self.draws is None or not self.shuffle:
            return super().get_idxs()
        rng = np.random.default_rng(self.rng.getrandbits(64))
        return rng.permutation(draw_images(self.draws, rng))[: self.n].tolist()

    def create_item(self, s: int | None) -> Any:
        """Apply the rules for a valid box while it is in its own pixels, and note its origin.

        :meta private:
        """
        with self._seeded(s):
            if item_sources.record_at(self.dataset, s) is not None:
                sample, parts = self._prepare_record(s)
            else:
                sample, parts = self._prepare_item(s)
        # A cached image is smaller than the frame of its boxes.
        sample.apply_geometry(resize_geometry(sample.size, size_of(sample.image), "stretch"))
        boxes = TensorBBox(torch.tensor(sample.boxes))
        labels = TensorMultiCategory(torch.tensor(sample.labels))
        annotations = (boxes, labels)[: len(parts) - 1]  # an unlabelled item has neither
        item = (parts[0], *annotations, *parts[3:])
        attach_records(BatchRecords([sample.record]), *item[:3])
        return item

    def create_batch(self, b: Any) -> Any:
        if self.prebatched:
            return super().create_batch(b)
        skipped, self._skipped = self._skipped, 0
        options = replace(self._options(), box_format=None, keys=None, skip_none=True)
        pipeline = SamplePipeline(options, warning_scope=self.warning_scope)

        def prepare(item: Any) -> Sample | NoSample:
            return pipeline.prepare(item and items.sample_after_transforms(item))

        prepared = [prepare(item) for item in (*b, *[None] * skipped)]
        batch = pipeline.collate(prepared, self._sample_drawer(lambda i: prepare(self.do_item(i))))
        first = b[0]
        parts = to_fastai(batch, type(first[0]))[: len(first)]
        if len(first) > 3:  # the items of further blocks
            return (*parts, *fa_collate([item[3:] for item in b]))
        return parts

    def create_batches(self, indices: Iterable[int]) -> Iterator[Any]:
        """With nothing but a `SquareResize` to do, records go straight into the batch.

        :meta private:
        """
        record, resize = item_sources.record_at(self.dataset, 0), self._lone_resize()
        if record is None or resize is None:
            return super().create_batches(indices)
        pipeline, records = self._pipeline(), self.dataset.items
        pipeline.options.size, pipeline.options.mode = resize.size, resize.mode

        def prepare(i: int) -> Sample | NoSample:
            with self._seeded(i):
                raw = records[i].source[records[i].index]
                return pipeline.prepare(raw, int(i), getattr(i, "seed", None))

        def build(chunk: list[int]) -> Any:
            batch = pipeline.collate(list(map(prepare, chunk)), self._sample_drawer(prepare))
            if batch.images.dtype != torch.uint8:  # IntToFloatTensor divides any dtype by 255
                batch.images = as_float(batch.images) * 255
            return to_fastai(batch) if len(batch) else None

        is_thread_safe = pipeline.transform is None and get_worker_info() is None
        threads = record.threads if is_thread_safe else 0
        return filter(None, prefetch_map(build, self.chunkify(indices), threads))

    def show_results(self, b: Any, out: Any, max_n: int = 9, **kwargs: Any) -> None:
        """``out`` is one dict per image in the batch's pixels, or fastai's boxes and labels.

        :meta private:
        """
        show_results(self, b, out, max_n, **kwargs)

    def _is_training(self) -> bool:
        return getattr(self.dataset, "split_idx", None) == 0

    def _augmenting(self) -> Augmenting | None:
        return self.augmenting if self.augmenting and self._is_training() else None

    def _options(self) -> PipelineOptions:
        augmenting = self._augmenting()
        inherited = {name: getattr(self, name) for name in _INHERITED}
        return PipelineOptions(**inherited, augment=augmenting.augment if augmenting else None)

    def _pipeline(self) -> SamplePipeline:
        augmenting = self._augmenting()
        transforms = augmenting.transforms if augmenting else None
        return SamplePipeline(self._options(), self._is_training(), transforms, self.warning_scope)

    def _seeded(self, s: int | None) -> AbstractContextManager[None]:
        """Seed the transforms of ``augment=``. fastai's own draw as they always do."""
        augmenting = self._augmenting()
        if augmenting is None or augmenting.transforms is None or not isinstance(s, SeededIndex):
            return nullcontext()
        return augmenting.seeder(s.seed)

    def _sample_drawer(self, prepare: Callable[[int], Sample | NoSample]) -> DrawSample:
        def draw(rng: random.Random) -> Sample | None:
            sample = prepare(draw_index(len(self.dataset), self.draws, rng))
            return sample if isinstance(sample, Sample) else None

        return draw

    def _prepare_record(self, s: int | None) -> tuple[Sample, Sequence[Any]]:
        # With no index, fastai wants any one item, to learn the types from.
        for position in range(len(self.dataset)) if s is None else [s]:
            record = self.dataset.items[position]
            sample = self._pipeline().prepare(
                record.source[record.index], int(position), getattr(s, "seed", None)
            )
            if isinstance(sample, Sample):
                break
        else:
            self._skipped += 1
            raise SkipItemException
        image = sample.image
        if image.dtype != torch.uint8 or len(image) not in CHANNEL_COUNTS:
            self._check_picture(as_float(image), sample.ref(s))
        return sample, (to_pil(image), None, None)

    def _check_picture(self, image: torch.Tensor, ref: SampleRef) -> None:
        low, high = (float(value) for value in image.aminmax())
        is_picture = len(image) in CHANNEL_COUNTS and low > -0.01 and high < 1.01
        if not is_picture and (
            item_sources.record_at(self.dataset, 0) is None or self._lone_resize() is None
        ):
            found = f"{len(image)} channels from {low:.3g} to {high:.3g}"
            raise UNREADABLE_SAMPLE.exception(
                f"{ref} has an image of {found}, and fastai's item transforms take only grey or "
                "RGB pictures, as integers or in 0..1. Rescale it in the dataset, or use "
                "batch_tfms in place of item_tfms.",
                ref,
            )

    def _prepare_item(self, s: int | None) -> tuple[Sample, Sequence[Any]]:
        frame: Any = getattr(self.dataset, "items", None)
        if not hasattr(frame, "iloc"):
            return self._prepare_parts(
                s, s or 0, item_sources.id_at(self.dataset, s, self.repeated_ids)
            )
        try:
            return self._prepare_parts(s, None, plain_id(frame.index[s or 0]))
        except BatchError as error:
            message = f"{items.describe_row(self.dataset, s or 0)}: {error}"
            raise BatchError(message, code=error.code, sample=error.sample) from None

    def _prepare_parts(
        self, s: int | None, position: int | None, image_id: object
    ) -> tuple[Sample, Sequence[Any]]:
        parts, warning = super().create_item(s), None
        if isinstance(image := parts[0], Image.Image):
            upright, warning = apply_exif_rule(
                image, self.exif, None, SampleRef(position, image_id)
            )
            if upright is not image:
                parts = (retain_type(upright, image), *parts[1:])
        raw, pipeline = items.sample_before_transforms(parts, image_id), self._pipeline()
        if len(parts) == 1:  # there is no getter of boxes for keys to look into
            pipeline.options.keys = None
        if pipeline.transform is not None:
            raw = as_chw(parts[0]), raw[1]
        sample = pipeline.prepare(raw, position, getattr(s, "seed", None))
        assert not isinstance(sample, NoSample)
        if pipeline.transform is not None:
            parts = (self._as_item_image(sample, parts[0]), *parts[1:])
        sample.record.path = item_sources.path_at(self.dataset, s)
        sample.record.warn(warning)
        return sample, parts

    def _as_item_image(self, sample: Sample, like: Any) -> Any:
        """A transformed image, of the kind that its block gave."""
        if isinstance(like, torch.Tensor):
            return type(like)(sample.image)
        self._check_picture(as_float(sample.image), sample.ref())
        return retain_type(to_pil(sample.image).convert(like.mode), like)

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

    def _set_draws(self, draws: np.ndarray | None) -> None:
        self.draws = draws
        if draws is not None and self.shuffle and self.n == len(draws):
            self.n: int = epoch_length(draws)
