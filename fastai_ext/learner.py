"""A Learner for torchvision's detectors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
from lit_collate.checks.problems import listing
from lit_collate.core.errors import BatchError
from lit_collate.models.anatomy import class_count, parameter_groups
from lit_collate.models.steps import detect, losses


def detection_learner(
    dls: Any, model: nn.Module, *, metric: str | None = "voc07", **kwargs: Any
) -> "DetectionLearner":
    """A Learner for any torchvision detector.

    Args:
        dls: from a DataBlock with `SafeBBoxBlock`, or from `DetectionDataLoaders`.
        model: a detector with ``len(dls.vocab)`` classes.
        metric: the mAP of the progress table: ``"voc07"``, ``"area"``, ``"coco"`` or None.
        kwargs: those of ``Learner``. The default ``splitter`` gives the backbone's early half, its
            late half, and the rest.
    """
    num_classes = max(class_count(model) or 0, len(getattr(dls, "vocab", ())))
    metrics = [MeanAP(metric, num_classes)] if metric else []
    options = {"loss_func": total_loss, "splitter": split_parameters, **kwargs}
    options["metrics"] = metrics + listify(kwargs.get("metrics"))
    return DetectionLearner(dls, model, **options)


def total_loss(parts: dict[str, Tensor], *targets: Tensor) -> Tensor:
    """A detector computes its own losses; a ``loss_func`` only weighs them."""
    return torch.stack([part.float() for part in parts.values()]).sum()


def split_parameters(model: nn.Module) -> list[list[nn.Parameter]]:
    return parameter_groups(model)


class DetectionLearner(Learner):
    """``pred`` is the dict of losses in training, and otherwise one dict of detections an image."""

    def _split(self, b: Any) -> None:
        super()._split(b)
        watched = any(isinstance(cb, BatchValidator) for cb in self.cbs)
        if not (self.iter or watched) and (problems := list(setup_problems(self))):
            raise BatchError(listing(problems))

    def _do_one_batch(self) -> None:
        images = list(plain(self.xb[0]))
        targets = to_targets(self.yb[0], self.yb[1], size_of(images[0])) if self.yb else []
        self.pred: Any = (
            losses(self.model, images, targets) if self.training else detect(self.model, images)
        )
        self("after_pred")
        if targets:
            parts = self.pred
            if not self.training:
                with _giving_losses(self.model):
                    parts = losses(self.model, images, targets)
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
        """``(predictions, targets)``: one dict an image, in order and in original pixels.

        Targets are None for unlabelled images. Random augmentation is off, also for ``ds_idx=0``.
        """
        dl = self.dls[ds_idx] if dl is None else dl
        if reorder and hasattr(dl, "new"):
            dl = dl.new(shuffle=False, drop_last=False)
        gathered = self._gather(dl, with_input, inner, cbs)
        inputs, decoded = [gathered.images] * with_input, [gathered.found] * with_decoded
        return (*inputs, gathered.found, gathered.targets or None, *decoded)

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


@contextmanager
def _giving_losses(model: nn.Module) -> Iterator[None]:
    """A detector gives losses only in training mode. Its layers stay in evaluation mode all the
    same, so that BatchNorm's statistics do not learn from validation images."""
    parents = [
        module for module in model.modules() if _only_directs(module) and not module.training
    ]
    for module in parents:
        module.training = True
    try:
        yield
    finally:
        for module in parents:
            module.training = False


def _only_directs(module: nn.Module) -> bool:
    """Whether a module holds other modules, and no running statistics of its own."""
    return bool(list(module.children())) and not hasattr(module, "running_mean")
