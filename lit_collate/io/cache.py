"""Resized images in one memory-mapped file, shared by workers and ranks through the page cache.

The file is the images, each ``(3, h, w)`` uint8 and padded to 8 bytes; then a table with one row
per image; then the table's own hash.
"""

import errno
import hashlib
import mmap
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lit_collate.io.cache_folder import cache_folder, lock_of, make_room, open_in_use
from lit_collate.io.dependencies import files_key
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.output import remove_partial, writing
from lit_collate.io.parallel import map_with_progress
from lit_collate.io.samples import load_image
from lit_collate.problems import Code
from lit_collate.structures.geometry import Mode, Size, resize_geometry
from lit_collate.structures.resampling import resample
from lit_collate.structures.tiling import Tiling

CACHE_NOT_USED = Code(
    "cache-not-used",
    "warning",
    meaning="The image cache cannot be written or was damaged, so images are decoded each time.",
    fix="Make room, or set `LIT_COLLATE_CACHE` to another folder. A damaged cache is rebuilt.",
)

_LAYOUT_VERSION = 2
_COLUMNS = 6  # offset, stored height and width, original height and width, checksum
_HASH_BYTES = 32
_SPARE_BYTES = 256 * 2**20


class ImageCache:
    """A dataset's images, resized for a canvas, or for its tiles.

    If anything is wrong with the cache, `get` returns None and the caller decodes the file.
    """

    _pixels: Tensor | None

    def __init__(
        self, images: IndexSubset, canvas: Size, mode: Mode, tiling: Tiling | None = None
    ) -> None:
        self._count = len(images)
        self.path = cache_folder() / f"{_key(images, canvas, mode, tiling)}.images"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with lock_of(self.path):
                if self._damage_mark.exists() or not self._open():
                    _build(self.path, images, canvas, mode, tiling)
                    self._damage_mark.unlink(missing_ok=True)
                    self._open()
        except OSError as error:
            self._pixels = None
            CACHE_NOT_USED.warn(
                f"Images are not cached: {error.__cause__ or error}. Make room, or set "
                "LIT_COLLATE_CACHE to another folder."
            )

    @property
    def _damage_mark(self) -> Path:
        """A file that tells the next run to rebuild, since Windows cannot remove a mapped file."""
        return self.path.with_suffix(".damaged")

    def _open(self) -> bool:
        self._pixels = None
        try:
            with open_in_use(self.path) as file:
                data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except (OSError, ValueError):
            return False
        start = len(data) - _HASH_BYTES - self._count * _COLUMNS * 8
        table = data[start:-_HASH_BYTES]
        if start < 0 or _table_hash(table.tobytes(), start) != data[-_HASH_BYTES:].tobytes():
            return False
        self._table = table.view(np.int64).reshape(-1, _COLUMNS)
        self._checked = np.zeros(self._count, bool)
        with warnings.catch_warnings(action="ignore"):  # that it is read-only; nothing writes to it
            self._pixels = torch.from_numpy(data[:start])
        return True

    def get(self, i: int) -> tuple[Tensor, Size] | None:
        """Give image ``i`` and its original size. Its checksum is verified on first use."""
        if (pixels := self._pixels) is None:
            return None
        offset, height, width, original_height, original_width, checksum = self._table[i].tolist()
        if not height:  # an earlier release stored a corrupt file so; decoding refuses it
            return None
        if not self._checked[i]:
            if _checksum(pixels.numpy()[offset : offset + _padded(3 * height * width)]) != checksum:
                self._pixels = None
                with suppress(OSError):
                    self._damage_mark.touch()
                CACHE_NOT_USED.warn(f"The cache {self.path} was damaged. The next run rebuilds it.")
                return None
            self._checked[i] = True
        image = pixels.as_strided((3, height, width), (height * width, width, 1), offset)
        return image, (original_height, original_width)

    def __getstate__(self) -> dict[str, object]:
        return {"path": self.path, "_count": self._count}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._open()


def _key(images: IndexSubset, canvas: Size, mode: Mode, tiling: Tiling | None) -> str:
    index = images.index
    digest = hashlib.sha256(
        repr((_LAYOUT_VERSION, torch.__version__, canvas, mode, index.exif)).encode()
    )
    if tiling is not None:
        digest.update(repr(tiling).encode())
    digest.update(index.sizes[images.rows].tobytes())
    digest.update(files_key(map(images.path, range(len(images)))).encode())
    return digest.hexdigest()[:32]


def _stored_size(original: Size, canvas: Size, mode: Mode, tiling: Tiling | None) -> Size:
    """Give the size after the resize. An image that a crop would enlarge is stored as it is."""
    if tiling is not None and tiling.cuts(original):
        return tiling.kept(original)
    scaled = resize_geometry(original, canvas, mode).scaled
    return original if mode == "crop" and scaled[0] > original[0] else scaled


def _padded(length: int) -> int:
    return -(-length // 8) * 8


def _checksum(record: np.ndarray) -> int:
    """Sum a record's words. That runs at the speed of memory, and detects accidental damage."""
    return int(record.view(np.int64).sum())


def _table_hash(table: bytes, pixel_bytes: int) -> bytes:
    return hashlib.sha256(table + str(pixel_bytes).encode()).digest()


def _build(
    path: Path, images: IndexSubset, canvas: Size, mode: Mode, tiling: Tiling | None
) -> None:
    def resized(i: int) -> tuple[np.ndarray, Size]:
        declared = images.index.size(images.rows[i])
        is_cut = tiling is not None and tiling.cuts(declared)
        target = _stored_size(declared, canvas, mode, tiling) if is_cut else canvas
        image, original = load_image(images, i, target, mode)
        return resample(image, _stored_size(original, canvas, mode, tiling)).numpy(), original

    path.unlink(missing_ok=True)
    remove_partial(path)
    sizes = (_stored_size(images.index.size(row), canvas, mode, tiling) for row in images.rows)
    needed = sum(3 * height * width for height, width in sizes) + _SPARE_BYTES
    make_room(path, needed - _SPARE_BYTES)
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise OSError(
            errno.ENOSPC,
            f"{path.parent} has {free / 1e9:.1f} GB of free space, and needs {needed / 1e9:.1f}",
        )
    table = np.zeros((len(images), _COLUMNS), np.int64)
    with writing(path) as partial, partial.open("wb") as file:
        results = map_with_progress(resized, range(len(images)), "Caching images")
        for i, (image, original) in enumerate(results):
            record = np.zeros(_padded(image.size), np.uint8)
            record[: image.size].reshape(image.shape)[:] = image
            table[i] = (file.tell(), *image.shape[1:], *original, _checksum(record))
            file.write(record.data)
        file.write(table.tobytes() + _table_hash(table.tobytes(), file.tell()))
