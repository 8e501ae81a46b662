"""Lamps, and how a surface reflects them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from oma_features.synthetic.solids import Hits, Solid


@dataclass(frozen=True)
class Lighting:
    """Distant lamps, in the camera's frame. The first may cast shadows."""

    directions: np.ndarray  # (L, 3) towards them
    powers: np.ndarray  # (L, 3)
    ambient: float
    gloss: float  # The brightness of highlights, which stay behind as the surface turns.
    shininess: float
    shadows: bool

    @classmethod
    def random(cls, rng: Generator) -> "Lighting":
        count, ambient = rng.integers(1, 7), rng.uniform(0.25, 0.8)
        directions = unit(rng.normal([0, -0.5, -0.6], 0.7, (count, 3)))
        powers = rng.dirichlet(np.full(count, 2))[:, None] * np.exp(rng.normal(0, 0.06, (count, 3))) * (1.4 - ambient)
        gloss = rng.uniform(0.05, 0.6) if rng.random() < 0.65 else 0.0
        return cls(directions, powers.astype(np.float32), ambient, gloss, 2 ** rng.uniform(3, 8), rng.random() < 0.4)

    def turned(self, rotation: np.ndarray) -> "Lighting":
        return replace(self, directions=self.directions @ rotation.T.astype(np.float32))

    def shade(self, solid: Solid, hits: Hits, colours: np.ndarray, cam_from_object: np.ndarray) -> np.ndarray:
        """Blinn and Phong's model. `cam_from_object` may stretch and mirror."""
        back = np.linalg.inv(cam_from_object[:, :3]).astype(np.float32)
        normals, eye = unit(hits.normals @ back), unit(-cam_from_object[None, :, 3])
        normals *= np.where(normals @ eye.T < -0.3, np.float32(-1), np.float32(1))  # The back of an open surface.
        facing = np.maximum(self.directions @ normals.T, 0)
        if self.shadows:
            facing[0] *= solid.lit(hits.points, unit(self.directions[:1] @ back.T)[0])
        shaded = colours * (self.ambient + facing.T @ self.powers)
        if self.gloss:
            mirrored = np.maximum(unit(self.directions + eye) @ normals.T - 1, -40 / self.shininess)
            shaded += (np.exp(self.shininess * mirrored) * facing).T @ self.powers * self.gloss / self.powers.mean()
        return shaded


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.sqrt(np.einsum("na,na->n", vectors, vectors) + 1e-12)[:, None]).astype(np.float32, copy=False)
