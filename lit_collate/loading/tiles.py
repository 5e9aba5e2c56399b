"""What tiles ask of a loader: the choice of a side, an epoch's draws, and bounded batches."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from lit_collate.inputs.datasets import is_stream, litdata_class_names, parts_of, places_of
from lit_collate.inputs.parse import parse_sample
from lit_collate.inputs.seeding import seeded
from lit_collate.io.dataset import index_subset
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.parallel import progress_bar, spread_positions
from lit_collate.loading.litdata import LitDataSource
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.sources import IndexSource, open_source
from lit_collate.loading.store import STORE_BYTES
from lit_collate.problems import INVALID_ARGUMENT, Code
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.geometry import Size
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import LARGE_IMAGE, SMALL, Tiling, side_for
from lit_collate.structures.types import AnyDataset, MapDataset
from lit_collate.transforms.augmentation import PipelineTransform

OBJECTS_TOO_SMALL = Code(
    "objects-too-small",
    "error",
    meaning="The resize leaves the objects of your own dataset or transforms too small to learn.",
    fix="Pass the `tile=` that the message names, or `tile=False` to train on whole images.",
)

SCORING_PIXELS = 2**25
"""The most that a scoring batch holds for its tiles, unless it is a single image."""
_DECODING_PIXELS = 2**29
"""The most that are being decoded at one time, unless they are a single image."""
_SAMPLED_IMAGES = 32
_TRIALS = 4


def _subset_of(part: object) -> IndexSubset | None:
    return part.images if isinstance(part, IndexSource) else index_subset(part)


def is_indexed(dataset: object) -> bool:
    """Whether the sizes of a dataset's images and objects are known without loading any."""
    return not is_stream(dataset) and all(_subset_of(one) is not None for one in parts_of(dataset))


def _indexed_images(dataset: object) -> Iterator[tuple[Size, np.ndarray]]:
    """Each image's size, and its boxes without the crowds."""
    subsets = {id(part): _subset_of(part) for part in parts_of(dataset)}
    for part, i in places_of(dataset):
        if (images := subsets[id(part)]) is not None:
            yield images.size_and_objects(i)


def indexed_sizes(dataset: object) -> list[Size]:
    """The size of each image of a dataset that `is_indexed`."""
    return [size for size, _ in _indexed_images(dataset)]


def auto_side(dataset: object, canvas: Size) -> int | None:
    """The side that ``tile="auto"`` gives a training split. None also if it is not indexed."""
    return side_for(list(_indexed_images(dataset)), canvas) if is_indexed(dataset) else None


def sets_the_size(
    transform: PipelineTransform | None, dataset: AnyDataset, options: PipelineOptions
) -> bool:
    """Whether a transform crops or resizes to one size, which then decides the objects' scale.

    A random zoom gives many sizes, and works on a window as it does on an image.
    """
    if transform is None or not transform.needs_full_size:
        return False
    source = open_source(dataset, options, full_size=True)
    pipeline, sizes = SamplePipeline(options, transform=transform), set()
    for seed in range(_TRIALS):
        with seeded(seed):
            sizes.add(cast(Sample, pipeline.prepare(source[0], 0, seed)).size)
    return len(sizes) == 1 and sizes != {indexed_sizes(dataset)[0]}


def tiling_note(side: int) -> str:
    """The line that tells of the choice of ``tile="auto"``."""
    return (
        f"The objects are too small to learn in whole images, so these are cut into tiles of "
        f"{side} px. tile= sets another side, and tile=False turns this off."
    )


def can_tile(dataset: object) -> bool:
    """Whether an image can be loaded again, for each of its windows."""
    is_packed = isinstance(dataset, LitDataSource) or litdata_class_names(dataset)
    return not (is_stream(dataset) or is_packed)


def require_tileable(dataset: object, side: int) -> None:
    if not can_tile(dataset):
        raise INVALID_ARGUMENT.exception(
            f"Training on tiles of {side} px draws each image many times, and a pack or an "
            "iterable dataset gives it once. Use a folder or a map-style dataset, or tile=False."
        )


def require_learnable(
    batch: DetectionBatch,
    canvas: Size,
    dataset: object,
    opened: tuple[MapDataset, PipelineOptions] | None = None,
) -> None:
    """Refuse a first training batch that ``tile="auto"`` would have tiled, had it been free to.

    ``opened`` is the dataset as its loader reads it.
    """
    records = batch.origins
    images = [
        (geometry.original, record.ground_truth["boxes"])
        for record, geometry in zip(records, records.geometries)
        if record.ground_truth
    ]
    if not any(len(boxes) for _, boxes in images):
        return
    seen = float(np.median(np.sqrt(box_areas(batch.boxes[batch.mask].float().cpu().numpy()))))
    zoom = seen / _typical_on_canvas(images, canvas)  # over 1 if a transform crops the images
    is_in_doubt = side_for(images, canvas) or max(max(size) for size, _ in images) >= LARGE_IMAGE
    if is_indexed(dataset):
        images = list(_indexed_images(dataset))
    elif is_in_doubt and opened and can_tile(dataset):  # one batch may be unlike the rest
        images += _some_images(*opened)
    if (side := side_for(images, canvas)) is None:
        return
    if (typical := zoom * _typical_on_canvas(images, canvas)) < SMALL:
        source = "" if can_tile(dataset) else "Use a folder or a map-style dataset. "
        raise OBJECTS_TOO_SMALL.exception(
            f"At size={canvas}, the typical object is {typical:.1f} px across, "
            f"which is too small to learn. {source}Pass tile={side} to cut the images into tiles, "
            "or tile=False to train on them whole."
        )


def _typical_on_canvas(images: list[tuple[Size, np.ndarray]], canvas: Size) -> float:
    objects = [np.sqrt(box_areas(boxes)) * min(np.divide(canvas, size)) for size, boxes in images]
    return float(np.median(np.concatenate(objects)))


def _some_images(source: MapDataset, options: PipelineOptions) -> list[tuple[Size, np.ndarray]]:
    """The sizes and boxes of a few images from all over a user's dataset."""
    positions = spread_positions(len(source), _SAMPLED_IMAGES)
    with seeded(0):
        raws = ((i, source[i]) for i in positions)
        samples = (parse_sample(raw, options, i) for i, raw in raws if raw is not None)
        return [(sample.size, sample.boxes) for sample in samples]


def image_sizes(source: MapDataset, options: PipelineOptions) -> list[Size]:
    """The size of each image of an opened source. Only a user's dataset has to load them."""
    if is_indexed(source):
        return indexed_sizes(source)
    with seeded(0):
        raws = (source[i] for i in progress_bar("Reading sizes", range(len(source)), delay=1))
        return [
            (1, 1) if raw is None else parse_sample(raw, options, i).size
            for i, raw in enumerate(raws)
        ]


def window_draws(sizes: list[Size], tiling: Tiling, draws: np.ndarray | None = None) -> np.ndarray:
    """How many windows an epoch cuts from each image. ``draws`` is as it would be without tiles."""
    counts = np.array([tiling.window_count(size) for size in sizes])
    return counts if draws is None else counts * draws


def stored_bytes(source: Any, tiling: Tiling, sizes: list[Size] | None = None) -> np.ndarray | None:
    """The room that each image takes in the store, for `store_blocks`. None if it is cached.

    A user's dataset needs its `image_sizes`, and is taken to give floats.
    """
    if all(isinstance(part, IndexSource) and part.cache for part in parts_of(source)):
        return None
    if is_indexed(source):
        return 3 * np.array([tiling.kept_pixels(size) for size in sizes or indexed_sizes(source)])
    return None if sizes is None else 12 * np.array([tiling.kept_pixels(size) for size in sizes])


def most_builders(source: object, tiling: Tiling, scoring_batch: int | None) -> int:
    """How many threads or workers may build batches, within the bounds on memory.

    Each may be decoding an image in full. In scoring, each holds a batch, and two more wait.
    """
    largest = max(map(math.prod, indexed_sizes(source))) if is_indexed(source) else 1
    most = max(1, _DECODING_PIXELS // max(1, largest))
    if scoring_batch is None:
        return most
    batch_bytes = 3 * scoring_batch * largest_pixels(source, tiling)
    return min(most, max(0, STORE_BYTES // max(1, batch_bytes) - 2))


def largest_pixels(dataset: object, tiling: Tiling) -> int:
    """The most pixels that an image holds for its tiles. Unknown images count as a whole batch."""
    if not is_indexed(dataset):
        return SCORING_PIXELS
    return max(map(tiling.kept_pixels, indexed_sizes(dataset)), default=0)


def scoring_batch_size(dataset: object, tiling: Tiling, batch_size: int) -> int:
    """Lower a batch size, so that the images that are kept for their tiles stay in bounds."""
    return min(batch_size, max(1, SCORING_PIXELS // max(1, largest_pixels(dataset, tiling))))


def most_in_a_tile(dataset: object, tiling: Tiling) -> int:
    """The most objects that a tile shows, in the parts of a dataset that are indexed."""
    images = () if dataset is None or is_stream(dataset) else _indexed_images(dataset)
    return max((tiling.most_objects(size, boxes) for size, boxes in images), default=0)
