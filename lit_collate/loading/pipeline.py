"""The one path from what a dataset gives to a batch.

    parse -> box rules -> transform         `SamplePipeline.prepare`, for each sample
    augment or resize -> pad -> normalise   `SamplePipeline.collate`, for each batch

The collate, the data modules and fastai's loader all go through it.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from lit_collate.inputs.parse import ParseOptions, parse_sample
from lit_collate.inputs.unread import has_place_for_boxes, unread_boxes_problem
from lit_collate.loading.plans import BatchPlan
from lit_collate.loading.workers import end_with_main_process
from lit_collate.problems import check_choice, check_count
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.canvases import check_rect, rect_canvas
from lit_collate.structures.changes import warn_once
from lit_collate.structures.fields import USERS_OWN
from lit_collate.structures.flip_pairs import as_flip_pairs, check_pairs_fit
from lit_collate.structures.geometry import MODES, Mode, Size, SizeLike, as_size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.resampling import load_kernels
from lit_collate.structures.sample import NOT_STACKABLE, Sample, field_rows
from lit_collate.structures.tiling import Tiling
from lit_collate.structures.types import OnBadBox
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.augment_batch import DrawSample, apply_augment
from lit_collate.transforms.augmentation import PipelineTransform
from lit_collate.transforms.left_behind import RowWatch
from lit_collate.transforms.resize import resize_samples
from lit_collate.transforms.windows import attach_tiles, cut_window

_BOX_SETTINGS = ("max_boxes", "box_format", "on_bad_box", "per_box", "min_box_size")
_SETTINGS = ("size", "mode", "keys", "exif", "skip_none", "flip_pairs", *_BOX_SETTINGS)


@dataclass(eq=False)
class PipelineOptions(ParseOptions):
    """The options of a pipeline. `DetectionCollate` describes each."""

    size: SizeLike | None = None
    mode: Mode = "letterbox"
    max_boxes: int | None = None
    on_bad_box: OnBadBox = "raise"
    min_box_size: float = 0.0
    skip_none: bool = False
    normalisation: Normalisation | None = None
    augment: Augment | None = None
    flip_pairs: FlipPairs | None = field(default=None, kw_only=True)
    tile_side: int | None = None
    """In the images' own pixels. None leaves them whole."""
    rect: bool = False
    """Whether a batch gets the smallest of a few canvases that holds its images."""
    needs_boxes: bool = True
    """False for samples to predict on, whose annotations need not be read."""
    is_for_detector: bool = False
    """Whether the model is known to be a detector. Other models may take other annotations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("mode", self.mode, MODES)
        check_count("max_boxes", self.max_boxes)
        check_choice("on_bad_box", self.on_bad_box, get_args(OnBadBox))
        self.size, self.flip_pairs = self.canvas, as_flip_pairs(self.flip_pairs)
        if self.rect:
            check_rect(self.canvas, self.mode)

    @classmethod
    def of(cls, owner: Any, **others: Any) -> Self:
        """Read the settings that a collate and a data module both have as attributes."""
        settings = {name: getattr(owner, name) for name in _SETTINGS}
        return cls(**settings, normalisation=Normalisation.of(owner.mean, owner.std), **others)

    @property
    def canvas(self) -> Size | None:
        """``size`` as a height and a width."""
        return None if self.size is None else as_size(self.size)

    @property
    def cuts_padding(self) -> bool:
        """Whether ``rect`` has an effect. A tile fills its canvas as it is."""
        return self.rect and self.tile_side is None

    def canvas_for(self, images: Iterable[Size]) -> Size | None:
        """The canvas that images of these sizes share."""
        canvas = self.canvas
        return rect_canvas(images, canvas) if canvas and self.cuts_padding else canvas

    @property
    def tiling(self) -> Tiling | None:
        if self.tile_side is None or self.size is None:
            return None
        return Tiling(self.tile_side, as_size(self.size))


class NoSample(Enum):
    """What stands in for a sample that adds no image to its batch."""

    SKIPPED = "a sample that was None"
    EMPTY_SHARD = "the one step of a rank that has no image"


@dataclass(slots=True)
class SamplePipeline:
    """The steps from raw samples to a batch. Calling it runs all of them."""

    options: PipelineOptions
    training: bool = False
    transform: PipelineTransform | None = None
    warning_scope: str | None = None
    """Pipelines with the same scope warn of each kind of change once between them."""
    converts_on_device: bool = False
    """Whether the framework converts images to floats, and normalises them, on the device."""
    follows_split: bool = False
    """Whether a sample's own split tells if it is for training, since a collate cannot know."""
    _rows: RowWatch = field(default_factory=RowWatch, init=False, repr=False, compare=False)
    _has_seen_boxes: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.options.size is not None or self.options.augment is not None:
            load_kernels()

    @property
    def uses_global_rng(self) -> bool:
        return self.transform is not None and self.transform.uses_global_rng

    def __call__(self, raw_samples: Sequence[object]) -> DetectionBatch:
        return self.collate([self.prepare(raw, i) for i, raw in enumerate(raw_samples)])

    def prepare(
        self, raw: object, position: int | None = None, seed: int | None = None
    ) -> Sample | NoSample:
        """Read one sample, apply the box rules and run the transform.

        ``position`` names the sample in errors, and ``seed`` picks its augmentation.
        """
        options = self.options
        if raw is None and options.skip_none:
            return NoSample.SKIPPED
        sample = parse_sample(raw, options, position)
        unread = None
        if has_place_for_boxes(sample.record):
            self._has_seen_boxes = True
        elif options.needs_boxes:
            is_detection = self._has_seen_boxes or options.is_for_detector or bool(options.classes)
            unread = unread_boxes_problem(sample, position, is_detection)
        sample.apply_box_rules(options.on_bad_box, position)
        if "keypoints" in sample.fields:
            sample.flip_pairs = self._flip_pairs_of(sample, position)
        source = sample.record.source if self.follows_split else None
        if self.training or (source and source["is_for_training"]):
            sample.drop_crowds()
        if (tiling := options.tiling) is not None and self.training:
            self._rows.add(sample)  # while it has all of its boxes
            window_seed = random.getrandbits(63) if seed is None else seed
            cut_window(sample, tiling, window_seed, options.mode)
        if self.transform is not None:
            sample = self.transform.apply(sample, position, seed or 0, options.per_box)
        if tiling is not None and not self.training:
            attach_tiles(sample, tiling)
        if unread is not None and sample.record.keys_without_boxes:  # a transform may read them
            raise unread.exception()
        if seed is not None and options.augment is not None:
            sample.record.seed = seed
        if (normalisation := options.normalisation) is not None:
            normalisation.check_range(sample.image, sample.ref(position))
        return sample

    def _flip_pairs_of(self, sample: Sample, position: int | None) -> FlipPairs | None:
        """Those that were given, or else those of the sample's dataset."""
        pairs, source = self.options.flip_pairs, sample.record.source
        if pairs is None:
            pairs = sample.flip_pairs if source is None else source.get("flip_pairs")
        check_pairs_fit(pairs or (), sample.fields["keypoints"], sample.ref(position))
        return pairs

    def collate(
        self,
        prepared: Sequence[Sample | NoSample],
        draw_sample: DrawSample | None = None,
        plan: BatchPlan | None = None,
    ) -> DetectionBatch:
        """Augment or resize prepared samples, and pad them into a batch. They are used up.

        ``draw_sample`` gives one more sample, for a mosaic that needs it.
        """
        end_with_main_process()
        options, canvas = self.options, self.options.canvas
        samples = [sample for sample in prepared if isinstance(sample, Sample)]
        if plan is not None:
            for sample in samples:
                sample.is_in_plain_epoch = plan.is_plain
                sample.record.is_repeat |= plan.is_repeat
        for sample in () if self.training and options.tiling else samples:
            self._rows.add(sample)
        if options.augment is not None and samples:
            images = apply_augment(
                samples, options.augment, canvas, options.mode, draw_sample, options.cuts_padding
            )
        else:
            canvas = options.canvas_for(sample.size for sample in samples)
            images = resize_samples(samples, canvas, options.mode)
        for sample in samples:
            if options.min_box_size:
                sides = sample.boxes[:, 2:] - sample.boxes[:, :2]
                sample.drop_boxes(sides.min(axis=1) < options.min_box_size, "small")
            if options.rect:
                sample.record.is_rect = True
            self._rows.check(sample)
        skipped = sum(sample is NoSample.SKIPPED for sample in prepared)
        batch = _pad_samples(images, samples, options.max_boxes, self.warning_scope, skipped)
        batch.classes = options.classes or batch.origins.shared_classes
        if (normalisation := options.normalisation) is not None:
            normalisation.check(batch.images)
            batch.normalisation = normalisation
            for record in batch.origins:
                record.normalisation = normalisation
            if batch.images.is_floating_point() or not self.converts_on_device:
                batch.images = normalisation.to_floats(batch.images)
        return batch


def _pad_samples(
    images: Tensor,
    samples: list[Sample],
    max_boxes: int | None,
    warning_scope: str | None,
    skipped: int,
) -> DetectionBatch:
    """Make the batch from stacked images, and from samples whose boxes are on that canvas."""
    records = BatchRecords([sample.record for sample in samples])
    records.skipped = skipped
    warn_once(records, warning_scope)

    mask = _real_rows(samples, max_boxes)
    field_names = dict.fromkeys(name for sample in samples for name in sample.fields)
    meta_names = dict.fromkeys(name for sample in samples for name in sample.meta)
    original_sizes = np.array([geometry.original for geometry in records.geometries], np.int64)
    return DetectionBatch(
        images,
        _pad([sample.boxes for sample in samples] or [np.zeros((0, 4), np.float32)], mask),
        _pad([sample.labels for sample in samples] or [np.zeros(0, np.int64)], mask, fill=-1),
        torch.from_numpy(mask),
        extras={name: np.concatenate(field_rows(samples, name)) for name in field_names},
        meta={name: [sample.meta.get(name) for sample in samples] for name in meta_names},
        ids=records.ids,
        original_sizes=torch.from_numpy(original_sizes.reshape(-1, 2)),
        labelled=torch.from_numpy(np.array([record.labelled for record in records], bool)),
        changes=records.changes,
        origins=records,
        warning_scope=warning_scope,
    )


def _real_rows(samples: list[Sample], max_boxes: int | None) -> np.ndarray:
    """The ``(B, M)`` mask of the rows that are not padding."""
    counts = [len(sample.boxes) for sample in samples]
    most = max(counts, default=0)
    if max_boxes is not None and most > max_boxes:
        position = counts.index(most)
        ref = samples[position].ref(position)
        if samples[position].record.cut_on_purpose is None:
            raise NOT_STACKABLE.exception(
                f"{ref} has {most} boxes, more than max_boxes={max_boxes}. Raise max_boxes, or "
                "leave it out.",
                ref,
            )
        raise NOT_STACKABLE.exception(
            f"{ref} has {most} boxes after Augment, more than max_boxes={max_boxes}. A mosaic "
            "holds the boxes of four images, and a mixup those of two canvases. Raise max_boxes.",
            ref,
        )
    return np.arange(max_boxes or max(most, 1)) < np.array(counts)[:, None]


def _pad(rows: list[np.ndarray], mask: np.ndarray, fill: int = 0) -> Tensor:
    return torch.from_numpy(USERS_OWN.pad(np.concatenate(rows), mask, (0, 0), fill))
