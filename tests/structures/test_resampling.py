"""One set of kernels: the pixels of torch's antialiased resize, on every path."""

import itertools
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lit_collate import Augment, DetectionCollate, SquareResize
from lit_collate.structures import kernels, vectors
from lit_collate.structures.pixels import as_float
from lit_collate.structures.resampling import GREY, resample


def noise(channels, height, width, channels_last=False):
    generator = torch.Generator().manual_seed(height)
    image = torch.randint(256, (height, width, channels), dtype=torch.uint8, generator=generator)
    return image.permute(2, 0, 1) if channels_last else image.permute(2, 0, 1).contiguous()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("size", [(48, 64), (9, 11), (150, 131), (70, 45), (1, 1)])
def test_a_resize_is_torchs_antialiased_one(size, channels, channels_last):
    image = noise(channels, 75, 100, channels_last)
    exact = F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]
    assert (resample(image, size) - exact).abs().max() <= 0.51
    torch.testing.assert_close(resample(image.float(), size), exact, atol=0.01, rtol=0)


@pytest.mark.parametrize("mode", ["letterbox", "stretch", "crop"])
@pytest.mark.parametrize("shape", [(75, 100), (333, 120), (20, 31), (64, 64)])
def test_an_augment_that_does_nothing_gives_the_pixels_of_no_augmentation(shape, mode):
    sample = noise(3, *shape), {"boxes": [[5, 5, 19, 19]], "labels": [1]}
    plain = DetectionCollate(64, mode)([sample])
    augmented = DetectionCollate(64, mode, augment=Augment(flip=0))([sample])
    assert torch.equal(plain.images, augmented.images) and torch.equal(plain.boxes, augmented.boxes)
    assert torch.equal(SquareResize(64, mode)(*sample)[0], plain.images[0])


def test_opencv_is_never_imported():
    code = (
        "import sys, torch, lit_collate as lc\n"
        "collate = lc.DetectionCollate(32, augment=lc.Augment.strong(rotate=9))\n"
        "collate([torch.zeros(3, 50, 40, dtype=torch.uint8)])\n"
        "assert 'cv2' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sizes_around_a_whole_number_of_vectors():
    for width, new in itertools.product((1, 5, 6, 15, 16, 17, 49), (1, 15, 16, 17, 33)):
        for channels_last in (False, True):
            image = noise(3, 20, width, channels_last)
            exact = F.interpolate(image[None].float(), (new, new), mode="bilinear", antialias=True)
            assert (resample(image, (new, new)) - exact[0]).abs().max() <= 0.51


@pytest.mark.parametrize("side", [7, 593])
def test_floats_have_the_bits_of_a_division(side):
    images = noise(3, side, side)[None]
    assert torch.equal(as_float(images), images.float() / 255)


@pytest.mark.parametrize("side", [7, 419])
@pytest.mark.parametrize(("mean", "std"), [([0.4, 0.0, 0.6], [1.0, 0.23, 0.3]), ([0.45], [0.22])])
def test_normalising_has_the_bits_of_torchs(side, mean, std):
    images = noise(6, side, side).view(2, 3, side, side)
    means, stds = torch.tensor([mean, std])[..., None, None]
    batch = DetectionCollate(side, mean=mean, std=std)(list(images))
    assert torch.equal(batch.images, (images.float() / 255 - means) / stds)


@pytest.mark.parametrize("missing", [torch.nan, torch.inf])
@pytest.mark.parametrize("channels_last", [False, True])
def test_missing_values_stay_in_their_channel(missing, channels_last):
    image = noise(3, 40, 50, channels_last) / 255
    whole = resample(image, (20, 33))
    image[1, 10:20] = missing
    assert torch.equal(resample(image, (20, 33))[::2], whole[::2])


def test_a_change_to_the_vectors_makes_numba_compile_again():
    source = Path(vectors.__file__).read_text(encoding="utf-8")
    assert hex(kernels.VECTORS_CHECKSUM) == hex(zlib.crc32(source.encode()))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_view_is_drawn_as_its_copy_is(channels, channels_last):
    view = noise(channels, 50, 60, channels_last)[:, 3:43:2, 5:45]
    assert torch.equal(resample(view, (9, 21)), resample(view.contiguous(), (9, 21)))
    batch = DetectionCollate(40, augment=Augment(flip=1))([view])
    assert torch.equal(batch.images[0, :, :20], view.flip(2))
    assert (batch.images[0, :, 20:] == GREY).all()
