"""A sample's record reaches the metric through code that knows only tensors."""

import torch
from lightning_utilities import apply_to_collection

from lit_collate import DetectionCollate, read_dataset
from lit_collate.structures.batch import records_of
from tests.support.lightning import painted_samples


def test_records_follow_torchvisions_targets_when_they_are_rebuilt_and_reordered():
    images, targets = DetectionCollate(64, output="torchvision")(painted_samples(3, count=2))
    assert {key for target in targets for key in target} == {"boxes", "labels", "image_id"}
    cast = apply_to_collection(
        targets[::-1], torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x
    )
    records = records_of((images[::-1], cast))
    assert records.ids == [2, 1, 0]
    assert all(record.describes(target) for record, target in zip(records, cast))
    cast[0]["labels"] += 1
    assert not records[0].describes(cast[0])


def test_a_saved_sample_loads_safely_and_keeps_its_classes(shapes):
    dataset = read_dataset(shapes, "val")
    torch.save(dataset[0], "sample.pt")
    batch = DetectionCollate()([torch.load("sample.pt", weights_only=True)])
    assert list(batch.classes) == dataset.classes
