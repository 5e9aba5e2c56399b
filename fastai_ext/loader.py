"""The DataLoader that `SafeBBoxBlock` brings with it."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from fastai.data.core import Datasets, TfmdDL
from fastai.data.load import SkipItemException, fa_collate
from fastai.data.transforms import Normalize, ToTensor
from fastai.vision.core import BBoxLabeler
from torch import Tensor
from torch.utils.data import get_worker_info

from fastai_ext import items, tiles
from fastai_ext.batches import Batch, Item, one_pass, to_fastai
from fastai_ext.fields import find_fields, has_shapes, left_behind_error
from fastai_ext.options import (
    INHERITED_OPTIONS,
    OPTION_UNUSED,
    Augmentation,
    check_keywords,
    take_augmentations,
    with_normalize,
)
from fastai_ext.pipeline import BoxPipeline
from fastai_ext.planning import PlannedDL, PlannedImages
from fastai_ext.predicting import ValidationSteps
from fastai_ext.records import direct_batch, to_pil
from fastai_ext.results import show_batch, show_results
from fastai_ext.transforms import SquareResize, warn_of_crops
from fastai_ext.vocab import match_vocab, set_vocab
from lit_collate.loading.pipeline import NoSample, PipelineOptions, SamplePipeline
from lit_collate.loading.plans import (
    BatchPlan,
    draw_image,
)
from lit_collate.loading.tiles import scoring_batch_size
from lit_collate.loading.workers import choose_parallelism, local_ranks, prefetch_map
from lit_collate.problems import INVALID_ARGUMENT, check_choice
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.changes import new_warning_scope
from lit_collate.structures.classes import Rename, checked_rename
from lit_collate.structures.geometry import Mode
from lit_collate.structures.normalisation import Normalisation, PerChannel
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import Tile, check_tile
from lit_collate.structures.types import BoxDict, BoxFormat, ExifRule, OnBadBox
from lit_collate.transforms.augment_batch import DrawSample
from lit_collate.transforms.augmentation import AugmentLike

_FIXED = ("classes", "rename", "mean", "std", "balance", "sample_weights", "tile", "rect")
"""The options that take effect while the loaders are made, and so cannot be changed later."""
_FIXED_FOR_RECORDS = ("box_format", "keys", "exif", "skip_none", "per_box")
"""The same, in `DetectionDataLoaders`, whose datasets parse their own samples."""
_ITEM_HOOKS = ("create_item", "do_item", "create_batch", "do_batch")


def _batch_or_repeat(
    build: Callable[[BatchPlan], Batch | None], count: int, plan: BatchPlan
) -> Batch | None:
    """If all of a plan's samples are skipped, take the next images that load, as repeats."""
    others = (
        replace(plan, images=[(image + shift) % count for image in plan], is_repeat=True)
        for shift in range(1, count)
    )
    return next(filter(None, map(build, chain([plan], others))), None)


class DetectionDL(PlannedDL):
    """The loader behind `SafeBBoxBlock` and `DetectionDataLoaders`, which pass their options to it.

    ``create_item`` prepares a sample, fastai's item transforms run, and ``create_batch`` collates.
    An option that is assigned later, as in ``dls.train.augment = Augment()``, takes effect from
    the next pass, or is refused if the loaders would have to be made again.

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
        rename: each old class name's new one, or None to drop it. It applies before ``classes``.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation. ``ImageBlock`` ignores it, so with
            ``"auto"`` a rotated image with boxes is refused.
        skip_none: leave out, and count, samples that are None.
        max_boxes: pad to exactly this many rows, for fixed shapes. More boxes raise.
        min_box_size: drop boxes with a side under this many pixels after the resize.
        per_box: the names of your own per-box fields. In a DataBlock they are keys of the dict
            that the getter of the boxes returns.
        flip_pairs: the positions of the keypoints that swap in a mirror. None is what the dataset
            says. While they are not known, keypoints are never mirrored.
        mean: subtracted from each channel, after the images are made floats in 0..1. It is
            undone ahead of a detector that normalises its input itself.
        std: what they are then divided by.
        balance: show images with rare classes more than once in each epoch.
        sample_weights: one relative weight per training image, for how often it is drawn.
        augment: a `lit_collate.Augment`, or a v2 or albumentations transform, for training only.
        tile: "auto" cuts images into tiles if their objects are too small to learn whole. False
            never does, and a number is a tile's side in the image's own pixels.
        rect: make batches of like shape, each on a canvas that fits it. None is as the model was
            trained, or else False.
        kwargs: those of ``TfmdDL``. A keyword that it does not know raises.

    Example:
        >>> import lit_collate as lc
        >>> from fastai_ext import DetectionDataLoaders, DetectionDL
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dls = DetectionDataLoaders.from_path(path, size=64, bs=4, max_boxes=20)
        >>> isinstance(dls.train, DetectionDL), tuple(dls.one_batch()[1].shape)
        (True, (4, 20, 4))
    """

    tile: Tile = "auto"
    rect: bool | None = None
    _window_mode: Mode = "letterbox"
    _rename: Rename | None = None
    _skipped = 0
    """How many samples have been None since the last batch."""
    _plan: BatchPlan | None = None
    _seed: int | None = None
    """Of the batch and the item that are being made, since fastai's hooks do not pass them on."""

    def __init__(
        self,
        dataset: Datasets,
        *args: object,
        do_setup: bool = True,
        on_bad_box: OnBadBox = "raise",
        box_format: BoxFormat | None = None,
        keys: Mapping[str, str] | None = None,
        classes: Sequence[str] | None = None,
        rename: Rename | None = None,
        exif: ExifRule = "auto",
        skip_none: bool = False,
        max_boxes: int | None = None,
        min_box_size: float = 0.0,
        per_box: Sequence[str] = (),
        flip_pairs: FlipPairs | None = None,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        balance: bool = False,
        sample_weights: Sequence[float] | None = None,
        augment: AugmentLike | Augmentation | None = None,
        tile: Tile = "auto",
        rect: bool | None = None,
        **kwargs: Any,
    ) -> None:
        check_keywords(kwargs)
        check_tile(tile)
        check_choice("rect", rect, (None, False, True))
        self.__dict__.update(tile=tile, rect=rect, uses_rect=bool(rect))
        kwargs["after_item"], augmentations = take_augmentations(kwargs.get("after_item"))
        if (normalisation := Normalisation.of(mean, std)) is not None:
            kwargs["after_batch"] = with_normalize(kwargs.get("after_batch"), normalisation)
        if kwargs.get("num_workers") is None and len(args) < 3:
            kwargs["num_workers"] = choose_parallelism(False, False, local_ranks()).workers
        self._rename = checked_rename(rename)
        if (classes is not None or rename) and do_setup:
            set_vocab(dataset, classes, self._rename)
        super().__init__(dataset, *args, do_setup=False, **kwargs)
        self.on_bad_box, self.box_format, self.keys = on_bad_box, box_format, keys
        self.exif, self.skip_none = exif, skip_none
        self.max_boxes, self.min_box_size = max_boxes, min_box_size
        self.per_box, self.flip_pairs = per_box, flip_pairs
        self.repeated_ids = items.find_repeated_ids(self.dataset)
        self.after_item: BoxPipeline = BoxPipeline(self.after_item)
        self.after_batch: BoxPipeline = BoxPipeline(self.after_batch)
        self.warning_scope = self.after_batch.warning_scope = new_warning_scope()
        if not do_setup:  # it is being made from another loader, by `new`
            return
        if isinstance(augment, Augmentation):
            self._set_augmentation(augment)
        else:
            self._set_augmentation(Augmentation(*augmentations, augment))
        self._check_rect()
        self._set_weights(balance, sample_weights)
        self.has_own_normalisation = any(  # a bare Normalize() measures one batch
            isinstance(tfm, Normalize) and tfm.mean is not None for tfm in self.after_batch.fs
        )
        for pipeline in (self.after_item, self.before_batch, self.after_batch):
            pipeline.setup(self)
        warn_of_crops([*self.after_item.fs, *self.after_batch.fs])
        self.use_tiles(tiles.choose_auto_side(self) if tile == "auto" else None)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Learners from the first release lack most options, and have one other name."""
        added_since: dict[str, object] = {
            "box_format": None,
            "keys": None,
            "exif": "auto",
            "skip_none": False,
            "max_boxes": None,
            "min_box_size": 0.0,
            "per_box": (),
            "flip_pairs": None,
            "repeated_ids": {},
        }
        self.__dict__.update(added_since | state)
        if "speaker" in state:
            self.warning_scope = self.__dict__.pop("speaker")

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED or name in vars(self):
            self._check_changeable(name)
        super().__setattr__(name, value)

    @property
    def augment(self) -> AugmentLike | None:
        """The training loader's augmentation. Assigning it replaces any that ``item_tfms`` held."""
        return (
            self.augmentation.given[-1] if self.augmentation and self.augmentation.given else None
        )

    @augment.setter
    def augment(self, augment: AugmentLike | None) -> None:
        if augment is not None and not self._is_training():
            raise OPTION_UNUSED.exception(
                "augment has no effect outside training. Set dls.train.augment."
            )
        self._set_augmentation(Augmentation(augment))

    @property
    def tile_side(self) -> int | None:
        """The side of the tiles in use, in the images' own pixels. None if images stay whole."""
        return None if self._tiling is None else self._tiling.side

    def use_tiles(self, auto_side: int | None) -> None:
        """Tile as ``tile=`` says from now on, with this meaning of ``"auto"``.

        :meta private:
        """
        side = auto_side if self.tile == "auto" else int(self.tile) or None
        was_tiled, self._tiling = self._tiling is not None, None
        if side is not None:
            self._tiling, self._window_mode = tiles.tiling_for(self, side)
            if self.bs and not self._is_training():
                images = tiles.images_behind(self.dataset)
                self.bs: int = scoring_batch_size(images, self._tiling, self.bs)
        self._decode_for_tiles()
        if was_tiled or side is not None:
            self._set_draws(self.draws)

    def rect_for(self, of_model: bool) -> bool:
        """What ``rect=`` means for a model that was, or was not, trained with it.

        :meta private:
        """
        if self.rect is not None:
            return self.rect
        return of_model and ValidationSteps(self).rect_obstacle() is None

    def new(
        self, dataset: Datasets | None = None, cls: type[TfmdDL] | None = None, **kwargs: Any
    ) -> TfmdDL:
        inherited = {name: getattr(self, name) for name in INHERITED_OPTIONS}
        if dataset is not None and dataset is not self.dataset and not items.record_at(dataset):
            match_vocab(dataset, self._rename, is_split="rename" in kwargs)
            if self._is_training() and getattr(dataset, "split_idx", None):
                self._leave_out(dataset)
        inherited |= {"tile": self.tile, "rect": self.rect}
        loader = super().new(dataset, cls, **inherited | kwargs)
        loader._rename = self._rename  # noqa: SLF001
        loader.warning_scope = loader.after_batch.warning_scope = self.warning_scope
        if loader.dataset is self.dataset and isinstance(loader, DetectionDL):
            loader._take_over(self, kwargs)  # noqa: SLF001
        if isinstance(loader, DetectionDL):
            loader.use_tiles(self.tile_side)
            loader.uses_rect = loader.rect_for(self.uses_rect)
        return loader

    def without_augment(self) -> "DetectionDL":
        """A copy of this loader with its transforms, and with no `Augment`.

        :meta private:
        """
        loader = copy.copy(self)
        loader.augmentation = self.augmentation and self.augmentation.without_augment()
        return loader

    def before_iter(self) -> None:
        super().before_iter()
        self._decode_for_tiles()  # another loader may share the source
        self._check_rect()  # transforms may have been added
        self.after_item.cuts_padding = self._size_to_cut() is not None
        self._canvases()  # or each worker would read the sizes

    def after_iter(self) -> None:
        if augmentation := self._active_augmentation():
            augmentation.end_epoch()

    def __iter__(self) -> Iterator[Batch]:
        return one_pass(self)

    def create_item(self, s: int | None) -> Item:
        """Make one item, and apply the box rules while the boxes are in the image's own pixels.

        :meta private:
        """
        if items.record_at(self.dataset, s) is not None:
            return self._item_from_record(s)
        run_blocks = partial(super().create_item, s)
        pipeline, is_renamed = self._pipeline(), bool(self._rename)
        with self._seeded(self._seed):
            return items.prepare_item(
                self.dataset, s, self._seed, run_blocks, pipeline, self.repeated_ids, is_renamed
            )

    def create_batch(self, b: Sequence[Item]) -> Batch:
        # A block's before_batch could not do the padding, since a user's own replaces it.
        if self.prebatched:
            return super().create_batch(b)
        skipped, self._skipped = self._skipped, 0
        options = replace(self._options(), box_format=None, keys=None, skip_none=True)
        if (size := self._size_to_cut()) is not None:
            options.size, options.rect = size, True
        pipeline = SamplePipeline(options, warning_scope=self.warning_scope)

        def prepare(item: Item | None) -> Sample | NoSample:
            return pipeline.prepare(item and items.item_to_sample(item, options))

        prepared = [prepare(item) for item in (*b, *[None] * skipped)]
        draw_sample = self._sample_drawer(lambda *draw: prepare(self._seeded_item(*draw)))
        batch = pipeline.collate(prepared, draw_sample, self._plan)
        if batch.origins.has_tiles:
            tiles.run_item_steps(self, batch.origins)
        first = b[0]
        parts = to_fastai(batch, prepared, type(first[0]))[: len(first)]
        if len(first) > 3:  # there are further blocks
            return (*parts, *fa_collate([item[3:] for item in b]))
        return parts

    def do_batch(self, b: Sequence[Item]) -> Batch:
        batch = super().do_batch(b)
        fields = [] if self.prebatched else [one for item in b for one in find_fields(*item)]
        if fields and len(b[0]) > 1 and not find_fields(*batch):
            raise left_behind_error(fields, "Your before_batch or create_batch")
        return batch

    def create_batches(self, indices: Iterable[int]) -> Iterator[Batch]:
        """Take the direct path from records to batches, where that gives the same result.

        :meta private:
        """
        if not self._is_planned():
            return super().create_batches(indices)
        if not isinstance(indices, PlannedImages):  # the user has replaced `sample`
            indices = PlannedImages(map(BatchPlan, self.chunkify(indices)))
        build, threads = self._batch_builder()
        if indices.keeps_steps:
            build = partial(_batch_or_repeat, build, len(self.dataset))
        return filter(None, prefetch_map(build, indices.plans, threads))

    def show_batch(
        self,
        b: Batch | None = None,
        max_n: int = 9,
        ctxs: object = None,
        show: bool = True,
        unique: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Show a batch as fastai does, or in a grid of our own if it has shapes.

        :meta private:
        """
        if b is None:
            b = (self.new(get_idxs=lambda: [0] * (self.bs or 1)) if unique else self).one_batch()
        if show and ctxs is None and len(b) > 2 and has_shapes(find_fields(*b)):
            return show_batch(self, b, max_n, **kwargs)
        return super().show_batch(b, max_n, ctxs, show, **kwargs)

    def show_results(
        self, b: Batch, out: Sequence[BoxDict] | Sequence[Tensor], max_n: int = 9, **kwargs: Any
    ) -> None:
        """Show predictions: one dict per image in the batch's pixels, or fastai's boxes and labels.

        :meta private:
        """
        show_results(self, b, out, max_n, **kwargs)

    def _batch_builder(self) -> tuple[Callable[[BatchPlan], Batch | None], int]:
        """What turns a plan into a batch, and on how many threads it may run."""
        entry, resize = items.record_at(self.dataset), self._lone_resize()
        if entry is None or resize is None:
            return self._batch_of_items, 0
        pipeline = self._pipeline()
        pipeline.options.size, pipeline.options.mode = resize.size, resize.mode
        pipeline.options.rect = self.uses_rect
        prepare = partial(self._prepare_record, pipeline)
        build = partial(direct_batch, prepare, pipeline, self._sample_drawer(prepare))
        is_thread_safe = pipeline.transform is None and get_worker_info() is None
        return build, entry.threads if is_thread_safe else 0

    def _batch_of_items(self, plan: BatchPlan) -> Batch | None:
        tried = [self._seeded_item(image, seed) for image, seed in plan.seeded_images()]
        made, self._plan = [item for item in tried if item is not None], plan
        try:
            return self.do_batch(made) if made else None
        finally:
            self._plan = None

    def _seeded_item(self, image: int, seed: int | None) -> Item | None:
        self._seed = seed
        try:
            return self.do_item(image)
        finally:
            self._seed = None

    def _item_from_record(self, s: int | None) -> Item:
        pipeline = self._pipeline()
        for position in range(len(self.dataset)) if s is None else [s]:
            if isinstance(sample := self._prepare_record(pipeline, position, self._seed), Sample):
                if self._lone_resize() is None:  # or else batches are not made of items
                    items.check_fits_pil(sample, s)
                return items.sample_to_item(sample, to_pil(sample.image))
        self._skipped += 1
        raise SkipItemException

    def _prepare_record(
        self, pipeline: SamplePipeline, position: int, seed: int | None
    ) -> Sample | NoSample:
        entry = self.dataset.items[position]
        with self._seeded(seed):
            return pipeline.prepare(entry.source[entry.index], int(position), seed)

    def _lone_resize(self) -> SquareResize | None:
        """The `SquareResize`, if the user has added no other step between an item and its batch."""
        if self.prebatched or any(self._is_replaced(hook, DetectionDL) for hook in _ITEM_HOOKS):
            return None
        steps = [
            tfm
            for tfm in (*self.after_item.fs, *self.before_batch.fs)
            if getattr(tfm, "moves_boxes", True)
            and not isinstance(tfm, ToTensor | BBoxLabeler)
            and tfm.name != "noop"
        ]
        if len(steps) != 1 or type(resize := steps[0]) is not SquareResize:
            return None
        return resize if self._tiling is None or self._tiling.canvas == resize.size else None

    def _options(self) -> PipelineOptions:
        augmentation = self._active_augmentation()
        inherited = {name: getattr(self, name) for name in INHERITED_OPTIONS}
        augment = augmentation.augment if augmentation else None
        return PipelineOptions(**inherited, augment=augment, is_for_detector=True)

    def _pipeline(self) -> SamplePipeline:
        augmentation = self._active_augmentation()
        transform = augmentation.transform if augmentation else None
        options = self._options()
        if (tiling := self._tiling) is not None:
            options.size, options.mode = tiling.canvas, self._window_mode
            options.tile_side = tiling.side
        return SamplePipeline(options, self._is_training(), transform, self.warning_scope)

    def _decode_for_tiles(self) -> None:
        if entry := items.record_at(self.dataset):
            entry.source.decode_for_tiles(self._tiling, self._is_training())

    def _seeded(self, seed: int | None) -> AbstractContextManager[None]:
        """Seed the transforms of ``augment=``. fastai's own draw as they always do."""
        augmentation = self._active_augmentation()
        if augmentation is None or augmentation.transform is None or seed is None:
            return nullcontext()
        return augmentation.seeder(seed)

    def _sample_drawer(self, prepare: Callable[[int, int], Sample | NoSample]) -> DrawSample:
        """How mosaic and mixup get a further random sample."""

        def draw(rng: random.Random) -> Sample | None:
            sample = prepare(*draw_image(len(self.dataset), self.draws, rng))
            return sample if isinstance(sample, Sample) else None

        return draw

    def _check_rect(self) -> None:
        if self.uses_rect and (obstacle := ValidationSteps(self).rect_obstacle()):
            raise INVALID_ARGUMENT.exception(
                f"rect=True cuts the padding off a letterbox, and {obstacle}. Resize with one "
                "SquareResize(size) in item_tfms and nothing else, or pass rect=False."
            )

    def _check_changeable(self, name: str) -> None:
        if name in _FIXED or (name in _FIXED_FOR_RECORDS and items.record_at(self.dataset)):
            raise INVALID_ARGUMENT.exception(
                f"{name} cannot be changed once the loaders are made. Make them again with {name}=."
            )

    def _take_over(self, other: "DetectionDL", changes: Mapping[str, Any]) -> None:
        """Take the augmentation and weights of a loader of the same data, unless they change."""
        for name in changes.keys() & {"classes", "rename", *_FIXED_FOR_RECORDS}:
            self._check_changeable(name)
        self.augmentation, self.is_balanced = other.augmentation, other.is_balanced
        self._sizes = other._image_sizes() if other.uses_rect else other._sizes  # noqa: SLF001
        if "augment" in changes:
            self._set_augmentation(Augmentation(changes["augment"]))
        if changes.keys() & {"balance", "sample_weights"}:
            self._set_weights(changes.get("balance", False), changes.get("sample_weights"))
        else:
            self._set_draws(other.draws)

    def _set_augmentation(self, augmentation: Augmentation) -> None:
        if augmentation.given and len(getattr(self.dataset, "tls", ())) > 3:
            raise UNREADABLE_SAMPLE.exception(
                "The items have blocks after the labels, which augment= cannot move with the "
                "image. Use fastai's own transforms for this DataBlock."
            )
        self.augmentation = augmentation if augmentation.given else None
