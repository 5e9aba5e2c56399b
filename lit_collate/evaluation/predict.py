"""Predict on images in any form, for both frameworks and the command."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from lit_collate.evaluation.weak_detections import hide
from lit_collate.inputs.parse import parse_sample
from lit_collate.io.dataset import index_subset, without_subset
from lit_collate.io.image_inputs import (
    FolderImages,
    ImageLike,
    InputImage,
    open_image_input,
    several_images,
)
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.parallel import progress_bar
from lit_collate.io.samples import build_sample, load_image
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.tiles import SCORING_PIXELS
from lit_collate.models.adapters.base import IMAGE_CHANNELS, IMAGE_DTYPE
from lit_collate.models.predictions import select_rows, with_names
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import INVALID_ARGUMENT, SampleRef, check_choice, check_count
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.carrier import ANNOTATIONS, PATH, SIZE, SOURCE, Fact, path_of
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.devices import to_cpu
from lit_collate.structures.geometry import Size, SizeLike, as_size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, IMAGE_RANGE
from lit_collate.structures.pixels import as_float
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.results import expand_masks, note_classes, original_predictions
from lit_collate.structures.sample import Sample
from lit_collate.structures.targets import Detections, Prediction, SampleTransform
from lit_collate.structures.tiling import Tile, check_tile
from lit_collate.structures.types import MIN_SCORE, MapDataset
from lit_collate.transforms.val_transforms import ValTransform

MAX_DETECTIONS = Fact[int]("max_detections")
"""The cap that the user gave the model, which COCO's mAP then takes too."""


def predict(
    detect: Callable[[DetectionBatch], list[Prediction]],
    record: TrainingRecord,
    images: ImageLike | Iterable[ImageLike] | MapDataset,
    min_score: float | None = None,
    *,
    size: SizeLike | None = None,
    batch_size: int = 8,
    transform: SampleTransform | None = None,
    tile: Tile = "auto",
    rect: bool | None = None,
    max_detections: int | None = None,
) -> Detections | list[Detections]:
    """Detect objects in one image or in several, which are prepared as ``record`` says.

    ``detect`` takes a batch on the CPU, and gives detections in its pixels. ``max_detections`` is
    the cap that the user gave the model. The other arguments are `DetectionModule.predict`'s.
    """
    check_count("batch_size", batch_size)
    if min_score is not None and min_score > 1:
        raise INVALID_ARGUMENT.exception(
            f"min_score={min_score!r} would keep nothing: scores are in 0..1."
        )
    check_tile(tile)
    check_choice("rect", rect, (None, False, True))
    side = record.tile_side if tile == "auto" else int(tile) or None
    size = record.size if size is None else as_size(size)
    if size is None and side is not None:  # a model of any size sees the tiles as they are
        size = side, side
    record = replace(record, size=size, tile_side=side, transform=transform or record.transform)
    record.rect = record.rect if rect is None else rect
    record.check_transform(is_given=record.transform is not None)
    several = several_images(images)
    given = [cast(ImageLike, images)] if several is None else several
    total = len(given) if isinstance(given, Sized) else None
    source = index_subset(without_subset(images)) or given
    by_position: dict[int, Detections] = {}
    with progress_bar("Predicting", total=total, delay=1 if total == 1 else 0) as bar:
        # Without a size, padding would make a result depend on the rest of its batch.
        for positions, batch in _batches(source, record, 1 if size is None else batch_size):
            found = detect(batch)
            results = as_results(found, batch.origins, record.classes, min_score, max_detections)
            by_position.update(zip(positions, results))
            bar.update(len(batch))
    results = [by_position[position] for position in sorted(by_position)]
    for result in results:
        if result.get("image_id") is None:
            result.pop("image_id", None)
    return results[0] if several is None else results


def as_results(
    found: Sequence[Prediction],
    records: BatchRecords | None,
    classes: ClassMap | None,
    min_score: float | None,
    max_detections: int | None,
) -> list[Detections]:
    """A batch's detections as users get them: best first, named, and in the images' own pixels.

    Without ``records`` they stay in the batch's pixels.
    """
    best = [_best_first(one, classes, min_score) for one in to_cpu(found)]
    if records is not None:
        best = original_predictions(records, best, compact=True)
    results = [_shown(one, classes, min_score) for one in best]
    for result in results:
        MAX_DETECTIONS.put(max_detections, result)
    return results


def _shown(found: Prediction, classes: ClassMap | None, min_score: float | None) -> Detections:
    """The detections from ``min_score`` up. With None, those below the default are only hidden."""
    is_shown = found["scores"] >= (MIN_SCORE if min_score is None else min_score)
    named = with_names(select_rows(found, is_shown), classes.names if classes else ())
    if size := SIZE.of(found):
        expand_masks(named, size)
    shown = {**named, "path": path_of(found)}
    facts: tuple[Fact[Any], ...] = (PATH, SIZE, SOURCE, ANNOTATIONS)
    for fact in facts:
        fact.put(fact.of(found), shown)
    if classes is not None:
        note_classes(shown, classes.names, classes.first_label)
    hide(select_rows(found, ~is_shown & (min_score is None)), shown)
    return cast(Detections, shown)


def _best_first(found: Prediction, classes: ClassMap | None, min_score: float | None) -> Prediction:
    """The finite detections that are wanted, in the order of their scores."""
    order = found["scores"].argsort(descending=True, stable=True)
    is_kept = found["scores"].isfinite() & found["boxes"].isfinite().all(dim=1)
    if classes is not None:  # a model may have more labels than its data had classes
        is_kept &= found["labels"] < len(classes)
    if min_score is not None:
        is_kept &= found["scores"] >= min_score
    return select_rows(found, order[is_kept[order]])


def _batches(
    images: IndexSubset | Iterable[ImageLike | InputImage], record: TrainingRecord, batch_size: int
) -> Iterator[tuple[list[int], DetectionBatch]]:
    """Give batches, each with the positions of its images."""
    options = PipelineOptions(
        record.size,
        record.mode,
        normalisation=record.normalisation,
        tile_side=record.tile_side,
        rect=record.rect,
    )
    transform = None if record.transform is None else ValTransform(record.transform)
    pipeline = SamplePipeline(options, transform=transform)
    decoded = enumerate(_samples(images, record, options))
    samples = (cast(Sample, pipeline.prepare(sample, position)) for position, sample in decoded)
    for group in _groups(samples, options, batch_size):
        positions, chunk = list(group), list(group.values())
        group.clear()
        if len({sample.image.dtype for sample in chunk}) > 1:
            for sample in chunk:
                sample.image = as_float(sample.image)
        batch = pipeline.collate(chunk)
        chunk.clear()
        yield positions, batch


def _groups(
    samples: Iterator[Sample], options: PipelineOptions, batch_size: int
) -> Iterator[dict[int, Sample]]:
    """Gather samples of one canvas, by their positions.

    The largest group goes once a batch's worth is held, or the images kept for tiles are enough.
    """
    waiting: dict[Size | None, dict[int, Sample]] = {}
    positions, pixels = itertools.count(), 0
    for sample in samples:
        waiting.setdefault(options.canvas_for([sample.size]), {})[next(positions)] = sample
        pixels += sample.image[0].numel() if sample.record.tiles else 0
        del sample  # or it would be held while the next is decoded
        if sum(map(len, waiting.values())) == batch_size or pixels >= SCORING_PIXELS:
            pixels = 0
            yield waiting.pop(max(waiting, key=lambda canvas: len(waiting[canvas])))
    yield from waiting.values()


def _samples(
    images: IndexSubset | Iterable[ImageLike | InputImage],
    record: TrainingRecord,
    options: PipelineOptions,
) -> Iterator[Sample]:
    """Decode the images as validation does: at a reduced size, unless a transform comes first."""
    target = record.size if options.tiling is None else options.tiling.decoded_for
    reduced_for = target if record.transform is None else None
    if isinstance(images, IndexSubset):
        for position in range(len(images)):
            pixels, size = load_image(images, position, reduced_for, record.mode)
            pixels = _model_pixels(pixels, record, SampleRef(position))
            yield build_sample(images, position, pixels, size)
        return
    if isinstance(images, FolderImages):
        images = images.opened(reduced_for, record.mode)
    for position, image in enumerate(images):
        opened = open_image_input(image, reduced_for, record.mode)
        pixels = _model_pixels(opened.pixels, record, SampleRef(position))
        sample = parse_sample(pixels, options, position)
        sample.size = opened.size
        sample.record.path, sample.record.id = opened.path, opened.image_id
        yield sample


def _model_pixels(pixels: Tensor, record: TrainingRecord, ref: SampleRef) -> Tensor:
    """Convert the pixels to the model's channels, and refuse those whose range is unknown."""
    channels = record.channels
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
    may_be_raw = record.transform or record.normalisation or channels != 3
    if pixels.dtype not in (torch.uint8, torch.uint16) and not may_be_raw:
        if not pixels.is_floating_point():
            raise IMAGE_DTYPE.exception(
                f"{ref} has pixels of {pixels.dtype}, whose range is unknown. Cast them to uint8.",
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
