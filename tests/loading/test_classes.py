"""Classes are matched by name: across parts, across splits and across paths."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from torchvision.datasets import wrap_dataset_for_transforms_v2

from lit_collate import (
    BatchError,
    DatasetError,
    DetectionCollate,
    FolderDataModule,
    SquareResize,
    audit,
    detection_collate,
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


def new_labels(sample):
    return sample[0], {**sample[1], "labels": sample[1]["labels"].clone()}


def refused(kind=ValueError):
    return pytest.raises(kind, match="classes-differ")


def test_a_wrapper_that_loses_the_names_must_agree_with_the_classes(cats, dogs):
    data = Given(train=Wrapper(cats, new_labels), val=dogs)
    assert meanings(data.train_dataloader(), data.classes) == {("cat", "cat")}
    for classes in (None, ["cat", "dog"]):
        with refused():
            Given(train=Wrapper(cats + dogs, new_labels), classes=classes).train_dataloader()
    wrapper = Wrapper(dogs, new_labels)
    wrapper.classes = dogs.classes
    data = Given(train=cats + wrapper)
    assert meanings(data.train_dataloader(), data.classes) == RIGHT


def test_a_wrapper_may_keep_its_dataset_under_any_name(cats, dogs):
    def hidden(dataset):
        return Wrapper(range(len(dataset)), lambda i: new_labels(dataset[i]))

    train, val = random_split(cats, [2, 2])
    data = Given(train=hidden(train), val=val)
    assert meanings(data.train_dataloader(), data.classes) == {("cat", "cat")}
    with refused():
        Given(train=hidden(dogs), val=cats).train_dataloader()


@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_a_class_that_only_validation_has_is_named(cats, dogs, tmp_path):
    data = Given(train=cats, val=dogs)
    assert data.classes[1:] == ["cat", "dog"]
    assert meanings(data.val_dataloader(), data.classes) == {("dog", "dog")}
    capitals = folder_of(tmp_path / "capitals", "Cat")
    with pytest.raises(DatasetError, match="classes-differ.*rename="):
        Given(train=cats, val=capitals).train_dataloader()
    assert Given(train=cats, val=capitals, rename={"Cat": "cat"}).classes[1:] == ["cat"]
    with refused():
        Given(train=cats, val=dogs, rename={"dgo": None}).train_dataloader()


def test_classes_given_set_the_order(cats, dogs):
    data = Given(train=cats + dogs, classes=["dog", "bird", "cat"])
    assert data.num_classes == 4 and meanings(data.train_dataloader(), data.classes) == RIGHT
    with pytest.raises(ValueError, match="classes-differ.*'cat'"):
        list(Given(train=cats + dogs, classes=["dog"]).train_dataloader())


def test_classes_set_later_are_as_if_given(cats, dogs):
    data = Given(train=cats + dogs)
    data.classes = ["dog", "bird", "cat"]
    assert data.num_classes == 4 and meanings(data.train_dataloader(), data.classes) == RIGHT


class Own(list):
    def __init__(self, labels, *classes):
        super().__init__([(torch.zeros(3, 9, 9), [[1, 1, 5, 5]], [label]) for label in labels])
        self.classes = classes


def labels_of(loader):
    return [label for batch in loader for label in batch.labels[batch.mask].tolist()]


def test_the_labels_decide_where_a_list_without_the_background_starts(cats):
    alone = Given(train=Own([0, 1], "dog", "cat"), val=Own([0, 1], "dog", "cat"))
    assert (alone.classes, labels_of(alone.val_dataloader())) == (["dog", "cat"], [0, 1])
    for labels in ([0, 1], [1, 2]):
        data = Given(train=cats, val=Own(labels, "dog", "cat"))
        assert (data.classes[1:], labels_of(data.val_dataloader())) == (["cat", "dog"], [2, 1])
    with refused(DatasetError):
        Given(train=cats, val=Own([1], "dog", "cat")).val_dataloader()
    data = Given(val=Own([1], "dog", "cat"), classes=["dog", "cat"])
    assert labels_of(data.val_dataloader()) == [1]
    assert labels_of(Given(val=Own(["cat"], "dog", "cat")).val_dataloader()) == [2]


def test_bare_numbers_beside_named_classes_need_classes(cats):
    for splits in ({"train": cats + Own([1])}, {"train": Own([1]), "val": cats}):
        with refused():
            Given(**splits).train_dataloader()
    data = Given(val=cats + Own([1]), classes=["dog", "cat"])
    assert labels_of(data.val_dataloader()) == [2, 2, 2, 2, 1]
    with refused():
        detection_collate([cats[0], Own([1])[0]])
    assert detection_collate([cats[0], new_labels(cats[1])]).classes is None


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loader_matches_folders_or_refuses_them(cats, dogs, workers):
    both = Wrapper(cats + dogs)
    with refused(BatchError):
        list(DataLoader(both, 4, num_workers=workers, collate_fn=DetectionCollate()))
    collate = DetectionCollate(classes=["dog", "cat"])
    loader = DataLoader(both, 4, num_workers=workers, collate_fn=collate)
    assert meanings(loader, collate.classes) == RIGHT
    with refused():
        detection_collate([cats[0], dogs[0]])
    with refused():
        collate([cats[0], new_labels(cats[1])])


def test_a_worker_holds_a_datasets_own_classes_against_the_collates():
    collate = DetectionCollate(classes=["cat", "dog"])
    with refused():
        list(DataLoader(Own([1], "bg", "dog", "cat"), num_workers=1, collate_fn=collate))


@pytest.mark.parametrize("way", ["collate", "resize", "after a resize", "module", "folder"])
def test_rename_merges_and_drops(tmp_path, way):
    pets = folder_of(tmp_path / "pets", "cat", "dog", "junk", "pup")
    rename = {"cat": "dog", "dog": "cat", "junk": None, "pup": "dog"}
    options = {"rename": rename, "classes": ["cat", "dog"]}
    if way == "collate":
        batch = DetectionCollate(**options)(list(pets))
    elif way == "resize":
        batch = detection_collate(list(map(SquareResize(16, **options), pets)))
    elif way == "after a resize":
        batch = DetectionCollate(**options)(list(map(SquareResize(16), pets)))
    elif way == "module":
        (batch,) = Given(val=pets, **options).val_dataloader()
    else:
        data = FolderDataModule(tmp_path / "pets", 16, splits={"val": "trainval"}, **options)
        (batch,) = data.val_dataloader()
        assert data.hparams["rename"] == rename
    for targets in (batch.original_targets(), batch.to_torchvision()[1]):
        names = [[batch.classes[label] for label in target["labels"]] for target in targets]
        assert names == [["dog"], ["cat"], [], ["dog"]]


def test_rename_applies_to_names_and_to_numbers():
    collate = DetectionCollate(classes=["cat"], rename={"kitten": "cat", "junk": None, 7: "cat"})
    batch = collate(Own(["kitten", "junk", 7, 1]))
    assert labels_of([batch]) == [1, 1, 1] and batch.changes == {"renamed": 1}
    with refused():
        DetectionCollate(rename={"kitten": "cat"})(Own([1]))


def test_the_audit_counts_by_name(cats, dogs):
    assert audit(cats + dogs).class_counts == {"cat": 4, "dog": 4}
    assert [problem.code for problem in audit(cats + Own([1])).problems] == ["classes-differ"]


def test_a_collate_refuses_to_rename_a_class_that_its_samples_lack(cats):
    with refused():
        DetectionCollate(rename={"cta": "pet"})(list(cats))
    assert DetectionCollate(rename={"cat": "pet"})(list(cats)).classes[1] == "pet"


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
    monkeypatch.setattr("lit_collate.io.index.subset.decode", None)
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
