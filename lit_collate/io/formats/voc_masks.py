"""VOC's mask images. In ``SegmentationObject``, the value k marks the k-th object of the XML."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from lit_collate.io import text
from lit_collate.io.dependencies import watch
from lit_collate.io.formats.base import OutputDataset
from lit_collate.io.formats.drawn_objects import read_png
from lit_collate.io.index.builder import FILES_LEFT_OUT, IndexBuilder
from lit_collate.io.index.findings import NOT_WRITTEN, Finding
from lit_collate.io.locate.paths import stem_of
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.masks import Patch, RunLengths

WITHOUT_MASK_IMAGE = Finding(
    FILES_LEFT_OUT.code,
    "Images left out since SegmentationObject has no mask for them",
    "Add their masks, or list the others in ImageSets/Segmentation.",
)
UNPAINTED = Finding(
    FILES_LEFT_OUT.code,
    "Objects with no pixel in their mask image, which are read as crowd regions",
    "Paint them, or remove them.",
    shown=0,
)
_OVERLAPS = Finding(
    NOT_WRITTEN,
    "Masks that lost the pixels which they share with a smaller one",
    "Write COCO to keep them.",
)
_VOID = 255
"""The value of the border around each object, which belongs to none."""
_PALETTE = np.array(
    [
        [sum((k >> 3 * j + channel & 1) << 7 - j for j in range(3)) for channel in range(3)]
        for k in range(256)
    ],
    np.uint8,
)
"""The devkit's colours: the bits of a value are dealt out to red, green and blue."""


def find_masks(builder: IndexBuilder, files: Sequence[str]) -> dict[str, str]:
    """Find the mask image of each XML file that has one, beside the file or beside its folder."""
    by_folder: dict[str, dict[str, str]] = {}
    found = {}
    for file in files:
        if (folder := file.rpartition("/")[0]) not in by_folder:
            by_folder[folder] = dict(_masks_near(os.path.abspath(builder.full_path(folder))))
        if by_folder[folder] and (path := by_folder[folder].get(stem_of(file))):
            found[file] = path
    return found


def _masks_near(folder: str) -> Iterator[tuple[str, str]]:
    for parent in (os.path.dirname(folder), folder):
        with suppress(OSError):
            for entry in os.scandir(watch(os.path.join(parent, "SegmentationObject"))):
                if entry.name.lower().endswith(".png"):
                    yield stem_of(entry.name), entry.path


def read_masks(path: str, boxes: Sequence[Sequence[float]]) -> list[RunLengths | None]:
    """Give the mask of each of a file's objects. None for one that is not painted."""
    with text.errors_at(path, "Paint the k-th object of the XML with the value k."):
        values = _values(read_png(text.read_bytes(path, text.MAX_EMBEDDING_BYTES)))
        if (last := values[values != _VOID].max(initial=0)) > len(boxes):
            raise UNREADABLE_ANNOTATION.exception(
                f"it has the value {last}, and the XML has {len(boxes)} objects"
            )
        return [_mask(values, number, box) for number, box in enumerate(boxes, 1)]


def _values(image: Image.Image) -> np.ndarray:
    if len(image.getbands()) == 1:
        return np.asarray(image)
    weights = np.array([65536, 256, 1], np.uint32)
    colours, known = np.asarray(image.convert("RGB")) @ weights, _PALETTE @ weights
    order = known.argsort()
    values = order[known.searchsorted(colours, sorter=order).clip(max=255)]
    if (known[values] != colours).any():
        raise UNREADABLE_ANNOTATION.exception("it has colours that are not in VOC's palette")
    return values


def _mask(values: np.ndarray, number: int, box: Sequence[float]) -> RunLengths | None:
    patch = Patch.of((values == number).view(np.uint8))
    if number == _VOID or not patch.area:
        return None
    x1, y1, x2, y2 = patch.extent
    if not (
        box[0] - 1 <= (x1 + x2) / 2 <= box[2] + 1 and box[1] - 1 <= (y1 + y2) / 2 <= box[3] + 1
    ):
        raise UNREADABLE_ANNOTATION.exception(
            f"the value {number} is at {[x1, y1, x2, y2]}, and object {number} at {list(box)}"
        )
    return patch.run_lengths()


def write_masks(folder: Path, dataset: OutputDataset) -> None:
    """Write the masks of objects and of classes. Where two overlap, the smaller is on top."""
    for image in dataset.images:
        if len(image.labels) >= _VOID or max(image.labels, default=0) + 1 >= _VOID:
            raise NOT_WRITTEN.exception(
                f"{image.file} needs more than the {_VOID - 1} objects or classes that VOC's "
                "masks can hold. Write COCO, or read the dataset without masks.",
                kind=ValueError,
            )
        patches = [mask.patch() for mask in image.shapes["masks"]]
        objects = np.zeros(image.size, np.uint8)
        for row, patch in sorted(enumerate(patches), key=lambda pair: -pair[1].area):
            objects[patch.window.slices][patch.pixels != 0] = row + 1
        for row, patch in enumerate(patches):
            if np.count_nonzero(objects[patch.window.slices] == row + 1) < patch.area:
                dataset.findings.add(_OVERLAPS, f"{image.file}, object {row + 1}")
        classes = np.array([0, *(label + 1 for label in image.labels)], np.uint8)[objects]
        for name, values in (("SegmentationObject", objects), ("SegmentationClass", classes)):
            png = Image.fromarray(values)
            png.putpalette(_PALETTE.tobytes())
            (folder / name).mkdir(exist_ok=True)
            png.save(folder / name / f"{stem_of(image.file)}.png")
