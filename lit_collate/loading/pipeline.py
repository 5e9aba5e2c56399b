"""The one path from what a dataset gives to a batch.

    parse -> box rules -> transform         `SamplePipeline.prepare`, for each sample
    augment or resize -> pad -> normalise   `SamplePipeline.collate`, for each batch

The collate, the data modules and fastai's loader all go through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import get_args

from lit_collate.inputs.parse import ParseOptions, parse_sample
from lit_collate.loading.padding import pad_samples
from lit_collate.problems.arguments import check_choice, check_count
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import MODES, Mode, Size, SizeLike, as_size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.pixels import as_float
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import OnBadBox
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.augment_batch import DrawSample, apply_augment
from lit_collate.transforms.augmentation import PipelineTransform
from lit_collate.transforms.resize import resize_samples


@dataclass(eq=False)
class PipelineOptions(ParseOptions):
    """`DetectionCollate` describes each of them."""

    size: SizeLike | None = None
    mode: Mode = "letterbox"
    max_boxes: int | None = None
    on_bad_box: OnBadBox = "raise"
    min_box_size: float = 0.0
    skip_none: bool = False
    normalisation: Normalisation | None = None
    augment: Augment | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("mode", self.mode, MODES)
        check_count("max_boxes", self.max_boxes)
        check_choice("on_bad_box", self.on_bad_box, get_args(OnBadBox))
        self.size = self.canvas

    @property
    def canvas(self) -> Size | None:
        """``size`` as a height and a width."""
        return None if self.size is None else as_size(self.size)


class NoSample(Enum):
    SKIPPED = "a sample that was None"
    EMPTY_SHARD = "the one step of a rank that has no image"


@dataclass(slots=True)
class SamplePipeline:
    options: PipelineOptions
    training: bool = False
    transform: PipelineTransform | None = None
    warning_scope: str | None = None
    """Pipelines with the same scope warn of each kind of change once between them."""
    converts_on_device: bool = False
    """Whether the host makes floats of the images on the device, which also normalises them."""

    @property
    def uses_global_rng(self) -> bool:
        return self.transform is not None and self.transform.uses_global_rng

    def __call__(self, raw_samples: Sequence[object]) -> DetectionBatch:
        return self.collate([self.prepare(raw, i) for i, raw in enumerate(raw_samples)])

    def prepare(
        self, raw: object, position: int | None = None, seed: int | None = None
    ) -> Sample | NoSample:
        """``position`` names the sample in errors, and ``seed`` picks its augmentation."""
        options = self.options
        if raw is None and options.skip_none:
            return NoSample.SKIPPED
        sample = parse_sample(raw, options, position)
        sample.apply_box_rules(options.on_bad_box, position)
        if self.training:
            sample.drop_crowds()
        if self.transform is not None:
            sample = self.transform.apply(sample, position, seed or 0, options.per_box)
        if seed is not None and options.augment is not None:
            sample.record.seed = seed
        if (normalisation := options.normalisation) is not None:
            sample.record.warn(normalisation.range_problem(sample.image, sample.ref(position)))
        return sample

    def collate(
        self, prepared: Sequence[Sample | NoSample], draw_sample: DrawSample | None = None
    ) -> DetectionBatch:
        options, canvas = self.options, self.options.canvas
        samples = [sample for sample in prepared if isinstance(sample, Sample)]
        if options.augment is not None and samples:
            augment = options.augment
            images, samples = apply_augment(samples, augment, canvas, options.mode, draw_sample)
        else:
            images = resize_samples(samples, canvas, options.mode)
        batch = pad_samples(
            images,
            samples,
            options.max_boxes,
            options.min_box_size,
            self.warning_scope,
            skipped=sum(sample is NoSample.SKIPPED for sample in prepared),
        )
        batch.classes = options.classes or batch.origins.shared_classes
        if (normalisation := options.normalisation) is not None:
            normalisation.check(batch.images)
            batch.normalisation = normalisation
            for record in batch.origins:
                record.normalisation = normalisation
            if batch.images.is_floating_point() or not self.converts_on_device:
                batch.images = normalisation.apply(as_float(batch.images))
        return batch
