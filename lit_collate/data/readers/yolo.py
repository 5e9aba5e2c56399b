"""YOLO: one text file an image, with a class number and a box in 0..1 on each line."""

import re
from itertools import islice

from lit_collate.core.errors import DatasetError
from lit_collate.data import text
from lit_collate.data.draft import Draft, Entry
from lit_collate.data.limits import MAX_BOXES, MAX_CLASSES, too_many_boxes
from lit_collate.data.readers.yolo_config import Config, read_config, yaml_files
from lit_collate.data.splits import split_of_folder
from lit_collate.data.tree import IMAGE_FOLDERS, Tree, folder_of, name_of, stem_of

_ROW = re.compile(r"\s*\d+(\.0*)?[\s,;]+[-+.\d]")
_FAR_OUTSIDE = 2.0
"""A value over this is no share of the image that pokes out a little: it is in pixels."""


def find(tree: Tree) -> list[str]:
    """The YAML that describes the set, or else one label file as evidence."""
    paired = [file for file in tree.files("txt") if file in tree.images]
    if not paired and tree.files("csv"):
        return []
    labels = (f for f in paired if "labels" in f.lower() or _ROW.match(text.peek(tree.full(f))))
    return yaml_files(tree) or list(islice(labels, 1))


def read(draft: Draft, files: list[str]) -> None:
    config = read_config(draft, files)
    given = draft.options.names
    if given and (
        not config.names
        or (len(given) == len(config.names) and set(given).isdisjoint(config.names.values()))
    ):
        config.source, config.names = "classes=", dict(enumerate(given))

    label_of = _pair_labels(draft)
    if not label_of:
        raise DatasetError(
            f"{draft.tree.root} has no YOLO label file that is named after an image. "
            "Pass the folder that holds both the images and the labels."
        )
    for path, splits in _members(draft.tree, config, label_of).items():
        image = draft.add_image(
            Entry(stem_of(path), label_of.get(path, path), path, normalised=True)
        )
        for split in splits:
            draft.splits[split].append(image)
        if path in label_of:
            with draft.reading(image):
                _read_labels(draft, image, config)

    highest = -1 if config.names else max(map(int, draft.names), default=-1)
    names = config.names or {number: str(number) for number in range(highest + 1)}
    draft.ordered = True
    for number, name in names.items():
        draft.categories.setdefault(name, number)


def _members(tree: Tree, config: Config, label_of: dict[str, str]) -> dict[str, list[str]]:
    """The set's images with their splits. One with no label file is background."""
    members: dict[str, list[str]] = {}
    for split, paths in config.splits.items():
        for path in paths:
            members.setdefault(path, []).append(split)
    homes = set(map(folder_of, label_of))
    for path in tree.images.paths:
        folder = folder_of(path)
        named = split_of_folder(folder)
        own = [named] if named and named not in config.splits else []
        among_labelled = folder in homes or (own and IMAGE_FOLDERS & set(folder.lower().split("/")))
        if path in label_of or (among_labelled and (own or not config.splits)):
            members.setdefault(path, own)
    return dict(sorted(members.items()))


def _pair_labels(draft: Draft) -> dict[str, str]:
    """Each image's label file."""
    tree, label_of, strays = draft.tree, dict[str, str](), []
    for file in tree.files("txt"):
        if (image := tree.images.find(name_of(file), file)) is None:
            strays.append(file)
        elif (other := label_of.setdefault(image, file)) != file:
            ours, theirs = (text.peek(tree.full(one)).split() for one in (file, other))
            if ours != theirs:
                raise DatasetError(f"{tree.full(other)} and {file} both label {image}. Remove one.")
    for file in strays:
        if _ROW.match(text.peek(tree.full(file))) and name_of(file).lower() != "classes.txt":
            draft.findings.add("missing-image", tree.full(file))
    return label_of


def _read_labels(draft: Draft, image: int, config: Config) -> None:
    lines = text.read_lines(draft.where(image), draft.options.encoding)
    if len(lines) > MAX_BOXES:
        raise DatasetError(too_many_boxes(draft.where(image)))
    for line, row in lines:
        try:
            name, corners = _parse_row(row.partition("#")[0], config)
        except ValueError as error:
            raise DatasetError(f"{draft.where(image, line)}: {row[:80]!r} {error}") from None
        draft.add_box(image, name, corners, line)


def _parse_row(row: str, config: Config) -> tuple[str, tuple[float, ...]]:
    cells = row.replace(";", " ").split()
    cells = [cell.rstrip(",") for cell in cells] if len(cells) >= 5 else row.split(",")
    try:
        number, *values = map(text.number, cells)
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
