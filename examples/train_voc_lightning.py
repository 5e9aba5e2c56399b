"""Train a detector with Lightning: on generated shapes, on --data PATH, or on --download VOC."""

import argparse
import shutil
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

import lit_collate as lc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a dataset in VOC, COCO, YOLO or CSV format")
    parser.add_argument("--download", action="store_true", help="fetch VOC 2007 into --data")
    parser.add_argument("--mirror", help="a URL or folder that holds the VOC archives")
    parser.add_argument("--model", help="default: fcos_tiny for shapes, or else fcos_resnet18")
    parser.add_argument("--size", type=int, help="default: 128 for shapes, or else 256")
    parser.add_argument("--epochs", type=int, help="default: 8, or 12 for under 400 images")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--strong", action="store_true", help="Augment.strong() for the flip")
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    args = parser.parse_args()

    real = args.data or args.download
    path = (args.data or Path("data")) if real else lc.generate_shapes(args.out / "shapes")
    if args.download:
        lc.download_voc(path, mirror=args.mirror)
    name = args.model or ("fcos_resnet18" if real else "fcos_tiny")
    size = args.size or (256 if real else 128)

    L.seed_everything(0)
    augment = lc.Augment.strong(plain_epochs=2) if args.strong else None
    data = lc.FolderDataModule(path, size, args.batch_size, augment=augment)
    epochs = args.epochs or (12 if len(data.get_dataset("train")) < 400 else 8)
    detector = lc.build_detector(name, data.num_classes, size, pretrained=name != "fcos_tiny")
    model = lc.DetectionModule(detector)
    best = ModelCheckpoint(monitor="val_map", mode="max")
    trainer = L.Trainer(
        max_epochs=epochs,
        gradient_clip_val=10,
        callbacks=[lc.BatchValidator(), best],
        logger=False,
        default_root_dir=args.out,
    )
    trainer.fit(model, data)

    shutil.copy(best.best_model_path, args.out / "detector.ckpt")
    model = lc.DetectionModule.load_from_checkpoint(best.best_model_path, map_location="cpu")
    batch = next(iter(data.val_dataloader()))
    batch.show(model.eval()(batch), data.classes).save(args.out / "predictions.png")
    print(f"Saved the best epoch as detector.ckpt, and predictions.png, in {args.out}")
    print(f"Validation mAP: {best.best_model_score:.3f}")
    if data.get_dataset("test") is not None:
        (scores,) = trainer.test(model, data, verbose=False)
        print(f"Test mAP: {scores['test_map']:.3f}")


if __name__ == "__main__":
    main()
