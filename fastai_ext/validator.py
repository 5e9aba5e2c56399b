"""The validator as a fastai callback."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fastai.callback import core as callbacks
from fastai.callback.schedule import LRFinder
from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.vision.core import TensorBBox

from fastai_ext.batches import Batch, from_fastai, loader_of, normalisation_of, own_loader
from fastai_ext.bbox_block_checks import has_bbox_block, lost_box_problems, with_bbox_block_fix
from fastai_ext.fields import find_fields
from lit_collate.checks.loader_errors import TORCH_FIX, add_cause
from lit_collate.checks.model_rules import is_library_code
from lit_collate.checks.validation_run import Step, ValidationRun
from lit_collate.inputs.batch_view import PADDING
from lit_collate.models.adapters import find_adapter
from lit_collate.models.adapters.base import traits_of, unwrap
from lit_collate.problems import Problem
from lit_collate.structures.classes import is_background
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.normalisation import IMAGE_RANGE
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BoxFormat, OnProblem

_FASTAI_FIX = "Use SafeBBoxBlock in place of BBoxBlock, with item_tfms=SquareResize(size)"
_CANCELLATIONS = (
    callbacks.CancelBackwardException,
    callbacks.CancelStepException,
    callbacks.CancelBatchException,
    callbacks.CancelTrainException,
    callbacks.CancelValidException,
    callbacks.CancelEpochException,
    callbacks.CancelFitException,
)
"""Callbacks raise these to steer the loop. They are no errors."""


class BatchValidator(callbacks.Callback):
    """Check the first batch of every loader before the model sees it, in any Learner.

    The rules and messages are those of `lit_collate.BatchValidator`. It also names a forgotten
    ``n_inp=1``, a padding label that is a real class, a ``Normalize`` that the model
    repeats, and a transform that loses the boxes of fastai's own ``BBoxBlock``.

    Args:
        num_classes: with the background. None takes it from a torchvision detector.
        size: the size that images must have.
        every_n_steps: check every n-th batch as well.
        on_problem: ``"raise"`` a `lit_collate.BatchError` on errors, or only ``"warn"``.
        first_label: the lowest label that is a class.
        box_format: how the batch gives its boxes. None is the form's own convention, or ``xyxy``.
        ignore: the codes of problems that are intended. ``"boxes-left-behind"`` also switches off
            the loading of samples for it.

    Example:
        >>> import lit_collate as lc
        >>> from fastai_ext import BatchValidator, DetectionDataLoaders, detection_learner
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dls = DetectionDataLoaders.from_path(path, size=64, bs=4)
        >>> model = lc.build_detector("fcos_tiny", len(dls.vocab), size=64)
        >>> learn = detection_learner(dls, model, cbs=BatchValidator(every_n_steps=100))
    """

    order = -5  # ahead of callbacks that change the batch

    def __init__(
        self,
        num_classes: int | None = None,
        size: SizeLike | None = None,
        every_n_steps: int | None = None,
        on_problem: OnProblem = "raise",
        *,
        first_label: int = 1,
        box_format: BoxFormat | None = None,
        ignore: Collection[str] = (),
    ) -> None:
        self._arguments = (
            num_classes,
            size,
            every_n_steps,
            on_problem,
            first_label,
            box_format,
            ignore,
        )
        self._run = ValidationRun(*self._arguments)
        self._in_flight: Step | None = None
        self._has_logged = False

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_run", "_in_flight")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Learners from the first release have one other name, and two arguments fewer."""
        self.__dict__.update(state)
        if "_has_spoken" in state:
            self._has_logged = self.__dict__.pop("_has_spoken")
        self._run, self._in_flight = ValidationRun(*self._arguments), None

    def before_fit(self) -> None:
        learn = self.learn
        hooks = [
            callback.before_batch for callback in learn.cbs if hasattr(callback, "before_batch")
        ]
        goes_straight_in = is_library_code(type(learn), *hooks, unwrap(learn.model).forward)
        self._run.start(learn.model, goes_straight_in)

    def before_train(self) -> None:
        _add_error_hooks(self.learn, self._explain)

    before_validate = before_train

    def before_batch(self) -> None:
        learn, self._in_flight = self.learn, None
        loader = own_loader(learn.dl)
        validation = own_loader(next(iter(getattr(learn.dls, "loaders", [])[1:]), None))
        is_labelled = bool(learn.yb) or loader is validation
        stage = "training" if learn.training else "validation" if is_labelled else "prediction"
        step = Step(stage, learn.iter, _batch_to_check(learn), loader)
        is_first = self._run.is_first(step)
        if is_first and _undoes_normalisation(learn):
            self._run.expected = replace(self._run.expected, normalises=False)
        problems = self._run.check(step, {"validation": validation} if learn.training else {})
        if is_first:
            problems = self._with_causes(step, problems or [])
        if problems:
            self._run.report(step.where, problems)
        elif problems == [] and (learn.training or not self._has_logged):  # not at every predict()
            self._run.log_success(step)
            self._has_logged = True
        self._in_flight = step

    def after_loss(self) -> None:
        seeks_divergence = any(isinstance(cb, LRFinder) for cb in self.learn.cbs)
        if self.learn.training and self._in_flight is not None and not seeks_divergence:
            self._run.check_loss(self.learn.loss, [self._in_flight])

    def after_batch(self) -> None:
        self._in_flight = None

    def after_train(self) -> None:
        _remove_error_hooks(self.learn)

    after_validate = after_train

    def after_fit(self) -> None:
        _remove_error_hooks(self.learn)
        self._run.finish()

    def _with_causes(self, step: Step, problems: list[Problem]) -> list[Problem]:
        """Add the problems of the Learner's setup, in place of those that they explain."""
        options, causes = self._run.options, list(setup_problems(self.learn))
        if has_bbox_block(step.loader):
            problems = [with_bbox_block_fix(problem, step.loader) for problem in problems]
            if step.stage == "training" and "boxes-lost" not in options.ignore:
                causes += lost_box_problems(step.loader)
        explained = {cause.code for cause in causes}
        if "padding" in explained:
            explained.add("label-background")
        return options.select(causes) + [one for one in problems if one.code not in explained]

    def _explain(self, error: Exception) -> None:
        step, self._in_flight = self._in_flight, None
        if step is not None:
            self._run.explain_error(error, step)


def _batch_to_check(learn: Learner) -> object:
    """fastai's tuple, or with masks and other fields the batch that the detector will get."""
    parts = (*learn.xb, *learn.yb)
    if len(learn.yb) > 1 and find_fields(*parts) and hasattr(learn, "detector_adapter"):
        return from_fastai(learn.xb, learn.yb, loader_of(learn))
    return parts[0] if len(parts) == 1 else parts


def setup_problems(learn: Learner) -> Iterator[Problem]:
    """Check a Learner's blocks and transforms against its current batch and its model."""
    if any(isinstance(part, TensorBBox) for part in learn.xb[1:]):
        yield COUNT_MISMATCH.error(
            f"the model would get {len(learn.xb)} inputs, and the boxes are one of them. Pass "
            "n_inp=1 to the DataBlock."
        )
    vocab = getattr(learn.dls, "vocab", None)
    has_boxes = any(isinstance(part, TensorBBox) for part in (*learn.xb, *learn.yb))
    if has_boxes and vocab is not None and len(vocab) and not is_background(str(vocab[0])):
        yield PADDING.error(
            f"padding has the label 0, which is the real class {vocab[0]!r}. Use "
            "BBoxLblBlock(add_na=True), its default."
        )
    normalises = traits_of(find_adapter(learn.model)).normalises
    if normalises and normalisation_of(loader_of(learn)) and not _undoes_normalisation(learn):
        yield IMAGE_RANGE.error(
            "the batch is normalised, and the model normalises it again. Remove mean= and "
            "std=, or Normalize from batch_tfms; this model takes 0..1."
        )


def _undoes_normalisation(learn: Learner) -> bool:
    """Whether the batch is normalised, and a `detection_learner` undoes that for its model."""
    traits = traits_of(getattr(learn, "detector_adapter", None))
    return traits.undoes_normalisation and normalisation_of(loader_of(learn)) is not None


def _add_error_hooks(learn: Learner, explain: Callable[[Exception], None]) -> None:
    """Add causes to the errors of one pass over ``learn.dl``. fastai has no event for errors."""
    _remove_error_hooks(learn)
    if not hasattr(learn, "distributed_trainer"):  # it would take the wrapper for unsharded data
        learn.dl = _LoaderWithCauses(learn.dl, learn)
    learn.one_batch = _StepWithCauses(learn, explain, vars(learn).get("one_batch"))


def _remove_error_hooks(learn: Learner) -> None:
    attributes = vars(learn)
    if isinstance(loader := attributes.get("dl"), _LoaderWithCauses):
        learn.dl = loader.wrapped_loader
    if isinstance(step := attributes.get("one_batch"), _StepWithCauses):
        del attributes["one_batch"]
        if step.users_own is not None:
            learn.one_batch = step.users_own


@dataclass(eq=False, repr=False)
class _StepWithCauses:
    """Wraps ``learn.one_batch``, and gives what it raises to ``explain``."""

    learn: Learner
    explain: Callable[[Exception], None]
    users_own: Callable[[int, Batch], None] | None

    def __call__(self, index: int, batch: Batch) -> None:
        try:
            if self.users_own is None:
                type(self.learn).one_batch(self.learn, index, batch)
            else:
                self.users_own(index, batch)
        except BaseException as error:
            _remove_error_hooks(self.learn)
            if isinstance(error, Exception) and not isinstance(error, _CANCELLATIONS):
                self.explain(error)
            raise


class _LoaderWithCauses:
    """Wraps ``learn.dl``, and adds the cause to what it raises."""

    def __init__(self, loader: TfmdDL, learn: Learner) -> None:
        self.wrapped_loader, self.hooked_learner = loader, learn

    def __getattr__(self, name: str) -> object:
        if name == "wrapped_loader":
            raise AttributeError(name)
        return getattr(self.wrapped_loader, name)

    def __len__(self) -> int:
        return len(self.wrapped_loader)

    def __iter__(self) -> Iterator[Batch]:
        try:
            yield from self.wrapped_loader
        except Exception as error:
            _remove_error_hooks(self.hooked_learner)
            is_fastai = isinstance(self.wrapped_loader, DataLoader)
            add_cause(error, [self.wrapped_loader], _FASTAI_FIX if is_fastai else TORCH_FIX)
            raise
