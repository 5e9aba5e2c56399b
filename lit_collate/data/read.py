"""Opening a data set: which format it is in, and which of its images make a split."""

import logging
import os
import warnings
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from lit_collate.core.errors import DatasetError, DataWarning, plural
from lit_collate.data.assemble import assemble
from lit_collate.data.dataset import DetectionDataset
from lit_collate.data.draft import Draft, Entry
from lit_collate.data.images import decode
from lit_collate.data.index import Index
from lit_collate.data.options import ReadOptions
from lit_collate.data.parallel import in_threads
from lit_collate.data.readers import coco, csv, voc, yolo
from lit_collate.data.splits import VAL_SHARE, canonical
from lit_collate.data.tree import (
    ANNOTATION_FOLDERS,
    IMAGE_SUFFIXES,
    Tree,
    as_posix,
    folder_of,
    stem_of,
)

PathLike = str | os.PathLike[str]
_READERS: dict[str, ModuleType] = {"voc": voc, "coco": coco, "yolo": yolo, "csv": csv}
"""In the order that decides, when a folder holds several formats."""
_BY_SUFFIX = {
    "xml": "voc",
    "json": "coco",
    "yaml": "yolo",
    "yml": "yolo",
    "csv": "csv",
    "tsv": "csv",
}

log = logging.getLogger("lit_collate")


class NoAnnotationsError(DatasetError):
    """A folder holds no annotations in any format; it may still hold images to predict on."""


def read_dataset(
    path: PathLike,
    split: str | None = None,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    *,
    origin: int | None = None,
    encoding: str | None = None,
    exif: str = "auto",
    on_bad_file: str = "raise",
    on_other_class: str = "raise",
    split_seed: int = 0,
) -> DetectionDataset:
    """Read the folder, or the annotation file, that a labelling tool wrote.

    Args:
        path: a folder or an annotation file.
        split: ``"train"``, ``"val"``, ``"trainval"`` or ``"test"``; None for every image once.
        format: ``"voc"``, ``"coco"``, ``"yolo"`` or ``"csv"``; found by looking if None.
        classes: the class names, in the order of the labels from 1.
        origin: the number of the first pixel. The default is 1 for VOC and 0 for the others.
        encoding: that of text files that are not in Unicode.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation; ``"auto"`` applies it unless the declared
            size shows that the labelling tool did not.
        on_bad_file: ``"raise"``, or ``"skip"`` to decode every image once and leave out, and
            count, whatever is damaged.
        on_other_class: ``"raise"`` or ``"drop"``, for boxes whose class is not in ``classes``.
        split_seed: picks the validation split where the data set has none.

    Example:
        >>> dataset = read_dataset("VOCdevkit/VOC2007", "trainval")  # doctest: +SKIP
        >>> image, target = dataset[0]  # doctest: +SKIP
    """
    options = ReadOptions(
        format, classes, origin, encoding, exif, on_bad_file, on_other_class, split_seed
    )
    return select(read_index(path, options), split, on_bad_file)


def read_index(path: PathLike, options: ReadOptions, within: Sequence[str] = ("",)) -> Index:
    """Every split's annotations, from the folders ``within`` the path."""
    path = _existing(path)
    one_file = not os.path.isdir(path)
    tree = _tree_around(os.path.dirname(path) if one_file else path, within)
    if one_file:
        format = options.format or _BY_SUFFIX.get(path.lower().rpartition(".")[2])
        if format is None:
            raise DatasetError(
                f"{path} is no XML, JSON, YAML or CSV file. Pass its folder instead."
            )
        format, files = format.lower(), [as_posix(os.path.relpath(path, tree.root))]
    else:
        format, files = _choose_format(tree, path, options.format)
    draft = Draft(tree, options, one_file)
    with np.errstate(all="ignore"):  # absurd numbers become infinite, which the box rules report
        _READERS[format].read(draft, files)
        if not one_file:
            _note_unannotated(draft)
        elif format == "coco":
            _allow_no_images(draft)
        return assemble(draft, format)


def read_images(path: PathLike, options: ReadOptions) -> Index:
    """An index of unlabelled images, to predict on. Each id is the path less its suffix."""
    path = _existing(path)
    tree = Tree(path) if os.path.isdir(path) else Tree(os.path.dirname(path), within=())
    files = tree.images.paths if os.path.isdir(path) else [os.path.basename(path)]
    if not files:
        raise DatasetError(f"{path} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    draft = Draft(tree, options)
    for file in files:
        draft.add_image(Entry(f"{folder_of(file)}/{stem_of(file)}".lstrip("/"), file, file))
    return assemble(draft, "images", labelled=False)


def select(index: Index, split: str | None, on_bad_file: str = "raise") -> DetectionDataset:
    """One split as a data set. Its faults raise or are skipped, and its findings warn, once."""
    rows = _rows_of(index, split)
    faults = {row: index.faults[row][1] for row in rows[np.isin(rows, list(index.faults))].tolist()}
    if on_bad_file == "skip":
        sound = [row for row in rows.tolist() if row not in faults]
        errors = in_threads(lambda row: _decoding_error(index, row), sound, "Checking images")
        faults |= {row: error for error, row in zip(errors, sound) if error}
    skipped = list(faults.values())
    if skipped and (on_bad_file == "raise" or len(skipped) == len(rows)):
        more = f" It is one of {len(skipped):,} files at fault." if len(skipped) > 1 else ""
        option = ' Pass on_bad_file="skip" to leave such files out.' * (len(skipped) < len(rows))
        raise DatasetError(f"{skipped[0]}{more}{option}")
    rows = rows[~np.isin(rows, list(faults))]
    lines = [f"{plural(len(skipped), 'file')} skipped, e.g. {skipped[0]}"] if skipped else []
    if lines := lines + index.findings.of(rows).summary():
        found = "".join(f"\n  - {line}" for line in lines)
        message = f"While reading {index.root}:{found}\n`lit-collate check` lists more."
        warnings.warn(message, DataWarning, stacklevel=3)
    return DetectionDataset(index, rows, skipped)


def _existing(path: PathLike) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise DatasetError(f"{path} does not exist. Pass a data set's folder or annotation file.")
    return path


def _tree_around(folder: str, within: Sequence[str]) -> Tree:
    """The folder's tree; that of its parent if it is only the annotations' half of a data set."""
    tree = Tree(folder, within)
    if not tree.images.paths and os.path.basename(folder).lower() in ANNOTATION_FOLDERS:
        return Tree(os.path.dirname(folder))
    return tree


def _choose_format(tree: Tree, path: str, asked: str | None) -> tuple[str, list[str]]:
    names = [asked.lower()] if asked else list(_READERS)
    inside = os.path.join(path, "")
    found = {}
    for name in names:
        files = [
            f
            for f in _READERS[name].find(tree)
            if name == "yolo" or tree.full(f).startswith(inside)
        ]
        found.update({name: files} if files else {})
    if not found:
        raise NoAnnotationsError(
            f"{path} holds {plural(len(tree.images.paths), 'image')} and no "
            f"{' or '.join(map(str.upper, names))} annotations. Pass the folder "
            "that holds both the images and their annotations, unpacked."
        )
    chosen, *others = found
    if others:
        options = " or ".join(f'format="{name}"' for name in others)
        log.warning(
            "%s holds several formats: reading %s. Or pass %s.", path, chosen.upper(), options
        )
    return chosen, found[chosen]


def _note_unannotated(draft: Draft) -> None:
    used = {entry.path for entry in draft.entries if entry.path}
    unused = [path for path in draft.tree.images.paths if path not in used]
    homes = set(map(folder_of, used)) if unused else set()
    for path in unused:
        if folder_of(path) in homes:
            draft.findings.add("missing-annotation", draft.tree.full(path))


def _allow_no_images(draft: Draft) -> None:
    """A COCO file with none of its images still serves as ground truth; ``ds[i]`` then raises."""
    if draft.entries and all(entry.path is None and entry.declared for entry in draft.entries):
        for row, (code, message) in list(draft.faults.items()):
            if code == "missing-image":
                draft.findings.add(code, message)
                del draft.faults[row]


def _rows_of(index: Index, split: str | None) -> np.ndarray:
    if not len(index):
        raise DatasetError(f"The annotations in {index.root} name no images. Export them again.")
    if split is None:
        return np.arange(len(index))
    if (name := canonical(split)) not in index.splits:
        raise DatasetError(
            f"{index.root} has no split {split!r}. "
            f"It has {', '.join(sorted(index.splits))}; split=None reads every image."
        )
    if index.made_val and name == "train":
        log.warning(
            "%s has no validation split: %s (about %d%%) are set aside as one, by their names. "
            'split="trainval" reads both parts.',
            *(index.root, plural(len(index.splits["val"]), "image"), VAL_SHARE * 100),
        )
    return index.splits[name]


def _decoding_error(index: Index, row: int) -> str | None:
    try:
        decode(index.path(row), index.exif, index.size(row))
    except DatasetError as error:
        return str(error)
    return None
