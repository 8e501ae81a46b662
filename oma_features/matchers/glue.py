"""A small LightGlue for our own extractors, with neighbourhood consensus built in.

True matches have matching neighbours. Attention would have to learn that, and here it is counted instead:
match probabilities are pooled over pairs of neighbourhoods, and a tiny network turns the counts into a prior.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.core.devices import has_bfloat16
from oma_features.core.types import Features
from oma_features.matchers.lightglue import CITATION
from oma_features.zoo.backbones import attend
from oma_features.zoo.checkpoints import Checkpoint, shipped
from oma_features.zoo.matchers import TrainedMatcher

PER_ANCHOR, MAX_ANCHORS = 8, 512  # Keypoints to a neighbourhood, and the most neighbourhoods.
MAX_KEYPOINTS = 8192  # The best of each image take part. Memory grows with their product, to 2 GB.
FLOOR = 0.02  # Of a count, so that its logarithm stays finite.


def record(name: str, extractor: str, descriptor_size: int, weights_hash: str) -> Checkpoint:
    return shipped(f"glue.{name}", CITATION, descriptor_size=descriptor_size, fits=[extractor], fits_hash=weights_hash)


class Estimate(NamedTuple):
    pairing: Tensor  # (B, M, N): the chance that two keypoints match, if both have a match
    matchable0: Tensor  # (B, M) logits
    matchable1: Tensor  # (B, N)


class GlueMatcher(TrainedMatcher):
    """Scores are probabilities above `threshold`. `precision` "auto" is bfloat16 where a CPU has it."""

    family = "glue"
    checkpoints = (
        record("oma-small", "lanet.oma-small", 128, "b46a134ccb40e7999d5447e088ac6bc52188c6893b745cd3bed84d3c5aac2ead"),
        record("oma", "lanet.oma", 256, "d6a4234b7cb4c39eaf00511f255ebd597651facfebea78d76c44b16395b1fdec"),
        record("oma-kp2d", "kp2d.oma", 256, "44f78052412db94a5a53b4e8dce8e1ed8f650567836610d2c29931163040f4bc"),
    )

    def __init__(
        self,
        *,
        pretrained: bool = True,
        descriptor_size: int | None = None,
        fits: Sequence[str] | None = None,
        fits_hash: str = "",
        width: int = 64,
        layers: int = 2,
        threshold: float = 0.01,
        precision: str = "auto",
    ) -> None:
        from kornia.feature import lightglue

        self.check_precision(precision)
        design = {"fits_hash": fits_hash, "width": width, "layers": layers}
        super().__init__(descriptor_size, fits, {"threshold": threshold, "precision": precision}, **design)
        if descriptor_size is None:
            return
        self.embed = nn.Linear(descriptor_size, width)
        self.positions = lightglue.LearnableFourierPositionalEncoding(2, width, gamma=0.3)
        self.transformers = nn.ModuleList(lightglue.TransformerLayer(width, 1) for _ in range(layers))
        self.hints = nn.ModuleList(nn.Linear(3, width) for _ in range(layers + 1))
        self.priors = nn.ModuleList(Consensus() for _ in range(layers + 1))
        self.heads = nn.ModuleList(nn.Linear(width, width + 1) for _ in range(layers + 1))
        self.sharpness = nn.Parameter(torch.full((layers + 2,), 25.0).log())
        for module in list(self.modules()):
            if isinstance(module, lightglue.SelfBlock | lightglue.CrossBlock):
                module.inner_attn = Attention()  # type: ignore[assignment]
        if pretrained:
            self.load_default()

    def estimates(self, xy: Sequence[Tensor], descriptors: Sequence[Tensor]) -> Iterator[Estimate]:
        """Ever better ones, for two images' points (B, N, 2) from `centred` and their descriptors (B, N, D)."""
        states, encodings = [self.embed(each) for each in descriptors], [self.positions(each) for each in xy]
        members = [neighbourhoods(each) for each in xy]
        pairing = dual_softmax(descriptors[0] * self.sharpness[0].exp() @ descriptors[1].mT)
        for step, (hint, prior, head) in enumerate(zip(self.hints, self.priors, self.heads, strict=True)):
            near = pairing @ members[1], (members[0].mT @ pairing).mT  # Each keypoint's mass in the other's regions.
            counts = members[0].mT @ near[0]
            for side, support in enumerate((members[0] @ counts, members[1] @ counts.mT)):
                cues = [near[side].sum(2), (near[side] * support).sum(2), support.amax(2)]
                states[side] = states[side] + hint((torch.stack(cues, 2).float() + FLOOR).log() / 2)
            if step < len(self.transformers):
                states = list(self.transformers[step](*states, *encodings))
            first, second = (head(each) for each in states)
            bias = members[0] @ prior(counts, *members)
            queries = [descriptors[0] * self.sharpness[step + 1].exp(), first[..., 1:] / 16, bias]
            pairing = dual_softmax(
                torch.cat(queries, 2) @ torch.cat([descriptors[1], second[..., 1:], members[1]], 2).mT
            )
            yield Estimate(pairing, first[..., 0].float(), second[..., 0].float())

    def best(self, xy: Sequence[Tensor], descriptors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`assign` on plain tensors, without a batch axis."""
        estimates = self.estimates([each[None] for each in xy], [each[None] for each in descriptors])
        pairing, matchable0, matchable1 = deque(estimates, maxlen=1).pop()
        chances, columns = pairing[0].max(1)
        scores = chances.float() * matchable0[0].sigmoid() * matchable1[0].sigmoid()[columns]
        # Where rounding makes two rows tie for a column, the first keeps it.
        rows = torch.arange(columns.shape[0], device=columns.device)
        claims = rows.where((chances >= pairing[0].amax(0)[columns]) & (scores > self.config["threshold"]), 2**30)
        winners = torch.full_like(matchable1[0], 2**30, dtype=torch.long).scatter_reduce(0, columns, claims, "amin")
        rows = (winners[columns] == rows).nonzero()[:, 0]
        return torch.stack([rows, columns[rows]], 1), scores[rows]

    def assign(self, features0: Features, features1: Features) -> tuple[Tensor, Tensor]:
        both = features0[:MAX_KEYPOINTS], features1[:MAX_KEYPOINTS]
        quick = self.config["precision"] == "auto" and self.device.type == "cpu"
        xy = [centred(each.keypoints.float(), torch.tensor(each.image_size, device=self.device)) for each in both]
        with torch.autocast("cpu", torch.bfloat16, enabled=quick and has_bfloat16(self.device)):
            return self.best(xy, [each.descriptors.float() for each in both])


class Consensus(nn.Module):
    """From the matches counted between neighbourhoods (B, G, H), a logit for every match between them."""

    def __init__(self) -> None:
        super().__init__()
        self.direct = nn.Parameter(torch.tensor([0.7, 0.5, 0.0, 0.0, 0.0, 0.0]))
        self.mix = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1, bias=False))

    def forward(self, counts: Tensor, members0: Tensor, members1: Tensor) -> Tensor:
        spread0, spread1 = (F.normalize(each.mT @ each, p=1, dim=2) for each in (members0, members1))
        wide = 2 * spread0 @ counts @ spread1.mT
        wider = 4 * (spread0 @ spread0) @ wide @ (spread1 @ spread1).mT
        rivals = wider.amax(2, keepdim=True) + wider.amax(1, keepdim=True)
        own = counts.amax(2, keepdim=True), counts.amax(1, keepdim=True)
        cues = (torch.stack(torch.broadcast_tensors(counts, wide, wider, rivals, *own), 3) + FLOOR).log()
        return cues @ self.direct + self.mix(cues)[..., 0]


class Attention(nn.Module):
    """In place of kornia's, which is slow in bfloat16 on a CPU."""

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: None = None) -> Tensor:
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        return attend(self, queries, keys, values, scaling=queries.shape[3] ** -0.5)[0].transpose(1, 2)


def centred(xy: Tensor, size: Tensor) -> Tensor:
    """Pixels of an image of this width and height, scaled to within ±1."""
    return (2 * xy + 1 - size) / size.max()


def neighbourhoods(xy: Tensor) -> Tensor:
    """(B, N, G): each keypoint's shares in the neighbourhoods of every few keypoints, small where those are dense."""
    anchors = xy[:, torch.arange(0, torch.sym_min(xy.shape[1], PER_ANCHOR * MAX_ANCHORS), PER_ANCHOR)]
    squares = (xy[..., :1] - anchors[:, None, :, 0]).square() + (xy[..., 1:] - anchors[:, None, :, 1]).square()
    reach = F.pad(squares, (0, 4), value=8.0).topk(4, largest=False).values[..., 3:] + 1e-6
    return (-2 * squares / reach).clamp(min=-30).softmax(2)


def dual_softmax(logits: Tensor) -> Tensor:
    return logits.softmax(2) * logits.softmax(1)
