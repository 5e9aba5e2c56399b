"""Predict on images in any form, one batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale
from tqdm.auto import tqdm

from lit_collate.evaluation.preprocessing import Preprocessing
from lit_collate.inputs.parse import parse_sample
from lit_collate.io.image_inputs import ImageLike, InputImage, open_image_input, several_images
from lit_collate.loading.pipeline import NoSample, PipelineOptions, SamplePipeline
from lit_collate.models.adapters.base import IMAGE_CHANNELS, IMAGE_DTYPE
from lit_collate.models.predictions import select_rows, with_names
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import SampleRef, check_count
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import SizeLike, as_size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, IMAGE_RANGE
from lit_collate.structures.pixels import as_float
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import (
    MIN_SCORE,
    Detections,
    MapDataset,
    Prediction,
    SampleTransform,
)
from lit_collate.transforms.val_transforms import ValTransform


def predict(
    detect: Callable[[DetectionBatch], list[Prediction]],
    record: TrainingRecord,
    images: ImageLike | Iterable[ImageLike] | MapDataset,
    min_score: float | None = None,
    *,
    size: SizeLike | None = None,
    batch_size: int = 8,
    transform: SampleTransform | None = None,
) -> Detections | list[Detections]:
    """Detect objects in one image or in several, which are prepared as ``record`` says.

    ``detect`` takes a batch on the CPU, and gives detections in its pixels. The other arguments
    are those of `DetectionModule.predict`.
    """
    check_count("batch_size", batch_size)
    size = record.size if size is None else as_size(size)
    given = Preprocessing(size, record.mode, record.normalisation, record.channels)
    names = record.classes and record.classes.names
    min_score = MIN_SCORE if min_score is None else min_score
    predictor = Predictor(
        detect, given, names, min_score, batch_size, transform or record.transform
    )
    if (several := several_images(images)) is None:
        return predictor([cast(ImageLike, images)])[0]
    return predictor(several)


@dataclass
class Predictor:
    """Prepares images as in training, and returns detections in their original pixels."""

    detect: Callable[[DetectionBatch], list[Prediction]]
    """Gives detections in the batch's own pixels."""
    preprocessing: Preprocessing
    classes: Sequence[str] | None
    min_score: float
    batch_size: int
    transform: SampleTransform | None = None

    def __post_init__(self) -> None:
        given = self.preprocessing
        options = PipelineOptions(given.size, given.mode, normalisation=given.normalisation)
        transform = None if self.transform is None else ValTransform(self.transform)
        self._pipeline = SamplePipeline(options, transform=transform)
        if given.size is None:  # padding would make a result depend on the rest of its batch
            self.batch_size = 1

    def __call__(self, images: Iterable[ImageLike | InputImage]) -> list[Detections]:
        total = len(images) if isinstance(images, Sized) else None
        is_short = total is not None and total <= 1
        bar = tqdm(self._each(images), "Predicting", total, unit="image", disable=is_short)
        return list(bar)

    def _each(self, images: Iterable[ImageLike | InputImage]) -> Iterator[Detections]:
        samples = (self._prepare(image, position) for position, image in enumerate(images))
        while chunk := list(itertools.islice(samples, self.batch_size)):
            if len({sample.image.dtype for sample in chunk}) > 1:
                for sample in chunk:
                    sample.image = as_float(sample.image)
            batch = self._pipeline.collate(chunk)
            chunk.clear()
            best = [self._best(found) for found in self.detect(batch)]
            for found, record in zip(batch.restore(best), batch.origins):
                yield self._described(found, record)

    def _prepare(self, image: ImageLike | InputImage, position: int) -> Sample:
        given = self.preprocessing
        reduced_for = given.size if self.transform is None else None
        opened = open_image_input(image, reduced_for, given.mode)
        sample = parse_sample(self._pixels(opened, position), self._pipeline.options, position)
        sample.size, sample.record.path = opened.size, opened.path
        sample.record.id = opened.image_id
        prepared = self._pipeline.prepare(sample, position)
        assert not isinstance(prepared, NoSample)
        return prepared

    def _pixels(self, opened: InputImage, position: int) -> Tensor:
        """Convert the pixels to the model's channels, and refuse those whose range is unknown."""
        pixels, channels, ref = opened.pixels, self.preprocessing.channels, SampleRef(position)
        if channels == 3 and len(pixels) in (1, 4):
            pixels = pixels[:3].expand(3, -1, -1)
        elif channels == 1 and len(pixels) == 3:
            pixels = rgb_to_grayscale(pixels)
        if len(pixels) != channels:
            raise IMAGE_CHANNELS.exception(
                f"{ref} has an image of {len(pixels)} channels, and the model takes {channels}. "
                'Open images with .convert("RGB"), or build the model for these channels.',
                ref,
            )
        may_be_raw = self.transform or self.preprocessing.normalisation or channels != 3
        if pixels.dtype not in (torch.uint8, torch.uint16) and not may_be_raw:
            if not pixels.is_floating_point():
                raise IMAGE_DTYPE.exception(
                    f"{ref} has pixels of {pixels.dtype}, whose range is unknown. Cast them to "
                    "uint8.",
                    ref,
                )
            low, high = (float(value) for value in pixels.aminmax())
            if high > BRIGHTEST_NORMALISED:
                raise IMAGE_RANGE.exception(
                    f"{ref} has float pixels from {low:.3g} to {high:.3g}: they look like 0..255. "
                    "Divide by 255, or use v2.ToDtype(torch.float32, scale=True).",
                    ref,
                )
        return pixels

    def _best(self, found: Prediction) -> Prediction:
        order = found["scores"].argsort(descending=True, stable=True)
        is_kept = (found["scores"] >= self.min_score) & found["boxes"].isfinite().all(dim=1)
        return select_rows(found, order[is_kept[order]])

    def _described(self, found: Prediction, record: SampleRecord) -> Detections:
        named = with_names(found, self.classes or ())
        on_cpu = {name: v.cpu() if isinstance(v, Tensor) else v for name, v in named.items()}
        of_dataset = {} if record.id is None else {"image_id": record.id}
        return cast(Detections, {**on_cpu, "path": record.path, **of_dataset})
