"""A cue for the third stage: where each match would lie if the whole scene were rigid.

It is only a cue. The network also trains on pairs with two motions, and learns when to ignore it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

UNIT_PX = 100.0
ROBUST_SCALES_PX = (3.0, 1.0, 1.0)
FLATNESS = 1e-5  # Of the geometries that fit equally well, as for a plane, those with parallel lines win.


def epipolar_gaps(
    places: Sequence[Tensor], ends: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Fit one fundamental matrix to the matches (B, N, 2) of both directions, by reweighted least squares.

    For each direction: the ends' signed distances (B, N, 1) from their lines, the lines' normals, and the share of
    the weight that lies near its line.
    """
    first, second = (centred(torch.cat(each, 1)) for each in ((places[0], ends[1]), (ends[0], places[1])))
    rows, given = (second[..., :, None] * first[..., None, :]).flatten(2), torch.cat(list(weights), 1)
    current, penalty = given, FLATNESS * torch.tensor([1, 1, 0, 1, 1, 0, 0, 0, 0], dtype=torch.float64).diag()
    for scale in ROBUST_SCALES_PX:
        scaled = (rows * (current / (current.sum(1, keepdim=True) + 1e-6)).sqrt()).cpu().double().nan_to_num()
        matrix = torch.linalg.eigh(scaled.mT @ scaled + penalty)[1][..., 0].view(-1, 3, 3).to(rows)
        count = places[0].shape[1]
        lines = torch.cat([first[:, :count] @ matrix.mT, second[:, count:] @ matrix], 1)[..., :2]
        lengths = lines.norm(dim=2, keepdim=True) + 1e-3
        gaps = UNIT_PX * (rows @ matrix.view(-1, 9, 1)) / lengths
        current = given / (1 + (gaps / scale) ** 2)
    share = (current.sum(1, keepdim=True) / (given.sum(1, keepdim=True) + 1e-6)).expand_as(gaps)
    return list(zip(*(each.tensor_split([count], 1) for each in (gaps, lines / lengths, share)), strict=True))


def centred(xy: Tensor) -> Tensor:
    return F.pad((xy - xy.mean(1, keepdim=True)) / UNIT_PX, (0, 1), value=1.0)
