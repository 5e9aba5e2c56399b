"""What a detector's weights do not hold: its anchors, thresholds, means and kinds of layers.

A checkpoint stores those that were changed after `build_detector`.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from lit_collate.models.torchvision_private import PRIVATE_SETTINGS
from lit_collate.models.training_record import INCOMPLETE_CHECKPOINT

_HELPERS = ("box_coder", "proposal_matcher", "fg_bg_sampler")
"""The parts that are not modules."""
_BATCH_NORMS = ("SyncBatchNorm", "FrozenBatchNorm2d")
"""With the same weights, these detect as BatchNorm2d does."""
_NOT_SETTINGS = ("training", "build_arguments", "first_settings", "map_levels")
_TYPE = "type"


def settings_of(model: nn.Module) -> dict[str, object]:
    """Each setting as plain data, by its dotted path. A part's class counts as a setting too."""
    settings: dict[str, object] = {}
    for prefix, part in _parts(model):
        kind = type(part).__name__
        settings[prefix + _TYPE] = "BatchNorm2d" if kind in _BATCH_NORMS else kind
        for name, value in vars(part).items():
            is_setting = name in PRIVATE_SETTINGS or not name.startswith("_")
            if is_setting and name not in _NOT_SETTINGS and (plain := _plain(value)) is not None:
                settings[prefix + name] = plain
    return settings


def changed_settings(model: nn.Module) -> dict[str, object]:
    """The settings that were changed after `build_detector`. A part that is gone has no class."""
    first, now = getattr(model, "first_settings", {}), settings_of(model)
    gone = {key: None for key in first.keys() - now.keys() if key.endswith(f".{_TYPE}")}
    return {key: value for key, value in now.items() if value != first.get(key)} | gone


def apply_settings(model: nn.Module, changes: Mapping[str, object]) -> None:
    """Give a new detector the settings that a saved one had."""
    parts, own = dict(_parts(model)), settings_of(model)
    for key, value in changes.items():
        name = key.rpartition(".")[2]
        part = parts.get(key.removesuffix(name))
        if part is None or (name == _TYPE and value != own[key]):
            raise INCOMPLETE_CHECKPOINT.exception(
                f"The saved model had {key}={value!r}, which build_detector cannot give it. Build "
                "the model as you did for training, and pass it to load_from_checkpoint as model=, "
                "or to detection_learner."
            )
        if name == _TYPE or name in _NOT_SETTINGS or not hasattr(part, name):
            continue
        old = getattr(part, name)
        if isinstance(value, list) and isinstance(old, list) and any(map(torch.is_tensor, old)):
            value = list(map(torch.tensor, value))
        elif isinstance(value, list) and isinstance(old, tuple):
            value = tuple(value)
        setattr(part, name, value)


def _parts(model: nn.Module) -> Iterator[tuple[str, object]]:
    """Each layer and helper. A wrapper, as of ``torch.compile``, gives way to what it holds."""
    layers = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        steps = (step for step in path.split(".") if step and not step.startswith("_"))
        layers["".join(f"{step}." for step in steps)] = layer
    for prefix, layer in layers.items():
        yield prefix, layer
        yield from ((f"{prefix}{k}.", part) for k, part in vars(layer).items() if k in _HELPERS)


def _plain(value: object) -> object:
    """Numbers, text, and lists and dicts of those. None for anything else."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str) else None
