"""How each ``iou_type`` reads its shapes, measures their overlap and states them in COCO's JSON."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np

from lit_collate.evaluation.pairing import NOT_SCORABLE
from lit_collate.problems import plural
from lit_collate.structures.arrays import as_array
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.fields import are_visible
from lit_collate.structures.masks import Mask, Patch, RunLengths, mask_rows
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BoxDict

IouType = Literal["bbox", "segm", "keypoints", "rotated"]
Arrays = dict[str, np.ndarray]

COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1e3
OTHER_SIGMA = 0.05
_FAR_AWAY = -5e4
"""Where a keypoint that is not finite is put, so that it is near no other."""


class Shapes(ABC):
    """One kind of shape that a metric can compare in place of the boxes."""

    field: str
    option: str
    """The option of `read_dataset` that reads it."""
    coco_key: str
    no_rows: np.ndarray

    def read(self, image: BoxDict, side: str) -> np.ndarray:
        """Give one row for each box of a prediction or a target, which ``side`` names."""
        if not (count := as_array(image["boxes"]).size // 4):
            return self.no_rows.copy()
        if (values := image.get(self.field)) is None:
            fix = f"Read the data with {self.option}=True"
            raise NOT_SCORABLE.exception(
                f'A {side} has no "{self.field}" to score. '
                f"{fix if side == 'target' else 'Use a model that predicts them'}, or score the "
                'boxes with iou_type="bbox".'
            )
        if len(values) != count:
            raise COUNT_MISMATCH.exception(
                f"A {side} has {plural(count, 'box')} and {plural(len(values), 'row')} of "
                f'"{self.field}". Give one row per box.'
            )
        return self._rows(values, side)

    def _wrong_shape(self, side: str, shape: tuple[int, ...], wanted: str) -> Exception:
        return NOT_SCORABLE.exception(
            f'A {side} has "{self.field}" of the shape {shape}. Give them as {wanted}.'
        )

    @abstractmethod
    def _rows(self, values: Sequence[object], side: str) -> np.ndarray: ...

    @abstractmethod
    def erase(self, rows: np.ndarray, chosen: np.ndarray) -> None:
        """Make the chosen rows match nothing."""

    @abstractmethod
    def check_comparable(self, found: np.ndarray, truth: np.ndarray) -> None: ...

    @abstractmethod
    def areas(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def overlaps(self, found: Arrays, truth: Arrays) -> np.ndarray:
        """Compare each detection with each true object. Both sides have at least one."""

    def as_coco(self, rows: np.ndarray) -> list[object]:
        return [row.ravel().tolist() for row in rows]


class MaskShapes(Shapes):
    """Rows of `RunLengths`."""

    field, option, coco_key = "masks", "masks", "segmentation"
    no_rows = mask_rows([])

    def _rows(self, values: Sequence[object], side: str) -> np.ndarray:
        return mask_rows(self._run_lengths(mask, side) for mask in values)

    def _run_lengths(self, mask: object, side: str) -> RunLengths:
        """Encode a `Mask`, or pixels. Floats count above 0.5, and logits above 0."""
        if not isinstance(mask, Mask):
            pixels = as_array(mask)
            if pixels.ndim < 2 or pixels.shape[:-2] not in ((), (1,)):
                raise self._wrong_shape(side, pixels.shape, "(H, W) or (1, H, W) for each box")
            pixels = pixels.reshape(pixels.shape[-2:])
            if pixels.dtype.kind == "f":
                pixels = pixels > (0 if pixels.min(initial=0) < 0 else 0.5)
            mask = Patch.of(pixels)
        runs = mask if isinstance(mask, RunLengths) else mask.patch().run_lengths()
        return RunLengths(runs.size, runs.counts.astype(np.uint32))

    def erase(self, rows: np.ndarray, chosen: np.ndarray) -> None:
        for row in np.flatnonzero(chosen):
            rows[row] = RunLengths(rows[row].size, rows[row].counts.sum(keepdims=True))

    def check_comparable(self, found: np.ndarray, truth: np.ndarray) -> None:
        if len(sizes := {tuple(mask.size) for mask in (*found, *truth)}) > 1:
            raise NOT_SCORABLE.exception(
                f"The predicted and the true masks of an image have the sizes {sorted(sizes)}. "
                "Give both at the image's own size, as batch.restore() and predict do."
            )

    def areas(self, rows: np.ndarray) -> np.ndarray:
        return np.array([mask.area for mask in rows], np.float64)

    def overlaps(self, found: Arrays, truth: Arrays) -> np.ndarray:
        from pycocotools.mask import iou

        crowds = (truth["iscrowd"] != 0).astype(np.uint8)
        return iou(self.as_coco(found["masks"]), self.as_coco(truth["masks"]), crowds)

    def as_coco(self, rows: np.ndarray) -> list[object]:
        from pycocotools.mask import frPyObjects

        plain = ({"size": list(map(int, mask.size)), "counts": mask.counts} for mask in rows)
        compressed = (frPyObjects(one, *one["size"]) for one in plain)
        return [{"size": one["size"], "counts": one["counts"].decode()} for one in compressed]


class KeypointShapes(Shapes):
    """``(N, K, 3)``, compared by COCO's object keypoint similarity (OKS)."""

    field = option = coco_key = "keypoints"
    no_rows = np.zeros((0, 0, 3))

    def _rows(self, values: Sequence[object], side: str) -> np.ndarray:
        given = as_array(values)
        if given.ndim != 3 or given.shape[2] not in (2, 3) or not given.size:
            raise self._wrong_shape(side, given.shape, "(N, K, 3) or (N, K, 2)")
        points = given.astype(np.float64)
        if given.shape[2] == 2:
            points = np.dstack([points, are_visible(points)])
        points[~np.isfinite(points).all(axis=2)] = _FAR_AWAY, _FAR_AWAY, 0
        return points

    def erase(self, rows: np.ndarray, chosen: np.ndarray) -> None:
        rows[chosen, :, :2] = _FAR_AWAY

    def check_comparable(self, found: np.ndarray, truth: np.ndarray) -> None:
        if len(found) and len(truth) and found.shape[1] != truth.shape[1]:
            raise NOT_SCORABLE.exception(
                f"A prediction has {found.shape[1]} keypoints for each object, and its target "
                f"{truth.shape[1]}. Build the model for the keypoints of the data."
            )

    def areas(self, rows: np.ndarray) -> np.ndarray:
        return np.array([np.ptp(points[:, :2], axis=0).prod() for points in rows], np.float64)

    def overlaps(self, found: Arrays, truth: Arrays) -> np.ndarray:
        ours, theirs = found["keypoints"][:, None, :, :2], truth["keypoints"][..., :2]
        is_labelled = truth["keypoints"][..., 2] > 0
        has_none = ~np.any(is_labelled, axis=1, keepdims=True)
        # Around an object with no keypoints, any point within one box's size counts as near.
        low, high = truth["boxes"][:, None, :2], truth["boxes"][:, None, 2:]
        theirs = np.where(has_none[..., None], ours.clip(2 * low - high, 2 * high - low), theirs)
        spread = 8 * truth["sigmas"] ** 2 * (truth["area"][:, None] + np.spacing(1))
        nearness = np.exp(-np.square(ours - theirs).sum(axis=3) / spread)
        counted = is_labelled | has_none
        return (nearness * counted).sum(axis=2) / counted.sum(axis=1)


class CornerShapes(Shapes):
    """``(N, 4, 2)``. They may be any quadrilateral, as DOTA's are, in either direction."""

    field, option, coco_key = "corners", "rotated", "corners"
    no_rows = np.zeros((0, 4, 2))

    def _rows(self, values: Sequence[object], side: str) -> np.ndarray:
        corners = as_array(values).astype(np.float64)
        if corners.shape[1:] != (4, 2):
            raise self._wrong_shape(side, corners.shape, "(N, 4, 2)")
        self.erase(corners, ~np.all(np.isfinite(corners), axis=(1, 2)))
        return corners

    def erase(self, rows: np.ndarray, chosen: np.ndarray) -> None:
        rows[chosen] = 0

    def check_comparable(self, found: np.ndarray, truth: np.ndarray) -> None:
        """Any two quadrilaterals can be compared."""

    def areas(self, rows: np.ndarray) -> np.ndarray:
        import shapely

        return shapely.area(_polygons(rows))

    def overlaps(self, found: Arrays, truth: Arrays) -> np.ndarray:
        import shapely

        ours, theirs = _polygons(found["corners"]), _polygons(truth["corners"])
        rows, columns = shapely.STRtree(theirs).query(ours)  # the pairs whose extents meet
        shared = np.zeros((len(ours), len(theirs)))
        shared[rows, columns] = shapely.area(shapely.intersection(ours[rows], theirs[columns]))
        return _shares(shared, shapely.area(ours), shapely.area(theirs), truth["iscrowd"])


def _polygons(corners: np.ndarray) -> np.ndarray:
    """Corners whose sides cross are taken in their order round the box."""
    import shapely

    polygons = shapely.polygons(corners)
    return np.where(shapely.is_valid(polygons), polygons, shapely.convex_hull(polygons))


MASKS = MaskShapes()
SHAPES: dict[str, Shapes] = {
    "segm": MASKS,
    "keypoints": KeypointShapes(),
    "rotated": CornerShapes(),
}
"""By ``iou_type``. The default, ``"bbox"``, needs nothing beside the boxes."""


def sigmas_for(count: int, given: Sequence[float] | None) -> np.ndarray:
    """Give the tolerance of each of ``count`` keypoints."""
    if given is None:
        return COCO_SIGMAS if count == len(COCO_SIGMAS) else np.full(count, OTHER_SIGMA)
    if len(given) != count:
        raise NOT_SCORABLE.exception(
            f"sigmas= has {plural(len(given), 'value')}, and an object has "
            f"{plural(count, 'keypoint')}. Give one for each."
        )
    return np.array(given, np.float64)


def overlaps_with_truth(found: Arrays, truth: Arrays) -> np.ndarray:
    """Compute each detection's IoU with each true object, or its share inside a crowd region.

    It is that of the shapes which the arrays hold, or else that of the boxes.
    """
    for shapes in SHAPES.values():
        if len(found.get(shapes.field, ())) and len(truth.get(shapes.field, ())):
            return shapes.overlaps(found, truth)
    ours, theirs = found["boxes"][:, None], truth["boxes"][None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    return _shares(shared, box_areas(found["boxes"]), box_areas(truth["boxes"]), truth["iscrowd"])


def _shares(
    shared: np.ndarray, ours: np.ndarray, theirs: np.ndarray, crowds: np.ndarray
) -> np.ndarray:
    union = np.where(crowds != 0, ours[:, None], ours[:, None] + theirs - shared)
    return shared / np.maximum(union, 1e-12)
