"""Finding the folders and the list files that a YOLO YAML names."""

import os
from collections.abc import Iterator

from lit_collate.io import text
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.named_folders import Pairing, find_misplaced
from lit_collate.io.locate.path_resolver import AmbiguousNameError
from lit_collate.io.locate.paths import as_posix, folder_of
from lit_collate.io.splits import split_of_folder

_MAX_PARTS = 32


def images_at(builder: IndexBuilder, place: str, base: str, yaml_file: str) -> list[str]:
    """The images of a split's folder or list file. ``base`` is the YAML's ``path``.

    The place is looked for as Ultralytics does. One that has gone stale is matched by its longest
    ending to what lies beside the YAML.
    """
    file_index, place, base = builder.file_index, as_posix(place), as_posix(base)
    home = os.path.dirname(file_index.full_path(yaml_file))
    stated = next(filter(os.path.exists, _as_stated(place, base, home)), None)
    nearby = next(filter(None, map(file_index.existing, _endings(place, base, home))), None)
    if stated is None or (nearby and not _holds_files(stated)):
        stated = nearby
    elif (
        nearby and not _is_within(stated, file_index.root) and not os.path.samefile(stated, nearby)
    ):
        builder.findings.add(
            "two-readings",
            f"{file_index.full_path(yaml_file)} names {stated}, which is read, and {nearby} lies "
            "beside it. Correct the YAML's path to read that",
        )
    if stated is None:
        return []
    if os.path.isfile(stated):
        return listed_images(builder, file_index.include_file(stated))
    folder = file_index.include(stated)
    images, separator, rest = f"/{as_posix(stated)}/".rpartition("/images/")
    if separator and os.path.isdir(labels := f"{images[1:]}/labels/{rest}"):
        file_index.include(labels)
    return file_index.images_below(folder)


def listed_images(builder: IndexBuilder, file: str) -> list[str]:
    file_index, path = builder.file_index, builder.file_index.full_path(file)
    lines, found = text.read_lines(path, builder.options.encoding), []
    for _, name in lines:
        try:
            found.append(file_index.find_image(name, file))
        except AmbiguousNameError:
            found.append(None)
    pairings = [
        Pairing("", folder_of(as_posix(name)), folder_of(image or ""))
        for (_, name), image in zip(lines, found)
    ]
    misplaced = find_misplaced(
        (one for one, image in zip(pairings, found) if image), file_index.images.paths, is_list=True
    )
    images = []
    for (line, name), image, pairing in zip(lines, found, pairings):
        if image is None or pairing in misplaced:
            builder.findings.add("missing-image", f"{path}, line {line}: {name!r}")
        else:
            images.append(image)
    return images


def _as_stated(place: str, base: str, home: str) -> Iterator[str]:
    """``path`` starts at the YAML or at the working folder. Roboflow's ``../`` means nothing."""
    roots = [os.path.join(home, base)]
    if base.strip("./"):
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


def _holds_files(path: str) -> bool:
    return os.path.isfile(path) or bool(os.listdir(path))


def _is_within(path: str, folder: str) -> bool:
    return os.path.abspath(path).startswith(os.path.join(folder, ""))
