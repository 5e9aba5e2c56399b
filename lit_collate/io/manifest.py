"""The file that marks a folder as a pack, and lists its classes and splits."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lit_collate.io.locate.file_index import UNREADABLE_DATASET
from lit_collate.io.object_storage import (
    is_url,
    read_file,
)
from lit_collate.problems import NEWER_FORMAT, DatasetError
from lit_collate.structures.affine import FlipPairs

VERSION = 2
"""Of a pack and of its items. Version 1 has no masks, keypoints or corners."""

MANIFEST = "lit-collate.json"


class PackedSplit(NamedTuple):
    folder: str
    images: int
    labelled: bool
    category_ids: list[int | str | None]


class Manifest(NamedTuple):
    classes: list[str]
    splits: dict[str, PackedSplit]
    shapes: Sequence[str] = ()
    """Which of ``masks``, ``keypoints`` and ``corners`` the items have."""
    keypoint_names: list[str] | None = None
    flip_pairs: FlipPairs | None = None

    def write(self, folder: Path) -> None:
        splits = {name: split._asdict() for name, split in self.splits.items()}
        document = {"version": VERSION, **self._asdict(), "splits": splits}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1), encoding="utf-8")


def read_manifest(folder: object) -> Manifest | None:
    """Read a pack's manifest. None for anything on a disk that is not a pack."""
    if not isinstance(folder, str | os.PathLike):
        return None
    path = f"{folder}/{MANIFEST}"
    if (content := read_file(folder, MANIFEST)) is None:
        if is_url(folder):
            raise UNREADABLE_DATASET.exception(
                f"{path} does not exist, and only a pack is read from object storage. Upload the "
                "folder that lit-collate pack writes."
            )
        return None
    try:
        document = json.loads(content)
        if document.pop("version") <= VERSION:
            splits = {name: PackedSplit(**split) for name, split in document["splits"].items()}
            return Manifest(**{**document, "splits": splits})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UNREADABLE_DATASET.exception(
            f"{path} is damaged ({error!r}). Pack the dataset again."
        ) from None
    raise from_newer_release(path)


def from_newer_release(name: str) -> Exception:
    message = f"{name} comes from a newer lit-collate. Upgrade to open it."
    return NEWER_FORMAT.exception(message, kind=DatasetError)
