"""pycolmap's writers, made to fail on a full disk. On their own they leave short files without a word, or abort."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pycolmap

from oma_features.core.shortages import full_disk, writing_to

PLY_BYTES = {"uchar": 1, "int": 4, "uint": 4, "float": 4, "double": 8}


def write_model(model: pycolmap.Reconstruction, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.write(folder)
    for name, size in record_bytes(model).items():
        if (path := folder / f"{name}.bin").stat().st_size < 8 + size:  # Each starts with its count.
            raise full_disk(path)


def record_bytes(model: pycolmap.Reconstruction) -> dict[str, int]:
    """The bytes that the records take in each file of COLMAP's binary format."""
    images = [model.image(number) for number in model.reg_image_ids()]
    mounts = [pose for rig in model.rigs.values() for pose in rig.non_ref_sensors.values()]
    return {
        "cameras": sum(24 + 8 * len(camera.params) for camera in model.cameras.values()),
        "rigs": sum(16 if rig.num_sensors() else 8 for rig in model.rigs.values())
        + sum(9 if pose is None else 65 for pose in mounts),
        "frames": sum(68 + 16 * model.frame(number).num_data_ids() for number in model.reg_frame_ids()),
        "images": sum(73 + len(image.name.encode()) + 24 * image.num_points2D() for image in images),
        "points3D": 51 * model.num_points3D() + 8 * model.compute_num_observations(),
    }


def check_mesh(path: Path) -> None:
    """A binary PLY file of triangles must be as long as its header says."""
    header, end, body = path.read_bytes().partition(b"end_header\n")
    size = 0
    for element in header.decode().split("element ")[1:] if end else ():
        (_, count), *properties = map(str.split, element.splitlines())
        for _, kind, *rest in properties:
            size += int(count) * (PLY_BYTES[rest[0]] + 3 * PLY_BYTES[rest[1]] if kind == "list" else PLY_BYTES[kind])
    if not end or len(body) < size:
        raise full_disk(path)


@contextmanager
def new_database(path: Path) -> Iterator[pycolmap.Database]:
    """Open no `DatabaseTransaction` on it: one that cannot commit aborts the process."""
    with writing_to(path), pycolmap.Database.open(path) as database:
        yield database
    check_closed(path)


def check_closed(database: Path) -> None:
    """SQLite keeps its journal if the database had no room for it, and the database alone is then damaged."""
    if database.with_name(f"{database.name}-wal").exists():
        raise full_disk(database)


def check_room(database: Path) -> None:
    """Call it before COLMAP rewrites a database in a transaction of its own."""
    if shutil.disk_usage(database.parent).free < 2 * database.stat().st_size:
        raise full_disk(database)
