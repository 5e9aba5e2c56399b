"""Whether a data module cuts its images into tiles."""

from contextlib import suppress

from lightning.pytorch.utilities import rank_zero_info

from lit_collate.lightning.loaders import Stage, call_hook
from lit_collate.lightning.split_datasets import SplitDatasets
from lit_collate.loading.mapped import MappedDataset
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.tiles import (
    auto_side,
    indexed_sizes,
    is_indexed,
    require_learnable,
    sets_the_size,
    tiling_note,
)
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import DatasetError
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import Size, as_size
from lit_collate.structures.tiling import LARGE_IMAGE, Tile
from lit_collate.transforms.augmentation import checked_augment, split_transforms
from lit_collate.transforms.val_transforms import ValTransform


class TileChoice(SplitDatasets):
    """The part of a data module that turns ``tile=`` into a side."""

    _model_tile: Tile = "auto"
    """What ``"auto"`` stands for with the Trainer's model."""
    _announced_side: int | None = None
    _has_checked_objects = False

    def _take_tiles(self, record: TrainingRecord | None, stage: Stage) -> None:
        self._model_tile, self._has_checked_objects = "auto", False
        if record is not None and stage != "fit" and (record.knows_images or record.has_old_split):
            self._model_tile = record.tile_side or False

    def _tile_side(self, split: str, options: PipelineOptions) -> int | None:
        tile = self._model_tile if self.tile == "auto" else self.tile
        if tile != "auto":
            return int(tile) or None
        canvas = as_size(self.size)
        side = auto_side(self._training_data(split, canvas), canvas)
        if side is None or self._resizes_by_hand(options):
            return None
        self._has_checked_objects = True
        if side != self._announced_side:
            self._announced_side = side
            rank_zero_info(tiling_note(side))
        return side

    def _training_data(self, split: str, canvas: Size) -> object:
        """The training split. It is built for another split only if that one may need tiles."""
        dataset = self.get_dataset(split)
        if "train" not in self._datasets and is_indexed(dataset):
            is_large = max(map(max, indexed_sizes(dataset))) >= LARGE_IMAGE
            if is_large or auto_side(dataset, canvas):
                with suppress(DatasetError):  # the folder may be only for scoring
                    self.get_dataset("train")
        return self._datasets.get("train")

    def _resizes_by_hand(self, options: PipelineOptions) -> bool:
        evaluation = call_hook(self, "val_transforms")
        augment = None if isinstance(self.augment, str) else checked_augment(self.augment)
        training, _ = split_transforms(call_hook(self, "train_transforms"), augment)
        transforms = training, None if evaluation is None else ValTransform(evaluation)
        return any(sets_the_size(one, self.get_dataset("train"), options) for one in transforms)

    def _require_learnable(self, batch: DetectionBatch) -> None:
        """Check the first objects of a fit for which ``"auto"`` could not choose tiles."""
        if self._has_checked_objects or not batch.mask.any():
            return
        self._has_checked_objects = True
        if self.tile == self._model_tile == "auto":
            mapped = getattr(self.trainer and self.trainer.train_dataloader, "dataset", None)
            opened = None
            if isinstance(mapped, MappedDataset):
                opened = mapped.source, mapped.pipeline.options
            require_learnable(batch, as_size(self.size), self._datasets.get("train"), opened)
