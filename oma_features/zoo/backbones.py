"""Frozen vision transformers, run by transformers, which is imported only when one is built."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.core.errors import WeightsError
from oma_features.core.files import PathLike, read_text, sha256
from oma_features.zoo.checkpoints import PROJECT, Checkpoint, locate, verified
from oma_features.zoo.serialization import read_weights

FILES = ("model.safetensors", "pytorch_model.bin")
CLASSES = {
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "vit": "ViTModel",
    "deit": "DeiTModel",
    "vit_mae": "ViTMAEModel",
    "clip_vision_model": "CLIPVisionModel",
}
COLOURS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
CLIP_COLOURS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
SIZES = {"small": (384, 12), "base": (768, 12), "large": (1024, 24), "giant": (1536, 40)}  # Width and depth.
ATTENDED = 2**20  # Products of a query and a key that are held at once: they stay in the cache.
# By Hub id: the revision, and the SHA-256 of its weights.
PINNED = {
    "facebook/dinov2-small": (
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "facebook/dinov2-base": (
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    ),
    "facebook/dinov2-with-registers-small": (
        "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
        "78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
    ),
    "facebook/vit-mae-base": (
        "25b184bea5538bf5c4c852c79d221195fdd2778d",
        "479dcef4bd5df06259399027b789f21e9d9a1b79f37155a64176d55bc26fdae8",
    ),
}


@dataclass(frozen=True)
class Published:
    """A backbone on the Hub. Its architecture is spelled out here, so that its weights are the only file to get."""

    repo: str
    architecture: Mapping[str, Any]  # Where its config.json differs from transformers' defaults.
    citation: str
    trained_by: str = "Meta"
    licence: str = "Apache-2.0"

    def record(self, key: str) -> Checkpoint:
        revision, digest = PINNED.get(self.repo, (None, None))
        sources = tuple(f"hf://{self.repo}@{{revision}}/{file}" for file in FILES[: 1 if revision else 2])
        name, config = "dinov2.stock" if key == "small" else f"dinov2.stock-{key}", {"backbone": key, "rank": 0}
        return Checkpoint(name, self.trained_by, self.licence, sources, revision, digest, None, self.citation, config)


def dinov2(size: str, registers: bool) -> Published:
    width, depth = SIZES[size]
    architecture: dict[str, Any] = {"model_type": "dinov2_with_registers" if registers else "dinov2"}
    architecture |= {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": width // 64}
    return Published(
        f"facebook/dinov2-{'with-registers-' * registers}{size}",
        architecture | {"image_size": 518, "patch_size": 14, "use_swiglu_ffn": size == "giant"},
        "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, TMLR 2024",
    )


DINOV2 = {"reg-" * registers + size: dinov2(size, registers) for registers in (False, True) for size in SIZES}
BACKBONES = DINOV2 | {
    "mae": Published(
        "facebook/vit-mae-base",
        {"model_type": "vit_mae"},
        "He et al., Masked Autoencoders Are Scalable Vision Learners, CVPR 2022",
        licence="CC-BY-NC-4.0 (non-commercial)",
    ),
    "clip": Published(
        "openai/clip-vit-base-patch16",
        {"model_type": "clip_vision_model", "patch_size": 16},
        "Radford et al., Learning Transferable Visual Models From Natural Language Supervision, ICML 2021",
        "OpenAI",
        "MIT",
    ),
    "deit": Published(
        "facebook/deit-base-patch16-224",
        {"model_type": "vit"},
        "Touvron et al., Training data-efficient image transformers & distillation through attention, ICML 2021",
    ),
}
STOCK = {key: backbone.record(key) for key, backbone in BACKBONES.items()}


class Backbone(nn.Module):
    """One of `BACKBONES`, or a folder that transformers saved. Its weights never train, and are in no state dict."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, source: str, pretrained: bool, weights: PathLike | None = None) -> None:
        super().__init__()
        if source in BACKBONES:
            self.record, settings = STOCK[source], BACKBONES[source].architecture
            file, colours = locate(self.record, weights) if pretrained else None, dict[str, Any]()
        else:
            self.record = Checkpoint(f"dinov2.{Path(source).name}", "unknown", "unknown")
            settings, colours, file = read_folder(Path(source))
            file = file if pretrained else None
        self.digest = self.record.sha256 or sha256(file) if file else None
        self.net = build(settings, file).requires_grad_(False).eval()
        self.kind, self.patch, self.width = (
            settings["model_type"],
            self.net.config.patch_size,
            self.net.config.hidden_size,
        )
        colours = (CLIP_COLOURS if self.kind == "clip_vision_model" else COLOURS) | colours
        self.register_buffer("mean", torch.tensor(colours["image_mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(colours["image_std"]).view(-1, 1, 1), persistent=False)
        if self.kind == "dinov2":
            self.net.embeddings.interpolate_pos_encoding = partial(reference_positions, self.net.embeddings)
        self.register_state_dict_post_hook(leave_out)
        self.register_load_state_dict_pre_hook(keep_own)

    def forward(self, images: Tensor) -> Tensor:
        """RGB (B, 3, H, W) in [0, 1], of whole patches -> the normalised patch tokens (B, width, rows, columns)."""
        rows, columns = (side // self.patch for side in images.shape[2:])
        options: dict[str, Any] = {} if self.kind.startswith("dinov2") else {"interpolate_pos_encoding": True}
        if self.kind == "vit_mae":  # It sorts its tokens by this noise.
            options["noise"] = torch.arange(rows * columns, device=images.device).expand(len(images), -1)
        tokens = self.net((images - self.mean) / self.deviation, **options).last_hidden_state[:, -rows * columns :]
        if self.kind == "clip_vision_model":
            tokens = self.net.post_layernorm(tokens)
        return tokens.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def chosen_tokens(self, images: Tensor, rows: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """Run a DINOv2 on the patches `rows` (B, N) alone: their tokens (B, N, width) after each of `depths` blocks."""
        tokens = self.net.embeddings((images - self.mean) / self.deviation)
        extra = tokens.shape[1] - images[0, 0].numel() // self.patch**2  # The class token and any registers.
        tokens = torch.cat([tokens[:, :extra], tokens[torch.arange(len(rows))[:, None], extra + rows]], 1)
        taken = []
        for block in self.net.encoder.layer[: max(depths)]:
            taken.append(tokens := block(tokens))
        return [taken[depth - 1][:, extra:] for depth in depths]

    def queries_and_values(self) -> list[nn.Module]:
        """The query's projection and then the value's, block by block."""
        blocks = [part for part in self.net.modules() if hasattr(part, "q_proj")]
        return [projection for block in blocks for projection in (block.q_proj, block.v_proj)]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def leave_out(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        del state[name]


def keep_own(backbone: Backbone, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    state.update(backbone.net.state_dict(prefix=f"{prefix}net."))


def read_folder(folder: Path) -> tuple[Mapping[str, Any], dict[str, Any], Path]:
    """A saved model's architecture, how it wants its colours, and its weight file."""
    file = next((folder / name for name in FILES if (folder / name).is_file()), None)
    if file is None or not (folder / "config.json").is_file():
        raise WeightsError(
            f"Unknown backbone {folder}: give one of {', '.join(BACKBONES)}, "
            f"or a folder with config.json and {' or '.join(FILES)}"
        )
    try:
        settings, colours = (
            dict(json.loads(read_text(path))) if path.exists() else {}
            for path in (folder / "config.json", folder / "preprocessor_config.json")
        )
    except (ValueError, TypeError) as error:
        raise WeightsError(f"A config file in {folder} is not a JSON object: {error}") from error
    if settings.get("model_type") == "clip":
        settings = settings["vision_config"] | {"model_type": "clip_vision_model"}
    if settings.get("model_type") not in CLASSES:
        raise WeightsError(f"{folder} holds a {settings.get('model_type')} model, not one of {', '.join(CLASSES)}")
    return settings, colours, verified(file, None, str(file))


def build(settings: Mapping[str, Any], file: Path | None) -> Any:
    """The network, with the file's weights or else random ones."""
    import transformers

    kind = settings["model_type"]
    cls = getattr(transformers, CLASSES[kind])
    config = cls.config_class.from_dict({**settings, **({"mask_ratio": 0.0} if kind == "vit_mae" else {})})
    transformers.AttentionInterface.register(PROJECT, attend)
    config._attn_implementation = PROJECT
    options = {"add_pooling_layer": False} if kind in ("vit", "deit") else {}
    if file is None:
        return cls(config, **options)
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with quiet_transformers():
        state = dict(read_weights(file).content)
        net, report = cls.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32, **options)
    if unfilled := [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]:
        raise WeightsError(f"{file} does not fit its {kind} network: {min(unfilled)} is missing or of another shape")
    return net


def attend(
    _: object, queries: Tensor, keys: Tensor, values: Tensor, *__: object, scaling: float, **___: object
) -> tuple[Tensor, None]:
    """Attention (B, heads, N, D) -> (B, N, heads, D). In bfloat16 on a CPU, plain products beat the fused kernel."""
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        parts = (queries * scaling).split(max(64, ATTENDED // keys[..., 0].numel()), 2)
        # The softmax ignores the keys' mean, which would use up the few digits of the products.
        keys, values = (keys - keys.mean(2, keepdim=True)).contiguous(), values.contiguous()
        return torch.cat([((part @ keys.mT).softmax(-1) @ values).transpose(1, 2) for part in parts], 1), None
    return F.scaled_dot_product_attention(queries, keys, values, scale=scaling).transpose(1, 2).contiguous(), None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No bar for reading a local file, and no report on the heads and decoders that are left out on purpose."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def reference_positions(embeddings: Any, _: Tensor, height: int, width: int) -> Tensor:
    """The position table as DINOv2 was trained to see it: resampled for a tenth of a patch more than there is."""
    table, grid = embeddings.position_embeddings, [side // embeddings.patch_size for side in (height, width)]
    side = round((table.shape[1] - 1) ** 0.5)
    if grid == [side, side]:
        return table
    patches = table[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2).float()
    patches = F.interpolate(patches, scale_factor=[(count + 0.1) / side for count in grid], mode="bicubic")
    return torch.cat([table[:, :1], patches.flatten(2).mT.to(table.dtype)], 1)
