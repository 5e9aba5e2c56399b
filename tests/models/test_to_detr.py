"""`to_detr` and `restore` against transformers' own processor and model."""

import pytest
import torch
from transformers import DetrImageProcessor

from lit_collate import detection_collate
from tests.support.detr import tiny_detr
from tests.support.lightning import painted_samples


@pytest.fixture
def samples():
    return [
        *painted_samples(1, size=(48, 96), count=2),
        *painted_samples(1, size=(96, 64), count=1),
        *painted_samples(1, size=(50, 50), count=0),
    ]


def test_inputs_equal_the_processors(samples):
    annotations = [
        {
            "image_id": 0,
            "annotations": [
                {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": label - 1, "area": 1}
                for (x1, y1, x2, y2), label in zip(
                    target["boxes"].tolist(), target["labels"].tolist()
                )
            ],
        }
        for _, target in samples
    ]
    processor = DetrImageProcessor(do_resize=False)
    images = [image for image, _ in samples]
    theirs = processor(images=images, annotations=annotations, return_tensors="pt")
    ours = detection_collate(samples).to_detr(
        relative_to="canvas"
    )  # the processor's frame, once it pads
    torch.testing.assert_close(ours["pixel_values"], theirs["pixel_values"], atol=1e-5, rtol=0)
    assert torch.equal(ours["pixel_mask"], theirs["pixel_mask"])
    for i, labels in enumerate(detection_collate(samples).to_detr()["labels"]):
        alone = processor(images=images[i], annotations=annotations[i], return_tensors="pt")[
            "labels"
        ][0]
        torch.testing.assert_close(labels["boxes"], alone["boxes"])
        torch.testing.assert_close(ours["labels"][i]["boxes"], theirs["labels"][i]["boxes"])
        assert labels["class_labels"].tolist() == alone["class_labels"].tolist()


def test_a_tiny_model_trains_and_restore_equals_the_processors(samples):
    batch = detection_collate(samples)
    output = tiny_detr(["a", "b", "c"])(**batch.to_detr())
    assert output.loss.isfinite()
    theirs = DetrImageProcessor().post_process_object_detection(output, 0, batch.original_sizes)
    ours = batch.restore([{"boxes": boxes} for boxes in output.pred_boxes], "cxcywhn")
    for one, other, size in zip(ours, theirs, batch.original_sizes):
        torch.testing.assert_close(
            one["boxes"], other["boxes"].clamp(min=0).minimum(size.flip(0).repeat(2))
        )
