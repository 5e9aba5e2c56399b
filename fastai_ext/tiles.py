"""Decide how fastai's loaders tile large images, and prepare tiles as their whole views are."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastai.data.core import Datasets, TfmdDL
from fastai.torch_core import rank_distrib
from fastai.vision.core import PILImage
from PIL import Image
from torch import Tensor

from fastai_ext.batches import plain, size_of, transforms_of
from fastai_ext.items import record_at
from fastai_ext.pipeline import apply_with_boxes
from fastai_ext.predicting import ValidationSteps, square_resize_of
from fastai_ext.splitting import log
from fastai_ext.transforms import SquareResize
from fastai_ext.trials import with_trial_boxes
from lit_collate.inputs.seeding import seeded
from lit_collate.loading.tiles import (
    auto_side,
    require_learnable,
    sets_the_size,
    tiling_note,
)
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import Mode
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.tiling import Tiling

_TRIAL_SIZE = (333, 333)


def images_behind(dataset: Datasets) -> object:
    """The dataset that `DetectionDataLoaders` were given. None for a DataBlock."""
    entry = record_at(dataset)
    return entry and entry.source.dataset


def choose_auto_side(loader: TfmdDL) -> int | None:
    """Give the side that ``tile="auto"`` means for a training loader, and say so if it is new."""
    images, resize = images_behind(loader.dataset), square_resize_of(loader)
    if not resize or (side := auto_side(images, resize.size)) is None or _resizes_by_hand(loader):
        return None
    if (canvas := ValidationSteps(loader).size) != resize.size:  # batch_tfms resize again
        side = canvas and auto_side(images, canvas)
    if side not in (None, loader.tile_side) and rank_distrib() == 0:
        log.warning(tiling_note(side))
    return side


def _resizes_by_hand(loader: TfmdDL) -> bool:
    entry, transform = (
        record_at(loader.dataset),
        loader.augmentation and loader.augmentation.transform,
    )
    if entry and sets_the_size(transform, entry.source.dataset, entry.source.options):
        return True
    for tfm in transforms_of(loader, "after_item"):
        for split_idx in () if isinstance(tfm, SquareResize) else (0, 1):
            item = with_trial_boxes(PILImage(Image.new("RGB", _TRIAL_SIZE)))
            with suppress(Exception), seeded(0):  # it may need other labels, or a tensor
                if size_of(apply_with_boxes(tfm, item, split_idx)[0][0]) != _TRIAL_SIZE:
                    return True
    return False


def tiling_for(loader: TfmdDL, side: int) -> tuple[Tiling, Mode]:
    """Fit tiles to the size at which a loader's images reach the model, and give its mode too."""
    if len(getattr(loader.dataset, "tls", ())) > 3:
        raise INVALID_ARGUMENT.exception(
            f"tile={side} cuts windows from the images, and cannot cut the blocks that follow the "
            "labels. Remove those, or pass tile=False."
        )
    steps = ValidationSteps(loader)
    if steps.size is None:
        raise INVALID_ARGUMENT.exception(
            f"tile={side} needs the size at which the model sees a tile, and the transforms do "
            "not resize to one. Add SquareResize(size) to item_tfms, or pass tile=False."
        )
    return Tiling(side, steps.size), steps.mode


def refuse_specks(loader: TfmdDL, batch: DetectionBatch) -> None:
    """Refuse a training batch that ``tile="auto"`` would have tiled, had it been free to."""
    images, canvas = images_behind(loader.dataset), size_of(batch.images)
    if loader.uses_rect and (resize := square_resize_of(loader)):
        canvas = resize.size
    entry = record_at(loader.dataset)
    opened = None if entry is None else (entry.source.source, entry.source.options)
    require_learnable(batch, canvas, images or loader.dataset, opened)


def run_item_steps(loader: TfmdDL, records: BatchRecords) -> None:
    """Give the images that are kept for tiles the item transforms that come ahead of the resize."""
    steps = ValidationSteps(loader)
    transform = steps.transform
    for tiles in filter(None, (record.tiles for record in records)):
        image = tiles.image[:1] if steps.is_grey else tiles.image
        tiles.image = transform(image, None)[0] if transform else image


@contextmanager
def finishing_tiles(loader: TfmdDL, records: BatchRecords) -> Iterator[None]:
    """Give the tiles that are cut in this context the transforms that follow the resize."""
    every = [record.tiles for record in records if record.tiles is not None]
    steps = ValidationSteps(loader) if every else None

    def finish(images: Tensor) -> Tensor:
        assert steps is not None
        return plain(steps.finish(images))

    for tiles in every:
        tiles.finish = finish
    try:
        yield
    finally:  # a batch may be pickled
        for tiles in every:
            tiles.finish = None
