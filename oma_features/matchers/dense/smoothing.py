"""Second stage: from each cell's best match to a smooth warp, by local affine maps through the trusted matches.

Positions here are in cells. The fit is built in, so the network has only to learn whom to trust, and how far away.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.matchers.dense.parts import Residual, as_map, as_tokens, convolution, squashed, take
from oma_features.zoo.layers import cell_centres

RADIUS = 2
KINSHIP = 12  # Features by which a cell prefers the matches on its own surface.
STIFFNESS = 0.3  # Pulls a local map towards the whole image's where its matches are bunched.
CUES = 14


class Peaks(NamedTuple):
    xy: Tensor  # (B, N, 2): the mean position of the likelihood in a window.
    cues: Tensor  # (B, N, 5): its spread, its mass and its highest value.


class Fit(NamedTuple):
    xy: Tensor  # (B, N, 2)
    affines: Tensor  # (B, N, 2, 2)


def peaks_near(likelihood: Tensor, centres: Tensor, columns: int) -> Peaks:
    """Sum up log-likelihoods (B, N, M), over a map of M cells, in a window around `centres` (B, N, 2)."""
    span = torch.arange(-RADIUS, RADIUS + 1, device=centres.device)
    cells = centres.round().long()[:, :, None] + torch.cartesian_prod(span, span)
    inside = cells.clamp(min=0).minimum(cells.new_tensor([columns, likelihood.shape[2] // columns]) - 1)
    values = likelihood.gather(2, inside[..., 1] * columns + inside[..., 0]).clamp(min=-30)
    values = values.masked_fill((cells != inside).any(-1), -30)
    offsets = cells - centres[:, :, None]
    weights = (values - offsets.square().sum(-1) / (2 * RADIUS**2)).softmax(-1)[..., None]
    mean = (weights * offsets).sum(2)
    with torch.no_grad():
        spread = (weights * products(offsets - mean[:, :, None])).sum(2)
        levels = torch.stack([values.logsumexp(-1), values.amax(-1)], -1)
    return Peaks(centres + mean, torch.cat([spread, squashed(levels) + 1], -1))


def products(xy: Tensor) -> Tensor:
    x, y = xy.unbind(-1)
    return torch.stack([x * x, x * y, y * y], -1)


class Smoother(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cues, self.body = convolution(CUES, width, gain=0.7), Residual(width)
        self.out = convolution(width, 2 + 2 * KINSHIP, 1, gain=0.1)

    def forward(self, state: Tensor, peaks: Peaks, doubts: Tensor, inside: Tensor) -> tuple[Tensor, Fit, Tensor]:
        """The new state, the fit, and the logit of each peak being right. `doubts` are four distances a cell."""
        places = cell_centres(state, 1).flatten(0, 1)
        shifts = F.pad(as_map(peaks.xy.detach() - places, state), (1, 0, 1, 0), mode="replicate")
        slopes = torch.cat([shifts.diff(dim=3)[:, :, 1:], shifts.diff(dim=2)[..., 1:]], 1)
        cues = torch.cat([peaks.cues, squashed(torch.cat([as_tokens(slopes), 2 * doubts], 2)), inside], 2)
        state = self.body(state + self.cues(as_map(cues, state)))
        trust, reach, own, others = as_tokens(self.out(state)).float().split([1, 1, KINSHIP, KINSHIP], 2)
        with torch.autocast(state.device.type, enabled=False):
            weights = 2 * F.logsigmoid(trust) + peaks.cues[..., 3:4] - 1e3 * (inside == 0)
            fit = fit_affines(places, peaks.xy, weights, torch.exp(-2 - 3.5 * (reach / 2).tanh()), own, others)
        return state, fit, trust[..., 0]


def fit_affines(places: Tensor, xy: Tensor, weights: Tensor, sharpness: Tensor, own: Tensor, others: Tensor) -> Fit:
    """For each cell, least squares over the best third of the matches, as one attention over their moments.

    Match j counts for cell i by exp(weights_j - sharpness_i |places_i - places_j|² + own_i · others_j).
    """
    middle = xy.detach().mean(1, keepdim=True)
    x = (places - places.mean(0)).expand_as(xy)
    rows = weights[..., 0].topk(max(1, len(places) // 3), sorted=False).indices
    sources, ends, weights = take(x, rows), take(xy - middle, rows), take(weights, rows)
    queries = torch.cat([own, 2 * sharpness * x, -sharpness, torch.ones_like(sharpness)], 2)
    keys = torch.cat([take(others, rows), sources, sources.square().sum(2, keepdim=True), weights], 2)
    moments = torch.cat([sources, ends, outer(sources, sources).flatten(2), outer(ends, sources).flatten(2)], 2)
    values = F.pad(moments, (0, keys.shape[2] - moments.shape[2]))  # The fused kernel wants one width.
    local = F.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None], scale=1.0)[:, 0, :, :12]
    identity = torch.eye(2, device=xy.device)
    overall = solve((weights.softmax(1).mT @ moments).detach(), identity, 3.0)
    affines = solve(local, overall, STIFFNESS)
    return Fit(middle + local[..., 2:4] + applied(affines, x - local[..., :2]), affines)


def solve(moments: Tensor, prior: Tensor, stiffness: float) -> Tensor:
    source, end, squares, mixed = moments.split([2, 2, 4, 4], -1)
    spread = squares.unflatten(-1, (2, 2)) - outer(source, source) + stiffness * torch.eye(2, device=moments.device)
    along = mixed.unflatten(-1, (2, 2)) - outer(end, source) + stiffness * prior
    return (along[..., None] * inverse(spread)[..., None, :, :]).sum(-2)


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :, None] * b[..., None, :]


def applied(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(-1)


def inverse(matrices: Tensor) -> Tensor:
    """Of 2×2 matrices. It stays bounded where a map collapses or mirrors."""
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    return (torch.stack([d, -b, -c, a], -1) / (a * d - b * c).clamp(min=0.05)[..., None]).unflatten(-1, (2, 2))
