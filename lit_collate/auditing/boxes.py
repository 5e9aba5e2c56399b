"""What an audit asks of each image's valid boxes."""

import numpy as np

from lit_collate.core.boxes import box_areas
from lit_collate.core.geometry import Size, resize_geometry
from lit_collate.data.findings import Findings

_SMALL = 2.0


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
            findings.add("duplicate-box", f"{name}: {row[:4]}")
        seen.add(tuple(row))
    if canvas is not None:
        resized = resize_geometry(size, canvas, "letterbox").apply(boxes)
        small = boxes[(resized[:, 2:] - resized[:, :2] < _SMALL).any(axis=1)]
        examples = (
            f"{name}: {box.astype(float).round(2).tolist()}, at size {canvas}" for box in small
        )
        findings.add_many("small-box", [-1] * len(small), examples)


def note_areas(findings: Findings, name: str, boxes: np.ndarray, areas: np.ndarray) -> None:
    """An object's area may be that of a thin outline, or of a box before it was clipped."""
    own = box_areas(boxes)
    is_absurd = (areas < own / 1000) | ((areas <= 1) & (own >= 32)) | (areas > 4 * own + 32)
    for area, box_area in zip(areas[is_absurd].tolist(), own[is_absurd].tolist()):
        findings.add("wrong-area", f"{name}: the area {area:g}, for a box of {box_area:.0f}")
