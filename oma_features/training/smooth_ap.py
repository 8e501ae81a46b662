"""3DCorrEnhance's objective: a point's true match is to rank above every place that lies far from it."""

import torch
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.descriptors.dinov2 import DINOv2, Tokens
from oma_features.synthetic.objects import NOWHERE
from oma_features.training.data import PairBatch
from oma_features.training.objects import ObjectBatch
from oma_features.zoo.extractors import Points, grid_points

SCORED = (0.025, 0.05, 0.1, 0.2)  # The held-back score's thresholds, in sides of the view.


class SmoothAPObjective:
    """Two points are one if they are closer than `near`, and a wrong match if they are further apart than `far`.

    With `positives = "warps"`, each of `points` pixels is paired with its exact match, and distances are in sides of
    the partner view. With `"points"`, as published, both views' pixels are drawn independently, and distances are
    between their places on the object. A `patch_px` above 0 is how many of a view's pixels one patch spans in training,
    whatever the model's `grid`.
    """

    trains = DINOv2

    def __init__(
        self,
        positives: str = "warps",
        points: int = 256,
        near: float = 0.005,
        far: float = 0.1,
        temperature: float = 0.01,
        patch_px: int = 0,
    ) -> None:
        if positives not in ("warps", "points"):
            raise InputError(f'A recipe\'s positives are "warps" or "points", not {positives!r}')
        if not (0 < near < far and temperature > 0):
            raise InputError("A recipe's near and temperature are above 0, and its far is above its near")
        self.positives, self.points, self.patch_px = positives, points, patch_px
        self.near, self.far, self.temperature = near, far, temperature
        self.reads = PairBatch if positives == "warps" else ObjectBatch

    def encode(self, model: DINOv2, batch: PairBatch) -> Tokens:
        if not model.adapters:
            raise InputError(f"{model.checkpoint.name} has no adapters to train: give the recipe's model a rank")
        grid = max(1, max(batch.images.shape[2:]) // self.patch_px) if self.patch_px else None
        return model.encode(batch.images, grid)

    def losses(self, model: DINOv2, batch: PairBatch, step: int) -> dict[str, Tensor]:
        encoding = self.encode(model, batch)
        with torch.autocast(model.device.type, enabled=False):
            if self.positives == "points":
                assert isinstance(batch, ObjectBatch)
                xy, usable = drawn(batch.masks * (batch.points[:, :1] != NOWHERE), self.points)
                own, places = model.sample(encoding, Points(xy)), at_pixels(batch.points, xy)
                others, other_places = batch.partner(own), batch.partner(places)
                usable = usable & batch.partner(usable)
            else:
                xy, usable = drawn(batch.visible, self.points)
                matches, anywhere = at_pixels(batch.warps, xy), drawn(torch.ones_like(batch.masks), self.points)[0]
                there = torch.cat([matches, anywhere], 1)
                both = model.sample(encoding, Points(torch.cat([xy, batch.partner(there)], 1)))
                own, others = both[:, : self.points], batch.partner(both[:, self.points :])
                places, other_places = (each / max(encoding.size) for each in (matches, there))
            views = zip(own, others, places, other_places, strict=True)
            each = torch.stack([smooth_ap(*view, self.near, self.far, self.temperature) for view in views])
        return {"smooth_ap": (each * usable).sum() / usable.sum().clamp(min=1)}

    def score(self, model: DINOv2, batch: PairBatch) -> float:
        """PCDP: the share of covisible pixels whose nearest descriptor is near their match, over four thresholds."""
        encoding = self.encode(model, batch)
        side = max(encoding.size)
        xy = torch.from_numpy(grid_points(encoding.size, side / 48)).to(model.device).flatten(0, 1).round()
        xy = xy.expand(len(batch.images), -1, -1)
        descriptors, queries = model.sample(encoding, Points(xy)), xy[:, ::5]
        nearest = (descriptors[:, ::5] @ batch.partner(descriptors).mT).argmax(-1)
        errors = (xy[0, nearest] - at_pixels(batch.warps, queries)).norm(dim=-1, keepdim=True) / side
        right, shown = (errors < errors.new_tensor(SCORED)).float(), at_pixels(batch.visible, queries)
        return float(((right * shown).sum(1) / shown.sum(1).clamp(min=1)).mean())


def smooth_ap(
    descriptors0: Tensor,
    descriptors1: Tensor,
    places0: Tensor,
    places1: Tensor,
    near: float = 0.005,
    far: float = 0.1,
    temperature: float = 0.01,
) -> Tensor:
    """1 minus the smoothed precision of unit descriptors (N, D) among others (M, D); 0 if no two places are near."""

    def above(difference: Tensor) -> Tensor:
        return torch.sigmoid((difference / temperature).clamp(-50, 50))

    distances = torch.cdist(places0, places1, compute_mode="donot_use_mm_for_euclid_dist")
    rows, columns = (distances < near).nonzero().T
    similarities, wrong = (descriptors0 @ descriptors1.T).index_select(0, rows), distances[rows] > far
    positive = similarities.gather(1, columns[:, None])
    # As published: once against a perfect match, and once against the positive itself.
    halves = (1 + above(positive - 1), similarities - 1), (1 + above(1 - positive), similarities - positive)
    precision = torch.cat([rank / (rank + (above(lead) * wrong).sum(1, keepdim=True)) for rank, lead in halves])
    return (1 - precision).sum() / max(1, len(precision))


def drawn(allowed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Random pixels (B, count, 2) of those that maps (B, 1, H, W) allow, and whether each map allows any."""
    weights = allowed.flatten(1)
    usable = weights.any(1)
    index = torch.multinomial(weights + ~usable[:, None], count, replacement=True)
    return torch.stack([index % allowed.shape[3], index // allowed.shape[3]], -1).float(), usable


def at_pixels(maps: Tensor, xy: Tensor) -> Tensor:
    """Maps (B, C, H, W) at whole pixels (B, N, 2) -> (B, N, C)."""
    x, y = xy.long().unbind(-1)
    return maps[torch.arange(len(maps), device=maps.device)[:, None], :, y, x]
