"""The validator as a fastai callback."""

from collections.abc import Iterator
from typing import Any

from fastai.callback.core import Callback
from fastai.data.transforms import Normalize
from fastai.vision.core import TensorBBox

from lit_collate.checks.loader_errors import TORCH_FIX, add_cause
from lit_collate.checks.validation_run import ValidationRun
from lit_collate.core.geometry import SizeLike
from lit_collate.core.problems import Problem, make_problem
from lit_collate.core.types import OnProblem
from lit_collate.models.adapters import find_adapter

_FIX = "Use SafeBBoxBlock in place of BBoxBlock, with item_tfms=SquareResize(size)"


class BatchValidator(Callback):
    """Check the first batch of every loader before the model sees it, in any Learner.

    The arguments, rules and messages are those of `lit_collate.BatchValidator`. It also names a
    forgotten ``n_inp=1``, a padding label that is a real class, and a ``Normalize`` ahead of a
    model that normalises.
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
    ) -> None:
        self._arguments = (num_classes, size, every_n_steps, on_problem, first_label)
        self._run = ValidationRun(*self._arguments)
        self._has_logged = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_run"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _run=ValidationRun(*state["_arguments"]))
        if "_has_spoken" in state:  # its name in exported learners of format 1
            self._has_logged = self.__dict__.pop("_has_spoken")

    def before_fit(self) -> None:
        self._run.start(self.learn.model)

    def before_train(self) -> None:
        self.learn.dl = _LoaderWithCauses(self.learn.dl)

    before_validate = before_train

    def before_batch(self) -> None:
        learn = self.learn
        stage = "training" if learn.training else "validation" if learn.yb else "prediction"
        first = self._run.is_scheduled(stage)
        if (problems := self._run.step(stage, (*learn.xb, *learn.yb))) is None:
            return
        if first:  # these name the cause behind what the pixels and labels show
            causes = list(setup_problems(learn))
            explained = {cause.code for cause in causes}
            if "padding" in explained:
                explained.add("label-background")
            problems = causes + [problem for problem in problems if problem.code not in explained]
        where = f"{stage} batch {learn.iter}"
        if problems:
            self._run.report(where, problems)
        elif learn.training or not self._has_logged:  # not at every predict()
            self._run.log_success(where, stage)
            self._has_logged = True

    def after_train(self) -> None:
        self.learn.dl = getattr(self.learn.dl, "wrapped_loader", self.learn.dl)

    after_validate = after_train

    def after_fit(self) -> None:
        self._run.finish()


def setup_problems(learn: Any) -> Iterator[Problem]:
    """What is wrong with the way a Learner was put together, given its current batch."""
    if any(isinstance(part, TensorBBox) for part in learn.xb[1:]):
        yield make_problem("count-mismatch", "n_inp", inputs=len(learn.xb))
    vocab = getattr(learn.dls, "vocab", None)
    has_boxes = any(isinstance(part, TensorBBox) for part in (*learn.xb, *learn.yb))
    if (
        has_boxes
        and vocab is not None
        and len(vocab)
        and vocab[0] not in ("#na#", "__background__", "background")
    ):
        yield make_problem("padding", "real class", name=vocab[0])
    steps = getattr(getattr(learn.dl, "after_batch", None), "fs", ())
    adapter = find_adapter(learn.model)
    if any(isinstance(tfm, Normalize) for tfm in steps) and adapter and adapter.normalises:
        yield make_problem("image-range", "Normalize")


class _LoaderWithCauses:
    """A loader that adds the cause to its errors: a Learner has no event for exceptions."""

    def __init__(self, loader: Any) -> None:
        self.wrapped_loader = loader

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped_loader":
            raise AttributeError(name)
        return getattr(self.wrapped_loader, name)

    def __len__(self) -> int:
        return len(self.wrapped_loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.wrapped_loader
        except Exception as error:
            is_fastai = hasattr(self.wrapped_loader, "do_item")
            add_cause(error, [self.wrapped_loader], _FIX if is_fastai else TORCH_FIX)
            raise
