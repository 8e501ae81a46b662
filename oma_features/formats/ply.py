"""Our `points.ply`, laid out as COLMAP's. Importing a general library would take longer than most uses of it."""

from pathlib import Path

import numpy as np

VERTEX = [*((axis, "<f4") for axis in "xyz"), *((colour, "u1") for colour in ("red", "green", "blue"))]
NORMALS = [(f"n{axis}", "<f4") for axis in "xyz"]


def write_cloud(path: Path, xyz: np.ndarray, rgb: np.ndarray, normals: np.ndarray | None = None) -> None:
    fields = VERTEX if normals is None else VERTEX[:3] + NORMALS + VERTEX[3:]
    vertices = np.rec.fromarrays([*xyz.T, *(() if normals is None else normals.T), *rgb.T], fields)
    properties = "".join(f"property {'uchar' if kind == 'u1' else 'float'} {name}\n" for name, kind in fields)
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(xyz)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + vertices.tobytes())


def read_cloud(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions and colours, from a file without normals."""
    vertices = np.frombuffer(path.read_bytes().partition(b"end_header\n")[2], [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    return vertices["xyz"], vertices["rgb"]
