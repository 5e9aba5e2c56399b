"""Read a dataset's files into an index."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lit_collate.io.dataset import (
    MISSING_SPLITS,
    DetectionDataset,
    refuse_unused_group_by,
    select_split,
)
from lit_collate.io.dependencies import watch
from lit_collate.io.formats import class_list_file
from lit_collate.io.formats.agreement import require_agreement
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.detect import (
    FORMATS,
    format_name,
    format_of_file,
    formats_of_folder,
    image_folders_beside,
    index_files,
)
from lit_collate.io.grouping import GroupBy
from lit_collate.io.index.build import build_index
from lit_collate.io.index.builder import (
    MAX_CLASSES,
    MISSING_IMAGES,
    PASSED_OVER,
    ImageRecord,
    IndexBuilder,
    IndexOptions,
    OnBadFile,
    OnOtherClass,
    OnWrongSize,
    TooManyClassesError,
    too_many_classes,
)
from lit_collate.io.index.cache import cached
from lit_collate.io.index.class_list import check_class_options, unnamed_numbers
from lit_collate.io.index.findings import BoxExample, Fault, Finding, Findings, Occurrences
from lit_collate.io.index.given_splits import assign_splits, check_split_folders
from lit_collate.io.index.identities import (
    check_named_folders,
    note_repeated_entries,
    note_unannotated,
)
from lit_collate.io.index.index import Index, PackedNames, merge_indexes
from lit_collate.io.index.shape_rules import refuse_missing_shapes
from lit_collate.io.index.shapes import MaskTable
from lit_collate.io.index.split_parts import find_parts
from lit_collate.io.locate.file_index import UNREADABLE_DATASET, FileIndex
from lit_collate.io.locate.paths import folder_of, stem_of
from lit_collate.io.manifest import read_manifest
from lit_collate.io.opening import IMAGES_SKIPPED, UNSUPPORTED_SUFFIXES
from lit_collate.io.seen_images import SeenImages
from lit_collate.io.splits import VAL_SHARE, Folder
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, check_choice
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.classes import CLASSES_DIFFER, Rename
from lit_collate.structures.types import BoxFormat, ExifRule

PathLike = str | os.PathLike[str]

_UNSUPPORTED_IMAGES = Finding(
    IMAGES_SKIPPED,
    "Images skipped for a format that is not supported",
    "Convert them to JPEG or PNG.",
)
_INDEX_TYPES = (
    *(Index, PackedNames, MaskTable, Folder, SeenImages),
    *(Findings, Finding, Occurrences, BoxExample, Fault),
)
"""The classes that a cached index may hold."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions(IndexOptions):
    """The options of `read_dataset`. They are checked before any file is read."""

    format: str | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format and format_name(self.format), (None, *FORMATS))
        super().__post_init__()


def read_dataset(
    path: PathLike | Sequence[PathLike],
    split: str | None = None,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    *,
    rename: Rename | None = None,
    origin: int | None = None,
    encoding: str | None = None,
    exif: ExifRule = "auto",
    on_bad_file: OnBadFile = "raise",
    on_other_class: OnOtherClass = "raise",
    on_wrong_size: OnWrongSize = "auto",
    split_seed: int = 0,
    images: PathLike | None = None,
    box_format: BoxFormat | None = None,
    val_share: float = VAL_SHARE,
    group_by: GroupBy = "auto",
    masks: bool = False,
    keypoints: bool = False,
    rotated: bool = False,
    flip_pairs: FlipPairs | None = None,
) -> DetectionDataset:
    """Read the folder, or the annotation file, that a labelling tool wrote.

    Args:
        path: a folder or an annotation file; or a list of them, whose classes are matched by name.
        split: ``"train"``, ``"val"``, ``"trainval"`` or ``"test"``; None for every labelled
            image once.
        format: a name from the reference of file formats, such as ``"coco"``; detected if None.
        classes: the class names, in the order of the labels from 1.
        rename: a new name for some of the files' classes, or None to drop one. Classes that get
            the same name are merged. It applies before ``classes``.
        origin: the number of the first pixel in VOC, COCO, CSV or JSONL files. The default is 1 for
            VOC and 0 for the others.
        encoding: the encoding of every text file that has no byte-order mark. The default is
            Unicode, or what an XML file declares.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation; ``"auto"`` applies it unless the declared
            size shows that the labelling tool did not.
        on_bad_file: ``"raise"``, or ``"skip"`` to decode every image once and leave out, and
            count, whatever is damaged.
        on_other_class: ``"raise"`` or ``"drop"``, for boxes whose class is not in ``classes``.
        on_wrong_size: for an image that is not of its declared size, ``"scale"`` its boxes or
            ``"keep"`` them. ``"auto"`` decides by the boxes, and raises if they do not show it.
        split_seed: picks the validation split where the dataset has none.
        images: the folder of the images, if they are neither with the annotations nor in a
            folder ``images`` beside theirs.
        box_format: what a box's numbers mean, where the file does not state it.
        val_share: the share of the training images that such a validation split takes.
        group_by: the images that such a split keeps on one side. ``"auto"`` finds copies,
            overlapping views and the frames of a video. Or ``"folder"``; a regular expression,
            whose first group in the path names the group; a function of the image's ``Path``; or
            None for each image alone. Identical files always stay together.
        masks: whether targets get ``"masks"``, as uint8 of ``(N, H, W)``.
        keypoints: whether targets get ``"keypoints"`` of ``(N, K, 3)``: x, y and a visibility.
        rotated: whether targets get ``"corners"`` of ``(N, 4, 2)``, in order round each box.
        flip_pairs: the keypoints that swap in a mirror, as in ``[(1, 2), (3, 4)]``. The default
            comes from their names, or from a YAML's ``flip_idx``.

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
        rename=rename,
        origin=origin,
        encoding=encoding,
        exif=exif,
        on_bad_file=on_bad_file,
        on_other_class=on_other_class,
        on_wrong_size=on_wrong_size,
        split_seed=split_seed,
        images=images,
        box_format=box_format,
        val_share=val_share,
        group_by=group_by,
        masks=masks,
        keypoints=keypoints,
        rotated=rotated,
        flip_pairs=flip_pairs,
    )
    index = read_index(path, options)
    refuse_unused_group_by(index, group_by)
    return select_split(index, split, on_bad_file)


def read_index(
    path: PathLike | Sequence[PathLike], options: ReadOptions, within: Sequence[str] = ("",)
) -> Index:
    """Read the annotations of all splits. Only the folders ``within`` each path are walked."""
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise UNREADABLE_DATASET.exception(
            "The list of paths is empty. Pass at least one dataset's folder."
        )
    places, ungrouped = list(map(_existing, paths)), replace(options, group_by="auto")

    def read() -> Index:
        index = index_folders(_read_folders(places, ungrouped, within), ungrouped)
        for row in range(len(index)):  # also those whose declared size was trusted
            watch(index.path(row))
        return index

    request = [places, _image_folder(options), within, vars(ungrouped)]
    return cached(request, read, _INDEX_TYPES).grouped_by(options.group_by)


def index_folders(folders: list[tuple[IndexBuilder, FileFormat]], options: ReadOptions) -> Index:
    """Check the options against what was read from each folder, and build one index."""
    builders = [builder for builder, _ in folders]
    _refuse_unused_options(builders, options)
    refuse_missing_shapes(builders)
    check_class_options(builders)
    indexes = [_finish(*folder) for folder in folders]
    index = indexes[0] if len(indexes) == 1 else merge_indexes(indexes)
    if options.flip_pairs is not None:
        index = replace(index, flip_pairs=options.flip_pairs)
    return index.grouped_by(options.group_by)  # a group may span several paths


def _read_folders(
    paths: list[str], options: ReadOptions, within: Sequence[str]
) -> list[tuple[IndexBuilder, FileFormat]]:
    """Read each path. ``classes=`` names bare numbers only if no folder has names of its own."""
    if len(paths) == 1:
        return [_read_one(paths[0], options, within)]
    folders = [_read_one(path, replace(options, classes=None), within) for path in paths]
    with_boxes = [builder for builder, _ in folders if builder.names]
    if options.classes is not None and all(map(unnamed_numbers, with_boxes)):
        return [_read_one(path, options, within) for path in paths]
    given = options.class_map or ()
    for builder, _ in folders:
        builder.options = options
        if numbers := [name for name in unnamed_numbers(builder) if name not in given]:
            raise CLASSES_DIFFER.exception(
                f"{builder.file_index.root} has only numbers for its classes, such as "
                f"{numbers[:10]}, and folders are joined by name. Name the numbers, as in "
                f"rename={{{numbers[0]!r}: 'cat'}}. If they mean the same in every folder, "
                "pass classes=.",
                kind=DatasetError,
            )
    return folders


def _refuse_unused_options(builders: list[IndexBuilder], options: ReadOptions) -> None:
    """Refuse an option that the boxes of no folder obey."""
    unused = [builder.unused_options for builder in builders if builder.names]
    for option in ("box_format", "origin"):
        if unused and all(option in reasons for reasons in unused):
            raise INVALID_ARGUMENT.exception(
                f"{option}={getattr(options, option)!r} cannot apply, since {unused[0][option]}. "
                "Leave it out.",
                kind=DatasetError,
            )


def _read_one(
    path: str, options: ReadOptions, within: Sequence[str]
) -> tuple[IndexBuilder, FileFormat]:
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    file_index = index_files(folder, within, images := _image_folder(options))
    try:
        with np.errstate(all="ignore"):  # absurd numbers become infinite, which is then reported
            builder, file_format = _read_files(file_index, path, options)
            has_no_image = not any(record.path for record in builder.records)
            if has_no_image and not images and (beside := image_folders_beside(folder)):
                for other in beside:  # the folder's own images were others, such as charts
                    file_index.include(other)
                builder, file_format = _read_files(file_index, path, options)
            return builder, file_format
    except TooManyClassesError:
        raise too_many_classes(path) from None


def _read_files(
    file_index: FileIndex, path: str, options: ReadOptions
) -> tuple[IndexBuilder, FileFormat]:
    one_file = not os.path.isdir(path)
    if one_file:
        found = [format_of_file(file_index, path, options.format)]
    else:
        found = formats_of_folder(file_index, path, options.format)
    file_format, files = found[0]
    builder = IndexBuilder(file_index, options, one_file)
    file_format.read(builder, files)
    if file_format.writer and not file_format.writer.has_class_order:
        class_list_file.read(builder)
    if max(len(builder.names), len(builder.categories)) > MAX_CLASSES:
        raise TooManyClassesError
    if len(found) > 1:
        require_agreement(builder, found[0], found[1:])
    if file_format.box_format and options.box_format not in (None, file_format.box_format):
        builder.note_unused_box_format(f"{file_format.name.upper()} has {file_format.box_format}")
    if options.origin and not file_format.uses_origin:
        builder.unused_options["origin"] = f"{file_format.name.upper()} counts from 0"
    return builder, file_format


def _finish(builder: IndexBuilder, file_format: FileFormat) -> Index:
    """Note what the reader did not use, and build the index."""
    file_index = builder.file_index
    check_named_folders(builder)
    note_repeated_entries(builder)
    parts = find_parts(builder)
    if not builder.one_file:
        check_split_folders(builder, parts)
    assign_splits(builder, parts)
    for message in builder.split_faults.values():
        builder.findings.add(MISSING_SPLITS, message)
    if not builder.one_file:
        note_unannotated(builder)
        for path, reason in file_index.left_out.items():
            builder.findings.add(PASSED_OVER, f"{file_index.full_path(path)}, {reason}")
    elif file_format.images_optional:
        _allow_no_images(builder)
    with np.errstate(all="ignore"):
        return build_index(builder, file_format.name, file_format.has_stem_ids)


def read_images(path: PathLike, options: ReadOptions) -> Index:
    """Index unlabelled images, to predict on. Each id is the image's path without its suffix."""
    path = _existing(path)
    if os.path.isdir(path):
        file_index = FileIndex(path)
        files = file_index.required_images()
    else:
        file_index = FileIndex(os.path.dirname(path), within=())
        files = [os.path.basename(path)]
    options = replace(options, group_by="auto", masks=False, keypoints=False, rotated=False)
    builder = IndexBuilder(file_index, options)
    for file in files:
        image_id = f"{folder_of(file)}/{stem_of(file)}".lstrip("/")
        builder.add_image(ImageRecord(image_id, file, file, labelled=False))
    for file in file_index.with_suffix(*UNSUPPORTED_SUFFIXES):
        builder.findings.add(_UNSUPPORTED_IMAGES, file_index.full_path(file))
    return build_index(builder, "images", has_stem_ids=True)


def _existing(path: PathLike) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise UNREADABLE_DATASET.exception(
            f"{path} does not exist. Pass a dataset's folder or annotation file."
        )
    if read_manifest(path) is not None:
        raise UNREADABLE_DATASET.exception(
            f"{path} is packed for streaming. Give it to a FolderDataModule, as its only path."
        )
    return path


def _image_folder(options: ReadOptions) -> str | None:
    if not options.images:
        return None
    if not os.path.isdir(images := os.path.abspath(os.path.expanduser(options.images))):
        raise UNREADABLE_DATASET.exception(
            f"images={images!r} is not a folder. Pass the one that holds them."
        )
    return images


def _allow_no_images(builder: IndexBuilder) -> None:
    """Accept a file with none of its images, as ground truth. ``dataset[i]`` then raises."""
    if builder.records and all(
        record.path is None and record.declared for record in builder.records
    ):
        for row, (finding, message) in list(builder.faults.items()):
            if finding is MISSING_IMAGES:
                builder.findings.add(finding, message)
                del builder.faults[row]
