"""The definition that each format's module gives as its ``FORMAT``."""

from collections.abc import Callable
from dataclasses import dataclass

from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.file_index import FileIndex


@dataclass(frozen=True)
class FileFormat:
    """How to find and read one format."""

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


Found = tuple[FileFormat, list[str]]
"""A format, and a dataset's annotation files in it."""
