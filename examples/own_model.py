"""Train a model of your own: it needs only the four members of a DetectorAdapter."""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops

import lit_collate as lc

STRIDE = 8


class GridDetector(nn.Module):
    """Each cell of a grid names the object that it lies in, and gives that object's box."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        block = ops.Conv2dNormActivation
        self.backbone = nn.Sequential(
            block(3, 16, stride=2),
            block(16, 32, stride=2),
            block(32, 64, stride=2),
            block(64, 64, dilation=2),
            block(64, 64, dilation=2),
        )
        self.head = nn.Conv2d(64, num_classes + 4, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's class logits, its box, and its centre."""
        output = self.head(self.backbone(images)).float()  # coordinates need float32
        ys, xs = (torch.arange(side, device=images.device) for side in output.shape[2:])
        centres = (torch.cartesian_prod(ys, xs).flip(1) + 0.5) * STRIDE
        logits, reach = output.flatten(2).mT.split([self.num_classes, 4], dim=-1)
        reach = F.softplus(reach) * 2 * STRIDE
        return logits, torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1), centres

    def losses(self, batch: lc.DetectionBatch) -> dict[str, Tensor]:
        logits, boxes, centres = self(batch.images)
        middles = (batch.boxes[..., :2] + batch.boxes[..., 2:]) / 2
        distances = (centres[:, None] - middles[:, None]).abs().amax(-1)
        nearest, rows = distances.where(batch.mask[:, None], torch.inf).min(-1)  # not the padding
        is_object = nearest <= STRIDE
        labels = batch.labels.gather(1, rows) * is_object  # 0 is the background
        true_boxes = batch.boxes.take_along_dim(rows[..., None], 1)
        box_loss = ops.generalized_box_iou_loss(boxes[is_object], true_boxes[is_object], "sum")
        count = is_object.sum().clamp(min=1)
        class_loss = F.cross_entropy(logits.mT, labels, reduction="sum")
        return {"classes": class_loss / count, "boxes": box_loss / count}

    def detect(self, batch: lc.DetectionBatch) -> list[lc.Prediction]:
        found: list[lc.Prediction] = []
        for logits, boxes in zip(*self(batch.images)[:2]):
            scores, classes = logits.softmax(-1)[:, 1:].max(-1)
            kept = ops.batched_nms(boxes, scores, classes, 0.4)[:100]
            found.append(
                {"boxes": boxes[kept], "labels": classes[kept] + 1, "scores": scores[kept]}
            )
        return found

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        return [list(self.backbone.parameters()), list(self.head.parameters())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a dataset's folder (default: generated shapes)")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    L.seed_everything(0)
    data = lc.FolderDataModule(args.data or lc.generate_shapes("data/shapes"), size=128)
    model = lc.DetectionModule(GridDetector(data.num_classes), lr=5e-3)
    best = ModelCheckpoint(monitor="val_map", mode="max")
    trainer = L.Trainer(
        max_epochs=args.epochs,
        callbacks=[lc.BatchValidator(), best],
        default_root_dir="runs/own_model",
    )
    trainer.fit(model, data)
    print(f"Saved the best epoch as {best.best_model_path}")
    print(f"Validation mAP: {best.best_model_score:.3f}")


if __name__ == "__main__":
    main()
