"""Auditing a dataset on disk."""

import hashlib
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_collate.checks.report import Report
from lit_collate.checks.rules import IMAGE_FLAT
from lit_collate.io.index.builder import DAMAGED_IMAGES
from lit_collate.io.index.findings import WRONG_SIZES, Finding, Findings, wrong_size
from lit_collate.io.index.index import Index
from lit_collate.io.parallel import map_with_progress
from lit_collate.problems import Code, DatasetError
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.geometry import Size, resize_geometry

WRONG_AREA = Code(
    "wrong-area",
    "audit",
    meaning="A COCO `area` does not fit its box.",
    fix="Correct the areas, which decide the size ranges of COCO's metric.",
)
SHARED_IMAGE = Code(
    "shared-image",
    "audit",
    meaning="Two splits have an image with the same pixels.",
    fix="Keep each image in one split only.",
)
DUPLICATE_BOX = Code(
    "duplicate-box",
    "audit",
    meaning="An image has the same box twice.",
    fix="Remove the copies.",
)
SMALL_BOX = Code(
    "small-box",
    "audit",
    meaning="A box would be too small to find after the resize.",
    fix="Train at a larger size.",
)

WRONG_AREAS = Finding(WRONG_AREA, "Areas that do not fit their box")
SHARED_IMAGES = Finding(SHARED_IMAGE, "Identical images shared between splits")
DUPLICATE_BOXES = Finding(DUPLICATE_BOX, "Duplicate boxes")
SMALL_BOXES = Finding(SMALL_BOX, "Boxes under 2 px after the resize")
FLAT_IMAGES = Finding(
    IMAGE_FLAT,
    "Images of over 8 bits that become almost one colour at 8 bits",
    "Stretch them to their whole range, all in the same way.",
)

_FEW_LEVELS = 16
"""A 12-bit image that is stored as 16 bits keeps only this many of 256 levels."""
_SMALL = 2.0


def audit_index(index: Index, rows: np.ndarray, canvas: Size | None) -> Report:
    """Audit some rows of an index. ``canvas`` is the size that images will be letterboxed to."""
    findings = index.findings.concerning(rows)
    for row in rows[np.isin(rows, list(index.faults))].tolist():
        finding, message = index.faults[row]
        findings.add(finding, message)
    readable = [row for row in rows.tolist() if row not in index.faults]
    counts, by_content = np.zeros(len(index.classes), np.int64), defaultdict(list)
    inspections = map_with_progress(partial(_inspect_image, index), readable, "Checking images")
    for content, row in zip(inspections, readable):
        path, own = index.path(row), slice(index.offsets[row], index.offsets[row + 1])
        if isinstance(content, DatasetError):
            findings.add(DAMAGED_IMAGES, content.reason)
        else:
            by_content[content.digest, content.size].append(row)
            if content.size != index.size(row):
                findings.add(WRONG_SIZES, wrong_size(path, index.size(row), content.size))
            if content.flatness:
                findings.add(FLAT_IMAGES, content.flatness)
        if "area" in index.fields:
            _note_areas(findings, path, index.boxes[own], index.fields["area"][own])
        np.add.at(counts, index.labels[own], 1)
        note_boxes(findings, path, index.boxes[own], index.labels[own], index.size(row), canvas)
    _note_shared_images(findings, index, [twins for twins in by_content.values() if len(twins) > 1])

    splits = {name: int(np.isin(index.splits[name], rows).sum()) for name in index.split_names}
    if index.has_automatic_val:
        splits = {"val (automatic)" if name == "val" else name: n for name, n in splits.items()}
    return Report(
        f"{index.root} ({index.format.upper()})",
        len(rows),
        int(counts.sum()),
        {name: n for name, n in splits.items() if n and name != "trainval"},
        dict(zip(index.classes[1:], counts[1:].tolist())),
        findings.problems(),
    )


def _note_shared_images(findings: Findings, index: Index, groups: list[list[int]]) -> None:
    members: dict[str, set[int]] = {
        name: set(index.splits[name].tolist())
        for name in ("train", "val", "test")
        if name in index.split_names
    }
    in_a_split = set().union(*members.values())
    members["left out"] = {row for twins in groups for row in twins} - in_a_split
    for twins in groups:
        homes = {name: row for name in members for row in twins if row in members[name]}
        if len(set(homes.values())) > 1:
            findings.add(
                SHARED_IMAGES,
                " = ".join(f"{index.path(row)} ({name})" for name, row in homes.items()),
            )


class _Inspection(NamedTuple):
    digest: bytes
    size: Size
    flatness: str | None
    """The range of an image of over 8 bits, in words, if almost no contrast is left at 8 bits."""


def _inspect_image(index: Index, row: int) -> _Inspection | DatasetError:
    try:
        image, size = index.decode(row)
    except DatasetError as error:
        return error
    pixels = image.permute(1, 2, 0).numpy()
    digest = hashlib.sha1(pixels.data, usedforsecurity=False).digest()
    is_flat = int(pixels.max()) - int(pixels.min()) <= _FEW_LEVELS
    return _Inspection(digest, size, _lost_range(index.path(row)) if is_flat else None)


def _lost_range(path: str) -> str | None:
    with Image.open(path) as image:
        if not image.mode.startswith(("I", "F")):
            return None
        values = np.nan_to_num(np.asarray(image))
    return f"{path} spans {values.min():g} to {values.max():g}" if np.ptp(values) else None


def note_boxes(
    findings: Findings,
    name: str,
    boxes: np.ndarray,
    labels: np.ndarray,
    size: Size,
    canvas: Size | None,
) -> None:
    """Note an image's repeated boxes, and those too small to learn once letterboxed."""
    seen = set()
    for row in np.column_stack([boxes.astype(float).round(2), labels]).tolist():
        if tuple(row) in seen:
            findings.add(DUPLICATE_BOXES, f"{name}: {row[:4]}")
        seen.add(tuple(row))
    if canvas is not None:
        resized = resize_geometry(size, canvas, "letterbox").apply(boxes)
        small = boxes[(resized[:, 2:] - resized[:, :2] < _SMALL).any(axis=1)]
        examples = (
            f"{name}: {box.astype(float).round(2).tolist()}, at size {canvas}" for box in small
        )
        findings.add_many(SMALL_BOXES, [-1] * len(small), examples)


def _note_areas(findings: Findings, name: str, boxes: np.ndarray, areas: np.ndarray) -> None:
    """Note absurd areas. A valid one may be a thin outline's, or a box's before it was clipped."""
    own = box_areas(boxes)
    is_absurd = (areas < own / 1000) | ((areas <= 1) & (own >= 32)) | (areas > 4 * own + 32)
    for area, box_area in zip(areas[is_absurd].tolist(), own[is_absurd].tolist()):
        findings.add(WRONG_AREAS, f"{name}: the area {area:g}, for a box of {box_area:.0f}")
