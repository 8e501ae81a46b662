"""Image files as cameras, scanners and failed copies leave them."""

import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()


def encoded(pixels, kind, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def deep(pixels, bits, suffix):
    """A 16-bit file that uses only its lower `bits`."""
    levels = np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)
    return cv2.imencode(suffix, levels[..., [2, 1, 0, 3][: levels.shape[2]]] if levels.ndim == 3 else levels)[
        1
    ].tobytes()


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_header(width, height):
    """A PNG that states this size, and has no pixels."""
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", b"") + png_chunk(b"IEND", b"")
