"""What dense matchers are trained towards."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from oma_features.matchers.dense.model import CELL, MaskedDenseMatcher
from oma_features.training.data import PairBatch
from oma_features.zoo.dense import DenseMatcher, Warp

CLOSE_PX, EXACT_PX = 2.0, 0.7


class MaskedFlowObjective:
    """OMa's fine-tuning, for any dense matcher: the endpoint error where the partner shows the object, and the
    cross-entropy of the covisibility everywhere."""

    trains: type[DenseMatcher] = DenseMatcher
    reads = PairBatch

    def losses(self, model: Any, batch: PairBatch, step: int) -> dict[str, Tensor]:
        xy, logits = both_ways(model, batch)
        truth, shown, _ = shrunk_truth(batch, xy)
        error = (distance(xy, truth) * shown).sum() / shown.sum().clamp(min=1)
        known = F.interpolate(batch.labelled(), xy.shape[2:], mode="bilinear")
        surprises = cross_entropy(logits[:, :1], shown) * known
        return {"flow": error, "covisibility": surprises.sum() / known.sum().clamp(min=1)}

    def score(self, model: DenseMatcher, batch: PairBatch) -> float:
        """The F-score of the certain pixels, as a guess at those that both views show, each right within 2 px."""
        with model.autocast():
            xy, logits = both_ways(model, batch)
        truth, shown, inside = shrunk_truth(batch, xy)
        certain = inside * (logits[:, :1] > 0)
        right = certain * shown * (distance(xy, truth) < CLOSE_PX)
        return float((2 * right.sum((1, 2, 3)) / (certain + shown).sum((1, 2, 3)).clamp(min=1)).mean())


class DenseObjective(MaskedFlowObjective):
    """Supervises each stage of a `MaskedDenseMatcher`, and makes its certainty the chance of being within 2 px."""

    trains = MaskedDenseMatcher

    def losses(self, model: MaskedDenseMatcher, batch: PairBatch, step: int) -> dict[str, Tensor]:
        sides = [model.encode(*each) for each in zip(batch.images.chunk(2), batch.masks.chunk(2), strict=True)]
        drafts = model.draft(sides)
        warps = model.start(drafts)
        if step % 2:  # Later rounds learn too, for a third of the price.
            with torch.no_grad():
                warps = model.correct(sides, drafts, warps)
        xy, logits = (torch.cat(each) for each in zip(*model.correct(sides, drafts, warps), strict=True))

        truth, shown, inside = shrunk_truth(batch, drafts[0].state)
        losses = {"search": mean(surprise(torch.cat([draft.likelihood for draft in drafts]), truth), shown)}
        for name in ("peaks", "trusts", "warps"):
            losses[name] = truth.new_zeros(())
        for i in range(len(drafts[0].warps)):
            peaks, trusts, smooth = (
                torch.cat([getattr(d, name)[i] for d in drafts]) for name in ("peaks", "trusts", "warps")
            )
            errors = distance(peaks, truth)
            losses["peaks"] = losses["peaks"] + 0.25 * mean(torch.log1p(errors / 4), shown)
            losses["trusts"] = losses["trusts"] + 0.5 * mean(cross_entropy(trusts, shown * (errors < CELL / 2)), inside)
            losses["warps"] = losses["warps"] + mean(torch.log1p(distance(smooth, truth) / 3), shown)

        truth, shown, inside = shrunk_truth(batch, xy)
        errors = distance(xy, truth)
        outcomes = shown * torch.cat([errors < CLOSE_PX, errors < EXACT_PX, torch.ones_like(errors)], 1)
        losses["flow"] = 3 * mean(torch.log1p(errors / 0.7), shown)
        losses["certainty"] = mean(cross_entropy(logits, outcomes), inside)
        return losses


def both_ways(model: DenseMatcher, batch: PairBatch) -> Warp:
    return Warp(*(torch.cat(each) for each in zip(*model(*batch.images.chunk(2), *batch.masks.chunk(2)), strict=True)))


def shrunk_truth(batch: PairBatch, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At the middles of a map's cells: the true warp, whether the partner shows them, and the mask."""
    warps, visible, masks = (
        F.interpolate(each, like.shape[2:], mode="bilinear")
        for each in (batch.warps, batch.visible, batch.masks * batch.labelled())
    )
    inside = (masks > 0.7).float()
    return warps, inside * (visible > 0.99), inside


def surprise(likelihood: Tensor, truth: Tensor) -> Tensor:
    """The cross-entropy towards the four cells around each true match, weighted so that their mean is the match."""
    rows, columns = truth.shape[2:]
    last = truth.new_tensor([columns - 1, rows - 1])
    xy = ((truth.flatten(2).mT - (CELL - 1) / 2) / CELL).clamp(min=0).minimum(last - 1e-3)
    corners = xy.floor()[:, :, None] + xy.new_tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
    values = likelihood.gather(2, (corners[..., 1] * columns + corners[..., 0]).long())
    weights = (1 - (corners - xy[:, :, None]).abs()).prod(-1) * (values > -80)  # Cells off the mask cannot win.
    return -(weights * values).sum(2).view(-1, 1, rows, columns)


def distance(xy: Tensor, truth: Tensor) -> Tensor:
    return ((xy - truth).square().sum(1, keepdim=True) + 1e-3).sqrt()


def cross_entropy(logits: Tensor, truth: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, truth, reduction="none")


def mean(values: Tensor, weights: Tensor) -> Tensor:
    """Each view counts about the same, whatever its object's size, unless it has hardly a cell."""
    return ((values * weights).sum((1, 2, 3)) / (weights.sum((1, 2, 3)) + 0.1 * weights[0].numel())).mean()
