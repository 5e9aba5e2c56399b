"""The loss of a validation batch, in the same way for Lightning and fastai."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lit_collate.inputs.seeding import seeded
from lit_collate.models.adapters.base import DetectorAdapter, keeping_modes
from lit_collate.structures.batch import DetectionBatch

_SEED = 0


def sum_losses(parts: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([part.float() for part in parts.values()]).sum()


def validation_losses(
    model: nn.Module, adapter: DetectorAdapter, batch: DetectionBatch
) -> dict[str, Tensor]:
    """Compute a batch's losses, and leave the model and the random generators as they were.

    R-CNN draws the proposals that it scores. The seed makes it draw the same ones on each call.
    """
    device = next(model.parameters(), torch.empty(0)).device
    with keeping_modes(model), _on_copied_buffers(model), seeded(_SEED), _seeded_on(device):
        return adapter.losses(batch)


@contextmanager
def _on_copied_buffers(model: nn.Module) -> Iterator[None]:
    """Protect running statistics from a user's loss that updates them, or that calls ``train``."""
    with ExitStack() as stack:
        for layer in model.modules():
            for name, buffer in list(layer.named_buffers(recurse=False)):
                stack.callback(setattr, layer, name, buffer)
                setattr(layer, name, buffer.clone())
        yield


@contextmanager
def _seeded_on(device: torch.device) -> Iterator[None]:
    """Seed a GPU's own generator, and put it back afterwards."""
    with ExitStack() as stack:
        backend = {"cuda": torch.cuda, "mps": torch.mps}.get(device.type)
        if backend is not None and backend.device_count():
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(_SEED).get_state(), device)
        yield
