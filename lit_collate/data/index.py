"""The annotations of a whole data set, in flat arrays.

A forked worker copies every page on which it touches a reference count, so lists of Python objects
end up copied once a worker. A few large arrays stay shared.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lit_collate.data.findings import Findings

BACKGROUND = "__background__"


class Names:
    """Strings and ints packed into one buffer."""

    def __init__(self, values: Sequence[str | int]) -> None:
        encoded = [str(value).encode(errors="surrogatepass") for value in values]
        self._text = b"".join(encoded)
        self._offsets = np.cumsum([0, *map(len, encoded)])
        self._is_int = np.array([isinstance(value, int) for value in values], bool)

    def __len__(self) -> int:
        return len(self._is_int)

    def text(self, row: int) -> str:
        return self._text[self._offsets[row] : self._offsets[row + 1]].decode(
            errors="surrogatepass"
        )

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
    splits: dict[str, np.ndarray]
    made_val: bool
    faults: dict[int, tuple[str, str]]
    """The code and message of each row that cannot be used."""
    findings: Findings
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.paths.text(row))

    def size(self, row: int) -> tuple[int, int]:
        height, width = self.sizes[row].tolist()
        return height, width
