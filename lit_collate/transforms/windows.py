"""Cut a training window out of a large image, or give it the grid on which it is scored."""

import random
from dataclasses import replace

from lit_collate.structures.resampling import resample, warp_image
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import Tiles, Tiling
from lit_collate.structures.warping import Placement, warp_annotations

_MIN_VISIBILITY = 0.1
"""As under `Augment`'s crops."""


def cut_window(sample: Sample, tiling: Tiling, seed: int) -> None:
    """Make a sample one window of its image. From then on that window counts as the original."""
    geometry = tiling.draw_window(sample.size, sample.boxes, random.Random(f"window {seed}"))
    if geometry is None:
        return
    warp, record = replace(geometry, canvas=geometry.content).warp(), sample.record
    changes = dict(record.changes)  # the objects outside are in other windows, and are not lost
    sample.image = warp_image(sample.image, warp)
    warp_annotations([[Placement(sample, warp)]], _MIN_VISIBILITY)
    record.changes, record.geometry, record.ground_truth = changes, None, None


def attach_tiles(sample: Sample, tiling: Tiling) -> None:
    """Keep a large image for its tiles, while the sample goes on as the whole view."""
    if tiling.cuts(sample.size):
        sample.image = resample(sample.image, tiling.kept(sample.size))
        sample.record.tiles = Tiles(sample.image, tiling.grid(sample.size), sample.record.geometry)
