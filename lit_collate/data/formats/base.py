"""What a file format is."""

from collections.abc import Callable
from dataclasses import dataclass

from lit_collate.data.file_index import FileIndex
from lit_collate.data.index_builder import IndexBuilder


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
