"""Train Mask R-CNN with a ResNet-18 on generated polygons, or on --data PATH. It needs timm."""

import argparse
import math
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import lightning as L
import numpy as np
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image, ImageDraw

import lit_collate as lc

MODEL = "maskrcnn_resnet18"
AUGMENT = lc.Augment(scale=(0.8, 1.25), translate=0.1, rotate=10, brightness=0.2)
CORNERS = {"triangle": 3, "square": 4, "hexagon": 6}


def generate_polygons(folder: Path, count: int = 160, side: int = 128) -> Path:
    """Write a YOLO segmentation dataset with two polygons in each image."""
    chance = random.Random(0)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(CORNERS))
    for number in range(count):
        image, rows = Image.new("RGB", (side, side), tuple(chance.choices(range(90), k=3))), []
        for x in (0.25, 0.75):
            label, corners = chance.choice(list(enumerate(CORNERS.values())))
            y, radius = chance.uniform(0.25, 0.75), chance.uniform(0.14, 0.24)
            start = chance.uniform(0, math.tau)
            angles = [start + math.tau * i / corners for i in range(corners)]
            points = [(x + radius * math.cos(a), y + radius * math.sin(a)) for a in angles]
            colour = tuple(chance.choices(range(130, 256), k=3))
            ImageDraw.Draw(image).polygon([(a * side, b * side) for a, b in points], colour)
            rows.append(f"{label} " + " ".join(f"{a:.4f} {b:.4f}" for a, b in points))
        image.save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("\n".join(rows))
    return folder


def with_lightning(args: argparse.Namespace) -> Callable:
    data = lc.FolderDataModule(args.data, args.size, args.batch_size, masks=True, augment=AUGMENT)
    detector = lc.build_detector(MODEL, data.num_classes, args.size, not args.from_scratch)
    model = lc.DetectionModule(detector, metric="coco")
    best = ModelCheckpoint(monitor="val_mask_map", mode="max")
    trainer = L.Trainer(
        max_epochs=args.epochs,
        num_sanity_val_steps=0,
        gradient_clip_val=10,
        callbacks=[best],
        logger=False,
        default_root_dir=args.out,
    )
    trainer.fit(model, data)
    shutil.copy(best.best_model_path, args.out / "detector.ckpt")
    return lc.DetectionModule.load_from_checkpoint(best.best_model_path).predict


def with_fastai(args: argparse.Namespace) -> Callable:
    from fastai.vision.all import GradientClip, SaveModelCallback

    from fastai_ext import DetectionDataLoaders, detection_learner

    dls = DetectionDataLoaders.from_path(
        args.data, args.size, args.batch_size, masks=True, augment=AUGMENT
    )
    detector = lc.build_detector(MODEL, len(dls.vocab), args.size, not args.from_scratch)
    learn = detection_learner(dls, detector, wd=0.05, cbs=[GradientClip(10)], path=args.out)
    lr = 2e-3 if args.from_scratch else slice(2e-3)
    best = SaveModelCallback("mask_map", comp=np.greater)  # it loads the best epoch after the last
    learn.fit_one_cycle(args.epochs, lr, pct_start=0.05, moms=(0.9,) * 3, cbs=best)
    learn.export("detector.pkl")
    return learn.predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a dataset with polygons or RLE")
    parser.add_argument("--fastai", action="store_true", help="train with fastai, not Lightning")
    parser.add_argument("--size", type=int, help="default: 128 for the polygons, or else 224")
    parser.add_argument("--epochs", type=int, help="default: 5 for the polygons, or else 14")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    parser.add_argument("--out", type=Path, default=Path("runs/masks"))
    args = parser.parse_args()
    args.size = args.size or (224 if args.data else 128)
    args.epochs = args.epochs or (14 if args.data else 5)
    args.out.mkdir(parents=True, exist_ok=True)
    args.data = args.data or generate_polygons(args.out / "polygons")

    L.seed_everything(0)
    predict = (with_fastai if args.fastai else with_lightning)(args)

    valid = lc.read_dataset(args.data, "val", masks=True)
    found = predict(valid)
    for number, one in enumerate(found[:: math.ceil(len(found) / 8)]):
        lc.draw(one["path"], one).save(args.out / f"prediction_{number}.png")
    print(f"Saved the best epoch and its drawn predictions in {args.out}")
    boxes = lc.evaluate(found, valid, valid.classes, "coco")
    masks = lc.evaluate(found, valid, valid.classes, iou_type="segm")
    print(f"Validation box mAP: {boxes.map:.3f}")
    print(f"Validation mask mAP: {masks.map:.3f}")


if __name__ == "__main__":
    main()
