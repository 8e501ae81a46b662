"""Training a matcher on an extractor's cached features."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.files import atomic
from oma_features.matchers.glue import GlueMatcher, centred
from oma_features.synthetic.warps import random_views, relight, render_plane, rotation, translation
from oma_features.training.towns import HELD_BACK_TOWNS, SIZE, DepthView, TownPairs, partner_of
from oma_features.zoo.extractors import Extractor

KEYPOINTS = 1280  # Kept of each view.
SIDE = 480  # Of a photo's view, and of a crop of a town's.
PHOTO_VIEWS, COPIES = 6, 2
RIGHT_PX, WRONG_PX = 3.0, 6.0
UNMATCHED, UNSURE = -1, -2

Views = list[dict[str, np.ndarray]]  # `xy`, `descriptors`, `points` in the world, and the `projection` of those.


@dataclass(frozen=True)
class FeatureBatch:
    xy: Tensor  # (2, B, N, 2), as from `centred`
    descriptors: Tensor  # (2, B, N, D)
    partners: Tensor  # (2, B, N): each keypoint's row in the other view, or `UNMATCHED` or `UNSURE`


class CachedFeatures(TownPairs):
    """Pairs of views of towns, and of `planes` warped photos, as the extractor's features.

    They are extracted when first drawn, and kept in `features/` in the run's folder. Each batch has one of the
    `counts` of keypoints.
    """

    def __init__(
        self,
        folder: Path,
        extractor: Extractor,
        out: Path,
        towns: int = 50,
        planes: int = 300,
        rendered: float = 0.7,
        counts: tuple[int, ...] = (384, 640, 896),
        **ranges: float,
    ) -> None:
        super().__init__(folder, SIDE, towns, rendered, 800, **ranges)
        if not (isinstance(counts, list | tuple) and counts and all(type(n) is int and n > 0 for n in counts)):
            raise InputError(f"A recipe's counts are one or more numbers of keypoints, such as [512], not {counts!r}")
        self.extractor, self.planes, self.counts = extractor, planes, counts
        self.folder = out / "features" / extractor.weights_hash()[:16]
        self.places = cache(self.stored_places)

    def stored_places(self, rendered: bool, number: int, held_back: bool) -> list[Views]:
        path = self.folder / f"{'town' if rendered else 'photo'}{'-held-back' * held_back}-{number}.safetensors"
        if not path.exists():
            rng = np.random.default_rng([number, held_back, rendered])
            places = self.town_views(number, held_back, rng) if rendered else [self.photo_views(held_back, rng)]
            flat = {
                f"{i} {j:02} {name}": array
                for i, views in enumerate(places)
                for j, view in enumerate(views)
                for name, array in self.described(view, rng).items()
            }
            with atomic(path) as scratch:
                safetensors.numpy.save_file(flat, scratch)
        found: dict[str, dict[str, dict[str, np.ndarray]]] = {}
        for key, array in sorted(safetensors.numpy.load_file(path).items()):
            place, view, name = key.split()
            found.setdefault(place, {}).setdefault(view, {})[name] = array
        return [list(views.values()) for views in found.values()]

    def town_views(self, number: int, held_back: bool, rng: Generator) -> list[list[DepthView]]:
        """Of each place, every view in several crops, which follow one another."""

        def crop(view: DepthView) -> DepthView:
            turn = rotation(np.radians(self.ranges.rotation_deg) * rng.normal() * rng.choice([0.1, 0.6]))
            zoomed = turn @ np.diag([*[2 ** rng.uniform(-0.1, 0.3)] * 2, 1])
            centre = np.array(SIZE) / 2 + rng.uniform(-80, 80, 2) * [1, 0.2]
            return view.crop(translation(SIDE / 2, SIDE / 2) @ zoomed @ translation(*-centre), SIDE)

        return [[crop(view) for view in views for _ in range(COPIES)] for views in self.render_town(number, held_back)]

    def photo_views(self, held_back: bool, rng: Generator) -> list[DepthView]:
        maps = np.concatenate([random_views(SIDE, self.ranges, rng) for _ in range(PHOTO_VIEWS // 2)])
        maps = np.stack([translation(*rng.normal(0, SIDE / 7, 2)) @ each for each in maps])
        images = render_plane(self.held_back if held_back else self.training, maps, SIDE, rng)[0]
        pixels = np.dstack([*np.mgrid[:SIDE, :SIDE][::-1], np.ones((SIDE, SIDE))])
        views = []
        for image, view_from_plane in zip(images, maps, strict=True):  # The plane lies at z = 1.
            projection, depth = np.eye(4), 1 / (pixels @ np.linalg.inv(view_from_plane)[2]).astype(np.float32)
            projection[:3, :3] = view_from_plane
            views.append(DepthView(cv2.convertScaleAbs(image, alpha=255), depth, projection))
        return views

    def described(self, view: DepthView, rng: Generator) -> dict[str, np.ndarray]:
        found = self.extractor.extract(relight(view.image / np.float32(255), rng), None, KEYPOINTS).to("cpu")
        xy = found.keypoints.numpy()
        depths = view.depth[tuple(np.rint(xy).astype(int).T[::-1])][:, None]
        seen = np.hstack([xy * depths, depths, np.ones_like(depths)])
        points = np.where(depths > 0, seen @ np.linalg.inv(view.projection).T, np.nan).astype(np.float32)
        descriptors, projection = found.descriptors.half().numpy(), view.projection[:3].astype(np.float32)
        return {"xy": xy, "descriptors": descriptors, "points": points, "projection": projection}

    def batch(self, size: int, rng: Generator, device: torch.device, *, held_back: bool = False) -> FeatureBatch:  # type: ignore[override]
        count = max(self.counts) if held_back else int(rng.choice(self.counts))
        pairs = [labelled(self.draw(rng, held_back), count, rng) for _ in range(size)]
        return FeatureBatch(*(torch.from_numpy(np.stack(each, 1)).to(device) for each in zip(*pairs, strict=True)))

    def draw(self, rng: Generator, held_back: bool) -> Views:
        rendered = rng.random() < self.rendered
        offered = (HELD_BACK_TOWNS if rendered else 16) if held_back else self.towns if rendered else self.planes
        places = self.places(rendered, int(rng.integers(offered)), held_back)
        views = places[rng.integers(len(places))]
        if not rendered:
            return [views[i] for i in rng.permutation(len(views))[:2]]
        first = int(rng.integers(len(views) // COPIES))
        return [views[COPIES * i + rng.integers(COPIES)] for i in (first, partner_of(first, rng))]


def labelled(views: Views, count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A pair's part of a `FeatureBatch`. A view with too few keypoints is filled up with random ones."""
    chosen = []
    for view in views:
        rows = np.sort(rng.permutation(min(len(view["xy"]), int(count * rng.uniform(1, 1.3))))[:count])
        spare = count - len(rows)
        xy = np.vstack([view["xy"][rows], rng.uniform(0, SIDE, (spare, 2))], dtype=np.float32)
        noise = F.normalize(torch.from_numpy(rng.normal(size=(spare, view["descriptors"].shape[1])))).numpy()
        points = np.vstack([view["points"][rows], np.full((spare, 4), np.nan)], dtype=np.float32)
        chosen.append((xy, np.vstack([view["descriptors"][rows], noise], dtype=np.float32), points))
    gaps = []
    for (_, _, points), (xy, _, _), other in zip(chosen, chosen[::-1], views[::-1], strict=True):
        seen = points @ other["projection"].T
        there = np.nan_to_num(seen[:, :2] / seen[:, 2:].clip(1e-3), nan=-1e4).clip(-1e4, 1e4)
        gaps.append(torch.cdist(torch.from_numpy(there), torch.from_numpy(xy)).numpy())
    # A hidden point lands on what hides it, but that does not land on it.
    distances = (gaps[0] + gaps[1].T) / 2
    nearest, least = (distances.argmin(1), distances.argmin(0)), (distances.min(1), distances.min(0))
    partners = [
        np.where((other[own] == np.arange(count)) & (gap < RIGHT_PX), own, np.where(gap > WRONG_PX, UNMATCHED, UNSURE))
        for own, other, gap in zip(nearest, nearest[::-1], least, strict=True)
    ]
    # Positions are bent apart from the pictures, so that no pair can be learned by heart.
    flip, xy = (
        rng.choice([-1, 1], 2),
        np.stack([centred(torch.from_numpy(c[0]), torch.tensor([SIDE] * 2)) for c in chosen]),
    )
    bends = (np.eye(2) + rng.normal(0, 0.06, (2, 2, 2))) * flip * np.sqrt(count / 2048) * rng.uniform(0.7, 1.5)
    xy = xy @ bends + rng.normal(0, 0.15, (2, 1, 2))
    return xy.astype(np.float32), np.stack([each[1] for each in chosen]), np.stack(partners)


class AssignmentObjective:
    """LightGlue's loss on each of the matcher's estimates: true matches are likely, and lone keypoints unmatchable."""

    trains, reads = GlueMatcher, FeatureBatch

    def losses(self, model: GlueMatcher, batch: FeatureBatch, step: int) -> dict[str, Tensor]:
        matched, lone = batch.partners >= 0, batch.partners == UNMATCHED
        # Each pair counts about the same, however few matches it has.
        weights = matched / (matched.sum(2, keepdim=True) + 20), lone / (lone.sum(2, keepdim=True) + 20)
        losses = {}
        for number, (pairing, *matchable) in enumerate(model.estimates([*batch.xy], [*batch.descriptors])):
            chances, logits = (
                pairing.gather(2, batch.partners[0].clamp(min=0)[..., None])[..., 0],
                torch.stack(matchable),
            )
            surprise = -(weights[0][0] * (chances.float() + 1e-15).log()).sum()
            losses[f"pairing{number}"] = surprise / len(pairing)
            wrong = weights[0] * F.softplus(-logits) + weights[1] * F.softplus(logits)
            losses[f"matchable{number}"] = wrong.sum() / len(pairing)
        return losses

    def score(self, model: GlueMatcher, batch: FeatureBatch) -> float:
        """The F-score of each pair's matches, averaged."""
        scores = []
        for xy, descriptors, partners in zip(
            batch.xy.unbind(1), batch.descriptors.unbind(1), batch.partners[0], strict=True
        ):
            rows, columns = model.best([*xy], [*descriptors])[0].T
            right, judged = (partners[rows] == columns).sum(), (partners[rows] != UNSURE).sum()
            scores.append(float(2 * right / (judged + (partners >= 0).sum()).clamp(min=1)))
        return float(np.mean(scores))
