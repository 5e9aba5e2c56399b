"""What an audit asks of each image's valid boxes."""

import numpy as np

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
