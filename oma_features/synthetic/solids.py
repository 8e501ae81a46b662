"""Objects that are ready to be rendered many times: read from mesh files, or made up."""

from typing import NamedTuple

import numpy as np
import trimesh
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from oma_features.core.types import Size
from oma_features.synthetic.renderer import camera_rays, embree_scene

CREASE_COSINE = 0.8  # Corners whose smooth normal is further from their face's lie on a sharp edge.


class Hits(NamedTuple):
    """Where N of a camera's rays meet an object, in the object's frame."""

    pixels: np.ndarray  # (N,), counted row by row
    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3), not quite of unit length
    uv: np.ndarray  # (N, 2)


class Solid:
    """A mesh, centred and scaled to a longest side of 1. `uv` is as a `Surface` has it."""

    def __init__(self, mesh: trimesh.Trimesh, uv: np.ndarray | None = None) -> None:
        mesh = trimesh.Trimesh((mesh.vertices - mesh.bounds.mean(0)) / mesh.extents.max(), mesh.faces)  # Joins seams.
        flat, smooth = mesh.face_normals[:, None], mesh.vertex_normals[mesh.faces]
        normals = np.where((flat * smooth).sum(2, keepdims=True) > CREASE_COSINE, smooth, flat)
        self.corners = np.concatenate([normals, normals[..., :2] if uv is None else uv], 2, dtype=np.float32)
        self.outline = mesh.vertices[:: max(1, len(mesh.vertices) // 500)]
        self.area, self.scene = mesh.area, embree_scene(mesh.triangles)

    def cast(self, K: np.ndarray, cam_from_object: np.ndarray, size: Size) -> Hits:
        origin, rays = camera_rays(K, cam_from_object, size, 1)
        found = self.scene.run(np.broadcast_to(origin, rays.shape), rays, output=1)
        rows = np.flatnonzero(found["primID"] >= 0)
        u, v, depth = (found[name][rows] for name in ("u", "v", "tfar"))
        mixed = np.einsum("cn,nca->na", np.stack([1 - u - v, u, v]), self.corners.take(found["primID"][rows], 0))
        return Hits(rows, origin + rays.take(rows, 0) * depth[:, None], mixed[:, :3], mixed[:, 3:])

    def lit(self, points: np.ndarray, towards: np.ndarray) -> np.ndarray:
        return self.scene.run(points + 0.01 * towards, np.broadcast_to(towards, points.shape)) < 0


def random_solid(rng: Generator) -> Solid:
    """A box, bar or turned vessel, with up to four smaller ones stuck on."""
    parts = [random_part(rng)]
    for _ in range(rng.integers(5)):
        part = random_part(rng).apply_scale(rng.uniform(0.3, 0.8))
        turn = Rotation.random(rng=rng) if rng.random() < 0.4 else Rotation.create_group("O")[rng.integers(24)]
        part.vertices = turn.apply(np.array(part.vertices)) + rng.choice(parts[rng.integers(len(parts))].vertices)
        parts.append(part)
    return Solid(sum(parts[1:], parts[0]))


def random_part(rng: Generator) -> trimesh.Trimesh:
    kind = rng.random()
    if kind < 0.45:  # Between a ball and a box.
        mesh = trimesh.creation.icosphere(4)
        mesh.vertices /= np.linalg.norm(mesh.vertices, ord=rng.choice([2, 3, 5, 10, 40]), axis=1, keepdims=True)
        return mesh.apply_scale(0.5 * rng.uniform([0.2, 0.35, 0.7], 1))
    if kind < 0.55:
        return trimesh.creation.torus(0.4, rng.uniform(0.04, 0.15), 48, 16)
    heights = np.linspace(-0.5, 0.5, 24) * rng.uniform(0.5, 1.3)
    radii = np.interp(np.linspace(0, 1, 24), np.linspace(0, 1, 5), np.exp(rng.normal(-1.1, rng.uniform(0, 0.4), 5)))
    outside = np.column_stack([radii, heights])
    inside = (outside * [0.92, 1])[:0:-1] if rng.random() < 0.4 else outside[:0]
    profile = np.vstack([outside[0] * [0, 1], outside, inside])
    return trimesh.creation.revolve(np.vstack([profile, profile[-1] * [0, 1]]), sections=48)
