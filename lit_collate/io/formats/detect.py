"""The table of formats, and detecting which of them a folder or a file is in."""

import os
import re
from collections.abc import Iterable, Sequence

from lit_collate.io.dependencies import watch
from lit_collate.io.formats import (
    coco,
    createml,
    csv,
    cvat,
    dota,
    hugging_face,
    kitti,
    label_studio,
    labelme,
    unsupported,
    via,
    visdrone,
    voc,
    yolo,
)
from lit_collate.io.formats.base import FileFormat, Found
from lit_collate.io.formats.label_rows import first_lines, is_yolo_row
from lit_collate.io.locate.file_index import UNREADABLE_DATASET, FileIndex
from lit_collate.io.locate.paths import ANNOTATION_FOLDERS, IMAGE_FOLDERS, as_posix
from lit_collate.problems import DatasetError, plural, printable

_ROW_MODULES = (dota, kitti, visdrone)

FORMATS: dict[str, FileFormat] = {  # of several that agree, the first is read
    module.FORMAT.name: module.FORMAT
    for module in (
        voc,
        coco,
        yolo,
        csv,
        labelme,
        cvat,
        createml,
        hugging_face,
        label_studio,
        via,
        *_ROW_MODULES,
    )
}
_ROW_FORMATS = {module.FORMAT.name: module.ROWS for module in _ROW_MODULES}
_TITLES = {
    "voc": "Pascal VOC",
    "labelme": "LabelMe",
    "createml": "CreateML",
    "visdrone": "VisDrone",
    "label_studio": "Label Studio",
}
"""How messages name the formats that are not written in capitals."""

_STRAY_SHARE = 0.1
"""If less than this share of the images has a per-image file, another format is preferred."""


class NoAnnotationsError(DatasetError):
    """A folder holds no annotations in any format; it may still hold images to predict on."""


def format_name(spelling: str) -> str:
    """Give a format's name in the table. ``Label-Studio`` and ``labelstudio`` are the same."""
    names = {name.replace("_", ""): name for name in FORMATS}
    return names.get(re.sub(r"[ _-]", "", spelling.lower()), spelling)


def index_files(folder: str, within: Sequence[str], images: str | None) -> FileIndex:
    """List a folder's files. If it holds only annotations, look for the images beside it."""
    file_index = FileIndex(folder, within, images)
    if images is not None or file_index.images.paths:
        return file_index
    name = os.path.basename(folder).lower()
    if name in ANNOTATION_FOLDERS or any(one.is_own_folder(name) for one in _ROW_FORMATS.values()):
        return FileIndex(os.path.dirname(folder))
    for beside in image_folders_beside(folder):
        file_index.include(beside)
    return file_index


def image_folders_beside(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    names = sorted(os.listdir(parent)) if os.access(watch(parent), os.R_OK) else []
    paths = (os.path.join(parent, name) for name in names if name.lower() in IMAGE_FOLDERS)
    return [path for path in paths if path != folder and os.path.isdir(watch(path))]


def format_of_file(file_index: FileIndex, path: str, asked: str | None) -> Found:
    """Detect a file's format by its suffix, and by its content if formats share the suffix."""
    file = as_posix(os.path.relpath(path, file_index.root))
    if asked:
        if format_name(asked) == "csv" and file in label_studio.find_certain(file_index):
            raise UNREADABLE_DATASET.exception(
                f'{path} is from Label Studio, with boxes in percent. Pass format="label_studio".'
            )
        return FORMATS[format_name(asked)], [file]
    suffix = path.lower().rpartition(".")[2]
    fitting = [one for one in FORMATS.values() if suffix in one.suffixes]
    found = [one for one in fitting if len(fitting) > 1 and file in _find(one, file_index)]
    if not found and (name := unsupported.format_of_file(path)):
        raise UNREADABLE_DATASET.exception(_not_supported(name, path))
    if not found and suffix == "txt":
        raise UNREADABLE_DATASET.exception(
            f"{path} is no label file of {_titles(_ROW_FORMATS)}. Pass its dataset's folder."
        )
    if not fitting:
        kinds = ", ".join(dict.fromkeys(one.suffixes[0].upper() for one in FORMATS.values()))
        raise UNREADABLE_DATASET.exception(
            f"{path} is none of these kinds of file: {kinds}. Pass its folder instead."
        )
    return (found or fitting)[0], [file]


def formats_of_folder(file_index: FileIndex, path: str, asked: str | None) -> list[Found]:
    """List the formats that a folder holds, in the order of the table, with their files."""
    names = [format_name(asked)] if asked else list(FORMATS)
    inside = "" if path == file_index.root else f"{os.path.basename(path)}/"
    found = {}
    for name in names:
        files = _find(FORMATS[name], file_index)
        if asked and not files and name in _ROW_FORMATS:  # the reader then says what is wrong
            files = _texts_of_images(file_index)
        if not FORMATS[name].described_from_above:
            files = [f for f in files if f.startswith(inside) and not f.startswith("../")]
        if files:
            found[name] = files
    if not found:
        raise _nothing_found(file_index, path, names)
    for name, files in list(found.items())[:-1]:
        if _are_strays(FORMATS[name], files, file_index):
            file_index.left_out[files[0]] = (
                f"one of only {plural(len(files), name.upper() + ' file')}"
            )
            del found[name]
    if found.keys() & _ROW_FORMATS:
        _prefer_converted(file_index, found)
    return [(FORMATS[name], files) for name, files in found.items()]


def _find(file_format: FileFormat, file_index: FileIndex) -> list[str]:
    """List a format's files. Label Studio's tasks have keys that other formats have too."""
    files = file_format.find(file_index)
    if not files or file_format is label_studio.FORMAT:
        return files
    tasks = label_studio.find_certain(file_index)
    return [file for file in files if file not in tasks]


def _texts_of_images(file_index: FileIndex) -> list[str]:
    return [file for file in file_index.with_suffix("txt") if file in file_index.images]


def _prefer_converted(file_index: FileIndex, found: dict[str, list[str]]) -> None:
    """Drop DOTA, KITTI and VisDrone files that were left beside a conversion of them.

    A YAML alone is no conversion: Roboflow writes one with DOTA's files.
    """
    lines = (line for f in _texts_of_images(file_index) for line in first_lines(file_index.peek(f)))
    if "yolo" in found and not any(map(is_yolo_row, lines)):
        del found["yolo"]
    others = [name for name in found if name not in _ROW_FORMATS]
    for name in found.keys() & _ROW_FORMATS if others else ():
        reason = f'which format="{name}" reads in place of {_titles(others[:1])}'
        file_index.left_out[found.pop(name)[0]] = reason


def _are_strays(file_format: FileFormat, files: list[str], file_index: FileIndex) -> bool:
    is_few = len(files) < _STRAY_SHARE * len(file_index.images.paths)
    is_own = any(map(file_format.is_own_file, map(file_index.full_path, files)))
    return not is_own or (is_few and file_format.has_file_per_image)


def _nothing_found(file_index: FileIndex, path: str, names: list[str]) -> Exception:
    if other := unsupported.find(file_index):
        message = _not_supported(*other)
    else:
        message = (
            f"{path} holds {plural(len(file_index.images.paths), 'image')} and no "
            f"{_titles(names)} annotations.{_unknown_file(file_index)} Pass the folder "
            "that holds both the images and their annotations, unpacked."
        )
    return UNREADABLE_DATASET.exception(printable(message), kind=NoAnnotationsError)


def _unknown_file(file_index: FileIndex) -> str:
    """Name a file that may hold annotations, and show its start."""
    files = file_index.with_suffix("txt", "json", "xml", "csv")
    for file in sorted(files, key=lambda file: file not in file_index.images):
        if not os.path.basename(file).lower().startswith(("readme", "license")):
            start = "".join(first_lines(file_index.peek(file))[:1])[:120]
            if start.strip() in ("", "[]", "{}"):
                return f" {file_index.full_path(file)} is empty."
            return f" {file}, which starts with {start!r}, was not recognised."
    return ""


def _titles(names: Iterable[str]) -> str:
    *others, last = (_TITLES.get(name, name.upper()) for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def _not_supported(name: str, path: str) -> str:
    return (
        f"{path} is in the format {name}, which is not supported. Convert it to {_titles(FORMATS)}."
    )
