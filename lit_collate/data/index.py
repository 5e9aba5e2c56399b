"""The annotations of a whole data set, in flat arrays.

A forked worker copies every page on which it touches a reference count, so lists of Python objects
end up copied once a worker. A few large arrays stay shared.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_collate.data.findings import Findings
from lit_collate.data.splits import complete
from lit_collate.data.tree import stem_of

BACKGROUND = "__background__"


class Names:
    """Strings and ints packed into one string."""

    def __init__(self, values: Sequence[str | int]) -> None:
        texts = list(map(str, values))
        self._text = "".join(texts)
        self._offsets = np.cumsum([0, *map(len, texts)])
        self._is_int = np.array([isinstance(value, int) for value in values], bool)

    def __len__(self) -> int:
        return len(self._is_int)

    def text(self, row: int) -> str:
        return self._text[self._offsets[row] : self._offsets[row + 1]]

    def __getitem__(self, row: int) -> str | int:
        return int(self.text(row)) if self._is_int[row] else self.text(row)


@dataclass(frozen=True)
class Index:
    """One row an image. Its boxes are rows ``offsets[i]:offsets[i + 1]`` of the per-box arrays."""

    root: str
    format: str
    exif: str
    paths: Names
    ids: Names
    sizes: np.ndarray
    offsets: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    fields: dict[str, np.ndarray]
    classes: list[str]
    category_ids: list[int | str | None]
    declared_splits: dict[str, np.ndarray]
    split_seed: int
    faults: dict[int, tuple[str, str]]
    """The code and message of each row that cannot be used."""
    findings: Findings
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """The rows of each split, with ``train``, ``val`` and ``trainval`` filled in."""

        def name_of(row: int) -> str:
            return stem_of(self.paths.text(row) or self.ids.text(row))

        return complete(self.declared_splits, len(self), name_of, self.split_seed)

    @property
    def made_val(self) -> bool:
        """Whether ``val`` was carved out of the training images here."""
        declared = self.declared_splits.keys()
        return "val" in self.splits and not ("val" in declared or {"train", "trainval"} <= declared)

    @property
    def split_names(self) -> list[str]:
        """The splits on offer. A lone file that is merely called "test" holds nothing out."""
        lone = self.made_val and len(self.splits.get("test", ())) == len(self)
        return sorted(name for name in self.splits if not (lone and name == "test"))

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.paths.text(row))

    def size(self, row: int) -> tuple[int, int]:
        height, width = self.sizes[row].tolist()
        return height, width
