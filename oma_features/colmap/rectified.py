"""A model's images as other tools want them: upright without an EXIF tag, and with a lens that they know."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np
import pycolmap

from oma_features.colmap.cameras import View, view_with
from oma_features.core.errors import InputError
from oma_features.core.orientation import STORED_AXES, stored_size, to_upright
from oma_features.core.photos import Photo
from oma_features.core.types import Size

Lenses = Literal["opencv", "pinhole", "centred"]  # What a tool knows. The last is a pinhole with no principal point.
OPENCV = {"SIMPLE_RADIAL", "RADIAL", "OPENCV"}
OPENCV_FISHEYE = {"SIMPLE_FISHEYE", "FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "OPENCV_FISHEYE"}
# No pose mirrors a picture. So a mirroring tag gives way to the turn that has the same side up.
UNMIRRORED = {2: 1, 4: 3, 5: 6, 7: 8}


@dataclass(frozen=True, eq=False)
class Shot:
    """A posed photo and the camera that its exported copy has. Pixels are COLMAP's: the first centre is (0.5, 0.5)."""

    view: View
    image_id: int
    K: np.ndarray
    size: Size
    cam_from_world: np.ndarray  # (3, 4)
    axes: np.ndarray  # (3, 3): the model's camera axes as rows over the copy's.
    distortion: dict[str, float]  # What is left of it, by OpenCV's names.
    fisheye: bool
    resampled: bool

    def redrawn(self, upright: np.ndarray) -> np.ndarray:
        """The copy of an array (H, W[, 3]) of uint8 that lies like the photo in a viewer."""
        if not self.resampled:
            return upright[:, ::-1] if self.view.photo.orientation in UNMIRRORED else upright
        camera, photo = self.view.camera, self.view.photo
        lens = camera.model_name, tuple(camera.params), photo.size, photo.orientation
        sources = source_pixels(*lens, tuple((self.axes @ np.linalg.inv(self.K)).flat), self.size)
        return cv2.remap(upright, sources, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def shots_of(model: pycolmap.Reconstruction, photos: Sequence[Photo], lenses: Lenses) -> list[Shot]:
    images, shots = {image.name: image for image in model.images.values()}, []
    targets: dict[int, tuple[pycolmap.Camera, bool]] = {}
    for photo in photos:
        image = images[photo.name]
        view, tag = view_with(photo, image.camera, fixed=True), UNMIRRORED.get(photo.orientation, photo.orientation)
        if image.camera_id not in targets:
            targets[image.camera_id] = known_camera(view, lenses)
        camera, resampled = targets[image.camera_id]
        size, axes, K = stored_size((camera.width, camera.height), tag), np.eye(3), camera.calibration_matrix()
        axes[:2, :2] = STORED_AXES[tag]
        K[:2, 2] = to_upright(K[:2, 2] - 0.5, size, tag) + 0.5
        K[[0, 1], [0, 1]] = np.abs(axes[:2, :2]) @ K.diagonal()[:2]
        terms = np.zeros(4)
        if camera.model_name in OPENCV | OPENCV_FISHEYE:
            terms[: len(camera.extra_params_idxs())] = camera.params[camera.extra_params_idxs()]
        if not (fisheye := camera.model_name in OPENCV_FISHEYE):
            terms[[3, 2]] = terms[[3, 2]] @ axes[:2, :2]  # (p2, p1) is a vector in the image plane.
        distortion = dict(zip(("k1", "k2", *(("k3", "k4") if fisheye else ("p1", "p2"))), terms.tolist(), strict=True))
        pose = axes.T @ image.cam_from_world().matrix()
        shots.append(Shot(view, image.image_id, K, size, pose, axes, distortion, fisheye, resampled))
    return shots


def known_camera(view: View, lenses: Lenses) -> tuple[pycolmap.Camera, bool]:
    """The camera to export, in the stored grid, and whether the picture must be resampled for it."""
    camera = view.camera
    straight = camera.is_perspective_pinhole() and camera.is_undistorted()
    if lenses == "opencv" and camera.model_name in OPENCV | OPENCV_FISHEYE:
        return camera, False
    if not straight:
        camera = pycolmap.undistort_camera(pycolmap.UndistortCameraOptions(), camera)
    K, size = camera.calibration_matrix(), np.array([camera.width, camera.height])
    if lenses != "centred" or np.abs(K[:2, 2] - size / 2).max() < 1e-6:
        return camera, not straight
    size = np.floor(2 * np.minimum(K[:2, 2], size - K[:2, 2]) + 1e-6).astype(int)
    if size.min() < 1:
        raise InputError(f"The principal point of {view.photo.name} lies outside it, so no crop has it in the middle")
    return pinhole(K.diagonal()[:2], size / 2, size), True


def pinhole(focals: np.ndarray, centre: np.ndarray, size: Size | np.ndarray) -> pycolmap.Camera:
    return pycolmap.Camera(model="PINHOLE", width=size[0], height=size[1], params=[*focals, *centre])


@lru_cache(2)  # A phone's photos alternate between portrait and landscape.
def source_pixels(
    model: str, params: tuple[float, ...], upright: Size, orientation: int, rays: tuple[float, ...], size: Size
) -> np.ndarray:
    """For each pixel of a copy, where it lies in the upright photo. `rays` is the 3×3 matrix from pixels to rays."""
    camera, sources = pycolmap.Camera(model=model, params=params), np.empty((size[1], size[0], 2), np.float32)
    pixels = np.column_stack([np.arange(size[0]) + 0.5, np.ones((size[0], 2))])
    for row in range(size[1]):
        pixels[:, 1] = row + 0.5
        sources[row] = to_upright(camera.img_from_cam(pixels @ np.reshape(rays, (3, 3)).T) - 0.5, upright, orientation)
    return sources


def pinhole_model(
    given: pycolmap.Reconstruction, shots: Sequence[Shot], names: Sequence[str]
) -> pycolmap.Reconstruction:
    """The model for the copies of undistorted shots, under these names. Points and ids of images stay."""
    model, cameras = pycolmap.Reconstruction(), dict[tuple[float, ...], int]()
    for shot, name in zip(shots, names, strict=True):
        if (key := (*shot.K.flat, *shot.size)) not in cameras:
            camera = pinhole(shot.K.diagonal()[:2], shot.K[:2, 2], shot.size)
            camera.camera_id = cameras[key] = len(cameras) + 1
            model.add_camera_with_trivial_rig(camera)
        xy = np.array([point.xy for point in given.image(shot.image_id).points2D]).reshape(-1, 2)
        xy = shot.view.camera.cam_from_img(xy) @ shot.axes[:2, :2] * shot.K.diagonal()[:2] + shot.K[:2, 2]
        # A fisheye's corners have no pinhole image.
        image = pycolmap.Image(name, np.nan_to_num(xy, nan=-1), cameras[key], shot.image_id)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(shot.cam_from_world))
    for point_id, point in given.points3D.items():
        model.add_point3D_with_id(point_id, point)
    return model
