"""Faults in files that load without an error."""

import json
import warnings

import pytest
import simplejpeg
from PIL import Image

from lit_collate import DatasetError, FolderDataModule, audit, read_dataset
from tests.support.files import put, put_image, voc_xml


def codes(path, **options):
    return {problem.code: problem.severity for problem in audit(path, **options).problems}


def one_batch(path, **options):
    return next(iter(FolderDataModule(path, 64, **options).predict_dataloader()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:4000] + bytes(4096) + data[8096:],
        lambda data: data[: len(data) // 2] + b"\xff\xd9",
    ],
    ids=["zeroed", "cut short"],
)
def test_corrupt_jpeg_data(tmp_path, damage):
    path = put_image(tmp_path / "a.jpg", 200, 200)
    put(tmp_path / "a.xml", voc_xml([("cat", (3, 3, 20, 20))], 200, 200))
    put(path, damage(path.read_bytes()))
    assert codes(tmp_path) == {"unreadable-image": "error"}
    for cache in (False, True, True):
        with pytest.raises(DatasetError, match=r"a\.jpg is damaged"):
            one_batch(tmp_path, cache=cache)


def test_padding_in_a_jpeg_is_no_damage(tmp_path):
    path = put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_xml([("cat", (3, 3, 20, 20))]))
    put(path, path.read_bytes()[:-2] + bytes(300) + b"\xff\xd9")
    assert codes(tmp_path) == {}


def put_coco(root, width=40, **annotation):
    put_image(root / "a.jpg")
    document = {
        "images": [{"id": 0, "file_name": "a.jpg", "width": width, "height": 30}],
        "categories": [
            {"id": 0, "name": "pets"},
            {"id": 1, "name": "cat", "supercategory": "pets"},
        ],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 20, 20], **annotation}],
    }
    put(root / "x.json", json.dumps(document))


def test_areas_and_a_dropped_parent(tmp_path):
    put_coco(tmp_path, area=1)
    assert codes(tmp_path).keys() == {"wrong-area", "parent-category"}


@pytest.mark.parametrize("code", ["voc-origin", "missing-label-file"])
def test_what_only_the_audit_mentions(tmp_path, code):
    put_image(tmp_path / "a.jpg")
    if code == "voc-origin":
        put(tmp_path / "a.xml", voc_xml([("cat", (0, 3, 9, 9))]))
        assert codes(tmp_path, origin=0) == {}
    else:
        put(tmp_path / "a.txt", "0 .5 .5 .5 .5")
        put(put_image(tmp_path / "b.jpg").with_suffix(".txt"), "")
        put_image(tmp_path / "c.jpg")
    assert [(problem.code, problem.count) for problem in audit(tmp_path).problems] == [(code, 1)]
    with warnings.catch_warnings(action="error"):
        read_dataset(tmp_path)


def test_a_wrong_size_that_the_reader_trusted_is_refused_from_the_cache_too(tmp_path, monkeypatch):
    put_coco(tmp_path, width=80, bbox=[2, 1, 60, 20])
    target = read_dataset(tmp_path, on_wrong_size="scale").target(0)
    assert (target["boxes"].tolist(), target["area"].tolist()) == ([[1, 1, 31, 21]], [600])
    monkeypatch.setattr("lit_collate.io.index.sizes._declared_sizes_seem_right", lambda _: True)
    for _ in range(2):
        with pytest.raises(DatasetError, match="wrong-size.*declared 80x30"):
            one_batch(tmp_path, cache=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_in_a_tiff(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.open(put_image(tmp_path / "stored.png"))
    for suffix in ("tif", "png"):
        (tmp_path / suffix).mkdir()
        stored.save(tmp_path / f"{suffix}/a.{suffix}", exif=exif)
        put(tmp_path / f"{suffix}/a.txt", "0 .5 .5 .5 .5")
    for rule in ("ignore", "apply"):
        tiff, png = (read_dataset(tmp_path / suffix, exif=rule)[0] for suffix in ("tif", "png"))
        assert tiff[0].equal(png[0]) and tiff[1]["boxes"].equal(png[1]["boxes"])


def test_running_out_of_memory_is_no_fault_of_the_image(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise MemoryError

    put_coco(tmp_path)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", fail)
    with pytest.raises(MemoryError):
        read_dataset(tmp_path, on_bad_file="skip")
