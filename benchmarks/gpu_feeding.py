"""How long a GPU waits for data: training on the loader against training on batches that are on
the GPU already. Run it with ``python -m benchmarks.gpu_feeding``."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import median_seconds, table
from lit_collate import DetectionBatch, FolderDataModule, adapt, build_detector, generate_shapes


def measure(data: Path, device: torch.device, size: int = 320, rounds: int = 5) -> None:
    rows = []
    for workers in (None, 2, 8):
        module = FolderDataModule(
            data, size=size, num_workers=workers, pin_memory=device.type == "cuda"
        )
        loader = module.train_dataloader()
        on_device = [batch.to(device) for batch in loader]
        model = build_detector("fcos_tiny", len(module.classes or ()), size).to(device)
        jobs = {
            "loaded": partial(train_epoch, model, loader, device),
            "on the device": partial(train_epoch, model, on_device, device),
        }
        loaded, unloaded = median_seconds(jobs, rounds).values()
        step, wait = (1000 * seconds / len(on_device) for seconds in (loaded, loaded - unloaded))
        rows.append((workers, f"{step:.1f}", f"{wait:.1f}", f"{wait / step:.0%}"))
    table(("num_workers", "Step, ms", "Waiting for data, ms", "Share"), rows)


def train_epoch(
    model: torch.nn.Module, batches: Iterable[DetectionBatch], device: torch.device
) -> None:
    adapter, optimizer = adapt(model), torch.optim.SGD(model.parameters(), lr=1e-5)
    for batch in batches:
        optimizer.zero_grad()
        losses = adapter.losses(batch.to(device, torch.float32))
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
    torch.get_device_module(device).synchronize()


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped the GPU benchmark: torch finds no CUDA device.")
        return
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        measure(generate_shapes(Path(scratch, "shapes"), train=1600), torch.device("cuda"))


if __name__ == "__main__":
    main()
