"""Small Trainers, models and data modules. They are importable, so spawned processes find them."""

import lightning as L
import numpy as np
import torch

from lit_collate import DetectionDataModule
from tests.support.paint import painted


def trainer(**options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**{**quiet, **options})


class Recorder(L.LightningModule):
    """Takes any batch, and keeps those it was given by stage."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = {"train": [], "val": [], "test": [], "predict": []}

    def ids(self, stage):
        return [key for batch in self.seen[stage] for key in batch.ids]

    def training_step(self, batch, batch_idx):
        self.seen["train"].append(batch)
        return (self.weight * torch.rand(1)).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen["val"].append(batch)

    def test_step(self, batch, batch_idx):
        self.seen["test"].append(batch)

    def predict_step(self, batch, batch_idx):
        self.seen["predict"].append(batch)
        return batch_idx

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def painted_samples(length, **options):
    samples = [painted(np.random.default_rng(i), **options) for i in range(length)]
    return [(image, {**target, "image_id": i}) for i, (image, target) in enumerate(samples)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Given(DetectionDataModule):
    """A data module around datasets that exist already."""

    def __init__(self, transform="default", **options):
        self.given = {name: options.pop(name, None) for name in ("train", "val", "test", "predict")}
        self.transform = transform
        super().__init__(**{"size": 64, "batch_size": 4, "num_workers": 0, **options})

    def build_dataset(self, split):
        return self.given[split]

    def train_transforms(self):
        return super().train_transforms() if self.transform == "default" else self.transform
