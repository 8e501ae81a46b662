"""An extractor as one graph of tensor operations, which `torch.export` can follow at any image size.

The networks are the models' own. Only what they leave to NumPy, Numba or Python's `if` is said again here.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from oma_features.detectors.aliked import ALIKED
from oma_features.detectors.superpoint import BORDER, SuperPoint, centroid_offsets
from oma_features.geometry.peaks import greedy_peaks
from oma_features.matchers.glue import GlueMatcher, centred
from oma_features.zoo.adapters import last_pixel
from oma_features.zoo.extractors import Compose, Descriptor, Detector, Extractor, ImageModel, Points
from oma_features.zoo.layers import cell_centres, clamped


class Graph(nn.Module):
    """`extract` without resizing: an image (1, 3, H, W) and a mask (1, 1, H, W) to keypoints, scores, descriptors."""

    def __init__(self, model: Extractor, max_keypoints: int) -> None:
        super().__init__()
        self.model, self.max_keypoints = copy.deepcopy(model).cpu().float(), max_keypoints
        self.refines = self.describes_pixels = False
        detector, descriptor = self.parts()
        if isinstance(detector, SuperPoint):  # Refining moves here, so that `sample` need not search for the pixels.
            self.refines, detector.subpixel = detector.subpixel, False
            self.describes_pixels = descriptor is detector and detector.spec.describes_pixels
        self.eval()

    def parts(self) -> tuple[Detector, Descriptor]:
        return (self.model.detector, self.model.descriptor) if isinstance(self.model, Compose) else (self.model,) * 2

    def forward(self, image: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        detector, descriptor = self.parts()
        with FreeSizes():
            encoding = encoded(detector, image)
            if isinstance(detector, SuperPoint):
                maps = detector.score_map(encoding)
                pixels, scores = peaks(detector, maps)
                xy = pixels + centroid_offsets(maps, pixels.long()[None])[0] if self.refines else pixels
            elif isinstance(detector, ALIKED):
                xy, scores = soft_peaks(detector.net.dkd, encoding[1])
            else:
                proposed = detector.propose(encoding)
                assert proposed.scores is not None
                xy, scores = proposed.xy[0], proposed.scores[0]
            scores = scores.where((scores > detector.min_score) & allowed(xy, image, mask), 0)
            if detector.suppression_px > 0:
                xy, scores = spread_out(detector, encoding.points[0], scores)

            # A fixed number of rows is described, and the spare ones are dropped last.
            spare = (0, 0, 0, self.max_keypoints)
            scores, rows = F.pad(scores, spare[2:]).topk(self.max_keypoints)
            xy = F.pad(xy, spare)[rows]
            places = F.pad(pixels, spare)[rows] if self.describes_pixels else xy
            encoding = encoding if descriptor is detector else encoded(descriptor, image)
            descriptors = descriptor.sample(encoding, Points(places[None]))[0]
            found = (scores > 0).nonzero()[:, 0]
            return xy[found], scores[found], descriptors[found]


class MatcherGraph(nn.Module):
    """`match` on plain tensors."""

    def __init__(self, model: GlueMatcher) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float()
        self.eval()

    def forward(
        self, xy0: Tensor, descriptors0: Tensor, size0: Tensor, xy1: Tensor, descriptors1: Tensor, size1: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.model.best([centred(xy0, size0), centred(xy1, size1)], [descriptors0, descriptors1])


class FreeSizes(TorchFunctionMode):
    """Keeps sizes free that a model puts into a tensor: `new_tensor` would fix them at the example's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_tensor:
            return tensor_of(args[1], args[0].dtype)
        if args and isinstance(args[0], Tensor):  # A ratio of sizes, or a modulus, converts to ONNX only as a tensor.
            args = [tensor_of(each, torch.float32) if isinstance(each, torch.SymFloat) else each for each in args]
        if func in (Tensor.__mod__, Tensor.remainder) and isinstance(args[1], torch.SymInt):
            args = [args[0], tensor_of(args[1], args[0].dtype)]
        return func(*args, **kwargs or {})


def tensor_of(values: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(values, list | tuple):
        return torch.stack([tensor_of(value, dtype) for value in values])
    return torch.scalar_tensor(values, dtype=dtype)


def encoded(model: ImageModel, image: Tensor) -> Any:
    """`encode_padded`, with sides that the exporter can see are multiples of the stride."""
    down, right = (model.stride * torch.sym_max((side - 1) // model.stride + 1, 4) - side for side in image.shape[2:])
    return model.encode(F.pad(image, (0, right, 0, down), mode="replicate"))


def allowed(xy: Tensor, image: Tensor, mask: Tensor | None) -> Tensor:
    """Which points (N, 2) lie inside the image and the mask. None do, if the image is blank."""
    inside = clamped(xy, (image.shape[3], image.shape[2]))
    found = (xy == inside).all(1) & (image != image[:, :, :1, :1]).any()
    x, y = inside.round().long().unbind(1)
    return found if mask is None else found & mask[0, 0, y, x]


def peaks(model: SuperPoint, maps: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels (N, 2) and scores (N,) of SuperPoint's `propose`. Rows that score 0 lie at (0, 0)."""
    grid, radius = cell_centres(maps[None], 1), model.spec.radius
    if model.spec.peaks is greedy_peaks:
        xy, scores = greedy(grid, maps.where(maps >= model.threshold, 0).flatten(), radius)
    else:
        scores = maps.where(pooled(maps, radius) & (maps > model.threshold), 0).flatten()
        rows = taking_part(scores).nonzero()[:, 0]
        xy, scores = grid.flatten(0, 1)[rows], scores[rows]
    inner = ((xy >= BORDER) & (xy < xy.new_tensor([maps.shape[2], maps.shape[1]]) - BORDER)).all(1)
    return xy * inner[:, None], scores * inner


def soft_peaks(dkd: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
    """The points (N, 2) and scores (N,) that kornia's detector for ALIKED finds in maps (1, 1, H, W)."""
    highest = maps.where(maps == F.max_pool2d(maps, dkd.kernel_size, 1, dkd.radius), 0).flatten()
    rows = taking_part(highest).nonzero()[:, 0]
    pixels, heights = cell_centres(maps, 1).flatten(0, 1)[rows], highest[rows]
    around = pixels[:, None] + dkd.hw_grid
    inside = clamped(around, (maps.shape[3], maps.shape[2]))
    x, y = inside.long().unbind(2)
    patches = maps[0, 0, y, x]
    strict = (around == inside).all(2).all(1) & ((patches >= heights[:, None]).sum(1) == 1)
    above = strict & (heights > dkd.scores_th)
    kept = above | (~above.any() & strict & (heights > maps.mean()))
    xy = pixels + (patches / dkd.temperature).softmax(1) @ dkd.hw_grid
    scores = F.grid_sample(maps, (xy / last_pixel(maps) * 2 - 1)[None, None], align_corners=True)[0, 0, 0]
    return xy, scores * kept


def taking_part(scores: Tensor) -> Tensor:
    """Which scores are above 0, and the first in any case, so that no tensor is ever empty."""
    return (scores > 0) | (torch.arange(scores.shape[0]) == 0)


def pooled(maps: Tensor, radius: int) -> Tensor:
    """`pooled_peaks` of maps (1, H, W), before its threshold."""

    def dilated(values: Tensor) -> Tensor:
        return F.max_pool2d(values[None].float(), 2 * radius + 1, 1, radius)[0]

    kept = maps == dilated(maps)
    for _ in range(2):
        free = dilated(kept) == 0
        rest = maps * free
        kept = kept | (free & (rest == dilated(rest)))
    return kept


def spread_out(detector: Detector, grid: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The suppression of `select`, for a network with one point a cell, less than a cell from its middle."""
    radius = detector.suppression_px
    reach = math.ceil(radius / detector.stride) + 1
    return greedy(grid, scores, reach, lambda steps: steps.square().sum(2) < radius**2)


def greedy(
    grid: Tensor, scores: Tensor, reach: int, near: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """From the highest score down, zero each point that has a kept one within `reach` cells and, if given, `near` it.

    Points are (rows, columns, 2), and scores (rows × columns,) are 0 for those that take no part.
    """
    height, width = grid.shape[:2]
    xy = grid.flatten(0, 1)
    present = taking_part(scores)
    cells = present.nonzero()
    steps = torch.arange(-reach, reach + 1)
    y, x = (cells // width + steps).clamp(0, height - 1), (cells % width + steps).clamp(0, width - 1)
    around = (y[:, :, None] * width + x[:, None]).flatten(1)
    own, others = scores[cells], scores[around]
    beaten = (others > own) | ((others == own) & (around < cells))
    if near is not None:
        beaten = beaten & near(xy[around] - xy[cells])
    rivals = (present.long().cumsum(0) - 1)[around]

    # Each round settles at least the best of the points that were still in doubt, and in practice a few do all.
    def update(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        now = ~(kept[rivals] & beaten).any(1)
        return now, (now != kept).any()

    kept, _ = torch.while_loop(lambda _, changed: changed.clone(), update, (~beaten.any(1), torch.tensor(True)))
    return xy[cells[:, 0]], own[:, 0] * kept
