"""Auditing a data set on disk."""

import hashlib
from collections import defaultdict

import numpy as np

from lit_collate.auditing.boxes import as_problems, note_boxes
from lit_collate.auditing.report import Report
from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import Size
from lit_collate.data.findings import Findings, wrong_size
from lit_collate.data.images import decode
from lit_collate.data.index import Index
from lit_collate.data.parallel import in_threads


def audit_index(index: Index, rows: np.ndarray, canvas: Size | None) -> Report:
    findings = index.findings.of(rows)

    def look(row: int) -> tuple[bytes, Size] | DatasetError:
        try:
            image, size = decode(index.path(row), index.exif, index.size(row))
        except DatasetError as error:
            return error
        return hashlib.sha1(
            image.permute(1, 2, 0).numpy().data, usedforsecurity=False
        ).digest(), size

    for row in rows[np.isin(rows, list(index.faults))].tolist():
        findings.add(*index.faults[row])
    sound = [row for row in rows.tolist() if row not in index.faults]
    counts, by_content = np.zeros(len(index.classes), np.int64), defaultdict(list)
    for seen, row in zip(in_threads(look, sound, "Checking images"), sound):
        path, own = index.path(row), slice(index.offsets[row], index.offsets[row + 1])
        if isinstance(seen, DatasetError):
            findings.add("unreadable-image", str(seen))
        else:
            by_content[seen].append(row)
            if seen[1] != index.size(row):
                findings.add("wrong-size", wrong_size(path, index.size(row), seen[1]))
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
        as_problems(findings),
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
