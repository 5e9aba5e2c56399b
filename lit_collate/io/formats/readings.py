"""The one rule for a file that can be read in several ways.

Each reading that the format allows is tested against the whole set. If one fits, it is used. If
several fit, the format's convention decides, and without one the file is refused.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lit_collate.io.images import read_size
from lit_collate.io.index.builder import TWO_READINGS, IndexBuilder
from lit_collate.problems import DatasetError
from lit_collate.structures.geometry import Size

MAX_MISTAKES = 3
"""So many boxes may be the labeller's mistakes, and need not rule out a reading."""


class Reading(NamedTuple):
    """One way to read a set of boxes."""

    choice: str
    """How the user chooses it, such as ``box_format="xywh"``."""
    misfits: int
    """The number of boxes that speak against it."""
    example: Sequence[float]
    """The corners that it gives for the first box."""


def choose_reading(
    where: str, readings: Sequence[Reading], box_count: int, has_convention: bool = False
) -> int:
    """Give the position of the right reading. With ``has_convention`` the first is the usual one.

    If none fits, it is the first, whose boxes the box rules then report.
    """
    fewest = min(reading.misfits for reading in readings)
    allowed = 2 * fewest + min(box_count // 50, MAX_MISTAKES)
    fitting = [at for at, reading in enumerate(readings) if reading.misfits <= allowed]
    if fewest > box_count / 2 or (has_convention and 0 in fitting):
        return 0
    if len(fitting) == 1:
        return fitting[0]
    results = "; ".join(
        f"{readings[at].choice} gives {np.round(readings[at].example, 3).tolist()}"
        for at in fitting
    )
    raise TWO_READINGS.exception(
        f"{where} can be read in {len(fitting)} ways. For the corners of its first box, {results}. "
        "Choose one."
    )


def reading_of(choice: str, corners: np.ndarray, sizes: np.ndarray) -> Reading:
    """Count the boxes that have no area or exceed their image, whose ``sizes`` are (H, W).

    Any box may exceed it by 2% of a side. A few may by 10%, if that is a small part of the box.
    """
    low, high, sides = corners[:, :2], corners[:, 2:], sizes[:, ::-1]
    excess = np.maximum(-low, high - sides)
    fits = ((high > low) & (excess <= 0.02 * sides)).all(axis=1)
    is_near = ((high > low) & (excess < np.minimum(0.1 * sides, (high - low) / 4))).all(axis=1)
    mistakes = min(int((is_near & ~fits).sum()), MAX_MISTAKES)
    return Reading(choice, int((~fits).sum()) - mistakes, corners[0].tolist())


def labelled_size(builder: IndexBuilder, path: str | None, declared: Size | None = None) -> Size:
    """Give the size that an image's boxes refer to. Every box fits an image that is missing."""
    if declared is not None and min(declared) > 0:
        return declared
    with suppress(DatasetError):  # it is reported when the index is built
        if path is not None:
            return read_size(builder.full_path(path), builder.options.exif)
    return 10**9, 10**9
