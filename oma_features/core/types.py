"""Result types. Coordinates are pixels of the image as a viewer shows it, the top-left pixel's centre at (0, 0)."""

from dataclasses import dataclass, field, fields, replace
from html import escape
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # Width, height.


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """A result whose tensors all have one row an item, so that it can be indexed and moved like a tensor."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __len__(self) -> int:
        return len(next(iter(self.tensors().values())))

    def __getitem__(self, rows: Tensor | np.ndarray | slice) -> Self:
        changes: dict[str, Any] = {name: value[rows] for name, value in self.tensors().items()}
        return replace(self, **changes)

    def to(self, device: torch.device | str) -> Self:
        changes: dict[str, Any] = {name: value.to(device) for name, value in self.tensors().items()}
        return replace(self, **changes)

    def __repr__(self) -> str:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        shown = {name: list(v.shape) if isinstance(v, Tensor) else v for name, v in values.items() if v is not None}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _repr_html_(self) -> str:
        """For a notebook: each field's shape and range."""
        rows = []
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                spread = f", from {value.min().item():.4g} to {value.max().item():.4g}" if value.numel() else ""
                value = f"{tuple(value.shape)} {str(value.dtype).removeprefix('torch.')} on {value.device}{spread}"
            if value is not None:
                rows.append(f"<tr><th>{name}</th><td>{escape(str(value))}</td></tr>")
        return f"<table><caption>{len(self)} {type(self).__name__}</caption>{''.join(rows)}</table>"


@dataclass(frozen=True, eq=False, repr=False)
class Keypoints(Rows):
    """N points of one image, best first. N may be 0."""

    keypoints: Tensor  # (N, 2) float32: x, y
    scores: Tensor  # (N,)
    image_size: Size
    scales: Tensor | None = None  # (N,) diameters in pixels
    orientations: Tensor | None = None  # (N,) radians, from the x axis towards the y axis


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Features(Keypoints):
    """Keypoints with descriptors."""

    descriptors: Tensor  # (N, D) of unit length
    checkpoint: str  # What made the descriptors, such as "lanet.oma".
    weights_hash: str = field(default="", repr=False)  # Of that model's weights, if it is known.


@dataclass(frozen=True, eq=False, repr=False)
class Matches(Rows):
    """M correspondences between two images. M may be 0."""

    keypoints0: Tensor  # (M, 2) float32
    keypoints1: Tensor  # (M, 2) float32
    scores: Tensor  # (M,), higher is better
    image_size0: Size
    image_size1: Size
    indices: Tensor | None = None  # (M, 2) int64 rows of the two Features; -1 for an end that is no keypoint
    affines: Tensor | None = None  # (M, 2, 2), after refinement: a small step in image 0 as a step in image 1


@dataclass(frozen=True, eq=False)
class Flow:
    """For every pixel of two images, the step to its place in the other. Off a mask, flow and certainty are 0."""

    forward: Tensor  # (2, H0, W0): x, y
    backward: Tensor  # (2, H1, W1)
    certainty0: Tensor  # (H0, W0) in [0, 1]: the chance that image 1 shows the pixel, and that its flow is right
    certainty1: Tensor  # (H1, W1)

    def __repr__(self) -> str:
        sides = (
            f"{c.shape[1]}×{c.shape[0]}, {(c > 0.5).float().mean():.0%} certain"
            for c in (self.certainty0, self.certainty1)
        )
        return f"Flow({'; '.join(sides)})"
