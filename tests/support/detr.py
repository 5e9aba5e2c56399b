"""Hugging Face's detectors, tiny and random, so that they need no download."""

import torch
import transformers as hf

FAMILIES = [
    "detr",
    "conditional_detr",
    "deformable_detr",
    "yolos",
    "rt_detr",
    "rt_detr_v2",
    "d_fine",
]
_STAGES = ["stage2", "stage3", "stage4"]


def tiny_detr(names, family="detr", width=32, **options):
    torch.manual_seed(0)
    labels = {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
    }
    settings = _settings(family, width)
    if hf.__version__.startswith("4.") and "backbone_config" in settings:
        settings |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = hf.CONFIG_MAPPING[family](**{**settings, **labels, **options})
    return hf.AutoModelForObjectDetection.from_config(config)


def processor_of(family, **options):
    classes = {
        "detr": hf.DetrImageProcessor,
        "conditional_detr": hf.ConditionalDetrImageProcessor,
        "deformable_detr": hf.DeformableDetrImageProcessor,
        "yolos": hf.YolosImageProcessor,
    }
    return classes.get(family, hf.RTDetrImageProcessor)(**options)


def _settings(family, width):
    if family == "yolos":
        return {
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "image_size": [64, 64],
            "num_detection_tokens": 8,
        }
    shared = {
        "num_queries": 8,
        "d_model": width,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": width,
        "decoder_ffn_dim": width,
        "dropout": 0.0,
    }
    stages = {"embedding_size": 16, "hidden_sizes": [16] * 4, "depths": [1] * 4}
    if not family.startswith(("rt_detr", "d_fine")):
        last = _STAGES if family == "deformable_detr" else _STAGES[-1:]
        backbone = hf.ResNetConfig(**stages, out_features=last)
        return {**shared, "backbone_config": backbone, "num_feature_levels": len(last)}
    return {
        **shared,
        "backbone_config": hf.RTDetrResNetConfig(**stages, out_features=_STAGES),
        "encoder_in_channels": [16] * 3,
        "encoder_hidden_dim": width,
        "decoder_in_channels": [width] * 3,
        "num_denoising": 6,
        "freeze_backbone_batch_norms": False,
    }
