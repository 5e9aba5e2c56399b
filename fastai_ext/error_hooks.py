"""Adding causes to the errors of a Learner's loader and steps: it has no event for exceptions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lit_collate.checks.loader_errors import TORCH_FIX, add_cause

_FIX = "Use SafeBBoxBlock in place of BBoxBlock, with item_tfms=SquareResize(size)"


def add_error_hooks(learn: Any, explain: Callable[[Exception], None]) -> None:
    """For one pass over ``learn.dl``. ``explain`` gets what a step raises."""
    remove_error_hooks(learn)
    if not hasattr(learn, "distributed_trainer"):  # it would take the wrapper for unsharded data
        learn.dl = _LoaderWithCauses(learn.dl, learn)
    learn.one_batch = _StepWithCauses(learn, explain, vars(learn).get("one_batch"))


def remove_error_hooks(learn: Any) -> None:
    attributes = vars(learn)
    if isinstance(loader := attributes.get("dl"), _LoaderWithCauses):
        learn.dl = loader.wrapped_loader
    if isinstance(step := attributes.get("one_batch"), _StepWithCauses):
        del attributes["one_batch"]
        if step.users_own is not None:
            learn.one_batch = step.users_own


@dataclass(eq=False, repr=False)
class _StepWithCauses:
    learn: Any
    explain: Callable[[Exception], None]
    users_own: Callable[[int, Any], None] | None

    def __call__(self, index: int, batch: Any) -> None:
        try:
            if self.users_own is None:
                type(self.learn).one_batch(self.learn, index, batch)
            else:
                self.users_own(index, batch)
        except BaseException as error:
            remove_error_hooks(self.learn)
            is_cancel = type(error).__name__.startswith("Cancel")  # how callbacks steer the loop
            if isinstance(error, Exception) and not is_cancel:
                self.explain(error)
            raise


class _LoaderWithCauses:
    def __init__(self, loader: Any, learn: Any) -> None:
        self.wrapped_loader, self.hooked_learner = loader, learn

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
            remove_error_hooks(self.hooked_learner)
            is_fastai = hasattr(self.wrapped_loader, "do_item")
            add_cause(error, [self.wrapped_loader], _FIX if is_fastai else TORCH_FIX)
            raise
