"""Find and read the folders of DOTA, KITTI and VisDrone: label files, images and splits."""

import re
from collections import defaultdict
from itertools import islice

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.label_rows import RowFormat, cells_of
from lit_collate.io.formats.split_lists import name_of_list, split_lists
from lit_collate.io.index.builder import MAX_BOXES, ImageRecord, IndexBuilder, too_many_boxes
from lit_collate.io.index.shapes import Shapes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.path_resolver import PathResolver
from lit_collate.io.locate.paths import as_posix, folder_of, name_of, stem_of
from lit_collate.io.split_names import role_of, split_of_folder
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.problems import DatasetError

_SAMPLED = 5
_CAMERA = re.compile(r"(?i)(?:^|/)label(_\d/.*)")
_VISDRONE_SPLIT = re.compile(r"(?i)visdrone[^/]*[-_](train|val|test)(?![a-z])")


def file_format(rows: RowFormat, box_format: str, classes: tuple[str, ...] = ()) -> FileFormat:
    """Define the format that has these rows. ``classes`` are those that it fixes, from id 1."""

    def read_files(builder: IndexBuilder, files: list[str]) -> None:
        builder.categories = {name: number for number, name in enumerate(classes, 1)}
        builder.ordered = bool(classes)
        _read(builder, files, rows)

    return FileFormat(
        rows.title.lower(),
        ("txt",),
        lambda file_index: _find(file_index, rows),
        read_files,
        has_file_per_image=True,
        has_stem_ids=True,
        box_format=box_format,
    )


def _find(file_index: FileIndex, rows: RowFormat) -> list[str]:
    """List the label files. A folder's name or its first files show the format of all of them."""
    by_folder = defaultdict(list)
    for file in file_index.with_suffix("txt"):
        by_folder[folder_of(file)].append(file)
    own, blank = [], []
    for folder, files in by_folder.items():
        paired = [file for file in files if file in file_index.images]
        heads = list(islice(filter(str.strip, map(file_index.peek, paired or files)), _SAMPLED))
        if rows.is_own_folder(folder) or 2 * sum(map(rows.fits, heads)) >= max(len(heads), 1):
            own.append(folder)
        elif not heads:
            blank.append(folder)
    names = set(map(name_of, own))
    found = [
        file
        for folder in (*own, *(folder for folder in blank if name_of(folder) in names))
        for file in by_folder[folder]
        if file in file_index.images or rows.fits(file_index.peek(file))
    ]
    return _without_predictions(file_index, sorted(found), rows)


def _without_predictions(file_index: FileIndex, files: list[str], rows: RowFormat) -> list[str]:
    """Leave out a folder that repeats the files of the format's own folder, as results do."""
    labels = PathResolver(file for file in files if rows.is_own_folder(folder_of(file)))
    kept = set(map(folder_of, labels.paths)) | {folder_of(f) for f in files if f not in labels}
    kept |= {f for f in map(folder_of, files) if name_of(f).lower() in ("labels", "label")}
    for folder in set(map(folder_of, files)) - kept:
        file_index.left_out[folder] = "whose images have their own folder of labels"
    return [file for file in files if folder_of(file) in kept]


def _read(builder: IndexBuilder, files: list[str], rows: RowFormat) -> None:
    builder.fields |= set(rows.flags)
    images, largest = {}, {}
    for file in files:
        images[file] = image = builder.add_image(ImageRecord(stem_of(file), file))
        with builder.reading(image):
            largest[image] = _read_file(builder, image, rows)
        builder.locate(image, _image_name(builder.file_index, file))
    if 0 < max(largest.values(), default=0) <= 1:
        raise UNREADABLE_ANNOTATION.exception(
            f"{builder.where(max(largest, key=largest.__getitem__))}: all boxes are in 0..1, and "
            f"{rows.title} has pixels. Multiply them by the width and height of their image."
        )
    if not builder.one_file:
        _add_images_without_file(builder)
        _read_splits(builder, images)


def _read_file(builder: IndexBuilder, image: int, rows: RowFormat) -> float:
    """Add one file's boxes, and return their largest coordinate."""
    source, largest = builder.records[image].source, 0.0
    content = builder.read_text(source)
    if text.has_more_lines(content, MAX_BOXES):
        raise too_many_boxes(builder.where(image))
    for number, line in text.numbered_lines(content):
        try:
            name, corners, difficult, truncated, iscrowd, rotated = rows.parse(cells_of(line))
        except DatasetError as error:
            if rows.is_header(line):
                continue
            raise UNREADABLE_ANNOTATION.exception(
                f"{builder.where(image, number)}: {line[:120]!r} {error.reason}. A {rows.title} "
                f"row is {rows.columns}. Correct or remove the line."
            ) from None
        if name is None:
            builder.ignored_regions.append((source, corners))
        else:
            shapes = Shapes(corners=rotated) if rotated else None
            builder.add_box(image, name, corners, number, (difficult, truncated, iscrowd), shapes)
        largest = max(largest, *corners)
    return largest


def _image_name(file_index: FileIndex, file: str) -> str:
    """Name a file's image. KITTI's ``label_2`` is for ``image_2``, and not for ``image_3``."""
    camera = _CAMERA.search(file)
    if camera and file_index.has_image_folder(f"image{camera[1][:2]}"):
        return f"image{camera[1]}"
    return name_of(file)


def _split_of(folder: str) -> str | None:
    named = _VISDRONE_SPLIT.search(folder)
    return split_of_folder(folder) or (named[1].lower() if named else None)


def _add_images_without_file(builder: IndexBuilder) -> None:
    """Add a test split that has no labels, and the images in which CVAT saw no objects."""
    file_index, used = builder.file_index, {one.path for one in builder.records if one.path}
    homes = set(map(folder_of, used))
    names, has_test = set(map(name_of, homes)), "test" in map(_split_of, homes)
    is_from_cvat = "label_colors.txt" in map(name_of, file_index.with_suffix("txt"))
    with_file = {(folder_of(path), stem_of(path)) for path in used}
    for path in file_index.images.paths:
        folder = folder_of(path)
        if name_of(folder) not in names or (folder, stem_of(path)) in with_file:
            continue
        is_unlabelled = not has_test and _split_of(folder) == "test"
        if is_unlabelled or (is_from_cvat and folder in homes):
            builder.add_image(ImageRecord(stem_of(path), path, path, labelled=not is_unlabelled))


def _read_splits(builder: IndexBuilder, images: dict[str, int]) -> None:
    """Read the lists, or else VisDrone's folder names. ``images`` maps label file to image."""
    file_index, labels = builder.file_index, PathResolver(images)
    others = [file for file in file_index.with_suffix("txt") if file not in images]
    lists = {file: name_of_list(file) for file in split_lists(file_index, others)}
    for file in sorted(lists, key=lambda file: role_of(lists[file]) == "test"):
        with builder.reading_table(file):
            _read_list(builder, file, lists[file], labels, images)
    for image, record in enumerate([] if lists else builder.records):
        folder = folder_of(record.source)
        if not split_of_folder(folder) and (split := _split_of(folder)):
            builder.stated_splits[None, split].append(image)


def _read_list(
    builder: IndexBuilder, file: str, split: str, labels: PathResolver, images: dict[str, int]
) -> None:
    entries = [(n, as_posix(name)) for n, name in text.numbered_lines(builder.read_text(file))]
    found = [
        labels.find(name, file, role_of(split)) or labels.find(name, "") for _, name in entries
    ]
    is_test = role_of(split) == "test"
    if is_test:  # KITTI numbers its test images from 0 again, so these are not the labelled ones
        listed = {image for own in builder.stated_splits.values() for image in own}
        has_test_folder = not all(record.labelled for record in builder.records)
        if has_test_folder or any(images[label] in listed for label in found if label):
            return
    is_unlabelled = is_test and not any(found)
    for (line, name), label in zip(entries, found):
        if label is not None:
            image = images[label]
        else:
            image = builder.add_image(ImageRecord(stem_of(name), file, labelled=not is_unlabelled))
            if is_unlabelled:
                builder.locate(image, name, line=line)
            else:
                problem = f"{builder.where(image, line)}: {name!r} has no label file"
                builder.add_fault(image, f"{problem}. Add it, or remove the line.")
        builder.stated_splits[file, split].append(image)
