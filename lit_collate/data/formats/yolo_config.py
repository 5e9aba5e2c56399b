"""What a YOLO dataset says of itself: class names, and which images are in which split."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from lit_collate.core.errors import DatasetError
from lit_collate.data import text
from lit_collate.data.file_index import FileIndex
from lit_collate.data.index_builder import IndexBuilder
from lit_collate.data.limits import MAX_CLASSES, MAX_DEPTH, MAX_YAML_BYTES
from lit_collate.data.paths import as_posix, folder_of, name_of, stem_of
from lit_collate.data.splits import canonical_split

_SPLITS = ("train", "val", "trainval", "test")
_NAME_LISTS = ("classes.txt", "_darknet.labels", "labels.txt", "names.txt")
_NAMES_KEY = re.compile(
    r"""(^|[{,])\s{0,9}["']?(names|nc)["']?\s{0,9}:""", re.IGNORECASE | re.MULTILINE
)


@dataclass
class Config:
    source: str = ""
    """The file that names the classes."""
    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, list[str]] = field(default_factory=dict)
    has_keypoints: bool = False


def yaml_files(file_index: FileIndex) -> list[str]:
    """The topmost YAML files that describe data, ``data.yaml`` before any other name."""
    files = [
        f for f in file_index.with_suffix("yaml", "yml") if _is_data_yaml(file_index.full_path(f))
    ]
    ranks = [(f.count("/"), not name_of(f).lower().startswith("data")) for f in files]
    return [file for file, rank in zip(files, ranks) if rank == min(ranks)]


def _is_data_yaml(path: str) -> bool:
    if os.path.basename(path).lower() in ("data.yaml", "data.yml", "dataset.yaml"):
        return True
    head = text.peek(path)
    return _NAMES_KEY.search(head) is not None and "backbone:" not in head


def read_config(builder: IndexBuilder, files: list[str]) -> Config:
    file_index = builder.file_index
    configs = [_read_yaml(builder, file) for file in files if not file.lower().endswith(".txt")]
    if any((c.names, c.splits) != (configs[0].names, configs[0].splits) for c in configs):
        raise DatasetError(
            f"{file_index.root} holds {configs[0].source} and {configs[-1].source}, which differ. "
            "Pass the one to use as the path."
        )
    config = configs[0] if configs else Config()
    if not config.names:
        config.source, config.names = _read_name_lists(builder)
    if not config.splits:
        for file in file_index.with_suffix("txt"):
            if (
                split := canonical_split(stem_of(file))
            ) in _SPLITS and file not in file_index.images:
                config.splits.setdefault(split, []).extend(_listed_images(builder, file))
    return config


def _load(path: str, encoding: str | None) -> dict[str, Any]:
    """With BaseLoader every value stays text: a class called ``no`` or ``007`` keeps its name."""
    content = text.read_text(path, encoding, MAX_YAML_BYTES)
    try:
        depth = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                raise DatasetError(f"{path} is nested over the limit of {MAX_DEPTH} levels.")
            if tag := getattr(event, "tag", None):
                raise DatasetError(
                    f"{path} has the YAML tag {tag}, and tags are refused. Remove it."
                )
        document = yaml.load(content, yaml.BaseLoader)
    except DatasetError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DatasetError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise DatasetError(f"{path} has no keys. It should give names, train and val.")
    return {key.strip().lower(): value for key, value in document.items()}


def _read_yaml(builder: IndexBuilder, file: str) -> Config:
    path = builder.file_index.full_path(file)
    document = _load(path, builder.options.encoding)
    names = document.get("names") or []
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", key.strip()) and isinstance(name, str)
        for key, name in names.items()
    ):
        raise DatasetError(f"{path}: names must be a list of names, or map numbers to names.")
    config = Config(file, dict(sorted((int(key), name) for key, name in names.items())))
    config.has_keypoints = "kpt_shape" in document
    for key, value in document.items():
        if (split := canonical_split(key)) in _SPLITS:
            places = [
                p for p in (value if isinstance(value, list) else [value]) if isinstance(p, str)
            ]
            images = [image for place in places for image in _images_at(builder, place, file)]
            if images:
                config.splits[split] = images
    return config


def _images_at(builder: IndexBuilder, place: str, near: str) -> list[str]:
    """The images in a folder or a list file. A stale path is matched by its longest ending."""
    file_index, parts = (
        builder.file_index,
        [p for p in as_posix(place).split("/") if p not in ("", ".", "..")],
    )
    listed = place.strip().lower().endswith(".txt")
    paths = [
        file.lower()
        for file in (file_index.with_suffix("txt") if listed else file_index.images.paths)
    ]
    base = f"{folder_of(near)}/".lstrip("/").lower()
    for start in range(max(0, len(parts) - 32), len(parts)):
        ending = "/".join(parts[start:]).lower()
        if start and canonical_split(parts[start - 1]) in _SPLITS:
            break  # "images" alone, cut from "test/images", would be another split's
        if listed and base + ending in paths:
            return _listed_images(
                builder, file_index.with_suffix("txt")[paths.index(base + ending)]
            )
        prefix = f"{base}{ending}/"
        if not listed and (
            found := [i for i, p in zip(file_index.images.paths, paths) if p.startswith(prefix)]
        ):
            return found
    return []


def _listed_images(builder: IndexBuilder, file: str) -> list[str]:
    images = []
    for line, name in text.read_lines(builder.file_index.full_path(file), builder.options.encoding):
        if image := builder.file_index.find_image(name, file):
            images.append(image)
        else:
            builder.findings.add(
                "missing-image", f"{builder.file_index.full_path(file)}, line {line}: {name!r}"
            )
    return images


def _read_name_lists(builder: IndexBuilder) -> tuple[str, dict[int, str]]:
    """``classes.txt`` and files like it, in which the line's number is the class."""
    file_index, found = builder.file_index, {}
    files = [
        f for f in file_index.with_suffix("txt", "labels") if name_of(f).lower() in _NAME_LISTS
    ]
    for file in (*files, *file_index.with_suffix("names")):
        lines = text.read_lines(file_index.full_path(file), builder.options.encoding)
        if len(lines) > MAX_CLASSES:
            raise DatasetError(
                f"{file_index.full_path(file)} is over the limit of {MAX_CLASSES:,} classes."
            )
        found[file] = [name for _, name in lines]
    source = max(found, key=lambda file: len(found[file]), default="")
    for file, names in found.items():
        if names != found[source][: len(names)] and builder.options.classes is None:
            raise DatasetError(
                f"{file_index.full_path(file)} and {file_index.full_path(source)} list different "
                "classes. Make them agree, or pass classes= in the order of the label files' "
                "numbers."
            )
        if names != found[source][: len(names)]:
            return "", {}
    return source, dict(enumerate(found.get(source, [])))
