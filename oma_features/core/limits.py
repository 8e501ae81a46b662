"""The largest input that a job takes. More is a mistake, and is refused from headers and counts, before any work."""

from oma_features.core.errors import ImageError, InputError
from oma_features.core.types import Size

MAX_PIXELS = 1_000_000_000
MAX_IMAGES = 500_000
MAX_VIDEO_FRAMES = 1_000_000
MAX_PAIRS = 10_000_000


def check_pixels(size: Size, name: object) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ImageError(
            f"{name} is {size[0]}×{size[1]}, over the limit of {MAX_PIXELS:,} pixels: shrink it, or cut it into tiles"
        )


def check_images(count: int, folder: object) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{folder} is over the limit of {MAX_IMAGES:,} images: give a part of them at a time")


def check_frames(count: int, video: object) -> None:
    if count > MAX_VIDEO_FRAMES:
        raise InputError(f"{video} is over the limit of {MAX_VIDEO_FRAMES:,} frames: cut it shorter")


def check_pairs(count: int, source: object) -> None:
    if count > MAX_PAIRS:
        raise InputError(
            f"{source} gives {count:,} pairs, over the limit of {MAX_PAIRS:,}: use --pairs auto, or list fewer"
        )
