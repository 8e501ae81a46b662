"""LANet: one keypoint for each 8×8 cell, described by a learned mix of the encoder's early maps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.zoo.checkpoints import Checkpoint, shipped, tuned
from oma_features.zoo.conversion import block_names, renamed
from oma_features.zoo.extractors import Extractor, Points
from oma_features.zoo.layers import ConvBlock, Encoder, OutputConv, PointConv, cell_centres, clamped, without_border

CITATION = "Wang et al., Rethinking Low-level Features for Interest Point Detection and Description, ACCV 2022"


@dataclass(frozen=True)
class Architecture:
    widths: tuple[int, ...]
    depths: tuple[int, ...] = (2, 2, 2, 2)
    head_width: int = 256
    descriptor_size: int = 256
    described_stages: tuple[int, ...] = (1, 2)  # Counted from 0.
    encoder_bias: bool = False
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.225, 0.225, 0.225)


ARCHITECTURES = {
    "base": Architecture((32, 64, 128, 256)),  # The authors' v0.
    "small": Architecture((8, 24, 48, 64), head_width=64, descriptor_size=128),
    # Descriptors also read the coarsest map, and so see three times as far.
    "small-wide": Architecture((8, 24, 48, 64), head_width=64, descriptor_size=128, described_stages=(1, 2, 3)),
    "vgg": Architecture(  # The authors' v1.
        (64, 128, 256, 512),
        depths=(2, 2, 3, 3),
        described_stages=(1, 2, 3),
        encoder_bias=True,
        mean=(0.485, 0.456, 0.406),
        deviation=(0.229, 0.224, 0.225),
    ),
}


def authors(version: str, architecture: str, sha256: str, *mirrors: str) -> Checkpoint:
    return Checkpoint(
        f"lanet.{version}",
        "the authors",
        "MIT",
        (f"https://github.com/wangch-g/lanet/raw/{{revision}}/checkpoints/PointModel_{version}.pth", *mirrors),
        revision="472dbe7879611f72e8c677a378dcaaa9ebc65e37",
        sha256=sha256,
        citation=CITATION,
        config={"architecture": architecture},
        **tuned(0.99, 0.5, 1.0),
    )


@dataclass
class Encoding:
    maps: list[Tensor]  # The stages that descriptors are read from, finest first.
    points: Tensor  # (B, rows, columns, 2)
    scores: Tensor  # (B, rows, columns)
    mixing: Tensor  # (B, rows, columns, maps)
    size: tuple[int, int]


class LANet(Extractor):
    """`architecture` is one of `ARCHITECTURES`. Keypoints within `suppression_px` of a better one are dropped."""

    family = "lanet"
    checkpoints = (
        shipped("lanet.oma", CITATION, architecture="base"),
        shipped("lanet.oma-small", CITATION, architecture="small-wide"),
        authors(
            "v0",
            "base",
            "17c1adfc8c22b044a9538019101bae0740a9d054c1b4fecd80b52d642272b9ff",
            "hf://Realcat/imcui_checkpoints/lanet/PointModel_v0.pth",
        ),
        authors("v1", "vgg", "e80e071345e9509f924a3f684af3ed4cd4b2b785d9550bae716a2421c4004c70"),
    )
    stride = 8

    def __init__(
        self,
        *,
        pretrained: bool = True,
        architecture: str = "base",
        suppression_px: float = 3.0,
        precision: str = "auto",
    ) -> None:
        if architecture not in ARCHITECTURES:
            raise InputError(f"LANet has no architecture {architecture!r}: give one of {', '.join(ARCHITECTURES)}")
        super().__init__(architecture=architecture, suppression_px=suppression_px, precision=precision)
        self.spec = spec = ARCHITECTURES[architecture]
        self.suppression_px = suppression_px
        self.stages = Encoder(3, spec.widths, spec.depths, bias=spec.encoder_bias)
        self.score_trunk = ConvBlock(spec.widths[-1], spec.head_width)
        self.score_out = OutputConv(spec.head_width, len(spec.described_stages) + 1)
        self.location_trunk = ConvBlock(spec.widths[-1], spec.head_width)
        self.location_out = OutputConv(spec.head_width, 3)  # x, y, and how far they reach
        self.describers = nn.ModuleList(
            PointConv(spec.widths[stage], spec.descriptor_size, dilation=2) for stage in spec.described_stages
        )
        if pretrained:
            self.load_default()

    def encode(self, images: Tensor) -> Encoding:
        height, width = images.shape[2:]
        mean, deviation = images.new_tensor([self.spec.mean, self.spec.deviation])[..., None, None]
        maps = self.stages((images - mean) / deviation)
        logits = self.score_out(self.score_trunk(maps[-1])).permute(0, 2, 3, 1)
        location = self.location_out(self.location_trunk(maps[-1])).permute(0, 2, 3, 1)

        cell = height / logits.shape[1]  # As the authors have it. It is 8 on padded images; on others, x drifts.
        offsets = (cell - 1) * location[..., :2].tanh() * location[..., 2:].sigmoid()
        points = clamped(cell_centres(maps[-1], cell) + offsets, (width, height))
        scores = without_border(logits[..., -1].sigmoid())
        described = [maps[stage - 1] for stage in self.spec.described_stages]
        return Encoding(described, points, scores, logits[..., :-1].softmax(-1), (width, height))

    def propose(self, encoding: Encoding) -> Points:
        return Points(encoding.points.flatten(1, 2), encoding.scores.flatten(1))

    def sample(self, encoding: Encoding, points: Points) -> Tensor:
        xy = points.xy
        owners = owning_cells(encoding, xy)[..., None].expand(-1, -1, len(encoding.maps))
        mixing = encoding.mixing.flatten(1, 2).gather(1, owners)
        # Scaled corner to corner but read as pixel centres: the authors' weights were made with this mismatch.
        relative = xy / (xy.new_tensor(encoding.size) - 1)
        reads = [
            describer(maps, relative * xy.new_tensor([maps.shape[3], maps.shape[2]]) - 0.5)
            for describer, maps in zip(self.describers, encoding.maps, strict=True)
        ]
        mixed = [read * mixing[..., i, None] for i, read in enumerate(reads)]
        return F.normalize(sum(mixed[1:], mixed[0]), dim=-1)

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        saved = {key.removeprefix("interestpoint_module."): v for key, v in content.get("model_state", content).items()}
        vgg = "encoder.0.weight" in saved
        names = V1_NAMES if vgg else V0_NAMES
        for kind in ("weight", "bias"):
            saved[f"loc_out.{kind}"] = torch.cat([saved[f"loc_out.{kind}"], saved.pop(f"shift_out.{kind}")])
        return {"architecture": "vgg" if vgg else "base"}, renamed(saved, names)


@torch.no_grad()
def owning_cells(encoding: Encoding, xy: Tensor) -> Tensor:
    """For each point (B, N, 2), the cell nearby whose own keypoint is closest: for LANet's keypoints, their own."""
    rows, columns = encoding.scores.shape[1:]
    around = torch.arange(-1, 2, device=xy.device)
    x, y = ((xy * rows / encoding.size[1]).long()[..., None] + around).unbind(2)
    cells = (y.clamp(0, rows - 1)[..., None] * columns + x.clamp(0, columns - 1)[..., None, :]).flatten(2)
    points = encoding.points.flatten(1, 2)[torch.arange(len(xy), device=xy.device)[:, None, None], cells]
    return cells.gather(2, (points - xy[:, :, None]).square().sum(-1).argmin(-1, keepdim=True))[..., 0]


V0_NAMES = {"score_out": "score_out", "loc_out": "location_out"} | block_names(
    {
        f"stages.{s}.{i}": (f"conv{s + 1}.conv.{3 * i}", f"conv{s + 1}.conv.{3 * i + 1}")
        for s in range(4)
        for i in (0, 1)
    }
    | {f"describers.{i}": (f"des_conv{i + 2}.conv", f"des_conv{i + 2}.bn") for i in range(2)}
    | {"score_trunk": ("score_conv", "score_norm"), "location_trunk": ("loc_conv", "loc_norm")}
)
V1_NAMES = {"score_head.3": "score_out", "loc_out": "location_out"} | block_names(
    {
        f"stages.{s}.{i}": (f"encoder.{n}", f"encoder.{n + 1}")
        for s, stage in enumerate([(0, 3), (7, 10), (14, 17, 20), (24, 27, 30)])
        for i, n in enumerate(stage)
    }
    | {f"describers.{i}": (f"des_out{i + 2}.conv", f"des_out{i + 2}.bn") for i in range(3)}
    | {"score_trunk": ("score_head.0", "score_head.1"), "location_trunk": ("loc_head.0", "loc_head.1")}
)
