"""The one image loader. Models see a `Picture`: upright, no larger than the working size, with its mask."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import torch
from PIL import Image

from oma_features.core.decoding import LOSSY, decoded, deep_colour, has_deep_colour, opened, upright_size
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike
from oma_features.core.types import Size

MAX_SIZE = 1024
HUGE = 100_000_000  # Pixels. Larger images are shrunk before NumPy gets its copies of them.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".hif"}
SUFFIXES |= {".bmp", ".ppm", ".pgm"}

MaskLike = PathLike | Image.Image | np.ndarray | torch.Tensor


@dataclass(frozen=True, eq=False)
class Picture:
    """An image ready for work. Pass it wherever an image is taken, to decode the file only once."""

    pixels: np.ndarray  # (h, w, 3) RGB at the working size: uint8, or float32 in [0, 1]
    size: Size  # Of the whole upright image.
    mask: np.ndarray | None = None  # (H, W) bool, at `size`

    @property
    def zoom(self) -> np.ndarray:
        """Image pixels to a working pixel, along x and y."""
        return (np.array(self.size) / self.pixels.shape[1::-1]).astype(np.float32)

    def to_image(self, xy: np.ndarray) -> np.ndarray:
        return xy * self.zoom + (self.zoom - 1) / 2

    def to_working(self, xy: np.ndarray) -> np.ndarray:
        return (xy - (self.zoom - 1) / 2) / self.zoom

    def allows(self, xy: np.ndarray) -> np.ndarray:
        """Which points, in image pixels, lie inside the image and its mask."""
        inside = ((xy >= 0) & (xy <= np.array(self.size) - 1)).all(1)
        if self.mask is not None:
            x, y = np.rint(xy[inside]).astype(int).T
            inside[inside] = self.mask[y, x]
        return inside

    @property
    def blank(self) -> bool:
        """Whether every pixel is the same. A network would still fire on the image's corners."""
        return all((self.pixels[::step, ::step] == self.pixels[0, 0]).all() for step in (16, 1))

    @property
    def bytes(self) -> np.ndarray:
        """`pixels` as uint8."""
        return self.pixels if self.pixels.dtype == np.uint8 else np.rint(self.pixels * 255).astype(np.uint8)

    @cached_property
    def grey(self) -> np.ndarray:
        """(h, w) float32 in [0, 1], smoothed just enough to be interpolated and differentiated."""
        grey = cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY)
        kernel = cv2.getGaussianKernel(5, 0.6)
        return cv2.sepFilter2D(grey, cv2.CV_32F, kernel, kernel / (255 if grey.dtype == np.uint8 else 1))

    def tensor(self, device: torch.device) -> torch.Tensor:
        """(1, 3, h, w) float32 in [0, 1], stored channels last."""
        images = torch.from_numpy(self.pixels.copy()).to(device)[None].permute(0, 3, 1, 2)
        return images.float().div_(255) if images.dtype == torch.uint8 else images


ImageLike = MaskLike | Picture


def load_picture(image: ImageLike, mask: MaskLike | None = None, max_size: int | None = MAX_SIZE) -> Picture:
    """Read an image and shrink its long side to `max_size` (None: never). A `Picture` keeps the size it has."""
    if max_size is not None and max_size < 1:
        raise InputError(f"max_size must be at least 1, not {max_size}")
    if not isinstance(image, Picture):
        pixels, size = read_pixels(image, max_size)
        image = Picture(shrunk(pixels, size, max_size), size)
    return image if mask is None else replace(image, mask=load_mask(mask, image.size))


def shrunk(pixels: np.ndarray, size: Size, max_size: int | None) -> np.ndarray:
    """The pixels of an image of this `size`, with a long side of `max_size` at most."""
    factor = min(1.0, (max_size or np.inf) / max(size))
    working = [max(1, round(side * factor)) for side in size]
    # OpenCV averages by a whole factor many times faster than by any other.
    while pixels.shape[1] > 3 * working[0] and pixels.shape[0] % 2 == pixels.shape[1] % 2 == 0:
        if pixels.shape[1] % working[0] == pixels.shape[0] % working[1] == 0:
            break
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return pixels if working == list(pixels.shape[1::-1]) else cv2.resize(pixels, working, interpolation=cv2.INTER_AREA)


def load_mask(mask: MaskLike, size: Size) -> np.ndarray:
    """(H, W) bool, true where keypoints may lie: on all but black or, if the file has transparency, on the opaque."""
    name = f"The mask {mask}" if isinstance(mask, str | os.PathLike) else "The mask"
    if isinstance(mask, np.ndarray | torch.Tensor):
        levels, lossy = as_array(mask), False
    else:
        try:
            with opened(mask) as file:
                levels, lossy = mask_levels(decoded(file, mask)), file.format in LOSSY
        except ImageError as error:  # Skipping it like a broken photo would hide the mistake.
            raise InputError(str(error)) from error
    if levels.ndim == 3:
        cut_out = levels.shape[2] == 4 and (levels[..., 3].min() < levels[..., 3].max() or not levels[..., 3].any())
        levels = levels[..., 3] if cut_out else np.maximum.reduce([*np.moveaxis(levels[..., :3], 2, 0)])
    if levels.shape[::-1] != size:
        found = "×".join(map(str, levels.shape[::-1]))
        raise InputError(f"{name} is {found} but its image is {size[0]}×{size[1]}: give a mask of the image's size")
    if levels.dtype.kind == "f":
        return levels > 0.5
    # A bright mask that was ever compressed has faint noise of many levels. Labels are few.
    noisy = levels.max() >= 128 and (lossy or len(np.unique(levels[(levels > 0) & (levels < 64)])) > 8)
    return levels > (63 if noisy else 0)


def mask_levels(mask: Image.Image) -> np.ndarray:
    if mask.mode.startswith(("I", "F", "1")):
        return np.asarray(mask)
    coloured = mask.convert("RGBA")
    colours = np.array([colour for _, colour in coloured.getcolors() or ()])
    if mask.mode == "P" and len(colours) == 1 < len(mask.getcolors() or ()):
        return np.asarray(mask)  # Labels that were saved without a palette.
    if colours.shape == (2, 4) and colours[:, :3].any(1).all() and (colours[:, 3] == 255).all():
        grey = np.asarray(coloured.convert("L"))
        if np.ptp(grey) >= 64:  # A dark colour in place of black, as a plotting library saves it.
            return grey > grey.min()
    return np.asarray(coloured)


def read_pixels(image: MaskLike, max_size: int | None) -> tuple[np.ndarray, Size]:
    """Upright RGB pixels, and the image's size. A file may come back smaller, though not under `max_size`."""
    if isinstance(image, np.ndarray | torch.Tensor):
        pixels = as_rgb(as_array(image))
        return pixels, (pixels.shape[1], pixels.shape[0])
    with opened(image) as file:
        deep, size = has_deep_colour(file), upright_size(file)
        if file is not image and max_size:
            # JPEG decodes faster at 1/2, 1/4 or 1/8. Only exact fractions keep the pixel frame exact.
            exact = [n for n in (8, 4, 2) if size[0] % n == size[1] % n == 0 and max(size) >= n * max_size]
            if exact:
                file.draft("RGB", (file.width // exact[0], file.height // exact[0]))
        upright = decoded(file, image)
        if isinstance(image, Image.Image):
            return as_rgb(shown(upright, max_size)), size
        if deep and np.max(upright.getextrema()[:3]) <= 64:  # Most of it is in the lower bits.
            return as_rgb(deep_colour(file, image), image), size
        return as_rgb(shown(upright, max_size), image), size


def shown(image: Image.Image, max_size: int | None) -> np.ndarray:
    """Grey or RGB pixels. What is transparent is black, whatever the file keeps there."""
    if image.mode.startswith(("I", "F")):
        image = image.convert("I") if image.mode.startswith("I;") else image
    elif image.has_transparency_data and (cut_out := image.convert("RGBA")).getchannel("A").getbbox():
        image = Image.new("RGB", image.size)
        image.paste(cut_out, mask=cut_out)
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if max_size and image.width * image.height > HUGE and (factor := 2 * max_size / max(image.size)) < 1:
        image = image.resize((math.ceil(image.width * factor), math.ceil(image.height * factor)), Image.Resampling.BOX)
    pixels = np.asarray(image)
    return pixels.astype(np.uint16) if image.mode == "I" and 0 <= pixels.min() <= pixels.max() < 2**16 else pixels


def as_array(image: np.ndarray | torch.Tensor) -> np.ndarray:
    """Channels last, as NumPy has them."""
    if isinstance(image, np.ndarray):
        return image
    image = image.detach().cpu()
    image = image[0] if image.ndim == 4 and len(image) == 1 else image
    image = image.float() if image.is_floating_point() else image
    return (image.movedim(0, -1) if image.ndim == 3 else image).numpy()


def as_rgb(pixels: np.ndarray, name: object = "An image") -> np.ndarray:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise ImageError(
            f"{name} has the shape {pixels.shape}, channels last: give an array (H, W) or (H, W, C) "
            "or a tensor (C, H, W), with 1, 3 or 4 channels"
        )
    if pixels.dtype == np.uint16:
        # Sensors of 10, 12 or 14 bits leave the upper ones empty.
        brightest = int(pixels.max())
        pixels = pixels / np.float32(next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if brightest < 2**bits))
    elif pixels.dtype != np.uint8:
        # The margin lets through the overshoot of bicubic resizing.
        if pixels.dtype.kind != "f" or not (pixels.min() >= -0.25 and pixels.max() <= 1.25):
            raise ImageError(
                f"{name} holds {pixels.dtype} from {pixels.min()} to {pixels.max()}: "
                "give uint8, uint16 or floats in [0, 1]"
            )
        pixels = pixels.astype(np.float32).clip(0, 1)
    return np.ascontiguousarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3])
