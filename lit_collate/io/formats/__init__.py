"""The table of file formats. Each has a module of its own."""

from lit_collate.io.formats import coco, createml, csv, cvat, hugging_face, labelme, voc, yolo
from lit_collate.io.formats.base import FileFormat

FORMATS: dict[str, FileFormat] = {  # of several in one folder, the first is read
    module.FORMAT.name: module.FORMAT
    for module in (voc, coco, yolo, csv, labelme, cvat, createml, hugging_face)
}
