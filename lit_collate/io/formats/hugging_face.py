"""Hugging Face's image folder: a ``metadata.jsonl`` with one line per image."""

import re

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.boxes import BoxReader, check_box_count, settle_boxes
from lit_collate.io.formats.class_numbers import declare_numbered_classes
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import name_of
from lit_collate.io.split_names import role_of, split_of_file
from lit_collate.io.text import UNREADABLE_ANNOTATION, as_list, as_name, as_number, as_record

_BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class", "classes")
_SIGNS = re.compile(rf'"(objects|{"|".join(_BOX_KEYS)})\s*"\s*:', re.IGNORECASE)


def find(file_index: FileIndex) -> list[str]:
    files = file_index.with_suffix("jsonl")
    heads = {file: file_index.peek(file) for file in files}
    known = {f for f in files if _SIGNS.search(heads[f]) and "file_name" in heads[f].lower()}
    return [f for f in files if f in known or (known and name_of(f).lower() == "metadata.jsonl")]


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    readers, layouts = [], ("xywh", "xyxy", "cxcywh")
    for file in files:
        with builder.reading_table(file):
            path = builder.full_path(file)
            content = builder.read_text(file, text.MAX_TABLE_BYTES)
            if not content.strip():
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path} lists no images. Export it again, or remove it."
                )
            boxes = BoxReader(builder, path, layouts, is_usual_if_normalised=True)
            readers.append(boxes)
            for line, row in enumerate(re.split(r"\r\n|\r|\n", content), 1):
                if row.strip():
                    _read_line(
                        builder, boxes, file, line, text.parse_json(row, f"{path}, line {line}")
                    )
    settle_boxes(builder, readers)
    declare_numbered_classes(builder)


def _read_line(builder: IndexBuilder, boxes: BoxReader, file: str, line: int, row: object) -> None:
    where = f"{boxes.path}, line {line}"
    with text.errors_at(where, "Fix or remove it."):
        record = as_record(row, "the line")
        name = as_name(record.get("file_name", record.get("image_file_name")), "file_name")
    split, stated = split_of_file(file), str(record.get("split") or "").strip().lower()
    image = builder.add_named_image(name, file, split, line, stated)
    objects = record.get("objects", record if record.keys() & set(_BOX_KEYS) else None)
    if objects is None and (role_of(stated) or split) == "test":
        builder.records[image].labelled = False
        return
    if objects is None and "objects" in record:
        return
    with builder.reading(image), text.errors_at(where, "Fix or remove it."):
        for number, (box, label, crowd) in enumerate(_each_object(objects), 1):
            values = [as_number(value, f"box {number}") for value in as_list(box, f"box {number}")]
            if len(values) != 4:
                raise UNREADABLE_ANNOTATION.exception(
                    f"box {number} has {len(values)} numbers, not 4"
                )
            if crowd is not None:
                builder.fields.add("iscrowd")
            flags = False, False, _is_crowd(crowd)
            boxes.add(image, as_name(label, f"the class of box {number}"), values, line, flags)


def _each_object(objects: object) -> list[tuple[object, object, object]]:
    """List each box with its class and ``iscrowd``, from columns or from a list of objects."""
    if isinstance(objects, list):
        check_box_count(objects)
        records = [as_record(one, "an object") for one in objects]
        return [
            (_first(one, _BOX_KEYS), _first(one, _CLASS_KEYS), one.get("iscrowd"))
            for one in records
        ]
    columns = as_record(objects, "objects")
    boxes = as_list(_first(columns, _BOX_KEYS), "bbox") if columns else []
    check_box_count(boxes)
    if (labels := _first(columns, _CLASS_KEYS)) is None and not boxes:
        return []
    if len(labels := as_list(labels, "category")) != len(boxes):
        raise UNREADABLE_ANNOTATION.exception(
            f"there are {len(boxes)} boxes and {len(labels)} classes"
        )
    if (crowds := columns.get("iscrowd")) is None:
        crowds = [None] * len(boxes)
    if len(crowds := as_list(crowds, "iscrowd")) != len(boxes):
        raise UNREADABLE_ANNOTATION.exception(
            f"there are {len(boxes)} boxes and {len(crowds)} values of iscrowd"
        )
    return list(zip(boxes, labels, crowds))


def _is_crowd(value: object) -> bool:
    try:
        return text.parse_flag(str(value))
    except ValueError:
        raise UNREADABLE_ANNOTATION.exception(f"iscrowd is {value!r:.80}, not 0 or 1") from None


def _first(record: dict[str, object], keys: tuple[str, ...]) -> object:
    return next((record[key] for key in keys if key in record), None)


FORMAT = FileFormat(
    "jsonl", ("jsonl",), find, read, has_stem_ids=True, box_format=None, uses_origin=True
)
