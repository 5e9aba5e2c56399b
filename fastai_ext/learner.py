"""A Learner for detectors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from fastai.callback import fp16, progress, schedule  # noqa: F401  (they add Learner's methods)
from fastai.learner import Learner
from fastcore.basics import PrettyString, defaults, listify
from PIL import Image
from torch import Tensor, nn

from fastai_ext.convert import from_fastai, own_loader
from fastai_ext.other_tools import NO_LOSSES, NO_TTA, prepare_callback
from fastai_ext.results import GatherDetections, MeanAP
from fastai_ext.show import show_results
from fastai_ext.summary import model_table
from fastai_ext.validator import BatchValidator, setup_problems
from lit_collate.models.adapters import Detector, adapter_for_training, as_module
from lit_collate.models.adapters.base import AdapterOptions, traits_of
from lit_collate.models.adapters.own import warn_of_ungrouped
from lit_collate.models.class_names import check_same_meaning, warn_of_retraining, write_class_names
from lit_collate.models.predictions import checked_detections, warn_of_dense_images
from lit_collate.problems.arguments import check_count
from lit_collate.problems.codes import error_for, list_problems
from lit_collate.structures.types import MetricName


def detection_learner(
    dls: Any,
    model: Detector,
    *,
    metric: MetricName | None = "voc07",
    max_detections: int | None = None,
    **kwargs: Any,
) -> "DetectionLearner":
    """A Learner for any detector.

    Args:
        dls: from a DataBlock with `SafeBBoxBlock`, or from `DetectionDataLoaders`.
        model: a torchvision detector with ``len(dls.vocab)`` classes, a Hugging Face one with one
            label fewer, or a `lit_collate.DetectorAdapter`.
        metric: the mAP of the progress table: ``"voc07"``, ``"area"``, ``"coco"`` or None. A
            `MeanAP` among ``metrics`` replaces it.
        max_detections: how many detections to keep and score per image, for dense images.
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
        ['boxes', 'image_id', 'labels', 'scores']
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
    learn.adapter_options = adapter_options
    learn.model_classes = traits_of(adapter).classes
    return learn


def total_loss(parts: dict[str, Tensor], *targets: Tensor) -> Tensor:
    """A detector computes its own losses; a ``loss_func`` only weighs them."""
    return torch.stack([part.float() for part in parts.values()]).sum()


def split_parameters(model: nn.Module) -> list[list[nn.Parameter]]:
    adapter = adapter_for_training(model, AdapterOptions())
    warn_of_ungrouped(model, adapter.parameter_groups())
    return adapter.parameter_groups()


class DetectionLearner(Learner):
    """``pred`` is the dict of losses in training, and otherwise one prediction per image."""

    adapter_options = AdapterOptions()
    model_classes: list[str] | None = None
    """What the model's labels mean: the names that it came with, or was last trained on."""

    def add_cb(self, cb: Any) -> Any:
        return super().add_cb(prepare_callback(cb() if isinstance(cb, type) else cb))

    def _component_attr_filter(self, name: str) -> bool:
        """A Learner shows its model's attributes, and the Recorder has ``losses`` of its own."""
        return name != "losses" and super()._component_attr_filter(name)

    def _split(self, b: Any) -> None:
        super()._split(b)
        has_validator = any(isinstance(cb, BatchValidator) for cb in self.cbs)
        if self.iter == 0 and not has_validator and (problems := list(setup_problems(self))):
            raise error_for(problems, list_problems(problems))

    def _do_epoch_train(self) -> None:
        if (augmenting := getattr(own_loader(self.dls.train), "augmenting", None)) is not None:
            augmenting.epochs_left = self.n_epoch - self.epoch
        try:
            super()._do_epoch_train()
        finally:
            if augmenting is not None:
                augmenting.epochs_left = None

    def _do_one_batch(self) -> None:
        detector = adapter_for_training(self.model, self.adapter_options)
        batch = from_fastai(self.xb, self.yb, self.dl or self.dls.valid)
        self._check_classes()
        self.pred: Any
        if self.training:
            self.pred = detector.losses(batch)
        else:
            self.pred = checked_detections(detector, batch)
            warn_of_dense_images(detector, batch.boxes.shape[1])
        self("after_pred")
        if self.yb:
            parts = self.pred if self.training else detector.losses(batch)
            self.loss_grad = self.loss_func(parts, *self.yb)
            self.loss = self.loss_grad.clone()
        self("after_loss")
        if self.training and self.yb:
            self._do_grad_opt()

    def _check_classes(self) -> None:
        vocab = getattr(self.dl, "vocab", None) or getattr(self.dls, "vocab", ())
        vocab = [str(name) for name in vocab]
        known = self.model_classes or [str(name) for name in getattr(self.dls, "vocab", ())]
        if self.training and vocab != self.model_classes:
            warn_of_retraining(vocab, known)
            write_class_names(self.model, vocab, self.adapter_options.first_label)
            self.model_classes = vocab
        elif self.yb and vocab != known:
            check_same_meaning(vocab, known)

    def load(self, *args: Any, **kwargs: Any) -> Any:
        """As fastai's. The weights bring no class names, so those of the vocab are taken."""
        self.model_classes = None
        return super().load(*args, **kwargs)

    def validate(self, ds_idx: int = 1, dl: Any = None, cbs: Any = None) -> Any:
        """On every image once, and with no random augmentation, even for ``ds_idx=0``."""
        dl = self.dls[ds_idx] if dl is None else dl
        with _as_validation(dl):
            return super().validate(ds_idx, _in_order(dl), cbs)

    def tta(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(NO_TTA)

    def get_preds(
        self,
        ds_idx: int = 1,
        dl: Any = None,
        with_input: bool = False,
        with_decoded: bool = False,
        inner: bool = False,
        reorder: bool = True,
        cbs: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """``(predictions, targets)``: one dict per image, in order and in original pixels.

        Targets are None for unlabelled images. Random augmentation is off, also for ``ds_idx=0``.
        """
        if kwargs.pop("with_loss", False):
            raise NotImplementedError(NO_LOSSES)
        if unknown := [name for name, value in kwargs.items() if value is not None]:
            raise TypeError(f"get_preds of a detector does not take {', '.join(unknown)}.")
        dl = self.dls[ds_idx] if dl is None else dl
        gathered = self._gather(_in_order(dl) if reorder else dl, with_input, inner, cbs)
        results: list[object] = [gathered.found, gathered.targets or None]
        if with_input:
            results.insert(0, gathered.images)
        if with_decoded:
            results.append(gathered.found)
        return tuple(results)

    def predict(self, item: Any, rm_type_tfms: Any = None, with_input: bool = False) -> Any:
        """``boxes`` in the image's own pixels, ``labels`` for ``dls.vocab``, and ``scores``."""
        if isinstance(item, Image.Image):
            item.load()  # fastai's PILImage cannot wrap a file that is still unread
        gathered = self._gather(
            self.dls.test_dl([item], rm_type_tfms=rm_type_tfms, num_workers=0), with_input
        )
        found = {name: values for name, values in gathered.found[0].items() if name != "image_id"}
        return (gathered.images[0], found) if with_input else found

    def show_results(
        self, ds_idx: int = 1, dl: Any = None, max_n: int = 9, shuffle: bool = True, **kwargs: Any
    ) -> None:
        """Detections from ``min_score`` up in colour, over the true boxes in white."""
        dl = self.dls[ds_idx].new(shuffle=shuffle) if dl is None else dl
        batch = dl.one_batch()
        show_results(dl, batch, self._gather([batch], with_input=True).on_canvas, max_n, **kwargs)

    def summary(self) -> str:
        """The model's parts with their parameters, the optimizer and the callbacks."""
        lines = [model_table(self.model, tuple(self.dls.train.one_batch()[0].shape)), ""]
        lines += [f"Optimizer used: {self.opt_func}", f"Loss function: {self.loss_func}", ""]
        if self.opt is not None and self.opt.frozen_idx:
            lines += [f"Model frozen up to parameter group #{self.opt.frozen_idx}", ""]
        return PrettyString(
            "\n".join([*lines, "Callbacks:", *(f"  - {cb}" for cb in self.cbs.sorted("order"))])
        )

    def _gather(
        self, dl: Any, with_input: bool, inner: bool = False, cbs: Any = None
    ) -> GatherDetections:
        gathered = GatherDetections(with_input)
        with _as_validation(dl), self.validation_context([*listify(cbs), gathered], inner):
            self._do_epoch_validate(dl=dl)
        return gathered


def _in_order(dl: Any) -> Any:
    dl = own_loader(dl)
    is_uneven = getattr(dl, "shuffle", False) or getattr(dl, "drop_last", False)
    return dl.new(shuffle=False, drop_last=False) if is_uneven else dl


def _as_validation(dl: Any) -> AbstractContextManager[Any]:
    return getattr(getattr(dl, "dataset", None), "set_split_idx", nullcontext)(1)
