"""Train on data of your own: write one method, and the data module does the rest."""

from typing import Any

import lightning as L
import numpy as np
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision.transforms import v2

import lit_collate as lc


class Coins(Dataset[Any]):
    """A stand-in for your dataset: images of any size, with any number of boxes or none."""

    classes = ("__background__", "coin")

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, i: int) -> tuple[Image.Image, dict[str, Any]]:
        rng = np.random.default_rng(self.seeds[i])
        image = Image.new("RGB", tuple(rng.integers(100, 160, 2)), "darkgreen")
        boxes = [[x, y, x + 30, y + 30] for x, y in rng.integers(70, size=(rng.integers(3), 2))]
        for box in boxes:
            ImageDraw.Draw(image).ellipse(box, "gold", "black")
        return image, {"boxes": boxes, "labels": [1] * len(boxes), "image_id": self.seeds[i]}


class CoinData(lc.DetectionDataModule):
    def build_dataset(self, split: str) -> Coins | None:
        return {"train": Coins(range(200)), "val": Coins(range(200, 240))}.get(split)

    def train_transforms(self) -> v2.Transform:  # optional; the default is a flip
        return v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3)])


if __name__ == "__main__":
    data = CoinData(size=96, batch_size=8)
    model = lc.DetectionModule(lc.build_detector("fcos_tiny", len(Coins.classes), size=96))
    best = ModelCheckpoint(monitor="val_map", mode="max")
    trainer = L.Trainer(
        max_epochs=3, callbacks=[lc.BatchValidator(), best], default_root_dir="runs/coins"
    )
    trainer.fit(model, data)
    print(f"Saved the best epoch as {best.best_model_path}")
    print(f"Validation mAP: {best.best_model_score:.3f}")
