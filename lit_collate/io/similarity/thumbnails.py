"""Compare two images by their thumbnails: how sure is it that they show the same scene?"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_collate.io.images import decode_preview
from lit_collate.problems import DatasetError

SIDE = 64
"""A thumbnail is a grey square of this side, whatever the image's shape."""

Span = tuple[float, float]
"""A part of one side, from 0 to 1."""

_FAINT = 0.8
"""Detail of fewer grey levels than this is mostly the noise of compression."""
_MIN_PEAK = 0.08
_MIN_OVERLAP = 0.1
_MIN_EVIDENCE = 0.3
"""Unrelated natural images stay under 0.1, and most copies are over 1."""
_COPY_CORRELATION = 0.95
_MAX_TONE_DIFFERENCE = 8
_MAX_PLAIN_DIFFERENCE = 0.06
"""As a share of the contrast. An edge that moves by one pixel differs by 0.16."""


class Match(NamedTuple):
    """How two thumbnails compare in the part that they share."""

    correlation: float
    share: float
    """The size of that part, from 0 to 1."""
    texture: float
    """How much of that part has detail: about 0.8 in a natural image, and 0.1 for a plain shape."""
    fineness: float
    """How quickly that detail changes: about 1 in a natural image, and 0.1 in a blur."""

    @property
    def evidence(self) -> float:
        """A small or plain part needs a higher correlation, since it may agree by chance."""
        agreement = math.atanh(min(max(self.correlation, 0), 0.998))
        return agreement * math.sqrt(self.share * self.fineness) * self.texture**1.5

    @property
    def is_same_scene(self) -> bool:
        return self.evidence >= _MIN_EVIDENCE

    @property
    def is_copy(self) -> bool:
        return self.correlation >= _COPY_CORRELATION and self.share > 0.9


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Shrink a uint8 image of ``(H, W, 3)`` or ``(H, W)``."""
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def read_thumbnail(path: str) -> np.ndarray:
    """Make a file's thumbnail. A file that cannot be read gets a blank one."""
    try:
        return thumbnail(decode_preview(path, SIDE))
    except DatasetError:  # it is reported when its split is read
        return np.zeros((SIDE, SIDE), np.uint8)


def have_same_tones(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two thumbnails have about the same grey levels, wherever they lie."""
    difference = np.sort(one, axis=None).astype(int) - np.sort(other, axis=None)
    return bool(abs(difference).mean() <= _MAX_TONE_DIFFERENCE)


def are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two thumbnails agree everywhere. Plain shapes have too little detail to `match`."""
    one, other = _blur(one, 2.5), _blur(other, 2.5)
    return bool(abs(one - other).max() + _FAINT < _MAX_PLAIN_DIFFERENCE * np.ptp(one))


@cache
def stretching(span: Span) -> np.ndarray:
    """Give the matrix that stretches a part of a thumbnail's side to the whole side."""
    box = (0, span[0] * SIDE, SIDE, span[1] * SIDE)
    identity = Image.fromarray(np.eye(SIDE, dtype=np.float32))
    return np.asarray(identity.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))


@cache
def _blurring(sigma: float) -> np.ndarray:
    distances = np.subtract.outer(np.arange(SIDE), np.arange(SIDE))
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (abs(distances) < 4 * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return _blurring(sigma) @ images @ _blurring(sigma).T


def edges_of(thumbnails: np.ndarray) -> np.ndarray:
    """Give how much lighter each place is than what lies around it."""
    values = thumbnails.astype(np.float32)
    return _blur(values, 0.7) - _blur(values, 1.8)


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    """Keep the edges and textures, all at one contrast, so that light and colour do not matter."""
    edges = edges_of(thumbnails)
    return edges / np.sqrt(_blur(edges**2, 2.5) + _FAINT**2)


def match(thumbnails: np.ndarray, pairs: Sequence[tuple[int, int]]) -> list[Match]:
    """Shift each pair of thumbnails until their detail agrees best, and compare what overlaps."""
    used, positions = np.unique(pairs, return_inverse=True)
    ones, others = positions.reshape(-1, 2).T
    details = _detail(thumbnails[used])
    spectra = np.fft.rfft2(details)
    products = spectra[ones] * spectra[others].conj()
    agreements = np.fft.irfft2(products * (1 / (abs(products) + 1e-3)))  # phase correlation
    return list(map(_match_at_peak, details[ones], details[others], agreements))


def _match_at_peak(one: np.ndarray, other: np.ndarray, agreement: np.ndarray) -> Match:
    down, right = divmod(int(agreement.argmax()), SIDE)
    if agreement[down, right] < _MIN_PEAK:
        return Match(0.0, 0.0, 0.0, 0.0)
    matches = [
        _compare(one[rows, columns], other[other_rows, other_columns])
        for rows, other_rows in _overlaps(down)
        for columns, other_columns in _overlaps(right)
        if one[rows, columns].size >= _MIN_OVERLAP * SIDE**2
    ]
    return max(matches, key=lambda found: found.evidence)


def _overlaps(shift: int) -> list[tuple[slice, slice]]:
    """The shift is only known up to a whole side, so it may be in either direction."""
    return [(slice(shift, None), slice(SIDE - shift)), (slice(shift), slice(SIDE - shift, None))]


def _compare(one: np.ndarray, other: np.ndarray) -> Match:
    energy, other_energy = float(np.vdot(one, one)) + 1e-6, float(np.vdot(other, other)) + 1e-6
    steps = one[1:, 1:] - one[:-1, :-1]
    return Match(
        correlation=float(np.vdot(one, other)) / math.sqrt(energy * other_energy),
        share=one.size / SIDE**2,
        texture=min(energy, other_energy) / one.size,
        fineness=float(np.vdot(steps, steps)) / energy,
    )
