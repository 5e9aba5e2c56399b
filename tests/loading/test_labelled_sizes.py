"""A collate in a worker sees the dataset, and so the sizes that its boxes were drawn for."""

import json

import pytest
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import CocoDetection

from lit_collate import BatchError, DetectionCollate


def test_a_cocodetection_that_resizes_only_its_images_is_refused(tmp_path):
    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 20, "width": 20}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 5, 5]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))

    def load(transform):
        dataset = Subset(CocoDetection(tmp_path, tmp_path / "coco.json", transform), [0])
        return list(DataLoader(dataset, num_workers=1, collate_fn=DetectionCollate()))

    assert load(transforms.ToTensor())[0].boxes.tolist() == [[[1, 2, 6, 7]]]
    with pytest.raises(BatchError, match="wrong-size"):
        load(transforms.Resize(40))
