"""The masked dense matcher: for each pixel of an object, its place in another picture and how sure that is."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.matchers.dense.correction import Corrector, Details
from oma_features.matchers.dense.parts import Residual, as_map, as_tokens, convolution, squashed, take
from oma_features.matchers.dense.rigidity import epipolar_gaps
from oma_features.matchers.dense.search import Block, normalised, rotary_turns
from oma_features.matchers.dense.smoothing import Smoother, applied, inverse, peaks_near
from oma_features.zoo.backbones import STOCK, Backbone
from oma_features.zoo.checkpoints import Checkpoint, shipped
from oma_features.zoo.dense import DenseMatcher, Encoded, Warp, read_at, resampled
from oma_features.zoo.layers import cell_centres

CITATION = "After Jelinek et al.'s OMa, which fine-tunes a dense matcher on masked objects; the network is our own"
TOKEN, CELL, STEP = 16, 8, 4  # The pixels that the three stages' maps stand for.
LARGEST = 768  # Time and memory grow with the fourth power of the side.
DEPTHS = (6, 9)  # The blocks of DINOv2 that are read.
WIDTH, WIDE, TOKEN_WIDTH, DESCRIPTOR = 64, 96, 192, 64


class Encoding(NamedTuple):
    pixels: Tensor  # (B, 4, H, W): standardised colours, zero on the background, and the mask.
    details: tuple[Tensor, ...]
    cells: Tensor  # (B, WIDE, H / 8, W / 8)
    inside: Tensor  # (B, cells, 1): how much of each cell the mask covers.
    tokens: Tensor  # (B, N, TOKEN_WIDTH), of the foreground only.
    rows: Tensor  # (B, N): where those lie in the map of all tokens.


class Draft(NamedTuple):
    """What the first two stages found for one direction."""

    likelihood: Tensor  # (B, N, M): for each cell, log-probabilities over the other image's.
    peaks: list[Tensor]  # (B, 2, H / 8, W / 8) for each round, in pixels.
    trusts: list[Tensor]  # (B, 1, H / 8, W / 8): logits of the peaks being right.
    warps: list[Tensor]  # Like `peaks`, but smoothed.
    affines: Tensor  # (B, N, 2, 2), for cells of 4 pixels.
    state: Tensor


class MaskedDenseMatcher(DenseMatcher):
    """Each image is cropped to its mask, and shrunk by a quarter, to a root of its area of `min_side` to `max_side`.

    `rounds` is how often the last stage corrects the warp; `flow` adds two.
    `pretrained="backbone"` loads DINOv2 alone.
    """

    family = "dense"
    checkpoints = (shipped("dense.oma", CITATION),)
    stride, scale, flow_zoom = TOKEN, 0.75, 1.75

    def __init__(
        self,
        *,
        pretrained: bool | Literal["backbone"] = True,
        rounds: int = 2,
        min_side: int = 192,
        max_side: int = 384,
        threshold: float = 0.5,
        precision: str = "auto",
        weights: PathLike | None = None,
    ) -> None:
        whole = all(type(number) is int for number in (rounds, min_side, max_side))
        if not (whole and rounds >= 1 and 64 <= min_side <= max_side <= LARGEST):
            raise InputError(f"Give rounds from 1, and 64 <= min_side <= max_side <= {LARGEST}, all whole numbers")
        super().__init__(rounds=rounds, min_side=min_side, max_side=max_side, threshold=threshold, precision=precision)
        self.rounds, self.sides, self.threshold = rounds, (min_side, max_side), threshold
        self.backbone = Backbone("small", bool(pretrained), weights)
        self.foundation = self.backbone.digest
        self.details = Details(WIDTH)
        self.cells = nn.Sequential(convolution(WIDTH, WIDE, 4, 2), Residual(WIDE))
        self.from_backbone = nn.Linear(len(DEPTHS) * self.backbone.width, TOKEN_WIDTH)
        self.from_cells = convolution(WIDE, TOKEN_WIDTH, 2, 2, 0.3)
        self.blocks = nn.ModuleList(Block(TOKEN_WIDTH) for _ in range(3))
        self.to_cells = nn.Linear(TOKEN_WIDTH, 4 * WIDE)
        self.mixer, self.describer = Residual(WIDE), convolution(WIDE, DESCRIPTOR, 1)
        self.sharpness = nn.Parameter(torch.tensor(2.7))  # The logarithm of what multiplies cosines.
        self.context = convolution(WIDE, WIDTH, 1, gain=0.3)
        self.smoothers = nn.ModuleList(Smoother(WIDTH) for _ in range(2))
        self.handover = convolution(WIDTH, WIDE, 1, gain=0.3)
        self.corrector = Corrector(WIDTH, WIDE)
        if pretrained is True:
            self.load_default(weights)

    def encode(self, images: Tensor, masks: Tensor) -> Encoding:
        images, area = images * masks, masks.sum((2, 3), keepdim=True).clamp(min=1)
        colours = (images - images.sum((2, 3), keepdim=True) / area) * masks
        deviation = (colours.square().sum((1, 2, 3), keepdim=True) / (3 * area) + 0.05**2).sqrt()
        pixels = torch.cat([colours / deviation, masks], 1).contiguous(memory_format=torch.channels_last)
        details = self.details(pixels)
        cells = self.cells(details[0])

        cover = F.avg_pool2d(masks, TOKEN)
        count = max(1, int((cover > 0).sum((1, 2, 3)).max()))  # In a batch, smaller objects take some background.
        rows = cover.flatten(1).argsort(descending=True, stable=True)[:, :count]
        patches = F.interpolate(images, [self.backbone.patch * side for side in cover.shape[2:]], mode="bilinear")
        borrowed = torch.cat([normalised(each) for each in self.backbone.chosen_tokens(patches, rows, DEPTHS)], 2)
        tokens = self.from_backbone(borrowed) + take(as_tokens(self.from_cells(cells)), rows)
        return Encoding(pixels, details, cells, as_tokens(F.avg_pool2d(masks, CELL)), tokens, rows)

    def estimate_fully(self, first: Encoding, second: Encoding) -> tuple[Warp, Warp]:
        return self.estimate(first, second, extra_rounds=2)

    def estimate(self, first: Encoding, second: Encoding, extra_rounds: int = 0) -> tuple[Warp, Warp]:
        sides = first, second
        drafts = self.draft(sides)
        warps = self.start(drafts)
        for _ in range(self.rounds + extra_rounds):
            warps = self.correct(sides, drafts, warps)
        return warps[0], warps[1]

    def gist(self, picture: Encoded) -> Tensor:
        return F.normalize(picture.encoding.tokens[0].float(), dim=1)

    def draft(self, sides: Sequence[Encoding]) -> list[Draft]:
        """The first two stages, both ways."""
        cells = self.exchange(sides)
        own, other = (F.normalize(as_tokens(self.describer(maps)).float(), dim=2) for maps in cells)
        with torch.autocast(self.device.type, enabled=False):
            likelihoods = [
                torch.baddbmm(-100.0 * (side.inside.mT == 0), self.sharpness.exp() * a, b.mT).log_softmax(2)
                for a, b, side in ((own, other, sides[1]), (other, own, sides[0]))
            ]
        columns = [maps.shape[3] for maps in cells[::-1]]
        best = [each.max(2).indices for each in likelihoods]
        guesses = [torch.stack([b % n, b // n], 2).float() for b, n in zip(best, columns, strict=True)]
        centres, states = guesses, [self.context(maps) for maps in cells]
        found: list[list[Any]] = [[], []]
        for smoother in self.smoothers:
            peaks = [peaks_near(*each) for each in zip(likelihoods, centres, columns, strict=True)]
            for i, side in enumerate(sides):
                xy, back = as_map(peaks[i].xy.detach(), cells[i]), as_map(peaks[1 - i].xy.detach(), cells[1 - i])
                trip = as_tokens(read_at(back, xy, back.shape[2:])) - cell_centres(xy, 1).flatten(0, 1)
                gaps = [each.norm(dim=2, keepdim=True) for each in (trip, as_tokens(xy) - guesses[i])]
                doubts = torch.cat([*gaps, as_tokens(xy) - centres[i]], 2)
                states[i], fit, trust = smoother(states[i], peaks[i], doubts, side.inside)
                found[i].append((peaks[i].xy, trust[..., None], fit))
            centres = [each[-1][2].xy.detach() for each in found]
        return [
            Draft(
                likelihood,
                [in_pixels(as_map(xy, state)) for xy, _, _ in rounds],
                [as_map(trust, state) for _, trust, _ in rounds],
                [in_pixels(as_map(fit.xy, state)) for _, _, fit in rounds],
                as_tokens(finer(as_map(rounds[-1][2].affines.detach().flatten(2), state))).unflatten(2, (2, 2)),
                self.handover(state),
            )
            for likelihood, rounds, state in zip(likelihoods, found, states, strict=True)
        ]

    def exchange(self, sides: Sequence[Encoding]) -> list[Tensor]:
        """Each image's cells, once its tokens have seen the other's."""
        grids = [side.cells[:, :, ::2, ::2] for side in sides]
        turns = [rotary_turns(cell_centres(g, 1).flatten(0, 1)[s.rows]) for g, s in zip(grids, sides, strict=True)]
        tokens = [side.tokens for side in sides]
        for block in self.blocks:
            tokens = block(tokens, turns)
        mixed = []
        for side, grid, each in zip(sides, grids, tokens, strict=True):
            known = self.to_cells(normalised(each))
            spread = known.new_zeros(len(known), grid[0, 0].numel(), known.shape[2])
            spread = spread.scatter(1, side.rows[..., None].expand_as(known), known)
            mixed.append(self.mixer(side.cells + F.pixel_shuffle(as_map(spread, grid), 2)))
        return mixed

    def start(self, drafts: Sequence[Draft]) -> list[Warp]:
        return [Warp(finer(draft.warps[-1].detach()), finer(draft.trusts[-1].detach())) for draft in drafts]

    def correct(self, sides: Sequence[Encoding], drafts: Sequence[Draft], warps: Sequence[Warp]) -> list[Warp]:
        """One round of the third stage, both ways."""
        corrected, cues = [], self.cues(sides, drafts, warps)
        for own, other, draft, warp, cue in zip(sides, sides[::-1], drafts, warps, cues, strict=True):
            xy = resampled(warp.xy.detach(), own.pixels.shape[2:])
            drawn = read_at(other.pixels, xy, other.pixels.shape[2:], "zeros")
            details = self.details(drawn.contiguous(memory_format=torch.channels_last))
            outputs = self.corrector(own.details, details, as_map(cue, warp.xy).permute(0, 2, 3, 1), draft.state)
            step = applied(draft.affines, 2 * as_tokens(outputs[:, :2]))
            corrected.append(Warp(warp.xy.detach() + as_map(step, outputs), outputs[:, 2:]))
        return corrected

    @torch.no_grad()
    def cues(self, sides: Sequence[Encoding], drafts: Sequence[Draft], warps: Sequence[Warp]) -> list[Tensor]:
        """What speaks for moving each match, in its own image's frame: the way back, its neighbours, and rigidity."""
        ends = [as_tokens(warp.xy) for warp in warps]
        places = [cell_centres(warp.xy, STEP).flatten(0, 1).expand(len(warp.xy), -1, -1) for warp in warps]
        sure = [
            w.logits[:, :1].sigmoid() * F.avg_pool2d(s.pixels[:, 3:], STEP) for w, s in zip(warps, sides, strict=True)
        ]
        with torch.autocast(self.device.type, enabled=False):
            rigid = epipolar_gaps(places, ends, [as_tokens(each).square() for each in sure])
        cues = []
        for i, (draft, warp, (gaps, normals, share)) in enumerate(zip(drafts, warps, rigid, strict=True)):
            back = torch.cat([warps[1 - i].xy, sure[1 - i]], 1)
            back = as_tokens(read_at(back, warp.xy, sides[1 - i].pixels.shape[2:]))
            moves = [as_tokens(bend(warp.xy, 1)), as_tokens(bend(warp.xy, 3)), -gaps * normals]
            undo = inverse(draft.affines)
            moves = [(back[..., :2] - places[i]) / 2, *(applied(undo, move) for move in moves)]
            x, y = F.normalize(applied(draft.affines.mT, normals), dim=2).split(1, 2)
            stretch = draft.affines.square().sum(2).add(0.01).log()
            levels = [x * x - y * y, 2 * x * y, stretch, share, as_tokens(sure[i]), back[..., 2:]]
            cues.append(torch.cat([squashed(torch.cat(moves, 2)), *levels], 2))
        return cues

    @classmethod
    def blank(cls, config: Mapping[str, Any], weights: PathLike | None) -> Self:
        return cls(**config, pretrained="backbone", weights=weights)

    @classmethod
    def files(cls, name: str, beside: Sequence[str] = ()) -> list[Checkpoint]:
        return [*super().files(name), STOCK["small"]]


def in_pixels(xy: Tensor) -> Tensor:
    return xy * CELL + (CELL - 1) / 2


def finer(maps: Tensor) -> Tensor:
    return resampled(maps, [2 * side for side in maps.shape[2:]])


def bend(xy: Tensor, reach: int) -> Tensor:
    """The step that would take each position to the mean of those `reach` cells to its four sides."""
    padded = F.pad(xy, (reach,) * 4, mode="replicate")
    near, middle, far = slice(0, -2 * reach), slice(reach, -reach), slice(2 * reach, None)
    around = padded[..., near, middle] + padded[..., far, middle] + padded[..., middle, near] + padded[..., middle, far]
    return around / 4 - xy
