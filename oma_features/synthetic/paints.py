"""The colours of an object's surface: its own texture, or a new one, so that a few meshes make many objects."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from oma_features.synthetic.renderer import read_texture
from oma_features.synthetic.solids import Hits

SIDE = 384  # Of a made-up texture.


@dataclass(frozen=True)
class Paint:
    texture: np.ndarray  # (H, W, 3) uint8
    mixing: np.ndarray  # (3, 4), from the texture's colours and 1 to the surface's
    span: float = 1.0  # About how many lengths of the object the texture is wide.
    shifts: np.ndarray | None = (
        None  # (6, 2): it is projected along the axes, from these places. None: by the mesh's uv.
    )

    def colours(self, hits: Hits, pixels_across: float) -> np.ndarray:
        uv, texture = hits.uv, self.texture
        if self.shifts is not None:
            facing = np.abs(hits.normals).argmax(1)[:, None]
            side = 2 * facing + (np.take_along_axis(hits.normals, facing, 1) > 0)
            uv = (
                np.take_along_axis(hits.points, (facing + np.arange(1, 3)) % 3, 1) / self.span + self.shifts[side[:, 0]]
            )
        while len(texture) > max(64, 1.5 * self.span * pixels_across):  # Finer detail would alias.
            texture = cv2.resize(texture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        texels = read_texture(texture, uv.astype(np.float32)).astype(np.float32)
        return cv2.transform(texels[None], self.mixing / [255, 255, 255, 1])[0].clip(0.01, 1)


def own_paint(texture: np.ndarray, rng: Generator) -> Paint:
    channels = rng.permutation(3) if rng.random() < 0.6 else np.arange(3)
    return Paint(texture, np.eye(3, 4)[channels] * rng.uniform(0.8, 1.3), span=2.5)


def new_paint(photos: Sequence[np.ndarray], rng: Generator) -> Paint:
    """A photo, at full contrast or washed out; or a plain colour with a few labels and specks."""
    colour = rng.random(3) ** 1.5 * 0.9 + 0.03 if rng.random() < 0.7 else np.full(3, rng.uniform(0.08, 0.9))
    photo, shifts = photos[int(rng.integers(len(photos)))], rng.random((6, 2), np.float32)
    if rng.random() < 0.45:
        contrast = min(1.0, rng.uniform(0.1, 1.6))
        mixing = np.column_stack([contrast * np.eye(3), (1 - contrast) * colour])
        return Paint(photo, mixing, rng.uniform(1, 2.5), shifts)
    wear = cv2.resize(cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), (SIDE, SIDE))
    shades = 255 * colour * (1 + rng.uniform(0, 0.3) * np.linspace(-1, 1, 256)[:, None])
    texture = cv2.applyColorMap(wear, shades.clip(0, 255).astype(np.uint8)[:, None])
    for _ in range(rng.integers(12)):
        (x, y), (width, height) = rng.integers(SIDE - 20, size=2), rng.integers(12, 140, 2)
        label = texture[y : y + height, x : x + width]
        label[:] = cv2.resize(photo[y:, x:] if min(photo.shape[:2]) > SIDE else photo, label.shape[1::-1])
        if rng.random() < 0.7:
            lettered(label, rng)
    ink = (255 * (colour + rng.uniform(0.1, 0.7) * (rng.integers(2) - colour))).tolist()
    for x, y in rng.integers(SIDE, size=(int(600 * rng.random() ** 3), 2)).tolist():
        cv2.line(texture, (x, y), (x + x % 3, y + y % 2), ink, 1, cv2.LINE_AA)
    return Paint(texture, np.eye(3, 4), rng.uniform(1.2, 2.2), shifts)


def lettered(label: np.ndarray, rng: Generator) -> None:
    label[:] = 255 * rng.random(3) ** 1.5 if rng.random() < 0.5 else rng.choice([25, 230])
    height, ink = int(rng.uniform(2.4, 6) ** 2), [255 - level for level in label[0, 0].tolist()]
    for line in range(1, rng.integers(1, 2 + len(label) // height)):
        text = "".join(rng.choice(list(string.ascii_letters + " " * 10), 24))
        cv2.putText(label, text, (3, line * height), cv2.FONT_HERSHEY_SIMPLEX, height / 32, ink, 1, cv2.LINE_AA)
