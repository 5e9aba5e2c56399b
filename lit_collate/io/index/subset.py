"""Some images of an index: what a dataset, a loader or a writer works on."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_collate.io.images import decode
from lit_collate.io.index.findings import (
    WRONG_SIZE,
    WRONG_SIZE_ADVICE,
    wrong_size,
)
from lit_collate.io.index.index import Index
from lit_collate.io.index.sizes import is_nearly
from lit_collate.io.locate.path_resolver import MISSING_IMAGE
from lit_collate.structures.geometry import Mode, Size, TargetSize
from lit_collate.structures.types import Source


@dataclass(frozen=True, eq=False)
class IndexSubset:
    """Some rows of an index, numbered from 0. Loaders, the cache and the audit read these."""

    index: Index
    rows: np.ndarray
    is_for_training: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, i: int) -> str:
        return self.index.path(self.rows[i])

    @cached_property
    def source(self) -> Source:
        index = self.index
        return {
            "root": os.path.realpath(index.root),
            "classes": list(index.classes),
            "automatic_split": {"split_seed": index.split_seed, "val_share": index.val_share},
            "has_own_ids": "coco" in index.format,
            "exif": index.exif,
            "is_for_training": self.is_for_training,
            "flip_pairs": index.flip_pairs,
        }

    def file(self, i: int) -> tuple[str, Size]:
        """Give the path of image ``i``, and its declared size."""
        index, row = self.index, self.rows.item(i)
        if not index.paths.text(row):
            raise MISSING_IMAGE.exception(
                f"The image with the id {index.ids[row]!r} is not in {index.root}. "
                "Put the images beside their annotations."
            )
        return index.path(row), index.size(row)

    def decode(
        self,
        i: int,
        target_size: TargetSize | None = None,
        mode: Mode = "letterbox",
    ) -> tuple[np.ndarray, Size]:
        """Decode image ``i`` to ``(H, W, 3)``, and refuse it if it is not of its declared size."""
        path, declared = self.file(i)
        pixels, size = decode(path, self.index.exif, declared, target_size, mode)
        self.check_size(i, size)
        return pixels, size

    def check_size(self, i: int, size: Size) -> None:
        """Refuse a wrong declared size that the reader, which samples them, did not meet."""
        row, offsets = self.rows.item(i), self.index.offsets
        declared = self.index.size(row)
        if size != declared and not is_nearly(size, declared) and offsets[row + 1] > offsets[row]:
            found = wrong_size(self.path(i), declared, size)
            raise WRONG_SIZE.exception(f"{found}. {WRONG_SIZE_ADVICE}")

    def annotations(self, i: int) -> dict[str, object]:
        """Give a target as views of the index's arrays, in which each mask is a `Mask`."""
        index, row = self.index, self.rows[i]
        own = index.boxes_of(row)
        arrays = {"boxes": index.boxes[own], "labels": index.labels[own]}
        return {**arrays, **index.fields_of(row, own), "image_id": index.ids[row]}

    def size_and_objects(self, i: int) -> tuple[Size, np.ndarray]:
        """Give an image's size, and its boxes without the crowds."""
        index, row = self.index, self.rows.item(i)
        own, crowds = index.boxes_of(row), index.fields.get("iscrowd")
        boxes = index.boxes[own]
        return index.size(row), boxes if crowds is None else boxes[crowds[own] == 0]

    def has_ordinary_neighbours(self, i: int) -> bool:
        """Whether the boxes just before and after those of image ``i`` are not in 0..1."""
        start, stop = self.index.offsets[self.rows[i] : self.rows[i] + 2]
        around = np.concatenate([self.index.boxes[:start][-1:], self.index.boxes[stop:][:1]])
        return len(around) > 0 and bool((around.max(axis=1) > 2).all())
