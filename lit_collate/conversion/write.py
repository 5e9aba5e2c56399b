"""Write a dataset or predictions in any format, and count what that format cannot hold."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from lit_collate.checks.report import Report
from lit_collate.conversion.image_files import ImageFiles, ImageRule, safe_name
from lit_collate.conversion.shapes import (
    compact_masks,
    keypoint_count,
    names_for_pairs,
    settle_shapes,
)
from lit_collate.conversion.sources import Source, SourceImage, from_index, with_classes
from lit_collate.io.dataset import index_subset
from lit_collate.io.formats import class_list_file
from lit_collate.io.formats.base import DECIMALS, FLAGS, FileWriter, OutputDataset, OutputImage
from lit_collate.io.formats.detect import FORMATS
from lit_collate.io.index.findings import NOT_WRITTEN, Finding, Findings
from lit_collate.io.index.shapes import flip_pairs_of
from lit_collate.io.output import writing
from lit_collate.io.parallel import progress_bar
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, check_choice
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.classes import BACKGROUND, ClassMap, Rename, checked_rename
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.masks import Mask
from lit_collate.structures.types import AnyDataset, BoxDict, NestedPredictions

_ESCAPED_NAMES = Finding(
    NOT_WRITTEN, "Class names that the format cannot hold, and that were changed", "Use `rename=`."
)
_CROWDS = Finding(
    NOT_WRITTEN, "Crowd and ignored regions left out, since they would become objects"
)
_REPEATED = Finding(NOT_WRITTEN, "Repeated boxes left out, since the format's tools read only one")
_EMPTY_MASKS = Finding(
    NOT_WRITTEN, "Objects left out for having an empty mask", "Check their masks."
)
_FLIP_PAIRS = Finding(
    NOT_WRITTEN,
    "Flip pairs that differ from what the keypoints' names show",
    "Pass flip_pairs= when you read it, or write YOLO.",
)
_OTHER_SPLITS = Finding(
    NOT_WRITTEN, "Images that are in several splits, and were written to one", "Write each alone."
)
_NOT_IN_TEXT = re.compile(r"[\0\ud800-\udfff]")
_NOT_IN_XML = re.compile(r"[\0-\x1f\ud800-\udfff\ufffe\uffff]")


def write_dataset(
    dataset: AnyDataset | NestedPredictions | BoxDict,
    out: str | os.PathLike[str],
    format: str,
    classes: Sequence[str] | None = None,
    *,
    rename: Rename | None = None,
    images: ImageRule = "copy",
) -> Report:
    """Write a dataset, or predictions as labels to correct, together with the images.

    The splits that the files give, images with no objects, the order of the classes and the flags
    are kept. So are the masks, keypoints and corners that the dataset was read with. The folder
    appears only when it is complete.

    Args:
        dataset: a dataset from `read_dataset`, a Dataset of your own, or what ``predict`` returns.
        out: a new or empty folder.
        format: ``"coco"``, ``"yolo"``, ``"voc"``, ``"labelme"``, ``"cvat"`` or ``"csv"``.
        classes: the class names to write, in their order. They also name labels that are only
            numbers, from 1.
        rename: a new name for some classes, or None to drop one. It applies before ``classes``.
        images: ``"copy"`` the image files, or ``"link"`` to them with symbolic links. The images
            of your own Dataset are saved as PNG.

    Returns:
        What was written. Its problems count what the format cannot hold.

    Example:
        >>> import tempfile
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> report = lc.write_dataset(lc.read_dataset(path), tempfile.mkdtemp(), "yolo")
        >>> report.splits
        {'test': 4, 'train': 8, 'val': 4}
    """
    writers = {name: one.writer for name, one in FORMATS.items() if one.writer}
    check_choice("format", format := str(format).lower(), tuple(writers))
    check_choice("images", images, get_args(ImageRule))
    if isinstance(dataset, str | os.PathLike):
        raise INVALID_ARGUMENT.exception(
            f"{dataset} is a path, not a dataset. Pass read_dataset(path).", kind=TypeError
        )
    writer, findings, out = writers[format], Findings(), Path(out).expanduser()
    given = None if classes is None else ClassMap.of(classes)
    source = _source_of(dataset, given, checked_rename(rename), findings)
    if any(out.resolve().is_relative_to(Path(root).resolve()) for root in source.roots):
        raise INVALID_ARGUMENT.exception(
            f"{out} lies inside the dataset, which would then hold each image twice. Write to "
            "another folder.",
            kind=DatasetError,
        )
    with writing(out, folder=True) as folder:
        files = ImageFiles(folder, writer, images, source.splits, findings)
        output = _place_images(source, files, writer, findings)
        writer.write(folder, output)
        if not writer.has_class_order:
            class_list_file.write(folder, output.classes)
    counts = Counter(label for image in output.images for label in image.labels)
    return Report(
        str(out),
        len(output.images),
        counts.total(),
        {split: len(own) for split, own in sorted(output.by_split().items()) if split},
        {name: counts[label] for label, name in enumerate(output.classes)},
        findings.problems(),
    )


def _source_of(
    data: object, classes: ClassMap | None, rename: Rename | None, findings: Findings
) -> Source:
    if (subset := index_subset(data)) is not None:
        return with_classes(from_index(subset, findings), classes, rename)
    from lit_collate.conversion.other_sources import other_source  # needs torch

    return other_source(data, classes, rename, findings)


def _place_images(
    source: Source, files: ImageFiles, writer: FileWriter, findings: Findings
) -> OutputDataset:
    """Write the images, and describe them for the format's writer."""
    safe_splits = {split: safe_name(split) for split in source.splits}
    placed, names = [], []
    for image in progress_bar("Writing", source.images, total=source.count):
        split, *others = [safe_splits[name] for name in image.splits] or [""]
        file = files.add(image, split)
        if lost := [name for name in others if not writer.can_list(name)]:
            findings.add(_OTHER_SPLITS, f"{file} is in {split}, and not in {', '.join(lost)}")
        image.boxes = image.boxes.astype(np.float64).round(DECIMALS)
        if "masks" in image.fields:
            image.fields = {
                **image.fields,
                "masks": compact_masks(image.fields["masks"], image.size),
            }
        _leave_out_boxes(image, file, writer, findings)
        _count_lost_fields(image, file, writer, findings)
        held = {
            name: _plain(image.fields[name], name) for name in image.fields.keys() & writer.fields
        }
        own_id = image.id if isinstance(image.id, int | str) else None
        listed = tuple(filter(writer.can_list, others))
        own_shapes = {name: image.fields[name] for name in image.fields.keys() & SHAPE_FIELDS}
        placed.append(
            OutputImage(file, image.size, split, image.boxes, (), held, own_id, listed, own_shapes)
        )
        names.append(tuple(image.names))
    if not placed:
        raise INVALID_ARGUMENT.exception(
            "There is no labelled image to write. Pass a dataset or predictions that have some.",
            kind=DatasetError,
        )
    labels = {name: label for label, name in enumerate(source.classes)}
    fields = tuple(name for name in writer.fields if any(name in one.fields for one in placed))
    for one, own in zip(placed, names):
        one.labels = tuple(labels.setdefault(name, len(labels)) for name in own)
        for name in fields:
            if name not in one.fields:
                one.fields[name] = _default(name, one.boxes)
    classes = [_writable(name, writer, findings) for name in labels]
    shapes, ids = settle_shapes(placed, writer, findings), _category_ids(source, list(labels))
    pairs = source.flip_pairs if "keypoints" in shapes else None
    made_up = names_for_pairs(keypoint_count(placed), pairs)
    points = [_writable(name, writer, findings) for name in source.keypoint_names or ()]
    points += made_up[len(points) :]
    if pairs is not None and not writer.has_flip_pairs:
        shown = flip_pairs_of(points) or ()
        for pair in sorted(set(map(tuple, shown)) ^ {(min(pair), max(pair)) for pair in pairs}):
            findings.add(_FLIP_PAIRS, str(pair))
    return OutputDataset(classes, placed, fields, ids, shapes, points, pairs, findings)


def _plain(values: np.ndarray, name: str) -> tuple[float, ...]:
    if name in FLAGS:
        return tuple((values != 0).astype(int).tolist())
    return tuple(values.astype(np.float64).round(DECIMALS).tolist())


def _default(name: str, boxes: np.ndarray) -> tuple[float, ...]:
    """Give the values of a field that only other images have. A label that is given is certain."""
    if name == "area":
        return _plain(box_areas(boxes), name)
    return (int(name == "scores"),) * len(boxes)


def _leave_out_boxes(image: SourceImage, file: str, writer: FileWriter, findings: Findings) -> None:
    """Remove and count the boxes that would be read back as something else, or not at all."""

    def keep(kept: np.ndarray, finding: Finding) -> None:
        if lost := len(kept) - np.count_nonzero(kept):
            findings.add_many(finding, [-1] * lost, [file])
            image.keep_boxes(kept)

    if "iscrowd" in image.fields and "iscrowd" not in writer.fields:
        keep(image.fields["iscrowd"] == 0, _CROWDS)
    shapes = [name for group in writer.shapes for name in group if name in image.fields]
    if "masks" in shapes:
        keep(np.array([mask.area > 0 for mask in image.fields["masks"]], bool), _EMPTY_MASKS)
    if not writer.holds_repeated_boxes:
        rows: list[object] = list(zip(image.names, map(tuple, image.boxes.tolist())))
        if shapes and len(set(rows)) < len(rows):  # two objects that cross may share their box
            rows = list(zip(rows, map(_fingerprint, image.fields[shapes[0]])))
        if len(set(rows)) < len(rows):
            first: dict[object, int] = {}
            keep(np.array([first.setdefault(row, i) == i for i, row in enumerate(rows)]), _REPEATED)


def _fingerprint(shape: Mask | np.ndarray) -> tuple[object, ...]:
    return tuple((shape.patch().run_lengths().counts if isinstance(shape, Mask) else shape).flat)


def _count_lost_fields(
    image: SourceImage, file: str, writer: FileWriter, findings: Findings
) -> None:
    """Count the boxes that lose a value. A flag that is off, or an area that shows, is no loss."""
    has_masks = "masks" in image.fields and any("masks" in group for group in writer.shapes)
    for name in sorted(image.fields.keys() - {*writer.fields, *SHAPE_FIELDS}):
        values = image.fields[name]
        if name == "area" and has_masks:
            continue
        if name == "area":
            lost = int((abs(values - box_areas(image.boxes)) > 0.01 * values + 1).sum())
        else:
            lost = int(np.count_nonzero(values)) if name in FLAGS else len(values)
        if lost:
            finding = Finding(NOT_WRITTEN, f"Boxes written without their {name}")
            findings.add_many(finding, [-1] * lost, [file])


def _writable(name: str, writer: FileWriter, findings: Findings) -> str:
    forbidden = _NOT_IN_XML if writer.is_xml else _NOT_IN_TEXT
    escaped = forbidden.sub(lambda match: ascii(match[0])[1:-1], name)
    if escaped in (BACKGROUND, *writer.reserved_names):
        escaped += "_"
    if escaped != name:
        findings.add(_ESCAPED_NAMES, escaped)
    return escaped


def _category_ids(source: Source, classes: list[str]) -> list[int] | None:
    ids = [key for key in map(source.category_ids.get, classes) if isinstance(key, int)]
    return ids if len(ids) == len(classes) and ids == sorted(set(ids)) else None
