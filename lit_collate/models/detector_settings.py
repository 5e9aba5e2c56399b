"""The settings of a torchvision detector that its weights do not hold: anchors, thresholds, means.

A checkpoint stores those that were changed after `build_detector`.
"""

from collections.abc import Iterator, Mapping
from operator import attrgetter

import torch
from torch import nn

from lit_collate.models.torchvision_private import PRIVATE_SETTINGS
from lit_collate.models.training_record import INCOMPLETE_CHECKPOINT
from lit_collate.structures.torch_private import uncompiled

_PARTS = (
    "transform",
    "anchor_generator",
    "box_coder",
    "proposal_matcher",
    "rpn",
    "rpn.anchor_generator",
    "rpn.box_coder",
    "rpn.proposal_matcher",
    "rpn.fg_bg_sampler",
    "roi_heads",
    "roi_heads.box_roi_pool",
    "roi_heads.box_coder",
    "roi_heads.proposal_matcher",
    "roi_heads.fg_bg_sampler",
)
_NOT_SETTINGS = ("training", "build_arguments", "first_settings", "map_levels")
_TYPE = "type"


def settings_of(model: nn.Module) -> dict[str, object]:
    """Each setting as plain data, by its dotted path. A part's class counts as a setting too."""
    settings: dict[str, object] = {}
    for prefix, part in _parts(model):
        settings[prefix + _TYPE] = type(part).__name__
        for name, value in vars(part).items():
            is_setting = name in PRIVATE_SETTINGS or not name.startswith("_")
            if is_setting and name not in _NOT_SETTINGS and (plain := _plain(value)) is not None:
                settings[prefix + name] = plain
    return settings


def apply_settings(model: nn.Module, changes: Mapping[str, object]) -> None:
    """Give a new detector the settings that a saved one had."""
    parts, own = dict(_parts(model)), settings_of(model)
    for key, value in changes.items():
        name = key.rpartition(".")[2]
        part = parts.get(key.removesuffix(name))
        if part is None or (name == _TYPE and value != own[key]):
            raise INCOMPLETE_CHECKPOINT.exception(
                f"The saved model had {key}={value!r}, which build_detector cannot give it. Build "
                "the model as you did for training, and pass it to load_from_checkpoint as model=."
            )
        if name == _TYPE or name in _NOT_SETTINGS or not hasattr(part, name):
            continue
        old = getattr(part, name)
        if isinstance(value, list) and isinstance(old, list) and any(map(torch.is_tensor, old)):
            value = list(map(torch.tensor, value))
        setattr(part, name, value)


def _parts(model: nn.Module) -> Iterator[tuple[str, object]]:
    yield "", model
    for path in _PARTS:
        try:
            part = attrgetter(path)(model)
        except AttributeError:  # each family has some of them
            continue
        yield f"{path}.", uncompiled(part) if isinstance(part, nn.Module) else part


def _plain(value: object) -> object:
    """Numbers, text, and lists and dicts of those. None for anything else."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str) else None
