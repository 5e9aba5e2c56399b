"""Calling the methods whose names a subclass may already use for something of its own."""

import inspect
import warnings
from typing import Any

from lit_collate.inputs.user_code import mentioned, own_methods
from lit_collate.problems.errors import DataWarning


def call_optional(module: object, name: str, *arguments: object) -> Any:
    """What the method returns. None for an attribute, and for a method that the subclass calls
    itself: a transform that its dataset already applies must not run twice."""
    method = getattr(module, name)
    if method is None:
        return None
    others = [f for f in own_methods(module) if f.__name__ not in (name, "train_transforms")]
    if not inspect.isroutine(method):
        reason = "is not a method"
    elif any(name in mentioned(function.__code__) for function in others):
        reason = "is used by the class's own code"
    else:
        return method(*arguments)
    warnings.warn(
        f"{type(module).__name__}.{name} {reason}, so the data module does not apply it. To have "
        "it applied, make it a method that your datasets do not use. Otherwise rename it.",
        DataWarning,
        stacklevel=1,
    )
    return None


def is_left_to_us(module: object, name: str) -> bool:
    """Whether an attribute of that name is neither a method nor used by the subclass's code."""
    is_used = any(name in mentioned(function.__code__) for function in own_methods(module))
    return not is_used and not inspect.ismethod(getattr(module, name, None))
