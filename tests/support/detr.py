import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig


def tiny_detr(names):
    """A random DETR that needs no download."""
    torch.manual_seed(0)
    config = DetrConfig(
        backbone_config=ResNetConfig(
            embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
        ),
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        id2label=dict(enumerate(names)),
        label2id={name: number for number, name in enumerate(names)},
        num_queries=8,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=8,
        decoder_ffn_dim=8,
    )
    return DetrForObjectDetection(config)
