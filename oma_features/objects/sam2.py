"""SAM 2.1: transformers' layers, driven step by step, so that the caller chooses the input size and the memories."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.zoo.adapters import under_net
from oma_features.zoo.backbones import COLOURS
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.model import Model

CITATION = "Ravi et al., SAM 2: Segment Anything in Images and Videos, ICLR 2025"
REPOSITORY = "facebook/sam2.1-hiera-"
# The revision, and the SHA-256 of its weights.
PINNED = {
    "tiny": (
        "de431c4043854a71d8101e17995dfe596bf101a5",
        "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    )
}


def hiera(width: int, heads: int, blocks: list[int], global_blocks: list[int], **others: list[int]) -> dict[str, Any]:
    return {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": width,
        "embed_dim_per_stage": [width << stage for stage in range(4)],
        "num_attention_heads_per_stage": [heads << stage for stage in range(4)],
        "blocks_per_stage": blocks,
        "global_attention_blocks": global_blocks,
    } | others


BACKBONES = {
    "tiny": hiera(96, 1, [1, 2, 7, 2], [5, 7, 9]),
    "small": hiera(96, 1, [1, 2, 11, 2], [7, 10, 13]),
    "base-plus": hiera(112, 2, [2, 3, 16, 3], [12, 16, 20], window_positional_embedding_background_size=[14, 14]),
    "large": hiera(144, 2, [2, 6, 36, 4], [23, 33, 43], window_size_per_stage=[8, 4, 16, 8]),
}


def published(backbone: str) -> Checkpoint:
    revision, digest = PINNED.get(backbone, (None, None))
    sources, config = (f"hf://{REPOSITORY}{backbone}@{{revision}}/model.safetensors",), {"backbone": backbone}
    return Checkpoint(f"sam2.{backbone}", "Meta", "Apache-2.0", sources, revision, digest, None, CITATION, config)


class Segment(NamedTuple):
    logits: np.ndarray  # (S/4, S/4), positive on the object.
    quality: float  # The IoU that the network expects of it.
    presence: float  # A logit: positive if the object is in the picture at all.
    pointer: Tensor  # The object as one vector.


class Memory(NamedTuple):
    tokens: Tensor  # (cells, 1, 64): a picture together with its mask.
    places: Tensor  # The cells' position codes.
    pointer: Tensor


class SAM2(Model):
    """The network behind `MaskTracker`. Pictures are squares whose side S is a multiple of 32."""

    kind = "segmenter"
    family = "sam2"
    checkpoints = tuple(published(backbone) for backbone in BACKBONES)

    def __init__(self, *, pretrained: bool = True, backbone: str = "tiny") -> None:
        super().__init__(backbone=backbone)
        if backbone not in BACKBONES:
            raise InputError(f"Unknown backbone {backbone!r}: give one of {', '.join(BACKBONES)}")
        from transformers import Sam2VideoConfig, Sam2VideoModel

        trunk = BACKBONES[backbone]
        vision = {"backbone_config": dict(trunk), "backbone_channel_list": trunk["embed_dim_per_stage"][::-1]}
        settings = {"vision_config": vision, "attn_implementation": "eager"}  # Faster than sdpa on so few tokens.
        self.net: Any = Sam2VideoModel(Sam2VideoConfig.from_dict(settings))
        if pretrained:
            self.load_default()

    @classmethod
    def find_checkpoint(cls, name: str) -> Checkpoint | None:
        return super().find_checkpoint(name.removeprefix(REPOSITORY))

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        depth = sum(name.startswith("vision_encoder.") and name.endswith("attn.qkv.weight") for name in content)
        by_depth = {sum(trunk["blocks_per_stage"]): name for name, trunk in BACKBONES.items()}
        if depth not in by_depth:
            raise ValueError("give a Sam2VideoModel that transformers saved")
        return {"backbone": by_depth[depth]}, under_net(content)

    def lower_precision(self) -> None:
        """Compute in bfloat16, but for coordinates and their frequencies."""
        for name, parameter in self.net.named_parameters():
            if not name.startswith("prompt_encoder."):
                parameter.data = parameter.data.bfloat16()

    def encode(self, pixels: np.ndarray) -> list[Tensor]:
        """RGB (S, S, 3) uint8 -> feature maps at strides 4, 8 and 16."""
        mean, deviation = (torch.tensor(values, device=self.device) for values in COLOURS.values())
        image = (torch.tensor(pixels, device=self.device) / 255 - mean) / deviation
        stages = self.net.vision_encoder.backbone(image[None].permute(0, 3, 1, 2)).intermediate_hidden_states
        # The neck's own forward would also make position codes for every level, of which one is used.
        fine, middle, coarse, top = (
            conv(stage.permute(0, 3, 1, 2))
            for conv, stage in zip(self.net.vision_encoder.neck.convs[::-1], stages, strict=True)
        )
        decoder = self.net.mask_decoder
        return [decoder.conv_s0(fine), decoder.conv_s1(middle), coarse + F.interpolate(top, scale_factor=2)]

    def recall(self, maps: list[Tensor], prompted: Sequence[Memory], recent: Sequence[Memory]) -> list[Tensor]:
        """The maps, told what the object looked like. `recent` is newest first, and six long at most."""
        net, coarse = self.net, maps[-1]
        if not prompted:
            return [*maps[:-1], coarse + net.no_memory_embedding.view(-1, 1, 1)]
        memories, codes = [*prompted, *recent], net.memory_temporal_positional_encoding
        slots = [-1] * len(prompted) + list(range(len(recent)))
        ages = [len(recent) + 1] * len(prompted) + list(range(1, len(recent) + 1))
        pointers = torch.cat([memory.pointer for memory in memories]).view(-1, 1, net.mem_dim)
        times = self.age_codes(ages).repeat_interleave(len(pointers) // len(ages), 0)
        net.memory_attention.position_ids = self.cells(coarse)
        attended = net.memory_attention(
            as_tokens(coarse),
            torch.cat([*(memory.tokens for memory in memories), pointers]),
            as_tokens(net.vision_encoder.neck.position_encoding(coarse.shape, self.device, torch.float32).to(coarse)),
            torch.cat([*(memory.places + codes[slot] for memory, slot in zip(memories, slots, strict=True)), times]),
            len(pointers),
        )
        return [*maps[:-1], attended[0, 0].T.reshape(coarse.shape)]

    def segment(
        self,
        maps: list[Tensor],
        points: np.ndarray | None = None,
        labels: np.ndarray | None = None,
        hint: Tensor | None = None,
    ) -> list[Segment]:
        """Candidates for the object, the likeliest first.

        `points` (N, 2) are in the square's pixels. Their `labels` are 0 off the object, 1 on it, and 2 and 3 at a box's
        top left and bottom right. `hint` (1, 1, S/4, S/4) holds the logits of a mask to start from.
        """
        net, coarse, side = self.net, maps[-1], maps[-1].shape[-1]
        if points is None or labels is None:
            points, labels = np.zeros((1, 2)), np.array([-1])
        encoder, xy = net.prompt_encoder, torch.tensor(points, dtype=torch.float32, device=self.device)
        xy = (xy + 0.5) * encoder.input_image_size / (16 * side) - 0.5
        sparse, _ = encoder(xy[None, None], torch.tensor(labels, device=self.device)[None, None], None, None)
        dense = encoder.no_mask_embed.weight.view(1, -1, 1, 1) if hint is None else encoder.mask_embed(hint.float())
        places = net.shared_image_embedding((self.cells(coarse) + 0.5) / side).T.reshape(coarse.shape)
        logits, qualities, tokens, presence = net.mask_decoder(
            image_embeddings=coarse.contiguous(),
            image_positional_embeddings=places.to(coarse),
            sparse_prompt_embeddings=sparse.to(coarse),
            dense_prompt_embeddings=dense.to(coarse),
            multimask_output=len(points) == 1 and hint is None,  # Anything more leaves no doubt about what is meant.
            high_resolution_features=maps[:-1],
        )
        found = zip(logits[0, 0].float().cpu().numpy(), qualities[0, 0].tolist(), tokens[0, 0], strict=True)
        segments = [Segment(m, quality, presence.item(), net.object_pointer_proj(token)) for m, quality, token in found]
        return sorted(segments, key=lambda segment: -segment.quality)

    def remember(self, maps: list[Tensor], mask: np.ndarray, pointer: Tensor | None = None) -> Memory:
        """A picture with its `mask` (S, S). The pointer is that of its `Segment`, if it came from one."""
        net, shares = self.net, torch.tensor(mask).to(maps[-1])[None, None]
        if pointer is None:
            pointer = self.segment(maps, hint=net.mask_downsample(shares))[0].pointer
        levels = shares * net.config.sigmoid_scale_for_mem_enc + net.config.sigmoid_bias_for_mem_enc
        tokens, places = net.memory_encoder(maps[-1], levels)
        return Memory(as_tokens(tokens), as_tokens(places), pointer)

    def cells(self, coarse: Tensor) -> Tensor:
        """The x and y of every cell, row by row."""
        return torch.cartesian_prod(*[torch.arange(coarse.shape[-1], device=self.device)] * 2).flip(1)

    def age_codes(self, ages: Sequence[int]) -> Tensor:
        from transformers.models.sam2_video.modeling_sam2_video import get_1d_sine_pe

        layer, span = (
            self.net.temporal_positional_encoding_projection_layer,
            self.net.config.max_object_pointers_in_encoder,
        )
        waves = get_1d_sine_pe(torch.tensor(ages, device=self.device) / (span - 1), self.net.hidden_dim)
        return layer(waves.to(layer.weight))[:, None]


def as_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).permute(2, 0, 1)
