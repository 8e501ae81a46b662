"""A ray caster for textured meshes, with exact cameras and depth."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numba
import numpy as np
import trimesh
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene

from oma_features.core.types import Size
from oma_features.synthetic.textures import Atlas, read_atlas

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
        self.sun = sun
        triangles = np.concatenate([s.mesh.triangles for s in surfaces])
        self.scene, self.normals = embree_scene(triangles), np.concatenate([s.mesh.face_normals for s in surfaces])
        self.uv = np.concatenate([s.uv for s in surfaces], dtype=np.float32)
        textures = {id(s.texture): s.texture for s in surfaces}
        numbers = {key: number for number, key in enumerate(textures)}
        self.atlas = Atlas.of(list(textures.values()))
        self.textures = np.repeat([numbers[id(s.texture)] for s in surfaces], [len(s.uv) for s in surfaces])
        texels = (
            np.abs(np.linalg.det(self.uv[:, 1:] - self.uv[:, :1])) / 2 * self.atlas.layout[self.textures, 0, 1:].prod(1)
        )
        self.densities = np.sqrt(texels / trimesh.triangles.area(triangles).clip(1e-12))  # Texels to a unit of length.

    def render(self, K: np.ndarray, cam_from_world: np.ndarray, size: Size, samples: int = 2) -> np.ndarray:
        """An RGB image (H, W, 3) of uint8, from `samples`² rays a pixel."""
        origin, rays = camera_rays(K, cam_from_world, size, samples)
        hits = self.scene.run(np.broadcast_to(origin, rays.shape), rays, output=1)
        faces, depths = hits["primID"], np.where(hits["primID"] >= 0, hits["tfar"], 0)
        sun = (np.array(self.sun) / np.linalg.norm(self.sun)).astype(np.float32)
        points = cv2.transform((rays * depths[:, None])[None], np.column_stack([np.eye(3), origin + 1e-3 * sun]))[0]
        lit = self.scene.run(points, np.broadcast_to(sun, points.shape), query="OCCLUDED") < 0
        light = AMBIENT + 0.65 * (self.normals @ sun).astype(np.float32).clip(0)[faces] * lit
        footprints = depths * (self.densities / (K[0, 0] * samples)).astype(np.float32)[faces]
        colours = shade(self.atlas, self.textures, self.uv, faces, hits["u"], hits["v"], footprints, light)
        image = cv2.resize(colours.reshape(size[1] * samples, -1, 3), size, interpolation=cv2.INTER_AREA)
        return cv2.convertScaleAbs(image, alpha=255)

    def depth(self, K: np.ndarray, cam_from_world: np.ndarray, size: Size) -> np.ndarray:
        """(H, W): the camera's z at each pixel's centre, infinite for the sky."""
        origin, rays = camera_rays(K, cam_from_world, size, 1)
        hits = self.scene.run(np.broadcast_to(origin, rays.shape), rays, output=1)
        return np.where(hits["primID"] >= 0, hits["tfar"], np.inf).reshape(size[::-1])


@numba.njit(cache=True, nogil=True, fastmath=True)
def shade(
    atlas: Atlas,
    textures: np.ndarray,
    uv: np.ndarray,
    faces: np.ndarray,
    second: np.ndarray,
    third: np.ndarray,
    footprints: np.ndarray,
    light: np.ndarray,
) -> np.ndarray:
    """Each ray's colour. `second` and `third` weigh those corners of the face that it hits."""
    colours = np.empty((len(faces), 3), np.float32)
    for ray, face in enumerate(faces):
        (red, green, blue), gain = SKY, 1.0
        if face >= 0:
            first, gain = 1 - second[ray] - third[ray], light[ray]
            u = first * uv[face, 0, 0] + second[ray] * uv[face, 1, 0] + third[ray] * uv[face, 2, 0]
            v = first * uv[face, 0, 1] + second[ray] * uv[face, 1, 1] + third[ray] * uv[face, 2, 1]
            red, green, blue = read_atlas(atlas, textures[face], u, v, footprints[ray])
        colours[ray, 0], colours[ray, 1], colours[ray, 2] = gain * red, gain * green, gain * blue
    return colours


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
