"""Classes are matched by name: across parts, across splits and across paths."""

import warnings

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from torchvision.datasets import wrap_dataset_for_transforms_v2

from lit_collate import (
    DatasetError,
    DataWarning,
    DetectionCollate,
    FolderDataModule,
    SquareResize,
    audit,
    read_dataset,
)
from lit_collate.io import cache
from tests.support import datasets as made
from tests.support.datasets import BOXES, NAMES, folder_of, named_boxes
from tests.support.lightning import Given, Recorder, trainer


@pytest.fixture
def cats(tmp_path):
    return folder_of(tmp_path / "cats", "cat")


@pytest.fixture
def dogs(tmp_path):
    return folder_of(tmp_path / "dogs", "dog")


def meanings(loader, classes):
    """Each image's true class, from its id, with the class that its label means."""
    pairs = set()
    for batch in loader:
        for key, labels, truth in zip(batch.ids, batch.labels, batch.original_targets()):
            assert truth["labels"][0] == labels[0]
            pairs.add((key[:3], classes[labels[0]]))
    return pairs


RIGHT = {("cat", "cat"), ("dog", "dog")}


class Wrapper:
    def __init__(self, dataset, transform=lambda sample: sample):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, i):
        return self.transform(self.dataset[i])


@pytest.mark.parametrize("wrap", [None, Wrapper, lambda one: Wrapper(one, SquareResize(16))])
def test_parts_and_splits_are_matched_by_name(cats, dogs, wrap):
    wrap = wrap or (lambda dataset: dataset)
    data = Given(train=wrap(cats + dogs), val=wrap(dogs), test=wrap(ConcatDataset([dogs, cats])))
    assert data.classes == ["__background__", "cat", "dog"]
    assert meanings(data.train_dataloader(), data.classes) == RIGHT
    assert meanings(data.val_dataloader(), data.classes) == {("dog", "dog")}
    assert meanings(data.test_dataloader(), data.classes) == RIGHT


def test_a_test_alone_uses_the_classes_of_training(cats, dogs):
    data = Given(train=cats + dogs, test=dogs)
    trainer().test(model := Recorder(), data, verbose=False)
    assert model.seen["test"][0].labels.unique().tolist() == [2]


def test_a_wrapper_that_renumbers_by_itself_is_left_alone(cats, dogs):
    def as_two(sample):
        sample[1]["labels"] += 1
        return sample

    data = Given(train=cats + dogs, val=Wrapper(dogs, as_two))
    assert meanings(data.val_dataloader(), data.classes) == {("dog", "dog")}


def test_a_class_that_only_validation_has_is_named(cats, dogs):
    data = Given(train=cats, val=dogs)
    assert data.classes[1:] == ["cat", "dog"]
    with pytest.warns(DataWarning, match=r"classes-differ\] val .*\['dog'\]"):
        assert meanings(data.val_dataloader(), data.classes) == {("dog", "dog")}


def test_classes_given_set_the_order(cats, dogs):
    data = Given(train=cats + dogs, classes=["dog", "bird", "cat"])
    assert data.num_classes == 4 and meanings(data.train_dataloader(), data.classes) == RIGHT
    with pytest.raises(ValueError, match="classes-differ.*'cat'"):
        list(Given(train=cats + dogs, classes=["dog"]).train_dataloader())


def test_classes_set_later_are_as_if_given(cats, dogs):
    data = Given(train=cats + dogs)
    data.classes = ["dog", "bird", "cat"]
    assert data.num_classes == 4 and meanings(data.train_dataloader(), data.classes) == RIGHT


def test_classes_with_no_background_cannot_be_matched(cats):
    class Own(list):
        def __init__(self, *classes):
            super().__init__([(torch.zeros(3, 9, 9), [[1, 1, 5, 5]], [1])])
            self.classes = classes

    with pytest.raises(DatasetError, match="'dog' in train and 'bird' in val"):
        Given(train=Own("cat", "dog"), val=Own("cat", "bird")).train_dataloader()
    assert Given(train=Own("cat", "dog"), val=Own("cat")).classes == ["cat", "dog"]
    with pytest.warns(DataWarning, match="classes-differ. part 1 of train"):
        Given(train=ConcatDataset([cats, list(Own())])).train_dataloader()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_loader_says_which_class_differs_or_matches_them(cats, dogs, workers):
    with pytest.warns(DataWarning, match="label 1 is 'cat' in some samples and 'dog' in others"):
        list(DataLoader(cats + dogs, 4, num_workers=workers, collate_fn=DetectionCollate()))
    collate = DetectionCollate(classes=["dog", "cat"])
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        loader = DataLoader(cats + dogs, 3, num_workers=workers, collate_fn=collate)
        assert meanings(loader, collate.classes) == RIGHT


def test_the_audit_counts_by_name(cats, dogs):
    assert audit(cats + dogs).class_counts == {"cat": 4, "dog": 4}


def test_several_paths_are_one_dataset(cats, dogs, tmp_path):
    paths = [tmp_path / "cats", tmp_path / "dogs"]
    both = read_dataset(paths)
    assert meanings(DataLoader(both, 3, collate_fn=DetectionCollate()), both.classes) == RIGHT
    val = read_dataset(paths, "val")
    alone = [read_dataset(path, "val") for path in paths]
    assert [val.path(i) for i in range(len(val))] == [
        d.path(i) for d in alone for i in range(len(d))
    ]

    run = trainer()
    run.fit(Recorder(), FolderDataModule(paths, 16, cache=True))
    run.save_checkpoint("last.ckpt")
    data = FolderDataModule.load_from_checkpoint("last.ckpt")
    assert meanings(data.train_dataloader(), data.classes) == RIGHT


def test_paths_of_different_formats_with_the_same_ids(tmp_path):
    made.voc_detection(tmp_path / "a"), made.voc_detection(tmp_path / "b")
    made.coco_detection(tmp_path / "c")
    both = read_dataset([tmp_path / name for name in "abc"])
    targets = [both.target(i) for i in range(9)]
    assert [[both.classes[label] for label in t["labels"]] for t in targets] == NAMES * 3
    assert len({target["image_id"] for target in targets}) == 9
    assert targets[0]["area"].tolist() == [160, 288] and not targets[6]["difficult"].any()


def test_folds_keep_the_classes_the_cache_and_the_fast_path(shapes, monkeypatch):
    dataset = read_dataset(shapes)
    (whole,) = Given(val=dataset, cache=True, batch_size=99).val_dataloader()
    monkeypatch.setattr("lit_collate.io.index.index.decode", None)
    for fold in random_split(dataset, [0.5, 0.5]):
        nested = Subset(fold, torch.tensor([4, 0, 2]))
        data = Given(train=fold, val=nested, cache=True)
        (batch,) = data.val_dataloader()
        rows = [fold.indices[i] for i in (4, 0, 2)]
        assert data.classes == dataset.classes and torch.equal(batch.images, whole.images[rows])
    assert len(list(cache.cache_folder().glob("*.images"))) == 1
    assert Given(val=nested, num_workers=None).val_dataloader().num_workers == 0


@pytest.mark.parametrize(
    "make",
    [
        made.voc_detection,
        made.coco_detection,
        lambda root: made.coco_detection(root, ids=(0, 1)),
        lambda root: wrap_dataset_for_transforms_v2(made.coco_detection(root, ids=(0, 1))),
        lambda root: made.hugging_face(),
        lambda root: made.hugging_face(as_list=True, names=("dog", "bird", "cat")),
        lambda root: made.hugging_face().to_iterable_dataset(),
    ],
)
@pytest.mark.parametrize("classes", [None, ["dog", "cat"]])
def test_other_libraries_datasets_name_their_classes(tmp_path, make, classes):
    data = Given(train=make(tmp_path), val=make(tmp_path), classes=classes)
    assert named_boxes(data.val_dataloader(), data.classes) == (BOXES, NAMES)
    assert data.classes[0] == "__background__"


def test_datasets_of_different_libraries_join(tmp_path):
    parts = [made.hugging_face(names=("dog", "cat")), made.coco_detection(tmp_path)]
    data = Given(val=ConcatDataset([*parts, made.voc_detection(tmp_path)]), batch_size=3)
    batches = list(data.val_dataloader())
    assert named_boxes(batches, data.classes) == (BOXES * 3, NAMES * 3)
    assert batches[1].ids == [10, 11, 12] and data.num_classes == 21


def test_class_names_at_a_path_of_keys():
    dataset = made.hugging_face().rename_column("objects", "gt")
    data = Given(val=dataset, keys={"boxes": "gt.bbox", "labels": "gt.category"}, box_format="xywh")
    assert named_boxes(data.val_dataloader(), data.classes) == (BOXES, NAMES)
