"""A model's architecture as plain data, from which a checkpoint alone builds it again, offline."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_collate.models.adapters.hugging_face import CONVENTIONS, is_detector
from lit_collate.models.detectors import assemble_detector
from lit_collate.problems.arguments import check_choice, import_extra

_CONFIG = "transformers_config"


def describe_model(model: nn.Module) -> dict[str, Any] | None:
    """None for a model that only its user can build."""
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    if arguments := getattr(model, "build_arguments", None):
        return dict(arguments)
    if is_detector(model) and type(model).__module__.startswith("transformers."):
        config: Any = model.config
        return {_CONFIG: config.to_json_string(use_diff=False), "name": config.name_or_path}
    return None


def build_model(description: Mapping[str, Any], download: bool) -> nn.Module:
    """Without ``download`` a pretrained model has its layout, and is left for weights to fill."""
    if _CONFIG not in description:
        return assemble_detector(**description, download=download)
    transformers = import_extra("transformers", "transformers")
    settings = json.loads(description[_CONFIG])
    check_choice("model_type", settings["model_type"], CONVENTIONS)
    if "use_pretrained_backbone" in settings:
        settings["use_pretrained_backbone"] = False
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    config.name_or_path = description["name"]
    return transformers.AutoModelForObjectDetection.from_config(config).float()
