"""``labels.txt``, which keeps the order of the classes for formats that have no place for it.

Its first line is ``__background__``, so that each line's number is a label. Other tools' lists of
that name say nothing about labels, and are not read.
"""

from pathlib import Path

from lit_collate.io.index.builder import IndexBuilder
from lit_collate.structures.classes import BACKGROUND

FILE = "labels.txt"


def read(builder: IndexBuilder) -> None:
    if builder.file_index.peek(FILE).split()[:1] == [BACKGROUND]:
        names = filter(None, map(str.strip, builder.read_text(FILE).splitlines()))
        builder.categories, builder.ordered = dict.fromkeys(list(names)[1:]), True


def write(folder: Path, classes: list[str]) -> None:
    (folder / FILE).write_text("".join(f"{name}\n" for name in (BACKGROUND, *classes)), "utf-8")
