import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from lit_collate import DetectionCollate, FolderDataModule, read_dataset
from lit_collate.io import images
from lit_collate.io.samples import image_tensor
from tests.io.codes import raises
from tests.support.files import put, voc_xml
from tests.support.paint import assert_on_paint, painted


def decode(path, **options):
    pixels, size = images.decode(path, **options)
    return image_tensor(pixels), size


def to_pil(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


@pytest.mark.parametrize(
    ("mode", "options"),
    [(mode, {"format": "PNG"}) for mode in ("L", "P", "RGBA", "LA")]
    + [(mode, {"format": "JPEG"}) for mode in ("L", "CMYK")]
    + [
        ("RGB", {"format": "JPEG", "progressive": True}),
        ("RGB", {"format": "WEBP"}),
        ("RGB", {"format": "TIFF"}),
    ],
)
def test_images_are_read_by_content(tmp_path, mode, options):
    Image.new("RGB", (20, 10), (102, 102, 102)).convert(mode).save(tmp_path / "a.jpg", **options)
    image, size = decode(str(tmp_path / "a.jpg"))
    assert size == (10, 20) and image.shape == (3, 10, 20) and image.dtype == torch.uint8
    assert (image.int() - 102).abs().max() <= 2


def test_sixteen_bits_are_scaled(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert decode(str(tmp_path / "a.png"))[0].tolist() == [[[0, 100, 255]]] * 3


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_a_narrow_range_keeps_its_contrast(tmp_path, dtype):
    Image.fromarray(np.array([[7460, 7474, 7530]], dtype)).save(tmp_path / "a.tif")
    assert decode(str(tmp_path / "a.tif"))[0].tolist() == [[[0, 51, 255]]] * 3


@pytest.mark.parametrize(
    ("values", "greys"),
    [([0, 2056, 4095], [0, 8, 16]), ([0, 257, 771], [0, 1, 3]), ([7000, 7400, 9000], [0, 51, 255])],
)
def test_twelve_bits_and_dark_frames_are_not_stretched(tmp_path, values, greys):
    Image.fromarray(np.array([values], np.uint16)).save(tmp_path / "a.png")
    assert decode(str(tmp_path / "a.png"))[0][0].tolist() == [greys]


def save_rotated(image, path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif, quality=98, subsampling=0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_every_orientation_agrees_with_pillow(tmp_path, orientation, suffix):
    save_rotated(
        to_pil(painted(np.random.default_rng(0), count=3)[0]),
        path := tmp_path / f"a.{suffix}",
        orientation,
    )
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path))).astype(int)
    assert np.abs(decode(str(path))[0].permute(1, 2, 0).numpy() - expected).max() <= 3


@pytest.mark.parametrize(
    ("declared", "exif", "shape"),
    [
        ((60, 40), "auto", (40, 60)),
        ((40, 60), "auto", (60, 40)),
        (("", ""), "auto", (60, 40)),
        (("", ""), "ignore", (40, 60)),
        ((60, 40), "apply", (60, 40)),
    ],
)
def test_the_declared_size_decides_on_rotation(tmp_path, declared, exif, shape):
    save_rotated(Image.new("RGB", (60, 40)), tmp_path / "a.jpg", 6)
    put(tmp_path / "a.xml", voc_xml([], *declared))
    assert read_dataset(tmp_path, exif=exif)[0][0].shape[1:] == shape


@pytest.mark.parametrize(
    "ahead",
    [b"\xff\xfe\x00\x04\xff\xda", b"\xff\xff", b"\xff\xfe\xff\xff" + bytes(0xFFFD)],
    ids=["a comment like the start of the pixels", "fill bytes", "a long comment"],
)
def test_a_rotation_is_found_anywhere_in_the_header(tmp_path, ahead):
    save_rotated(Image.new("RGB", (60, 40)), path := tmp_path / "a.jpg", 6)
    data = path.read_bytes()
    path.write_bytes(data[:2] + ahead + data[2:])
    assert decode(str(path))[1] == images.read_frame(str(path), "auto", (0, 0))[0] == (60, 40)


@pytest.mark.parametrize(("content", "words"), [(b"", "is empty"), (b"<html>", "not an image")])
def test_unreadable_files_are_named(tmp_path, content, words):
    with raises("unreadable-image", rf"a\.jpg.*{words}"):
        decode(str(put(tmp_path / "a.jpg", content)))


@pytest.mark.parametrize("mode", ["letterbox", "stretch", "crop"])
def test_large_jpegs_are_decoded_small_and_boxes_stay_on_their_paint(tmp_path, mode):
    for i, size in enumerate([(1203, 1601), (997, 643), (505, 419)]):
        image, target = painted(np.random.default_rng(i), size, count=3, least=100)
        to_pil(image).save(tmp_path / f"{i}.jpg", quality=95, subsampling=0)
        objects = [
            (str(k), (x1 + 1, y1 + 1, x2, y2))
            for k, (x1, y1, x2, y2) in enumerate(target["boxes"].tolist())
        ]
        put(tmp_path / f"{i}.xml", voc_xml(objects, *size[::-1]))
    assert decode(str(tmp_path / "0.jpg"), target_size=(96, 96), mode=mode)[0].shape == (
        3,
        150,
        200,
    )
    data = FolderDataModule(tmp_path, 96, mode=mode, splits={"val": "trainval"})
    for image, target in zip(*next(iter(data.val_dataloader())).to_torchvision()):
        assert_on_paint(image, target["boxes"], target["labels"])


def test_a_batch_of_mixed_files_holds_what_the_dataset_gives(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 600, 3), np.uint8))
    save_rotated(noise.resize((60, 40)), tmp_path / "0.jpg", 6)
    noise.save(tmp_path / "1.jpg", quality=100, subsampling=0)  # too large to be read ahead
    noise.resize((50, 70)).save(tmp_path / "2.png")
    noise.resize((64, 48)).save(tmp_path / "3.jpg")
    for i in range(4):
        put(tmp_path / f"{i}.xml", voc_xml([("cat", (2, 2, 20 + i, 20))], "", ""))
    module = FolderDataModule(tmp_path, 320, 4, splits={"val": "trainval"}, num_workers=0)
    loader = module.val_dataloader()
    batch, expected = next(iter(loader)), DetectionCollate(320)(list(read_dataset(tmp_path)))
    assert batch.ids == expected.ids and all(map(torch.equal, batch, expected))

    put(tmp_path / "3.jpg", (tmp_path / "3.jpg").read_bytes()[:-400])
    with raises("unreadable-image", r"3\.jpg"):
        next(iter(loader))
