"""Telling which of `read_dataset`'s datasets a user's own dataset took a sample from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_class_lists: ContextVar[set[tuple[str, ...]] | None] = ContextVar("class_lists", default=None)


@contextmanager
def watch_reads() -> Iterator[set[tuple[str, ...]]]:
    """Collect the class list of each dataset that is read from in the block."""
    found: set[tuple[str, ...]] = set()
    token = _class_lists.set(found)
    try:
        yield found
    finally:
        _class_lists.reset(token)


def note_read(classes: Sequence[str]) -> None:
    if (found := _class_lists.get()) is not None:
        found.add(tuple(classes))
