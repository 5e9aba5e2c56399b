"""Which label file belongs to which image."""

import re
from dataclasses import dataclass, field

from lit_collate.io import text
from lit_collate.io.formats import unread
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.named_folders import Pairing, find_misplaced
from lit_collate.io.locate.path_resolver import AmbiguousNameError
from lit_collate.io.locate.paths import folder_of, name_of

_ROW = re.compile(r"\s*\d+(\.0*)?[\s,;]+[-+.\d]")


@dataclass
class LabelFiles:
    of_image: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """By image."""
    copies: set[str] = field(default_factory=set)
    """Images that are there a second time, under another suffix."""


def looks_like_labels(head: str) -> bool:
    return _ROW.match(head) is not None


def pair_labels(builder: IndexBuilder) -> LabelFiles:
    file_index, labels = builder.file_index, LabelFiles()
    found: dict[str, str | None] = {}
    for file in file_index.with_suffix("txt"):
        try:
            found[file] = file_index.find_image(name_of(file), file)
        except AmbiguousNameError as error:
            found[file] = None
            if folder_of(error.paths[0]) == folder_of(error.paths[1]):
                labels.faults |= dict.fromkeys(error.paths, str(error))
                labels.of_image |= dict.fromkeys(error.paths, file)
                del found[file]
    labels.copies = set(file_index.copies)
    pairings = {f: Pairing(folder_of(f), "", folder_of(path)) for f, path in found.items() if path}
    elsewhere = _folders_of_other_labels(set(pairings.values()))
    others = {pairings[file].near: file for file in pairings if pairings[file] in elsewhere}
    for folder, file in others.items():
        if unread.text_format(_head(builder, file)):
            continue  # the annotations from which the set was converted
        path = file_index.full_path(folder)
        builder.findings.add("left-out", f"{path}, whose images have their own folder of labels")
    kept = [pairing for pairing in pairings.values() if pairing not in elsewhere]
    misplaced = find_misplaced(kept, file_index.images.paths)
    for file, image in found.items():
        if pairings.get(file) in elsewhere:
            continue
        if image is not None and pairings[file] not in misplaced:
            _claim(builder, labels, image, file)
        elif name_of(file).lower() != "classes.txt" and looks_like_labels(_head(builder, file)):
            builder.findings.add("missing-image", file_index.full_path(file))
    return labels


def _folders_of_other_labels(pairings: set[Pairing]) -> set[Pairing]:
    """Where ``labels`` mirrors ``images``, files in any other folder are backups or predictions."""

    def is_mirror(pairing: Pairing) -> bool:
        before, separator, after = f"/{pairing.found}/".rpartition("/images/")
        return bool(separator) and f"/{pairing.near}/" == f"{before}/labels/{after}"

    mirrors = set(filter(is_mirror, pairings))
    served, own = {one.found for one in mirrors}, {one.near for one in mirrors}
    elsewhere = (one for one in pairings if one.near != one.found and one.near not in own)
    return {one for one in elsewhere if one.found in served}


def _claim(builder: IndexBuilder, labels: LabelFiles, image: str, file: str) -> None:
    """A dataset that was converted may still hold its first annotations."""
    if (other := labels.of_image.setdefault(image, file)) == file:
        return
    ours, theirs = _head(builder, file), _head(builder, other)
    if ours.split() == theirs.split() or unread.text_format(ours):
        return
    if unread.text_format(theirs):
        labels.of_image[image] = file
    else:
        path = builder.file_index.full_path(other)
        labels.faults[image] = f"{path} and {file} both label {image}. Remove one."


def _head(builder: IndexBuilder, file: str) -> str:
    return text.peek(builder.file_index.full_path(file))
