"""Evaluate a Hugging Face DETR on Pascal VOC, and with --epochs fine-tune it first."""

import argparse
from typing import Any

import lightning as L
import torch
from transformers import AutoModelForObjectDetection

import lit_collate as lc

COCO_NAMES = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


class Detr(L.LightningModule):
    """The published head is kept: each label is mapped to the model's class of that name."""

    model_class: torch.Tensor

    def __init__(self, name: str, classes: list[str]) -> None:
        super().__init__()
        self.model = AutoModelForObjectDetection.from_pretrained(name).train()
        known = self.model.config.label2id
        numbers = [known[one if one in known else COCO_NAMES[one]] for one in classes[1:]]
        self.register_buffer("model_class", torch.tensor(numbers))
        self.metric = lc.VOCMeanAP(len(classes))

    def training_step(self, batch: lc.DetectionBatch) -> torch.Tensor:
        inputs = batch.to_detr()
        for target in inputs["labels"]:
            target["class_labels"] = self.model_class[target["class_labels"]]
        loss = self.model(**inputs).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: lc.DetectionBatch) -> None:
        inputs = batch.to_detr()
        output = self.model(inputs["pixel_values"], inputs["pixel_mask"])
        found = []
        for logits, boxes in zip(output.logits, output.pred_boxes):
            scores, best = logits.softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
            rows, labels = (
                ((best[:, None] == self.model_class) & (scores[:, None] > 0.05)).nonzero().T
            )
            found.append({"boxes": boxes[rows], "labels": labels + 1, "scores": scores[rows]})
        self.metric.update(batch.restore(found, box_format="cxcywhn"), batch.original_targets())

    def on_test_epoch_end(self) -> None:
        self.log("test_map", self.metric.compute()["map"])
        self.metric.reset()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="the folder that holds Pascal VOC")
    parser.add_argument("--download", action="store_true", help="fetch VOC 2007 into --data")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=0)
    parser.add_argument("--steps", type=int, default=-1, help="stop fine-tuning after this many")
    args = parser.parse_args()

    L.seed_everything(0)
    data = lc.VOCDataModule(
        args.data, args.size, args.batch_size, args.download, splits={"train": "trainval"}
    )
    model = Detr(args.model, data.get_dataset("test").classes)
    trainer = L.Trainer(
        max_epochs=args.epochs,
        max_steps=args.steps,
        gradient_clip_val=0.1,
        callbacks=[lc.BatchValidator()],
        default_root_dir="runs/detr",
    )
    if args.epochs:
        trainer.fit(model, data)
    (result,) = trainer.test(model, data, verbose=False)
    print(f"mAP: {result['test_map']:.3f}")


if __name__ == "__main__":
    main()
