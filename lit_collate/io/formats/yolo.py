"""YOLO: one text file per image, with a class number and a box in 0..1 on each line."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from lit_collate.io import text
from lit_collate.io.formats import unsupported, yolo_writer
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.class_numbers import names_of_numbers
from lit_collate.io.formats.yolo_config import Config, Split, read_config, yaml_files
from lit_collate.io.formats.yolo_rows import RowReader, parse_row
from lit_collate.io.index.builder import (
    FILES_LEFT_OUT,
    MAX_BOXES,
    MISSING_IMAGES,
    PASSED_OVER,
    ImageRecord,
    IndexBuilder,
    too_many_boxes,
)
from lit_collate.io.index.findings import DUPLICATE_BOX, Finding
from lit_collate.io.locate.file_index import UNREADABLE_DATASET, FileIndex
from lit_collate.io.locate.path_resolver import (
    AmbiguousNameError,
    Pairing,
    find_misplaced,
    own_folders,
)
from lit_collate.io.locate.paths import IMAGE_FOLDERS, folder_of, name_of, stem_of
from lit_collate.io.split_names import role_of, split_of_folder
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.problems import DatasetError, plural

_ROW = re.compile(r"\s*\d+(\.0*)?[\s,;]+[-+.\d]")

MISSING_LABEL_FILES = Finding.with_own_code(
    "missing-label-file",
    "Images with no label file, read as having no objects",
    "Label the images, or give an empty label file to those that have no objects.",
    shown=0,
)
REPEATED_ROWS = Finding(DUPLICATE_BOX, "Repeated YOLO rows that were removed", shown=0)


@dataclass
class LabelFiles:
    of_image: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """The message for each image whose label file is ambiguous."""
    splits: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each image in a folder that is linked to, the splits that have a label file for it."""


def _pair_labels(builder: IndexBuilder) -> LabelFiles:
    """Find the label file of each image."""
    file_index, labels = builder.file_index, LabelFiles()
    found: dict[str, str | None] = {}
    for file in file_index.with_suffix("txt"):
        try:
            found[file] = file_index.find_image(name_of(file), file)
        except AmbiguousNameError as error:
            found[file] = None
            if folder_of(error.paths[0]) == folder_of(error.paths[1]):
                labels.faults |= dict.fromkeys(error.paths, error.reason)
                labels.of_image |= dict.fromkeys(error.paths, file)
                del found[file]
    pairings = {f: Pairing(folder_of(f), "", folder_of(path)) for f, path in found.items() if path}
    elsewhere = _folders_of_other_labels(set(pairings.values()), file_index.links)
    others = {pairings[file].near: file for file in pairings if pairings[file] in elsewhere}
    for folder, file in others.items():
        if unsupported.text_format(file_index.peek(file)):
            continue  # the annotations from which the set was converted
        path = file_index.full_path(folder)
        builder.findings.add(PASSED_OVER, f"{path}, whose images have their own folder of labels")
    kept = [pairing for pairing in pairings.values() if pairing not in elsewhere]
    misplaced = find_misplaced(kept, file_index.images.paths)
    linked = _linked_folders(file_index)
    for file, image in found.items():
        if pairings.get(file) in elsewhere:
            continue
        if image is not None and pairings[file] not in misplaced:
            _claim(builder, labels, image, file)
            if image.startswith(linked) and (split := split_of_folder(folder_of(file))):
                labels.splits[image].add(split)
        elif name_of(file).lower() != "classes.txt" and _ROW.match(file_index.peek(file)):
            builder.findings.add(MISSING_IMAGES, file_index.full_path(file))
    return labels


def _linked_folders(file_index: FileIndex) -> tuple[str, ...]:
    """List the folders to which a link like ``images/val`` leads, each ending in a slash."""
    return tuple(f"{target}/" for link, target in file_index.links.items() if split_of_folder(link))


def _folders_of_other_labels(pairings: set[Pairing], links: dict[str, str]) -> set[Pairing]:
    """Find backups and predictions: label files outside a ``labels`` that mirrors ``images``."""

    def is_mirror(pairing: Pairing) -> bool:
        found = f"{pairing.found}/"
        aliases = (
            link + found[len(to) :] for link, to in links.items() if found.startswith(f"{to}/")
        )
        return any(
            f"/{pairing.near}/" == "/labels/".join(f"/{folder}".rsplit("/images/", 1))
            for folder in (found, *aliases)
            if "/images/" in f"/{folder}"
        )

    mirrors = set(filter(is_mirror, pairings))
    served, own = {one.found for one in mirrors}, {one.near for one in mirrors}
    elsewhere = (one for one in pairings if one.near != one.found and one.near not in own)
    return {one for one in elsewhere if one.found in served}


def _claim(builder: IndexBuilder, labels: LabelFiles, image: str, file: str) -> None:
    """Give an image its label file. Of two, one in another format is a leftover, and loses."""
    if (other := labels.of_image.setdefault(image, file)) == file:
        return
    ours, theirs = map(builder.file_index.peek, (file, other))
    if ours.split() == theirs.split() or unsupported.text_format(ours):
        return
    if unsupported.text_format(theirs):
        labels.of_image[image] = file
    else:
        path = builder.full_path(other)
        labels.faults[image] = f"{path} and {file} both label {image}. Remove one."


def find(file_index: FileIndex) -> list[str]:
    """Find the YAML that describes the dataset, or else one label file to show the format."""
    paired = [file for file in file_index.with_suffix("txt") if file in file_index.images]
    if not paired and file_index.with_suffix("csv"):
        return []
    if configs := yaml_files(file_index):
        return configs
    for file in paired:
        head = file_index.peek(file)
        if ("labels" in file.lower() or _ROW.match(head)) and not unsupported.text_format(head):
            return [file]
    return []


def read(builder: IndexBuilder, files: list[str]) -> None:
    config = read_config(builder, files)
    labels = _pair_labels(builder)
    if not labels.of_image:
        raise UNREADABLE_DATASET.exception(
            f"{builder.file_index.root} has no YOLO label file that is named after an image. "
            "Pass the folder that holds both the images and the labels, or pass images=."
        )
    used = _class_numbers(builder, labels.of_image.values())
    if (names := names_of_numbers(builder.options, config.names, used)) != config.names:
        config.source, config.names = "classes=", names

    members = _members(builder, config, labels)
    rows = RowReader(builder, config.keypoint_values, config.values_per_keypoint)
    with_labels = {name for path in labels.of_image for _, name in members.get(path, ())}
    unlabelled, empty = [], 0
    for path, splits in members.items():
        is_labelled = not splits or any(name in with_labels for _, name in splits)
        if not is_labelled and splits[0][1] in ("train", "trainval", "val"):
            builder.refuse_unannotated_split(splits[0][1], folder_of(path))
            continue
        record = ImageRecord(stem_of(path), labels.of_image.get(path, path), path, normalised=True)
        image = builder.add_image(record)
        for split in splits:
            is_stated = split in config.splits
            (builder.stated_splits[split] if is_stated else builder.splits[split[1]]).append(image)
        if path in labels.faults:
            builder.add_fault(image, labels.faults[path])
        elif path in labels.of_image:
            with builder.reading(image):
                empty += not _read_labels(builder, image, config, rows)
        elif not is_labelled:
            record.labelled = False
        else:
            unlabelled.append(image)
    rows.finish()
    _replace_missing_splits(builder, config)
    for image in unlabelled:
        beside = f", while {plural(empty, 'other')} have an empty one" if empty else ""
        builder.findings.add(MISSING_LABEL_FILES, builder.where(image) + beside, image)

    highest = -1 if config.names else max(map(int, builder.names), default=-1)
    names = config.names or {number: str(number) for number in range(highest + 1)}
    builder.ordered = True
    for number, name in names.items():
        builder.categories.setdefault(name, number)


def _replace_missing_splits(builder: IndexBuilder, config: Config) -> None:
    """Use the folder that is named like a split, if the YAML's path for it does not exist."""
    for split in list(builder.split_faults):
        if builder.splits.get(split) and (None, split) not in config.splits:
            del builder.split_faults[split]


def _class_numbers(builder: IndexBuilder, files: Iterable[str]) -> Iterator[int]:
    for file in files:
        with suppress(DatasetError):  # it is reported when the file is read
            yield from map(int, re.findall(r"(?m)^[ \t]*(\d{1,9})\b", builder.read_text(file)))


def _members(builder: IndexBuilder, config: Config, labels: LabelFiles) -> dict[str, list[Split]]:
    """List the dataset's images with their splits. One with no label file is background."""
    members: dict[str, list[Split]] = {}
    for split, paths in config.splits.items():
        for path in paths:
            members.setdefault(path, []).append(split)
    homes, listed = set(map(folder_of, labels.of_image)), set(map(folder_of, members))
    unlisted = homes - listed
    named_places = set(map(own_folders, listed))
    beside_splits = {own_folders(folder) for folder in listed if split_of_folder(folder)}
    roles = {role_of(name) for _, name in config.splits}
    for path in builder.file_index.images.paths:
        if path in members:
            continue
        folder, label = folder_of(path), labels.of_image.get(path)
        named = split_of_folder(folder) or split_of_folder(folder_of(label or ""))
        own: list[Split] = [("", named)] if named and named not in roles else []
        among_labelled = folder in homes or (own and IMAGE_FOLDERS & set(folder.lower().split("/")))
        place = own_folders(folder)
        is_beside = place and place[:-1] in beside_splits and (not named or role_of(place[-1]))
        if is_beside and folder in unlisted:
            members[path] = []  # such as images/dev, which gets its split by its name
        elif config.splits_are_stated and not (own and place in named_places):
            if label is not None:
                builder.unnamed_folders.add(folder)
        elif label is not None or (among_labelled and (own or not config.splits)):
            members[path] = own
    if len(set().union(*labels.splits.values())) > 1:  # splits share a folder of images
        linked = _linked_folders(builder.file_index)
        members = {path: splits for path, splits in members.items() if not path.startswith(linked)}
        members |= {path: [("", s) for s in sorted(own)] for path, own in labels.splits.items()}
    for folder in sorted(builder.unnamed_folders):
        path = builder.full_path(folder)
        builder.findings.add(
            FILES_LEFT_OUT, f"labelled images in {path}, which the YAML does not name"
        )
    return {path: members[path] for path in sorted(members.keys() - builder.file_index.copies)}


def _read_labels(builder: IndexBuilder, image: int, config: Config, rows: RowReader) -> int:
    """Add one file's boxes, and return their number."""
    content = builder.read_text(builder.records[image].source)
    if text.has_more_lines(content, MAX_BOXES):
        raise too_many_boxes(builder.where(image))
    lines, seen = text.numbered_lines(content), set()
    for line, row in lines:
        try:
            number, values = parse_row(row)
            if (key := (number, *values)) in seen:
                builder.findings.add(REPEATED_ROWS, builder.where(image, line), image)
                continue
            seen.add(key)
            is_named = number in config.names or str(number) in (builder.options.rename or ())
            if config.names and not is_named:
                raise UNREADABLE_ANNOTATION.exception(
                    f"has the class {number}, and {config.source} names classes up to "
                    f"{max(config.names)}. Add its name there or in rename=, or correct the row."
                )
            rows.add(image, config.names.get(number, str(number)), values, line)
        except DatasetError as error:
            message = f"{builder.where(image, line)}: {row[:80]!r} {error.reason}"
            if other := unsupported.text_format(content):
                message = unsupported.among_yolo_files(other, builder.where(image))
            raise UNREADABLE_ANNOTATION.exception(message) from None
    return len(lines)


FORMAT = FileFormat(
    "yolo",
    ("yaml", "yml"),
    find,
    read,
    described_from_above=True,
    has_stem_ids=True,
    box_format=None,
    writer=yolo_writer.WRITER,
)
