"""Keep a learner on the split that its model was trained with."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from fastai.data.core import DataLoaders, TfmdDL

from fastai_ext.batches import own_loader
from fastai_ext.items import files_of, record_at
from fastai_ext.records import Record
from fastai_ext.splitting import all_trained_on, keys_of, log
from lit_collate.io.seen_images import SeenImages, file_keys
from lit_collate.io.splits import SEEN_IN_TRAINING
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import DataWarning
from lit_collate.structures.types import MapDataset

ChooseDatasets = Callable[[SeenImages | None], list[MapDataset]]
"""Gives each loader's dataset. It takes ``seen`` as `SplitOptions` does."""


@dataclass(eq=False)
class Split:
    """How `DetectionDataLoaders` got their images, so that they can get those of a model."""

    dls: DataLoaders | None = None
    choose: ChooseDatasets | None = None
    """None for a split of the user's, which is never changed."""
    options: Mapping[str, object] = field(default_factory=dict)
    """The seed and the share, if the user gave them."""
    seen: SeenImages | None = field(default_factory=SeenImages)
    """The sides that the loaders have now."""

    def __reduce__(self) -> tuple[type, tuple[()]]:  # workers need none of it
        return Split, ()

    def follow(self, record: TrainingRecord) -> None:
        """Put each image on the side that it had in training, unless another split is asked for."""
        seen = None if record.has_old_split and not record.seen else record.seen
        if self.dls is None or self.choose is None or seen in (self.seen, SeenImages()):
            return
        loaders = [own_loader(loader) for loader in self.dls.loaders[:2]]
        if any(len(loader.dataset) and split_of(loader) is not self for loader in loaders):
            return
        train, valid = map(images_of, loaders)
        if seen is not None:
            if any(record.reading.get(name) != one for name, one in self.options.items()):
                return
            if not (valid & seen.trained or train & seen.held_out):
                self.seen = seen
                return
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # they were given
            datasets = self.choose(seen)[:2]
        if valid and not len(datasets[1]):
            raise all_trained_on()
        self.seen = seen
        if [train, valid] == [set(keys_of(one)) - {None} for one in datasets]:
            return
        log.warning(
            "The loaders now have the split that the model was trained with%s.",
            " by an earlier release. It does not keep related images together. If the model never "
            "saw these images, make the loaders and a detection_learner(dls, learn.model) again"
            if seen is None
            else "",
        )
        entry = record_at(loaders[0].dataset)
        assert entry is not None
        for loader, dataset in zip(loaders, datasets):
            _give(loader, dataset, record_at(loader.dataset) or entry)


def _give(loader: TfmdDL, dataset: MapDataset, like: Record) -> None:
    """Replace a loader's images. Those that stay keep their weights."""
    draws = loader.draws
    if draws is not None:
        by_key = dict(zip(keys_of(like.source.dataset), draws))
        draws = np.array([by_key.get(key, 1.0) for key in keys_of(dataset)])
    source = like.source.with_dataset(dataset)
    loader.take_entries([Record(source, i, like.threads) for i in range(len(source))], draws)


def split_of(loader: TfmdDL) -> Split | None:
    entry = record_at(getattr(own_loader(loader), "dataset", None))
    split = entry and entry.source.split
    return split if isinstance(split, Split) else None


def images_of(loader: TfmdDL) -> frozenset[int]:
    """The keys of a loader's images, as far as they can be told again in another process."""
    dataset = own_loader(loader).dataset
    if (entry := record_at(dataset)) is None:
        return file_keys(files_of(dataset))
    return frozenset(key for key in keys_of(entry.source.dataset) if key is not None)


def follow_split(loader: TfmdDL, record: TrainingRecord) -> None:
    if (split := split_of(loader)) is not None and _is_part_of(loader, split.dls, slice(2)):
        split.follow(record)


def check_held_out(loader: TfmdDL, dls: DataLoaders, record: TrainingRecord) -> None:
    """Refuse a validation loader that has images of training. Others are asked for by name."""
    split, trained = split_of(loader), record.seen.trained - record.seen.held_out
    if not any(_is_part_of(loader, one, slice(1, 2)) for one in (dls, split and split.dls)):
        return
    if trained and (seen := images_of(loader) & trained):
        options = ", ".join(f"{name}={value!r}" for name, value in record.reading.items())
        raise SEEN_IN_TRAINING.exception(
            f"The model was trained on {len(seen):,} of the {len(loader.dataset):,} validation "
            "images, so their score would be too high. Split the images as in training: with "
            f"{options or 'the same splitter and seed'}. To go on with this split, make a new "
            "detection_learner(learn.dls, learn.model)."
        )


def _is_part_of(loader: TfmdDL, dls: DataLoaders | None, which: slice) -> bool:
    dataset = getattr(loader, "dataset", None)
    return dls is not None and any(dataset is one.dataset for one in dls.loaders[which])
