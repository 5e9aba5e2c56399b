"""Cut a training window out of a large image, or give it the grid on which it is scored."""

import math
import random
from dataclasses import replace

import numpy as np

from lit_collate.structures.boxes import box_areas
from lit_collate.structures.geometry import Geometry, Mode, resize_geometry
from lit_collate.structures.resampling import resample, warp_image
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import SPECK, Tiles, Tiling
from lit_collate.structures.transport import shared_in_worker
from lit_collate.structures.warping import Placement, warp_annotations
from lit_collate.transforms.left_behind import image_sized, unmoved_error

_MIN_VISIBILITY = 0.1
"""As under `Augment`'s crops."""


def cut_window(sample: Sample, tiling: Tiling, seed: int, mode: Mode = "letterbox") -> None:
    """Make a sample one window of its image. From then on that window counts as the original.

    The objects that it leaves out are in other windows, so they are not counted as lost.
    """
    if not tiling.cuts(sample.size):
        return
    if name := next(image_sized(sample), None):
        raise unmoved_error(sample, name)
    record, changes = sample.record, dict(sample.record.changes)
    geometry = tiling.draw_window(sample.size, sample.boxes, random.Random(f"window {seed}"))
    if geometry is None:
        geometry = resize_geometry(sample.size, tiling.canvas, mode)
        sample.drop_boxes(box_areas(sample.boxes) * math.prod(geometry.scale) < SPECK**2, "small")
    else:
        sample.drop_boxes(_are_outside(sample.boxes, geometry), "cut")  # far cheaper than the warp
    # The other modes would enlarge a window that does not fill the canvas, so it is padded here.
    warp = (replace(geometry, canvas=geometry.content) if mode == "letterbox" else geometry).warp()
    sample.image = warp_image(sample.image, warp)
    warp_annotations([[Placement(sample, warp)]], _MIN_VISIBILITY)
    record.changes, record.geometry, record.ground_truth = changes, None, None
    record.has_stray_speck = True  # a sliver in the corner is not a box in 0..1


def _are_outside(boxes: np.ndarray, geometry: Geometry) -> np.ndarray:
    corners = np.array([(0, 0), geometry.canvas[::-1]])
    left, top, right, bottom = geometry.affine.inverse().apply(corners).ravel().tolist()
    x1, y1, x2, y2 = boxes.T
    return (x2 <= left) | (y2 <= top) | (x1 >= right) | (y1 >= bottom)


def attach_tiles(sample: Sample, tiling: Tiling) -> None:
    """Keep a large image for its tiles, while the sample goes on as the whole view."""
    if tiling.cuts(sample.size):
        sample.image = shared_in_worker(resample(sample.image, tiling.kept(sample.size)))
        sample.record.tiles = Tiles(sample.image, tiling.grid(sample.size), sample.record.geometry)
