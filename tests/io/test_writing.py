import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import VOCDetection

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from lit_collate.cli import main
from lit_collate.cli.convert import WRITTEN_FORMATS
from lit_collate.io.formats.detect import FORMATS
from tests.release import stored
from tests.support.lightning import painted_samples
from tests.support.models import PaintFinder

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")
WRITTEN = [name for name, one in FORMATS.items() if one.writer]
every_format = pytest.mark.parametrize("format", WRITTEN)

NAMES = ["zebra", "yes", "007", "=1+1", "a/b", "<&>", 'say "hi"', "it's", "猫", "# x", "a: b", "😀"]
NAMES += ["background", "null", "1e3", "a,b", "3"]
STEMS = ["a", "A", "yes", "007", "=1+1", "<&'\"", "é 猫", "x.png", "train", "labels", "# 1", "b 1"]
SPLITS = [[""], ["train"], ["val"], ["train", "val", "test"], ["train", "test", "night", "val"]]


def source(root, seed, splits=("train", "val"), names=NAMES, stems=STEMS):
    """Write COCO by hand. Each image has a size of its own, by which it is known again."""
    rng = np.random.default_rng(seed)
    names = rng.permutation(names).tolist()
    categories = [{"id": 3 * i + 1, "name": name} for i, name in enumerate(names)]
    (root / "annotations").mkdir(parents=True)
    for k, split in enumerate(splits):
        images, boxes = [], []
        for i in range(10 * k, 10 * k + 5):
            width, height = 20 + i, int(rng.integers(10, 3000))
            file = f"images/{split}/v{i}/{rng.choice(stems)}.{rng.choice(['png', 'jpg'])}"
            file = file.replace("//", "/")
            (root / file).parent.mkdir(parents=True)
            Image.new("L", (width, height), 5 * i).save(root / file)
            images.append({"id": i, "file_name": file, "width": width, "height": height})
            for _ in range(i % 4):
                low, high = np.sort(rng.uniform(-0.2, 1.2, (2, 2)), axis=0).clip(0, [[0.9], [1]])
                high = np.maximum(high, low + 0.02)
                box = (np.r_[low, high - low] * [width, height, width, height]).tolist()
                category = int(rng.choice([one["id"] for one in categories[:-1]]))
                boxes.append({"image_id": i, "category_id": category, "bbox": box})
        document = {"images": images, "annotations": boxes, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


def by_size(dataset):
    return {Image.open(dataset.path(i)).size: i for i in range(len(dataset))}


def assert_same(ours, theirs, fields=()):
    assert ours.classes == theirs.classes
    here, there = by_size(ours), by_size(theirs)
    assert here.keys() == there.keys() and len(ours) == len(theirs)
    for size, i in here.items():
        one, other = ours.target(i), theirs.target(there[size])
        torch.testing.assert_close(one["boxes"], other["boxes"], atol=0.01, rtol=0)
        for name in ("labels", *fields):
            assert one[name].tolist() == other[name].tolist()


def test_the_command_offers_every_writer():
    assert set(WRITTEN) == set(WRITTEN_FORMATS)


@every_format
@pytest.mark.parametrize("seed", range(len(SPLITS)))
def test_any_dataset_reads_back_the_same(tmp_path, format, seed):
    root, out = source(tmp_path / "in", seed, SPLITS[seed]), tmp_path / "out"
    dataset = lc.read_dataset(root)
    report = lc.write_dataset(dataset, out, format, images=("copy", "link")[seed % 2])
    back = lc.read_dataset(out)
    assert (report.problems, report.images) == ([], len(dataset))
    assert report.splits == {split: 5 for split in SPLITS[seed] if split}
    assert_same(dataset, back)
    assert back.splits == dataset.splits
    for split in set(SPLITS[seed]) - {"", "train"}:
        assert_same(lc.read_dataset(root, split), lc.read_dataset(out, split))
    for size, i in by_size(back).items():
        assert (
            Path(back.path(i)).read_bytes()
            == Path(dataset.path(by_size(dataset)[size])).read_bytes()
        )
        assert os.path.islink(back.path(i)) == seed % 2


@every_format
def test_an_automatic_split_is_not_written_and_comes_out_the_same(tmp_path, format):
    root = lc.generate_shapes(tmp_path / "in", train=10, val=0, test=0)
    lc.write_dataset(lc.read_dataset(root), tmp_path / "all", format)
    held_out = [lc.read_dataset(path, "val") for path in (root, tmp_path / "all")]
    stems = [{Path(one.path(i)).stem for i in range(len(one))} for one in held_out]
    assert stems[0] == stems[1]
    assert lc.write_dataset(held_out[0], tmp_path / "part", format).splits == {}


@every_format
def test_flags_are_kept_or_counted(tmp_path, format):
    flags = {"difficult": [1, 0, 0], "truncated": [0, 1, 0], "iscrowd": [0, 0, 1]}
    target = {"boxes": [[1, 2, 9, 9], [3, 4, 20, 9], [0, 0, 30, 20]], "labels": [2, 1, 2], **flags}
    image = torch.randint(256, (3, 20, 30), generator=torch.Generator().manual_seed(0)).byte()
    report = lc.write_dataset([(image / 255, target)], tmp_path, format, ["dog", "cat"])
    pixels, back = lc.read_dataset(tmp_path)[0]
    count = 2 if format in ("yolo", "voc") else 3  # a crowd must not become an object
    assert torch.equal(pixels, image) and back["labels"].tolist() == [2, 1, 2][:count]
    assert report.boxes == count
    lost = flags.keys() - back.keys()
    assert all(back[name].tolist() == flags[name][:count] for name in flags.keys() - lost)
    assert [(one.code, one.count) for one in report.problems] == [("not-written", 1)] * len(lost)
    assert len(lost) == {"coco": 2, "yolo": 3, "voc": 1}.get(format, 0)


@every_format
@pytest.mark.parametrize("exif", ["auto", "ignore"])
def test_boxes_stay_on_their_pixels_whatever_the_exif_rotation(tmp_path, format, exif):
    (root := tmp_path / "in").mkdir()
    for orientation, suffix in [(3, "jpg"), (6, "jpg"), (8, "png")]:
        tags, rng = Image.Exif(), np.random.default_rng(orientation)
        tags[0x0112] = orientation
        pixels = Image.fromarray(rng.integers(256, size=(20, 30, 3), dtype=np.uint8))
        pixels.save(root / f"{orientation}.{suffix}", exif=tags)
        (root / f"{orientation}.txt").write_text("0 0.3 0.4 0.2 0.3")
    dataset = lc.read_dataset(root, exif=exif)
    report = lc.write_dataset(dataset, tmp_path / "out", format, images="link")
    assert [one.count for one in report.problems] == [3] * (exif == "ignore")
    back = lc.read_dataset(tmp_path / "out", exif="apply")
    for i in range(3):
        assert torch.equal(dataset[i][0], back[i][0])
        torch.testing.assert_close(dataset.target(i)["boxes"], back.target(i)["boxes"])

    found = lc.DetectionModule(PaintFinder(), classes=["r", "g", "b"]).predict(dataset)
    lc.write_dataset(found, tmp_path / "found", "coco")
    back = lc.read_dataset(tmp_path / "found", exif="apply")
    assert all(torch.equal(dataset[i][0], back[i][0]) for i in range(3))


@every_format
def test_control_characters_stay_text(tmp_path, format):
    root = source(tmp_path / "in", 0, names=["a\x01b", "c\x1b", "d"], stems=["a\x01\nb"])
    report = lc.write_dataset(dataset := lc.read_dataset(root), tmp_path / "out", format)
    back = lc.read_dataset(tmp_path / "out")
    if format in ("voc", "cvat"):
        assert [ascii(name)[1:-1] for name in dataset.classes] == back.classes
        assert report.problems[0].count == 2
    else:
        assert_same(dataset, back)


@every_format
@pytest.mark.parametrize("name", ["__ignore__", "__background__", "background", "N/A"])
def test_odd_classes_and_repeated_boxes_read_back_or_are_counted(tmp_path, format, name):
    target = {"boxes": [[1, 2, 9, 9]] * 3, "labels": [1, 2, 2]}
    classes = ["__background__", name, "cat"]
    if name == classes[0]:
        classes, rename = None, {"1": name, "2": "cat"}
    else:
        rename = None
    Image.new("RGB", (30, 20)).save(path := tmp_path / "a.png")
    report = lc.write_dataset(
        {"path": path, **target}, tmp_path / "out", format, classes, rename=rename
    )
    back = lc.read_dataset(tmp_path / "out")
    is_reserved = name == "__background__" or (format, name) == ("labelme", "__ignore__")
    assert back.classes[1:] == [name + "_" * is_reserved, "cat"]
    assert back.target(0)["labels"].tolist() == [1, 2, 2][: 2 if format == "yolo" else 3]
    assert [one.count for one in report.problems] == [1] * (is_reserved + (format == "yolo"))


@every_format
def test_images_in_several_splits_or_in_none(tmp_path, format):
    root, out = tmp_path / "voc", tmp_path / "out"
    lc.write_dataset(lc.read_dataset(source(tmp_path / "in", 0)), root, "voc")
    lists = root / "ImageSets" / "Main"
    train, val = ((lists / f"{name}.txt").read_text().splitlines() for name in ("train", "val"))
    (lists / "trainval.txt").unlink()
    for name, stems in {"train": train[1:], "test": val[:2], "night": train[1:4]}.items():
        (lists / f"{name}.txt").write_text("\n".join(stems), "utf-8")
    report = lc.write_dataset(lc.read_dataset(root), out, format)
    kept, lost = {"voc": (["test", "night"], []), "yolo": (["test"], [3])}.get(format, ([], [5]))
    assert [one.count for one in report.problems] == lost
    assert report.splits["unassigned"] == 1
    for split in (None, "val", *kept):
        assert_same(lc.read_dataset(root, split), lc.read_dataset(out, split))
    with pytest.warns(lc.DataWarning, match="unused-split"):
        assert_same(lc.read_dataset(root, "train"), lc.read_dataset(out, "train"))
    alone = lc.write_dataset(lc.read_dataset(root, "val"), tmp_path / "val", format)
    assert (alone.splits, alone.problems) == ({"val": 5}, [])


def test_joined_datasets_keep_their_files_and_splits(tmp_path):
    one = source(tmp_path / "one", 1, names=list("abc"))
    other = source(tmp_path / "other", 2, ["train"], names=list("cde"))
    parts = [lc.read_dataset(one, "val"), lc.read_dataset(other)]
    joined = Subset(ConcatDataset(parts), [1, 2, 5, 6, 7, 8, 9])
    report = lc.write_dataset(joined, tmp_path / "out", "coco", images="link")
    back = lc.read_dataset(tmp_path / "out")
    assert report.splits == {"train": 5, "val": 2} and sorted(back.classes[1:]) == list("abcde")

    def contents(dataset, positions):
        labels = ((i, dataset.target(i)["labels"]) for i in positions)
        return {
            os.path.realpath(dataset.path(i)): [dataset.classes[k] for k in own]
            for i, own in labels
        }

    assert contents(back, range(7)) == contents(parts[0], [1, 2]) | contents(parts[1], range(5))

    lc.write_dataset(lc.read_dataset([one, other]), tmp_path / "both", "coco", images="link")
    ours, theirs = (lc.read_dataset(path, "val") for path in ([one, other], tmp_path / "both"))
    assert len(ours) > 5 and contents(ours, range(len(ours))) == contents(
        theirs, range(len(theirs))
    )


def test_rename_and_classes_set_the_list(tmp_path):
    root = source(tmp_path / "in", 1, names=list("abcd"))
    options = {"classes": ["z", "d", "b"], "rename": {"a": "b", "c": None}}
    lc.write_dataset(lc.read_dataset(root), tmp_path / "out", "yolo", **options)
    assert_same(lc.read_dataset(root, **options), lc.read_dataset(tmp_path / "out"))


def test_dicts_with_a_path_keep_their_flags(tmp_path):
    Image.new("RGB", (30, 20)).save(path := tmp_path / "a.png")
    found = {"path": path, "boxes": [[1, 2, 9, 9], [0, 0, 30, 20]], "labels": [1, 1]}
    assert lc.write_dataset({**found, "iscrowd": [0, 1]}, tmp_path / "out", "voc").boxes == 1
    with pytest.raises(ValueError, match="count-mismatch"):
        lc.write_dataset({**found, "scores": [0.5]}, tmp_path / "other", "voc")


def test_a_refused_write_leaves_nothing(tmp_path):
    dataset = lc.read_dataset(root := source(tmp_path / "in", 1, names=list("abcd")))
    in_memory = {"boxes": [[1, 1, 5, 5]], "labels": [1], "scores": [0.9]}
    for code, data, out, options in [
        ("output-exists", dataset, tmp_path, {}),
        ("invalid-argument", dataset, root / "out", {}),
        ("other-class", dataset, tmp_path / "out", {"classes": ["a"]}),
        ("classes-differ", dataset, tmp_path / "out", {"rename": {"typo": "a"}}),
        ("missing-image", in_memory, tmp_path / "out", {}),
    ]:
        with pytest.raises(lc.DatasetError) as caught:
            lc.write_dataset(data, out, "voc", **options)
        assert caught.value.code == code
    assert os.listdir(tmp_path) == ["in"] and not (root / "out").exists()


@every_format
def test_predictions_of_both_frameworks_become_labels(tmp_path, format):
    names, samples = ["red", "green", "blue"], painted_samples(2, size=(90, 150), count=2, least=20)
    paths = [tmp_path / f"{i}.png" for i in range(2)]
    for path, (image, _) in zip(paths, samples):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
    dls = DetectionDataLoaders.from_dsets(samples * 2, size=128, vocab=names)
    models = lc.DetectionModule(PaintFinder(), classes=names), detection_learner(dls, PaintFinder())
    results = [model.predict(given) for model in models for given in (paths[0], paths)]
    for number, found in enumerate(results):
        lc.write_dataset(found, out := tmp_path / f"out{number}", format)
        back, found = lc.read_dataset(out), found if isinstance(found, list) else [found]
        assert back.classes[1:] == names and len(back) == len(found)
        for i, one in enumerate(found):
            assert [back.classes[k] for k in back.target(i)["labels"]] == list(one["names"]) != []
            assert (back.target(i)["boxes"] - one["boxes"]).abs().max() < 0.01


def test_the_commands_convert_and_predict(tmp_path):
    root = source(tmp_path / "in", 1, names=list("abcd"))
    convert = ["convert", str(root), str(tmp_path / "out"), "--to", "cvat", "--link"]
    assert main([*convert, "--rename", "a=b", "c="]) == 0
    assert_same(lc.read_dataset(root, rename={"a": "b", "c": None}), lc.read_dataset(convert[2]))

    image = lc.read_dataset(root).path(0)
    predict = ["predict", str(stored.unpack("mid_epoch.ckpt")), image, "--to", "coco"]
    with pytest.raises(SystemExit, match="2"):
        main(predict)
    assert main([*predict, "--min-score", "0", "-o", str(tmp_path / "found")]) == 0
    assert len(lc.read_dataset(tmp_path / "found")) == 1


@pytest.fixture
def for_others(tmp_path):
    """A dataset, and the names and boxes of each image by its width."""
    dataset = lc.read_dataset(source(tmp_path / "in", 2, ["train"]))
    targets = {width: dataset.target(i) for (width, _), i in by_size(dataset).items()}

    def check(found):
        assert found.keys() == targets.keys()
        for width, (names, boxes) in found.items():
            assert names == [dataset.classes[label] for label in targets[width]["labels"]]
            assert np.allclose(np.reshape(boxes, (-1, 4)), targets[width]["boxes"], 0, 0.01)

    return dataset, check


def test_pycocotools_torchvision_and_yaml_open_it(tmp_path, for_others):
    dataset, check = for_others
    lc.write_dataset(dataset, tmp_path / "coco", "coco")
    coco, found = COCO(tmp_path / "coco/annotations/instances_train.json"), {}
    for key, image in coco.imgs.items():
        names = [coco.cats[one["category_id"]]["name"] for one in coco.imgToAnns[key]]
        boxes = [one["bbox"] for one in coco.imgToAnns[key]]
        found[image["width"]] = names, [(x, y, x + w, y + h) for x, y, w, h in boxes]
    check(found)
    assert list(coco.cats) == dataset.category_ids[1:]

    lc.write_dataset(dataset, tmp_path / "VOCdevkit/VOC2012", "voc")
    found = {}
    for image, target in VOCDetection(tmp_path):
        objects = target["annotation"]["object"]
        boxes = [np.array([*one["bndbox"].values()], float) - [1, 1, 0, 0] for one in objects]
        found[image.width] = [one["name"] for one in objects], boxes
    check(found)

    lc.write_dataset(dataset, tmp_path / "yolo", "yolo")
    names = yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes())["names"]
    assert names == dict(enumerate(dataset.classes[1:]))


@pytest.mark.parametrize(
    ("format", "reader", "paths"),
    [
        ("coco", "from_coco", ["images/train", "annotations/instances_train.json"]),
        ("yolo", "from_yolo", ["images/train", "labels/train", "data.yaml"]),
        ("voc", "from_pascal_voc", ["JPEGImages", "Annotations"]),
    ],
)
def test_supervision_opens_it(tmp_path, for_others, format, reader, paths):
    read = getattr(pytest.importorskip("supervision").DetectionDataset, reader)
    dataset, check = for_others
    lc.write_dataset(dataset, tmp_path / "out", format)
    theirs = read(*(str(tmp_path / "out" / path) for path in paths))
    check(
        {
            image.shape[1]: ([theirs.classes[k] for k in found.class_id], found.xyxy)
            for _, image, found in theirs
        }
    )
