"""A model's points and cameras, stood upright and scaled for the page's 3D view."""

from base64 import b64encode
from typing import Any

import numpy as np


def view_of(xyz: np.ndarray, rgb: np.ndarray, poses: dict[int, dict[str, Any]], most: int) -> dict[str, Any]:
    """The bulk of the cloud ends up within one unit of the origin. `poses` are by position in the page's images."""
    matrices = np.array([pose["cam_from_world"] for pose in poses.values()]).reshape(-1, 3, 4)
    rotations = matrices[:, :, :3]
    places = -np.einsum("nji,nj->ni", rotations, matrices[:, :, 3])
    # In random order, so that the page can draw only the first ones while a slow machine turns the view.
    chosen = np.random.default_rng(0).choice(len(xyz), min(len(xyz), most), replace=False)
    bulk = xyz[chosen[:5000]] if len(xyz) else places
    centre = np.median(bulk, 0)
    radius = np.quantile(np.linalg.norm(bulk - centre, axis=1), 0.85) or 1
    axes = level_axes(rotations)

    cameras = []
    for (image, pose), rotation, place in zip(poses.items(), rotations, places, strict=True):
        K = np.array(pose["K"])
        half_sides = np.abs(K[:2, 2] / K.diagonal()[:2])
        vectors = np.vstack([(place - centre) / radius, rotation * np.append(half_sides, 1)[:, None]]) @ axes.T
        cameras.append(
            {"image": image} | dict(zip(("at", "right", "down", "ahead"), vectors.round(4).tolist(), strict=True))
        )
    return {
        "xyz": b64encode(((xyz[chosen] - centre) @ axes.T / radius).astype("<f4").tobytes()).decode(),
        "rgb": b64encode(rgb[chosen].tobytes()).decode(),
        "points": len(xyz),
        "cameras": cameras,
    }


def level_axes(rotations: np.ndarray) -> np.ndarray:
    """Rows right, down and ahead, for a level camera that looks the way the middle one does.

    People tilt a camera far more than they roll it, so down is the direction most nearly square to all x axes.
    """
    rights, downs, aheads = rotations.swapaxes(0, 1)
    down = np.linalg.eigh(rights.T @ rights + 0.01 * aheads.T @ aheads)[1][:, 0]
    down *= np.copysign(1, (downs @ down).sum())
    ahead = np.cross(rights[len(rights) // 2], down)
    ahead = ahead if np.linalg.norm(ahead) > 0.1 else np.cross(downs[len(downs) // 2], down)
    ahead /= np.linalg.norm(ahead)
    return np.array([np.cross(down, ahead), down, ahead])
