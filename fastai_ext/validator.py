"""The validator as a fastai callback."""

from collections.abc import Iterator
from typing import Any

from fastai.callback.core import Callback
from fastai.data.transforms import Normalize
from fastai.vision.core import TensorBBox

from lit_collate.checks.failures import annotate
from lit_collate.checks.problems import Problem, problem
from lit_collate.checks.watch import Watch
from lit_collate.core.geometry import SizeLike
from lit_collate.models.anatomy import normalises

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
        on_problem: str = "raise",
        *,
        first_label: int = 1,
    ) -> None:
        self._arguments = (num_classes, size, every_n_steps, on_problem, first_label)
        self._watch = Watch(*self._arguments)
        self._has_spoken = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watch"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _watch=Watch(*state["_arguments"]))

    def before_fit(self) -> None:
        self._watch.start(self.learn.model)

    def before_train(self) -> None:
        self.learn.dl = _Explained(self.learn.dl)

    before_validate = before_train

    def before_batch(self) -> None:
        learn = self.learn
        stage = "training" if learn.training else "validation" if learn.yb else "prediction"
        first = self._watch.scheduled(stage)
        if (problems := self._watch.step(stage, (*learn.xb, *learn.yb))) is None:
            return
        if first:  # these name the cause behind what the pixels and labels show
            causes = list(setup_problems(learn))
            echoes = {found.code for found in causes}
            echoes |= {"label-background"} if "padding" in echoes else set()
            problems = causes + [found for found in problems if found.code not in echoes]
        where = f"{stage} batch {learn.iter}"
        if problems:
            self._watch.report(where, problems)
        elif learn.training or not self._has_spoken:  # not at every predict()
            self._watch.reassure(where, stage)
            self._has_spoken = True

    def after_train(self) -> None:
        self.learn.dl = getattr(self.learn.dl, "unexplained", self.learn.dl)

    after_validate = after_train

    def after_fit(self) -> None:
        self._watch.finish()


def setup_problems(learn: Any) -> Iterator[Problem]:
    """What is wrong with the way a Learner was put together, given its current batch."""
    if any(isinstance(part, TensorBBox) for part in learn.xb[1:]):
        yield problem("count-mismatch", "n_inp", inputs=len(learn.xb))
    vocab = getattr(learn.dls, "vocab", None)
    has_boxes = any(isinstance(part, TensorBBox) for part in (*learn.xb, *learn.yb))
    if (
        has_boxes
        and vocab is not None
        and len(vocab)
        and vocab[0] not in ("#na#", "__background__", "background")
    ):
        yield problem("padding", "real class", name=vocab[0])
    steps = getattr(getattr(learn.dl, "after_batch", None), "fs", ())
    if any(isinstance(tfm, Normalize) for tfm in steps) and normalises(learn.model):
        yield problem("image-range", "Normalize")


class _Explained:
    """A loader that adds the cause to its errors: a Learner has no event for exceptions."""

    def __init__(self, loader: Any) -> None:
        self.unexplained = loader

    def __getattr__(self, name: str) -> Any:
        if name == "unexplained":
            raise AttributeError(name)
        return getattr(self.unexplained, name)

    def __len__(self) -> int:
        return len(self.unexplained)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.unexplained
        except Exception as error:
            is_fastai = hasattr(self.unexplained, "do_item")
            annotate(error, [self.unexplained], *[_FIX] * is_fastai)
            raise
