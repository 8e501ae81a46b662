"""What spoils an object's mask: a hand before it, and a segmenter's ragged edge."""

import cv2
import numpy as np
from numpy.random import Generator

from oma_features.synthetic.warps import rotation


def hand(size: int, grip: Generator, rng: Generator) -> np.ndarray:
    """(size, size) bool: an arm, a palm and bent fingers that reach in. `grip` shapes it, and `rng` shakes it."""
    scale, turn = size * grip.uniform(0.5, 1.1), rotation(grip.uniform(0, 2 * np.pi) + rng.normal(0, 0.15))[:2, :2]
    wrist = size / 2 + turn @ [-grip.uniform(0.25, 0.5) * size - 0.3 * scale, 0] + rng.normal(0, 0.06 * size, 2)
    limbs = [(np.array([[-2.0, 0], [0, 0]]), 0.36)]
    for across in (-0.24, -0.135, -0.045, 0.045, 0.135):
        headings = grip.uniform(0.5, 3) * across + np.cumsum(grip.normal(0, 0.2, 3))
        bones = np.column_stack([np.cos(headings), np.sin(headings)]) * grip.uniform(0.1, 0.2)
        limbs.append((np.cumsum(np.vstack([[0.1, across], bones]), 0), grip.uniform(0.06, 0.1)))
    drawn = np.zeros((size, size), np.uint8)
    for joints, width in limbs:
        line = (wrist + scale * joints @ turn.T).astype(np.int32)
        cv2.polylines(drawn, [line], False, 1, max(1, round(width * scale)))
    return drawn > 0


def skin(image: np.ndarray, fingers: np.ndarray, rng: Generator) -> np.ndarray:
    """The image with the hand painted in, over its own soft shadow."""
    soft = cv2.blur(fingers.astype(np.float32), (len(image) // 12 + 1,) * 2)
    shadow = np.roll(soft, rng.normal(0, len(image) / 30, 2).astype(int), (0, 1)) * rng.uniform(0, 0.5)
    tone = (rng.uniform(0.3, 0.95) * np.array([1, rng.uniform(0.6, 0.8), rng.uniform(0.45, 0.6)])).astype(np.float32)
    return np.where(fingers[..., None], tone * (0.5 + 0.5 * soft[..., None]), image * (1 - shadow[..., None]))


def ragged(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """Move the mask's edge in or out by a few pixels, unevenly."""
    noise = rng.normal(rng.normal(0.5, 0.08), rng.uniform(0.03, 0.2), (12, 12)).astype(np.float32)
    level = cv2.resize(noise, mask.shape[::-1], interpolation=cv2.INTER_CUBIC).clip(0.03, 0.97)
    return cv2.GaussianBlur(mask.astype(np.float32), (0, 0), rng.uniform(1, 3)) > level
