"""The page's thumbnails and sample matches. Both are few, since decoding images is most of a report's cost."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np

from oma_features.colmap.inspection import read_inliers
from oma_features.core.images import Picture, load_mask, shrunk
from oma_features.core.orientation import STORED_AXES
from oma_features.core.photos import Photo

Item = TypeVar("Item")

THUMBNAIL_SIZE, SAMPLE_SIZE = 240, 512
MAX_LINES = 400
OUTLINE = (94, 234, 212)


class Album:
    """A job's images. `read` gives one at a size or above, and may have it decoded already."""

    def __init__(self, folder: Path, photos: Sequence[Photo], read: Callable[[Photo, int], Picture]) -> None:
        self.folder, self.photos, self.read = folder, {photo.name: photo for photo in photos}, read

    def has(self, name: str) -> bool:
        return name in self.photos

    def without_folder(self, text: str, name: str) -> str:
        """The text with an image's name in place of its path."""
        photo = next(iter(self.photos.values()))
        return text.replace(str(photo.path.parents[photo.name.count("/")] / name), name)

    def picture(self, name: str, size: int) -> Picture:
        return self.read(self.photos[name], size)

    def mask(self, name: str) -> np.ndarray | None:
        path = (self.folder / "masks" / name).with_suffix(".png")
        if not path.is_file():
            return None
        return load_mask(path, self.photos[name].size)

    def thumbnail(self, name: str) -> dict[str, Any]:
        """What lies outside a mask is dimmed."""
        picture = self.picture(name, THUMBNAIL_SIZE)
        pixels = reduced(picture.bytes, THUMBNAIL_SIZE)
        mask = self.mask(name) if picture.mask is None else picture.mask
        if mask is None:
            return {"thumbnail": data_url(pixels)}
        inside = cv2.resize(mask.astype(np.uint8), pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        pixels = np.where(inside[..., None], pixels, pixels // 3)
        outlines, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(pixels, outlines, -1, OUTLINE, 1, cv2.LINE_AA)
        return {"thumbnail": data_url(pixels), "mask_share": round(np.count_nonzero(mask) / mask.size, 4)}

    def sample(self, pair: Sequence[str]) -> list[dict[str, Any]]:
        """For each image of a verified pair: the picture, and its ends of the matches as shares of its sides."""
        sides = []
        for name, stored in zip(pair, read_inliers(self.folder / "database.db", pair), strict=True):
            pixels = reduced(self.picture(name, SAMPLE_SIZE).bytes, SAMPLE_SIZE)
            axes = STORED_AXES[self.photos[name].orientation]
            upright = (stored[spread(range(len(stored)), MAX_LINES)] - 0.5) @ axes + 0.5
            aspect = pixels.shape[1] / pixels.shape[0]
            sides.append({"name": name, "picture": data_url(pixels), "aspect": aspect, "xy": upright.round(4).tolist()})
        return sides


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` of the items, evenly spaced from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def reduced(pixels: np.ndarray, size: int) -> np.ndarray:
    while max(pixels.shape[:2]) >= 2 * size and min(pixels.shape[:2]) > 1:  # Halving is many times faster.
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return shrunk(pixels, (pixels.shape[1], pixels.shape[0]), size)


def data_url(pixels: np.ndarray) -> str:
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 80])
    return f"data:image/jpeg;base64,{b64encode(jpeg.tobytes()).decode()}"
