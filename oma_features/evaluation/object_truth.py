"""The sequences on which scans of objects are scored, and their truth. Lengths are metres."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from oma_features.colmap.reading import read_model
from oma_features.core.errors import InputError
from oma_features.core.files import walk
from oma_features.formats import bop, navi
from oma_features.formats.intrinsics import read_calibration
from oma_features.formats.object_sets import present, read_object_set
from oma_features.geometry.poses import checked_pose
from oma_features.synthetic.meshes import read_mesh

MESH_POINTS = 100_000


@dataclass(frozen=True, eq=False)
class Truth:
    layout: str
    source: Path  # The video, or the folder of frames.
    first_mask: Path | None
    K: np.ndarray | None  # If all frames share it.
    names: list[str]  # Of the frames, in order.
    poses: dict[str, np.ndarray]  # `cam_from_object` (3, 4) of the upright images, for the frames that have one.
    masks: dict[str, Path]
    surface: np.ndarray | None  # (N, 3)
    first_depth: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None  # The first posed frame's, and its K.


def find_sequences(data: Path) -> dict[str, Path]:
    """By their paths below `data`. A `data` that is itself a sequence has the name "."."""
    found = {}
    for folder, inner, _ in walk(data):
        if bop.is_scene(folder):
            inner.clear()
            # The other splits of a data set show several objects at once.
            if folder == data or folder.name.startswith("obj_") or folder.parent.name.startswith("onboarding"):
                found[folder.relative_to(data).as_posix()] = folder
        elif navi.is_set(folder) or ((folder / "video.mp4").is_file() and (folder / "truth").is_dir()):
            inner.clear()
            found[folder.relative_to(data).as_posix()] = folder
    if not found:
        raise InputError(
            f"Expected in or below {data} a BOP onboarding sequence ({bop.CAMERAS}), a NAVI set "
            f"({navi.ANNOTATIONS} and images/) or a rendered video (video.mp4 and truth/)"
        )
    if any(folder.name.startswith("video") for folder in found.values()):  # Of NAVI, scans are scored on the videos.
        return {name: path for name, path in found.items() if not path.name.startswith(("multiview-", "wild_set"))}
    return found


def read_truth(folder: Path) -> Truth:
    if (given := read_object_set(folder)) is None:
        return read_rendered(folder)
    names, first_depth = {frame.number: frame.image.name for frame in given.frames}, None
    if given.layout == "bop":
        scene = bop.BOPScene(folder)
        rows = scene.instances[np.isin(scene.instances["frame"], list(names))]
        if not len(rows) or rows["index"].any():
            raise InputError(f"Expected in {folder / bop.POSES} the poses of one object, for one frame or more")
        poses, first = {names[row["frame"]]: row["cam_from_object"] for row in rows}, rows["frame"][0]
        mesh = scene.model_file(f"obj_{rows['object'][0]:06}.ply")
        first_depth = lambda: (scene.depth(first) / 1000, scene.camera(first).K)  # noqa: E731
    else:
        photos = navi.NAVISet(folder)
        poses, mesh = {name: photos.cam_from_object(name) for name in names.values()}, photos.mesh_file()
    return Truth(
        given.layout,
        given.images,
        given.frames[0].mask,
        given.K,
        list(names.values()),
        {name: checked_pose(pose, f"{name} of {folder}") / [1, 1, 1, 1000] for name, pose in poses.items()},
        {frame.image.name: frame.mask for frame in given.frames if frame.mask},
        trimesh.sample.sample_surface(read_mesh(mesh), MESH_POINTS, seed=0)[0] / 1000 if mesh else None,
        first_depth,
    )


def read_rendered(folder: Path) -> Truth:
    images = sorted(read_model(folder / "truth").images.values(), key=lambda image: image.name)
    poses = {image.name: image.cam_from_world().matrix() for image in images if image.has_pose}
    masks = {name: path for name in poses if (path := present(folder / "masks" / f"{Path(name).stem}.png"))}
    K = read_calibration(path).K if (path := present(folder / "intrinsics.txt")) else None
    surface = read_cloud(path) if (path := present(folder / "truth" / "surface.ply")) else None
    return Truth("rendered", folder / "video.mp4", present(folder / "mask.png"), K, list(poses), poses, masks, surface)


def read_cloud(path: Path) -> np.ndarray:
    """The vertices (N, 3) of a PLY file. N may be 0."""
    try:
        with path.open("rb") as file:
            content = trimesh.exchange.ply.load_ply(file, fix_texture=False, skip_materials=True)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path} as a PLY file of points: {error}") from error
    return np.array(content.get("vertices", []), float).reshape(-1, 3)
