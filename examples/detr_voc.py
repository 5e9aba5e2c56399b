"""Evaluate a Hugging Face detector on Pascal VOC, and with --epochs fine-tune it first."""

import argparse

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from transformers import AutoModelForObjectDetection

import lit_collate as lc

VOC_NAMES = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}


def load_model(name: str, classes: list[str]) -> nn.Module:
    """Load the model, with a new class layer unless the published one has every class."""
    model = AutoModelForObjectDetection.from_pretrained(name)
    known = {number: VOC_NAMES.get(one, one) for number, one in model.config.id2label.items()}
    if set(classes) <= set(known.values()):
        model.config.id2label = known
        return model
    return AutoModelForObjectDetection.from_pretrained(
        name, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="the folder that holds Pascal VOC")
    parser.add_argument("--download", action="store_true", help="fetch VOC 2007 into --data")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=0)
    parser.add_argument("--steps", type=int, help="end each epoch after this many")
    args = parser.parse_args()

    L.seed_everything(0)
    test = lc.VOCDataModule(args.data, download=args.download).get_dataset("test")
    model = lc.DetectionModule(load_model(args.model, test.classes[1:]))
    if args.epochs:
        data = lc.VOCDataModule(
            args.data,
            args.size,
            args.batch_size,
            classes=model.classes,  # the labels get the model's numbers
        )
        best = ModelCheckpoint(monitor="val_map", mode="max")
        trainer = L.Trainer(
            max_epochs=args.epochs,
            limit_train_batches=args.steps,
            gradient_clip_val=0.1,
            callbacks=[lc.BatchValidator(), best],
            default_root_dir="runs/detr",
        )
        trainer.fit(model, data)
        model = lc.DetectionModule.load_from_checkpoint(best.best_model_path)

    found = model.predict(test, min_score=0, size=args.size, batch_size=args.batch_size)
    evaluation = lc.evaluate(found, test, test.classes)
    print(evaluation)
    print(f"Test mAP: {evaluation.map:.3f}")


if __name__ == "__main__":
    main()
