"""Training ``fcos_resnet18`` with ``rect=True``, beside square batches.

To time whole epochs and compare their mAP, call ``python -m benchmarks.rect --epochs 8``.
"""

import argparse
import math
import os
import statistics
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import Subset

from benchmarks.timing import seconds_by_round, table
from lit_collate import DetectionModule, FolderDataModule, adapt, build_detector
from lit_collate.structures.types import AnyDataset

_MODEL, _SIZE, _BATCH = "fcos_resnet18", 320, 8
_KINDS = {"Square": False, "rect=True": True}


class _Sampled(FolderDataModule):
    """Trains on every fourth image, so that a round is short."""

    def build_dataset(self, split: str) -> AnyDataset:
        dataset = super().build_dataset(split)
        return Subset(dataset, range(0, len(dataset), 4))


def run(data: Path, scratch: Path, rounds: int) -> None:
    """Time loading and training on the same images. Only the pixels are those of a whole epoch."""
    modules = {name: _Sampled(data, _SIZE, _BATCH, rect=rect) for name, rect in _KINDS.items()}
    model = build_detector(_MODEL, modules["Square"].num_classes, _SIZE)
    adapter, optimizer = adapt(model), torch.optim.AdamW(model.parameters(), 1e-4)

    def train(loader: torch.utils.data.DataLoader[object]) -> None:
        for batch in loader:
            optimizer.zero_grad()
            torch.stack(list(adapter.losses(batch.to(torch.float32)).values())).sum().backward()
            optimizer.step()

    jobs = {name: partial(train, module.train_dataloader()) for name, module in modules.items()}
    seconds = {name: own[1:] for name, own in seconds_by_round(jobs, 1 + rounds).items()}
    rows = []
    for name, own in seconds.items():
        ratios = sorted(square / one for square, one in zip(seconds["Square"], own))
        speed = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        share = _share_of_pixels(data, _KINDS[name])
        rows.append((name, f"{share:.3f}", f"{statistics.median(own):.1f}", speed))
    table((f"{_MODEL} at {_SIZE} px", "Pixels", "Seconds", "Speed"), rows)


def _share_of_pixels(data: Path, rect: bool) -> float:
    loader = FolderDataModule(data, _SIZE, _BATCH, rect=rect).train_dataloader()
    shapes = [batch.images[:, 0].shape for batch in loader]
    return sum(map(math.prod, shapes)) / (_SIZE**2 * sum(shape[0] for shape in shapes))


def train_both(data: Path, epochs: int, seed: int) -> None:
    """Train on trainval from ImageNet's weights, and score the test split."""
    rows = []
    for name, rect in _KINDS.items():
        L.seed_everything(seed, verbose=False)
        splits = {"train": "trainval", "val": None}
        module = FolderDataModule(data, _SIZE, _BATCH, splits=splits, rect=rect)
        detector = build_detector(_MODEL, module.num_classes, _SIZE, pretrained=True)
        model = DetectionModule(detector, lr=1e-3, backbone_lr_scale=0.2)
        trainer = L.Trainer(
            max_epochs=epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        start = time.perf_counter()
        trainer.fit(model, module)
        seconds = (time.perf_counter() - start) / epochs
        (scores,) = trainer.test(model, module, verbose=False)
        rows.append((name, f"{seconds:.1f}", f"{scores['test_map']:.3f}"))
    table((f"{epochs} epochs, seed {seed}", "Seconds an epoch", "Test mAP"), rows)


def main() -> None:
    real = Path(os.environ.get("LIT_COLLATE_DATA", "."), "voc2007")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=real, help="a folder of Pascal VOC")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, help="train both ways for so long, and print the mAP")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs:
        train_both(args.data, args.epochs, args.seed)
    else:
        run(args.data, Path(), args.rounds)


if __name__ == "__main__":
    main()
