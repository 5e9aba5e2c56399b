"""Give each box that is kept its mask, keypoints and corners, in its image's pixels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lit_collate.io.index.builder import CORNERS, CROWD, IMAGE, LINE, SHAPES, IndexBuilder
from lit_collate.io.index.findings import BoxExample, Finding
from lit_collate.io.index.shapes import SHAPE_BITS, SHAPE_OPTIONS, MaskTable, Shapes, flip_pairs_of
from lit_collate.io.index.sizes import is_nearly
from lit_collate.problems import INVALID_ARGUMENT, DatasetError
from lit_collate.structures.affine import FlipPairs, Size, Warp
from lit_collate.structures.boxes import box_corners
from lit_collate.structures.masks import Mask, Polygons

FILLED_BOXES = Finding.with_own_code(
    "box-as-mask",
    "Rectangles whose mask is the whole rectangle",
    "Draw their outlines, unless the objects are rectangles.",
    shown=0,
)

_MAX_REACH = 10
"""How far a point may lie from the origin, in longer sides of its image."""
_MAX_OUTLINE = 10_000_000
"""The length of one object's polygons in pixels. Filling them takes a step for each."""


class _Object(NamedTuple):
    shapes: Shapes
    row: np.ndarray
    size: Size
    scale: np.ndarray
    """From the file's x and y to the image's."""


def refuse_missing_shapes(builders: Sequence[IndexBuilder]) -> None:
    """Refuse an option that asks for a kind of shape that no folder holds."""
    for name in builders[0].shapes.fields:
        is_found = any(builder.shapes.found & SHAPE_BITS[name] for builder in builders)
        if not is_found and any(builder.names for builder in builders):
            faults = (fault.message for builder in builders for fault in builder.faults.values())
            what = "rotated boxes" if name == "corners" else name
            raise INVALID_ARGUMENT.exception(
                f"{SHAPE_OPTIONS[name]}=True cannot apply, since no {what} were found in "
                f"{builders[0].file_index.root}. Leave it out, or export the labels with their "
                f"{what}. {next(faults, '')}".strip(),
                kind=DatasetError,
            )


class ShapeRules:
    """Builds the shapes of the final box rows. A shape that cannot be used is its image's fault."""

    def __init__(
        self, builder: IndexBuilder, rows: np.ndarray, sizes: np.ndarray, scales: np.ndarray
    ) -> None:
        self._builder, self._rows, self._sizes = builder, rows, sizes
        normalised = np.array([record.normalised for record in builder.records], bool)
        self._scales = np.where(normalised[:, None], sizes, scales)[:, ::-1]

    def _objects(self) -> Iterator[_Object]:
        shapes = self._builder.shapes.objects
        for row in self._rows:
            image = int(row[IMAGE])
            height, width = self._sizes[image].tolist()
            yield _Object(shapes[int(row[SHAPES])], row, (height, width), self._scales[image])

    def _describe(self, one: _Object) -> str:
        return BoxExample.of(
            self._builder.where(int(one.row[IMAGE]), one.row[LINE]), one.row[CORNERS]
        )

    def _refuse(self, one: _Object, problem: str, fix: str = "Correct or remove it.") -> None:
        self._builder.add_fault(int(one.row[IMAGE]), f"{self._describe(one)} {problem}. {fix}")

    def _in_pixels(self, one: _Object, points: object, what: str) -> np.ndarray:
        scaled = np.asarray(points) * one.scale
        if abs(scaled).max(initial=0) <= _MAX_REACH * max(one.size):
            return scaled
        self._refuse(one, f"has {what} with a point that is far outside the image, or no number")
        return np.zeros_like(scaled)

    def fields(self) -> dict[str, np.ndarray]:
        """Give the keypoints and the corners, as far as they are asked for."""
        fields, shapes = {}, self._builder.shapes
        if "keypoints" in shapes.fields:
            lengths = (len(one.keypoints) for one in shapes.objects if one.keypoints is not None)
            count = max(len(shapes.keypoint_names), max(lengths, default=0))
            fields["keypoints"] = np.zeros((len(self._rows), count, 3), np.float32)
            for points, one in zip(fields["keypoints"], self._objects()):
                self._fill_keypoints(points, one)
            order = [shapes.keypoint_places[name] for name in shapes.keypoint_names]
            fields["keypoints"][:, : len(order)] = fields["keypoints"][:, order]
        if "corners" in shapes.fields:
            corners = [self._corners(one) for one in self._objects()]
            fields["corners"] = np.array(corners, np.float32).reshape(-1, 4, 2)
        return fields

    def _fill_keypoints(self, points: np.ndarray, one: _Object) -> None:
        if one.shapes.keypoints is None:
            return
        given = np.asarray(one.shapes.keypoints)
        if not np.isfinite(given[:, 2]).all():
            self._refuse(one, "has a keypoint whose visibility is no number")
        labelled = np.flatnonzero(given[:, 2] > 0)
        points[labelled, :2] = self._in_pixels(one, given[labelled, :2], "keypoints")
        points[labelled, 2] = given[labelled, 2]

    def _corners(self, one: _Object) -> np.ndarray:
        if one.shapes.corners is None:
            return box_corners(one.row[None, CORNERS])[0]
        return self._in_pixels(one, one.shapes.corners, "corners")

    def masks(self) -> MaskTable | None:
        if "masks" not in self._builder.shapes.fields:
            return None
        return MaskTable.of([self._mask(one) or Polygons(one.size, ()) for one in self._objects()])

    def _mask(self, one: _Object) -> Mask | None:
        if (mask := one.shapes.run_lengths) is not None and mask.area:
            if mask.size == one.size:
                return mask
            height, width = mask.size * one.scale[::-1]
            if is_nearly((height, width), one.size):
                return mask.warp(Warp.stretch(mask.size, one.size)).run_lengths()
            sizes = f"{mask.size[1]}x{mask.size[0]}, in an image of {one.size[1]}x{one.size[0]}"
            self._refuse(one, f"has a mask of {sizes}")
        elif one.shapes.polygons:
            parts = [self._in_pixels(one, part, "a polygon") for part in one.shapes.polygons]
            longest = sum(map(len, parts)) * 4 * _MAX_REACH * max(one.size)
            if longest <= _MAX_OUTLINE or sum(map(_length, parts)) <= _MAX_OUTLINE:
                return Polygons(one.size, parts)
            self._refuse(one, f"has an outline that is over the limit of {_MAX_OUTLINE:,} pixels")
        elif one.row[CROWD] or self._builder.shapes.fills_boxes:
            if not one.row[CROWD]:
                self._builder.findings.add(FILLED_BOXES, self._describe(one), int(one.row[IMAGE]))
            return Polygons(one.size, [self._corners(one)])
        else:
            self._refuse(one, "has no mask", "Draw its outline, or read without masks=True.")
        return None


def _length(polygon: np.ndarray) -> float:
    return float(abs(polygon - np.roll(polygon, 1, axis=0)).sum())


def flip_pairs(builder: IndexBuilder) -> FlipPairs | None:
    """Give the pairs that the files state, or else those that the keypoints' names show."""
    shapes = builder.shapes
    if shapes.flip_pairs is not None:
        return shapes.flip_pairs
    return flip_pairs_of(shapes.keypoint_names)
