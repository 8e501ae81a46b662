"""A cloud from all around, in one picture."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

BACKGROUND = (236, 238, 241)
SIDE = 360


def turntable(points: np.ndarray, colours: np.ndarray, normals: np.ndarray, spacing: float) -> np.ndarray:
    """Six views (RGB) of a cloud about the origin, z up: in its colours, and below them its bare shape."""
    scale = 0.47 * SIDE / np.percentile(np.linalg.norm(points, axis=1), 99.9)
    kernel = np.ones((2 * round(0.8 * spacing * scale) + 1,) * 2, np.uint8)
    columns = []
    for azimuth in range(0, 360, 60):
        turn = Rotation.from_euler("zx", [azimuth, 110], degrees=True).as_matrix()
        local, facing = points @ turn.T, normals @ turn.T
        order = np.argsort(-local[:, 2])
        x, y = (local[order, :2] * scale + SIDE / 2).clip(0, SIDE - 1).astype(int).T
        nearest = np.zeros((SIDE, SIDE), np.float32)  # Each pixel's place in `order`, from 1.
        nearest[y, x] = np.arange(1, len(order) + 1)
        shades = 70 + 140 * np.abs(facing @ [0.3, 0.45, 0.84])[:, None] * [0.9, 0.95, 1]
        shown = cv2.dilate(nearest, kernel).astype(int)
        columns.append(np.vstack([np.vstack([BACKGROUND, each[order]])[shown] for each in (colours, shades)]))
    return np.hstack(columns).astype(np.uint8)
