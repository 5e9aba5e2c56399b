"""Put images into the output: each under a name of its own, and as its boxes refer to it."""

import os
import re
import shutil
import unicodedata
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Literal

from PIL import Image

from lit_collate.conversion.sources import SourceImage
from lit_collate.io.formats.base import FileWriter
from lit_collate.io.images import decode, read_frame
from lit_collate.io.index.findings import (
    NOT_WRITTEN,
    WRONG_SIZE,
    WRONG_SIZE_ADVICE,
    Finding,
    Findings,
    wrong_size,
)
from lit_collate.io.index.sizes import is_nearly
from lit_collate.io.locate.paths import (
    ANNOTATION_FOLDERS,
    IMAGE_FOLDERS,
    IMAGE_SUFFIXES,
    folder_of,
    stem_of,
)
from lit_collate.io.opening import open_image
from lit_collate.io.split_names import is_other_split, split_of_folder

ImageRule = Literal["copy", "link"]

_ROTATION_REMOVED = Finding(
    NOT_WRITTEN,
    "Images written without their EXIF rotation, which their boxes do not follow",
    "Nothing: every tool now shows them as they were labelled.",
)

_UNSAFE_IN_NAME = re.compile(
    r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff/\\:*?"<>|]|^[\s.#~]|\s$'
)
"""What some file system, XML or a list of names cannot hold, or what would hide the file."""
_MAX_NAME_BYTES = 200
_OWN_FILES = ("labels", "annotations", "trainval")
"""An image with such a stem would be paired with a file that describes the whole dataset."""
_ORIENTATION_ENTRY = re.compile(
    rb"(?<=\x01\x12\0\x03\0\0\0\x01\0)[\2-\x08]|(?<=\x12\x01\x03\0\x01\0\0\0)[\2-\x08]"
)
"""The value of EXIF's tag 0x0112, which is one short, in either byte order."""


class ImageFiles:
    """Writes the images of one dataset."""

    def __init__(
        self,
        folder: Path,
        writer: FileWriter,
        rule: ImageRule,
        splits: Iterable[str],
        findings: Findings,
    ) -> None:
        self._folder, self._writer, self._rule, self._findings = folder, writer, rule, findings
        self._taken = {*_OWN_FILES, *splits}
        self._numbers = count(2)
        self._made: set[str] = set()

    def add(self, image: SourceImage, split: str) -> str:
        """Write an image, and give its path from the output's folder."""
        place = self._writer.image_folder.format(split=split).strip("/")
        suffix, content = self._content(image)
        file = f"{place}/{self._free_stem(image.stem, split)}{self._writer.image_suffix or suffix}"
        path = f"{self._folder}/{file}"
        if (folder := folder_of(path)) not in self._made:
            os.makedirs(folder, exist_ok=True)
            self._made.add(folder)
        if isinstance(content, Image.Image):
            content.save(path, "PNG")
        elif isinstance(content, bytes):
            Path(path).write_bytes(content)
        elif self._rule == "link":
            os.symlink(content, path)
        else:
            shutil.copyfile(content, path)
        return file.lstrip("/")

    def _free_stem(self, wanted: str, split: str) -> str:
        """Choose a stem that no other image has, even where letter case and accents are ignored."""
        parts = wanted.split("/")
        # The automatic split goes by these folders. A stated split is flat, which suits more tools.
        if split or not self._writer.has_subfolders or any(map(_has_meaning, parts[:-1])):
            parts = [wanted]
        stem = base = "/".join(map(safe_name, parts))
        while (key := unicodedata.normalize("NFC", stem).casefold()) in self._taken:
            stem = f"{base}_{next(self._numbers)}"
        self._taken.add(key)
        return stem

    def _content(self, image: SourceImage) -> tuple[str, str | bytes | Image.Image]:
        """Give a suffix, and the file to copy or else what to write."""
        if isinstance(path := image.content, Image.Image):
            return ".png", path
        size, is_upright = read_frame(path, image.exif, image.size)
        if len(image.boxes) and not is_nearly(size, image.size):
            raise WRONG_SIZE.exception(f"{wrong_size(path, image.size, size)}. {WRONG_SIZE_ADVICE}")
        image.size, suffix = size, os.path.splitext(path)[1]
        suffix = suffix if suffix[1:].lower() in IMAGE_SUFFIXES else ".jpg"
        if is_upright:
            return suffix, path
        self._findings.add(_ROTATION_REMOVED, path)
        if data := _jpeg_without_rotation(path):
            return suffix, data
        return ".png", Image.fromarray(decode(path, "ignore")[0])


def _has_meaning(folder: str) -> bool:
    """Whether a reader would take a folder's name for a split, or for a part of the layout."""
    is_layout = folder.lower() in IMAGE_FOLDERS | ANNOTATION_FOLDERS
    return is_layout or bool(split_of_folder(folder)) or is_other_split(folder)


def safe_name(text: str) -> str:
    """Make text into a name for a file or a folder, without a suffix."""
    name = text.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = _UNSAFE_IN_NAME.sub("_", name) or "_"
    return name if stem_of(name) == name else "_".join(name.rsplit(".", 1))


def _jpeg_without_rotation(path: str) -> bytes | None:
    """Set a JPEG's orientation to upright, and change no other byte. None for other files."""
    with open(path, "rb") as file:
        image = open_image(file)
    exif = image.info.get("exif", b"") if image.format == "JPEG" else b""
    upright, changes = _ORIENTATION_ENTRY.subn(b"\1", exif, count=1)
    data = Path(path).read_bytes()
    return data.replace(exif, upright, 1) if changes and exif in data else None
