"""A procedural scene, and cameras that circle it."""

import colorsys

import cv2
import numpy as np
import trimesh
from numpy.random import Generator

from oma_features.synthetic.renderer import Surface, look_at


def still_life(rng: Generator) -> list[Surface]:
    """Painted solids on a painted floor, within about one unit of the origin."""
    shapes = trimesh.creation
    solids = [
        (shapes.box([0.55, 0.55, 0.9]), (0.0, 0.05)),
        (shapes.cylinder(0.22, 0.55, sections=48), (0.75, 0.2)),
        (shapes.icosphere(4, 0.26), (-0.35, -0.7)),
        (shapes.cone(0.28, 0.65, sections=48), (-0.7, 0.35)),
        (shapes.torus(0.24, 0.1), (0.5, -0.62)),
        (shapes.box([0.6, 0.3, 0.28]), (0.1, 0.85)),
    ]
    surfaces = [painted(shapes.box([4.4, 4.4, 0.1]).apply_translation([0, 0, -0.05]), 4.4, 1024, rng)]
    for mesh, (x, y) in solids:
        mesh.apply_transform(trimesh.transformations.rotation_matrix(rng.uniform(0, np.pi), [0, 0, 1]))
        surfaces.append(painted(mesh.apply_translation([x, y, -mesh.bounds[0, 2]]), 2.0, 512, rng))
    return surfaces


def orbit(count: int, degrees: float, rng: Generator) -> list[np.ndarray]:
    """`cam_from_world` for hand-held views along an arc around the scene."""
    angles = np.radians(np.linspace(0, degrees, count, endpoint=False))
    places = np.column_stack([2.7 * np.cos(angles), 2.7 * np.sin(angles), np.full(count, 1.8)])
    return [look_at(place + rng.normal(0, 0.1, 3), rng.normal([0, 0, 0.2], 0.05)) for place in places]


def painted(mesh: trimesh.Trimesh, span: float, texels: int, rng: Generator) -> Surface:
    """A mesh with a new texture, `span` units wide."""
    return Surface(mesh, projected_uv(mesh, span, rng), random_texture(texels, rng))


def projected_uv(mesh: trimesh.Trimesh, span: float, rng: Generator) -> np.ndarray:
    """Project a texture, `span` units wide, along the axis that each face most nearly looks at."""
    facing = np.abs(mesh.face_normals).argmax(1)
    across = (facing[:, None, None] + [1, 2]) % 3
    side = 2 * facing + (np.take_along_axis(mesh.face_normals, facing[:, None], 1)[:, 0] > 0)
    return np.take_along_axis(mesh.triangles, across, 2) / span + rng.random((6, 2))[side, None]


def random_texture(size: int, rng: Generator) -> np.ndarray:
    """Overlapping polygons in shades of one colour, under noise at several scales."""
    hue = np.array(colorsys.hsv_to_rgb(rng.random(), 0.35, 0.75))
    texture = np.full((size, size, 3), hue, np.float32)
    for radius in np.sort(rng.uniform(2, 6, size**2 // 250) ** 2)[::-1]:
        corners = rng.uniform(0, size, 2) + rng.normal(0, radius / 2, (rng.integers(3, 7), 2))
        colour = hue * rng.uniform(0.4, 1.3) + rng.normal(0, 0.04, 3)
        cv2.fillConvexPoly(texture, cv2.convexHull(corners.astype(np.int32)), colour.tolist())
    for cells in (size // 64, size // 16, size // 4):
        noise = rng.normal(0, 0.04, (cells, cells)).astype(np.float32)
        texture += cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC)[..., None]
    return cv2.GaussianBlur(texture, (0, 0), 0.7).clip(0, 1)
