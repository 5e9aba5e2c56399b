"""Remember which images a model was trained on, so that they are never scored as held out."""

import base64
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lit_collate.io.object_storage import read_file

_SAMPLE_BYTES = 256
_PACK_KEYS = "image-keys.json"


def key_of(identity: object) -> int:
    """Hash plain data to a number that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(identity).encode(), digest_size=7).digest())


def file_key(path: str) -> int | None:
    """Identify an image by its file's name, size and middle bytes, since its folder may move.

    It is None for a file that cannot be read.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            return key_of((os.path.basename(path), size, file.read(_SAMPLE_BYTES)))
    except OSError:
        return None


def file_keys(paths: Iterable[str]) -> frozenset[int]:
    return frozenset(key for key in map(file_key, paths) if key is not None)


def write_pack_keys(folder: Path, files: Mapping[str, Iterable[str]]) -> None:
    """Note in a packed folder the files of each split, so that a model knows them in both forms."""
    keys = {split: _encode(file_keys(paths)) for split, paths in files.items()}
    (folder / _PACK_KEYS).write_text(json.dumps(keys))


def read_pack_keys(folder: Path | str, split: str | None) -> frozenset[int]:
    """Give the keys of a packed split. A pack of an earlier release has none."""
    return _decode(json.loads(read_file(folder, _PACK_KEYS) or "{}").get(split, ""))


def _encode(keys: Iterable[int]) -> str:
    """Write keys as text, with 11 characters for each."""
    return base64.b64encode(np.array(sorted(keys), "<u8").tobytes()).decode()


def _decode(text: str) -> frozenset[int]:
    return frozenset(np.frombuffer(base64.b64decode(text), "<u8").tolist())


@dataclass(frozen=True)
class SeenImages:
    """The keys of the images that a model was trained on, and of those that were held out.

    An image is in both if the user chose to validate on training images.
    """

    trained: frozenset[int] = frozenset()
    held_out: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.trained or self.held_out)

    def __repr__(self) -> str:
        return f"SeenImages({len(self.trained)} trained on, {len(self.held_out)} held out)"

    def after_fit(self, trained: Iterable[int], held_out: Iterable[int] = ()) -> Self:
        """Add the images of one more fit."""
        new = frozenset(trained) - self.trained
        return type(self)(self.trained | new, (self.held_out - new).union(held_out))

    def is_held_out(self, key: int | None) -> bool | None:
        """Give an image's side of the split. It is None for a new image."""
        if key in self.trained:
            return False
        return True if key in self.held_out else None

    def to_dict(self) -> dict[str, str]:
        return {side: _encode(keys) for side, keys in vars(self).items()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, str]) -> Self:
        return cls(**{side: _decode(text) for side, text in saved.items()})
