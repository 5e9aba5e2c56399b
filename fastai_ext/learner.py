"""A Learner for detectors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self, TypeAlias, cast

import torch
from fastai.callback import fp16, progress, schedule  # noqa: F401  (they add Learner's methods)
from fastai.callback.core import Callback
from fastai.callback.mixup import MixHandler
from fastai.data.core import DataLoaders, TfmdDL
from fastcore.basics import PrettyString, defaults, listify
from torch import Tensor, nn

from fastai_ext import tiles
from fastai_ext.batches import (
    Batch,
    OneBatch,
    from_fastai,
    is_instance,
    loader_of,
    own_loader,
    plain,
    with_facts_of,
)
from fastai_ext.fastai_private import replace_loader_wrapping
from fastai_ext.learner_record import RecordingLearner
from fastai_ext.loader import DetectionDL
from fastai_ext.planning import keeping_order
from fastai_ext.predicting import UNSUPPORTED_TOOL, ValidationSteps, as_columns
from fastai_ext.results import GatherDetections, MeanAP, show_results
from fastai_ext.seen_images import images_of
from fastai_ext.shape_metrics import ShapeMeanAP, shapes_to_score
from fastai_ext.summary import summary_of
from fastai_ext.validator import BatchValidator, setup_problems
from fastai_ext.vocab import Matching, classes_of
from lit_collate.evaluation.predict import predict
from lit_collate.exporting.source import CANNOT_EXPORT, ExportSource, in_float32_on_cpu
from lit_collate.io.image_inputs import ImageLike
from lit_collate.models.adapters import Detector, adapter_for_training, as_module
from lit_collate.models.adapters.base import AdapterOptions, check_takes_rect, traits_of
from lit_collate.models.adapters.own import warn_of_ungrouped
from lit_collate.models.losses import sum_losses, validation_losses
from lit_collate.models.precision import widen
from lit_collate.models.predictions import checked_detections
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import (
    INVALID_ARGUMENT,
    check_count,
    error_for,
    list_problems,
)
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.carrier import attach_records, find_records
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.devices import cpu_values
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.targets import Prediction
from lit_collate.structures.tile_detection import CANNOT_RUN_TILES
from lit_collate.structures.tiling import Tile
from lit_collate.structures.torch_private import tree_map_only
from lit_collate.structures.types import MetricName

Callbacks: TypeAlias = Callback | Iterable[Callback] | None


def detection_learner(
    dls: DataLoaders,
    model: Detector,
    *,
    metric: MetricName | None = "voc07",
    max_detections: int | None = None,
    sigmas: Sequence[float] | None = None,
    **kwargs: Any,
) -> "DetectionLearner":
    """Make a Learner for any detector.

    Args:
        dls: from a DataBlock with `SafeBBoxBlock`, or from `DetectionDataLoaders`.
        model: a torchvision detector with ``len(dls.vocab)`` classes, a Hugging Face one with one
            label fewer, or a `lit_collate.DetectorAdapter`.
        metric: the mAP of the progress table: ``"voc07"``, ``"area"``, ``"coco"`` or None. A
            `MeanAP` among ``metrics`` replaces it. Unless it is None, ``mask_map``,
            ``keypoint_map`` and ``rotated_map`` follow it, where the data and the model have those.
        max_detections: how many detections to keep and score per image. None follows the data.
        sigmas: the tolerance of each keypoint in ``keypoint_map``, as in `lit_collate.COCOMeanAP`.
        kwargs: those of ``Learner``. The default ``splitter`` gives the backbone's early half, its
            late half, and the rest.

    Example:
        >>> import lit_collate as lc
        >>> from fastai_ext import DetectionDataLoaders, detection_learner
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dls = DetectionDataLoaders.from_path(path, size=64, bs=4)
        >>> model = lc.build_detector("fcos_tiny", len(dls.vocab), size=64)
        >>> learn = detection_learner(dls, model)
        >>> with learn.no_bar():
        ...     predictions, targets = learn.get_preds()
        >>> sorted(predictions[0])
        ['boxes', 'image_id', 'labels', 'names', 'scores']
    """
    check_count("max_detections", max_detections)
    module, adapter_options = as_module(model, AdapterOptions(max_detections=max_detections))
    max_detections = adapter_options.max_detections
    adapter = adapter_for_training(module, adapter_options)
    num_classes = max(adapter.num_classes or 0, len(getattr(dls, "vocab", ())))
    metrics = listify(kwargs.get("metrics"))
    if metric and not any(isinstance(one, MeanAP) for one in metrics):
        metrics = [MeanAP(metric, num_classes, max_detections=max_detections), *metrics]
    options = {"loss_func": total_loss, "splitter": split_parameters, **kwargs, "metrics": metrics}
    options.setdefault("lr", min(defaults.lr, traits_of(adapter).lr))
    learn = DetectionLearner(dls, module, **options)
    learn.adapter_options, learn.sigmas = adapter_options, sigmas
    traits = traits_of(adapter)
    learn.first_classes = ClassMap.by_label(traits.classes) if traits.classes else None
    learn.trained_on = TrainingRecord(learn.first_classes, channels=traits.channels)
    if metric and (shapes := shapes_to_score(learn)):
        columns = [ShapeMeanAP(name, num_classes, max_detections, sigmas) for name in shapes]
        learn.metrics = [*learn.metrics, *columns]
    return learn


def total_loss(parts: dict[str, Tensor], *targets: Tensor) -> Tensor:
    """Add up the losses that the detector has computed. This is the default ``loss_func``."""
    return sum_losses(parts)


def split_parameters(model: nn.Module) -> list[list[nn.Parameter]]:
    adapter = adapter_for_training(model, AdapterOptions())
    warn_of_ungrouped(model, adapter.parameter_groups())
    return adapter.parameter_groups()


class DetectionLearner(RecordingLearner):
    """The Learner that `detection_learner` makes.

    Its ``pred`` is the dict of losses in training, and otherwise one prediction per image. The
    private methods of fastai's that it overrides are listed in ``fastai_private.py``.
    """

    pred: dict[str, Tensor] | list[Prediction]
    sigmas: Sequence[float] | None = None
    _given_views: Tensor | None = None
    """A tiled batch's images as the loader gave them, to notice a callback that changes them."""

    def add_cb(self, cb: Callback | type[Callback]) -> Self:
        return super().add_cb(_adapt_callback(cb() if isinstance(cb, type) else cb))

    def _component_attr_filter(self, name: str) -> bool:
        """Hide an adapter's ``losses`` method, which would shadow the Recorder's ``losses``."""
        return name != "losses" and super()._component_attr_filter(name)

    def _set_device(self, b: Batch) -> Batch:
        return with_facts_of(b, super()._set_device(b))

    def _split(self, b: Batch) -> None:
        super()._split(b)
        self._given_views = self.xb[0].clone() if find_records(*self.xb).has_tiles else None
        has_validator = any(isinstance(cb, BatchValidator) for cb in self.cbs)
        if self.iter == 0 and not has_validator and (problems := list(setup_problems(self))):
            raise error_for(problems, list_problems(problems))

    def fit(self, *args: Any, **kwargs: Any) -> None:
        """Train as fastai does, on the split that the model had in any earlier training."""
        self._keep_split(self._validation_loader)
        self._begin_record(is_resumed=bool(kwargs.get("start_epoch")))
        super().fit(*args, **kwargs)

    def _do_fit(self) -> None:
        record = self.trained_on
        record.seen = record.seen.after_fit(*map(images_of, self.dls.loaders[:2]))
        record.reading = dict(vars(self.dls).get("reading", {}))
        super()._do_fit()

    def _do_epoch_train(self) -> None:
        """Tell the loader's augmentation how many epochs are left, for ``plain_epochs``."""
        loader = own_loader(self.dls.train)
        augmentation = loader.augmentation if isinstance(loader, DetectionDL) else None
        if augmentation is not None:
            augmentation.epochs_left = self.n_epoch - self.epoch
        try:
            super()._do_epoch_train()
        finally:
            if augmentation is not None:
                augmentation.epochs_left = None

    def _do_one_batch(self) -> None:
        batch = from_fastai(self.xb, self.yb, loader_of(self))
        if self.yb:
            self._note_data(batch)
        matching = self._matching()
        batch.labels = matching.to_model(batch.labels)
        detector = self.detector_adapter
        if self.training:
            self._check_first_objects(batch)
            self.pred = detector.losses(batch)
        else:
            self._check_views(batch)
            most_objects, is_learning = self.trained_on.most_objects, bool(self.yb)
            with tiles.finishing_tiles(loader_of(self), batch.origins):
                found = checked_detections(detector, batch, 1, most_objects, is_learning)
            self.pred = matching.to_data(found)
        self("after_pred")
        if self.yb:
            parts = self.pred if self.training else validation_losses(self.model, detector, batch)
            self.loss_grad = self.loss_func(parts, *self.yb)
            self.loss = self.loss_grad.clone()
        self("after_loss")
        if self.training and self.yb:
            self._do_grad_opt()

    def _check_first_objects(self, batch: DetectionBatch) -> None:
        if not self._has_checked_objects and cpu_values(batch.mask).any():
            self._has_checked_objects = True
            tiles.refuse_specks(loader_of(self), batch)

    def _check_views(self, batch: DetectionBatch) -> None:
        given, self._given_views = self._given_views, None
        if given is not None and not plain(given).to(batch.images).equal(batch.images):
            raise CANNOT_RUN_TILES.exception(
                "A callback has changed a batch's images, and their tiles would lack that change. "
                "Change them in batch_tfms, or pass tile=False."
            )

    def validate(
        self, ds_idx: int = 1, dl: TfmdDL | None = None, cbs: Callbacks = None
    ) -> list[float | None]:
        """Score every image once, with no random augmentation, even for ``ds_idx=0``."""
        dl = self.dls[ds_idx] if dl is None else dl
        self._keep_split(dl)
        with _as_validation(dl):
            return super().validate(ds_idx, _in_order(dl), cbs)

    def tta(self, *args: object, **kwargs: object) -> NoReturn:
        raise UNSUPPORTED_TOOL.exception(
            "tta averages tensors of predictions, and a detector's boxes differ in number from one "
            "view to the next. Use get_preds, and train with augment=Augment.strong()."
        )

    def get_preds(
        self,
        ds_idx: int = 1,
        dl: TfmdDL | None = None,
        with_input: bool = False,
        with_decoded: bool = False,
        inner: bool = False,
        reorder: bool = True,
        cbs: Callbacks = None,
        **kwargs: object,
    ) -> tuple[Any, ...]:
        """Return ``(predictions, targets)``: one dict per image, in order and in original pixels.

        Targets are None for unlabelled images. Random augmentation is off, also for ``ds_idx=0``.
        """
        if kwargs.pop("with_loss", False):
            raise UNSUPPORTED_TOOL.exception(
                "A detector has no loss per image, which Interpretation and with_loss need. Use "
                "DetectionInterpretation.from_learner(learn): its worst() ranks images by errors."
            )
        if unknown := [name for name, value in kwargs.items() if value is not None]:
            raise INVALID_ARGUMENT.exception(
                f"get_preds of a detector does not take {', '.join(unknown)}.", kind=TypeError
            )
        dl = self.dls[ds_idx] if dl is None else dl
        gathered = self.gather_results(dl, GatherDetections(with_input), reorder, inner, cbs)
        results: list[object] = [gathered.found, gathered.targets or None]
        if with_input:
            results.insert(0, gathered.images)
        if with_decoded:
            results.append(gathered.found)
        return tuple(results)

    def gather_results(
        self,
        dl: TfmdDL,
        gathered: GatherDetections,
        reorder: bool = True,
        inner: bool = False,
        cbs: Callbacks = None,
    ) -> GatherDetections:
        """Fill ``gathered`` with a loader's detections and targets, and name their classes.

        :meta private:
        """
        self._keep_split(dl)
        has_windows = isinstance(own := own_loader(dl), DetectionDL) and own.tile_side is not None
        with _as_validation(dl):
            source = _in_order(dl) if reorder or has_windows else dl
            with keeping_order(own_loader(source)):
                self._gather(source, gathered, inner, cbs)
        classes = Matching.between(
            self._model_classes, classes_of(dl) or classes_of(self.dls), bool(gathered.targets)
        ).classes
        gathered.describe(classes.names if classes else ())
        return gathered

    def predict(
        self,
        item: object,
        rm_type_tfms: int | None = None,
        with_input: bool = False,
        *,
        min_score: float | None = None,
        size: SizeLike | None = None,
        tile: Tile = "auto",
        rect: bool | None = None,
        batch_size: int = 8,
    ) -> Any:
        """Detect objects in whole, upright images, as `lit_collate.DetectionModule.predict` does.

        ``item`` is what that method takes, or an item of the DataBlock, or a list of those.
        ``labels`` count in ``dls.vocab``. ``with_input`` puts the model's input first. The result
        for one image has no ``path``, so that each of its values has one row per detection.
        """
        inputs: list[Tensor] = []
        matching = Matching.between(self._model_classes, classes_of(self.dls), is_labelled=False)

        def detect(batch: DetectionBatch) -> list[Prediction]:
            images = steps.finish(batch.images)
            attach_records(batch.origins, images)
            self._do_epoch_validate(dl=OneBatch((images,), steps.loader))
            inputs.extend(images.cpu() if with_input else ())
            return cast(list[Prediction], self.pred)

        with self._following_model():
            steps = ValidationSteps(self._validation_loader)
            record = replace(self._record_with(steps), classes=matching.classes, normalisation=None)
            if record.rect if rect is None else rect:
                check_takes_rect(self.detector_adapter)
                if with_input:  # batches of like shape would give the inputs out of order
                    batch_size = 1
            images = cast(ImageLike, steps.images(item, rm_type_tfms))
            with self.no_bar(), self.validation_context():
                found = predict(
                    detect,
                    record,
                    images,
                    min_score,
                    size=size,
                    tile=tile,
                    rect=rect,
                    batch_size=batch_size,
                    transform=steps.transform,
                    max_detections=self.adapter_options.max_detections,
                )
        if isinstance(found, list):
            return (inputs, found) if with_input else found
        return (inputs[0], as_columns(found)) if with_input else as_columns(found)

    def _following_model(self) -> AbstractContextManager[None]:
        """Lend the loaders to a model that the user has moved. fastai would move the model back."""
        weight = next(self.model.parameters(), None)
        return nullcontext() if weight is None or weight.is_cpu else self._loading_to(weight.device)

    @contextmanager
    def _loading_to(self, device: torch.device) -> Iterator[None]:
        if (own := self.dls.device) == device:
            yield
            return
        self.dls.to(device)
        try:
            yield
        finally:
            self.dls.to("cpu").to(own)  # None alone would leave the batch transforms there

    @contextmanager
    def export_source(self) -> Iterator[ExportSource]:
        """Lend the model to `lit_collate.export`.

        :meta private:
        """
        steps = ValidationSteps(self._validation_loader)
        if steps.own_steps:
            raise CANNOT_EXPORT.exception(
                f"Validation images go through {', '.join(steps.own_steps)}, which is Python code "
                "that a file cannot hold. Move it into the model. If it is an augmentation, set "
                "split_idx = 0 in its class."
            )
        matching = Matching.between(self._model_classes, classes_of(self.dls), is_labelled=False)
        record = replace(self._record_with(steps), classes=matching.classes)
        own, self.model = self.model, in_float32_on_cpu(self.model)
        try:
            with self._loading_to(torch.device("cpu")):
                adapter = self.detector_adapter
                yield ExportSource(self.model, adapter, record, self.predict, 1, matching.labels())
        finally:
            self.model = own

    def show_results(
        self,
        ds_idx: int = 1,
        dl: TfmdDL | None = None,
        max_n: int = 9,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> None:
        """Draw detections from ``min_score`` up in colour, over the true boxes in white."""
        dl = self.dls[ds_idx].new(shuffle=shuffle) if dl is None else dl
        self._follow_record(dl)
        batch = dl.one_batch()
        gathered = GatherDetections(with_input=True, to_score=())
        self._gather(OneBatch(batch, dl), gathered)
        show_results(dl, batch, gathered.on_canvas, max_n, **kwargs)

    def summary(self) -> str:
        """List the model's parts with their parameters, the optimizer and the callbacks."""
        return PrettyString(summary_of(self))

    def _gather(
        self, dl: TfmdDL, gathered: GatherDetections, inner: bool = False, cbs: Callbacks = None
    ) -> None:
        with _as_validation(dl), self.validation_context([*listify(cbs), gathered], inner):
            self._do_epoch_validate(dl=dl)


def _in_order(dl: TfmdDL) -> TfmdDL:
    """The loader, or a copy of it that gives every image once and in order."""
    dl = own_loader(dl)
    is_uneven = getattr(dl, "shuffle", False) or getattr(dl, "drop_last", False)
    return dl.new(shuffle=False, drop_last=False) if is_uneven else dl


def _as_validation(dl: TfmdDL) -> AbstractContextManager[object]:
    """A context in which the loader's random transforms are off."""
    return getattr(getattr(dl, "dataset", None), "set_split_idx", nullcontext)(1)


def _widen_predictions(callback: Callback) -> None:
    """Make ``pred`` float32. fastai's own step fails on arrays, such as a tiled image's masks."""
    callback.learn.pred = tree_map_only(Tensor, widen, callback.learn.pred)


def _adapt_callback(callback: Callback) -> Callback:
    """Make one of fastai's callbacks work with a detector, or refuse it."""
    name = type(callback).__name__
    if isinstance(callback, MixHandler):
        raise UNSUPPORTED_TOOL.exception(
            f"{name} blends one label per image, and cannot blend boxes. Pass "
            "augment=Augment(mixup=0.2) or Augment(mosaic=1) to the DataLoaders instead.",
            kind=TypeError,
        )
    if isinstance(callback, fp16.MixedPrecision):
        callback.after_pred = partial(_widen_predictions, callback)
    if is_instance(callback, "fastai.distributed", "DistributedTrainer"):
        from fastai_ext.distributed import distribute  # importing it patches every Learner

        replace_loader_wrapping(callback, distribute)
    if is_instance(callback, "fastai.callback.tensorboard", "TensorBoardCallback"):
        # It cannot trace a detector or draw boxes, so it logs only the numbers.
        callback.trace_model = callback.log_preds = False
    return callback
