import numpy as np
import pytest
import torch

from lit_collate import BatchError, DetectionCollate


@pytest.fixture
def batch():
    wide = torch.full((3, 50, 100), 255, dtype=torch.uint8)
    targets = [
        {"boxes": [[10, 10, 50, 30], [0, 0, 9, 9]], "labels": [1, 2], "iscrowd": [0, 1]},
        {"boxes": [[0, 50, 25, 100]], "labels": [3]},
    ]
    return DetectionCollate(40)(list(zip([wide, wide.mT], targets)))


def test_a_dtype_touches_the_images_only(batch):
    half = batch.to("cpu", torch.bfloat16)
    assert half.images.dtype == torch.bfloat16 and half.images.max() == 1
    assert half.boxes.dtype == torch.float32 and torch.equal(half.boxes, batch.boxes)
    assert batch.images.dtype == torch.uint8
    assert half.to_torchvision()[0][0].dtype == torch.bfloat16


def test_every_tensor_moves_to_the_device(batch):
    moved = batch.to(device="meta")
    assert all(
        t.is_meta for t in (*moved, moved.original_sizes, moved.labelled, *moved.extras.values())
    )


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ("content", [[0.3, 0.4, 0.4, 0.4], [0.25, 0.75, 0.5, 0.5]]),
        ("canvas", [[0.3, 0.2, 0.4, 0.2], [0.125, 0.75, 0.25, 0.5]]),
    ],
)
def test_to_detr_and_back(batch, frame, expected):
    inputs = batch.to_detr(relative_to=frame)
    assert inputs["pixel_mask"][0, :20].all() and inputs["pixel_mask"][1, :, :20].all()
    assert inputs["pixel_mask"].sum() == 2 * 20 * 40
    assert [one["class_labels"].tolist() for one in inputs["labels"]] == [[0], [2]]
    torch.testing.assert_close(
        torch.cat([one["boxes"] for one in inputs["labels"]]), torch.tensor(expected)
    )
    restored = torch.cat(
        [one["boxes"] for one in batch.restore(inputs["labels"], "cxcywhn", frame)]
    )
    torch.testing.assert_close(restored, torch.tensor([[10.0, 10, 50, 30], [0, 50, 25, 100]]))


def test_misuse_is_named(batch):
    with pytest.raises(BatchError, match="first_label"):
        batch.to_detr(first_label=2)
    with pytest.raises(BatchError, match="list of 2"):
        batch.restore([{"boxes": []}])


def test_show_draws_the_boxes_and_the_confident_predictions(batch):
    def colours(scores):
        found = [{"boxes": [[5, 5, 15, 15]], "labels": [1], "scores": scores}] * 2
        return np.ptp(np.asarray(batch.show(found, ["-", "猫"])), axis=2).any()

    assert np.ptp(np.asarray(batch.show()), axis=2).any()
    assert colours([0.9]) and not colours([0.01])


def test_a_large_batch_becomes_the_same_floats_as_in_torch():
    images = torch.randint(256, (4, 3, 600, 600), dtype=torch.uint8)
    assert DetectionCollate()(list(images)).to(torch.float32).images.equal(images / 255)
