"""The masks, keypoints and corners of a dataset: as a reader gives them, and in flat arrays."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from lit_collate.io.similarity.series import natural_key
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.affine import FlipPairs, Size
from lit_collate.structures.masks import Mask, Polygons, RunLengths, mask_rows

Points = Sequence[float] | Sequence[Sequence[float]] | np.ndarray
"""A row for each point, or those rows joined into one."""

SHAPE_OPTIONS = {"masks": "masks", "keypoints": "keypoints", "corners": "rotated"}
"""Each field, with the option that asks for it."""
SHAPE_BITS = {"masks": 1, "keypoints": 2, "corners": 4}
MAX_KEYPOINTS = 1_000

_SIDE = re.compile(r"(?<![a-z])(left|right|[lr](?![a-z]))|[左右]")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l", "左": "右", "右": "左"}


class Shapes(NamedTuple):
    """What a file gives of one object besides its box. Points are in the same units as the box."""

    polygons: Sequence[Points] = ()
    """The parts of its mask."""
    run_lengths: RunLengths | None = None
    """Its mask, if that is given as pixels."""
    keypoints: Points | None = None
    """The x, y and visibility of each point."""
    keypoint_names: Sequence[str] = ()
    """The name of each of those points. Without names, they go by their position."""
    corners: Points | None = None
    """Four points, in order round a rotated box."""

    @property
    def bits(self) -> int:
        """The sum of the `SHAPE_BITS` of the fields that it has."""
        has_mask = len(self.polygons) > 0 or self.run_lengths is not None
        return has_mask + 2 * (self.keypoints is not None) + 4 * (self.corners is not None)


class ShapeCollector:
    """Keeps the shapes that the options ask for, until the index is built."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = fields
        self.objects = [Shapes()]
        """By the numbers that `add` gave. Number 0 is for a box with no shapes."""
        self.keypoint_places: dict[str, int] = {}
        """The row of each named keypoint in those objects."""
        self._declared: dict[str, None] = {}
        self.flip_pairs: FlipPairs | None = None
        """The pairs, if the files state them."""
        self.fills_boxes = False
        """Whether the format draws a rectangle as one more shape, which is then its own mask."""
        self.found = 0
        """The `SHAPE_BITS` of all that was kept."""
        self._asked = sum(SHAPE_BITS[name] for name in fields)

    @property
    def keypoint_names(self) -> list[str]:
        """The declared names in their order, then the others sorted, so that folders agree."""
        others = self.keypoint_places.keys() - self._declared.keys()
        return [*self._declared, *sorted(sorted(others), key=natural_key)]

    def name_keypoints(self, names: Iterable[str]) -> None:
        """Take the order of keypoints that a file declares."""
        self._declared |= (declared := dict.fromkeys(names))
        self._places(declared)

    def _places(self, names: Iterable[str]) -> list[int]:
        known = self.keypoint_places
        return [known.setdefault(name, len(known)) for name in names]

    def add(self, shapes: Shapes) -> int:
        """Keep an object's shapes as arrays, and give their number."""
        if not shapes.bits & self._asked:
            return 0
        self.found |= shapes.bits & self._asked
        polygons, run_lengths, keypoints, corners = [], None, None, None
        if "masks" in self.fields:
            polygons = [point_rows(part, 2, "polygon") for part in shapes.polygons]
            polygons, run_lengths = [part for part in polygons if len(part) > 2], shapes.run_lengths
        if "keypoints" in self.fields and shapes.keypoints is not None:
            keypoints = self._in_order(point_rows(shapes.keypoints, 3, "keypoint list"), shapes)
        if "corners" in self.fields and shapes.corners is not None:
            corners = point_rows(shapes.corners, 2, "rotated box")
            if len(corners) != 4:
                raise bad_shape(f"a rotated box has {len(corners)} corners, and not 4")
        self.objects.append(Shapes(polygons, run_lengths, keypoints, corners=corners))
        return len(self.objects) - 1

    def _in_order(self, points: np.ndarray, shapes: Shapes) -> np.ndarray:
        names = shapes.keypoint_names
        if names and not len(points) == len(names) == len(set(names)):
            raise bad_shape(
                f"an object has {len(points):,} keypoints for {len(set(names)):,} different names"
            )
        places = self._places(names) or list(range(len(points)))
        if (count := max(places, default=-1) + 1) > MAX_KEYPOINTS:
            raise bad_shape(f"there are more keypoints than the limit of {MAX_KEYPOINTS:,}")
        ordered = np.zeros((count, 3))
        ordered[places] = points
        return ordered


def point_rows(points: object, width: int, what: str) -> np.ndarray:
    try:
        return np.asarray(points, np.float64).reshape(-1, width)
    except (ValueError, TypeError, OverflowError):
        raise bad_shape(f"a {what} does not have {width} numbers for each point") from None


def four_corners(polygons: Sequence[Points]) -> np.ndarray | None:
    """Give the corners of a lone polygon that has four. It may end with its first point again."""
    if len(polygons) != 1:
        return None
    points = point_rows(polygons[0], 2, "polygon")
    is_closed = len(points) == 5 and (points[0] == points[4]).all()
    return points[:4] if len(points) == 4 or is_closed else None


def bad_shape(cause: str) -> Exception:
    return UNREADABLE_ANNOTATION.exception(f"{cause}. Correct or remove the object.")


def flip_pairs_of(names: Sequence[str]) -> FlipPairs | None:
    """Pair the names that differ only in left and right. None unless each finds its partner."""
    words = [re.sub(r"(?<=[A-Za-z])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", " ", n) for n in names]
    places = {name.lower(): place for place, name in enumerate(words)}
    pairs = []
    for name, place in places.items():
        partner = places.get(_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name))
        if partner is None:
            return None
        if place < partner:
            pairs.append((place, partner))
    return tuple(pairs) or None


def _offsets(lengths: Iterable[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int64)


@dataclass(frozen=True)
class MaskTable:
    """A mask for each box. It has either polygons or run lengths, at the size of its image."""

    part_offsets: np.ndarray
    """Box ``i`` has the polygons ``part_offsets[i]:part_offsets[i + 1]``."""
    point_offsets: np.ndarray
    """The same, from polygons to points."""
    points: np.ndarray
    count_offsets: np.ndarray
    """The same, from boxes to run lengths."""
    counts: np.ndarray

    @classmethod
    def of(cls, masks: Sequence[Mask]) -> Self:
        parts = [mask.parts if isinstance(mask, Polygons) else () for mask in masks]
        none = np.zeros(0, np.uint32)
        counts = [mask.counts if isinstance(mask, RunLengths) else none for mask in masks]
        polygons = [part for own in parts for part in own]
        return cls(
            _offsets(map(len, parts)),
            _offsets(map(len, polygons)),
            np.concatenate([np.zeros((0, 2)), *polygons]),
            _offsets(map(len, counts)),
            np.concatenate([none, *counts]).astype(np.uint32),
        )

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        def join(offsets: Iterable[np.ndarray]) -> np.ndarray:
            return np.concatenate([[0], *map(np.diff, offsets)]).cumsum()

        return cls(
            join(table.part_offsets for table in tables),
            join(table.point_offsets for table in tables),
            np.concatenate([table.points for table in tables]),
            join(table.count_offsets for table in tables),
            np.concatenate([table.counts for table in tables]),
        )

    def rows(self, boxes: Iterable[int], size: Size) -> np.ndarray:
        """Give the masks of some boxes of one image."""
        return mask_rows(self._mask(box, size) for box in boxes)

    def _mask(self, box: int, size: Size) -> Mask:
        start, stop = self.count_offsets[box : box + 2].tolist()
        if stop > start:
            return RunLengths(size, self.counts[start:stop].astype(np.int64))
        first, last = self.part_offsets[box : box + 2].tolist()
        ends = self.point_offsets[first : last + 1].tolist()
        return Polygons(size, [self.points[start:stop] for start, stop in pairwise(ends)])
