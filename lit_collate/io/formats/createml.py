"""CreateML: a JSON list of images, whose boxes are a centre and a size in pixels."""

import re

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.boxes import BoxReader, check_box_count, settle_boxes
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import folder_of, name_of
from lit_collate.io.split_names import split_of_file, split_of_folder
from lit_collate.io.text import UNREADABLE_ANNOTATION

_SIGNS = re.compile(
    r'"annotations?\s*"\s*:\s*\[\s*(\]|\{[^\[\]]{0,400}"coordinates)', re.IGNORECASE
)
_IMAGE_KEY = re.compile(r'"image(filename)?\s*"\s*:', re.IGNORECASE)


def find(file_index: FileIndex) -> list[str]:
    """List CreateML's files. Other JSON named like one, or after an image, counts as damaged."""
    files = file_index.with_suffix("json")
    known = {file for file in files if _is_createml(file_index.peek(file))}
    names = {name_of(file) for file in known}
    return [
        file
        for file in files
        if name_of(file) in names
        or (known and file in file_index.images)
        or file.lower().endswith(".createml.json")
    ]


def _is_createml(head: str) -> bool:
    return head.lstrip().startswith("[") and bool(_SIGNS.search(head) and _IMAGE_KEY.search(head))


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    readers = []
    for file in files:
        # labelImg writes one file per image, whose name says nothing of a split.
        is_of_one_image = file in builder.file_index.images
        split = split_of_folder(folder_of(file)) if is_of_one_image else split_of_file(file)
        with builder.reading_table(file):
            path = builder.full_path(file)
            boxes = BoxReader(builder, path, ("cxcywh",), is_stated=True)
            readers.append(boxes)
            entries = text.parse_json(builder.read_text(file, text.MAX_TABLE_BYTES), path)
            if entries == [] and not is_of_one_image:
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path} lists no images. Export it again, or remove it."
                )
            with text.errors_at(path, "Export it again."):
                for number, entry in enumerate(text.as_list(entries, "its content"), 1):
                    record = text.as_record(entry, f"entry {number}")
                    stated = record.get("image", record.get("imagefilename"))
                    name = text.as_name(stated, f"the image of entry {number}")
                    _read_boxes(boxes, builder.add_named_image(name, file, split), record)
    settle_boxes(builder, readers, uses_origin=False)


def _read_boxes(boxes: BoxReader, image: int, record: dict[str, object]) -> None:
    builder = boxes.builder
    with builder.reading(image), text.errors_at(builder.where(image), "Fix or remove it."):
        objects = text.as_list(record.get("annotations", record.get("annotation")), "annotations")
        check_box_count(objects)
        for number, entry in enumerate(objects, 1):
            one = text.as_record(entry, f"annotation {number}")
            box = text.as_record(one.get("coordinates"), f"coordinates of annotation {number}")
            sides = ("x", "y", "width", "height")
            values = [
                text.as_number(box.get(side), f"{side} of annotation {number}") for side in sides
            ]
            name = text.as_name(one.get("label"), f"the label of annotation {number}")
            boxes.add(image, name, values, 0)


FORMAT = FileFormat("createml", ("json",), find, read, has_stem_ids=True, box_format=None)
