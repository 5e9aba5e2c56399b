"""An albumentations pipeline that a Dataset holds is seeded for each sample."""

import albumentations as A
import numpy as np
import pytest
from torch.utils.data import Subset

from lit_collate import Augment
from tests.support.lightning import Given

COUNT = 8


def random_shift():
    return A.Compose([A.Affine(translate_percent=(-0.2, 0.2), p=1)], A.BboxParams("pascal_voc"))


class Shifting:
    """Equal samples, so that they differ only by what the pipeline draws."""

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return COUNT

    def __getitem__(self, i):
        return self.transform(image=np.zeros((64, 64, 3), np.uint8), bboxes=[[24, 24, 40, 40, 1]])


class TransformObject:
    def __init__(self):
        self.steps = {"train": random_shift()}

    def __call__(self, **sample):
        return self.steps["train"](**sample)


class Wrapper:
    def __init__(self, dataset):
        self.inner = dataset

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        return self.inner[i]


def two_epochs_of_boxes(dataset, workers):
    data = Given(train=dataset, num_workers=workers, seed=0, augment=Augment(flip=0))
    loader = data.train_dataloader()
    return [tuple(box) for _ in range(2) for batch in loader for (box,) in batch.boxes.tolist()]


def assert_seeded_per_sample(make_dataset):
    boxes = two_epochs_of_boxes(make_dataset(), workers=2)
    assert boxes[:4] != boxes[4:COUNT], "the two workers drew the same numbers"
    assert boxes[:COUNT] != boxes[COUNT:], "the two epochs drew the same numbers"
    assert boxes == two_epochs_of_boxes(make_dataset(), workers=0)


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda: Shifting(random_shift()),
        lambda: Shifting(TransformObject()),
        lambda: Wrapper(Subset(Shifting(random_shift()), range(COUNT))),
    ],
    ids=["attribute", "in a transform object", "in a wrapped dataset"],
)
def test_a_held_pipeline_draws_the_same_with_any_number_of_workers(make_dataset):
    assert_seeded_per_sample(make_dataset)


def test_a_dataset_that_uses_albumentations_1_loads(monkeypatch):
    dataset = Shifting(random_shift())
    for kind in (A.Compose, A.BaseCompose, A.BasicTransform):  # 1.4.21 added the method
        if "set_random_state" in vars(kind):
            monkeypatch.delattr(kind, "set_random_state")
    assert not hasattr(dataset.transform, "set_random_state")
    assert len(two_epochs_of_boxes(dataset, workers=0)) == 2 * COUNT
