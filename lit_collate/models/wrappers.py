"""Wrappers that pass a call on unchanged."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile``, DDP or a PEFT model."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    if isinstance(compiled := getattr(model, "_orig_mod", None), nn.Module):
        return unwrap(compiled)
    if callable(base_model := getattr(type(model), "get_base_model", None)):
        return base_model(model)
    return model
