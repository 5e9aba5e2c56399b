"""The limit on an image's size, which does not depend on Pillow's."""

import io
import struct
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import Image

from lit_collate import audit, draw, read_dataset, write_dataset
from lit_collate.io import images, parallel
from lit_collate.io.images import decode, read_size
from lit_collate.structures import rgb
from tests.io.codes import raises
from tests.support.files import put, put_image


def header(kind, width, height):
    """A tiny image that claims to have this size."""
    Image.new("RGB", (8, 9)).save(file := io.BytesIO(), kind)
    data = file.getvalue()
    if kind == "JPEG":
        return data.replace(b"\x08\0\x09\0\x08", struct.pack(">BHH", 8, height, width))
    if kind == "PNG":
        chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
        return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    for tag, old, new in ((256, 8, width), (257, 9, height)):
        data = data.replace(*(struct.pack("<HHII", tag, 4, 1, side) for side in (old, new)))
    return data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_the_limit_is_read_from_the_header(tmp_path, kind):
    path = tmp_path / "image"
    for width, height in ((20_000, 20_000), (60_000, 2_000)):
        path.write_bytes(header(kind, width, height))
        assert read_size(str(path)) == (height, width)
    path.write_bytes(header(kind, 20_001, 20_000))
    for read in (read_size, decode):
        with raises("unreadable-image") as caught:
            read(str(path))
        assert "400,000,000" in str(caught.value)


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_pillows_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch):
    (root := tmp_path / "set").mkdir()
    names = ["a.jpg", "b.png", "c.tif", "d.tif"]
    for i, name in enumerate(names):
        options = {"compression": "tiff_lzw"} if name == "d.tif" else {}
        Image.new("RGB", (900, 800), (50 * i, 0, 0)).save(root / name, **options)
    put(root / "boxes.csv", "".join(f"{name},500,500,700,600,cat\n" for name in names))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300_000)
    monkeypatch.setattr(rgb, "_BLOCK", 256)
    dataset = read_dataset(root, None, on_bad_file="skip")
    assert len(dataset) == 4 and (report := audit(root, 64)).ok and report.to_html()
    assert write_dataset(dataset, tmp_path / "out", "coco").images == 4
    assert draw(root / "d.tif", dataset.target(3)).getpixel((899, 799)) == (150, 0, 0)
    assert Image.MAX_IMAGE_PIXELS == 300_000


@pytest.mark.parametrize("mode", ["RGB", "P", "1", "CMYK", "I;16", "F"])
@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"tiffinfo": {274: 6}}])
def test_converting_in_blocks_gives_the_same_pixels(tmp_path, monkeypatch, mode, options):
    noise = np.random.default_rng(0).integers(0, 256, (21, 37, 3), np.uint8)
    image = Image.fromarray(noise).convert("L" if mode == "I;16" else "RGB").convert(mode)
    image.save(tmp_path / "a.tif", **options)
    with Image.open(io.BytesIO((tmp_path / "a.tif").read_bytes())) as opened:
        expected = rgb.rgb_array(opened)
    monkeypatch.setattr(rgb, "_BLOCK", 16)
    assert np.array_equal(decode(str(tmp_path / "a.tif"))[0], expected)


def test_threads_decode_one_large_image_at_a_time(tmp_path, monkeypatch):
    for i in range(6):
        put_image(tmp_path / f"{i}.png", 40 + i, 30)
    put(tmp_path / "boxes.csv", "".join(f"{i}.png,5,5,20,20,cat\n" for i in range(6)))
    busy, was_alone = threading.Semaphore(1), []

    def slowly(image):
        was_alone.append(busy.acquire(blocking=False))
        time.sleep(0.005)
        busy.release()
        return rgb.rgb_array(image)

    monkeypatch.setattr(images, "rgb_array", slowly)
    monkeypatch.setattr(images, "_LARGE_PIXELS", 100)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)
    assert audit(tmp_path).images == 6
    assert len(was_alone) >= 12 and all(was_alone)
