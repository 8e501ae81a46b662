"""A ray caster for textured meshes, with exact cameras and depth."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import trimesh
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene

from oma_features.core.types import Size

SKY = (0.75, 0.82, 0.9)
AMBIENT = 0.5


@dataclass(frozen=True, eq=False)
class Surface:
    mesh: trimesh.Trimesh
    uv: np.ndarray  # (F, 3, 2) for each face's corners: 0 to 1 spans the texture, which repeats; v runs downwards.
    texture: np.ndarray  # (H, W, 3) float32 in [0, 1]


class Renderer:
    """Matte surfaces under a sun that casts shadows. `sun` points towards it."""

    def __init__(self, surfaces: Sequence[Surface], sun: Sequence[float] = (0.4, -0.3, 0.85)) -> None:
        self.surfaces, self.sun = surfaces, np.array(sun, np.float32) / np.linalg.norm(sun).astype(np.float32)
        self.scene = embree_scene(np.concatenate([s.mesh.triangles for s in surfaces]))
        self.uv = np.concatenate([s.uv for s in surfaces], dtype=np.float32)
        self.owner = np.repeat(np.arange(len(surfaces)), [len(s.uv) for s in surfaces])
        self.sunlight = (np.concatenate([s.mesh.face_normals for s in surfaces]) @ self.sun).astype(np.float32).clip(0)

    def render(self, K: np.ndarray, cam_from_world: np.ndarray, size: Size, samples: int = 2) -> np.ndarray:
        """An RGB image (H, W, 3) of uint8, from `samples`² rays a pixel."""
        origin, rays = camera_rays(K, cam_from_world, size, samples)
        hits = self.scene.run(np.broadcast_to(origin, rays.shape), rays, output=1)
        rows = np.flatnonzero(hits["primID"] >= 0)
        faces, u, v = hits["primID"][rows], hits["u"][rows], hits["v"][rows]
        uv = np.einsum("cn,nca->na", np.stack([1 - u - v, u, v]), self.uv[faces]) % 1
        points = origin + rays[rows] * hits["tfar"][rows, None] + 1e-3 * self.sun
        lit = self.scene.run(points, np.broadcast_to(self.sun, points.shape)) < 0

        colours = np.tile(np.array(SKY, np.float32), (len(rays), 1))
        for number, surface in enumerate(self.surfaces):
            own = self.owner[faces] == number
            colours[rows[own]] = read_texture(surface.texture, uv[own])
        colours[rows] *= (AMBIENT + 0.65 * self.sunlight[faces] * lit)[:, None]
        image = cv2.resize(colours.reshape(size[1] * samples, -1, 3), size, interpolation=cv2.INTER_AREA)
        return np.rint(255 * image.clip(0, 1)).astype(np.uint8)

    def depth(self, K: np.ndarray, cam_from_world: np.ndarray, size: Size) -> np.ndarray:
        """(H, W): the camera's z at each pixel's centre, infinite for the sky."""
        origin, rays = camera_rays(K, cam_from_world, size, 1)
        hits = self.scene.run(np.broadcast_to(origin, rays.shape), rays, output=1)
        return np.where(hits["primID"] >= 0, hits["tfar"], np.inf).reshape(size[::-1])


def embree_scene(triangles: np.ndarray) -> EmbreeScene:
    scene = EmbreeScene()
    TriangleMesh(scene, triangles.astype(np.float32))
    return scene


def camera_rays(K: np.ndarray, cam_from_world: np.ndarray, size: Size, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """The camera's centre, and its rays row by row, each one unit of depth long. The pose may stretch and mirror."""
    x, y = ((np.arange(side * samples, dtype=np.float32) + 0.5) / samples - 0.5 for side in size)
    along_x, along_y, first = np.linalg.inv(K @ cam_from_world[:3, :3]).T.astype(np.float32)
    rays = np.tile(y[:, None] * along_y + first, len(x)) + (x[:, None] * along_x).ravel()
    return np.linalg.solve(cam_from_world[:3, :3], -cam_from_world[:3, 3]).astype(np.float32), rays.reshape(-1, 3)


def read_texture(texture: np.ndarray, uv: np.ndarray) -> np.ndarray:
    # `remap` takes under 32,768 points a side.
    texels = np.pad(uv * np.array(texture.shape[1::-1], np.float32) - 0.5, ((0, 1024 - len(uv) % 1024), (0, 0)))
    read = cv2.remap(texture, texels.reshape(-1, 1024, 2), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return read.reshape(-1, 3)[: len(uv)]


def look_at(position: np.ndarray, target: np.ndarray) -> np.ndarray:
    """`cam_from_world` (3, 4) of an upright camera, in a world whose z is up."""
    forward = (target - position) / np.linalg.norm(target - position)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    rotation = np.stack([right, np.cross(forward, right), forward])
    return np.column_stack([rotation, -rotation @ position])
