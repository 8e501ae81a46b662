"""Training data: pairs of views of objects."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.core.files import walk
from oma_features.formats.bop import is_scene
from oma_features.synthetic.meshes import MESHES, read_surface
from oma_features.synthetic.objects import NOWHERE, ObjectPair, ObjectRanges, ObjectView, photographed, rendered_views
from oma_features.synthetic.paints import new_paint, own_paint
from oma_features.synthetic.scenes import random_texture
from oma_features.synthetic.solids import Solid, random_solid
from oma_features.synthetic.warps import ViewPair, WarpRanges, warped_pair
from oma_features.training.bop_views import SceneViews
from oma_features.training.data import PairBatch, WarpedPhotos, check_sides

log = logging.getLogger(__name__)

SHARES = ("made_up", "repainted", "whole_photos", "unrelated", "bop", "hands", "ragged", "unmasked")
MADE_UP = 200
BACKDROPS = WarpRanges(scale=1.7, tilt=2.2, foreground=0.5)


@dataclass(frozen=True)
class ObjectBatch(PairBatch):
    points: Tensor  # (2B, 3, H, W), as in `ObjectView`
    known: Tensor  # (2B, 1, H, W), as in `ObjectPair`

    def labelled(self) -> Tensor:
        return self.known


class ObjectPairs:
    """Two views of an object: rendered from the meshes below a folder, or cut from its BOP `train_pbr` scenes.

    Each batch has one of the `crops` as its side. `whole_photos` is the share of pairs that are warped photos, from
    `photos/` in the folder, and `unrelated` the share whose views have nothing in common. Where the folder has both
    meshes and scenes, the share `bop` of the objects comes from scenes. Of the rendered objects, the share `made_up`
    is procedural, and the share `repainted` of the meshes gets a new texture. `ranges` are `ObjectRanges`.
    Every tenth mesh and every fifth scene are held back.
    """

    def __init__(
        self,
        folder: Path,
        crops: Sequence[int] = (192,),
        made_up: float = 0.25,
        repainted: float = 0.35,
        whole_photos: float = 0.1,
        unrelated: float = 0.05,
        bop: float = 0.5,
        **ranges: float,
    ) -> None:
        if not isinstance(crops, list | tuple) or not crops:
            raise InputError(f"A recipe's crops are a list of one or more sides, such as [192], not {crops!r}")
        for crop in crops:
            check_sides(crop=crop)
        self.crops, self.ranges = crops, ObjectRanges(**ranges)
        self.made_up, self.repainted, self.whole_photos, self.unrelated = made_up, repainted, whole_photos, unrelated
        self.bop = bop
        for name in SHARES:
            if not 0 <= (share := (vars(self) | vars(self.ranges))[name]) <= 1:
                raise InputError(f"A recipe's {name} is a share from 0 to 1, not {share!r}")
        meshes, scenes = find_objects(folder)
        # Meshes are read when first drawn. Only one on each side has to be sound now, so that every draw ends.
        meshes = list(dropwhile(lambda path: not read_solid(path), meshes))
        if not meshes and not scenes:
            raise InputError(
                f"{folder} holds no usable mesh ({', '.join(MESHES)}) and no BOP scene in a train_pbr folder"
            )
        training = [path for i, path in enumerate(meshes) if i % 10]
        self.meshes = {True: meshes[::10], False: training if any(map(read_solid, training)) else meshes}
        if len(meshes) < 10 and len(scenes) < 10:  # Two draws would often show one object.
            self.unrelated = 0.0
        self.scenes = SceneViews(scenes, self.ranges) if scenes else None
        self.photos: dict[bool, Sequence[np.ndarray]]
        if (folder / "photos").is_dir():
            photos = WarpedPhotos(folder / "photos")
            self.photos = {True: photos.held_back, False: photos.training}
        else:
            textures = [(255 * random_texture(256, np.random.default_rng(seed))).astype("u1") for seed in range(12)]
            self.photos = {True: textures[:2], False: textures[2:]}

    def batch(self, size: int, rng: Generator, device: torch.device, *, held_back: bool = False) -> ObjectBatch:
        crop = max(self.crops) if held_back else int(rng.choice(self.crops))
        pairs = [self.pair(crop, rng, held_back) for _ in range(size)]
        for i, pair in enumerate(pairs):
            if not held_back and rng.random() < self.unrelated:
                pairs[i] = mismatched(pair, self.pair(crop, rng, held_back))
        return ObjectBatch.stack(pairs, device)

    def pair(self, crop: int, rng: Generator, held_back: bool) -> ObjectPair:
        photos = self.photos[held_back]
        if not held_back and rng.random() < self.whole_photos:
            flat = warped_pair(photos, crop, BACKDROPS, rng)
            points, known = np.full_like(flat.images, NOWHERE), np.ones_like(flat.masks)
            return ObjectPair(flat.images, flat.warps, flat.visible, flat.masks, points, known)
        whole = rng.random() < self.ranges.unmasked
        ranges = replace(self.ranges, unmasked=whole)
        if self.scenes and (not self.meshes[held_back] or rng.random() < self.bop):
            views = self.scenes.draw(crop, rng, held_back)
            pair = photographed(views, still_backdrop(np.stack([view.image for view in views])), ranges, rng)
            # A scene's background has matches too, but they are not labelled.
            return replace(pair, known=pair.points[..., 0] != NOWHERE) if whole else pair
        backdrop = warped_pair(photos, crop, BACKDROPS, rng) if whole else plain_backdrop(crop, rng)
        return photographed(self.views(crop, rng, held_back), backdrop, ranges, rng)

    def views(self, crop: int, rng: Generator, held_back: bool) -> list[ObjectView]:
        if not held_back and rng.random() < self.made_up:
            solid, texture = made_up_solid(int(rng.integers(MADE_UP))), None
        else:
            offered: list[tuple[Solid, np.ndarray]] = []
            while not offered:
                offered = list(filter(None, map(read_solid, rng.choice(np.array(self.meshes[held_back]), 2))))
            # A thin tool costs as much as a box and teaches less.
            solid, texture = max(offered, key=lambda each: min(each[0].area, 1.0))
        if texture is None or (not held_back and rng.random() < self.repainted):
            paint = new_paint(self.photos[held_back], rng)
        else:
            paint = own_paint(texture, rng)
        return rendered_views(solid, paint, crop, self.ranges, rng)


def find_objects(folder: Path) -> tuple[list[Path], list[Path]]:
    """The meshes and the `train_pbr` scenes below a folder. The models of a BOP set with scenes are not among them."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: give one that holds meshes or BOP train_pbr scenes")
    meshes, scenes = [], []
    for parent, folders, files in walk(folder):
        if is_scene(parent):
            scenes.append(parent)
            folders.clear()
        else:
            meshes += [parent / name for name in files if Path(name).suffix.lower() in MESHES]
    sets = {scene.parent.parent for scene in scenes}
    meshes = [m for m in meshes if not any(p.name.startswith("models") and p.parent in sets for p in m.parents)]
    # Other splits are for testing, or have a sensor's depth, which is too rough to label with.
    scenes = [s for s in scenes if any(p.parent.name.startswith("train_pbr") for p in (s, s.resolve()))]
    return sorted(meshes), scenes


def mismatched(first: ObjectPair, second: ObjectPair) -> ObjectPair:
    """A view of each, which therefore share nothing."""
    views = {name: np.stack([value[0], getattr(second, name)[1]]) for name, value in vars(first).items()}
    return replace(ObjectPair(**views), visible=np.zeros_like(first.visible))


def plain_backdrop(crop: int, rng: Generator) -> ViewPair:
    """Enough for the fringe that a mask lets through."""
    return still_backdrop(np.tile(rng.random((2, 1, 1, 3), np.float32) * 0.8, (1, crop, crop, 1)))


def still_backdrop(images: np.ndarray) -> ViewPair:
    nothing = np.zeros(images.shape[:3], bool)
    return ViewPair(images, np.zeros((*nothing.shape, 2), np.float32), nothing, nothing)


@lru_cache(maxsize=256)
def read_solid(path: Path) -> tuple[Solid, np.ndarray] | None:
    try:
        surface = read_surface(path)
        if not 0 < surface.mesh.area < np.inf:
            raise InputError(f"{path} has no area, or coordinates that are not finite")
    except (InputError, OSError) as error:
        log.warning("Training goes on without the mesh %s. %s", path, error)
        return None
    return Solid(surface.mesh, surface.uv), np.rint(255 * surface.texture).astype(np.uint8)


@lru_cache(maxsize=MADE_UP)
def made_up_solid(seed: int) -> Solid:
    return random_solid(np.random.default_rng(seed))
