"""Load the images of `DetectionDataLoaders`: as fastai's items, or directly as batches.

A `Record` is one entry of fastai's ``Datasets``. It is not the `SampleRecord` that travels with a
sample, so variables call it ``entry``.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import torch
from fastai.vision.core import PILImage
from PIL import Image
from torch import Tensor

from fastai_ext.batches import Batch, to_fastai
from fastai_ext.options import OPTION_UNUSED
from lit_collate.checks.box_search import MAX_SEARCHED
from lit_collate.inputs.class_matching import ClassMatch
from lit_collate.inputs.datasets import parts_of
from lit_collate.inputs.parse import parse_sample
from lit_collate.inputs.seeding import seeded
from lit_collate.io.dataset import index_subset
from lit_collate.io.image_inputs import ImageLike, open_image_input
from lit_collate.io.index.shapes import SHAPE_OPTIONS
from lit_collate.io.parallel import spread_positions
from lit_collate.io.samples import load_target
from lit_collate.loading.pipeline import NoSample, PipelineOptions, SamplePipeline
from lit_collate.loading.plans import BatchPlan
from lit_collate.loading.sources import index_sources, open_source
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.pixels import as_float
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import Tiling
from lit_collate.structures.types import MapDataset
from lit_collate.transforms.augment_batch import DrawSample


class RecordSource:
    """Give a dataset's samples parsed, with labels that are positions in ``vocab``."""

    split: object = None
    """How its loaders were split, if they can follow a model's split."""
    _tiling: Tiling | None = None
    _for_windows = False
    _wants_cache = False
    _has_cache = False
    """The cache is built once a loader has said how it tiles, since that changes what it holds."""

    def __init__(
        self,
        dataset: MapDataset,
        options: PipelineOptions,
        vocab: list[str],
        match: ClassMatch | None,
        cache: bool = False,
        full_size: bool = False,
    ) -> None:
        self.options, self.vocab = options, vocab
        self._match, self._open = match, partial(open_source, full_size=full_size)
        self._wants_cache = cache
        self._read(dataset)

    def _read(self, dataset: MapDataset) -> None:
        options, match = self.options, self._match
        self.dataset, self.source = dataset, self._opened(dataset)
        self.is_indexed = index_sources(self.source) is not None
        self._full_size_source = open_source(dataset, replace(options, size=None), match=match)

    def with_dataset(self, dataset: MapDataset) -> Self:
        """The same source for other images of the same datasets."""
        other, match = copy.copy(self), self._match
        if match is not None and any(id(part) not in match.infos for part in parts_of(dataset)):
            other._match = None  # noqa: SLF001  (a new part is matched to the classes by name)
        other._read(dataset)  # noqa: SLF001
        return other

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, i: int) -> Sample | None:
        return self._parse(self.source[i], i)

    def decode_for(self, size: Size, mode: Mode) -> None:
        if (size, mode) != (self.options.size, self.options.mode):
            self.options = replace(self.options, size=size, mode=mode)
            self.source = self._opened(self.dataset)

    def decode_for_tiles(self, tiling: Tiling | None, is_training: bool) -> None:
        lacks_windows = tiling and is_training and not self._for_windows
        if tiling != self._tiling or lacks_windows or self._has_cache != self._wants_cache:
            self._tiling, self._for_windows = tiling, is_training
            self._has_cache = self._wants_cache
            self.source = self._opened(self.dataset)

    def _opened(self, dataset: MapDataset) -> MapDataset:
        options = self.options
        if self._tiling is not None:
            options = replace(options, size=self._tiling.canvas, tile_side=self._tiling.side)
        source = self._open(
            dataset,
            options,
            cache=self._has_cache,
            match=self._match,
            for_windows=self._for_windows,
        )
        return cast(MapDataset, source)

    def original(self, i: int) -> Sample:
        """A sample at its full size, for the getters. A blank one takes the place of None."""
        return self._parse(self._full_size_source[i], i) or parse_sample(
            (torch.zeros((3, 8, 8), dtype=torch.uint8), [], []), PipelineOptions()
        )

    def _parse(self, raw: object, i: int) -> Sample | None:
        if raw is None and self.options.skip_none:
            return None
        return parse_sample(raw, self.options, i)


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """One image of a dataset."""

    source: RecordSource
    index: int
    threads: int
    """How many threads load its batches, when there are no workers."""

    def __repr__(self) -> str:
        images = index_subset(self.source.dataset)
        return f"Record({self.index if images is None else images.path(self.index)!r})"


def require_shape(source: RecordSource, name: str) -> None:
    """Refuse an option such as ``masks=True``, for a dataset whose objects lack the field."""
    option = SHAPE_OPTIONS[name]
    with seeded(0):
        samples = (source[position] for position in spread_positions(len(source), MAX_SEARCHED))
        sample = next((one for one in samples if one is not None and len(one.boxes)), None)
    if sample is not None and name not in sample.fields:
        raise OPTION_UNUSED.exception(
            f'{option}=True, and {sample.ref()} has no "{name}". Give them in each target, or '
            f"read the dataset with read_dataset(..., {option}=True)."
        )


def direct_batch(
    prepare: Callable[[int, int | None], Sample | NoSample],
    pipeline: SamplePipeline,
    draw_sample: DrawSample,
    plan: BatchPlan,
) -> Batch | None:
    """Build a batch without making fastai's items. Each image is resized into it."""
    prepared = [prepare(image, seed) for image, seed in plan.seeded_images()]
    batch = pipeline.collate(prepared, draw_sample, plan)
    if batch.images.dtype != torch.uint8:  # IntToFloatTensor divides any dtype by 255
        batch.images = as_float(batch.images) * 255
    return to_fastai(batch, prepared) if len(batch) else None


def to_pil(image: Tensor) -> PILImage:
    pixels = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    if pixels.dtype != torch.uint8:
        pixels = (as_float(pixels) * 255).round().clamp(0, 255).byte()
    return PILImage(Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy()))


def open_image(entry: object) -> PILImage:
    """Open a `Record`, a path or an image in any form, with its EXIF rotation applied."""
    if isinstance(entry, Record):
        return to_pil(entry.source.original(entry.index).image)
    return to_pil(open_image_input(cast(ImageLike, entry)).pixels)


# fastai casts a getter's result to its annotation, which must therefore be a plain class.
def target_of(entry: Record) -> dict:
    source = entry.source
    images = index_subset(source.dataset)
    if images and not source.options.rename and images.index.classes[1:] == source.vocab[1:]:
        return dict(load_target(images, entry.index))  # no need to decode
    sample = source.original(entry.index)
    arrays = {"boxes": sample.boxes, "labels": sample.labels, **sample.arrays()}
    return {name: torch.tensor(v) for name, v in arrays.items()} | {"image_id": sample.record.id}


def names_of(entry: Record) -> list:
    return [entry.source.vocab[label] for label in target_of(entry)["labels"].tolist()]
