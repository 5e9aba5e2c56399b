"""YOLO: one text file per image, with a class number and a box in 0..1 on each line."""

import re
from itertools import islice

from lit_collate.core.errors import DatasetError
from lit_collate.core.text_values import parse_number
from lit_collate.data import text
from lit_collate.data.file_index import FileIndex
from lit_collate.data.formats.base import FileFormat
from lit_collate.data.formats.yolo_config import Config, read_config, yaml_files
from lit_collate.data.index_builder import ImageRecord, IndexBuilder
from lit_collate.data.limits import MAX_BOXES, MAX_CLASSES, too_many_boxes
from lit_collate.data.paths import IMAGE_FOLDERS, folder_of, name_of, stem_of
from lit_collate.data.splits import split_of_folder

_ROW = re.compile(r"\s*\d+(\.0*)?[\s,;]+[-+.\d]")
_FAR_OUTSIDE = 2.0
"""A value over this is no share of the image that pokes out a little: it is in pixels."""


def find(file_index: FileIndex) -> list[str]:
    """The YAML that describes the set, or else one label file as evidence."""
    paired = [file for file in file_index.with_suffix("txt") if file in file_index.images]
    if not paired and file_index.with_suffix("csv"):
        return []
    labels = (
        f for f in paired if "labels" in f.lower() or _ROW.match(text.peek(file_index.full_path(f)))
    )
    return yaml_files(file_index) or list(islice(labels, 1))


def read(builder: IndexBuilder, files: list[str]) -> None:
    config = read_config(builder, files)
    given = builder.options.names
    if given and (
        not config.names
        or (len(given) == len(config.names) and set(given).isdisjoint(config.names.values()))
    ):
        config.source, config.names = "classes=", dict(enumerate(given))

    label_of = _pair_labels(builder)
    if not label_of:
        raise DatasetError(
            f"{builder.file_index.root} has no YOLO label file that is named after an image. "
            "Pass the folder that holds both the images and the labels."
        )
    for path, splits in _members(builder.file_index, config, label_of).items():
        image = builder.add_image(
            ImageRecord(stem_of(path), label_of.get(path, path), path, normalised=True)
        )
        for split in splits:
            builder.splits[split].append(image)
        if path in label_of:
            with builder.reading(image):
                _read_labels(builder, image, config)

    highest = -1 if config.names else max(map(int, builder.names), default=-1)
    names = config.names or {number: str(number) for number in range(highest + 1)}
    builder.ordered = True
    for number, name in names.items():
        builder.categories.setdefault(name, number)


def _members(
    file_index: FileIndex, config: Config, label_of: dict[str, str]
) -> dict[str, list[str]]:
    """The set's images with their splits. One with no label file is background."""
    members: dict[str, list[str]] = {}
    for split, paths in config.splits.items():
        for path in paths:
            members.setdefault(path, []).append(split)
    homes = set(map(folder_of, label_of))
    for path in file_index.images.paths:
        folder = folder_of(path)
        named = split_of_folder(folder)
        own = [named] if named and named not in config.splits else []
        among_labelled = folder in homes or (own and IMAGE_FOLDERS & set(folder.lower().split("/")))
        if path in label_of or (among_labelled and (own or not config.splits)):
            members.setdefault(path, own)
    return dict(sorted(members.items()))


def _pair_labels(builder: IndexBuilder) -> dict[str, str]:
    """Each image's label file."""
    file_index, label_of, strays = builder.file_index, dict[str, str](), []
    for file in file_index.with_suffix("txt"):
        if (image := file_index.images.find(name_of(file), file)) is None:
            strays.append(file)
        elif (other := label_of.setdefault(image, file)) != file:
            ours, theirs = (text.peek(file_index.full_path(one)).split() for one in (file, other))
            if ours != theirs:
                raise DatasetError(
                    f"{file_index.full_path(other)} and {file} both label {image}. Remove one."
                )
    for file in strays:
        if (
            _ROW.match(text.peek(file_index.full_path(file)))
            and name_of(file).lower() != "classes.txt"
        ):
            builder.findings.add("missing-image", file_index.full_path(file))
    return label_of


def _read_labels(builder: IndexBuilder, image: int, config: Config) -> None:
    lines = text.read_lines(builder.where(image), builder.options.encoding)
    if len(lines) > MAX_BOXES:
        raise DatasetError(too_many_boxes(builder.where(image)))
    for line, row in lines:
        try:
            name, corners = _parse_row(row.partition("#")[0], config)
        except ValueError as error:
            raise DatasetError(f"{builder.where(image, line)}: {row[:80]!r} {error}") from None
        builder.add_box(image, name, corners, line)


def _parse_row(row: str, config: Config) -> tuple[str, tuple[float, ...]]:
    cells = row.replace(";", " ").split()
    cells = [cell.rstrip(",") for cell in cells] if len(cells) >= 5 else row.split(",")
    try:
        number, *values = map(parse_number, cells)
    except ValueError:
        number, values = 0, []
    is_box = len(values) in (4, 5) or (config.has_keypoints and len(values) > 4)
    if not is_box and (len(values) < 6 or len(values) % 2):
        raise ValueError("is not a class followed by x, y, width and height, or by a polygon.")
    if not number.is_integer() or not 0 <= number < MAX_CLASSES:
        raise ValueError(f"does not start with a class number from 0 to {MAX_CLASSES - 1:,}.")
    if config.names and number not in config.names:
        raise ValueError(
            f"has the class {number:.0f}, and {config.source} names classes up to "
            f"{max(config.names)}. Add its name, or correct the row."
        )
    values = values[:4] if is_box else values  # a score, a track or keypoints may follow a box
    if max(values) > _FAR_OUTSIDE:
        raise ValueError("is not in 0..1. Divide the coordinates by the image's width and height.")
    name = config.names.get(int(number), str(int(number)))
    if is_box:
        x, y, w, h = values
        return name, (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
    xs, ys = values[0::2], values[1::2]
    return name, (min(xs), min(ys), max(xs), max(ys))


FORMAT = FileFormat("yolo", ("yaml", "yml"), find, read, described_from_above=True)
