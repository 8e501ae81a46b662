"""First stage: the two images' tokens attend to each other, and every cell is compared with every other."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.zoo import backbones

HEAD = 64


class Block(nn.Module):
    """Attention within each image, with rotary positions, then across the two, then a perceptron."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.within, self.across = nn.Linear(width, 3 * width), nn.Linear(width, 2 * width)
        self.merge_within, self.merge_across = nn.Linear(width, width), nn.Linear(width, width)
        self.perceptron = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, sides: list[Tensor], turns: list[Tensor]) -> list[Tensor]:
        attended = []
        for tokens, turn in zip(sides, turns, strict=True):
            query, key, value = heads(self.within(normalised(tokens)), 3)
            attended.append(tokens + self.merge_within(attend(rotated(query, turn), rotated(key, turn), value)))
        offers = [heads(self.across(normalised(tokens)), 2) for tokens in attended]
        crossed = [
            tokens + self.merge_across(attend(own[0], *other))
            for tokens, own, other in zip(attended, offers, offers[::-1], strict=True)
        ]
        return [tokens + self.perceptron(normalised(tokens)) for tokens in crossed]


def normalised(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])


def heads(tokens: Tensor, parts: int) -> tuple[Tensor, ...]:
    return tokens.unflatten(2, (parts, -1, HEAD)).permute(2, 0, 3, 1, 4).unbind()


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return backbones.attend(None, query, key, value, scaling=HEAD**-0.5)[0].flatten(2)


def rotary_turns(xy: Tensor) -> Tensor:
    """Unit complex numbers (B, 1, N, HEAD / 2) for tokens at `xy`: waves in all directions, 4 to 400 tokens long."""
    steps = torch.arange(HEAD // 2, device=xy.device)
    frequencies, directions = 1.5 * 0.01 ** (steps / len(steps)), 2.4 * steps
    angles = frequencies * (xy[..., :1] * directions.cos() + xy[..., 1:] * directions.sin())
    return torch.polar(torch.ones_like(angles), angles)[:, None]


def rotated(vectors: Tensor, turn: Tensor) -> Tensor:
    pairs = torch.view_as_complex(vectors.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turn).flatten(-2).to(vectors.dtype)
