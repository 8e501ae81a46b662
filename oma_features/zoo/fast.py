"""Fast inference for every convolutional model: a copy with BatchNorm folded in, channels last, and bfloat16."""

import copy
from threading import Lock
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from oma_features.core.devices import has_bfloat16
from oma_features.core.errors import InputError
from oma_features.zoo.layers import ConvBlock, Encoder, ExactBlock, PointConv
from oma_features.zoo.model import Model

PRECISIONS = ("auto", "float32", "bfloat16")
STRIP_PIXELS = 2**16

# Kept beside the models, not in them, so that copying, pickling or saving a model never sees its fused copy.
_copies: WeakKeyDictionary[nn.Module, tuple[object, Any]] = WeakKeyDictionary()
_hashes: WeakKeyDictionary[nn.Module, tuple[object, str]] = WeakKeyDictionary()
_lock = Lock()


class Accelerated(Model):
    """A model whose `detect`, `describe` and `extract` run on a fused copy of itself, always as in eval mode.

    Its `precision` argument is "float32", "bfloat16" or "auto": bfloat16 on a CPU that has it in hardware.
    """

    origin: tuple[str] | None = None

    def __init__(self, **config: Any) -> None:
        if config.get("precision", "auto") not in PRECISIONS:
            raise InputError(f"Unknown precision {config['precision']!r}: give one of {', '.join(PRECISIONS)}")
        super().__init__(**config)
        self.register_load_state_dict_post_hook(forget)

    @property
    def compute_dtype(self) -> torch.dtype:
        precision = self.config.get("precision", "auto")
        native = precision == "auto" and uses_bfloat16(self.device)
        return torch.bfloat16 if native or precision == "bfloat16" else torch.float32

    def weights_hash(self) -> str:
        """Of the weights alone, at any precision and with any settings. A fused copy has that of its original."""
        if self.origin:
            return self.origin[0]
        stamp, known = stamp_of(list(self.modules())), _hashes.get(self)
        if known is None or known[0] != stamp:
            known = _hashes[self] = stamp, self.hash_with(self.foundation or self.family)
        return known[1]

    def accelerated(self) -> Self:
        """The fused copy, made anew whenever the weights or settings have changed."""
        parts = list(self.modules())
        if not any(isinstance(part, ConvBlock) for part in parts) and not self.training:
            return self
        state = (stamp_of(parts), self.checkpoint, [part.settings for part in parts if isinstance(part, Model)])
        with _lock, torch.no_grad():
            if self not in _copies or _copies[self][0] != state:
                twin = copy.deepcopy(self).float().eval()
                for part in twin.modules():
                    if isinstance(part, Accelerated):
                        part.origin = (part.weights_hash(),)
                _copies[self] = state, fuse(twin, self.compute_dtype)
            return _copies[self][1]

    def for_batch(self, images: Tensor) -> Self:
        """The fused copy for plain inference. Gradients, hooks, autocast and compilers need the model itself."""
        watched = any(part.training or part._forward_hooks or part._forward_pre_hooks for part in self.modules())
        recorded = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
        cast = images.dtype != torch.float32 or torch.is_autocast_enabled(images.device.type)
        return self if watched or recorded or cast else self.accelerated()

    def train(self, mode: bool = True) -> Self:
        forget(self)
        return super().train(mode)


def stamp_of(parts: list[nn.Module]) -> object:
    """Changes with the weights, and is far quicker than their hash."""
    tensors = [t for part in parts for t in (*part._parameters.values(), *part._buffers.values()) if t is not None]
    versions = [(t.data_ptr(), t.device, None if t.is_inference() else t._version) for t in tensors]
    sums = [t.detach().sum(dtype=torch.float32) for t in tensors if t.ndim and t.numel()]  # `.data` has no version.
    return versions, torch.stack(sums).tolist() if sums else []


def uses_bfloat16(device: torch.device) -> bool:
    """What the precision "auto" comes to."""
    return device.type == "cpu" and has_bfloat16(device)


def in_float32(model: Model) -> Model:
    """A copy in which "auto" is "float32", and so the same on every machine."""
    model = copy.deepcopy(model)
    for part in model.modules():
        unset = "auto" if isinstance(part, Accelerated) else None
        if isinstance(part, Model) and part.config.get("precision", unset) == "auto":
            part.config = part.config | {"precision": "float32"}
            vars(part).get("chosen", {}).clear()  # A matcher's loaded checkpoints.
    return model


def forget(model: nn.Module, *_: object) -> None:
    _copies.pop(model, None)
    _hashes.pop(model, None)


def fuse(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Replace, in place, the layers of `layers.py`. Others stay as they are, in float32."""
    if isinstance(module, ConvBlock):
        return FusedBlock(module, torch.float32 if isinstance(module, ExactBlock) else dtype)
    if isinstance(module, Encoder):
        return FusedEncoder(fuse(stage, dtype) for stage in module)
    if isinstance(module, PointConv):
        module.conv.weight.data = module.conv.weight.to(dtype=dtype, memory_format=torch.channels_last)
        return module
    for name, child in module.named_children():
        setattr(module, name, fuse(child, child.compute_dtype if isinstance(child, Accelerated) else dtype))
    return module


class FusedBlock(nn.Module):
    def __init__(self, block: ConvBlock, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv, self.activation, self.norm = block.conv, block.activation, block.norm
        if isinstance(block.norm, nn.BatchNorm2d) and not block.norm_last:
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(block.conv, block.norm), nn.Identity()
        self.conv.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(self.activation(self.conv(maps.to(self.conv.weight.dtype))))


class FusedEncoder(nn.ModuleList):
    def forward(self, images: Tensor) -> list[Tensor]:
        first, second, *others = self
        maps = [second(in_strips(first, images) if images.device.type == "cpu" else pool(first(images)))]
        for stage in others:
            maps.append(stage(pool(maps[-1])))
        return maps


def in_strips(stage: nn.Module, images: Tensor) -> Tensor:
    """`pool(stage(images))`. Whole maps at full size would miss the cache, and need fresh pages from the system."""
    margin = sum(isinstance(part, FusedBlock) for part in stage.children())
    rows = 2 * max(8, STRIP_PIXELS // (2 * len(images) * images.shape[3]))
    strips = []
    for top in range(0, images.shape[2] - 1, rows):
        above = min(top, margin)
        strips.append(pool(stage(images[:, :, top - above : top + rows + margin])[:, :, above : above + rows]))
    return torch.cat(strips, 2)


def pool(maps: Tensor) -> Tensor:
    """`max_pool2d` also records where each maximum was, which takes most of its time on a CPU."""
    rows = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
