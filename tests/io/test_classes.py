"""The class list of files: ``classes=``, ``rename=`` and merged folders."""

import json

import pytest

from lit_collate import FolderDataModule, audit, read_dataset
from lit_collate.cli import main
from tests.io.codes import raises
from tests.support.files import contents, put, put_image, voc_xml

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")


def voc(root, **splits):
    for split, names in splits.items():
        put_image(root / f"{split}/{split}.jpg")
        put(root / f"{split}/{split}.xml", voc_xml([(name, (3, 4, 10, 20)) for name in names]))
    return root


def yolo(root, names=None):
    put(put_image(root / "y.jpg").with_suffix(".txt"), "0 .5 .5 .5 .5")
    if names:
        put(root / "data.yaml", f"names: {names}")
    return root


def coco(root, **splits):
    for split, ids in splits.items():
        put_image(root / f"{split}.jpg")
        boxes = [{"image_id": split, "category_id": i, "bbox": [1, 1, 5, 5]} for i in ids.values()]
        categories = [{"id": key, "name": name} for name, key in ids.items()]
        images = [{"id": split, "file_name": f"{split}.jpg"}]
        document = {"images": images, "annotations": boxes, "categories": categories}
        put(root / f"{split}.json", json.dumps(document))
    return root


def names(*args, **options):
    found = contents(read_dataset(*args, **options))
    return [name for objects in found.values() for name, _ in objects]


@pytest.mark.parametrize("classes", [["+", "-", "x"], ["Na", "K", "Cl"]])
def test_no_class_is_taken_for_the_background(tmp_path, classes):
    for given in (classes, ["bg", *classes]):
        assert names(voc(tmp_path, train=classes), classes=given) == classes
        assert read_dataset(tmp_path, classes=given).classes[1:] == classes


@pytest.mark.parametrize("rule", ["raise", "drop"])
def test_a_box_that_is_named_like_the_background(tmp_path, rule):
    assert names(voc(tmp_path, train=["bg", "cat"])) == ["bg", "cat"]
    with raises("other-class", "'bg'.*__background__"):
        read_dataset(tmp_path, classes=["bg", "cat"], on_other_class=rule)


def test_rename_renames_merges_and_drops(tmp_path, capsys):
    coco(tmp_path, train={"a": 3, "b": 1, "junk": 7, "c": 9}, val={"c": 1, "b": 2})
    rename = {"a": "x", "b": "c", "junk": None}
    assert names(tmp_path, "train", rename=rename) == ["x", "c", "c"]
    for split, ids in (("train", [None, 3, 9]), ("val", [None, 3, 1])):
        dataset = read_dataset(tmp_path, split, classes=["x", "c"], rename=rename)
        assert dataset.category_ids == ids
    assert names(tmp_path, "val", rename={"b": "c", "c": "b"}) == ["b", "c"]
    assert main(["check", str(tmp_path), "--json", "--rename", "a=x", "b=c", "junk="]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["class_counts"] == {"c": 4, "x": 1}
    assert ("other-class", 1) in [(one["code"], one["count"]) for one in report["problems"]]
    with raises("classes-differ", "'jnk'.*'junk'"):
        read_dataset(tmp_path, rename={"jnk": None})


def test_a_class_that_the_files_lack_never_gets_the_id_of_another(tmp_path):
    dataset = read_dataset(coco(tmp_path, train={"cat": 1}), classes=["dog", "cat"])
    assert dataset.category_ids == [None, None, 1]


def test_merged_coco_folders_keep_the_ids_of_each_file(tmp_path):
    paths = [coco(tmp_path / "a", train={"x": 1, "y": 2}), coco(tmp_path / "b", val={"y": 7})]
    assert read_dataset(paths, "val").category_ids == [None, None, 7]


def test_merged_folders_are_matched_by_name(tmp_path):
    paths = [yolo(tmp_path / "eggs", ["egg"]), voc(tmp_path / "raccoons", train=["raccoon"])]
    assert names(paths, classes=["raccoon"], on_other_class="drop") == ["raccoon"]
    assert names(paths, rename={"egg": "food"}) == ["food", "raccoon"]


def test_bare_numbers_are_not_merged_by_a_guess(tmp_path):
    bare, other, named = yolo(tmp_path / "a"), yolo(tmp_path / "b"), voc(tmp_path / "c", x=["dog"])
    for options in ({}, {"classes": ["dog"]}, {"classes": ["dog"], "on_other_class": "drop"}):
        with raises("classes-differ", "rename="):
            read_dataset([bare, named], **options)
    with raises("classes-differ", "classes="):
        read_dataset([bare, other])
    assert names([bare, named], rename={0: "egg"}, classes=["dog", "egg"]) == ["egg", "dog"]
    assert names([bare, other], classes=["egg"]) == ["egg", "egg"]


def test_a_typing_error_drops_nothing(tmp_path):
    voc(tmp_path, train=["cat", "dog"], val=["fox"])
    for classes in (["kitten"], ["cat", "dgo"], ["cat", "dogs"], ["cat", "Dog"]):
        with raises("classes-differ", f"{classes[-1]}.*rename="):
            read_dataset(tmp_path, classes=classes, on_other_class="drop")
    assert names(tmp_path, classes=["cat", "bird"], on_other_class="drop") == ["cat"]
    assert names(tmp_path, "val", classes=["cat"], on_other_class="drop") == []
    with raises("other-class", "Every box.*train"):
        read_dataset(tmp_path, "train", classes=["fox"], on_other_class="drop")


@pytest.mark.parametrize("layout", ["voc", "coco", "folders"])
def test_one_class_in_two_spellings(tmp_path, layout):
    if layout == "folders":
        path = [voc(tmp_path / "a", train=["cat"]), voc(tmp_path / "b", train=["Cat"])]
    elif layout == "voc":
        path = voc(tmp_path, train=["cat"], val=["Cat"])
        assert not audit(path).ok
    else:
        path = coco(tmp_path, train={"cat": 1}, val={"Cat": 1})
    for options in ({}, {"classes": ["cat"], "on_other_class": "drop"}):
        with raises("classes-differ", "rename="):
            read_dataset(path, "train", **options)
    assert names(path, rename={"Cat": "cat"}) == ["cat", "cat"]
    assert names(path, classes=["cat", "Cat"]) == ["cat", "Cat"]


def test_a_pack_is_renamed_like_its_folder(tmp_path):
    voc(tmp_path / "files", val=["a", "b", "junk", "c"])
    assert main(["pack", str(tmp_path / "files"), str(tmp_path / "pack")]) == 0
    rename = {"a": "c", "b": "a", "junk": None}
    for path in ("files", "pack"):
        data = FolderDataModule(tmp_path / path, 32, rename=rename, num_workers=0)
        (batch,) = data.val_dataloader()
        assert [batch.classes[label] for label in batch.labels[0]] == ["c", "a", "c"]
        assert data.classes == ["__background__", "c", "a"]
