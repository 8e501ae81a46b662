"""The background of an object video: a table within a round wall, drawn without a ray caster."""

import cv2
import numpy as np
from numpy.random import Generator

from oma_features.core.types import Size
from oma_features.synthetic.paints import lettered
from oma_features.synthetic.renderer import camera_rays
from oma_features.synthetic.scenes import random_texture


class Room:
    """The table's top is at z = `level`. The points `resting` (N, 3) shade it where they are close."""

    def __init__(self, radius: float, level: float, resting: np.ndarray, texels: int, rng: Generator) -> None:
        self.radius, self.level, self.texels = radius, level, texels
        table, wall = littered(texels, rng), littered(texels, rng)
        shadow: np.ndarray = np.zeros((texels, texels), np.float32)
        x, y = ((resting[resting[:, 2] < level + 0.3, :2] / radius + 1) * texels / 2).astype(int).T
        shadow[y, x] = 1
        shadow = cv2.GaussianBlur(shadow, (0, 0), 0.03 * texels / radius)
        self.texture = np.vstack([table * (1 - (shadow / (shadow.max() + 1e-9)).clip(0, 0.45)[..., None]), wall])

    def draw(self, K: np.ndarray, cam_from_world: np.ndarray, size: Size) -> np.ndarray:
        """(H, W, 3) float32, for a camera above the table and within the wall."""
        (x0, y0, z0), rays = camera_rays(K, cam_from_world, size, 1)
        x, y, z = rays.T.reshape(3, size[1], size[0]).copy()
        square, outwards = x * x + y * y + 1e-12, x0 * x + y0 * y
        to_wall = (np.sqrt(outwards**2 + square * (self.radius**2 - x0**2 - y0**2)) - outwards) / square
        to_table = (z0 - self.level) / np.maximum(-z, 1e-6)
        depth, table = np.minimum(to_wall, to_table), to_table < to_wall
        x, y, z = (x0 + depth * x) / self.radius, (y0 + depth * y) / self.radius, (z0 + depth * z - self.level)
        # Below the table's texture lie the two halves of the wall.
        u = np.where(table, (x + 1) / 2, np.abs(np.arctan2(y, x)) / np.pi)
        v = np.where(table, (y + 1) / 2, 1.01 + (y < 0) * np.float32(0.5) + z / (np.pi * self.radius))
        u, v = ((self.texels * w).astype(np.float32) for w in (u, v))
        return cv2.remap(self.texture, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def littered(texels: int, rng: Generator) -> np.ndarray:
    """A mottled surface, strewn with pictures and printed sheets."""
    ground = 0.5 * cv2.resize(random_texture(256, rng), (texels, texels), interpolation=cv2.INTER_CUBIC) + 0.22
    for cells in (texels // 12, texels // 4, texels):
        ground += cv2.resize(0.05 * rng.standard_normal((cells, cells), np.float32), (texels, texels))[..., None]
    for _ in range(60):
        sheet = np.rint(255 * random_texture(96, rng) ** 1.5).astype(np.uint8)
        if rng.random() < 0.4:
            lettered(sheet[: rng.integers(30, 96)], rng)
        placed = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), rng.uniform(0.04, 0.1) * texels / 96)
        placed[:, 2] = rng.triangular(0, texels / 2, texels, 2)
        cv2.warpAffine(sheet / np.float32(255), placed, (texels, texels), ground, borderMode=cv2.BORDER_TRANSPARENT)
    return cv2.GaussianBlur(ground[::-1], (0, 0), 0.7)  # Rows run along y, or up the wall.
