"""What a learner remembers of its training, and how its loaders follow that."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from fastai.data.core import TfmdDL
from fastai.learner import Learner
from fastai.torch_core import get_model
from torch import nn

from fastai_ext import tiles, weights
from fastai_ext.batches import (
    loader_of,
    normalisation_of,
    own_loader,
    size_of,
)
from fastai_ext.loader import DetectionDL
from fastai_ext.predicting import ValidationSteps
from fastai_ext.seen_images import check_held_out, follow_split
from fastai_ext.vocab import Matching, classes_of, has_same_names
from lit_collate.io.seen_images import SeenImages
from lit_collate.models.adapters import adapter_for_training
from lit_collate.models.adapters.base import (
    AdapterOptions,
    DetectorAdapter,
    check_takes_rect,
    traits_of,
)
from lit_collate.models.adapters.hugging_face import write_class_names
from lit_collate.models.detectors import settings_to_save, take_saved_settings
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import (
    DatasetError,
)
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.classes import ClassMap


class RecordingLearner(Learner):
    """The part of `DetectionLearner` that keeps the `TrainingRecord`, and saves and loads it."""

    model: nn.Module
    adapter_options = AdapterOptions()
    trained_on: TrainingRecord
    """The part of `training_record` that the loaders cannot tell."""
    first_classes: ClassMap | None = None
    """The names that the model came with, which training replaces."""
    _has_checked_objects = True

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "trained_on": self.trained_on.to_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Learners of earlier releases hold at most the model's classes, beside their loaders."""
        old = {"classes": state.pop("model_classes", None), "has_old_split": True}
        saved = state.get("trained_on") or old
        super().__setstate__({**state, "trained_on": TrainingRecord.from_dict(saved)})

    @property
    def detector_adapter(self) -> DetectorAdapter:
        return adapter_for_training(self.model, self.adapter_options)

    @property
    def training_record(self) -> TrainingRecord:
        """What the model was trained on. How images are prepared follows the validation loader."""
        return self._record_with(ValidationSteps(self._validation_loader))

    def save(self, file: object, **kwargs: Any) -> object:
        """Save the weights with the training record. Plain fastai loads the file too."""
        saved = self.training_record.to_dict()
        with weights.storing(self.model, saved | settings_to_save(get_model(self.model))):
            return super().save(file, **kwargs)

    def load(self, file: object, device: object = None, **kwargs: Any) -> Self:
        """Load weights, whose classes are matched to the vocab by name.

        Weights of other classes are refused, unless ``strict=False``. A file that holds no names
        is taken to have those of the vocab. An automatic split becomes that of the weights.
        """
        saved: dict[str, Any] = {}
        needs_same_pixels = not traits_of(self.detector_adapter).undoes_normalisation

        def check(stored: dict[str, Any]) -> None:
            saved.update(stored)
            record = TrainingRecord.from_dict(stored)
            if kwargs.get("strict", True) and record.classes != self.first_classes:
                weights.check_classes(record.classes, classes_of(self.dls))
            if kwargs.get("strict", True) and needs_same_pixels:
                weights.check_normalisation(record.normalisation, self.dls)
            take_saved_settings(get_model(self.model), stored)

        with weights.reading(self.model, check):
            super().load(file, device, **kwargs)
        if saved:
            record = self.trained_on = TrainingRecord.from_dict(saved)
            weights.take_size(record, self.dls)
            if needs_same_pixels:
                weights.take_normalisation(record.normalisation, self.dls)
            if classes := record.classes:
                write_class_names(self.model, classes.names, self.adapter_options.first_label)
        else:
            record = self.trained_on
            record.classes, record.seen, record.has_old_split = None, SeenImages(), True
            record.tile_side, record.rect = None, False
        with suppress(DatasetError):  # predicting needs no split, and scoring raises it again
            follow_split(self.dls.train, self.trained_on)
        self._follow_record(*self.dls.loaders)
        return self

    @property
    def _validation_loader(self) -> TfmdDL:
        return self.dls.loaders[:2][-1]

    @property
    def _model_classes(self) -> ClassMap | None:
        return self.trained_on.classes or classes_of(self.dls)

    def _record_with(self, steps: ValidationSteps) -> TrainingRecord:
        return replace(
            self.trained_on,
            classes=self._model_classes,
            size=steps.size or (self.trained_on.size if steps.rescales else None),
            mode=steps.mode,
            knows_images=True,
            normalisation=normalisation_of(steps.loader),
            channels=1 if steps.is_grey else self.trained_on.channels,
            tile_side=self._tile_side(steps.loader),
            rect=self._uses_rect(steps.loader),
        )

    def _tile_side(self, loader: TfmdDL) -> int | None:
        """The loader's side. With a model that has been trained, "auto" means that of training."""
        record = self.trained_on
        is_trained = record.knows_images or record.has_old_split
        if not isinstance(loader, DetectionDL) or (loader.tile == "auto" and is_trained):
            return record.tile_side
        return loader.tile_side

    def _uses_rect(self, loader: TfmdDL) -> bool:
        return isinstance(loader, DetectionDL) and loader.rect_for(self.trained_on.rect)

    def _follow_record(self, *loaders: TfmdDL) -> None:
        """Give the loaders the model's tiles and ``rect``, unless they were given their own."""
        for loader in map(own_loader, loaders):
            if isinstance(loader, DetectionDL):
                loader.use_tiles(self._tile_side(loader))
                loader.uses_rect = self._uses_rect(loader)
                if loader.uses_rect:
                    check_takes_rect(self.detector_adapter)

    def _begin_record(self, is_resumed: bool) -> None:
        """Note how a fit prepares images. A new one decides again what "auto" tiles mean."""
        record, train = self.trained_on, own_loader(self.dls.train)
        if not isinstance(train, DetectionDL):
            record.tile_side = None
        elif train.tile == "auto" and not is_resumed:
            record.tile_side = tiles.choose_auto_side(train)
            self._has_checked_objects = record.tile_side is not None
        else:
            record.tile_side, self._has_checked_objects = self._tile_side(train), True
        record.knows_images = True
        record.rect = self._uses_rect(own_loader(self._validation_loader))
        self._follow_record(*self.dls.loaders)

    def _keep_split(self, dl: TfmdDL) -> None:
        follow_split(dl, self.trained_on)
        check_held_out(dl, self.dls, self.trained_on)
        self._follow_record(dl)

    def _note_data(self, batch: DetectionBatch) -> None:
        """Keep the record up to date with a labelled batch."""
        record = self.trained_on
        if self.training:
            record.most_objects = max(record.most_objects, batch.boxes.shape[1])
        record.channels, record.size = batch.images.shape[1], size_of(batch.images)
        data, known = self._data_classes(), record.classes
        if self.training and data is not None and not has_same_names(known, data):
            record.classes = data  # the model learns these anew
            write_class_names(self.model, data.names, self.adapter_options.first_label)

    def _data_classes(self) -> ClassMap | None:
        return classes_of(loader_of(self)) or classes_of(self.dls)

    def _matching(self) -> Matching:
        return Matching.between(self._model_classes, self._data_classes(), bool(self.yb))
