"""Auditing a dataset on disk."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from lit_collate.checks.leaks import note_related
from lit_collate.checks.report import Report
from lit_collate.checks.shape_faults import shape_faults
from lit_collate.io.images import decode
from lit_collate.io.index.builder import DAMAGED_IMAGES
from lit_collate.io.index.findings import (
    DUPLICATE_BOX,
    NO_BOXES,
    WRONG_SIZES,
    BoxExample,
    Finding,
    Findings,
    Occurrences,
    wrong_size,
)
from lit_collate.io.index.identities import UNANNOTATED_IMAGES
from lit_collate.io.index.index import Index
from lit_collate.io.index.sizes import is_nearly
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.parallel import map_with_progress
from lit_collate.problems import BatchError, Code, DatasetError
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.classes import CLASSES_DIFFER
from lit_collate.structures.geometry import Size, resize_geometry
from lit_collate.structures.tiling import Tile, Tiling, side_for
from lit_collate.viz.distributions import Distributions
from lit_collate.viz.illustrations import (
    MAX_ILLUSTRATIONS,
    THUMBNAIL,
    Illustration,
    ShownBox,
    ShownImage,
)

if TYPE_CHECKING:
    from lit_collate.checks.label_review import Predictor

WRONG_AREA = Code(
    "wrong-area",
    "audit",
    meaning="A COCO `area` does not fit its box.",
    fix="Correct the areas, which decide the size ranges of COCO's metric.",
)
SMALL_BOX = Code(
    "small-box",
    "audit",
    meaning="A box would be too small to find after the resize.",
    fix="Train at a larger size, or on tiles that enlarge the objects, with `tile=`.",
)

WRONG_AREAS = Finding(WRONG_AREA, "Areas that do not fit their box")
DUPLICATE_BOXES = Finding(DUPLICATE_BOX, "Duplicate boxes")
SMALL_BOXES = Finding(SMALL_BOX, "Boxes under 2 px after the resize")
NEEDS_TILES = Finding(
    SMALL_BOX,
    "Datasets whose typical object is too small to learn after the resize",
    "Train on tiles, with tile=.",
)
EMPTY_DATASETS = Finding(
    NO_BOXES, "Datasets with no box in any annotation", "Export the labels again.", "error"
)
UNMATCHED_MODELS = Finding(
    CLASSES_DIFFER, "Models whose classes do not fit the data", severity="error"
)

_SMALL = 2.0


def audit_index(
    index: Index, rows: np.ndarray, canvas: Size | None, tile: Tile, model: "Predictor | None"
) -> Report:
    """Audit some rows of an index. ``canvas`` is the size that images will be letterboxed to."""
    findings = index.findings.concerning(rows)
    needed = None if canvas is None else needed_side(index, rows, canvas)
    if tile == "auto":
        side = needed if model is None else model.training_record.tile_side
    else:
        side = int(tile) or None
    if side is None:
        note_needed_tiles(findings, index.root, needed)
    is_faulty = np.isin(rows, list(index.faults))
    for row in rows[is_faulty].tolist():
        findings.add(*index.faults[row], row)
    decoded, has_its_size = _check_images(index, rows[~is_faulty].tolist(), findings)
    counts = np.zeros(len(index.classes), np.int64)
    for row in rows[~is_faulty].tolist():
        path, own = index.path(row), index.objects_of(row)
        boxes, labels = index.boxes[own], index.labels[own]
        if "area" in index.fields:
            _note_areas(findings, path, boxes, index.fields["area"][own], row)
        for finding, at_fault in shape_faults(boxes, index.fields_of(row, own), index.size(row)):
            examples = (BoxExample.of(path, box) for box in boxes[at_fault])
            findings.add_many(finding, [row] * len(at_fault), examples)
        np.add.at(counts, labels, 1)
        note_boxes(findings, path, boxes, labels, index.size(row), canvas, side, row)
    if not len(index.own_classes) and index.labelled.any() and not index.faults:
        findings.add(EMPTY_DATASETS, index.root)
    shown = note_related(index, decoded, findings)
    scores: dict[str, float] = {}
    if model is not None:
        from lit_collate.checks.label_review import LABEL_SUSPECTS, review_labels  # needs torch

        usable = decoded[index.labelled[decoded] & has_its_size]
        try:
            scores, shown[LABEL_SUSPECTS] = review_labels(index, usable, model, findings)
        except (BatchError, DatasetError) as error:
            if error.code != CLASSES_DIFFER.name:
                raise
            findings.add(UNMATCHED_MODELS, error.reason)

    problems, splits = findings.problems(), _shown_splits(index, rows)
    return Report(
        f"{index.root} ({index.format.upper()})",
        len(rows),
        int(counts.sum()),
        {name: len(own) for name, own in splits.items()},
        dict(zip(index.classes[1:], counts[1:].tolist())),
        problems,
        label_scores=scores,
        illustrations={
            problem.message: shown.get(finding) or list(_illustrations(index, finding, group))
            for problem, (finding, group) in zip(problems, findings.items())
        },
        distributions=Distributions.of_index(index, rows, splits, canvas, side),
        tile_side=side,
    )


def needed_side(index: Index, rows: np.ndarray, canvas: Size) -> int | None:
    """Give the side of the tiles that ``tile="auto"`` would train on."""
    training = np.intersect1d(index.splits.get("train", rows), rows)
    usable = np.setdiff1d(training if len(training) else rows, list(index.faults))
    images = IndexSubset(index, usable)
    return side_for([images.size_and_objects(i) for i in range(len(images))], canvas)


def note_needed_tiles(findings: Findings, name: str, side: int | None) -> None:
    if side is not None:
        findings.add(NEEDS_TILES, f"{name}: pass tile={side}")


def _shown_splits(index: Index, rows: np.ndarray) -> dict[str, np.ndarray]:
    splits = {name: np.intersect1d(index.splits[name], rows) for name in index.split_names}
    if index.has_automatic_val:
        splits = {"val (automatic)" if name == "val" else name: own for name, own in splits.items()}
    return {name: own for name, own in splits.items() if len(own) and name != "trainval"}


def _illustrations(index: Index, finding: Finding, group: Occurrences) -> Iterator[Illustration]:
    """Give a finding's first examples with their images, where those can be read."""
    for row, text in zip(group.images, group.examples[:MAX_ILLUSTRATIONS]):
        if finding == UNANNOTATED_IMAGES and row < 0:  # the example is the image's path
            with suppress(DatasetError):
                pixels, size = decode(text, target_size=THUMBNAIL)
                shown = ShownImage.of_image(text, Image.fromarray(pixels), ())._replace(size=size)
                yield Illustration(text, [shown])
        elif row >= 0 and finding != DAMAGED_IMAGES and index.paths.text(row):
            marked = [ShownBox(text.box)] if isinstance(text, BoxExample) else []
            if min(index.size(row)) > 0:
                yield Illustration(text, [ShownImage.of_row(index, row, marked)])


def _check_images(
    index: Index, rows: list[int], findings: Findings
) -> tuple[np.ndarray, np.ndarray]:
    """Note the faulty images. Give the rows that decode, and whether each has its declared size."""
    decoded, has_its_size = [], []
    sizes = map_with_progress(index.check_image, rows, "Checking images")
    for size, row in zip(sizes, rows):
        if isinstance(size, str):
            findings.add(DAMAGED_IMAGES, size, row)
            continue
        decoded.append(row)
        has_its_size.append(is_nearly(size, index.size(row)))
        if size != index.size(row):
            found = wrong_size(index.path(row), index.size(row), size)
            findings.add(WRONG_SIZES, found, row)
    return np.array(decoded, np.int64), np.array(has_its_size, bool)


def note_boxes(
    findings: Findings,
    name: str,
    boxes: np.ndarray,
    labels: np.ndarray,
    size: Size,
    canvas: Size | None,
    tile_side: int | None,
    image: int = -1,
) -> None:
    """Note an image's repeated boxes, and those too small to learn once resized or tiled."""
    seen = set()
    for row in np.column_stack([boxes.astype(float).round(2), labels]).tolist():
        if tuple(row) in seen:
            findings.add(DUPLICATE_BOXES, BoxExample.of(name, row[:4]), image)
        seen.add(tuple(row))
    if canvas is not None:
        tiling = None if tile_side is None else Tiling(tile_side, canvas)
        seen_at = tiling.scaled(size) if tiling and tiling.cuts(size) else canvas
        resized = resize_geometry(size, seen_at, "letterbox").apply(boxes)
        small = boxes[(resized[:, 2:] - resized[:, :2] < _SMALL).any(axis=1)]
        examples = (BoxExample.of(name, box, f", at size {canvas}") for box in small)
        findings.add_many(SMALL_BOXES, [image] * len(small), examples)


def _note_areas(
    findings: Findings, name: str, boxes: np.ndarray, areas: np.ndarray, image: int
) -> None:
    """Note absurd areas. A valid one may be a thin outline's, or a box's before it was clipped."""
    own = box_areas(boxes)
    is_absurd = (areas < own / 1000) | ((areas <= 1) & (own >= 32)) | (areas > 4 * own + 32)
    for box, area, box_area in zip(boxes[is_absurd], areas[is_absurd], own[is_absurd]):
        detail = f" has the area {area:g}, for a box of {box_area:.0f}"
        findings.add(WRONG_AREAS, BoxExample.of(name, box, detail), image)
