"""Read a pandas DataFrame, by giving its cells as text to the reader of CSV files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from lit_collate.io.formats import csv
from lit_collate.io.formats.table import FLAGS, Table, read_tables
from lit_collate.io.formats.table_columns import Columns, is_image_name, named_columns
from lit_collate.io.index.builder import IndexBuilder, TooManyClassesError, too_many_classes
from lit_collate.io.index.index import Index
from lit_collate.io.locate.file_index import UNREADABLE_DATASET, FileIndex
from lit_collate.io.locate.paths import as_posix, folder_of
from lit_collate.io.read import ReadOptions, index_folders
from lit_collate.problems import INVALID_ARGUMENT, check_choice
from lit_collate.structures.box_problems import BOX_INVERTED, BOX_OUTSIDE
from lit_collate.structures.types import OnBadBox

Keys = Mapping[str, str | Sequence[str]]
"""The column of ``image``, ``labels``, ``valid`` or a flag, and the one or four of ``boxes``."""

_NAME = "the DataFrame"
_ROLES = {"image": "file", "labels": "class", "valid": "is_valid", **{flag: flag for flag in FLAGS}}


class Frame(Protocol):
    """What is used of a pandas DataFrame. pandas itself is not a dependency."""

    columns: Iterable[object]
    index: Iterable[object]

    def itertuples(self, index: bool, name: None) -> Iterator[tuple[object, ...]]: ...


class _FrameBuilder(IndexBuilder):
    """Names a row by the DataFrame's index, where a file has a line."""

    labels: list[object]

    def place(self, line: float) -> str:
        return f"Row {self.labels[int(line) - 1]!r} of the DataFrame" if line else _NAME

    def where(self, image: int, line: float = 0) -> str:
        record = self.records[image]
        return f"{self.place(line)}, for {record.path or record.id}"


def read_frame(
    frame: Frame, root: str, keys: Keys, options: ReadOptions, on_bad_box: OnBadBox | None
) -> Index:
    """Index a DataFrame whose images are below ``root``.

    With no ``on_bad_box``, invalid boxes are corrected or dropped as those of a file are.
    """
    for option in ("format", "encoding"):
        if getattr(options, option) is not None:
            raise INVALID_ARGUMENT.exception(f"{option}= is for files. Leave it out.")
    texts = ([_as_text(cell) for cell in row] for row in frame.itertuples(index=False, name=None))
    rows = [(line, cells) for line, cells in enumerate(texts, 1) if any(cells)]
    labels = list(frame.columns)
    is_bare = not keys and labels == list(range(6)) and all(is_image_name(r[0]) for _, r in rows)
    columns = None if is_bare else _find_columns(labels, keys)
    names = {cells[columns.roles["file"] if columns else 0] for _, cells in rows}
    builder = _FrameBuilder(_index_files(root, names), replace(options, group_by="auto"), True)
    builder.labels, builder.drops_invalid_boxes = list(frame.index), on_bad_box == "drop"
    header = [] if is_bare else [str(label) for label in labels]
    table = Table("DataFrame", _NAME, header, columns, rows.__iter__, builder.place)
    try:
        read_tables(builder, [table], {})
    except TooManyClassesError:
        raise too_many_classes(_NAME) from None
    index = index_folders([(builder, replace(csv.FORMAT, name="DataFrame"))], options)
    for finding, found in index.findings.items() if on_bad_box == "raise" else ():
        if finding.code in (BOX_INVERTED, BOX_OUTSIDE):
            raise finding.code.exception(
                f"{found.examples[0]} is inverted or outside its image. Fix it, or leave out "
                'on_bad_box="raise".'
            )
    return index


def _as_text(cell: object) -> str:
    """Give a cell as a CSV file has it."""
    value = _plain(cell)
    return "" if value is None else str(value).strip()


def _plain(value: object) -> object:
    """Turn arrays and tensors into lists, and each kind of missing value into None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item) for item in value]
    return None if str(value) in ("nan", "<NA>", "NaT") else value


def _find_columns(labels: list[object], keys: Keys) -> Columns:
    for key in keys:
        check_choice("A key of keys", key, ("boxes", *_ROLES))
    given = {
        key: list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        for key, names in keys.items()
    }
    lacking = [name for names in given.values() for name in names if name not in labels]
    if not lacking and len(given.get("boxes", [""])) in (1, 4):
        box = [labels.index(name) for name in given.pop("boxes", ())]
        roles = {_ROLES[key]: labels.index(names[0]) for key, names in given.items()}
        if columns := named_columns([str(label) for label in labels], roles, box):
            return replace(columns, is_stated=False)  # box_format= wins over the names
    raise UNREADABLE_DATASET.exception(
        f"The DataFrame has the columns {labels}, and none for "
        f"{lacking or 'the image or the box'}. Name them, as in "
        'keys={"image": "file", "labels": "class", "boxes": ["x1", "y1", "x2", "y2"]}.'
    )


def _index_files(root: str, names: Iterable[str]) -> FileIndex:
    """List the images. If every name is a file's path, only their own folders are walked."""
    paths = [as_posix(name) for name in names]
    if not all(os.path.isfile(os.path.join(root, path)) for path in paths):
        return FileIndex(root)
    inside = (as_posix(os.path.normpath(path)) for path in paths if not os.path.isabs(path))
    return FileIndex(root, sorted({folder_of(p) for p in inside if not p.startswith("../")}))
