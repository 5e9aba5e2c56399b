"""Read annotations from a pandas DataFrame, with one row per box or one row per image."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from lit_collate.io.formats.boxes import origin_of_normalised_boxes
from lit_collate.io.formats.csv_columns import BOX_STYLES, angle_columns, column_roles, refuse_angle
from lit_collate.io.images import UNREADABLE_IMAGE, read_size
from lit_collate.io.index.build import build_index
from lit_collate.io.index.builder import (
    DAMAGED_IMAGES,
    MISSING_IMAGES,
    ImageRecord,
    IndexBuilder,
    IndexOptions,
)
from lit_collate.io.index.class_list import check_class_options
from lit_collate.io.index.given_splits import assign_splits
from lit_collate.io.index.index import Index
from lit_collate.io.index.split_parts import stated_parts
from lit_collate.io.locate.file_index import UNREADABLE_DATASET, FileIndex
from lit_collate.io.locate.path_resolver import MISSING_IMAGE
from lit_collate.io.locate.paths import as_posix, distinct_ids
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_flag
from lit_collate.problems import BatchError, DatasetError, SampleRef, check_choice
from lit_collate.structures.arrays import as_array, as_names, as_numbers
from lit_collate.structures.box_problems import box_error
from lit_collate.structures.boxes import BoxStatus, classify_boxes, to_xyxy
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BoxFormat, OnBadBox

Columns = Mapping[str, str | Sequence[str]]
"""The column of ``image``, ``labels`` and ``valid``, and the one or four columns of ``boxes``."""

Row = Mapping[str, object]

_FLAGS = ("difficult", "truncated", "iscrowd")
_PARTS = {"image": "file", "labels": "name", "valid": "split", **{flag: flag for flag in _FLAGS}}
_IS_VALID = {"true": "val", "1": "val", "yes": "val", "false": "train", "0": "train", "no": "train"}
_BOX_COLUMNS = ("boxes", "bboxes", "bbox", "box")


class Frame(Protocol):
    """What is used of a pandas DataFrame. pandas itself is not a dependency."""

    columns: Iterable[str]
    index: Iterable[object]

    def to_dict(self, orient: str) -> list[Row]: ...


class FrameReader:
    """Indexes a DataFrame. Columns that ``columns`` does not name are found as in a CSV file."""

    def __init__(
        self,
        frame: Frame,
        root: str,
        columns: Columns,
        options: IndexOptions,
        box_format: BoxFormat | None,
        on_bad_box: OnBadBox,
    ) -> None:
        self.frame, self.root, self.on_bad_box = frame, root, on_bad_box
        self.builder = IndexBuilder(FileIndex(root, within=()), options)
        self.builder.drops_invalid_boxes = on_bad_box == "drop"
        self.builder.trust_sizes = True  # they are read from the images here
        header = list(frame.columns)
        self.columns, named_format = _find_columns(header, columns)
        self.angles = [header[i] for i in angle_columns([str(name) for name in header])]
        self.box_format = box_format or named_format
        if options.origin and self.box_format.endswith("n"):
            raise origin_of_normalised_boxes()
        self.images: dict[str, int] = {}

    @cached_property
    def _all_files(self) -> FileIndex:
        return FileIndex(self.root)

    def read(self) -> Index:
        self.builder.fields |= self.columns.keys() & _FLAGS
        for label, row in zip(self.frame.index, self.frame.to_dict("records")):
            name = str(row[self.columns["image"]])
            where = f"Row {label!r} of the DataFrame, for {name}"
            try:
                image = self._add_image(name, row, where)
                if split := self._split(row):
                    self.builder.stated_splits[None, split].append(image)
                if image not in self.builder.faults:
                    self._add_boxes(image, row)
            except BatchError as error:
                sample = SampleRef(id=label)
                message = f"[{error.code}] {where}: {error.reason}"
                raise BatchError(message, code=error.code, sample=sample) from None
        ids = distinct_ids([record.path or str(record.id) for record in self.builder.records])
        for record, image_id in zip(self.builder.records, ids):
            record.id = image_id
        check_class_options([self.builder])
        assign_splits(self.builder, stated_parts(self.builder))
        return build_index(self.builder, "DataFrame")

    def _add_image(self, name: str, row: Row, where: str) -> int:
        builder = self.builder
        if name not in self.images:
            path = as_posix(name)
            record = ImageRecord(name, path, path)
            image = self.images[name] = builder.add_image(record)
            try:
                if not os.path.isfile(os.path.join(self.root, path)):
                    record.path = self._all_files.find_image(path, "")
                if record.path is None:
                    raise MISSING_IMAGE.exception(
                        f"the image is nowhere in {self.root}. Pass the images' folder as path."
                    )
                full_path = builder.full_path(record.path)
                record.declared = read_size(full_path, builder.options.exif)
            except DatasetError as error:
                record.path = None
                finding = DAMAGED_IMAGES if error.code == UNREADABLE_IMAGE.name else MISSING_IMAGES
                builder.add_fault(image, f"{where}: {error.reason}", finding)
        return self.images[name]

    def _split(self, row: Row) -> str | None:
        if "valid" not in self.columns:
            return None
        value = row[self.columns["valid"]]
        text = str(value).strip().lower().removesuffix(".0")
        if text in ("", "nan", "none", "<na>"):
            raise UNREADABLE_ANNOTATION.exception(
                f"its {self.columns['valid']!r} is blank. Give True, False or a split's name.",
                kind=BatchError,
            )
        return _IS_VALID.get(text) or text

    def _add_boxes(self, image: int, row: Row) -> None:
        box_columns, ref = self.columns["boxes"], SampleRef()
        cells = [row[name] for name in box_columns] if len(box_columns) > 1 else row[box_columns[0]]
        boxes = as_numbers(cells, "boxes", ref).astype(np.float64)
        if np.isnan(boxes).all():  # an image with no objects
            return
        for column in self.angles:
            refuse_angle(column, str(row[column]), BatchError)
        names = self._per_box(row, "labels")
        if boxes.shape[-1:] != (4,) or boxes.ndim > 2 or len(names) != boxes.size // 4:
            raise COUNT_MISMATCH.exception(
                f"it has boxes of shape {boxes.shape} and {len(names)} labels. "
                "Give four numbers and one label per box.",
            )
        size = self.builder.records[image].declared
        assert size is not None
        corners = to_xyxy(boxes.reshape(-1, 4), self.box_format, size)
        if self.builder.options.origin:  # as in a CSV file: a minimum of 0 stays at the border
            shift = corners[:, :2].clip(0, 1)
            corners[:, :2] -= shift
            if self.box_format != "xyxy":
                corners[:, 2:] -= shift
        statuses = classify_boxes(corners, size)
        if (worst := BoxStatus(statuses.max())) > BoxStatus.EMPTY and self.on_bad_box == "raise":
            raise box_error(worst, corners, statuses == worst, size, ref, self.box_format)
        flags = [np.resize(self._per_box(row, name), len(names)) for name in _FLAGS]
        for name, box, *box_flags in zip(names, corners.tolist(), *flags):
            if name == "nan":
                raise COUNT_MISMATCH.exception("a box has no class. Fill it in.")
            is_set = [flag != "nan" and parse_flag(flag) for flag in box_flags]
            self.builder.add_box(image, name, box, flags=is_set)

    def _per_box(self, row: Row, part: str) -> list[str]:
        """Give a cell's values as text. pandas turns integers into floats if a column has a gap."""
        if part not in self.columns:
            return ["nan"]
        cell = row[self.columns[part]]
        values = as_names(cell) or as_array([cell]).reshape(-1).tolist()
        return [str(v).removesuffix(".0") if isinstance(v, float) else str(v) for v in values]


def _find_columns(header: list[str], given: Columns) -> tuple[dict[str, Any], str]:
    """Find the column of each part, and the box format that the columns' names state."""
    for part in given:
        check_choice("A key of keys", part, ("boxes", *_PARTS))
    roles = {role: header[at] for role, at in column_roles([str(n) for n in header]).items()}
    found: dict[str, Any] = {part: roles[role] for part, role in _PARTS.items() if role in roles}
    box_format = "xyxy"
    for style, sides in BOX_STYLES.items():
        if set(sides) <= roles.keys() and "boxes" not in found:
            found["boxes"], box_format = [roles[side] for side in sides], style
    for name in _BOX_COLUMNS:
        if name in header:
            found.setdefault("boxes", [name])
    if "is_valid" in header:  # fastai's usual name
        found["valid"] = "is_valid"
    if "boxes" in given:
        boxes = [given["boxes"]] if isinstance(given["boxes"], str) else list(given["boxes"])
        box_format = box_format if boxes == found.get("boxes") else "xyxy"
        given = {**given, "boxes": boxes}
    found |= given
    named = [*found.get("boxes", ()), *(found[part] for part in found.keys() - {"boxes"})]
    missing = [part for part in ("image", "boxes", "labels") if part not in found]
    if missing or not set(named) <= set(header):
        lacking = missing or [name for name in named if name not in header]
        raise UNREADABLE_DATASET.exception(
            f"The DataFrame has the columns {header}, and none for {lacking}. Name them, as in "
            'keys={"image": "file", "labels": "class", "boxes": ["x1", "y1", "x2", "y2"]}.'
        )
    return found, box_format
