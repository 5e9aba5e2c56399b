"""The annotations of a whole dataset, in flat arrays.

A forked worker copies every page on which it touches a reference count, so lists of Python objects
end up copied once per worker. A few large arrays stay shared.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from lit_collate.io.images import decode
from lit_collate.io.index.findings import Findings
from lit_collate.io.locate.paths import join_path
from lit_collate.io.splits import Splits, complete_splits
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.types import ExifRule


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
    val_share: float
    faults: dict[int, tuple[str, str]]
    """The code and message of each row that cannot be used."""
    split_faults: dict[str, str]
    """Why a split that the files name is not there at all."""
    findings: Findings
    labelled: np.ndarray
    """For each row; False for an image that is only there to be predicted on."""
    is_only_called_test: bool = False
    own_category_ids: Sequence[tuple[np.ndarray, list[int | str | None]]] = ()
    """The rows and the ids of each file that numbers its categories otherwise."""

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def _splits(self) -> Splits:
        def path_of(row: int) -> str:
            return self.paths.text(row) or self.ids.text(row)

        share = 0 if "val" in self.split_faults else self.val_share
        labelled = np.flatnonzero(self.labelled)
        return complete_splits(self.declared_splits, labelled, path_of, share, self.split_seed)

    @property
    def splits(self) -> dict[str, np.ndarray]:
        """The rows of each split, with ``train``, ``val`` and ``trainval`` filled in."""
        return self._splits.rows

    @property
    def has_automatic_val(self) -> bool:
        return self._splits.has_automatic_val

    @property
    def is_test_only(self) -> bool:
        """Whether ``train`` had to be taken from ``test``."""
        return self._splits.is_test_only and not self.is_only_called_test

    @property
    def split_names(self) -> list[str]:
        """The splits on offer."""
        if self.is_test_only:
            return ["test"]
        return sorted(self.splits.keys() - ({"test"} if self._splits.is_test_only else set()))

    def has_labelled_split(self, name: str) -> bool:
        is_offered = name in (self.splits if self.is_test_only else self.split_names)
        return is_offered and bool(self.labelled[self.splits[name]].all())

    def category_ids_of(self, rows: np.ndarray) -> list[int | str | None]:
        own = (ids for file_rows, ids in self.own_category_ids if np.isin(rows, file_rows).all())
        return list(next(own, self.category_ids))

    def path(self, row: int) -> str:
        return join_path(self.root, self.paths.text(row))

    def size(self, row: int) -> Size:
        height, width = self.sizes[row].tolist()
        return height, width

    def decode(
        self,
        row: int,
        target_size: Size | None = None,
        mode: Mode = "letterbox",
        strict: bool = False,
    ) -> tuple[Tensor, Size]:
        """A row's image and its full size, as `images.decode` gives them."""
        return decode(self.path(row), self.exif, self.size(row), target_size, mode, strict)
