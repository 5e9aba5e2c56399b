"""The parts of a message: which sample it is about, counts, and users' own text."""

import ast
import re
import unicodedata
from typing import NamedTuple


def plural(count: int, noun: str) -> str:
    """``1 box``, ``2 boxes``, ``1,200 images``."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("x", "s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def printable(text: str) -> str:
    """Escape what a terminal would obey: names come from files that anyone may have written."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)


_LITERAL = r"""-?\d+(?:\.\d+)?|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SAMPLE = re.compile(rf"\b(?:a sample|sample (\d+))(?: \(id ({_LITERAL})\))?")


class SampleRef(NamedTuple):
    """Which sample a message is about. It prints as ``sample 3 (id '000412')``."""

    position: int | None = None
    """In the dataset where that is known, and otherwise in the batch."""
    id: object = None

    def __str__(self) -> str:
        name = "a sample" if self.position is None else f"sample {self.position}"
        return name if self.id is None else f"{name} (id {self.id!r})"

    @classmethod
    def find_in(cls, message: str) -> "SampleRef | None":
        """The first sample that a message names. An id that is no literal is lost."""
        if (named := _SAMPLE.search(message)) is None:
            return None
        position, image_id = (ast.literal_eval(text) for text in named.groups("None"))
        return cls(position, image_id)


SOME_SAMPLE = SampleRef()


def add_to_message(error: BaseException, text: str) -> None:
    """Extend an error's own message. A note would be missing from ``str(error)`` and from logs."""
    if text in str(error):
        return
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n\n{text}",)
    else:
        error.add_note(text)
