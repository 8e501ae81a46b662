"""The layers that convolutional models are built from, and that `fast.py` knows how to speed up."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ConvBlock(nn.Module):
    """A convolution, BatchNorm and ReLU.

    `norm` says where BatchNorm stands relative to the activation. `slope` is the activation's below zero: 1 is none.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        *,
        bias: bool = False,
        norm: Literal["before", "after"] | None = "before",
        eps: float = 1e-5,
        slope: float = 0.0,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias)
        self.norm = nn.BatchNorm2d(outputs, eps) if norm else nn.Identity()
        self.norm_last = norm == "after" and slope != 1
        self.activation = nn.Identity() if slope == 1 else nn.LeakyReLU(slope, True) if slope else nn.ReLU(True)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.conv(maps)
        return self.norm(self.activation(maps)) if self.norm_last else self.activation(self.norm(maps))


class ExactBlock(ConvBlock):
    """A `ConvBlock` that the fast path keeps in float32, since rounding its output would move keypoints."""


class Encoder(nn.ModuleList):
    """Stages of `ConvBlock`s with 2×2 max-pooling between them. It gives the maps at 1/2, 1/4, ... of the size."""

    def __init__(
        self, inputs: int, widths: Sequence[int], depths: Sequence[int] = (2, 2, 2, 2), dropout: float = 0, **block: Any
    ) -> None:
        super().__init__(
            nn.Sequential(
                *(ConvBlock(width if i else before, width, **block) for i in range(depth)), nn.Dropout2d(dropout)
            )
            for before, width, depth in zip((inputs, *widths), widths, depths, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self[0](images)]
        for stage in list(self)[1:]:
            maps.append(stage(F.max_pool2d(maps[-1], 2)))
        return maps[1:]


class OutputConv(nn.Conv2d):
    """A head's last 3×3 convolution. It runs in the precision of its input, and gives float32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        assert self.bias is not None
        return F.conv2d(maps, self.weight.to(maps.dtype), padding=1).float() + self.bias[:, None, None]


class PointConv(nn.Module):
    """A 3×3 convolution and BatchNorm (or else a bias), read bilinearly at points, with zeros outside the map.

    Both steps are linear, so interpolating the nine inputs first gives the same numbers as the dense map would,
    at the cost of one output pixel a point.
    """

    def __init__(self, inputs: int, outputs: int, dilation: int = 1, *, norm: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=not norm)
        self.norm = nn.BatchNorm1d(outputs) if norm else None

    def forward(self, maps: Tensor, xy: Tensor) -> Tensor:
        """Maps (B, C, H, W) and points (B, N, 2) in the maps' pixels -> (B, N, outputs)."""
        inside = clamped(xy, (maps.shape[3], maps.shape[2]))
        coverage = (1 - (xy - inside).abs()).clamp(min=0).prod(-1, keepdim=True)
        patches = read_patches(maps, inside, taps=(-self.conv.dilation[0], 0, self.conv.dilation[0]))
        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        values = F.linear(patches, weight.to(patches.dtype)).float()
        values = values + self.conv.bias if self.norm is None else self.norm(values)  # type: ignore[operator]
        return values.unflatten(0, xy.shape[:2]) * coverage


def read_patches(maps: Tensor, xy: Tensor, taps: Sequence[int]) -> Tensor:
    """Bilinear samples at T×T steps from each point, zero outside: (B, C, H, W), (B, N, 2) -> (B N, T T C)."""
    batch, channels, height, width = maps.shape
    corner = xy.detach().floor()
    weights = torch.stack([1 - (xy - corner), xy - corner], -1)[..., None, :]  # (B, N, axis, tap, corner)
    steps = torch.tensor(taps, device=xy.device)[:, None] + torch.arange(2, device=xy.device)
    pixels = corner.long()[..., None, None] + steps
    inside = pixels.clamp(min=0).minimum(pixels.new_tensor([width - 1, height - 1])[:, None, None])
    weights = weights * (pixels == inside)
    x, y = inside.unbind(2)
    y = y + height * torch.arange(batch, device=xy.device)[:, None, None, None]
    index = (y * width)[..., :, None, :, None] + x[..., None, :, None, :]
    weights = weights[:, :, 1, :, None, :, None] * weights[:, :, 0, None, :, None, :]
    rows = maps.permute(0, 2, 3, 1).reshape(-1, channels)
    index, weights = index.reshape(-1, 4), weights.reshape(-1, 4).to(rows.dtype)
    if torch.compiler.is_exporting():  # ONNX would loop over the bags.
        samples = (rows[index] * weights[..., None]).sum(1)
    else:
        samples = F.embedding_bag(index, rows, mode="sum", per_sample_weights=weights)
    return samples.view(-1, len(taps) ** 2 * channels)


def read_points(maps: Tensor, xy: Tensor) -> Tensor:
    """Bilinear samples in float32, zero outside: maps (B, C, H, W), points (B, N, 2) in their pixels -> (B, N, C)."""
    return read_patches(maps.float(), xy, taps=(0,)).unflatten(0, xy.shape[:2])


def cell_centres(cells: Tensor, size: float) -> Tensor:
    """The middle (x, y) of each `size`-pixel cell of a map (B, C, rows, columns): (rows, columns, 2)."""
    grid = torch.meshgrid(torch.arange(cells.shape[3]), torch.arange(cells.shape[2]), indexing="xy")
    return torch.stack(grid, -1).to(cells.device) * size + (size - 1) / 2


def without_border(scores: Tensor) -> Tensor:
    """Zero the outer ring of scores (B, rows, columns): those cells see padding."""
    return F.pad(scores[:, 1:-1, 1:-1], (1, 1, 1, 1))


def clamped(xy: Tensor, size: Sequence[int]) -> Tensor:
    """Move points into an image of this width and height."""
    return xy.clamp(min=0).minimum(xy.new_tensor(size) - 1)
