"""Explaining an error that a loader raised before any callback saw a batch."""

import contextlib
import itertools
import re
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from lit_collate.core.sample import plain_id, sample_name

_MOST_SAMPLES = 64
_MOST_SECONDS = 10.0
_STACKING = re.compile(
    "stack expects each tensor to be equal size|Trying to resize storage that is not resizable"
    "|each element in list of batch should be of equal size|collate the data into batches"
)
_UNSTACKABLE_TYPE = "default_collate: batch must contain"
TORCH_FIX = "Pass collate_fn=lit_collate.detection_collate to the DataLoader"


def add_to_message(error: BaseException, text: str) -> None:
    """Extend an error's own message. A note would be missing from ``str(error)`` and from logs."""
    if text in str(error):
        return
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n\n{text}",)
    else:
        error.add_note(text)


def annotate(error: BaseException, loaders: Iterable[Any], fix: str = TORCH_FIX) -> None:
    """Add the cause to ``error``, if one can be found. Nothing here may hide the error itself."""
    with contextlib.suppress(Exception):
        if cause := explain(error, loaders, fix):
            add_to_message(error, f"BatchValidator: {cause}")


def is_stacking_error(error: BaseException) -> bool:
    return _STACKING.search(str(error)) is not None or _UNSTACKABLE_TYPE in str(error)


def explain(error: BaseException, loaders: Iterable[Any], fix: str = TORCH_FIX) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(
        re.match(r"torch\.utils\.data|fastai\.data", f.f_globals.get("__name__", ""))
        for f in frames
    ):
        return None  # the model stacks tensors too
    if _UNSTACKABLE_TYPE in str(error):
        return f"[not-stackable] The default collate cannot stack PIL images or objects.\n{fix}."
    if is_stacking_error(error):
        # Without workers, the very batch that failed is still on the stack.
        failed = [
            f.f_locals["data"]
            for f in frames
            if f.f_code.co_name == "fetch" and "data" in f.f_locals
        ]
        sources = itertools.chain(map(_samples, loaders), (enumerate(batch) for batch in failed))
        found = next(filter(None, (_mismatch(samples, fix) for samples in sources)), None)
        guess = f"Some images differ in size, or in their number of boxes.\n{fix}."
        return f"[not-stackable] {found or guess}"
    if isinstance(error, TypeError):
        return next(filter(None, map(_nested_size, loaders)), None)
    return None


def _samples(loader: Any) -> Iterator[tuple[int, Any]]:
    """A bounded number of samples: the first few, then some spread over the data set."""
    dataset, deadline = loader.dataset, time.monotonic() + _MOST_SECONDS
    samples: Iterator[tuple[int, Any]]
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        samples = enumerate(itertools.islice(dataset, _MOST_SAMPLES))
    else:
        half, count = _MOST_SAMPLES // 2, len(dataset)
        spread = ((count - 1) * step // half for step in range(1, half + 1))
        fetch: Callable[[int], Any] = getattr(loader, "do_item", dataset.__getitem__)
        samples = ((i, fetch(i)) for i in dict.fromkeys([*range(min(half, count)), *spread]))
    return itertools.takewhile(lambda _: time.monotonic() < deadline, samples)


def _shapes(value: Any, name: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """The shape of each field that the default collate would stack."""
    if hasattr(value, "shape"):
        yield name, tuple(value.shape)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _shapes(part, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        yield name, (len(value),)
        for position, part in enumerate(value[:8]):
            yield from _shapes(part, f"{name}[{position}]")


def _name(position: int, sample: Any) -> str:
    parts = sample if isinstance(sample, tuple | list) else [sample]
    ids = (part["image_id"] for part in parts if isinstance(part, Mapping) and "image_id" in part)
    return sample_name(position, plain_id(next(ids, None)))


def _mismatch(samples: Iterable[tuple[int, Any]], fix: str) -> str | None:
    first: dict[str, tuple[str, tuple[int, ...]]] = {}
    with contextlib.suppress(Exception):  # a sample that cannot be loaded ends this search only
        for position, sample in samples:
            name, lines, causes = _name(position, sample), [], []
            for field, shape in _shapes(sample, "sample"):
                other, expected = first.setdefault(field, (name, shape))
                if shape != expected:
                    lines.append(
                        f"{field} has the shape {expected} in {other} and {shape} in {name}."
                    )
                    causes.append(_cause(field, expected, shape))
            if lines:
                cause = next(filter(None, causes), "The default collate needs equal shapes.")
                return "\n".join([*lines[:3], cause, f"{fix}."])
    return None


def _cause(field: str, one: tuple[int, ...], other: tuple[int, ...]) -> str | None:
    if len(one) == len(other) == 3 and "mask" not in field and "keypoints" not in field:
        if one[1:] == other[1:]:
            return (
                "The images differ in their channels: some are grey or RGBA. Convert them to RGB."
            )
        hint = " Resize(n) scales only the shorter side; SquareResize(n) gives one size."
        return "The images differ in size." + hint * (min(one[1:]) == min(other[1:]))
    if 0 in one or 0 in other:
        return "One sample has no boxes: it is a background image, or a crop removed its last box."
    if one[1:] == other[1:]:
        boxes = one[1:] == (4,) or re.search("box|label", field)
        return "The images have different numbers of boxes." if boxes else None
    return None


def _nested_size(loader: Any) -> str | None:
    """Load a sample in this process, and look for a pair where a transform expected an int."""
    try:
        next(_samples(loader), None)
    except TypeError as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            values = {**getattr(owner, "__dict__", {}), **frame.f_locals}
            for name, value in values.items():
                listed = "size" in name.lower() and isinstance(value, tuple | list)
                ours = not re.match(r"torch|PIL|numpy", frame.f_globals.get("__name__", ""))
                if listed and (ours or any(isinstance(side, tuple | list) for side in value)):
                    return (
                        f"[image-size] The data set fails in {frame.f_code.co_name}(), where "
                        f"{name} is {value!r}: most likely a size was given as a pair where an "
                        "int was expected.\n"
                        "Pass an int there, or use SquareResize, which takes an int or a pair."
                    )
    return None
