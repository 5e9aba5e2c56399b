"""The graph's geometry, run eagerly beside the resize that ``predict`` uses."""

import itertools

import pytest
import torch

from lit_collate.exporting.resize import draw, place
from lit_collate.structures.geometry import MODES, resize_geometry
from lit_collate.structures.resampling import warp_image
from lit_collate.structures.restoring import restore_points

CANVASES = [(32, 32), (21, 50)]
SIZES = [(1, 1), (2, 3), (1, 700), (900, 2), (32, 32), (21, 50), (42, 100), (33, 31), (481, 640)]


@pytest.mark.parametrize("mode", MODES)
def test_an_image_lies_where_predict_puts_it(mode):
    # Among small sizes are many that scale to a whole number and a half.
    for size, canvas in itertools.product(
        itertools.product(range(1, 60, 3), range(2, 90, 5)), CANVASES
    ):
        placement, geometry = place(size, canvas, mode), resize_geometry(size, canvas, mode)
        assert tuple(placement.scaled.tolist()) == geometry.scaled
        assert tuple(placement.content.tolist()) == geometry.content
        points = torch.tensor([[0.0, 0.0], [7.5, 20.25]])
        assert torch.allclose(placement.undo(points), restore_points(points, geometry))


@pytest.mark.parametrize("mode", MODES)
def test_the_canvas_has_the_pixels_of_predict(mode):
    generator = torch.Generator().manual_seed(0)
    for size, canvas in itertools.product(SIZES, CANVASES):
        image = torch.randint(256, (*size, 3), generator=generator, dtype=torch.uint8)
        expected = warp_image(image.permute(2, 0, 1), resize_geometry(size, canvas, mode).warp())
        error = (draw(image, place(size, canvas, mode)) - expected).abs()
        # A sum that ends in a half may round either way.
        assert error.max() <= 1 and error.mean() < 0.02, (size, canvas)
