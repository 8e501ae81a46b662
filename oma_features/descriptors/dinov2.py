"""A vision transformer's patch tokens as descriptors, plain or with 3DCorrEnhance's adapters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.core.errors import InputError, WeightsError
from oma_features.core.files import PathLike
from oma_features.zoo.backbones import BACKBONES, DINOV2, SIZES, STOCK, Backbone
from oma_features.zoo.checkpoints import Checkpoint, shipped
from oma_features.zoo.extractors import Descriptor, Points
from oma_features.zoo.layers import clamped, read_points
from oma_features.zoo.serialization import WeightFile

CITATION = "You et al., Multiview Equivariance Improves 3D Correspondence Understanding, ICLR 2025"
ADAPTED = 8  # Projections: the query and the value of the last four blocks.
AUTHORS_GRID = 80
OWN = shipped("dinov2.oma", CITATION, backbone="small", rank=16)


class Tokens(NamedTuple):
    maps: Tensor  # (B, D, rows, columns), not normalised.
    size: tuple[int, int]  # The width and height of the images that they span.


class LowRank(nn.Module):
    """LoRA, at a scale of 1. It adds nothing until it is trained."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def add_to(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))


class DINOv2(Descriptor):
    """Every image is resized to `grid` patches along its long side, and descriptors are read between the patches.

    A `rank` above 0 adds LoRA adapters and a 3×3 convolution. Only those train and are saved. By default the small
    backbone has our adapters, and the others are plain.
    `pretrained="backbone"` loads the backbone alone, and starts them where they change nothing.
    """

    family = "dinov2"
    checkpoints = (
        OWN,
        *STOCK.values(),
        *(
            Checkpoint(
                f"dinov2.3dcorr-{key}",
                "the authors",
                "not stated",
                (f"hf://qq456cvb/3DCorrEnhance/dinov2_{key.replace('-', '_')}.ckpt",),
                citation=CITATION,
                config={"backbone": key, "rank": 4, "grid": AUTHORS_GRID},
            )
            for key in DINOV2
        ),
    )

    def __init__(
        self,
        *,
        pretrained: bool | Literal["backbone"] = True,
        backbone: PathLike = "small",
        rank: int | None = None,
        grid: int = 40,
        precision: str = "auto",
        weights: PathLike | None = None,
    ) -> None:
        source = published(backbone) or str(Path(backbone).expanduser().resolve())
        if rank is None:
            rank = OWN.config["rank"] if source == OWN.config["backbone"] else 0
        if not (isinstance(grid, int) and isinstance(rank, int) and grid >= 1 and rank >= 0):
            raise InputError(f"grid is a whole number from 1 and rank one from 0, not {grid!r} and {rank!r}")
        super().__init__(backbone=source, rank=rank, grid=grid, precision=precision)
        self.backbone = Backbone(source, bool(pretrained), weights)
        self.foundation = self.backbone.digest
        width, projections = self.backbone.width, self.backbone.queries_and_values()[-ADAPTED:] if rank else []
        self.adapters = nn.ModuleList()
        for projection in projections:
            self.adapters.append(adapter := LowRank(width, rank))
            projection.register_forward_hook(adapter.add_to)
        self.head = passing_convolution(width) if rank else nn.Identity()
        if pretrained is True and rank:
            self.load_default(weights)
        elif pretrained is True:
            self.adopt(self.backbone.record, {})

    def encode(self, images: Tensor, grid: int | None = None) -> Tokens:
        """Training may choose another `grid` than the model's own."""
        height, width = images.shape[2:]
        cells = [max(1, side * (grid or self.config["grid"]) // max(height, width)) for side in (height, width)]
        resized = F.interpolate(images, [n * self.backbone.patch for n in cells], mode="bilinear", antialias=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16):
            return Tokens(self.head(self.backbone(resized)).float(), (width, height))

    def sample(self, encoding: Tokens, points: Points) -> Tensor:
        cells = encoding.maps.shape[:1:-1]
        xy = (points.xy + 0.5) * points.xy.new_tensor(cells) / points.xy.new_tensor(encoding.size) - 0.5
        return F.normalize(read_points(encoding.maps, clamped(xy, cells)), dim=-1)

    @classmethod
    def from_pretrained(cls, source: PathLike, *, weights: PathLike | None = None, **options: Any) -> Self:
        """As for every model. A backbone's Hub id, or its folder as transformers saves it, gives the plain backbone."""
        if ("/" in str(source) and published(source)) or Path(source, "config.json").expanduser().is_file():
            source, options = "stock", {"backbone": source} | options
        return super().from_pretrained(source, weights=weights, **options)

    @classmethod
    def blank(cls, config: Mapping[str, Any], weights: PathLike | None) -> Self:
        return cls(**config, pretrained="backbone", weights=weights)

    @classmethod
    def read(cls, checkpoint: Checkpoint, weights: PathLike | None = None) -> WeightFile:
        if checkpoint in STOCK.values():  # The backbone reads that file, and there is nothing beside it.
            return WeightFile(Path(checkpoint.filename), {}, cls.family, checkpoint)
        return super().read(checkpoint, weights)

    @classmethod
    def files(cls, name: str, beside: Sequence[str] = ()) -> list[Checkpoint]:
        own = super().files(name)
        return own + [STOCK[each.config["backbone"]] for each in own if each.config["rank"]]

    @classmethod
    def interpret(cls, file: WeightFile) -> tuple[Checkpoint, Mapping[str, Tensor]]:
        checkpoint, state = super().interpret(file)
        # Of an authors' file, only the name says which backbone of that width it is for.
        words = set() if file.checkpoint else set(re.split(r"[\W_]", file.path.stem.lower()))
        if words & {"clip", "mae", "deit"}:
            raise WeightsError(f"{file.path} is for one of timm's backbones: only the authors' DINOv2 files load")
        if "reg" in words:
            config = {**checkpoint.config, "backbone": f"reg-{checkpoint.config['backbone']}"}
            checkpoint = replace(checkpoint, config=config)
        return checkpoint, state

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        state = {f"head.{name}": tensor for name, tensor in content["state_dict"]["refine_conv"].items()}
        for ours, theirs in (("down", "a"), ("up", "b")):
            state |= {f"adapters.{i}.{ours}.weight": content[f"w_{theirs}_{i:03}"] for i in range(ADAPTED)}
        rank, width = content["w_a_000"].shape
        size = {known: size for size, (known, _) in SIZES.items()}[width]
        return {"backbone": size, "rank": rank, "grid": AUTHORS_GRID}, state

    def adopt(self, checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> Self:
        return super().adopt(checkpoint if state else self.backbone.record, state)


def published(backbone: PathLike) -> str | None:
    """The key in `BACKBONES` for a key or a Hub id."""
    return next((key for key, known in BACKBONES.items() if backbone in (key, known.repo)), None)


def passing_convolution(width: int) -> nn.Conv2d:
    conv = nn.Conv2d(width, width, 3, padding=1)
    assert conv.bias is not None
    nn.init.dirac_(conv.weight)
    nn.init.zeros_(conv.bias)
    return conv
