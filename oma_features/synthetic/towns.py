"""Procedural towns of any size: houses with rows of identical windows, among litter on a patchwork ground."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import trimesh
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from oma_features.synthetic.renderer import Surface, look_at
from oma_features.synthetic.scenes import projected_uv
from oma_features.synthetic.solids import random_part

PLOT = 4.0  # The side of the square that a house stands on.

Painter = Callable[[], np.ndarray]  # Gives a new texture (H, W, 3) of floats in [0, 1].


def town(
    plots: tuple[int, int], paint: Painter, rng: Generator, litter: int = 6, objects: Sequence[Surface] = ()
) -> list[Surface]:
    """A house and `litter` small things on each plot, which fill a rectangle from the origin, with z up.

    Half of the things are copies of `objects`, if there are any.
    """
    surfaces = []
    for corner in PLOT * np.mgrid[: plots[0], : plots[1], :1].reshape(3, -1).T:
        for quarter in PLOT / 4 * np.mgrid[1:4:2, 1:4:2, :1].reshape(3, -1).T:
            slab = trimesh.creation.box([PLOT / 2, PLOT / 2, 0.1]).apply_translation(corner + quarter - [0, 0, 0.05])
            surfaces.append(Surface(slab, projected_uv(slab, PLOT / 2, rng), paint()))
        middle = corner + np.array([PLOT / 2, PLOT / 2, 0])
        surfaces += placed(house(paint, rng), middle, rng.uniform(0, 360))
        texture = paint()
        for angle in rng.uniform(0, 2 * np.pi, litter):
            place = middle + rng.uniform(1.4, 2.1) * np.array([np.cos(angle), np.sin(angle), 0])
            surfaces += placed([thing(objects, texture, rng)], place, rng.uniform(0, 360))
    return surfaces


def house(paint: Painter, rng: Generator) -> list[Surface]:
    """A box and a tower. All windows look the same, and so do all pillars."""
    extents = rng.uniform([1.2, 1.2, 0.7], [2.1, 2.1, 2.0])
    body = trimesh.creation.box(extents).apply_translation([0, 0, extents[2] / 2])
    tower = random_part(rng).apply_translation([*rng.uniform(-0.3, 0.3, 2), extents[2]])
    walls, window, pillar = paint(), paint(), paint()
    surfaces = [Surface(mesh, projected_uv(mesh, rng.uniform(1.5, 3), rng), walls) for mesh in (body, tower)]
    step = rng.uniform(0.25, 0.6)
    width, height, relief = step * rng.uniform([0.25, 0.35, 0.03], [0.6, 0.7, 0.25])
    for turn in range(4):
        along, across = extents[turn % 2], extents[1 - turn % 2] / 2
        columns = step * (np.arange(int(along / step)) - (int(along / step) - 1) / 2)
        grid = [(x, across, z) for x in columns for z in np.arange(0.6 * step, extents[2] - step / 2, step)]
        parts = [repeated([width, relief, height], grid, window, rng)] if grid and rng.random() < 0.8 else []
        if rng.random() < 0.4:
            row = [(x + step / 2, across, extents[2] / 2) for x in columns]
            parts.append(repeated([step / 6, 2 * relief, extents[2]], row, pillar, rng))
        surfaces += placed(parts, np.zeros(3), 90 * turn)
    return surfaces


def repeated(extents: list[float], places: list[tuple], texture: np.ndarray, rng: Generator) -> Surface:
    box = trimesh.creation.box(extents)
    copies: Any = trimesh.util.concatenate([box.copy().apply_translation(place) for place in places])
    return Surface(copies, np.tile(projected_uv(box, rng.uniform(0.6, 2.5), rng), (len(places), 1, 1)), texture)


def thing(objects: Sequence[Surface], texture: np.ndarray, rng: Generator) -> Surface:
    if objects and rng.random() < 0.5:
        chosen = objects[int(rng.integers(len(objects)))]
        mesh, uv, texture = chosen.mesh.copy(), chosen.uv, chosen.texture
    else:
        mesh = random_part(rng)
        uv = projected_uv(mesh, rng.uniform(1, 3), rng)
    mesh.vertices = Rotation.random(rng=rng).apply(mesh.vertices - mesh.centroid) * rng.uniform(0.3, 0.9) / mesh.scale
    return Surface(mesh.apply_translation([0, 0, -0.8 * mesh.bounds[0, 2]]), uv, texture)


def placed(surfaces: Sequence[Surface], place: np.ndarray, degrees: float) -> list[Surface]:
    pose = trimesh.transformations.compose_matrix(angles=[0, 0, np.radians(degrees)], translate=place)
    return [Surface(each.mesh.apply_transform(pose), each.uv, each.texture) for each in surfaces]


def looking_at(target: np.ndarray, distance: float, azimuth_deg: float, elevation_deg: float) -> np.ndarray:
    """`cam_from_world` of an upright camera."""
    direction = Rotation.from_euler("yz", [-elevation_deg, azimuth_deg], degrees=True).apply([1, 0, 0])
    return look_at(target + distance * direction, target)


def snapshots(plots: tuple[int, int], count: int, rng: Generator) -> list[np.ndarray]:
    """`cam_from_world` for views from above the roofs, of random places and from random sides."""
    targets = rng.uniform([1, 1, 0], [PLOT * plots[0] - 1, PLOT * plots[1] - 1, 0], (count, 3))
    return [looking_at(target, *rng.uniform([5, 0, 40], [7, 360, 70])) for target in targets]
