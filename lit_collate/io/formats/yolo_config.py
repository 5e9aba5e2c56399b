"""A YOLO dataset's YAML and list files, which give its class names and its splits."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeGuard

import yaml

from lit_collate.io import text
from lit_collate.io.dataset import MISSING_SPLIT
from lit_collate.io.dependencies import WORKING_FOLDER, watch
from lit_collate.io.formats.split_lists import name_of_list, split_lists
from lit_collate.io.index.builder import (
    FILES_LEFT_OUT,
    MAX_CLASSES,
    MISSING_IMAGES,
    IndexBuilder,
    too_many_classes,
)
from lit_collate.io.index.shapes import MAX_KEYPOINTS
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.path_resolver import AmbiguousNameError, Pairing, find_misplaced
from lit_collate.io.locate.paths import as_posix, folder_of, name_of
from lit_collate.io.split_names import (
    STANDARD_SPLITS,
    canonical_split,
    is_other_split,
    role_of,
    split_name,
    split_of_folder,
)
from lit_collate.io.text import MAX_DEPTH, MAX_YAML_BYTES, UNREADABLE_ANNOTATION
from lit_collate.problems import DatasetError

_ROBOFLOW_FOLDER = re.compile(r"(.*/)?(train|valid|test)/images/?")
_NAME_LISTS = ("classes.txt", "_darknet.labels", "labels.txt", "names.txt")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NAMES_KEY = re.compile(
    r"""(^|[{,])\s{0,9}["']?(names|nc)["']?\s{0,9}:""", re.IGNORECASE | re.MULTILINE
)

_MAX_PARTS = 32

Split = tuple[str | None, str]
"""A split's list file and its name. The file is None for a YAML's key, and empty for a folder."""


@dataclass
class Config:
    source: str = ""
    """The file that names the classes."""
    names: dict[int, str] = field(default_factory=dict)
    splits: dict[Split, list[str]] = field(default_factory=dict)
    class_count: int = 0
    """A YAML's ``nc``, if it gives no names."""
    splits_are_stated: bool = False
    """Whether a YAML names them. Then nothing else belongs to the set."""
    keypoint_values: int | None = None
    """How many values ``kpt_shape`` puts after a box; 0 if it is not two numbers."""
    values_per_keypoint: int = 3


def yaml_files(file_index: FileIndex) -> list[str]:
    """List the topmost YAML files that describe data. ``data.yaml`` wins over other names."""
    files = [
        f for f in file_index.with_suffix("yaml", "yml") if _is_data_yaml(file_index.full_path(f))
    ]
    ranks = [(f.count("/"), not name_of(f).lower().startswith("data")) for f in files]
    best = min(ranks, default=None)
    return [file for file, rank in zip(files, ranks) if rank == best]


def _is_data_yaml(path: str) -> bool:
    if os.path.basename(path).lower() in ("data.yaml", "data.yml", "dataset.yaml"):
        return True
    head = text.peek(path)
    return _NAMES_KEY.search(head) is not None and "backbone:" not in head


def read_config(builder: IndexBuilder, files: list[str]) -> Config:
    file_index = builder.file_index
    configs = [_read_yaml(builder, file) for file in files if not file.lower().endswith(".txt")]
    if any((c.names, c.splits) != (configs[0].names, configs[0].splits) for c in configs):
        raise UNREADABLE_ANNOTATION.exception(
            f"{file_index.root} holds {configs[0].source} and {configs[-1].source}, which differ. "
            "Pass the one to use as the path."
        )
    config = configs[0] if configs else Config()
    if not config.names:
        config.source, config.names = _read_name_lists(builder)
    if len(config.names) < config.class_count:
        numbered = {number: str(number) for number in range(config.class_count)}
        config.source, config.names = config.source or files[0], numbered | config.names
    if not config.splits:
        for file in split_lists(file_index, file_index.with_suffix("txt")):
            config.splits[file, name_of_list(file)] = _listed_images(builder, file)
    return config


def _load(path: str, content: str) -> dict[str, object]:
    """Parse YAML with every value as text, so that a class ``no`` or ``007`` keeps its name."""
    try:
        _check_limits(path, content)
        document = yaml.load(content, _LOADER)
    except DatasetError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if "nesting depth" in str(error):  # libyaml looks ahead, and has a limit of its own
            raise text.nested_too_deeply(path) from None
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(document, dict):
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} has no keys. It should give names, train and val."
        )
    return {key.strip().lower(): value for key, value in document.items()}


def _check_limits(path: str, content: str) -> None:
    room = [1]  # how many more values each open list or mapping may hold
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.NodeEvent) and len(room) > 1:
            room[-1] -= 1
        if room[-1] < 0:
            raise too_many_classes(path)
        if isinstance(event, yaml.CollectionStartEvent):
            room.append(MAX_CLASSES * (2 if isinstance(event, yaml.MappingStartEvent) else 1))
        elif isinstance(event, yaml.CollectionEndEvent):
            room.pop()
        if len(room) > MAX_DEPTH + 1:
            raise text.nested_too_deeply(path)
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent) and (tag := event.tag):
            raise UNREADABLE_ANNOTATION.exception(
                f"{path} has the YAML tag {tag}, and tags are refused. Remove it."
            )


def _read_yaml(builder: IndexBuilder, file: str) -> Config:
    path = builder.full_path(file)
    document = _load(path, builder.read_text(file, MAX_YAML_BYTES))
    names = document.get("names") or []
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", key.strip()) and isinstance(name, str)
        for key, name in names.items()
    ):
        raise UNREADABLE_ANNOTATION.exception(
            f"{path}: names must be a list of names, or map numbers to names."
        )
    config = Config(file, dict(sorted((int(key), name) for key, name in names.items())))
    if "kpt_shape" in document:
        shape = re.findall(r"\d{1,9}", " ".join(filter(_is_set, _as_list(document["kpt_shape"]))))
        config.keypoint_values = int(shape[0]) * int(shape[1]) if len(shape) == 2 else 0
        if builder.options.keypoints:
            if (
                len(shape) != 2
                or shape[1] not in ("2", "3")
                or not 0 < int(shape[0]) <= MAX_KEYPOINTS
            ):
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path}: kpt_shape must be the number of keypoints, up to {MAX_KEYPOINTS:,}, "
                    "and then 2 or 3, as in [17, 3]."
                )
            config.values_per_keypoint = int(shape[1])
            _describe_keypoints(builder, document, path, int(shape[0]))
    if not config.names and isinstance(count := document.get("nc"), str) and count.isdecimal():
        if len(count) > 9 or int(count) > MAX_CLASSES:
            raise too_many_classes(path)
        config.class_count = int(count)
    base = document.get("path")
    for key, value in document.items():
        if role_of(split := split_name(key)) or is_other_split(split):
            _read_split(builder, config, split, value, base if _is_set(base) else "", file)
    config.splits_are_stated = bool(config.splits)
    for key, value in document.items() if config.splits else ():
        if _was_not_exported(builder.file_index, value):
            builder.split_faults.pop(canonical_split(key), None)
    return config


def _describe_keypoints(
    builder: IndexBuilder, document: dict[str, object], path: str, count: int
) -> None:
    """Read ``flip_idx``, and ``kpt_names`` if it gives every class the same names."""
    given = document.get("kpt_names")
    lists = list(given.values()) if isinstance(given, dict) else [given]
    names = [list(filter(_is_set, _as_list(one))) for one in lists]
    if names and all(one == names[0] and len(set(one)) == len(one) == count for one in names):
        builder.shapes.name_keypoints(names[0])
    mirrored = list(filter(_is_set, _as_list(document.get("flip_idx"))))
    if not mirrored or builder.options.flip_pairs is not None:
        return
    places = {str(place): place for place in range(count)}
    partners = {place: places.get(one.strip(), -1) for place, one in enumerate(mirrored)}
    if len(partners) != count or any(partners.get(b) != a for a, b in partners.items()):
        raise UNREADABLE_ANNOTATION.exception(
            f"{path}: flip_idx must give each of the {count} keypoints its partner in a mirror, as "
            "in [0, 2, 1]. Correct it, or pass flip_pairs=."
        )
    builder.shapes.flip_pairs = tuple((a, b) for a, b in partners.items() if a < b)


def _was_not_exported(file_index: FileIndex, place: object) -> bool:
    """Whether a split is one that Roboflow names in every YAML, and has no label files."""
    if not isinstance(place, str) or not _ROBOFLOW_FOLDER.fullmatch(as_posix(place)):
        return False
    exported = {split_of_folder(folder_of(file)) for file in file_index.with_suffix("txt")}
    return split_of_folder(as_posix(place)) not in exported


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _is_set(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.strip().lower() not in ("", "null", "none", "~")


def _read_split(
    builder: IndexBuilder, config: Config, split: str, value: object, base: str, file: str
) -> None:
    for place in filter(_is_set, _as_list(value)):
        try:
            if not (images := _images_at(builder, place, base, file)):
                raise MISSING_SPLIT.exception(
                    f"{builder.full_path(file)} gives {place!r} for {split}, and no "
                    "image is there. Correct that line or the YAML's path, or remove the line."
                )
            config.splits.setdefault((None, split), []).extend(images)
        except DatasetError as error:
            if (role := canonical_split(split)) in STANDARD_SPLITS or "/" in place:
                builder.split_faults[role] = error.reason  # a key like val_size names no split


def _read_name_lists(builder: IndexBuilder) -> tuple[str, dict[int, str]]:
    """Read ``classes.txt`` or a file like it, with one class per line. Gives the file too."""
    file_index, found = builder.file_index, {}
    files = [
        f for f in file_index.with_suffix("txt", "labels") if name_of(f).lower() in _NAME_LISTS
    ]
    for file in (*files, *file_index.with_suffix("names")):
        content = builder.read_text(file)
        if text.has_more_lines(content, MAX_CLASSES):
            raise too_many_classes(file_index.full_path(file))
        found[file] = [name for _, name in text.numbered_lines(content)]
    source = max(found, key=lambda file: len(found[file]), default="")
    for file, names in found.items():
        if names != found[source][: len(names)]:
            if any(set(one) <= set(builder.options.classes or ()) for one in found.values() if one):
                return "", {}
            raise UNREADABLE_ANNOTATION.exception(
                f"{file_index.full_path(file)} and {file_index.full_path(source)} list different "
                "classes. Make them agree, or pass classes= in the order of the label files' "
                "numbers."
            )
    return source, dict(enumerate(found.get(source, [])))


def _images_at(builder: IndexBuilder, place: str, base: str, yaml_file: str) -> list[str]:
    """List the images of a split's folder or list file. ``base`` is the YAML's ``path``.

    The place is resolved as Ultralytics does. If it does not exist, its longest ending that exists
    beside the YAML is used.
    """
    file_index, place, base = builder.file_index, as_posix(place), as_posix(base)
    home = os.path.dirname(file_index.full_path(yaml_file))
    stated = next(filter(os.path.exists, map(watch, _as_stated(place, base, home))), None)
    nearby = next(filter(None, map(file_index.existing, _endings(place, base, home))), None)
    if stated is None or (nearby and os.path.isdir(watch(stated)) and not os.listdir(stated)):
        stated = nearby
    elif (
        nearby
        and not _is_within(stated, file_index.root)
        and not os.path.samefile(stated, watch(nearby))
    ):
        example = f"{nearby}, since {file_index.full_path(yaml_file)} names {stated}"
        builder.findings.add(FILES_LEFT_OUT, example)
    if stated is None:
        return []
    if os.path.isfile(watch(stated)):
        return _listed_images(builder, file_index.include_file(stated))
    folder = file_index.include(stated)
    images, separator, rest = f"/{as_posix(stated)}/".rpartition("/images/")
    if separator and os.path.isdir(labels := watch(f"{images[1:]}/labels/{rest}")):
        file_index.include(labels)
    return file_index.images_below(folder)


def _listed_images(builder: IndexBuilder, file: str) -> list[str]:
    file_index, path = builder.file_index, builder.full_path(file)
    entries = []
    for line, name in text.numbered_lines(builder.read_text(file)):
        try:
            image = file_index.find_image(name, file)
        except AmbiguousNameError:
            image = None
        pairing = Pairing("", folder_of(as_posix(name)), folder_of(image or ""))
        entries.append((line, name, image, pairing))
    found = (pairing for *_, image, pairing in entries if image)
    misplaced = find_misplaced(found, file_index.images.paths, is_list=True)
    images = []
    for line, name, image, pairing in entries:
        if image is None or pairing in misplaced:
            builder.findings.add(MISSING_IMAGES, f"{path}, line {line}: {name!r}")
        else:
            images.append(image)
    return images


def _as_stated(place: str, base: str, home: str) -> Iterator[str]:
    """Yield the paths that Ultralytics would try: from the YAML, and from the working folder."""
    roots = [os.path.join(home, base)]
    if base.strip("./") and not os.path.isabs(base):
        watch(WORKING_FOLDER)
        roots.append(os.path.abspath(base))
    for root in roots:
        if place.startswith("../"):
            yield os.path.normpath(os.path.join(root, place[3:]))
        yield os.path.normpath(os.path.join(root, place))


def _endings(place: str, base: str, home: str) -> Iterator[str]:
    parts = [part for part in f"{base}/{place}".split("/") if part not in ("", ".", "..")]
    own = len([part for part in place.split("/") if part not in ("", ".", "..")])
    for start in range(max(0, len(parts) - _MAX_PARTS), len(parts)):
        if start > len(parts) - own and split_of_folder(parts[start - 1]):
            return  # "images" alone, cut from "test/images", would be another split's
        yield os.path.join(home, *parts[start:])


def _is_within(path: str, folder: str) -> bool:
    return os.path.abspath(path).startswith(os.path.join(folder, ""))
