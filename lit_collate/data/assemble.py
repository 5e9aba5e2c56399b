"""Turning a reader's draft into an index: sizes, classes, box rules and splits."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from lit_collate.core import boxes as rules
from lit_collate.core.boxes import Verdict
from lit_collate.core.errors import DatasetError
from lit_collate.data.classes import class_list, similar_names, tidy
from lit_collate.data.draft import COLUMNS, Draft, keep
from lit_collate.data.findings import wrong_size
from lit_collate.data.images import read_size
from lit_collate.data.index import Index, Names
from lit_collate.data.limits import MAX_BOXES, too_many_boxes
from lit_collate.data.tree import stem_of

_IMAGE, _NAME, _CORNERS, _LINE = 0, 1, slice(2, 6), 6


def assemble(draft: Draft, format: str, labelled: bool = True) -> Index:
    rows = _merge_repeats(draft, draft.box_rows())
    _check_counts(draft, rows)
    sizes = _sizes(draft, rows)
    classes, category_ids = class_list(draft)
    rows = _labelled(draft, keep(rows, ~np.isin(rows[:, _IMAGE], list(draft.faults))), classes)
    rows = _by_the_rules(draft, rows, sizes)

    entries = draft.entries
    declared = {
        name: np.array(list(dict.fromkeys(ids)), np.int64) for name, ids in draft.splits.items()
    }
    _note_overlaps(draft, declared)
    for names in similar_names(draft.names.keys() | draft.categories.keys()):
        draft.findings.add("similar-classes", names)
    return Index(
        root=draft.tree.root,
        format=format,
        exif=draft.options.exif,
        paths=Names([entry.path or "" for entry in entries]),
        ids=Names([entry.id for entry in entries]),
        sizes=sizes,
        offsets=np.searchsorted(rows[:, _IMAGE], np.arange(len(entries) + 1)),
        boxes=rows[:, _CORNERS].astype(np.float32, order="C"),
        labels=rows[:, _NAME].astype(np.int64),
        fields={
            name: rows[:, COLUMNS.index(name)].astype(np.float32 if name == "area" else bool)
            for name in sorted(draft.fields)
        },
        classes=classes,
        category_ids=category_ids,
        declared_splits=declared,
        split_seed=draft.options.split_seed,
        faults=draft.faults,
        findings=draft.findings,
        labelled=labelled,
    )


def _merge_repeats(draft: Draft, rows: np.ndarray) -> np.ndarray:
    """Keep one entry for an image that two files annotate alike, as a trainval file does."""
    if len({entry.path for entry in draft.entries}) == len(draft.entries):
        return rows
    first: dict[str, int] = {}
    twin = np.arange(len(draft.entries))
    for image, entry in enumerate(draft.entries):
        if entry.path is not None and image not in draft.faults:
            twin[image] = first.setdefault(entry.path, image)
    kept = twin == np.arange(len(twin))
    offsets = np.searchsorted(rows[:, _IMAGE], np.arange(len(twin) + 1))
    for image in np.flatnonzero(~kept).tolist():
        ours, theirs = (
            sorted(rows[offsets[i] : offsets[i + 1], _NAME:_LINE].tolist())
            for i in (image, twin[image])
        )
        if ours != theirs:
            draft.fault(
                int(twin[image]),
                f"{draft.where(twin[image])} and {draft.where(image)} give different boxes for "
                f"{draft.entries[image].path}. "
                "Pass the annotation file or folder to use as the path.",
            )
    number = (kept.cumsum() - 1)[twin].tolist()
    draft.entries = [entry for entry, keep in zip(draft.entries, kept) if keep]
    draft.faults = {number[image]: fault for image, fault in draft.faults.items()}
    draft.splits = {name: [number[i] for i in images] for name, images in draft.splits.items()}
    rows = rows[kept[rows[:, _IMAGE].astype(np.intp)]]
    rows[:, _IMAGE] = np.array(number)[rows[:, _IMAGE].astype(np.intp)]
    return rows


def _check_counts(draft: Draft, rows: np.ndarray) -> None:
    counts = np.bincount(rows[:, _IMAGE].astype(np.intp))
    for image in np.flatnonzero(counts > MAX_BOXES).tolist():
        draft.fault(image, too_many_boxes(draft.where(image)))


def _sizes(draft: Draft, rows: np.ndarray) -> np.ndarray:
    """Each image's size. A trusted one is still looked up if a box does not fit it."""
    sizes = [entry.declared or (1, 1) for entry in draft.entries]
    owners = rows[:, _IMAGE].astype(np.intp)
    beyond = (rows[:, 4:6] > np.array(sizes).reshape(-1, 2)[owners, ::-1] + 1).any(axis=1)
    doubtful = set(owners[beyond].tolist())
    for image, entry in enumerate(draft.entries):
        trusted = draft.trust_sizes and entry.declared and image not in doubtful
        if trusted or entry.path is None:
            continue
        try:
            size = read_size(draft.tree.full(entry.path), draft.options.exif, entry.declared)
        except DatasetError as error:
            draft.fault(image, str(error), "unreadable-image")
            continue
        sizes[image] = size
        if entry.declared not in (None, size):
            found = wrong_size(draft.where(image), entry.declared, size)
            draft.findings.add("wrong-size", found, image)
    return np.array(sizes, np.int32).reshape(-1, 2)


def _note_rows(draft: Draft, code: str, rows: np.ndarray) -> None:
    def examples() -> Iterator[str]:
        names = list(draft.names)
        for row in rows:
            what = (
                names[int(row[_NAME])] if code == "other-class" else row[_CORNERS].round(2).tolist()
            )
            yield f"{draft.where(int(row[_IMAGE]), row[_LINE])}: {what!r}"

    draft.findings.add_many(code, rows[:, _IMAGE].astype(np.int64).tolist(), examples())


def _labelled(draft: Draft, rows: np.ndarray, classes: list[str]) -> np.ndarray:
    """Replace each box's name by its label."""
    label_of = {tidy(name): label for label, name in enumerate(classes) if label}
    labels = np.array([label_of.get(tidy(name), 0) for name in draft.names], np.int64)
    labels = labels[rows[:, _NAME].astype(np.intp)]
    if not labels.all():
        others = rows[labels == 0]
        if draft.options.on_other_class == "raise":
            raise DatasetError(
                f"{draft.where(int(others[0, _IMAGE]), others[0, _LINE])}: the class "
                f"{list(draft.names)[int(others[0, _NAME])]!r} is not among {classes[1:]}. "
                'Add it to classes, or pass on_other_class="drop".'
            )
        _note_rows(draft, "other-class", others)
        rows, labels = rows[labels != 0], labels[labels != 0]
    rows[:, _NAME] = labels
    return rows


def _by_the_rules(draft: Draft, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Clip and drop as the collate would, and note each box."""
    images, boxes = rows[:, _IMAGE].astype(np.intp), rows[:, _CORNERS]
    frames = sizes.T.take(images, axis=1).T
    normalised = np.array([entry.normalised for entry in draft.entries], bool)[images]
    boxes[normalised] *= np.tile(frames[normalised, ::-1], 2)
    verdicts = rules.judge(boxes, frames)
    clipped = rules.clip(boxes, frames).astype(np.float32)
    vanished = (rules.judge(clipped, frames) != Verdict.FINE) & (verdicts <= Verdict.POKES_OUT)
    verdicts[vanished] = Verdict.EMPTY

    wrong = verdicts > Verdict.EMPTY
    if wrong.sum() >= 10 and wrong.mean() > 0.5 and draft.options.on_bad_file == "raise":
        first = int(wrong.argmax())
        raise DatasetError(
            f"{draft.where(images[first], rows[first, _LINE])}: {boxes[first].round(2).tolist()} "
            f"is one of {wrong.sum():,} boxes, out of {len(boxes):,}, that are inverted or "
            "outside their image. Check the order and the meaning of the coordinates, and "
            "whether the images were resized after they were labelled."
        )
    for verdict, code in rules.CODES.items():
        _note_rows(draft, code, rows[verdicts == verdict])
    rows[:, _CORNERS] = clipped
    return keep(rows, verdicts <= Verdict.POKES_OUT)


def _note_overlaps(draft: Draft, splits: dict[str, np.ndarray]) -> None:
    ids = {
        name: {draft.entries[row].id: row for row in splits[name].tolist()}
        for name in ("train", "val", "test", *(() if "train" in splits else ("trainval",)))
        if name in splits
    }
    for one, other in combinations(ids, 2):
        # Per-split COCO exports number their images from 0 in each file: the names must agree too.
        shared = [
            (key, row)
            for key, row in ids[other].items()
            if key in ids[one]
            and stem_of(draft.entries[row].path or "")
            == stem_of(draft.entries[ids[one][key]].path or "")
        ]
        if {one, other} != {"val", "trainval"}:
            examples = (f"{key!r} is in {one} and {other}" for key, _ in shared)
            draft.findings.add_many("shared-id", [row for _, row in shared], examples)
