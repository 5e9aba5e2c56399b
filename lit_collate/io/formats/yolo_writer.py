"""Write YOLO as Ultralytics lays it out: ``data.yaml``, ``images/train`` and ``labels/train``."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from lit_collate.io.formats.base import FileWriter, OutputDataset, OutputImage
from lit_collate.io.formats.outlines import one_polygon
from lit_collate.io.index.findings import NOT_WRITTEN, Finding, Findings
from lit_collate.io.split_names import is_other_split, role_of
from lit_collate.structures.masks import Mask

_TOLERANCE = 0.01
"""By what share of a side Ultralytics lets a point lie outside its image."""
_HIDDEN_KEYPOINTS = Finding(NOT_WRITTEN, "Keypoints outside their image, written as not labelled")
_CORNERS_OUTSIDE = Finding(
    NOT_WRITTEN,
    "Rotated boxes with a corner outside their image, which Ultralytics may refuse",
    "Nothing for lit-collate, which reads them whole.",
)


def write(folder: Path, dataset: OutputDataset) -> None:
    paths = [
        Path(folder, "labels", one.split, one.name).with_suffix(".txt") for one in dataset.images
    ]
    for parent in {path.parent for path in paths}:
        parent.mkdir(parents=True, exist_ok=True)
    for image, path in zip(dataset.images, paths):
        path.write_text("".join(_rows(image, dataset.findings)), "ascii")
    places = {}
    for split, images in dataset.by_split().items():
        place = f"images/{split}".rstrip("/")
        if any(image.split != split for image in images):  # some lie in another split's folder
            place = f"{split}.txt"
            (folder / place).write_text("".join(f"./{one.file}\n" for one in images), "utf-8")
        places[split or "train"] = _quoted(place)
    lines = [*_split_lines(places), "names:"]
    lines += [f"  {label}: {_quoted(name)}" for label, name in enumerate(dataset.classes)]
    if "keypoints" in dataset.shapes:
        lines += _keypoint_lines(dataset)
    (folder / "data.yaml").write_text("\n".join(lines) + "\n", "utf-8")


def _rows(image: OutputImage, findings: Findings) -> Iterator[str]:
    (height, width), shapes = image.size, image.shapes
    for row, (label, (x1, y1, x2, y2)) in enumerate(zip(image.labels, image.boxes.tolist())):
        x, y = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height
        cells = f"{x:.8f} {y:.8f} {(x2 - x1) / width:.8f} {(y2 - y1) / height:.8f}"
        if "masks" in shapes:
            cells = _cells(_polygon(shapes["masks"][row]))
        elif "corners" in shapes:
            cells = _cells(corners := shapes["corners"][row] / (width, height))
            if _are_outside(corners).any():
                findings.add(_CORNERS_OUTSIDE, image.file)
        elif "keypoints" in shapes:
            points = shapes["keypoints"][row] / (width, height, 1)
            outside = _are_outside(points[:, :2])
            findings.add_many(_HIDDEN_KEYPOINTS, [-1] * int(outside.sum()), [image.file])
            points[outside] = 0
            cells += "".join(f" {x:.8f} {y:.8f} {flag:.0f}" for x, y, flag in points.tolist())
        yield f"{label} {cells}\n"


def _polygon(mask: Mask) -> np.ndarray:
    """Give a mask's outline in 0..1. One that leaves the image is cut at its border."""
    points = one_polygon(mask) / mask.size[::-1]
    if _are_outside(points).any() and (patch := mask.patch()).area:
        return one_polygon(patch) / mask.size[::-1]
    return points


def _are_outside(points: np.ndarray) -> np.ndarray:
    return np.any((points < -_TOLERANCE) | (points > 1 + _TOLERANCE), axis=1)


def _cells(points: np.ndarray) -> str:
    """Round up, as filling does with a point that lies between two steps of its grid."""
    return " ".join(f"{value:.8f}" for value in (np.ceil(points * 1e8) / 1e8).ravel().tolist())


def _keypoint_lines(dataset: OutputDataset) -> Iterator[str]:
    partners = list(range(len(dataset.keypoint_names)))
    yield f"kpt_shape: [{len(partners)}, 3]"
    if dataset.flip_pairs is not None:
        for one, other in dataset.flip_pairs:
            partners[one], partners[other] = other, one
        yield f"flip_idx: {partners}"
    yield "kpt_names:"
    names = ", ".join(map(_quoted, dataset.keypoint_names))
    yield from (f"  {label}: [{names}]" for label in range(len(dataset.classes)))


def _has_key(split: str) -> bool:
    """Whether the YAML names a split. A name such as ``path`` could be a setting."""
    return bool(role_of(split)) or is_other_split(split)


def _split_lines(places: dict[str, str]) -> Iterator[str]:
    for split, place in places.items():
        if _has_key(split):
            yield f"{split}: {place}"
    if "train" in places and "val" not in places:
        yield "# There is no validation split. Ultralytics needs the key, so it repeats train."
        yield f"val: {places['train']}"


def _quoted(text: str) -> str:
    """Quote text, so that no parser takes ``yes`` or ``007`` for another type."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


WRITER = FileWriter(
    write,
    has_class_order=True,
    can_list=_has_key,
    holds_repeated_boxes=False,
    shapes=(("masks", "keypoints", "corners"),),
    has_subfolders=True,
    has_flip_pairs=True,
)
