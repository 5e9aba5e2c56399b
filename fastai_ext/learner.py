"""A Learner for torchvision's detectors."""

from contextlib import nullcontext
from typing import Any

import torch
from fastai.callback import fp16, progress, schedule  # noqa: F401  (they add Learner's methods)
from fastai.learner import Learner
from fastcore.basics import PrettyString, listify
from torch import Tensor, nn

from fastai_ext.convert import plain, size_of, to_targets
from fastai_ext.results import GatherDetections, MeanAP
from fastai_ext.show import show_results
from fastai_ext.summary import model_table
from fastai_ext.validator import BatchValidator, setup_problems
from lit_collate.core.problems import error_for, list_problems
from lit_collate.core.types import MetricName
from lit_collate.models.adapters import adapt
from lit_collate.models.predictions import drop_background


def detection_learner(
    dls: Any, model: nn.Module, *, metric: MetricName | None = "voc07", **kwargs: Any
) -> "DetectionLearner":
    """A Learner for any torchvision detector.

    Args:
        dls: from a DataBlock with `SafeBBoxBlock`, or from `DetectionDataLoaders`.
        model: a detector with ``len(dls.vocab)`` classes.
        metric: the mAP of the progress table: ``"voc07"``, ``"area"``, ``"coco"`` or None.
        kwargs: those of ``Learner``. The default ``splitter`` gives the backbone's early half, its
            late half, and the rest.
    """
    num_classes = max(adapt(model).num_classes or 0, len(getattr(dls, "vocab", ())))
    metrics = [MeanAP(metric, num_classes)] if metric else []
    options = {"loss_func": total_loss, "splitter": split_parameters, **kwargs}
    options["metrics"] = metrics + listify(kwargs.get("metrics"))
    return DetectionLearner(dls, model, **options)


def total_loss(parts: dict[str, Tensor], *targets: Tensor) -> Tensor:
    """A detector computes its own losses; a ``loss_func`` only weighs them."""
    return torch.stack([part.float() for part in parts.values()]).sum()


def split_parameters(model: nn.Module) -> list[list[nn.Parameter]]:
    return adapt(model).parameter_groups()


class DetectionLearner(Learner):
    """``pred`` is the dict of losses in training, and otherwise one prediction per image."""

    def _split(self, b: Any) -> None:
        super()._split(b)
        has_validator = any(isinstance(cb, BatchValidator) for cb in self.cbs)
        if self.iter == 0 and not has_validator and (problems := list(setup_problems(self))):
            raise error_for(problems, list_problems(problems))

    def _do_epoch_train(self) -> None:
        if (augmenting := getattr(self.dls.train, "augmenting", None)) is not None:
            augmenting.epochs_left = self.n_epoch - self.epoch
        try:
            super()._do_epoch_train()
        finally:
            if augmenting is not None:
                augmenting.epochs_left = None

    def _do_one_batch(self) -> None:
        detector, images = adapt(self.model), list(plain(self.xb[0]))
        targets = to_targets(self.yb[0], self.yb[1], size_of(images[0])) if self.yb else []
        self.pred: Any
        if self.training:
            self.pred = detector.losses(images, targets)
        else:
            self.pred = drop_background(detector.detect(images))
        self("after_pred")
        if targets:
            parts = self.pred if self.training else detector.losses(images, targets)
            self.loss_grad = self.loss_func(parts, *self.yb)
            self.loss = self.loss_grad.clone()
        self("after_loss")
        if self.training and targets:
            self._do_grad_opt()

    def get_preds(
        self,
        ds_idx: int = 1,
        dl: Any = None,
        with_input: bool = False,
        with_decoded: bool = False,
        inner: bool = False,
        reorder: bool = True,
        cbs: Any = None,
    ) -> tuple[Any, ...]:
        """``(predictions, targets)``: one dict per image, in order and in original pixels.

        Targets are None for unlabelled images. Random augmentation is off, also for ``ds_idx=0``.
        """
        dl = self.dls[ds_idx] if dl is None else dl
        if reorder and hasattr(dl, "new"):
            dl = dl.new(shuffle=False, drop_last=False)
        gathered = self._gather(dl, with_input, inner, cbs)
        results: list[object] = [gathered.found, gathered.targets or None]
        if with_input:
            results.insert(0, gathered.images)
        if with_decoded:
            results.append(gathered.found)
        return tuple(results)

    def predict(self, item: Any, rm_type_tfms: Any = None, with_input: bool = False) -> Any:
        """``boxes`` in the image's own pixels, ``labels`` for ``dls.vocab``, and ``scores``."""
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
        gathered, dataset = GatherDetections(with_input), getattr(dl, "dataset", None)
        as_validation = getattr(dataset, "set_split_idx", nullcontext)(1)
        with as_validation, self.validation_context(cbs=[*listify(cbs), gathered], inner=inner):
            self._do_epoch_validate(dl=dl)
        return gathered
