"""The validator as a fastai callback."""

from collections.abc import Collection, Iterator
from typing import Any

from fastai.callback.core import Callback
from fastai.data.transforms import Normalize
from fastai.vision.core import TensorBBox

from fastai_ext.batches import own_loader
from fastai_ext.box_loss import has_stock_block, lost_box_problems, with_stock_cause
from fastai_ext.error_hooks import add_error_hooks, remove_error_hooks
from lit_collate.checks.model_rules import is_library_code
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.validation_run import Step, ValidationRun
from lit_collate.inputs.annotations import COUNT_MISMATCH
from lit_collate.inputs.batch_view import PADDING
from lit_collate.models.adapters import find_adapter
from lit_collate.models.adapters.base import traits_of, unwrap
from lit_collate.problems.codes import Problem
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.normalisation import IMAGE_RANGE
from lit_collate.structures.types import BoxFormat, OnProblem


class BatchValidator(Callback):
    """Check the first batch of every loader before the model sees it, in any Learner.

    The rules and messages are those of `lit_collate.BatchValidator`. It also names a forgotten
    ``n_inp=1``, a padding label that is a real class, a ``Normalize`` ahead of a model that
    normalises, and a transform that loses the boxes of fastai's own ``BBoxBlock``.

    Args:
        num_classes: with the background. Read off a torchvision detector if None.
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
        self._run = _new_run(*self._arguments)
        self._in_flight: Step | None = None
        self._has_logged = False

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_run", "_in_flight")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _run=_new_run(*state["_arguments"]), _in_flight=None)
        if "_has_spoken" in state:  # its name in exported learners of format 1
            self._has_logged = self.__dict__.pop("_has_spoken")

    def before_fit(self) -> None:
        learn = self.learn
        hooks = [
            callback.before_batch for callback in learn.cbs if hasattr(callback, "before_batch")
        ]
        goes_straight_in = is_library_code(type(learn), *hooks, unwrap(learn.model).forward)
        self._run.start(learn.model, goes_straight_in)

    def before_train(self) -> None:
        add_error_hooks(self.learn, self._explain)

    before_validate = before_train

    def before_batch(self) -> None:
        learn, self._in_flight = self.learn, None
        loader = own_loader(learn.dl)
        validation = own_loader(next(iter(getattr(learn.dls, "loaders", [])[1:]), None))
        is_labelled = bool(learn.yb) or loader is validation
        stage = "training" if learn.training else "validation" if is_labelled else "prediction"
        parts = (*learn.xb, *learn.yb)
        step = Step(stage, learn.iter, parts[0] if len(parts) == 1 else parts, loader)
        is_first = self._run.is_first(step)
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
        if self.learn.training and self._in_flight is not None:
            self._run.check_loss(self.learn.loss, [self._in_flight])

    def after_batch(self) -> None:
        self._in_flight = None

    def after_train(self) -> None:
        remove_error_hooks(self.learn)

    after_validate = after_train

    def after_fit(self) -> None:
        remove_error_hooks(self.learn)
        self._run.finish()

    def _with_causes(self, step: Step, problems: list[Problem]) -> list[Problem]:
        """The way that the Learner was put together explains what its pixels and labels show."""
        options, causes = self._run.options, list(setup_problems(self.learn))
        if has_stock_block(step.loader):
            problems = [with_stock_cause(problem, step.loader) for problem in problems]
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


def _new_run(
    num_classes: int | None,
    size: SizeLike | None,
    every_n_steps: int | None,
    on_problem: OnProblem,
    first_label: int,
    box_format: BoxFormat | None = None,  # exported learners of format 1 lack the last two
    ignore: Collection[str] = (),
) -> ValidationRun:
    options = CheckOptions.of(num_classes, size, first_label, box_format, ignore)
    return ValidationRun(options, every_n_steps, on_problem)


def setup_problems(learn: Any) -> Iterator[Problem]:
    """What is wrong with the way a Learner was put together, given its current batch."""
    if any(isinstance(part, TensorBBox) for part in learn.xb[1:]):
        yield COUNT_MISMATCH.error(
            f"the model would get {len(learn.xb)} inputs, and the boxes are one of them. Pass "
            "n_inp=1 to the DataBlock."
        )
    vocab = getattr(learn.dls, "vocab", None)
    has_boxes = any(isinstance(part, TensorBBox) for part in (*learn.xb, *learn.yb))
    if (
        has_boxes
        and vocab is not None
        and len(vocab)
        and vocab[0] not in ("#na#", "__background__", "background")
    ):
        yield PADDING.error(
            f"padding has the label 0, which is the real class {vocab[0]!r}. Use "
            "BBoxLblBlock(add_na=True), its default."
        )
    steps = getattr(getattr(own_loader(learn.dl), "after_batch", None), "fs", ())
    normalises = traits_of(find_adapter(learn.model)).normalises
    if any(isinstance(tfm, Normalize) for tfm in steps) and normalises:
        yield IMAGE_RANGE.error(
            "the batch is normalised, and the model normalises it again. Remove Normalize from "
            "batch_tfms; this model takes 0..1."
        )
