"""Third stage: draw the other image onto this one by the warp, and correct the warp by what still differs.

The drawn image has this one's scale, roll and slant, so that small filters see the same in both.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.matchers.dense.parts import Residual, convolution, halving

TILE = 4
CUES = 15


class Details(nn.Module):
    """Features at a half and a quarter of the size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = halving(4, width // 2), halving(width // 2, width)
        self.fine, self.broad = convolution(width // 2, 16, 1), convolution(width, 32, 1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden map at a quarter of the size, and the two maps to correlate, channels last."""
        half = self.first(pixels)
        quarter = self.second(half)
        fine, broad = (maps.permute(0, 2, 3, 1) for maps in (self.fine(half), self.broad(quarter)))
        return quarter, F.layer_norm(fine, fine.shape[3:]), F.layer_norm(broad, broad.shape[3:])


def correlate(own: Tensor, other: Tensor, radius: int) -> Tensor:
    """Mean products (B, H, W, (2 radius + 1)²) of each pixel (B, H, W, C) with the other map's around it.

    One small matrix product a tile is several times as fast as one pass over the maps for each offset.
    """
    batch, height, width, channels = own.shape
    side, device = TILE + 2 * radius, own.device

    def windows(rows: int, columns: int, size: int, step: int) -> Tensor:
        places = torch.arange(rows * columns, device=device).view(rows, columns)
        return places.unfold(0, size, step).unfold(1, size, step).flatten(0, 1).flatten(1)

    tiles = own.reshape(batch, height // TILE, TILE, width // TILE, TILE, channels).transpose(2, 3)
    padded = F.pad(other, (0, 0, radius, radius, radius, radius))
    starts = torch.arange(batch, device=device)[:, None, None] * padded[0, ..., 0].numel()
    rows = starts + windows(height + 2 * radius, width + 2 * radius, side, TILE)
    around = padded.view(-1, channels).index_select(0, rows.flatten())
    products = tiles.reshape(-1, TILE**2, channels) @ around.view(-1, side**2, channels).mT
    wanted = products.gather(2, windows(side, side, 2 * radius + 1, 1).expand(len(products), -1, -1))
    return wanted.view(*tiles.shape[:5], -1).transpose(2, 3).reshape(batch, height, width, -1) / channels


class Corrector(nn.Module):
    """A small U-Net on cells of 4 pixels."""

    def __init__(self, width: int, wide: int) -> None:
        super().__init__()
        self.evidence = convolution(25 + 4 * 9 + CUES + 2 * width, width, 1)
        self.top, self.middle, self.bottom = Residual(width), Residual(wide), Residual(wide)
        self.down, self.further = convolution(width, wide, 2, 2, 0.7), convolution(wide, wide, 2, 2, 0.7)
        self.back, self.up = convolution(wide, wide, gain=0.7), convolution(wide, width, 1, gain=0.7)
        self.last, self.out = convolution(width, width, gain=0.7), convolution(width, 5, gain=0.03)

    def forward(self, own: tuple[Tensor, ...], drawn: tuple[Tensor, ...], cues: Tensor, state: Tensor) -> Tensor:
        """(B, 5, H / 4, W / 4): a step in this image's pixels, and the logits of three outcomes.

        `own` and `drawn` come from `Details`, and `state` from the second stage.
        """
        fine = correlate(own[1], drawn[1], 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)
        hidden = [each[0].permute(0, 2, 3, 1) for each in (own, drawn)]
        evidence = [3 * correlate(own[2], drawn[2], 2) - 1, 3 * fine - 1, cues.to(fine.dtype), *hidden]
        top = self.top(self.evidence(torch.cat(evidence, 3).permute(0, 3, 1, 2)))
        middle = self.middle(self.down(top) + state)
        middle = middle + doubled(self.bottom(self.further(middle)))
        top = top + doubled(self.up(F.relu(self.back(middle), True)))
        return self.out(F.relu(self.last(top), True)).float()


def doubled(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2.0)
