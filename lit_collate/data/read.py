"""Opening a dataset: which format it is in, and which of its images make a split."""

import logging
import os
import warnings
from collections.abc import Sequence

import numpy as np

from lit_collate.core.errors import DatasetError, DataWarning
from lit_collate.core.types import ExifRule
from lit_collate.core.wording import plural
from lit_collate.data.build_index import build_index
from lit_collate.data.dataset import DetectionDataset
from lit_collate.data.file_index import FileIndex
from lit_collate.data.formats import FORMATS
from lit_collate.data.formats.base import FileFormat
from lit_collate.data.index import Index
from lit_collate.data.index_builder import ImageRecord, IndexBuilder
from lit_collate.data.merge import merge_indexes
from lit_collate.data.options import OnBadFile, OnOtherClass, ReadOptions
from lit_collate.data.paths import ANNOTATION_FOLDERS, IMAGE_SUFFIXES, as_posix, folder_of, stem_of
from lit_collate.data.progress import map_with_progress
from lit_collate.data.splits import VAL_SHARE, canonical_split

PathLike = str | os.PathLike[str]

log = logging.getLogger("lit_collate")


class NoAnnotationsError(DatasetError):
    """A folder holds no annotations in any format; it may still hold images to predict on."""


def read_dataset(
    path: PathLike | Sequence[PathLike],
    split: str | None = None,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    *,
    origin: int | None = None,
    encoding: str | None = None,
    exif: ExifRule = "auto",
    on_bad_file: OnBadFile = "raise",
    on_other_class: OnOtherClass = "raise",
    split_seed: int = 0,
) -> DetectionDataset:
    """Read the folder, or the annotation file, that a labelling tool wrote.

    Args:
        path: a folder or an annotation file; or a list of them, whose classes are matched by name.
        split: ``"train"``, ``"val"``, ``"trainval"`` or ``"test"``; None for every labelled
            image once.
        format: ``"voc"``, ``"coco"``, ``"yolo"`` or ``"csv"``; found by looking if None.
        classes: the class names, in the order of the labels from 1.
        origin: the number of the first pixel. The default is 1 for VOC and 0 for the others.
        encoding: the encoding of text files that are not in Unicode.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation; ``"auto"`` applies it unless the declared
            size shows that the labelling tool did not.
        on_bad_file: ``"raise"``, or ``"skip"`` to decode every image once and leave out, and
            count, whatever is damaged.
        on_other_class: ``"raise"`` or ``"drop"``, for boxes whose class is not in ``classes``.
        split_seed: picks the validation split where the dataset has none.

    Example:
        >>> dataset = read_dataset("VOCdevkit/VOC2007", "trainval")  # doctest: +SKIP
        >>> image, target = dataset[0]  # doctest: +SKIP
    """
    options = ReadOptions(
        format, classes, origin, encoding, exif, on_bad_file, on_other_class, split_seed
    )
    return select_split(read_index(path, options), split, on_bad_file)


def read_index(
    path: PathLike | Sequence[PathLike], options: ReadOptions, within: Sequence[str] = ("",)
) -> Index:
    """Every split's annotations, from the folders ``within`` the path or within each path."""
    if isinstance(path, str | os.PathLike):
        return _read_one(path, options, within)
    indexes = [_read_one(one, options, within) for one in path]
    if not indexes:
        raise DatasetError("The list of paths is empty. Pass at least one dataset's folder.")
    for index in indexes:
        if index.made_val and len(indexes) > 1:
            _log_made_val(index)
    return indexes[0] if len(indexes) == 1 else merge_indexes(indexes)


def _read_one(path: PathLike, options: ReadOptions, within: Sequence[str]) -> Index:
    path = _existing(path)
    one_file = not os.path.isdir(path)
    file_index = _index_files(os.path.dirname(path) if one_file else path, within)
    if one_file:
        file_format = _format_of_file(path, options.format)
        files = [as_posix(os.path.relpath(path, file_index.root))]
    else:
        file_format, files = _format_of_folder(file_index, path, options.format)
    builder = IndexBuilder(file_index, options, one_file)
    with np.errstate(all="ignore"):  # absurd numbers become infinite, which the box rules report
        file_format.read(builder, files)
        if not one_file:
            _note_unannotated(builder)
        elif file_format.images_optional:
            _allow_no_images(builder)
        return build_index(builder, file_format.name)


def read_images(path: PathLike, options: ReadOptions) -> Index:
    """An index of unlabelled images, to predict on. Each id is the path without its suffix."""
    path = _existing(path)
    if os.path.isdir(path):
        file_index = FileIndex(path)
        files = file_index.images.paths
    else:
        file_index = FileIndex(os.path.dirname(path), within=())
        files = [os.path.basename(path)]
    if not files:
        raise DatasetError(f"{path} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    builder = IndexBuilder(file_index, options)
    for file in files:
        image_id = f"{folder_of(file)}/{stem_of(file)}".lstrip("/")
        builder.add_image(ImageRecord(image_id, file, file, labelled=False))
    return build_index(builder, "images")


def select_split(
    index: Index, split: str | None, on_bad_file: OnBadFile = "raise"
) -> DetectionDataset:
    """One split as a dataset. Its faults raise or are skipped, and its findings warn, once."""
    rows = _rows_of(index, split)
    faults = {row: index.faults[row] for row in rows[np.isin(rows, list(index.faults))].tolist()}
    if on_bad_file == "skip":
        faults |= _decoding_faults(index, [row for row in rows.tolist() if row not in faults])
    skipped = [message for _, message in faults.values()]
    if skipped and (on_bad_file == "raise" or len(skipped) == len(rows)):
        code, message = next(iter(faults.values()))
        if len(skipped) > 1:
            message += f" It is one of {len(skipped):,} files at fault."
        if len(skipped) < len(rows):
            message += ' Pass on_bad_file="skip" to leave such files out.'
        raise DatasetError(message, code=code)
    rows = rows[~np.isin(rows, list(faults))]
    lines = index.findings.concerning(rows).summary()
    if skipped:
        lines.insert(0, f"{plural(len(skipped), 'file')} skipped, e.g. {skipped[0]}")
    if lines:
        found = "".join(f"\n  - {line}" for line in lines)
        message = f"While reading {index.root}:{found}\n`lit-collate check` lists more."
        warnings.warn(message, DataWarning, stacklevel=3)
    return DetectionDataset(index, rows, skipped)


def _existing(path: PathLike) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise DatasetError(f"{path} does not exist. Pass a dataset's folder or annotation file.")
    return path


def _index_files(folder: str, within: Sequence[str]) -> FileIndex:
    """The folder's files; those of its parent if it is only the annotations' half of a dataset."""
    file_index = FileIndex(folder, within)
    if not file_index.images.paths and os.path.basename(folder).lower() in ANNOTATION_FOLDERS:
        return FileIndex(os.path.dirname(folder))
    return file_index


def _format_of_file(path: str, asked: str | None) -> FileFormat:
    if asked:
        return FORMATS[asked.lower()]
    suffix = path.lower().rpartition(".")[2]
    for file_format in FORMATS.values():
        if suffix in file_format.suffixes:
            return file_format
    kinds = ", ".join(dict.fromkeys(one.suffixes[0].upper() for one in FORMATS.values()))
    raise DatasetError(f"{path} is none of these kinds of file: {kinds}. Pass its folder instead.")


def _format_of_folder(
    file_index: FileIndex, path: str, asked: str | None
) -> tuple[FileFormat, list[str]]:
    """The first format of the table that the folder holds, and its annotation files."""
    names = [asked.lower()] if asked else list(FORMATS)
    inside = os.path.join(path, "")
    found = {}
    for name in names:
        files = FORMATS[name].find(file_index)
        if not FORMATS[name].described_from_above:
            files = [file for file in files if file_index.full_path(file).startswith(inside)]
        if files:
            found[name] = files
    if not found:
        raise NoAnnotationsError(
            f"{path} holds {plural(len(file_index.images.paths), 'image')} and no "
            f"{' or '.join(map(str.upper, names))} annotations. Pass the folder "
            "that holds both the images and their annotations, unpacked."
        )
    chosen, *others = found
    if others:
        options = " or ".join(f'format="{name}"' for name in others)
        log.warning(
            "%s holds several formats: reading %s. Or pass %s.", path, chosen.upper(), options
        )
    return FORMATS[chosen], found[chosen]


def _note_unannotated(builder: IndexBuilder) -> None:
    used = {record.path for record in builder.records if record.path}
    unused = [path for path in builder.file_index.images.paths if path not in used]
    homes = set(map(folder_of, used)) if unused else set()
    for path in unused:
        if folder_of(path) in homes:
            builder.findings.add("missing-annotation", builder.file_index.full_path(path))


def _allow_no_images(builder: IndexBuilder) -> None:
    """A file with none of its images still serves as ground truth; ``ds[i]`` then raises."""
    if builder.records and all(
        record.path is None and record.declared for record in builder.records
    ):
        for row, (code, message) in list(builder.faults.items()):
            if code == "missing-image":
                builder.findings.add(code, message)
                del builder.faults[row]


def _rows_of(index: Index, split: str | None) -> np.ndarray:
    if not len(index):
        raise DatasetError(f"The annotations in {index.root} name no images. Export them again.")
    if split is None:
        return np.flatnonzero(index.labelled) if index.labelled.any() else np.arange(len(index))
    if (name := canonical_split(split)) not in index.splits:
        raise DatasetError(
            f"{index.root} has no split {split!r}. "
            f"It has {', '.join(index.split_names)}; split=None reads every image."
        )
    if index.made_val and name == "train":
        _log_made_val(index)
    return index.splits[name]


def _log_made_val(index: Index) -> None:
    log.warning(
        "%s has no validation split: %s (about %d%%) are set aside as one, by their names. "
        'split="trainval" reads both parts.',
        index.root,
        plural(len(index.splits["val"]), "image"),
        VAL_SHARE * 100,
    )


def _decoding_faults(index: Index, rows: list[int]) -> dict[int, tuple[str, str]]:
    def error_of(row: int) -> str | None:
        try:
            index.decode(row)
        except DatasetError as error:
            return str(error)
        return None

    errors = map_with_progress(error_of, rows, "Checking images")
    return {row: ("unreadable-image", error) for error, row in zip(errors, rows) if error}
