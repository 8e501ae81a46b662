"""Two views of one object instance, cut from the rendered scenes of a BOP set."""

from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from oma_features.core.errors import InputError
from oma_features.core.images import load_mask, load_picture
from oma_features.formats.bop import BOPScene
from oma_features.geometry.absolute import lift
from oma_features.geometry.poses import relative_pose
from oma_features.synthetic.objects import NOWHERE, ObjectRanges, ObjectView, correspondences

MAX_GAP, MIN_VISIBLE = 30, 0.3  # In frames, and as a share of the object: both as in OMa's fine-tuning.
MIN_PIXELS = 1000
MIN_SHARED = 0.02  # Of the crop.
TRIES = 200


class SceneViews:
    """Every fifth scene is held back; of a single scene, the last fifth of the frames."""

    def __init__(self, folders: list[Path], ranges: ObjectRanges) -> None:
        self.folders, self.ranges = folders, ranges
        self.read = lru_cache(maxsize=128)(well_seen)

    def draw(self, size: int, rng: Generator, held_back: bool) -> list[ObjectView]:
        folders = [folder for i, folder in enumerate(self.folders) if (i % 5 == 0) == held_back] or self.folders
        for _ in range(TRIES):
            scene, rows = self.read(folders[rng.integers(len(folders))])
            if len(self.folders) == 1:
                rows = rows[(rows["frame"] >= list(scene.images)[len(scene.images) * 4 // 5]) == held_back]
            if not len(rows):
                continue
            first = rows[rng.integers(len(rows))]
            if others := partners(scene, rows, first, self.ranges.max_angle_deg):
                views = cut_pair(scene, [first, others[rng.integers(len(others))]], size, self.ranges.roll_deg, rng)
                if correspondences(views)[1].mean() >= MIN_SHARED:
                    return views
        raise InputError(
            f"{TRIES} draws from the {'held-back' if held_back else 'training'} frames in {folders[0].parent} gave no "
            f"two views of one object within {self.ranges.max_angle_deg}°, each with {MIN_PIXELS} visible pixels and "
            "with depths that agree: raise max_angle_deg, or give more scenes"
        )


def well_seen(folder: Path) -> tuple[BOPScene, np.ndarray]:
    scene = BOPScene(folder)
    return scene, scene.instances[(scene.visibility() >= [MIN_VISIBLE, MIN_PIXELS]).all(1)]


def partners(scene: BOPScene, rows: np.ndarray, first: np.void, max_angle_deg: float) -> list[np.void]:
    """The rows that show the same instance as `first`, from a direction within the angle."""
    gaps = np.abs(rows["frame"] - first["frame"])
    rows = rows[(rows["object"] == first["object"]) & (gaps > 0) & (gaps <= MAX_GAP)]
    poses = np.concatenate([first["cam_from_object"][None], rows["cam_from_object"]])
    sights = np.einsum("nab,na->nb", poses[..., :3], poses[..., 3]) / np.linalg.norm(poses[..., 3], axis=1)[:, None]
    close = rows[sights[1:] @ sights[0] >= np.cos(np.radians(min(max_angle_deg, 180)))]
    return [row for row in close if same_instance(scene, first, row)]


def same_instance(scene: BOPScene, first: np.void, second: np.void) -> bool:
    """A scene's objects are laid out anew every few frames, and one may be there several times."""
    world0, world1 = (scene.camera(row["frame"]).cam_from_world for row in (first, second))
    if world0 is None or world1 is None:
        lists = (scene.instances["object"][scene.instances["frame"] == row["frame"]] for row in (first, second))
        return first["index"] == second["index"] and np.array_equal(*lists)
    motion = relative_pose(first["cam_from_object"], second["cam_from_object"])
    return np.allclose(motion, relative_pose(world0, world1), rtol=0, atol=[0.01, 0.01, 0.01, 2])


def cut_pair(scene: BOPScene, rows: list[np.void], size: int, roll_deg: float, rng: Generator) -> list[ObjectView]:
    """The second view is turned to the first one's roll, give or take `roll_deg`: BOP's cameras roll freely."""
    turn = relative_pose(rows[0]["cam_from_object"], rows[1]["cam_from_object"])
    roll = np.degrees(np.arctan2(turn[1, 0] - turn[0, 1], turn[0, 0] + turn[1, 1])) + rng.normal(0, roll_deg)
    zoom = rng.uniform(0.75, 1.1)
    views = [cut(scene, row, size, angle, zoom, rng) for row, angle in zip(rows, (0, roll), strict=True)]
    # An object's origin is the middle of its box, so its visible points give about its size.
    side = scene.longest_sides.get(rows[0]["object"]) or 2 * max(abs(xyz[on]).max(initial=1) for _, xyz, on, _ in views)
    return [
        ObjectView(image, np.where(on[..., None], xyz / side, NOWHERE).astype("f4"), projection * [side, side, side, 1])
        for image, xyz, on, projection in views
    ]


def cut(scene: BOPScene, row: np.void, size: int, roll: float, zoom: float, rng: Generator) -> tuple[np.ndarray, ...]:
    """A square about the visible mask: its image, its points in millimetres, which are the object's, and projection."""
    frame, pose = int(row["frame"]), row["cam_from_object"]
    picture, depth = load_picture(scene.image(frame), None, None), scene.depth(frame)
    if depth.shape[::-1] != picture.size:
        raise InputError(f"{scene.depth_file(frame)} is not of its picture's size: give depth maps that are")
    mask = load_mask(path := scene.mask_file(frame, row["index"]), picture.size) & (depth > 0)
    if not mask.any():
        raise InputError(f"{path} marks no pixel that has a depth, though the scene lists the object as visible")
    affine = np.vstack([cv2.getRotationMatrix2D((0, 0), roll, 1), [0, 0, 1]])
    xy = np.argwhere(mask)[:, ::-1] @ affine[:2, :2].T
    extent = np.ptp(xy, axis=0) + 1
    scale = zoom * np.exp(rng.normal(0, 0.08)) * size / (extent.max() ** 0.6 * extent.min() ** 0.4)
    affine[:2] *= scale
    affine[:2, 2] = (size - 1) / 2 - scale * (xy.min(0) + xy.max(0)) / 2 + rng.normal(0, size / 30, 2)

    image = picture.bytes if scale >= 1 else cv2.GaussianBlur(picture.bytes, (0, 0), 0.5 / scale)
    image = cv2.warpAffine(image, affine[:2], (size, size), borderMode=cv2.BORDER_REPLICATE) / np.float32(255)
    # Inverse depth is linear across a flat face. Dividing by the mask's share keeps the background's depth out.
    layers = np.dstack([mask, mask / np.where(mask, depth, 1)]).astype(np.float32)
    share, nearness = cv2.split(cv2.warpAffine(layers, affine[:2], (size, size)))
    K, pixels = affine @ scene.camera(frame).K, np.indices((size, size))[::-1].reshape(2, -1).T
    points = lift(pixels, (share / np.maximum(nearness, 1e-12)).ravel(), K, pose)
    return image, points.reshape(size, size, 3), share > 0.5, K @ pose
