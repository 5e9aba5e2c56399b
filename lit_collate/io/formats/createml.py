"""CreateML: a JSON list of images, whose boxes are a centre and a size in pixels."""

import re
from typing import Any

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.boxes import around
from lit_collate.io.index.builder import MAX_BOXES, IndexBuilder, too_many_boxes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import folder_of
from lit_collate.io.splits import split_of_file, split_of_folder
from lit_collate.io.text import MAX_TABLE_BYTES, as_list, as_name, as_number, as_record, parse_json
from lit_collate.problems.errors import DatasetError

_SIGNS = re.compile(
    r'"annotations?\s*"\s*:\s*\[\s*(\]|\{[^\[\]]{0,400}"coordinates)', re.IGNORECASE
)
_IMAGE_KEY = re.compile(r'"image(filename)?\s*"\s*:', re.IGNORECASE)


def find(file_index: FileIndex) -> list[str]:
    """Beside its files, any other JSON of the same name or an image's must be a damaged one."""
    files = file_index.with_suffix("json")
    known = {file for file in files if _is_createml(text.peek(file_index.full_path(file)))}
    names = {file.rpartition("/")[2] for file in known}
    return [
        file
        for file in files
        if file.rpartition("/")[2] in names
        or (known and file in file_index.images)
        or file.lower().endswith(".createml.json")
    ]


def _is_createml(head: str) -> bool:
    return head.lstrip().startswith("[") and bool(_SIGNS.search(head) and _IMAGE_KEY.search(head))


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    for file in files:
        # labelImg writes one file per image, whose name says nothing of a split.
        is_of_one_image = file in builder.file_index.images
        split = split_of_folder(folder_of(file)) if is_of_one_image else split_of_file(file)
        with builder.reading_table(file):
            path = builder.file_index.full_path(file)
            content = text.read_text(path, builder.options.encoding, MAX_TABLE_BYTES)
            entries = parse_json(content, path)
            if entries == [] and not is_of_one_image:
                raise DatasetError(f"{path} lists no images. Export it again, or remove it.")
            try:
                for number, entry in enumerate(as_list(entries, "its content"), 1):
                    record = as_record(entry, f"entry {number}")
                    stated = record.get("image", record.get("imagefilename"))
                    name = as_name(stated, f"the image of entry {number}")
                    _read_boxes(builder, builder.add_named_image(name, file, split), record)
            except ValueError as error:
                raise DatasetError(f"{path}: {error}. Export it again.") from None


def _read_boxes(builder: IndexBuilder, image: int, record: dict[str, Any]) -> None:
    try:
        objects = as_list(record.get("annotations", record.get("annotation")), "annotations")
        if len(objects) > MAX_BOXES:
            builder.add_fault(image, too_many_boxes(builder.where(image)))
            return
        largest = 0.0
        for number, entry in enumerate(objects, 1):
            one = as_record(entry, f"annotation {number}")
            box = as_record(one.get("coordinates"), f"coordinates of annotation {number}")
            sides = ("x", "y", "width", "height")
            values = [as_number(box.get(side), f"{side} of annotation {number}") for side in sides]
            name = as_name(one.get("label"), f"the label of annotation {number}")
            builder.add_box(image, name, around(*values))
            largest = max(largest, *values)
        builder.records[image].normalised = 0 < largest <= 1
    except ValueError as error:
        builder.add_fault(image, f"{builder.where(image)}: {error}. Fix or remove it.")


FORMAT = FileFormat("createml", ("json",), find, read, has_stem_ids=True, box_format="cxcywh")
