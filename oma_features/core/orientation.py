"""EXIF orientation: how the pixels stored in a file relate to the picture that a viewer shows."""

import numpy as np
from PIL import ExifTags, Image

from oma_features.core.types import Size

# By tag: the stored axes as rows over the upright ones.
STORED_AXES = {
    1: [[1, 0], [0, 1]],
    2: [[-1, 0], [0, 1]],
    3: [[-1, 0], [0, -1]],
    4: [[1, 0], [0, -1]],
    5: [[0, 1], [1, 0]],
    6: [[0, 1], [-1, 0]],
    7: [[0, -1], [-1, 0]],
    8: [[0, -1], [1, 0]],
}


def orientation_of(file: Image.Image) -> int:
    """The EXIF tag, 1 to 8. Missing and invalid tags mean upright."""
    tag = file.getexif().get(ExifTags.Base.Orientation)
    return int(tag) if tag in STORED_AXES else 1


def stored_size(upright: Size, orientation: int) -> Size:
    return (upright[1], upright[0]) if orientation > 4 else upright


def to_stored(xy: np.ndarray, upright: Size, orientation: int) -> np.ndarray:
    """Points (..., 2) of the upright picture, in the stored pixel grid."""
    centred = xy - (np.array(upright) - 1) / 2
    return centred @ np.array(STORED_AXES[orientation]).T + (np.array(stored_size(upright, orientation)) - 1) / 2


def to_upright(xy: np.ndarray, upright: Size, orientation: int) -> np.ndarray:
    """The inverse of `to_stored`."""
    centred = xy - (np.array(stored_size(upright, orientation)) - 1) / 2
    return centred @ np.array(STORED_AXES[orientation]) + (np.array(upright) - 1) / 2


def turn_upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    """An array (H, W, ...) in the stored grid, as a viewer would show it."""
    step_x, step_y = np.sum(STORED_AXES[orientation], 1)
    flipped = stored[::step_y, ::step_x]
    return flipped.swapaxes(0, 1) if orientation > 4 else flipped
