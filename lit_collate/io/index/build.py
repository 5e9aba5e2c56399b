"""Turn what a reader found into an index: sizes, classes, box rules and splits."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lit_collate.io.images import read_size
from lit_collate.io.index.builder import (
    AMBIGUITIES,
    COLUMNS,
    DAMAGED_IMAGES,
    MAX_BOXES,
    MAX_CLASSES,
    IndexBuilder,
    TooManyClassesError,
    select_rows,
    too_many_boxes,
)
from lit_collate.io.index.findings import WRONG_SIZES, Finding, wrong_size
from lit_collate.io.index.identities import make_ids_distinct, note_overlaps
from lit_collate.io.index.index import Index, PackedNames, note_similar_names
from lit_collate.problems import Code, DatasetError
from lit_collate.structures.box_problems import (
    BOX_CLIPPED,
    BOX_EMPTY,
    BOX_INVERTED,
    BOX_NOT_FINITE,
    BOX_OUTSIDE,
)
from lit_collate.structures.boxes import BoxStatus, classify_boxes, clip_boxes
from lit_collate.structures.classes import (
    BACKGROUND,
    ClassMap,
    is_background,
    nearest_names,
    normalise_name,
)

BACKGROUND_CLASSES = Finding.with_own_code(
    "background-class",
    "Classes that are named like the background and have no box",
    "Pass `classes=` without that class.",
)
OTHER_CLASS = Code(
    "other-class",
    "error or warning",
    meaning="A box has a class that is not in `classes=`.",
    fix='Add the class to `classes=` to keep its boxes. `on_other_class="drop"` drops them.',
    raises=DatasetError,
)
OTHER_CLASSES = Finding(OTHER_CLASS, "Boxes dropped because their class is not in classes=")

_REDRAW = "Redraw or remove them."
_BAD_BOXES = {
    BoxStatus.NOT_FINITE: Finding(BOX_NOT_FINITE, "Boxes dropped as not finite", _REDRAW, "error"),
    BoxStatus.INVERTED: Finding(
        BOX_INVERTED, "Boxes dropped for x2 < x1 or y2 < y1", "Swap their corners.", "error"
    ),
    BoxStatus.OUTSIDE: Finding(
        BOX_OUTSIDE, "Boxes dropped as outside their image", _REDRAW, "error"
    ),
    BoxStatus.EMPTY: Finding(BOX_EMPTY, "Boxes dropped for zero width or height", _REDRAW),
    BoxStatus.EXCEEDS_IMAGE: Finding(
        BOX_CLIPPED, "Boxes clipped to their image", "Check them if there are many."
    ),
}

_IMAGE, _NAME, _CORNERS, _LINE = 0, 1, slice(2, 6), 6
_MANY_WRONG = 10


def build_index(builder: IndexBuilder, format: str, has_stem_ids: bool = False) -> Index:
    rows = _merge_repeats(builder, builder.box_rows())
    for image in np.flatnonzero(np.bincount(rows[:, _IMAGE].astype(np.intp)) > MAX_BOXES).tolist():
        with builder.reading(image):
            raise too_many_boxes(builder.where(image))
    sizes = _image_sizes(builder, rows)
    classes, category_ids = _class_list(builder)
    rows = select_rows(rows, ~np.isin(rows[:, _IMAGE], list(builder.faults)))
    rows = _assign_labels(builder, rows, classes)
    rows = _apply_box_rules(builder, rows, sizes)

    records = builder.records
    declared = {
        name: np.array(list(dict.fromkeys(ids)), np.int64) for name, ids in builder.splits.items()
    }
    note_overlaps(builder, declared)
    make_ids_distinct(builder, has_stem_ids)
    _note_background_classes(builder, classes, rows)
    note_similar_names(builder.findings, builder.names.keys() | builder.categories.keys())
    return Index(
        root=builder.file_index.root,
        format=format,
        exif=builder.options.exif,
        paths=PackedNames([record.path or "" for record in records]),
        ids=PackedNames([record.id for record in records]),
        sizes=sizes,
        offsets=np.searchsorted(rows[:, _IMAGE], np.arange(len(records) + 1)),
        boxes=rows[:, _CORNERS].astype(np.float32, order="C"),
        labels=rows[:, _NAME].astype(np.int64),
        fields={
            name: rows[:, COLUMNS.index(name)].astype(np.float32 if name == "area" else bool)
            for name in sorted(builder.fields)
        },
        classes=classes,
        category_ids=category_ids,
        declared_splits=declared,
        split_seed=builder.options.split_seed,
        is_only_called_test=builder.is_only_called_test,
        val_share=builder.options.val_share,
        faults=builder.faults,
        split_faults=builder.split_faults,
        findings=builder.findings,
        labelled=np.array([record.labelled for record in records], bool),
        own_category_ids=list(_own_category_ids(builder, classes, category_ids)),
    )


def _merge_repeats(builder: IndexBuilder, rows: np.ndarray) -> np.ndarray:
    """Keep one record for an image that two files annotate alike, as a trainval file does."""
    if len({record.path for record in builder.records}) == len(builder.records):
        return rows
    first: dict[str, int] = {}
    twin = np.arange(len(builder.records))
    for image, record in enumerate(builder.records):
        if record.path is not None and image not in builder.faults:
            twin[image] = first.setdefault(record.path, image)
    kept = twin == np.arange(len(twin))
    offsets = np.searchsorted(rows[:, _IMAGE], np.arange(len(twin) + 1))
    for image in np.flatnonzero(~kept).tolist():
        ours, theirs = (
            sorted(rows[offsets[i] : offsets[i + 1], _NAME:_LINE].tolist())
            for i in (image, twin[image])
        )
        if ours != theirs:
            builder.add_fault(
                int(twin[image]),
                f"{builder.where(twin[image])} and {builder.where(image)} give different boxes for "
                f"{builder.records[image].path}. "
                "Pass the annotation file or folder to use as the path.",
            )
    number = (kept.cumsum() - 1)[twin].tolist()
    builder.records = [record for record, keep in zip(builder.records, kept) if keep]
    builder.faults = {number[image]: fault for image, fault in builder.faults.items()}
    builder.splits = {name: [number[i] for i in images] for name, images in builder.splits.items()}
    builder.other_readings = {
        text: {number[i] for i in images} for text, images in builder.other_readings.items()
    }
    for group in builder.findings.values():
        group.images = array("q", (image if image < 0 else number[image] for image in group.images))
    rows = rows[kept[rows[:, _IMAGE].astype(np.intp)]]
    rows[:, _IMAGE] = np.array(number)[rows[:, _IMAGE].astype(np.intp)]
    return rows


def _image_sizes(builder: IndexBuilder, rows: np.ndarray) -> np.ndarray:
    """Find each image's size. A declared size is checked if a box exceeds it, or if not trusted."""
    sizes = [record.declared or (1, 1) for record in builder.records]
    owners = rows[:, _IMAGE].astype(np.intp)
    beyond = (rows[:, 4:6] > np.array(sizes).reshape(-1, 2)[owners, ::-1] + 1).any(axis=1)
    exceeded = set(owners[beyond].tolist())
    for image, record in enumerate(builder.records):
        trusted = builder.trust_sizes and record.declared and image not in exceeded
        if trusted or record.path is None:
            continue
        try:
            size = read_size(builder.full_path(record.path), builder.options.exif, record.declared)
        except DatasetError as error:
            builder.add_fault(image, error.reason, DAMAGED_IMAGES)
            continue
        sizes[image] = size
        if record.declared not in (None, size):
            found = wrong_size(builder.where(image), record.declared, size)
            builder.findings.add(WRONG_SIZES, found, image)
    return np.array(sizes, np.int32).reshape(-1, 2)


def _note_rows(builder: IndexBuilder, finding: Finding, rows: np.ndarray) -> None:
    def examples() -> Iterator[str]:
        names = list(builder.names)
        for row in rows:
            corners = row[_CORNERS].round(2).tolist()
            what = names[int(row[_NAME])] if finding is OTHER_CLASSES else corners
            yield f"{builder.where(int(row[_IMAGE]), row[_LINE])}: {what!r}"

    builder.findings.add_many(finding, rows[:, _IMAGE].astype(np.int64).tolist(), examples())


def _assign_labels(builder: IndexBuilder, rows: np.ndarray, classes: list[str]) -> np.ndarray:
    """Replace each box's name by its label."""
    label_of = {normalise_name(name): label for label, name in enumerate(classes) if label}
    rename = builder.options.rename or {}
    names = [rename.get(name, name) for name in map(normalise_name, builder.names)]
    rows = rows[np.array([name is not None for name in names], bool)[rows[:, _NAME].astype(int)]]
    labels = np.array([label_of.get(name or "", 0) for name in names], np.int64)
    labels = labels[rows[:, _NAME].astype(np.intp)]
    if not labels.all():
        others = rows[labels == 0]
        if builder.options.on_other_class == "raise":
            _add_class_faults(builder, others, classes)
        else:
            _note_rows(builder, OTHER_CLASSES, others)
        rows, labels = rows[labels != 0], labels[labels != 0]
    rows[:, _NAME] = labels
    return rows


def _add_class_faults(builder: IndexBuilder, rows: np.ndarray, classes: list[str]) -> None:
    names = list(builder.names)
    for count, row in enumerate(rows[np.unique(rows[:, _IMAGE], return_index=True)[1]]):
        image, name = int(row[_IMAGE]), names[int(row[_NAME])]
        is_worth_a_search = count < 3 or len(classes) < 100
        known = nearest_names(name, classes[1:]) if is_worth_a_search else "the classes"
        builder.add_fault(
            image,
            f"{builder.where(image, row[_LINE])}: the class {name[:200]!r} is not among {known}. "
            'Add it to classes, or pass on_other_class="drop".',
            OTHER_CLASSES,
        )


def _note_background_classes(builder: IndexBuilder, classes: list[str], rows: np.ndarray) -> None:
    for label, name in enumerate(classes[1:], 1):
        if "background" in name.lower() and is_background(name) and label not in rows[:, _NAME]:
            builder.findings.add(BACKGROUND_CLASSES, f"{name!r} is the label {label}")


def _apply_box_rules(builder: IndexBuilder, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Clip and drop boxes as the collate would, and count each change as a finding."""
    images, boxes = rows[:, _IMAGE].astype(np.intp), rows[:, _CORNERS]
    frames = sizes.T.take(images, axis=1).T
    normalised = np.array([record.normalised for record in builder.records], bool)[images]
    boxes[normalised] *= np.tile(frames[normalised, ::-1], 2)
    statuses = classify_boxes(boxes, frames)
    clipped = clip_boxes(boxes, frames).astype(np.float32)
    vanished = (classify_boxes(clipped, frames) != BoxStatus.VALID) & (
        statuses <= BoxStatus.EXCEEDS_IMAGE
    )
    statuses[vanished] = BoxStatus.EMPTY

    for reading, concerned in builder.other_readings.items():
        if (statuses[np.isin(images, list(concerned))] != BoxStatus.VALID).any():
            builder.findings.add(AMBIGUITIES, reading)
    if builder.options.on_bad_file == "raise":
        _refuse_mostly_invalid_splits(builder, rows, statuses > BoxStatus.EMPTY)
    for status, finding in _BAD_BOXES.items():
        _note_rows(builder, finding, rows[statuses == status])
    rows[:, _CORNERS] = clipped
    return select_rows(rows, statuses <= BoxStatus.EXCEEDS_IMAGE)


def _refuse_mostly_invalid_splits(
    builder: IndexBuilder, rows: np.ndarray, is_wrong: np.ndarray
) -> None:
    """Refuse a split in which most boxes are invalid, since its numbers mean something else."""
    if is_wrong.sum() < _MANY_WRONG:
        return
    images = rows[:, _IMAGE].astype(np.intp)
    groups = [np.isin(images, members) for members in builder.splits.values()]
    for group in (*groups, ~np.any([*groups, np.zeros_like(is_wrong)], axis=0)):
        wrong = is_wrong & group
        if wrong.sum() >= _MANY_WRONG and wrong.sum() > group.sum() / 2:
            first = rows[wrong.argmax()]
            message = (
                f"{builder.where(int(first[_IMAGE]), first[_LINE])}: "
                f"{first[_CORNERS].round(2).tolist()} is one of {wrong.sum():,} boxes, out of "
                f"{group.sum():,}, that are inverted or outside their image. Check the order and "
                "the meaning of the coordinates, which box_format= sets for a table, and whether "
                "the images were resized after they were labelled."
            )
            for image in np.unique(images[wrong]).tolist():
                builder.add_fault(image, message)


def _class_list(builder: IndexBuilder) -> tuple[list[str], list[int | str | None]]:
    """Make one class list for all splits, with the background, and give each class's file id."""
    if max(len(builder.names), len(builder.categories)) > MAX_CLASSES:
        raise TooManyClassesError
    declared = {normalise_name(name): original for name, original in builder.categories.items()}
    names = builder.options.names
    if names is None:
        met = set(map(normalise_name, builder.names))
        if builder.ordered:
            names = [*declared, *sorted(met - declared.keys())]
        else:
            names = sorted(met | declared.keys())
            if all(name.isdecimal() and len(name) < 19 for name in names):
                names.sort(key=int)
        names = ClassMap((BACKGROUND, *names)).renamed(builder.options.rename).classes
    originals = [declared.get(normalise_name(name)) for name in names]
    numbered = [
        label if original is None else original for label, original in enumerate(originals, 1)
    ]
    return [BACKGROUND, *names], [None, *numbered]


def _own_category_ids(
    builder: IndexBuilder, classes: list[str], usual: list[int | str | None]
) -> Iterator[tuple[np.ndarray, list[int | str | None]]]:
    """Yield the rows and the category ids of each file whose ids are not the ``usual`` ones.

    A class that the file lacks gets None, if the file uses its usual id for another class.
    """
    rows_of = defaultdict(list)
    for row, record in enumerate(builder.records if len(builder.categories_by_file) > 1 else ()):
        rows_of[record.source].append(row)
    for file, declared in builder.categories_by_file.items():
        taken = set(declared.values())
        ids = [
            declared.get(normalise_name(name), None if original in taken else original)
            for name, original in zip(classes, usual)
        ]
        if ids != usual and file in rows_of:
            yield np.array(rows_of[file]), ids
