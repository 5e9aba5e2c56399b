"""The one path from what a dataset gives to a batch.

    parse -> box rules -> transform         `SamplePipeline.prepare`, for each sample
    augment or resize -> pad -> normalise   `SamplePipeline.collate`, for each batch

The collate, the data modules and fastai's loader all go through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.collate import pad_samples, resize_samples
from lit_collate.core.parse import parse_sample
from lit_collate.core.pixels import as_float
from lit_collate.core.sample import Sample
from lit_collate.loading.options import PipelineOptions
from lit_collate.transforms.augment_batch import DrawSample, augment_batch
from lit_collate.transforms.augmentation import Augmentation


class NoSample(Enum):
    SKIPPED = "a sample that was None"
    EMPTY_SHARD = "the one step of a rank that has no image"


@dataclass(slots=True)
class SamplePipeline:
    options: PipelineOptions
    training: bool = False
    augmentation: Augmentation | None = None
    warning_scope: str | None = None
    """Pipelines with the same scope warn of each kind of change once between them."""
    host_converts: bool = False
    """Whether the host makes floats of the images on the device, which also normalises them."""

    @property
    def uses_global_rng(self) -> bool:
        return self.augmentation is not None and self.augmentation.uses_global_rng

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
        if self.augmentation is not None:
            sample = self.augmentation.augment(sample, position, seed or 0)
        if seed is not None and options.batch_augment is not None:
            sample.origin.seed = seed
        if (normalisation := options.normalisation) is not None:
            sample.origin.warn(normalisation.range_problem(sample.image, sample.ref(position)))
        return sample

    def collate(
        self, prepared: Sequence[Sample | NoSample], draw_sample: DrawSample | None = None
    ) -> DetectionBatch:
        options, canvas = self.options, self.options.canvas
        samples = [sample for sample in prepared if isinstance(sample, Sample)]
        if options.batch_augment is not None and samples:
            augment = options.batch_augment
            images, samples = augment_batch(samples, augment, canvas, options.mode, draw_sample)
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
            if batch.images.is_floating_point() or not self.host_converts:
                batch.images = normalisation.apply(as_float(batch.images))
        return batch
