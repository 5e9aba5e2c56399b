"""What a file format is."""

from collections.abc import Callable
from dataclasses import dataclass

from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.file_index import FileIndex


@dataclass(frozen=True)
class FileFormat:
    name: str
    """The value of ``format=``."""
    suffixes: tuple[str, ...]
    """Of an annotation file that a user may give as the path."""
    find: Callable[[FileIndex], list[str]]
    """The files that are in this format; none if the folder does not hold it."""
    read: Callable[[IndexBuilder, list[str]], None]
    """Adds those files' images and boxes to the builder, just as the files give them."""
    images_optional: bool = False
    """Whether an annotation file is of use without its images, as ground truth."""
    described_from_above: bool = False
    """Whether its files may lie above the folder of labels that the user named."""
    has_file_per_image: bool = False
    is_own_file: Callable[[str], bool] = lambda path: True
    """Whether a file that ``find`` gave is plainly in this format, and not only named so."""
    has_stem_ids: bool = False
    """Whether an image's id is its stem, and so needs a folder if stems repeat."""
    box_format: str | None = "xyxy"
    """How the format gives its boxes. None if ``read`` heeds the option of that name."""
    heeds_origin: bool = False
    """Whether ``read`` heeds the option ``origin``. Other formats always count from 0."""
