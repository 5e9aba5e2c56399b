"""Find each image's size, and which size its boxes refer to if its annotation declares another."""

from contextlib import suppress

import numpy as np

from lit_collate.io.formats.readings import Reading, choose_reading
from lit_collate.io.images import read_size
from lit_collate.io.index.builder import AREA, CORNERS, DAMAGED_IMAGES, IMAGE, IndexBuilder
from lit_collate.io.index.findings import UNCLEAR_SIZES, WRONG_SIZE_ADVICE, WRONG_SIZES, wrong_size
from lit_collate.problems import DatasetError
from lit_collate.structures.geometry import Size

_SAMPLED = 256
"""Declared sizes are trusted if they are right for this many images."""
_FITS = 1.03
"""How far a box may reach, as a share of a side, and still be taken to lie within that size."""
_ENOUGH_IMAGES = 10


def is_nearly(size: Size, other: Size) -> bool:
    """Whether two sizes are so close that it does not matter which the boxes refer to."""
    return abs(size[0] - other[0]) <= 2 and abs(size[1] - other[1]) <= 2


def image_sizes(builder: IndexBuilder, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each image's real size, and the scale that fitted its boxes in ``rows`` to it."""
    records, owners = builder.records, rows[:, IMAGE].astype(np.intp)
    extents = np.zeros((len(records), 2))  # the largest y and x of each image's boxes
    for column, axis in zip(rows[:, CORNERS].T, (1, 0, 1, 0)):
        np.fmax.at(extents[:, axis], owners, column)
    declared = np.array([record.declared or (1, 1) for record in records], np.int32).reshape(-1, 2)
    sizes, wrong, unclear = declared.copy(), [], []
    is_trusted = (extents - declared).max(axis=1) <= 1
    is_trusted &= _declared_sizes_seem_right(builder)
    for image, record in enumerate(records):
        if record.path is None or (record.declared and is_trusted[image]):
            continue
        try:
            size = read_size(builder.full_path(record.path), builder.options.exif, record.declared)
        except DatasetError as error:
            builder.add_fault(image, error.reason, DAMAGED_IMAGES)
            continue
        sizes[image] = size
        if record.declared is None or record.declared == size:
            continue
        wrong.append(image)
        exif_decides = builder.options.exif != "auto" and record.declared == size[::-1]
        is_settled = record.normalised or exif_decides or is_nearly(record.declared, size)
        if extents[image].any() and not is_settled:
            unclear.append(image)
    scales = np.ones((len(records), 2))
    if unclear:
        scales[unclear] = _scales(
            builder, rows, unclear, extents[unclear], declared[unclear], sizes[unclear]
        )
        rows[:, CORNERS] *= np.tile(scales[owners, ::-1], 2)
        rows[:, AREA] *= scales.prod(axis=1)[owners]
    for image in wrong:
        if image not in builder.faults:
            found = wrong_size(builder.where(image), tuple(declared[image]), tuple(sizes[image]))
            builder.findings.add(WRONG_SIZES, found, image)
    return sizes, scales


def _declared_sizes_seem_right(builder: IndexBuilder) -> bool:
    options = builder.options
    if not builder.trust_sizes or options.on_bad_file == "skip" or options.on_wrong_size != "auto":
        return False
    for record in builder.records[:: 1 + len(builder.records) // _SAMPLED]:
        if record.path and record.declared:
            with suppress(DatasetError):  # it is reported when the image is decoded
                path = builder.full_path(record.path)
                if read_size(path, options.exif, record.declared) != record.declared:
                    return False
    return True


def _scales(
    builder: IndexBuilder,
    rows: np.ndarray,
    images: list[int],
    extents: np.ndarray,
    declared: np.ndarray,
    real: np.ndarray,
) -> np.ndarray:
    """Give the scale of each image's boxes. An image for which nothing decides gets a fault."""
    if builder.options.on_wrong_size != "auto":
        return real / declared if builder.options.on_wrong_size == "scale" else np.ones(real.shape)
    in_declared, in_real = _evidence(
        ((extents - 1) / declared).max(axis=1), ((extents - 1) / real).max(axis=1)
    )
    # An image of another shape may have been stretched, cropped, padded or rotated.
    resized = declared * (real.max(axis=1) / declared.max(axis=1))[:, None]
    is_resized = in_declared & np.isclose(resized, real, rtol=0.01, atol=1).all(axis=1)
    scales = real / declared
    first_boxes = rows[np.searchsorted(rows[:, IMAGE], images), CORNERS]
    for i, (image, box) in enumerate(zip(images, first_boxes)):
        readings = [
            Reading('on_wrong_size="scale"', int(in_real[i]), box * np.tile(scales[i, ::-1], 2)),
            Reading('on_wrong_size="keep"', int(is_resized[i]), box),
        ]
        try:
            if choose_reading("It", readings, 1) == 1:
                scales[i] = 1
        except DatasetError as error:
            found = wrong_size(builder.where(image), tuple(declared[i]), tuple(real[i]))
            builder.add_fault(image, f"{found}. {error.reason} {WRONG_SIZE_ADVICE}", UNCLEAR_SIZES)
    return scales


def _evidence(of_declared: np.ndarray, of_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tell for each image whether its boxes refer to the declared size, and to the real one.

    The arguments say how far each image's boxes reach, as a share of that size. Boxes that fit only
    one size decide for their image, and for the others too if they agree and are not rare. So do
    the boxes of many images that fill one size and stay far from the border of the other.
    """
    only_declared = (of_declared <= _FITS) & (of_real > _FITS)
    only_real = (of_real <= _FITS) & (of_declared > _FITS)

    def holds_for_all(votes: np.ndarray, against: np.ndarray, own: float, other: float) -> bool:
        fills_it_alone = len(votes) >= _ENOUGH_IMAGES and own > 0.9 and other < 0.7
        return not against.any() and (votes.mean() >= 0.1 or fills_it_alone)

    return (
        only_declared | holds_for_all(only_declared, only_real, of_declared.max(), of_real.max()),
        only_real | holds_for_all(only_real, only_declared, of_real.max(), of_declared.max()),
    )
