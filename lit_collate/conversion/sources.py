"""The plain form that is written: images, each with named boxes. An index gives it directly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from PIL import Image

from lit_collate.io.index.class_list import OTHER_CLASS
from lit_collate.io.index.findings import NOT_WRITTEN, Finding, Findings
from lit_collate.io.index.shapes import SHAPE_BITS, SHAPE_OPTIONS
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.locate.path_resolver import MISSING_IMAGE
from lit_collate.io.locate.paths import distinct_ids
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.classes import ClassMap, Rename, check_renamed_exist
from lit_collate.structures.geometry import Size
from lit_collate.structures.types import ExifRule

UNLABELLED = Finding(
    NOT_WRITTEN, "Unlabelled images left out, since they would become background", "Copy them."
)

NO_SPLIT = "unassigned"


@dataclass(slots=True)
class SourceImage:
    stem: str
    """The name that its file should get, if that is free. It has folders if stems repeat."""
    content: str | Image.Image
    """The absolute path of its file, or its pixels."""
    size: Size
    boxes: np.ndarray
    names: list[str]
    fields: dict[str, np.ndarray]
    exif: ExifRule = "auto"
    splits: tuple[str, ...] = ()
    """The splits that it is in. Its file goes with the first."""
    id: object = None

    def keep_boxes(self, kept: np.ndarray) -> None:
        self.boxes, self.names = self.boxes[kept], list(compress(self.names, kept))
        self.fields = {name: values[kept] for name, values in self.fields.items()}


@dataclass
class Source:
    """What is to be written. A box may have a name that ``classes`` lacks, which then follows."""

    classes: list[str]
    images: Iterable[SourceImage]
    """They are loaded one at a time."""
    count: int | None
    roots: Sequence[str] = ()
    """The folders that a dataset was read from."""
    category_ids: dict[str, int | str | None] = field(default_factory=dict)
    splits: Sequence[str] = ()
    keypoint_names: list[str] | None = None
    flip_pairs: FlipPairs | None = None


def with_classes(source: Source, classes: ClassMap | None, rename: Rename | None) -> Source:
    if classes is None and not rename:
        return source
    own, new_names = ClassMap(tuple(source.classes), 0), rename or {}
    check_renamed_exist(rename, own, " and ".join(source.roots) or "the predictions")

    def renamed(image: SourceImage) -> SourceImage:
        image.names = [new_names.get(name, name) or "" for name in image.names]
        image.keep_boxes(np.array([bool(name) for name in image.names], bool))
        for name in image.names:
            if classes is not None and name not in classes:
                unknown = classes.describe_unknown(name)
                raise OTHER_CLASS.exception(f"{image.content} has the class {unknown}")
        return image

    final = own.renamed(rename) if classes is None else classes
    return replace(source, classes=final.classes, images=map(renamed, source.images))


def from_index(subset: IndexSubset, findings: Findings) -> Source:
    index, is_labelled = subset.index, subset.index.labelled[subset.rows]
    left_out = subset.rows[~is_labelled].tolist()
    findings.add_many(UNLABELLED, left_out, map(index.path, left_out))
    labelled = IndexSubset(index, subset.rows[is_labelled])
    rows, splits = labelled.rows.tolist(), _splits(labelled)
    if missing := [row for row in rows if not index.paths.text(row)]:
        raise MISSING_IMAGE.exception(
            f"The image with the id {index.ids[missing[0]]!r} is not in {index.root}. Read the "
            "dataset with images=, so that its images can be written too."
        )
    paths = list(map(index.path, rows))
    _count_unread_shapes(labelled, findings)

    def images() -> Iterator[SourceImage]:
        for row, path, stem, split in zip(rows, paths, distinct_ids(paths), splits):
            own = index.boxes_of(row)
            names = [index.classes[label] for label in index.labels[own].tolist()]
            fields = index.fields_of(row, own)
            size, boxes = index.size(row), index.boxes[own]
            yield SourceImage(
                stem, path, size, boxes, names, fields, index.exif, split, index.ids[row]
            )

    category_ids = zip(index.classes, index.category_ids_of(labelled.rows))
    own_ids = dict(category_ids) if index.format == "coco" else {}
    all_splits = sorted({split for own in splits for split in own})
    roots = [folder.root for folder in index.folders]
    source = Source(index.classes[1:], images(), len(rows), roots, own_ids, all_splits)
    return replace(source, keypoint_names=index.keypoint_names, flip_pairs=index.flip_pairs)


def _count_unread_shapes(subset: IndexSubset, findings: Findings) -> None:
    """Count the shapes that the files have, and that the dataset was read without."""
    index = subset.index
    owners = np.repeat(np.arange(len(index)), np.diff(index.offsets))
    kinds = index.shape_kinds * np.isin(owners, subset.rows)
    for name, option in SHAPE_OPTIONS.items():
        if name not in index.fields and (name != "masks" or index.masks is None):
            fix = f"Read the dataset with {option}=True, or pass --{option}, to keep them."
            finding = Finding(NOT_WRITTEN, f"Boxes written without their {name}", fix)
            rows = owners[kinds & SHAPE_BITS[name] != 0].tolist()
            findings.add_many(finding, rows, map(index.path, dict.fromkeys(rows)))


def _splits(subset: IndexSubset) -> list[tuple[str, ...]]:
    """Give each image the splits that the files state. An automatic split is not stated."""
    index, rows, given = subset.index, subset.rows, subset.index.splits.given
    is_part_of_pool = np.isin(rows, given.pool).all() and not np.isin(given.pool, rows).all()
    if is_part_of_pool or not any(folder.declared for folder in index.folders):
        return [()] * len(rows)
    # Beside another folder's val, a reader would not make the automatic part again.
    stated = index.splits if "val" in given.rows else given.rows
    names = dict.fromkeys(("val", "test", "train", *stated))
    members = {name: stated[name] for name in names if name in stated and name != "trainval"}
    if len(rows) < np.count_nonzero(index.labelled):
        for name, own in members.items():
            if np.array_equal(rows, own):  # the user read this split, and wants no other
                return [(name,)] * len(rows)
    left_out = {one.row for one in given.left_out}
    sets = {name: set(own.tolist()) for name, own in members.items()}
    return [
        tuple(name for name, own in sets.items() if row in own)
        or ("train" if row in left_out else NO_SPLIT,)
        for row in rows.tolist()
    ]
