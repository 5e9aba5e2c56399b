"""Turn what a reader found into an index: sizes, classes, box rules and splits."""

import zlib
from array import array

import numpy as np

from lit_collate.io.index import class_list
from lit_collate.io.index.box_rules import apply_box_rules
from lit_collate.io.index.builder import (
    COLUMNS,
    CORNERS,
    IMAGE,
    KINDS,
    LINE,
    MAX_BOXES,
    NAME,
    IndexBuilder,
    select_rows,
    too_many_boxes,
)
from lit_collate.io.index.class_list import DROPPED_CLASSES, OTHER_CLASSES
from lit_collate.io.index.identities import make_ids_distinct
from lit_collate.io.index.ignored_regions import with_ignored_regions
from lit_collate.io.index.index import Index, PackedNames
from lit_collate.io.index.shape_rules import ShapeRules, flip_pairs
from lit_collate.io.index.sizes import image_sizes
from lit_collate.io.splits import Folder
from lit_collate.structures.classes import UNKNOWN, ClassMap, normalise_name


def build_index(builder: IndexBuilder, format: str, has_stem_ids: bool = False) -> Index:
    rows = _merge_repeats(builder, builder.box_rows())
    for image in np.flatnonzero(np.bincount(rows[:, IMAGE].astype(np.intp)) > MAX_BOXES).tolist():
        with builder.reading(image):
            raise too_many_boxes(builder.where(image))
    sizes, scales = image_sizes(builder, rows)
    classes = class_list.final_classes(builder, class_list.own_classes(builder))
    category_ids = class_list.category_ids(builder, classes)
    class_list.note_two_spellings(builder, *rows[:, [IMAGE, NAME]].astype(np.intp).T)
    rows = select_rows(rows, ~np.isin(rows[:, IMAGE], list(builder.faults)))
    own_classes = _own_classes(builder, rows)
    rows = _assign_labels(builder, rows, classes)
    rows = with_ignored_regions(builder, apply_box_rules(builder, rows, sizes), sizes, classes)
    shapes = ShapeRules(builder, rows, sizes, scales)

    records = builder.records
    declared = {
        name: np.array(list(dict.fromkeys(ids)), np.int64) for name, ids in builder.splits.items()
    }
    make_ids_distinct(builder, has_stem_ids)
    class_list.note_odd_names(builder.findings, classes, rows[:, NAME])
    return Index(
        root=builder.file_index.root,
        format=format,
        exif=builder.options.exif,
        paths=PackedNames([record.path or "" for record in records]),
        ids=PackedNames([record.id for record in records]),
        sizes=sizes,
        offsets=np.searchsorted(rows[:, IMAGE], np.arange(len(records) + 1)),
        boxes=rows[:, CORNERS].astype(np.float32, order="C"),
        labels=rows[:, NAME].astype(np.int64),
        fields={
            name: rows[:, COLUMNS.index(name)].astype(np.float32 if name == "area" else bool)
            for name in sorted(builder.fields)
        }
        | shapes.fields(),
        masks=shapes.masks(),
        shape_kinds=rows[:, KINDS].astype(np.uint8),
        keypoint_names=builder.shapes.keypoint_names or None,
        flip_pairs=flip_pairs(builder),
        classes=list(classes.names),
        category_ids=category_ids,
        folders=[
            Folder(
                np.arange(len(records)),
                declared,
                "val" in builder.split_faults,
                builder.file_index.root,
            )
        ],
        own_paths=PackedNames([record.path or record.id for record in records]),
        own_classes=own_classes,
        split_seed=builder.options.split_seed,
        val_share=builder.options.val_share,
        faults=builder.faults,
        split_faults=builder.split_faults,
        findings=builder.findings,
        labelled=np.array([record.labelled for record in records], bool),
        own_category_ids=list(class_list.category_ids_by_file(builder, classes, category_ids)),
    ).grouped_by(builder.options.group_by)


def _own_classes(builder: IndexBuilder, rows: np.ndarray) -> np.ndarray:
    """Give each box its image and a number for its name, which is the same in every folder."""
    numbers = np.array([zlib.crc32(ascii(name).encode()) for name in builder.names], np.int64)
    images, names = rows[:, [IMAGE, NAME]].astype(np.int64).T
    return np.column_stack([images, numbers[names]])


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
    offsets = np.searchsorted(rows[:, IMAGE], np.arange(len(twin) + 1))
    for image in np.flatnonzero(~kept).tolist():
        ours, theirs = (
            sorted(rows[offsets[i] : offsets[i + 1], NAME:LINE].tolist())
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
    for group in builder.findings.values():
        group.images = array("q", (image if image < 0 else number[image] for image in group.images))
    rows = rows[kept[rows[:, IMAGE].astype(np.intp)]]
    rows[:, IMAGE] = np.array(number)[rows[:, IMAGE].astype(np.intp)]
    return rows


def _assign_labels(builder: IndexBuilder, rows: np.ndarray, classes: ClassMap) -> np.ndarray:
    """Replace each box's name by its label. A box that gets none is dropped, or is a fault."""
    options, own = builder.options, ClassMap.by_label(builder.names, first_label=0)
    names = [(options.rename or {}).get(name) or name for name in own.names]
    table = own.translation(classes, options.rename)
    is_refused = table == UNKNOWN
    if options.on_other_class == "drop":  # only a name that was taken for the background
        first = normalise_name(str(next(iter(options.classes or classes.names))))
        is_refused &= np.array([name == first for name in names], bool)
    numbers = rows[:, NAME].astype(np.intp)
    refused = rows[is_refused[numbers]]
    for count, row in enumerate(refused[np.unique(refused[:, IMAGE], return_index=True)[1]]):
        image, name = int(row[IMAGE]), names[int(row[NAME])][:200]
        is_worth_a_search = count < 3 or len(classes) < 100
        unknown = classes.describe_unknown(name) if is_worth_a_search else f"{name!r}."
        message = f"{builder.where(image, row[LINE])} has the class {unknown}"
        if options.on_other_class == "raise":
            message += ' on_other_class="drop" drops all classes that are not listed.'
        builder.add_fault(image, message, OTHER_CLASSES)
    dropped = rows[((table < 0) & ~is_refused)[numbers]]
    examples = (
        f"{builder.where(int(row[IMAGE]), row[LINE])}: {own.names[int(row[NAME])]!r}"
        for row in dropped
    )
    builder.findings.add_many(DROPPED_CLASSES, dropped[:, IMAGE].astype(int).tolist(), examples)
    rows[:, NAME] = table[numbers]
    return select_rows(rows, rows[:, NAME] > 0)
