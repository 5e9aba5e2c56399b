"""Train a detector with fastai: on generated shapes, on --data PATH, or on --download VOC."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fastai.vision.all import (
    BBoxLblBlock,
    DataBlock,
    FlipItem,
    FuncSplitter,
    GradientClip,
    ImageBlock,
    SaveModelCallback,
    plt,
    set_seed,
)

import lit_collate as lc
from fastai_ext import BatchValidator, SafeBBoxBlock, SquareResize, detection_learner


class Item(NamedTuple):
    dataset: lc.DetectionDataset
    i: int


def items_of(dataset: lc.DetectionDataset) -> list[Item]:
    return [Item(dataset, i) for i in range(len(dataset))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a dataset in VOC, COCO, YOLO or CSV format")
    parser.add_argument("--download", action="store_true", help="fetch VOC 2007 into --data")
    parser.add_argument("--mirror", help="a URL or folder that holds the VOC archives")
    parser.add_argument("--model", help="default: fcos_tiny for shapes, or else fcos_resnet18")
    parser.add_argument("--size", type=int, help="default: 128 for shapes, or else 256")
    parser.add_argument("--epochs", type=int, help="default: 8, or 12 for under 400 images")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--strong", action="store_true", help="add Augment.strong()")
    parser.add_argument("--out", type=Path, default=Path("runs/fastai"))
    args = parser.parse_args()

    real = args.data or args.download
    path = (args.data or Path("data")) if real else lc.generate_shapes(args.out / "shapes")
    if args.download:
        lc.download_voc(path, mirror=args.mirror)
    name = args.model or ("fcos_resnet18" if real else "fcos_tiny")
    size = args.size or (256 if real else 128)

    set_seed(0)
    train, valid = lc.read_dataset(path, "train"), lc.read_dataset(path, "val")
    classes = train.classes
    block = DataBlock(
        blocks=(ImageBlock, SafeBBoxBlock, BBoxLblBlock(vocab=classes[1:])),
        n_inp=1,
        get_x=lambda item: item.dataset[item.i][0].permute(1, 2, 0).numpy(),
        get_y=[
            lambda item: item.dataset.target(item.i),  # the boxes, with their difficult flags
            lambda item: [classes[label] for label in item.dataset.target(item.i)["labels"]],
        ],
        splitter=FuncSplitter(lambda item: item.dataset is valid),
        item_tfms=[FlipItem(), SquareResize(size)],
    )
    items = items_of(train) + items_of(valid)
    augment = lc.Augment.strong(flip=0, plain_epochs=2) if args.strong else None
    dls = block.dataloaders(items, bs=args.batch_size, path=args.out, augment=augment)

    epochs = args.epochs or (12 if len(train) < 400 else 8)
    pretrained = name != "fcos_tiny"
    model = lc.build_detector(name, len(dls.vocab), size, pretrained)
    learn = detection_learner(dls, model, wd=0.05, cbs=[BatchValidator(), GradientClip(10)])
    best = SaveModelCallback("mAP", comp=np.greater)  # it loads the best epoch after the last
    lr = slice(2e-3) if pretrained else 2e-3
    learn.fit_one_cycle(epochs, lr, pct_start=0.05, moms=(0.9,) * 3, cbs=best)

    learn.export("detector.pkl")
    learn.show_results(shuffle=False)
    plt.savefig(args.out / "predictions.png")
    print(f"Saved the best epoch as detector.pkl, and predictions.png, in {args.out}")
    print(f"Validation mAP: {best.best:.3f}")
    if "test" in lc.read_dataset(path).splits:
        test = dls.test_dl(items_of(lc.read_dataset(path, "test")), with_labels=True)
        print(f"Test mAP: {learn.validate(dl=test)[-1]:.3f}")


if __name__ == "__main__":
    main()
