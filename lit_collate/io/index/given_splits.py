"""Decide which parts of a dataset are its train, val and test, and say what is left or merged."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable

from lit_collate.io.dependencies import have_same_bytes
from lit_collate.io.index.builder import PASSED_OVER, IndexBuilder
from lit_collate.io.index.findings import Finding
from lit_collate.io.index.identities import UNANNOTATED_IMAGES
from lit_collate.io.index.index import Index
from lit_collate.io.index.split_parts import Part, Parts, part_of_folder, parts_along
from lit_collate.io.locate.paths import folder_of, name_of
from lit_collate.io.split_names import (
    STANDARD_SPLITS,
    find_split,
    is_held_out,
    is_like_val,
    other_words,
    role_of,
    split_of_folder,
)
from lit_collate.problems import Code, Problem, plural

UNUSED_SPLITS = Finding(
    Code(
        "unused-split",
        "warning",
        meaning="Labelled images are in none of the splits train, val and test.",
        fix='Give their split to a loader, as in `splits={"test": "holdout"}`, or move the images.',
    ),
    "Sets of labelled images that are neither trained on nor scored",
    shown=0,
)
SEVERAL_SPLITS = Finding(
    Code(
        "several-splits",
        "warning",
        meaning="Several splits could serve as one of train, val and test.",
        fix='Ask for one by its name, as in `splits={"train": "train2017"}`.',
    ),
    "Splits that were merged, or chosen from several",
    shown=0,
)

_COMPARED_IMAGES = 20


def assign_splits(builder: IndexBuilder, parts: Parts) -> None:
    """Set the builder's splits. A part that is not a standard split keeps its own name."""
    if builder.one_split_is_whole and len(parts) == 1 and not builder.split_faults:
        parts = {}
    chosen = _choose(builder, parts)
    splits = {role: [row for part in own for row in parts[part]] for role, own in chosen.items()}
    for part, name in _own_names(parts, chosen).items():
        if name != role_of(name):
            splits.setdefault(name, []).extend(parts[part])
    for role, own in chosen.items():
        if max(Counter(part.place for part in own).values()) > 1:
            merged = ", ".join(sorted({part.name for part in own}))
            builder.findings.add(SEVERAL_SPLITS, f"{role} is all of {merged}")
    if splits.keys() - chosen.keys() and not splits.keys() & {"train", "trainval"}:
        _pool_for_training(builder, splits)
    builder.splits = splits
    if splits.keys() & {"train", "trainval"}:
        _note_unused(builder)


def _choose(builder: IndexBuilder, parts: Parts) -> dict[str, list[Part]]:
    """Choose the parts that make up each standard split."""
    chosen: dict[str, list[Part]] = {}
    passed_over = set()  # test1 goes with train1
    has_rest = sum(map(len, parts.values())) < len(builder.records)
    for role in STANDARD_SPLITS:
        candidates = sorted((p for p in parts if role_of(p.name) == role), key=str)
        candidates = [part for part in candidates if part.name != "test-dev"]  # COCO's challenge
        if role == "val" and not candidates and (chosen or has_rest):
            like_val = sorted((part for part in parts if is_like_val(part.name)), key=str)
            candidates = [part for part in like_val if part.name == like_val[0].name]
        own = _plainest([part for part in candidates if part.variant not in passed_over])
        if role.startswith("train"):
            if _are_folds(builder, parts, own):
                folds = ", ".join(_with_place(part) for part in own)
                message = f"{folds} divide the same images in different ways. The first is used"
                builder.findings.add(SEVERAL_SPLITS, message)
                own = own[:1]
            passed_over |= {part.variant for part in candidates} - {part.variant for part in own}
        if own:
            chosen[role] = own
    return chosen


def _plainest(parts: list[Part]) -> list[Part]:
    """Drop each part that lies beside one with a plainer name, as ``train1`` beside ``train``."""
    beside = defaultdict(list)
    for part in parts:
        beside[part.place].append(other_words(part.name))
    return [
        part
        for part in parts
        if not any(words < part.variant[1] for words in beside[part.place] + beside[None])
    ]


def _are_folds(builder: IndexBuilder, parts: Parts, trains: list[Part]) -> bool:
    """Whether most images that one training part holds out are in the other training parts."""
    variants = {part.variant for part in trains}
    held_out = next((p for p in parts if is_held_out(p.name) and p.variant in variants), None)
    if held_out is None or len(variants) < 2:
        return False

    def files(rows: Iterable[int]) -> list[str]:
        return [builder.full_path(path) for row in rows if (path := builder.records[row].path)]

    trained = defaultdict(list)
    for file in files(row for p in trains if p.variant != held_out.variant for row in parts[p]):
        trained[name_of(file)].append(file)
    sample = list(filter(os.path.isfile, files(parts[held_out][:_COMPARED_IMAGES])))
    shared = sum(
        any(have_same_bytes(file, twin) for twin in filter(os.path.isfile, twins))
        for file in sample
        if (twins := trained[name_of(file)])
    )
    return shared > len(sample) / 2


def _with_place(part: Part) -> str:
    return f"{part.place}/{part.name}" if part.place else part.name


def _own_names(parts: Parts, chosen: dict[str, list[Part]]) -> dict[Part, str]:
    """Name the parts that can be read alone. One gets its folder if its name is in use."""
    taken = {part for own in chosen.values() for part in own}
    in_use, others = {part.name for part in taken}, (part for part in parts if part not in taken)
    names = {part: _with_place(part) if part.name in in_use else part.name for part in others}
    have_other_words = len(set(map(other_words, in_use))) > 1  # not so pets_train and pets_val
    for role, own in chosen.items():
        spellings = {part.name for part in parts if role_of(part.name) == role}
        for part in own:
            is_odd = have_other_words and role_of(part.name) and not split_of_folder(part.name)
            if is_odd or len(spellings) > 1:
                names[part] = part.name
    return names


def _pool_for_training(builder: IndexBuilder, splits: dict[str, list[int]]) -> None:
    """Where no part is for training, train on all that no name holds out."""
    held_out = {row for name, rows in splits.items() if is_held_out(name) for row in rows}
    pool = [row for row, one in enumerate(builder.records) if one.labelled and row not in held_out]
    pooled = [name for name, rows in splits.items() if not held_out.issuperset(rows)]
    if pool and len(pooled) > 1:
        builder.findings.add(SEVERAL_SPLITS, f"train is all of {', '.join(sorted(pooled))}")
    if pool and held_out:
        splits["train"] = pool


def _note_unused(builder: IndexBuilder) -> None:
    """Note each set of labelled images that no standard split has, by the row of its first."""
    records, splits = builder.records, builder.splits
    names = ("train", "val", "test") if {"train", "val"} <= splits.keys() else STANDARD_SPLITS
    known = {records[row].path for name in names for row in splits.get(name, ())}
    unused = {row for row, one in enumerate(records) if one.labelled and one.path not in known}
    unused -= {row for row in unused if records[row].path is None}
    for name in sorted(splits):
        if rows := sorted(unused.intersection(splits[name])):
            example = f"{plural(len(rows), 'image')} of the split {name!r}"
            builder.findings.add(UNUSED_SPLITS, example, rows[0])
    unused.difference_update(*splits.values())
    if unused:
        example = f"{plural(len(unused), 'image')} in no split, such as {records[min(unused)].path}"
        finding = PASSED_OVER if builder.has_other_tasks else UNUSED_SPLITS
        builder.findings.add(finding, example, min(unused))


def check_split_folders(builder: IndexBuilder, parts: Parts) -> None:
    """Refuse a split whose folder has images but no annotations. A test split may lack them."""
    used = {folder_of(record.path) for record in builder.records if record.path}
    annotated = {part for folder in used for part in parts_along(folder)}
    homes = {part.place for folder in used if (part := part_of_folder(folder))}
    roles = {"val" if is_like_val(part.name) else role_of(part.name) for part in parts}
    for folder in sorted(set(map(folder_of, builder.file_index.images.paths)) - used):
        if folder in builder.unnamed_folders:
            continue
        like_val = (part for part in parts_along(folder) if is_like_val(part.name))
        part = part_of_folder(folder) or next(like_val, None)
        if part is None or part in annotated or part.place not in homes:
            continue
        annotated.add(part)
        role, path = role_of(part.name) or "val", builder.full_path(folder)
        if role == "test" or (role in roles and is_like_val(part.name)):
            builder.findings.add(PASSED_OVER, f"{path}, whose images have no annotations")
        elif role in roles:
            builder.findings.add(UNANNOTATED_IMAGES, f"those in {path}")
        else:
            builder.refuse_unannotated_split(role, folder)


def training_warnings(index: Index, used: Iterable[str | None]) -> list[Problem]:
    """The warnings for whoever reads the training split. The splits ``used`` are read too."""
    names = (find_split(name, index.splits) for name in used if name)
    in_use, lines = [index.splits[name] for name in names if name in index.splits], []
    for finding in (SEVERAL_SPLITS, UNUSED_SPLITS):
        if group := index.findings.get(finding):
            pairs = zip(group.images, group.examples)
            if examples := [text for row, text in pairs if not any(row in rows for rows in in_use)]:
                message = f"{finding.summary}: {'; '.join(examples[:5])}. {finding.code.fix}"
                lines.append(finding.code.warning(message))
    return lines
