"""What a reader fills in: images and boxes just as the files give them."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import Size
from lit_collate.data.file_index import FileIndex
from lit_collate.data.findings import Findings

if TYPE_CHECKING:
    from lit_collate.data.options import ReadOptions

_FIELDS = ("difficult", "truncated", "iscrowd", "area")
COLUMNS = ("image", "name", "x1", "y1", "x2", "y2", "line", *_FIELDS)


def select_rows(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """``rows[wanted]``, with no copy of a large table when all are wanted."""
    return rows if wanted.all() else rows[wanted]


@dataclass(slots=True)
class ImageRecord:
    """An annotated image. ``path`` is None until it has been found."""

    id: str | int
    source: str
    path: str | None = None
    declared: Size | None = None
    normalised: bool = False
    """Whether its boxes are in 0..1."""
    labelled: bool = True
    """False for an image that is only listed, as in a challenge's test split."""


class IndexBuilder:
    """Readers only parse. Sizes, classes, splits and the box rules are `build_index`'s, for all."""

    def __init__(
        self, file_index: FileIndex, options: "ReadOptions", one_file: bool = False
    ) -> None:
        self.file_index, self.options = file_index, options
        self.one_file = one_file
        """Whether the user named an annotation file, and not a folder."""
        self.records: list[ImageRecord] = []
        self.splits: dict[str, list[int]] = defaultdict(list)
        self.faults: dict[int, tuple[str, str]] = {}
        self.findings = Findings()
        self.names: dict[str, int] = {}
        """The class names met, as spelled, with the number that stands for each in the boxes."""
        self.categories: dict[str, int | str | None] = {}
        """The classes that the files declare, with their original ids."""
        self.categories_by_file: dict[str, dict[str, int | str]] = {}
        """Each file's own ids, which may differ from another's."""
        self.ordered = False
        """Whether ``categories`` fixes the order of the classes; otherwise they are sorted."""
        self.fields: set[str] = set()
        self.trust_sizes = False
        """Whether declared sizes are taken without opening the images."""
        self.many_images_per_file = False
        self._boxes = array("d")
        self._tables: list[np.ndarray] = []
        """A reader adds either single boxes or whole tables."""

    def add_image(self, record: ImageRecord, split: str | None = None) -> int:
        self.records.append(record)
        if split is not None:
            self.splits[split].append(len(self.records) - 1)
        return len(self.records) - 1

    def locate(self, image: int, name: str, split: str | None = None, line: int = 0) -> None:
        """Find a record's image file, or note that it cannot be used."""
        record = self.records[image]
        try:
            record.path = self.file_index.find_image(name, record.source, split)
        except DatasetError as error:
            self.add_fault(image, str(error), "missing-image")
        if record.path is None:
            where = f"{self.where(image, line)}: the image {name!r}"
            self.add_fault(image, f"{where} is nowhere in {self.file_index.root}.", "missing-image")

    def add_fault(self, image: int, message: str, code: str = "unreadable-annotation") -> None:
        """Mark an image as unusable. That raises only if its split is asked for."""
        self.faults.setdefault(image, (code, message))

    @contextmanager
    def reading(self, image: int) -> Iterator[None]:
        """Turn an error in one image's annotations into a fault of that image."""
        try:
            yield
        except DatasetError as error:
            self.add_fault(image, str(error))

    def add_damaged_file(self, source: str, error: DatasetError, split: str | None) -> None:
        """Deal with damage that cannot be laid on one image, and may hide any class."""
        if self.options.on_bad_file == "raise":
            raise error from None
        self.add_fault(self.add_image(ImageRecord(source, source), split), str(error))

    def name_number(self, name: str) -> int:
        return self.names.setdefault(name, len(self.names))

    def add_box(
        self,
        image: int,
        name: str,
        corners: Sequence[float],
        line: int = 0,
        flags: Sequence[bool] = (False, False, False),
    ) -> None:
        """``flags`` are difficult, truncated and crowd."""
        self._boxes.extend((image, self.name_number(name), *corners, line, *flags, 0))

    def add_boxes(self, columns: dict[str, np.ndarray], wanted: np.ndarray) -> None:
        """The ``wanted`` ones of many boxes, by the names in `COLUMNS`."""
        rows = np.zeros((len(wanted), len(COLUMNS)), order="F")
        for name, values in columns.items():
            rows[:, COLUMNS.index(name)] = values
        self._tables.append(select_rows(rows, wanted))

    def box_rows(self) -> np.ndarray:
        """The boxes as a table of `COLUMNS`, by image and then in the files' order."""
        tables = self._tables or [np.frombuffer(self._boxes).reshape(-1, len(COLUMNS))]
        rows = tables[0] if len(tables) == 1 else np.concatenate(tables)
        self._tables = []
        if (np.diff(rows[:, 0]) < 0).any():
            order = np.argsort(rows[:, 0], kind="stable")
            for column in rows.T:
                column[:] = column[order]
        return rows

    def where(self, image: int, line: float = 0) -> str:
        """The file, and the line or the image within it, for a message."""
        record = self.records[image]
        source = self.file_index.full_path(record.source)
        if line:
            return f"{source}, line {line:.0f}"
        if self.many_images_per_file:
            return f"{source}, image {record.id!r}"
        return source
