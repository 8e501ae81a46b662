"""What the stages of the dense matcher share. Positions are pixels of the crops, with maps that tile them."""

from torch import Tensor, nn
from torch.nn import functional as F


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0) -> nn.Conv2d:
    """Each output lies at the middle of the inputs that it stands for. No layer here normalises, so scale is kept."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride) // 2)
    assert conv.bias is not None
    nn.init.normal_(conv.weight, std=gain * (2 / conv.weight[0].numel()) ** 0.5)
    nn.init.zeros_(conv.bias)
    return conv


def halving(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        convolution(inputs, outputs, 4, 2), nn.ReLU(True), convolution(outputs, outputs), nn.ReLU(True)
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = convolution(width, width), convolution(width, width, gain=0.3)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(F.relu(self.first(F.relu(maps)), True))


def as_tokens(maps: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H W, C)"""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def as_map(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def take(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.gather(1, rows[..., None].expand(-1, -1, tokens.shape[2]))


def squashed(values: Tensor) -> Tensor:
    """Linear near zero and logarithmic beyond, so that a gross error does not drown the other inputs of a layer."""
    return values.asinh()
