"""No alarm on pipelines that are built from other libraries' real parts."""

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from fastai.vision import all as fa
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, tv_tensors
from torchvision.models import detection
from torchvision.transforms import v2
from transformers import DetrImageProcessor, YolosImageProcessor

from fastai_ext import BatchValidator, SafeBBoxBlock, SquareResize
from lit_collate import build_detector, read_dataset
from tests.support.frameworks import Detecting, Ignoring, fit_lightning, outcome_of, unzip

FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
NORMALISE = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
UNTRAINED = {"weights": None, "weights_backbone": None, "num_classes": 21}


@pytest.fixture(scope="module")
def voc_samples(real):
    dataset, samples = read_dataset(real / "voc2007", "trainval"), []
    for image, target in (dataset[i] for i in range(4)):
        boxes = tv_tensors.BoundingBoxes(
            target["boxes"], format="XYXY", canvas_size=image.shape[1:]
        )
        samples.append(v2.Resize(96)(image, {"boxes": boxes, "labels": target["labels"]}))
    return samples


@pytest.fixture
def fit(capsys):
    """The rules are the same in both frameworks, so torch's loaders are tried in one."""

    def fit(train, valid=None, model=None, **options):
        return outcome_of(lambda: fit_lightning(model or Ignoring(), train, valid, options), capsys)

    return fit


class Mapped(torch.utils.data.Dataset):
    def __init__(self, samples, change):
        self.samples, self.change = samples, change

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        return self.change(*self.samples[i])


def with_v2(*steps):
    return v2.Compose([*steps, v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes(), *FLOAT])


def with_masks(image, target):
    masks = torch.ones(len(target["boxes"]), *image.shape[1:], dtype=torch.uint8)
    return with_v2(v2.RandomHorizontalFlip())(image, {**target, "masks": tv_tensors.Mask(masks)})


def with_albumentations(*steps):
    pipeline = A.Compose([*steps, ToTensorV2()], A.BboxParams("pascal_voc", ["labels"], clip=True))

    def change(image, target):
        pixels, labels = image.permute(1, 2, 0).numpy(), target["labels"].tolist()
        result = pipeline(image=pixels, bboxes=target["boxes"].numpy(), labels=labels)
        boxes = torch.tensor(np.array(result["bboxes"])).reshape(-1, 4).float()
        return result["image"], {"boxes": boxes, "labels": torch.tensor(result["labels"]).long()}

    return change


def with_processor(kind):
    processor = kind(size={"shortest_edge": 96, "longest_edge": 160})

    def annotations(target):
        boxes = v2.ConvertBoundingBoxFormat("XYWH")(target["boxes"]).tolist()
        rows = zip(boxes, target["labels"].tolist())
        rows = [{"bbox": box, "category_id": label - 1, "area": 1} for box, label in rows]
        return {"image_id": 0, "annotations": rows}

    def collate(samples):
        images, targets = unzip(samples)
        return processor(
            list(images), annotations=list(map(annotations, targets)), return_tensors="pt"
        )

    return collate


def segmentation(image, target):
    mask = tv_tensors.Mask((image[0] > 99).long())
    return v2.Compose([v2.RandomCrop(64), v2.RandomHorizontalFlip(), *FLOAT])(image, mask)


def classification(*steps):
    return lambda image, target: (v2.Compose([*steps, *FLOAT, NORMALISE])(image), 1)


def small_backbone():
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    return backbone


ANCHORS = detection.anchor_utils.AnchorGenerator(((32,),), ((1.0,),))
SSD = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(side_range=(1, 2)), v2.RandomIoUCrop()]
DETECTORS = {  # name: the model, and the training transform
    "Faster R-CNN, flip": (
        lambda: detection.fasterrcnn_mobilenet_v3_large_320_fpn(**UNTRAINED, min_size=96),
        with_v2(v2.RandomHorizontalFlip()),
    ),
    "SSDlite, the SSD recipe": (
        lambda: detection.ssdlite320_mobilenet_v3_large(**UNTRAINED),
        with_v2(*SSD, v2.Resize((160, 160))),
    ),
    "RetinaNet, scale jitter": (
        lambda: detection.RetinaNet(small_backbone(), 21, min_size=64, anchor_generator=ANCHORS),
        with_v2(v2.ScaleJitter((96, 96), (0.7, 1.5))),
    ),
    "FCOS, affine and erasing": (
        lambda: build_detector("fcos_tiny", 21, 96),
        v2.Compose([with_v2(v2.RandomAffine(9, (0.1, 0.1))), v2.RandomErasing(1, value="random")]),
    ),
    "Mask R-CNN, flip": (
        lambda: detection.MaskRCNN(
            small_backbone(),
            21,
            min_size=64,
            rpn_anchor_generator=ANCHORS,
            rpn_post_nms_top_n_train=2,
            rpn_post_nms_top_n_test=1,
        ),
        with_masks,
    ),
    "FCOS, albumentations": (
        lambda: build_detector("fcos_tiny", 21, 96),
        with_albumentations(A.HorizontalFlip(), A.Affine(rotate=(-9, 9)), A.CLAHE(), A.ToFloat()),
    ),
}


@pytest.mark.parametrize("name", DETECTORS)
def test_torchvisions_detectors(name, voc_samples, fit):
    torch.manual_seed(0)
    build, change = DETECTORS[name]
    loader = DataLoader(Mapped(voc_samples[:2], change), 2, collate_fn=unzip)
    assert fit(loader, loader, Detecting(build())).passed


OTHERS = {  # name: the change to each sample, and the collate
    "albumentations, crop and normalise": (
        with_albumentations(
            A.RandomSizedBBoxSafeCrop(96, 96), A.MotionBlur(), A.GaussNoise(), A.Normalize()
        ),
        lambda: unzip,
    ),
    "DETR's processor": (v2.RandomHorizontalFlip(), lambda: with_processor(DetrImageProcessor)),
    "YOLOS's processor": (v2.ColorJitter(0.3, 0.3), lambda: with_processor(YolosImageProcessor)),
    "classification": (
        classification(v2.RandomResizedCrop(64), v2.RandAugment()),
        lambda: None,
    ),
    "classification with MixUp": (
        classification(v2.RandomCrop(64)),
        lambda: lambda samples: v2.MixUp(num_classes=4)(*torch.utils.data.default_collate(samples)),
    ),
    "segmentation": (segmentation, lambda: None),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_pipelines(name, voc_samples, fit):
    change, collate = OTHERS[name]
    loader = DataLoader(Mapped(voc_samples, change), 2, collate_fn=collate())
    assert fit(loader, loader).passed


def test_cocodetection_through_the_v2_wrapper(real, fit):
    annotations = next((real / "tiny_coco").rglob("instances_train*.json"))
    images = next(path for path in (real / "tiny_coco").rglob("train*") if path.is_dir())
    change = with_v2(v2.Resize(96), v2.RandomHorizontalFlip())
    dataset = datasets.CocoDetection(images, annotations, transforms=change)
    dataset = Subset(datasets.wrap_dataset_for_transforms_v2(dataset), range(4))
    assert fit(DataLoader(dataset, 2, collate_fn=unzip), num_classes=91).passed


class Anything(torch.nn.Linear):
    def forward(self, images):
        return self.weight.sum()


def boxes_of(sample):
    return sample[1]["boxes"].tolist()


def names_of(sample):
    return [str(label) for label in sample[1]["labels"].tolist()]


def mask_of(sample):
    return (sample[0][0] > 99).byte().numpy()


BLOCKS = {  # name: the target's blocks and getters, and the item and batch transforms
    "BBoxBlock": (
        {fa.BBoxBlock: boxes_of, fa.BBoxLblBlock(): names_of},
        fa.Resize(64, "squish"),
        [fa.Brightness(), fa.Contrast(), fa.Normalize.from_stats(*fa.imagenet_stats, cuda=False)],
    ),
    "SafeBBoxBlock": (
        {SafeBBoxBlock: boxes_of, fa.BBoxLblBlock(): names_of},
        SquareResize(64),
        fa.aug_transforms(),
    ),
    "CategoryBlock": (
        {fa.CategoryBlock: lambda sample: names_of(sample)[0]},
        fa.RandomResizedCrop(64),
        [*fa.aug_transforms(), fa.RandomErasing()],
    ),
    "MaskBlock": ({fa.MaskBlock(["no", "yes"]): mask_of}, fa.Resize(64), fa.aug_transforms()),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_fastais_blocks(name, voc_samples, capsys):
    fa.set_seed(0)
    getters, item_tfms, batch_tfms = BLOCKS[name]
    block = fa.DataBlock(
        (fa.ImageBlock, *getters),
        n_inp=1,
        get_x=lambda i: voc_samples[i][0].permute(1, 2, 0).numpy(),
        get_y=[lambda i, get=get: get(voc_samples[i]) for get in getters.values()],
        splitter=lambda items: [items, items],
        item_tfms=item_tfms,
        batch_tfms=batch_tfms,
    )
    dls = block.dataloaders([0, 1, 2, 3], bs=2, num_workers=0, device="cpu")
    learn = fa.Learner(dls, Anything(1, 1), lambda loss, *_: loss, cbs=BatchValidator())
    assert outcome_of(lambda: learn.fit(1), capsys).passed
