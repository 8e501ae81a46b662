"""EXIF orientation: how the pixels stored in a file relate to the picture that a viewer shows."""

import struct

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
# By tag: what makes the stored picture upright.
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_of(file: Image.Image) -> Image.Exif:
    """Empty if it is damaged, which does the pixels no harm."""
    try:
        return file.getexif()
    except (SyntaxError, struct.error):
        return Image.Exif()


def orientation_of(file: Image.Image) -> int:
    """The EXIF tag, 1 to 8. Missing and invalid tags mean upright."""
    tag = exif_of(file).get(ExifTags.Base.Orientation)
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
