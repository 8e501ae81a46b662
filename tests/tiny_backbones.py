"""Small random vision transformers, in folders as transformers saves them."""

import torch

from oma_features.zoo.backbones import BACKBONES, build, quiet_transformers

TINY = {"hidden_size": 64, "num_hidden_layers": 5, "num_attention_heads": 2, "intermediate_size": 64, "image_size": 64}


def write_backbone(key, folder, seed=0):
    """The architecture of one of `BACKBONES`, shrunk."""
    torch.manual_seed(seed)
    with quiet_transformers():
        build({**BACKBONES[key].architecture, **TINY}, None).save_pretrained(folder)
    return folder
