"""Users' transforms, written for pixels or for -1..1."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from fastai.vision import all as fa
from PIL import Image, ImageOps

from fastai_ext import SquareResize
from fastai_ext.batches import size_of, to_targets
from lit_collate import BatchError
from tests.support.fastai import loaders, painted_items
from tests.support.paint import assert_on_paint


class Own(fa.ItemTransform):
    split_idx = 0

    def encodes(self, item):
        image, boxes = self.move(item[0], item[1].as_subclass(torch.Tensor))
        return fa.PILImage(image), fa.TensorBBox(boxes), item[2]


class PixelFlip(Own):
    def move(self, image, boxes):
        if random.random() < 0.5:
            return image, boxes
        mirrored = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
        return ImageOps.mirror(image), mirrored + torch.tensor([image.width, 0, image.width, 0])


class PixelCrop(Own):
    def move(self, image, boxes):
        return image.crop((9, 6, image.width, image.height)), boxes - torch.tensor([9, 6, 9, 6])


class PixelResize(Own):
    def move(self, image, boxes):
        return image.resize((90, 90)), boxes * 90 / torch.tensor([*image.size] * 2)


class PixelPad(Own):
    def move(self, image, boxes):
        return ImageOps.expand(image, (0, 0, 40, 40)), boxes


class Albumentations(Own):
    def move(self, image, boxes):
        flip = A.Compose([A.HorizontalFlip(p=1)], A.BboxParams("pascal_voc", label_fields=["n"]))
        moved = flip(image=np.array(image), bboxes=boxes.tolist(), n=[1] * len(boxes))
        return Image.fromarray(moved["image"]), torch.tensor(moved["bboxes"]).reshape(-1, 4)


class UnitFlip(Own):
    def move(self, image, boxes):
        return ImageOps.mirror(image), boxes * torch.tensor([-1, 1, -1, 1])


class UnitResize(Own):
    def move(self, image, boxes):
        return image.resize((90, 70)), boxes


IN_PIXELS = [PixelFlip, PixelCrop, PixelResize, PixelPad, Albumentations]


def assert_boxes_follow(transform):
    fa.set_seed(0)
    seen = 0
    for images, boxes, labels in loaders(painted_items(12), [transform, SquareResize(96)]).train:
        for image, target in zip(images, to_targets(boxes, labels, size_of(images))):
            assert_on_paint(image, target["boxes"], target["labels"], 1.5)
            seen += len(target["boxes"])
    assert seen > 10


@pytest.mark.parametrize("kind", IN_PIXELS)
def test_a_transform_for_pixels_is_named(kind):
    with pytest.raises(BatchError, match=rf"\[box-outside\] .*{kind.__name__} .*pixel_boxes"):
        assert_boxes_follow(kind())


@pytest.mark.parametrize("kind", IN_PIXELS)
def test_the_option_gives_it_pixels(kind):
    transform = kind()
    transform.pixel_boxes = True
    assert_boxes_follow(transform)


@pytest.mark.parametrize("kind", [UnitFlip, UnitResize])
def test_the_default_is_fastais_unit(kind):
    assert_boxes_follow(kind())


def test_a_transform_that_keeps_past_images_is_not_shown_the_painted_one():
    class Remembers(UnitFlip):
        def move(self, image, boxes):
            self.past.append(np.array(image))
            return super().move(image, boxes)

    transform, items = Remembers(), painted_items(4)
    transform.past = []
    list(loaders(items, [transform, SquareResize(32)]).train)
    assert len(transform.past) >= len(items)
    assert all(any(np.array_equal(one, item["image"]) for item in items) for one in transform.past)
