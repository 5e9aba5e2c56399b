"""The table of file formats. Each has a module of its own."""

from lit_collate.data.formats import coco, csv, voc, yolo
from lit_collate.data.formats.base import FileFormat

FORMATS: dict[str, FileFormat] = {  # of several in one folder, the first is read
    file_format.name: file_format
    for file_format in (voc.FORMAT, coco.FORMAT, yolo.FORMAT, csv.FORMAT)
}
