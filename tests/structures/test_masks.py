"""Polygons, run lengths and pixels give the same mask, at their own size and through a warp."""

import pickle

import numpy as np
import pytest
from pycocotools import mask as coco

from lit_collate.structures.affine import Affine, Warp
from lit_collate.structures.fields import box_field
from lit_collate.structures.masks import Patch, Polygons, mask_rows

SIZE = (70, 90)


def pixels_of(mask):
    return box_field("masks").decode(mask_rows([mask]), mask.size)[0]


def random_polygons(seed):
    rng = np.random.default_rng(seed)
    parts = [rng.uniform(0, (90, 70), (rng.integers(3, 9), 2)) for _ in range(1 + seed % 2)]
    return Polygons(SIZE, [part.round(seed % 3) for part in parts])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(30))
def test_polygons_and_run_lengths_are_those_of_pycocotools(seed):
    polygons = random_polygons(seed)
    theirs = coco.merge(coco.frPyObjects([part.ravel().tolist() for part in polygons.parts], *SIZE))
    assert np.array_equal(pixels_of(polygons), coco.decode(theirs))
    runs = polygons.patch().run_lengths()
    assert coco.frPyObjects({"size": SIZE, "counts": runs.counts.tolist()}, *SIZE) == theirs
    assert np.array_equal(pixels_of(runs), coco.decode(theirs))
    assert (runs.extent, runs.area) == (polygons.patch().extent, coco.area(theirs))


@pytest.mark.parametrize("seed", range(10))
def test_every_form_is_warped_alike(seed):
    rng = np.random.default_rng(seed)
    polygons = Polygons(SIZE, [np.array([[10, 8], [80, 15], [60, 66], [35, 30], [5, 60.0]])])
    affine = Affine.about(45, 35, rng.uniform(0.7, 1.5), rng.uniform(-3, 3) * (seed % 2))
    warp = Warp(Affine.mirror(SIZE, seed % 3 == 0).then(affine), SIZE, (64, 64), SIZE)
    patch = Patch.of(pixels_of(polygons))
    filled, sampled, from_runs = (
        pixels_of(mask.warp(warp)) for mask in (polygons, patch, patch.run_lengths())
    )
    assert np.array_equal(sampled, from_runs)
    assert (filled & sampled).sum() / (filled | sampled).sum() > 0.93


def test_a_full_mask_and_an_empty_one_have_run_lengths():
    assert Patch.of(np.ones((3, 4), bool)).run_lengths().counts.tolist() == [0, 12]
    assert Patch.of(np.zeros((3, 4), bool)).run_lengths().counts.tolist() == [12]


def test_a_mask_that_shrinks_to_nothing_keeps_a_pixel():
    pixels = np.zeros((100, 100), bool)
    pixels[41, 72] = True
    assert Patch.of(pixels).warp(Warp.stretch((100, 100), (10, 10))).extent == (7, 4, 8, 5)


@pytest.mark.parametrize("values", [[False, True], np.uint8([0, 255]), np.float32([0, 0.2, 1])])
def test_a_pickled_mask_keeps_its_values_and_two_take_a_bit_each(values):
    pixels = np.random.default_rng(0).choice(values, (200, 200))
    data = pickle.dumps(Patch.of(pixels))
    back = pixels_of(pickle.loads(data))
    assert np.array_equal(back, pixels) and back.dtype == pixels.dtype
    assert len(values) > 2 or len(data) < pixels.size / 7
