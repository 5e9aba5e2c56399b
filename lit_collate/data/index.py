"""The annotations of a whole dataset, in flat arrays.

A forked worker copies every page on which it touches a reference count, so lists of Python objects
end up copied once per worker. A few large arrays stay shared.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from lit_collate.core.geometry import Mode, Size
from lit_collate.core.types import ExifRule
from lit_collate.data.findings import Findings
from lit_collate.data.images import decode
from lit_collate.data.paths import stem_of
from lit_collate.data.splits import Splits, complete_splits


class PackedNames:
    """Strings and ints packed into one string."""

    def __init__(self, values: Sequence[str | int]) -> None:
        texts = list(map(str, values))
        self._text = "".join(texts)
        self._offsets = np.cumsum([0, *map(len, texts)])
        self._is_int = np.array([isinstance(value, int) for value in values], bool)

    def __len__(self) -> int:
        return len(self._is_int)

    def text(self, row: int) -> str:
        return self._text[self._offsets.item(row) : self._offsets.item(row + 1)]

    def __getitem__(self, row: int) -> str | int:
        return int(self.text(row)) if self._is_int.item(row) else self.text(row)


@dataclass(frozen=True)
class Index:
    """One row per image. Its boxes are rows ``offsets[i]:offsets[i + 1]`` of the per-box arrays."""

    root: str
    format: str
    exif: ExifRule
    paths: PackedNames
    ids: PackedNames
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
    labelled: np.ndarray
    """For each row; False for an image that is only there to be predicted on."""
    own_category_ids: Sequence[tuple[np.ndarray, list[int | str | None]]] = ()
    """The rows and the ids of each file that numbers its categories otherwise."""

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def _splits(self) -> Splits:
        def name_of(row: int) -> str:
            return stem_of(self.paths.text(row) or self.ids.text(row))

        return complete_splits(
            self.declared_splits, np.flatnonzero(self.labelled), name_of, self.split_seed
        )

    @property
    def splits(self) -> dict[str, np.ndarray]:
        """The rows of each split, with ``train``, ``val`` and ``trainval`` filled in."""
        return self._splits.rows

    @property
    def made_val(self) -> bool:
        return self._splits.made_val

    @property
    def split_names(self) -> list[str]:
        """The splits on offer. A lone file that is merely called "test" holds nothing out."""
        lone = self.made_val and len(self.splits.get("test", ())) == len(self)
        return sorted(name for name in self.splits if not (lone and name == "test"))

    def has_labelled_split(self, name: str) -> bool:
        return name in self.split_names and bool(self.labelled[self.splits[name]].all())

    def category_ids_of(self, rows: np.ndarray) -> list[int | str | None]:
        own = (ids for file_rows, ids in self.own_category_ids if np.isin(rows, file_rows).all())
        return list(next(own, self.category_ids))

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.paths.text(row))

    def size(self, row: int) -> Size:
        height, width = self.sizes[row].tolist()
        return height, width

    def decode(
        self, row: int, target_size: Size | None = None, mode: Mode = "letterbox"
    ) -> tuple[Tensor, Size]:
        """A row's image and its full size, as `images.decode` gives them."""
        return decode(self.path(row), self.exif, self.size(row), target_size, mode)
