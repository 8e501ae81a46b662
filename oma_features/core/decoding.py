"""Opening image files, and decoding them whole, upright and with all their bits."""

import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from oma_features.core import limits
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike
from oma_features.core.orientation import TRANSPOSES, orientation_of, turn_upright
from oma_features.core.types import Size

# Pillow's readers raise all of these on damaged files.
DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
LOSSY = ("JPEG", "MPO", "WEBP", "HEIF", "AVIF")
UNWRITTEN = bytes(16_384)  # No compressed picture ends so. A download that reserved its space and stopped does.


class LiftedLimit:
    """Pillow's own limit is below a 200-megapixel photo, and global. It is lifted only while we have a file open."""

    def __init__(self) -> None:
        self.lock, self.users, self.theirs = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                Image.MAX_IMAGE_PIXELS = self.theirs


lifted_limit = LiftedLimit()


@contextmanager
def opened(image: PathLike | Image.Image) -> Iterator[Image.Image]:
    """Open an image. Whatever goes wrong in decoding it becomes an `ImageError`."""
    if isinstance(image, Image.Image):
        yield image
        return
    if not isinstance(image, str | os.PathLike):
        raise InputError(f"An image is a path, a PIL image, a NumPy array or a tensor, not {type(image).__name__}")
    pillow_heif.register_heif_opener()  # Whatever the extension: phones hand out HEIC as .jpg.
    try:
        with lifted_limit, Image.open(image) as file:
            limits.check_pixels(file.size, image)
            yield file
    except UnidentifiedImageError as error:
        empty = not Path(image).stat().st_size
        cause = "the file is empty" if empty else "it is no image, is truncated, or has an unknown format"
        raise ImageError(f"Cannot read {image}: {cause}") from error
    except DAMAGE as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise ImageError(f"Cannot read {image}: {cause}") from error


def upright_size(file: Image.Image) -> Size:
    # Pillow turns TIFFs by itself.
    return (file.height, file.width) if orientation_of(file) > 4 and file.format != "TIFF" else file.size


def decoded(file: Image.Image, source: PathLike | Image.Image) -> Image.Image:
    """The picture of a `file` that was opened from `source`, as a viewer shows it."""
    file.load()
    if not isinstance(source, Image.Image):
        require_whole(file, Path(source))
    # `ImageOps.exif_transpose` would also rewrite the other tags, and fail on odd ones.
    return file if (tag := orientation_of(file)) == 1 else file.transpose(TRANSPOSES[tag])


def require_whole(file: Image.Image, path: Path) -> None:
    """Pillow notices a file that is too short. Where the length or the end marker is right, it makes up the rest."""
    if file.format == "PNG":
        with Image.open(path) as again:
            again.verify()
    elif file.format in LOSSY:
        content = path.read_bytes()
        # Some cameras pad a JPEG after its end marker.
        unwritten = content.endswith(UNWRITTEN) and not content.rstrip(b"\0").endswith(b"\xff\xd9")
        # libjpeg leaves what it never received at mid grey.
        grey = np.all(np.equal(file.getpixel((file.width - 1, file.height - 1)) or 0, 128))
        if unwritten or (grey and file.format in ("JPEG", "MPO") and ends_early(content)):
            raise OSError("image file is truncated")


def ends_early(jpeg: bytes) -> bool:
    import av

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        decoder.decode(av.Packet(jpeg))
    except av.FFmpegError as error:
        return isinstance(error, av.InvalidDataError)
    return False


def has_deep_colour(file: Image.Image) -> bool:
    """Whether a file that is not yet loaded has 16 bits a colour. Pillow would keep only the upper eight."""
    if file.mode not in ("RGB", "RGBA") or file.format not in ("PNG", "TIFF", "PPM"):
        return False
    return any(re.search(r"RGBA?;16|'RGB', 65535", str(tile.args)) for tile in getattr(file, "tile", ()))


def deep_colour(file: Image.Image, path: PathLike) -> np.ndarray:
    """(H, W, 3) uint16, upright and black where transparent, of a file that has been `decoded`."""
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its 16-bit colours cannot be decoded")
    if pixels[..., 3:].any():
        pixels[pixels[..., 3] == 0] = 0
    # Like Pillow, OpenCV turns only TIFFs by itself, and those have lost their tag by now.
    return turn_upright(pixels[..., 2::-1], orientation_of(file))
