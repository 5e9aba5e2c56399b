"""Where the pipeline gets its raw samples: a user's dataset, or the fast path from our index."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.utils.data import IterableDataset

from lit_collate.inputs.class_matching import ClassMatch, match_classes
from lit_collate.inputs.datasets import (
    DatasetInfo,
    is_stream,
    litdata_class_names,
    parts_of,
    replace_parts,
)
from lit_collate.inputs.parse import DatasetSample, parse_sample
from lit_collate.inputs.seeding import seeded
from lit_collate.io.cache import ImageCache
from lit_collate.io.dataset import index_subset
from lit_collate.io.images import decode_together
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.parallel import progress_bar, spread_positions
from lit_collate.io.samples import build_sample, image_tensor, load_image
from lit_collate.loading.litdata import open_litdata
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.store import ImageStore
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.reads import watch_reads
from lit_collate.structures.resampling import resample
from lit_collate.structures.results import class_map
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import Tiling
from lit_collate.structures.types import AnyDataset, MapDataset
from lit_collate.transforms.augment import largest_view

if TYPE_CHECKING:
    from lit_collate.loading.litdata_private import StreamingDataset

_MAX_LOOKED_AT = 8


class IndexSource:
    """The samples of a dataset from `read_dataset`, cached or decoded at a reduced size."""

    own_classes: ClassMap | None = None
    """Set if its labels are to be matched by name to other classes."""

    def __init__(
        self,
        images: IndexSubset,
        canvas: Size,
        mode: Mode,
        cache: bool,
        target_size: Size | None,
        tiling: Tiling | None = None,
        store: ImageStore | None = None,
    ) -> None:
        """``target_size`` is the canvas to decode for; None decodes in full.

        An image that ``tiling`` cuts is decoded for its tiles instead, and is kept in ``store``.
        """
        self.images, self.mode, self.target_size = images, mode, target_size
        self.tiling, self.store = tiling, store
        self.cache = ImageCache(images, canvas, mode, tiling) if cache else None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> object:
        if self.store and self._is_cut(i):
            sample = self.store.get((id(self), i), partial(self._load, i))
        else:
            sample = self._load(i)
        return self._with_classes(sample)

    def load_together(self, positions: Sequence[int]) -> list[object]:
        """Decode whole images, in less time than one by one."""
        images, samples = self.images, []
        files = map(images.file, positions)
        decoded = decode_together(files, images.index.exif, self.target_size, self.mode)
        for i, (pixels, size) in zip(positions, decoded):
            images.check_size(i, size)
            samples.append(self._with_classes(build_sample(images, i, image_tensor(pixels), size)))
        return samples

    def _with_classes(self, sample: Sample | None) -> object:
        return sample if self.own_classes is None else DatasetSample(sample, self.own_classes)

    def _declared_size(self, i: int) -> Size:
        return self.images.index.size(self.images.rows[i])

    def _is_cut(self, i: int) -> bool:
        return self.tiling is not None and self.tiling.cuts(self._declared_size(i))

    def _load(self, i: int) -> Sample:
        if cached := self.cache.get(i) if self.cache else None:
            image, size = cached
            self.images.check_size(i, size)
        elif self.tiling is not None and self._is_cut(i):
            image, size = load_image(self.images, i, self.tiling.kept(self._declared_size(i)))
            image = resample(image, self.tiling.kept(size))
        else:
            image, size = load_image(self.images, i, self.target_size, self.mode)
        return build_sample(self.images, i, image, size)


@dataclass(eq=False, repr=False)
class DescribedSource:
    """A user's dataset, whose samples each get its `DatasetInfo`."""

    dataset: MapDataset
    info: DatasetInfo
    options: PipelineOptions

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, i: int) -> object:
        ids, sizes = self.info.ids, self.info.sizes
        image_id, size = ids[i] if ids else None, sizes[i] if sizes else None
        with watch_reads() as class_lists:
            raw = self.dataset[i]
        info = self.info
        if info.unnamed and len(class_lists) == 1:
            # A wrapper has replaced a folder's labels. They hold if no class changes its label.
            own, in_use = class_map(class_lists.pop()), self.options.class_map
            if in_use and own.renamed(self.options.rename).first_conflict(in_use) is None:
                info = info._replace(own=own)
        return info.describe(raw, image_id, size)


@dataclass(eq=False, repr=False)
class DescribedStream(IterableDataset[object]):
    """`DescribedSource` for an iterable dataset."""

    dataset: Iterable[object]
    info: DatasetInfo

    def __iter__(self) -> Iterator[object]:
        return map(self.info.describe, self.dataset)


def open_source(
    dataset: AnyDataset,
    options: PipelineOptions,
    cache: bool = False,
    full_size: bool = False,
    match: ClassMatch | None = None,
    for_windows: bool = False,
) -> Any:
    """Open each part of a dataset on the fastest path that it has.

    Its samples also get what the pipeline needs to match their labels to the classes in use.
    ``match`` is that of all splits. Without it, the dataset is matched to ``options.class_map``.
    ``for_windows`` says that it is trained on, so that tiled images are kept once decoded.
    """
    refuses_early = match is not None
    if match is None:
        splits, given = {"the dataset": dataset}, options.class_map
        match = match_classes(splits, options.keys, given, options.rename, checks_rename=False)
    infos = match.infos
    if "StreamingDataset" in litdata_class_names(dataset):
        if cache:
            raise INVALID_ARGUMENT.exception(
                "A StreamingDataset has its own cache of chunks. Leave cache off."
            )
        target_size = _target_size(options, full_size or options.tiling is not None)
        stream = cast("StreamingDataset", dataset)
        return open_litdata(stream, options, target_size, infos[id(dataset)], for_windows)
    opened: dict[int, object] = {}
    store = ImageStore() if for_windows and options.tiling else None

    def open_once(part: AnyDataset) -> object:  # the folds of one dataset share a part
        if id(part) not in opened:
            opened[id(part)] = _open_part(part, infos[id(part)], options, cache, full_size, store)
            if refuses_early and isinstance(source := opened[id(part)], DescribedSource):
                _refuse_bare_numbers(source, options)
        return opened[id(part)]

    return replace_parts(dataset, open_once)


def _open_part(
    part: AnyDataset,
    info: DatasetInfo,
    options: PipelineOptions,
    cache: bool,
    full_size: bool,
    store: ImageStore | None,
) -> object:
    if (images := index_subset(part)) is not None and (canvas := options.canvas) is not None:
        tiling, target_size = options.tiling, _target_size(options, full_size)
        if tiling is not None and full_size and store is None:  # a transform precedes the tiles
            tiling, cache = None, False
        source = IndexSource(images, canvas, options.mode, cache, target_size, tiling, store)
        if options.rename or info.own != options.class_map:
            source.own_classes = info.own
        return source
    is_plain = info._replace(classes=None) == DatasetInfo()
    if is_stream(part):
        if is_plain or litdata_class_names(part):  # the loader has to know LitData's by its type
            return part
        return DescribedStream(cast(Iterable[object], part), info)
    if cache:
        raise INVALID_ARGUMENT.exception(
            f"cache=True is keyed on image files, and a {type(part).__name__} does not name "
            "them. Return a dataset from read_dataset, or leave the cache off."
        )
    return part if is_plain else DescribedSource(cast(MapDataset, part), info, options)


def _refuse_bare_numbers(source: DescribedSource, options: PipelineOptions) -> None:
    """Parse a few samples of a part that may be refused, so that this comes before any training."""
    if not source.info.unnamed:
        return
    with seeded(0):
        for i in reversed(spread_positions(len(source), _MAX_LOOKED_AT)):
            if (raw := source[i]) is not None:
                parse_sample(raw, options, i)


def _target_size(options: PipelineOptions, full_size: bool) -> Size | None:
    """The canvas to decode for; None to decode in full."""
    canvas, augment = options.canvas, options.augment
    if full_size or canvas is None:
        return None
    return canvas if augment is None else largest_view(augment, canvas)


def index_sources(source: object) -> list[IndexSource] | None:
    """A source's parts, if all of them are on the fast path."""
    parts = list(parts_of(source))
    fast = [part for part in parts if isinstance(part, IndexSource)]
    return fast if len(fast) == len(parts) else None


def load_ahead(source: object, positions: Sequence[int]) -> list[object]:
    """The raw samples of a batch. Each is None if they are better loaded one by one."""
    if isinstance(source, IndexSource) and source.cache is None and source.tiling is None:
        return source.load_together(positions)
    return [None] * len(positions)


def read_labels(source: MapDataset, pipeline: SamplePipeline) -> list[list[int]]:
    """Read the labels that each image is trained on. Only a user's dataset has to load images."""
    annotations = replace_parts(source, _without_pixels)
    reader = SamplePipeline(replace(pipeline.options, tile_side=None), pipeline.training)
    labels = []
    with seeded(0):
        for i in progress_bar("Reading labels", range(len(source)), delay=1):
            sample = reader.prepare(annotations[i], i)
            labels.append(sample.labels.tolist() if isinstance(sample, Sample) else [])
    return labels


def _without_pixels(part: object) -> object:
    return _Annotations(part) if isinstance(part, IndexSource) else part


class _Annotations:
    """The samples of an `IndexSource`, with empty images."""

    def __init__(self, source: IndexSource) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, i: int) -> DatasetSample:
        images = self.source.images
        sample = build_sample(images, i, torch.empty(0), images.index.size(images.rows[i]))
        return DatasetSample(sample, self.source.own_classes)
