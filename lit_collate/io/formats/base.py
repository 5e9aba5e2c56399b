"""The definition that each format's module gives as its ``FORMAT``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.index.findings import Findings
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.geometry import Size

FLAGS = ("difficult", "truncated", "iscrowd")
"""In the order that `IndexBuilder.add_box` takes them."""
DECIMALS = 4
"""Of the numbers that a writer is given."""


@dataclass(slots=True)
class OutputImage:
    """An image that is already in the output, with its annotations.

    It holds no lists, which the garbage collector would walk again and again in a large dataset.
    """

    file: str
    """Its path from the output's folder, with ``/``. Stems repeat only in different subfolders."""
    size: Size
    """The height and the width that the boxes refer to."""
    split: str
    """A name that is safe in a path. It is empty for an image that is in no split."""
    boxes: np.ndarray
    """Corners in pixels from 0."""
    labels: tuple[int, ...]
    """Each box's position in `OutputDataset.classes`, from 0."""
    fields: dict[str, tuple[float, ...]]
    """A value for each box, for each of `OutputDataset.fields`. A flag is 0 or 1."""
    id: int | str | None = None
    """The id that the source gives it."""
    other_splits: tuple[str, ...] = ()
    """The splits that it is also in, as far as `FileWriter.can_list` allows."""
    shapes: dict[str, np.ndarray] = field(default_factory=dict)
    """A row for each box, for each of `OutputDataset.shapes`, in pixels.

    A row of ``masks`` is a `Mask` of the image's size that is not empty. `outlines` gives its
    polygons. ``keypoints`` are ``(N, K, 3)``, and ``corners`` are ``(N, 4, 2)``.
    """

    @property
    def name(self) -> str:
        """Its path from ``images/{split}``."""
        return self.file.removeprefix(f"images/{self.split}").lstrip("/")


@dataclass(frozen=True)
class OutputDataset:
    """What a format's writer is given."""

    classes: list[str]
    """The names in the order of their labels, without the background."""
    images: list[OutputImage]
    fields: tuple[str, ...] = ()
    """The per-box fields that the source has and that the format holds."""
    category_ids: list[int] | None = None
    """Each class's id, if the source is COCO and its ids give the same order."""
    shapes: tuple[str, ...] = ()
    """Which of ``masks``, ``keypoints`` and ``corners`` are to be written."""
    keypoint_names: list[str] = field(default_factory=list)
    """A name for each keypoint. Those that the source does not name show the flip pairs."""
    flip_pairs: FlipPairs | None = None
    findings: Findings = field(default_factory=Findings)
    """Where the writer counts what it leaves out or changes."""

    def by_split(self) -> dict[str, list[OutputImage]]:
        splits: dict[str, list[OutputImage]] = {}
        for image in self.images:
            for split in (image.split, *image.other_splits):
                splits.setdefault(split, []).append(image)
        return splits


@dataclass(frozen=True)
class FileWriter:
    """How to write one format."""

    write: Callable[[Path, OutputDataset], None]
    """Writes the annotation files into the folder, which already has the images."""
    fields: tuple[str, ...] = ()
    """Which of ``difficult``, ``truncated``, ``iscrowd``, ``area`` and ``scores`` it holds."""
    image_folder: str = "images/{split}"
    """Where the images go."""
    image_suffix: str | None = None
    """The suffix of every image, if the format's tools look for no other."""
    has_subfolders: bool = False
    """Whether images whose stems repeat can stay in folders of their own below that one."""
    has_class_order: bool = False
    """Whether its own files keep the order of the classes. Otherwise ``labels.txt`` does."""
    can_list: Callable[[str], bool] = lambda split: False
    """Whether a split of this name can list an image that lies with another split."""
    holds_repeated_boxes: bool = True
    """Whether its tools read a box that is there twice as two."""
    reserved_names: tuple[str, ...] = ()
    """The class names that mean something else to its tools."""
    is_xml: bool = False
    """Whether its text is XML, which cannot hold control characters."""
    has_flip_pairs: bool = False
    """Whether it states the flip pairs. Otherwise only the keypoints' names can show them."""
    shapes: tuple[tuple[str, ...], ...] = ()
    """The shapes that it holds. Of each group it holds only the first that the source has."""


@dataclass(frozen=True)
class FileFormat:
    """How to find, read and write one format."""

    name: str
    """The value of ``format=``."""
    suffixes: tuple[str, ...]
    """The suffixes of an annotation file that a user may give as the path."""
    find: Callable[[FileIndex], list[str]]
    """Lists a folder's files in this format."""
    read: Callable[[IndexBuilder, list[str]], None]
    """Adds those files' images and boxes to the builder, just as the files give them."""
    images_optional: bool = False
    """Whether an annotation file can be used without its images, as ground truth."""
    described_from_above: bool = False
    """Whether its files may lie above the folder of labels that the user named."""
    has_file_per_image: bool = False
    is_own_file: Callable[[str], bool] = lambda path: True
    """Whether a file that ``find`` gave has this format's content, and not just a fitting name."""
    has_stem_ids: bool = False
    """Whether an image's id is its stem, and so needs a folder if stems repeat."""
    box_format: str | None = "xyxy"
    """How the format gives its boxes. None if ``read`` uses the option of that name."""
    uses_origin: bool = False
    """Whether ``read`` uses the option ``origin``. Other formats always count from 0."""
    writer: FileWriter | None = None
    """None for a format that is only read."""


Found = tuple[FileFormat, list[str]]
"""A format, and a dataset's annotation files in it."""
