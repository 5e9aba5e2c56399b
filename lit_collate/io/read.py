"""Read a dataset's files into an index."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lit_collate.io.dataset import MISSING_SPLITS, DetectionDataset, log_made_val, select_split
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.detect import (
    FORMATS,
    format_of_file,
    format_of_folder,
    image_folders_beside,
    index_files,
)
from lit_collate.io.index.build import build_index
from lit_collate.io.index.builder import (
    AMBIGUITIES,
    FILES_LEFT_OUT,
    MISSING_IMAGES,
    ImageRecord,
    IndexBuilder,
    IndexOptions,
    OnBadFile,
    OnOtherClass,
    TooManyClassesError,
    too_many_classes,
)
from lit_collate.io.index.identities import (
    UNANNOTATED_IMAGES,
    add_linked_splits,
    check_named_folders,
)
from lit_collate.io.index.index import Index, merge_indexes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import IMAGE_SUFFIXES, folder_of, stem_of
from lit_collate.io.pack import read_manifest
from lit_collate.io.splits import VAL_SHARE
from lit_collate.problems.arguments import check_choice
from lit_collate.problems.errors import DatasetError
from lit_collate.problems.messages import printable
from lit_collate.structures.types import BoxFormat, ExifRule

PathLike = str | os.PathLike[str]

log = logging.getLogger("lit_collate")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(IndexOptions):
    """The options of `read_dataset`. They are checked before any file is read."""

    format: str | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format and self.format.lower(), (None, *FORMATS))
        super().__post_init__()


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
    images: PathLike | None = None,
    box_format: BoxFormat | None = None,
    val_share: float = VAL_SHARE,
) -> DetectionDataset:
    """Read the folder, or the annotation file, that a labelling tool wrote.

    Args:
        path: a folder or an annotation file; or a list of them, whose classes are matched by name.
        split: ``"train"``, ``"val"``, ``"trainval"`` or ``"test"``; None for every labelled
            image once.
        format: ``"voc"``, ``"coco"``, ``"yolo"``, ``"csv"``, ``"labelme"``, ``"cvat"``,
            ``"createml"`` or ``"jsonl"``; found by looking if None.
        classes: the class names, in the order of the labels from 1.
        origin: the number of the first pixel in VOC, COCO, CSV or JSONL files. The default is 1 for
            VOC and 0 for the others.
        encoding: the encoding of text files that are not in Unicode.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation; ``"auto"`` applies it unless the declared
            size shows that the labelling tool did not.
        on_bad_file: ``"raise"``, or ``"skip"`` to decode every image once and leave out, and
            count, whatever is damaged.
        on_other_class: ``"raise"`` or ``"drop"``, for boxes whose class is not in ``classes``.
        split_seed: picks the validation split where the dataset has none.
        images: the folder of the images, if they lie neither with the annotations nor in a
            folder ``images`` beside theirs.
        box_format: what a box's numbers mean, where the file leaves that open.
        val_share: the share of the training images that such a validation split takes.

    Example:
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dataset = lc.read_dataset(path, "trainval")
        >>> len(dataset), dataset.classes
        (12, ['__background__', 'ellipse', 'rectangle', 'triangle'])
    """
    options = ReadOptions(
        format=format,
        classes=classes,
        origin=origin,
        encoding=encoding,
        exif=exif,
        on_bad_file=on_bad_file,
        on_other_class=on_other_class,
        split_seed=split_seed,
        images=images,
        box_format=box_format,
        val_share=val_share,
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
        if index.has_automatic_val and len(indexes) > 1:
            log_made_val(index)
    return indexes[0] if len(indexes) == 1 else merge_indexes(indexes)


def _read_one(path: PathLike, options: ReadOptions, within: Sequence[str]) -> Index:
    path = _existing(path)
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    images = options.images and os.path.abspath(os.path.expanduser(options.images))
    if images and not os.path.isdir(images):
        raise DatasetError(f"images={images!r} is not a folder. Pass the one that holds them.")
    file_index = index_files(folder, within, images or None)
    try:
        with np.errstate(all="ignore"):  # absurd numbers become infinite, which is then reported
            builder, file_format = _read_files(file_index, path, options)
            has_no_image = not any(record.path for record in builder.records)
            if has_no_image and not images and (beside := image_folders_beside(folder)):
                for other in beside:  # the folder's own images were others, such as charts
                    file_index.include(other)
                builder, file_format = _read_files(file_index, path, options)
            return _finish(builder, file_format)
    except TooManyClassesError:
        raise DatasetError(too_many_classes(path)) from None


def _read_files(
    file_index: FileIndex, path: str, options: ReadOptions
) -> tuple[IndexBuilder, FileFormat]:
    one_file = not os.path.isdir(path)
    if one_file:
        file_format, file = format_of_file(file_index, path, options.format)
        files = [file]
    else:
        file_format, files = format_of_folder(file_index, path, options.format)
    builder = IndexBuilder(file_index, options, one_file)
    file_format.read(builder, files)
    return builder, file_format


def _finish(builder: IndexBuilder, file_format: FileFormat) -> Index:
    file_index, own_format = builder.file_index, file_format.box_format
    if own_format is not None and builder.options.box_format not in (None, own_format):
        builder.note_unused_box_format(f"{file_format.name.upper()} has {own_format}")
    if builder.options.origin and not file_format.heeds_origin:
        unused = f"origin=1 has no effect, since {file_format.name.upper()} counts from 0"
        builder.findings.add(AMBIGUITIES, unused)
    check_named_folders(builder)
    add_linked_splits(builder)
    for message in builder.split_faults.values():
        builder.findings.add(MISSING_SPLITS, message)
    if not builder.one_file:
        _note_unannotated(builder)
        for path, reason in file_index.left_out.items():
            builder.findings.add(FILES_LEFT_OUT, f"{file_index.full_path(path)}, {reason}")
    elif file_format.images_optional:
        _allow_no_images(builder)
    return build_index(builder, file_format.name, file_format.has_stem_ids)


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
    return build_index(builder, "images", has_stem_ids=True)


def _existing(path: PathLike) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise DatasetError(f"{path} does not exist. Pass a dataset's folder or annotation file.")
    if read_manifest(path) is not None:
        raise DatasetError(
            f"{path} is packed for streaming. Give it to a FolderDataModule, as its only path."
        )
    return path


def _note_unannotated(builder: IndexBuilder) -> None:
    used = {record.path for record in builder.records if record.path}
    copies = set(builder.file_index.copies)
    unused = [path for path in builder.file_index.images.paths if path not in used]
    homes = set(map(folder_of, used)) if unused else set()
    for path in unused:
        if path in copies:
            log.warning("%s is a copy of its namesake, and is left out.", printable(path))
        elif folder_of(path) in homes:
            builder.findings.add(UNANNOTATED_IMAGES, builder.file_index.full_path(path))


def _allow_no_images(builder: IndexBuilder) -> None:
    """A file with none of its images still serves as ground truth; ``ds[i]`` then raises."""
    if builder.records and all(
        record.path is None and record.declared for record in builder.records
    ):
        for row, (finding, message) in list(builder.faults.items()):
            if finding is MISSING_IMAGES:
                builder.findings.add(finding, message)
                del builder.faults[row]
