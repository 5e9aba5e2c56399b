"""Auditing a dataset on disk."""

from collections import defaultdict
from functools import partial

import numpy as np

from lit_collate.auditing.boxes import note_areas, note_boxes
from lit_collate.auditing.images import inspect_image
from lit_collate.auditing.report import Report
from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import Size
from lit_collate.data.findings import Findings, wrong_size
from lit_collate.data.index import Index
from lit_collate.data.progress import map_with_progress


def audit_index(index: Index, rows: np.ndarray, canvas: Size | None) -> Report:
    findings = index.findings.concerning(rows)

    for row in rows[np.isin(rows, list(index.faults))].tolist():
        code, message = index.faults[row]
        findings.add("unreadable-annotation" if code == "other-class" else code, message)
    readable = [row for row in rows.tolist() if row not in index.faults]
    counts, by_content = np.zeros(len(index.classes), np.int64), defaultdict(list)
    inspections = map_with_progress(partial(inspect_image, index), readable, "Checking images")
    for content, row in zip(inspections, readable):
        path, own = index.path(row), slice(index.offsets[row], index.offsets[row + 1])
        if isinstance(content, DatasetError):
            findings.add("unreadable-image", str(content))
        else:
            by_content[content.digest, content.size].append(row)
            if content.size != index.size(row):
                findings.add("wrong-size", wrong_size(path, index.size(row), content.size))
            if content.flatness:
                findings.add("image-flat", content.flatness)
        if "area" in index.fields:
            note_areas(findings, path, index.boxes[own], index.fields["area"][own])
        np.add.at(counts, index.labels[own], 1)
        note_boxes(findings, path, index.boxes[own], index.labels[own], index.size(row), canvas)
    _note_shared_images(findings, index, [twins for twins in by_content.values() if len(twins) > 1])

    splits = {name: int(np.isin(index.splits[name], rows).sum()) for name in index.split_names}
    if index.made_val:
        splits = {f"{name} (made)" if name == "val" else name: n for name, n in splits.items()}
    return Report(
        f"{index.root} ({index.format.upper()})",
        len(rows),
        int(counts.sum()),
        {name: n for name, n in splits.items() if n and name != "trainval"},
        dict(zip(index.classes[1:], counts[1:].tolist())),
        findings.problems(),
    )


def _note_shared_images(findings: Findings, index: Index, groups: list[list[int]]) -> None:
    members = {
        name: set(index.splits[name].tolist())
        for name in ("train", "val", "test")
        if name in index.split_names
    }
    for twins in groups:
        homes = {name: row for name in members for row in twins if row in members[name]}
        if len(set(homes.values())) > 1:
            findings.add(
                "shared-image",
                " = ".join(f"{index.path(row)} ({name})" for name, row in homes.items()),
            )
