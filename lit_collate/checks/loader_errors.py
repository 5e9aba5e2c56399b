"""Explaining an error that a loader raised before any callback saw a batch."""

import contextlib
import itertools
import re
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from lit_collate.inputs.batch_view import IMAGE_SIZE
from lit_collate.problems.codes import Problem, make_problem
from lit_collate.problems.messages import SampleRef, add_to_message
from lit_collate.structures.record import plain_id
from lit_collate.structures.sample import NOT_STACKABLE

_MAX_SAMPLES = 64
_MAX_SECONDS = 10.0
_STACKING = re.compile(
    "stack expects each tensor to be equal size|Trying to resize storage that is not resizable"
    "|each element in list of batch should be of equal size|collate the data into batches"
)
_UNSTACKABLE_TYPE = "default_collate: batch must contain"
TORCH_FIX = "Pass collate_fn=lit_collate.detection_collate to the DataLoader"


def add_cause(error: BaseException, loaders: Iterable[Any], fix: str = TORCH_FIX) -> None:
    """Add the cause to ``error``, if one can be found. Nothing here may hide the error itself."""
    with contextlib.suppress(Exception):
        if cause := find_cause(error, loaders, fix):
            add_to_message(error, f"BatchValidator: {cause}")


def is_stacking_error(error: BaseException) -> bool:
    return _STACKING.search(str(error)) is not None or _UNSTACKABLE_TYPE in str(error)


def find_cause(
    error: BaseException, loaders: Iterable[Any], fix: str = TORCH_FIX
) -> Problem | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(
        re.match(r"torch\.utils\.data|fastai\.data", f.f_globals.get("__name__", ""))
        for f in frames
    ):
        return None  # the model stacks tensors too
    if _UNSTACKABLE_TYPE in str(error):
        return NOT_STACKABLE.error(
            f"The default collate cannot stack PIL images or objects.\n{fix}."
        )
    if is_stacking_error(error):
        # Without workers, the very batch that failed is still on the stack.
        failed = [
            f.f_locals["data"]
            for f in frames
            if f.f_code.co_name == "fetch" and "data" in f.f_locals
        ]
        sources = itertools.chain(map(_samples, loaders), (enumerate(batch) for batch in failed))
        found = next(filter(None, (_mismatch(samples, fix) for samples in sources)), None)
        return found or NOT_STACKABLE.error(
            f"Some images differ in size, or in their number of boxes.\n{fix}."
        )
    if isinstance(error, TypeError):
        return next(filter(None, map(_nested_size, loaders)), None)
    return None


def _samples(loader: Any) -> Iterator[tuple[int, Any]]:
    """A bounded number of samples: the first few, then some spread over the dataset."""
    dataset, deadline = loader.dataset, time.monotonic() + _MAX_SECONDS
    samples: Iterator[tuple[int, Any]]
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        samples = enumerate(itertools.islice(dataset, _MAX_SAMPLES))
    else:
        half, count = _MAX_SAMPLES // 2, len(dataset)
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


def _ref(position: int, sample: object) -> SampleRef:
    parts = sample if isinstance(sample, tuple | list) else [sample]
    ids = (part["image_id"] for part in parts if isinstance(part, Mapping) and "image_id" in part)
    return SampleRef(position, plain_id(next(ids, None)))


def _mismatch(samples: Iterable[tuple[int, object]], fix: str) -> Problem | None:
    """The first sample that has a field of another shape than an earlier one."""
    first: dict[str, tuple[SampleRef, tuple[int, ...]]] = {}
    with contextlib.suppress(Exception):  # a sample that cannot be loaded ends this search only
        for position, sample in samples:
            ref, lines, causes = _ref(position, sample), [], []
            for field, shape in _shapes(sample, "sample"):
                other, expected = first.setdefault(field, (ref, shape))
                if shape != expected:
                    lines.append(
                        f"{field} has the shape {expected} in {other} and {shape} in {ref}."
                    )
                    causes.append(_cause(field, expected, shape))
            if lines:
                cause = next(filter(None, causes), "shapes")
                shapes = "\n".join(lines[:3])
                return make_problem("not-stackable", cause, ref, shapes=shapes, fix=fix)
    return None


def _cause(field: str, one: tuple[int, ...], other: tuple[int, ...]) -> str | None:
    """A cause of ``not-stackable`` in the table of problems."""
    is_image = len(one) == len(other) == 3 and "mask" not in field and "keypoints" not in field
    if is_image:
        if one[1:] == other[1:]:
            return "channels"
        return "shorter side" if min(one[1:]) == min(other[1:]) else "sizes"
    if 0 in one or 0 in other:
        return "no boxes"
    if one[1:] == other[1:] and (one[1:] == (4,) or re.search("box|label", field)):
        return "box counts"
    return None


def _nested_size(loader: Any) -> Problem | None:
    """Load a sample in this process, and look for a pair where a transform expected an int."""
    try:
        next(_samples(loader), None)
    except TypeError as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            values = {**getattr(owner, "__dict__", {}), **frame.f_locals}
            for name, value in values.items():
                listed = "size" in name.lower() and isinstance(value, tuple | list)
                in_library = re.match(r"torch|PIL|numpy", frame.f_globals.get("__name__", ""))
                if listed and (not in_library or any(isinstance(v, tuple | list) for v in value)):
                    return IMAGE_SIZE.error(
                        f"The dataset fails in {frame.f_code.co_name}(), where {name} is "
                        f"{value!r}: most likely a size was given as a pair where an int was "
                        "expected.\n"
                        "Pass an int there, or use SquareResize, which takes an int or a pair."
                    )
    return None
