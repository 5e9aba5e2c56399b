"""COCO's ``segmentation`` and ``keypoints``, and the rotated boxes that tools put into COCO."""

import msgspec
import numpy as np

from lit_collate.io.formats.figures import smallest_rectangle
from lit_collate.io.formats.outlines import polygons_of
from lit_collate.io.index.shapes import Points, Shapes, bad_shape, four_corners, point_rows
from lit_collate.io.opening import MAX_PIXELS
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.masks import Mask, Polygons, RunLengths

_FIRST_CHARACTER, _BITS, _MORE, _NEGATIVE = 48, 5, 0x20, 0x10
"""Compressed RLE has 5 bits of a number in each character, and a bit that says if more follow."""
_MAX_CHARACTERS = 7


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


_Segmentation = _Rle | list[float | list[float | list[float]]] | None
_SEGMENTATION = msgspec.json.Decoder(_Segmentation, strict=False)
_KEYPOINTS = msgspec.json.Decoder(list[float | list[float]] | None, strict=False)


def read_segmentation(raw: msgspec.Raw, origin: int) -> Shapes:
    try:
        found = _SEGMENTATION.decode(raw) if raw else None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise bad_shape(f"its segmentation is neither polygons nor RLE ({error})") from None
    if isinstance(found, _Rle):
        return Shapes(run_lengths=_run_lengths(found))
    parts = [found] if found and not isinstance(found[0], list) else found or []
    return Shapes([point_rows(part, 2, "polygon") - origin for part in parts if part])


def corners_of(shapes: Shapes, has_rotations: bool) -> Points | None:
    """Find the rotated box of a segmentation: its four points, or None if it is empty.

    In a file with CVAT's rotations, any other outline gives the smallest rectangle around it.
    """
    corners = four_corners(shapes.polygons)
    if corners is not None or not shapes.bits:
        return corners
    if not has_rotations:
        raise UNREADABLE_ANNOTATION.exception(
            "its segmentation is not the four corners of a rotated box. For outlines, pass "
            "masks=True in place of rotated=True."
        )
    parts = shapes.polygons if shapes.run_lengths is None else polygons_of(shapes.run_lengths)
    return smallest_rectangle(np.concatenate(parts)) if parts else None


def read_keypoints(raw: msgspec.Raw, origin: int) -> np.ndarray | None:
    try:
        found = _KEYPOINTS.decode(raw) if raw else None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise bad_shape(f"its keypoints are no list of numbers ({error})") from None
    return point_rows(found, 3, "keypoint list") - (origin, origin, 0) if found else None


def _run_lengths(rle: _Rle) -> RunLengths:
    height, width = rle.size
    if min(rle.size) < 1 or height * width > MAX_PIXELS:
        raise bad_shape(f"its RLE has the size {list(rle.size)}, which no image can have")
    counts = _decompress(rle.counts) if isinstance(rle.counts, str) else rle.counts
    if min(counts, default=0) < 0 or sum(counts) != height * width:
        raise bad_shape(f"the counts of its RLE do not add up to its size, {list(rle.size)}")
    return RunLengths(rle.size, np.array(counts, np.uint32))


def _decompress(text: str) -> list[int]:
    """Undo `_compress`. Text that it cannot have written gives no counts."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - _FIRST_CHARACTER
    if not len(codes) or codes.min() < 0 or codes.max() >= 2 * _MORE or codes[-1] & _MORE:
        return []
    ends = np.flatnonzero(codes < _MORE) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.max() > _MAX_CHARACTERS:
        return []
    places = np.arange(len(codes)) - np.repeat(ends - lengths, lengths)
    counts = np.add.reduceat((codes % _MORE) << (_BITS * places), ends - lengths)
    counts -= (codes[ends - 1] >= _NEGATIVE) * (1 << (_BITS * lengths))
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts.tolist()


def _compress(counts: np.ndarray) -> str:
    """From the fourth count on, each is stored as its difference from the one two before it."""
    numbers, codes = counts.astype(np.int64), bytearray()
    numbers[3:] -= counts[1:-2]
    for number in numbers.tolist():
        rest = number
        while not -_NEGATIVE <= rest < _NEGATIVE:
            rest, low = divmod(rest, _MORE)
            codes.append(_FIRST_CHARACTER + _MORE + low)
        codes.append(_FIRST_CHARACTER + rest % _MORE)
    return codes.decode()


def segmentation_of(mask: Mask, is_crowd: bool) -> object:
    """Give polygons as they are, and pixels as RLE. As in COCO, a crowd's is not compressed."""
    if isinstance(mask, Polygons):
        return [part.ravel().tolist() for part in mask.parts]
    counts = (mask if isinstance(mask, RunLengths) else mask.patch().run_lengths()).counts
    return {"size": mask.size, "counts": counts.tolist() if is_crowd else _compress(counts)}
