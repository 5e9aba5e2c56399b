"""Choose the masks, keypoints and corners to write, and give every object a row of each."""

from collections.abc import Sequence

import numpy as np

from lit_collate.io.formats.base import DECIMALS, FileWriter, OutputImage
from lit_collate.io.index.findings import NOT_WRITTEN, Finding, Findings
from lit_collate.problems import INVALID_ARGUMENT, DatasetError
from lit_collate.structures.affine import FlipPairs, Size, Warp
from lit_collate.structures.boxes import box_corners
from lit_collate.structures.masks import Mask, Patch, mask_rows


def compact_masks(masks: np.ndarray, size: Size) -> np.ndarray:
    """Give masks at their image's size and without pixels, since a whole dataset's are kept."""

    def compact(mask: Mask) -> Mask:
        if isinstance(mask, Patch) and mask.pixels.dtype.kind == "f":
            mask = Patch(mask.size, mask.window, mask.pixels > 0.5)
        if mask.size != size:
            mask = mask.warp(Warp.stretch(mask.size, size))
        return mask.run_lengths() if isinstance(mask, Patch) else mask

    return mask_rows(map(compact, masks))


def settle_shapes(
    images: Sequence[OutputImage], writer: FileWriter, findings: Findings
) -> tuple[str, ...]:
    """Name the shapes that the format holds, and remove and count the others."""
    given = {name for image in images if len(image.boxes) for name in image.shapes}
    groups = ([name for name in group if name in given] for group in writer.shapes)
    written = tuple(group[0] for group in groups if group)
    count = keypoint_count(images) if "keypoints" in written else 0
    for image in images:
        for name in sorted(image.shapes.keys() - written):
            rows = image.shapes[name]
            lost = int(rows.any(axis=(1, 2)).sum()) if name == "keypoints" else len(rows)
            finding = Finding(NOT_WRITTEN, f"Boxes written without their {name}")
            findings.add_many(finding, [-1] * lost, [image.file])
        image.shapes = {name: _rows_to_write(image, name, count) for name in written}
    return written


def keypoint_count(images: Sequence[OutputImage]) -> int:
    posed = (image for image in images if len(image.shapes.get("keypoints", ())))
    files = {image.shapes["keypoints"].shape[1]: image.file for image in posed}
    if len(files) > 1:
        found = " and ".join(f"{count} in {file}" for count, file in files.items())
        raise cannot_write(
            f"Objects differ in their number of keypoints: {found}. Write them apart."
        )
    return max(files, default=0)


def _rows_to_write(image: OutputImage, name: str, count: int) -> np.ndarray:
    rows = image.shapes.get(name) if len(image.boxes) else None
    if name == "masks":
        if rows is None and len(image.boxes):
            raise cannot_write(
                f"{image.file} has objects with no masks, and other images have masks. Read all "
                "parts with masks=True, or write them apart."
            )
        return mask_rows(()) if rows is None else rows
    if rows is None:
        is_corners = name == "corners"
        return box_corners(image.boxes) if is_corners else np.zeros((len(image.boxes), count, 3))
    rows = rows.astype(np.float64).round(DECIMALS)
    if name == "keypoints":
        flags = (
            np.ceil(rows[..., 2:3].clip(0, 2))
            if rows.shape[2] > 2
            else np.full_like(rows[..., :1], 2)
        )
        rows = np.concatenate([rows[..., :2], flags], axis=2)
        rows[(rows[..., 2] == 0) | ~np.isfinite(rows).all(axis=2)] = 0
    return rows


def names_for_pairs(count: int, flip_pairs: FlipPairs | None) -> list[str]:
    """Make up names for keypoints, from which a reader finds the same pairs again."""
    names = [f"point_{place}" for place in range(count)]
    for one, other in flip_pairs or ():
        if max(one, other) >= count:
            raise cannot_write(
                f"flip_pairs has the pair {one, other}, and objects have {count} keypoints. "
                "Positions count from 0."
            )
        names[one], names[other] = f"left_{one}", f"right_{one}"
    return names


def cannot_write(message: str) -> Exception:
    return INVALID_ARGUMENT.exception(message, kind=DatasetError)
