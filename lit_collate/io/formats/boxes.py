"""Turn the numbers of a file into upright boxes, and infer a box format that it does not state."""

import math
from collections.abc import Sequence

from lit_collate.io.index.builder import AMBIGUITIES, MAX_BOXES, IndexBuilder
from lit_collate.io.index.findings import Finding
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.problems import INVALID_ARGUMENT, DatasetError

Corners = tuple[float, float, float, float]


_MEANINGS = {
    "xyxy": "corners",
    "xywh": "a top-left corner and a size",
    "cxcywh": "a centre and a size",
}
_UNLIKELY_BY_CHANCE = {"xyxy": 5, "cxcywh": 20}
"""If this many different boxes all fit another format too, that format is always reported."""

UNUSED_VALUES = Finding.with_own_code(
    "unread-values", "Values that are not read", "Check that no box depends on these values."
)


def extent(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    return min(xs), min(ys), max(xs), max(ys)


def around(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rotated_box_extent(corners: Sequence[float], degrees: float) -> Corners:
    """Give the extent of a box rotated about its centre. An inverted box stays inverted."""
    x1, y1, x2, y2 = corners
    if not degrees or x2 < x1 or y2 < y1:
        return x1, y1, x2, y2
    cos, sin = _cos_and_sin(degrees)
    width, height = x2 - x1, y2 - y1
    sides = width * cos + height * sin, width * sin + height * cos
    return around((x1 + x2) / 2, (y1 + y2) / 2, *sides)


def ellipse_extent(x: float, y: float, rx: float, ry: float, degrees: float) -> Corners:
    cos, sin = _cos_and_sin(degrees)
    return around(x, y, 2 * math.hypot(rx * cos, ry * sin), 2 * math.hypot(rx * sin, ry * cos))


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    """Give both as absolute values, rounded so that 90 degrees is exact."""
    angle = math.radians(degrees)
    return round(abs(math.cos(angle)), 12), round(abs(math.sin(angle)), 12)


def check_box_count(boxes: Sequence[object]) -> None:
    if len(boxes) > MAX_BOXES:
        raise UNREADABLE_ANNOTATION.exception(f"over the limit of {MAX_BOXES:,} boxes in one image")


def origin_of_normalised_boxes() -> Exception:
    message = "origin=1 is for boxes in pixels, and these are in 0..1. Leave it out."
    return INVALID_ARGUMENT.exception(message, kind=DatasetError)


class BoxReader:
    """Adds one file's boxes to the builder, and reports other box formats that fit them too."""

    def __init__(
        self,
        builder: IndexBuilder,
        path: str,
        usual: str,
        others: Sequence[str] = (),
        is_stated: bool = False,
    ) -> None:
        """Read boxes as ``usual``, unless ``box_format=`` says otherwise.

        ``others`` are the formats that the file may also have. One that ends in n counts only for
        boxes in 0..1. With ``is_stated``, the file's header rules out all further formats.
        """
        self.builder, self.path, self.layout, self.others = builder, path, usual, others
        self.is_normalised: bool | None = None
        self.largest_normalised = 1.01
        self._images: set[int] = set()
        self._largest = 0.0
        self._positions: set[tuple[float, float]] = set()
        if (asked := builder.options.box_format) is None:
            return
        if is_stated and asked.removesuffix("n") not in (usual, *others):
            builder.note_unused_box_format(f"the header of {path} says {_MEANINGS[usual]}")
        else:
            self.layout, self.others = asked.removesuffix("n"), ()
            self.is_normalised = asked.endswith("n") or None

    def add(
        self,
        image: int,
        name: str,
        values: Sequence[float],
        line: int,
        flags: Sequence[bool] = (False, False, False),
    ) -> None:
        a, b, c, d = values
        self._images.add(image)
        self._largest = max(self._largest, a, b, c, d)
        if self.others:
            self.others = [other for other in self.others if _is_possible(other, a, b, c, d)]
            self._positions.add((a, b))
        if self.layout == "cxcywh":
            a, b = around(a, b, c, d)[:2]
        if self.builder.options.origin:
            a, b = max(a - 1, min(a, 0)), max(b - 1, min(b, 0))
        if self.layout != "xyxy":
            c, d = a + c, b + d
        self.builder.add_box(image, name, (a, b, c, d), line, flags)

    def finish(self) -> None:
        is_normalised = self.is_normalised or 0 < self._largest <= self.largest_normalised
        if is_normalised and self.builder.options.origin:
            raise origin_of_normalised_boxes()
        for image in self._images:
            self.builder.records[image].normalised = is_normalised
        for other in self.others if self._positions else ():
            if is_normalised or not other.endswith("n"):
                self._report_other_reading(other.removesuffix("n"), is_normalised)

    def _report_other_reading(self, other: str, is_normalised: bool) -> None:
        suffix = "n" if is_normalised else ""
        message = (
            f"{self.path} is read as {_MEANINGS[self.layout]}, and may hold "
            f'{_MEANINGS[other]}. Pass box_format="{other}{suffix}" for that, or '
            f'"{self.layout}{suffix}" to confirm'
        )
        is_like_yolo = is_normalised and other == "cxcywh"
        if is_like_yolo or len(self._positions) >= _UNLIKELY_BY_CHANCE[other]:
            self.builder.findings.add(AMBIGUITIES, message)
        else:
            self.builder.other_readings[message] = self._images
            if other == "xyxy":
                AMBIGUITIES.log(f"{message}.")


def _is_possible(layout: str, a: float, b: float, c: float, d: float) -> bool:
    if layout == "xyxy":
        return c > a and d > b
    return a >= 0.49 * c and b >= 0.49 * d
