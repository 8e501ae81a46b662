"""COLMAP's cameras for our photos, and the change of pixel frame.

COLMAP works in the stored pixel grid, ignoring EXIF orientation, with the top-left pixel's centre at (0.5, 0.5).
"""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import ArrayLike

from oma_features.colmap.reading import read_cameras
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.orientation import STORED_AXES, stored_size, to_stored, to_upright
from oma_features.core.photos import Photo
from oma_features.core.types import Size
from oma_features.formats.intrinsics import Calibration, read_calibration
from oma_features.geometry.two_view import camera_matrix

Intrinsics = PathLike | ArrayLike | Calibration
DEFAULT_MODEL = "SIMPLE_RADIAL"
CAMERA_MODELS = [name for name in pycolmap.CameraModelId.__members__ if name not in ("INVALID", "EQUIRECTANGULAR")]


@dataclass(frozen=True, eq=False)
class View:
    """A photo and its camera. Views that share their intrinsics hold the same `camera_id`."""

    photo: Photo
    camera: pycolmap.Camera
    source: str  # "given", "exif" or "estimated". Only given intrinsics stay fixed.

    def to_colmap(self, xy: np.ndarray) -> np.ndarray:
        return to_stored(xy, self.photo.size, self.photo.orientation) + 0.5

    def undistorted(self, xy: np.ndarray) -> np.ndarray:
        """Where our points would lie in COLMAP's frame for an ideal pinhole with this camera's `K`."""
        return self.rays(xy) * self.K.diagonal()[:2] + self.K[:2, 2]

    def rays(self, xy: np.ndarray) -> np.ndarray:
        """Our points (N, 2) on the camera's plane at depth 1."""
        return self.camera.cam_from_img(self.to_colmap(xy))

    def pixels(self, xyz: np.ndarray) -> np.ndarray:
        """Points (N, 3) of the camera's frame in our pixels. NaN for those behind it."""
        return to_upright(self.camera.img_from_cam(xyz) - 0.5, self.photo.size, self.photo.orientation)

    @property
    def K(self) -> np.ndarray:
        return self.camera.calibration_matrix()

    def upright(self, cam_from_world: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`K` and a pose (3, 4) of COLMAP's, for the picture as a viewer shows it and in our pixel frame."""
        axes = np.eye(3)
        axes[:2, :2] = np.transpose(STORED_AXES[self.photo.orientation])
        shift = np.eye(3)
        shift[:2, 2] = -self.to_colmap(np.zeros(2))
        return axes @ shift @ self.K @ axes.T, axes @ cam_from_world


def make_views(
    photos: Sequence[Photo], intrinsics: Intrinsics | None = None, model: str | None = None, shared: bool | None = None
) -> list[View]:
    """Give each photo a camera. `shared` forces one camera for all, or one each; None goes by EXIF and size."""
    if model is not None and model.upper() not in CAMERA_MODELS:
        raise InputError(f"Unknown camera model {model!r}: give one of {', '.join(CAMERA_MODELS)}")
    groups: Sequence[Hashable]
    if intrinsics is None:
        groups = camera_groups(photos, shared)
        # Reversed, so that the first photo of a group stands for it.
        firsts = dict(zip(reversed(groups), reversed(photos), strict=True))
        guessed = {group: guess_camera(photo, (model or DEFAULT_MODEL).upper()) for group, photo in firsts.items()}
        cameras = [guessed[group] for group in groups]
        sources = ["exif" if camera.has_prior_focal_length else "estimated" for camera in cameras]
        for camera in cameras:  # Without a prior, COLMAP starts no model from a fisheye pair.
            camera.has_prior_focal_length |= "FISHEYE" in camera.model_name
    else:
        cameras, sources = given_cameras(photos, intrinsics), ["given"] * len(photos)
        groups = [(camera.model_name, camera.width, camera.height, *camera.params) for camera in cameras]
        if shared and len(set(groups)) > 1:
            raise InputError("The intrinsics describe several cameras: leave out --single-camera")
        if model is not None and any(camera.model_name != model.upper() for camera in cameras):
            raise InputError(
                f"The given intrinsics are {cameras[0].model_name} and stay fixed: leave out --camera-model"
            )
        for camera in cameras:
            camera.has_prior_focal_length = True
    ids = {group: number for number, group in enumerate(dict.fromkeys(groups), 1)}
    for camera, group in zip(cameras, groups, strict=True):
        camera.camera_id = ids[group]
    return [View(*each) for each in zip(photos, cameras, sources, strict=True)]


def view_with(photo: Photo, camera: pycolmap.Camera, fixed: bool) -> View:
    """A photo with the camera that a user's database or model has for it."""
    if (camera.width, camera.height) != photo.stored_size:
        raise InputError(
            f"{photo.path} is stored as {photo.stored_size[0]}×{photo.stored_size[1]}, but its camera is "
            f"{camera.width}×{camera.height}: give the images that COLMAP was given"
        )
    if camera.model_name not in CAMERA_MODELS or not (camera.verify_params() and camera.mean_focal_length() > 0):
        raise InputError(f"The {camera.model_name} camera of {photo.name} has no usable focal length")
    source = "given" if fixed else "exif" if camera.has_prior_focal_length else "estimated"
    return View(photo, copy.copy(camera), source)


def separate_cameras(views: Sequence[View]) -> list[View] | None:
    """The views with a camera each, if some share one for no better reason than their size."""
    guessed = [view.camera.camera_id for view in views if view.source == "estimated" and not view.photo.lens.known]
    if len(set(guessed)) == len(guessed):
        return None
    return make_views([view.photo for view in views], None, views[0].camera.model_name, shared=False)


def camera_groups(photos: Sequence[Photo], shared: bool | None) -> list[Hashable]:
    if shared and len(sizes := {photo.stored_size for photo in photos}) > 1:
        raise InputError(f"One camera cannot have taken images of the sizes {sorted(sizes)}: leave out --single-camera")
    # Without EXIF, one size throughout suggests one camera or video; among mixed sizes, equal ones are chance.
    bare = [photo for photo in photos if not photo.lens.known]
    uniform = len({frozenset(photo.size) for photo in bare}) == 1
    apart = {photo.name for photo in (photos if shared is False else [] if uniform else bare)}
    return [None if shared else p.name if p.name in apart else (p.lens, p.stored_size) for p in photos]


def guess_camera(photo: Photo, model: str) -> pycolmap.Camera:
    focal = exif_focal(photo)
    camera = pycolmap.Camera.create_from_model_name(0, model, focal or 1.2 * max(photo.size), *photo.stored_size)
    camera.has_prior_focal_length = focal is not None
    return camera


def exif_focal(photo: Photo) -> float | None:
    """The focal length in pixels, if EXIF gives a believable one."""
    focal = photo.lens.focal_35mm * float(np.hypot(*photo.size) / np.hypot(36, 24))
    if photo.lens.focal_mm and not focal:
        try:  # COLMAP knows the sensors of many cameras.
            inferred = pycolmap.infer_camera_from_image(photo.path)
        except ValueError:  # A format that it does not read.
            return None
        focal = inferred.mean_focal_length() if inferred.has_prior_focal_length else 0
    return focal if 0.1 < focal / max(photo.size) < 50 else None


def given_cameras(photos: Sequence[Photo], intrinsics: Intrinsics) -> list[pycolmap.Camera]:
    if isinstance(intrinsics, str | Path) and Path(intrinsics).name in ("cameras.txt", "cameras.bin"):
        intrinsics = Path(intrinsics).parent
    if isinstance(intrinsics, str | Path) and Path(intrinsics).is_dir():
        cameras = read_cameras(Path(intrinsics), [photo.name for photo in photos])
        return [rescaled(camera, photo) for camera, photo in zip(cameras, photos, strict=True)]
    if isinstance(intrinsics, str | Path):
        calibration = read_calibration(Path(intrinsics))
    else:
        matrix = intrinsics.K if isinstance(intrinsics, Calibration) else intrinsics
        K = camera_matrix(matrix, "The intrinsics")  # type: ignore[arg-type]
        calibration = replace(intrinsics, K=K) if isinstance(intrinsics, Calibration) else Calibration(K)

    size = calibration.size or calibrated_size(calibration.K[:2, 2], photos)
    # A phone turned between shots stores the same grid, so portrait and landscape photos share one camera.
    usual = next((photo.orientation for photo in photos if same_shape(photo.size, size)), 1)
    turns = [usual if same_shape(p.stored_size, stored_size(size, usual)) else p.orientation for p in photos]
    return [rescaled(to_camera(calibration, size, turn), photo) for turn, photo in zip(turns, photos, strict=True)]


def calibrated_size(centre: np.ndarray, photos: Sequence[Photo]) -> Size:
    """The size of the photos, upright or as stored, that a principal point is for."""
    sizes = [*(photo.size for photo in photos), *(photo.stored_size for photo in photos)]
    size = min(sizes, key=lambda size: np.hypot(*(centre - np.divide(size, 2))))
    # A cropped image can have it anywhere. The middle of a resized or turned copy is a mistake.
    off_centre = np.abs(centre / size - 0.5).max() > 0.08
    copied = any(abs(x - y) < 0.08 * x for x, y in (centre / size, centre / size[::-1]))
    if (off_centre and copied) or np.all(centre > size) or np.all(centre < np.divide(size, 5)):
        raise InputError(
            f"The principal point {centre.tolist()} is far from the middle of a {size[0]}×{size[1]} image, so the "
            'intrinsics seem to be for another size: state it, as in {"K": [...], "width": W, "height": H}'
        )
    return size


def to_camera(calibration: Calibration, size: Size, orientation: int) -> pycolmap.Camera:
    axes = np.array(STORED_AXES[orientation])
    params = [*np.abs(axes) @ calibration.K.diagonal()[:2], *to_stored(calibration.K[:2, 2], size, orientation) + 0.5]
    terms = np.pad(np.array(calibration.distortion, float), (0, 8 - len(calibration.distortion)))
    if calibration.fisheye:
        model, count = "OPENCV_FISHEYE", 4
    else:
        model, count = ("FULL_OPENCV", 8) if terms[4:].any() else ("OPENCV", 4) if terms.any() else ("PINHOLE", 0)
        terms[[3, 2]] = axes @ terms[[3, 2]]  # (p2, p1) is a vector in the image plane.
    width, height = stored_size(size, orientation)
    return pycolmap.Camera(model=model, width=width, height=height, params=[*params, *terms[:count]])


def rescaled(camera: pycolmap.Camera, photo: Photo) -> pycolmap.Camera:
    if not same_shape((camera.width, camera.height), photo.stored_size):
        raise InputError(
            f"The intrinsics are for {camera.width}×{camera.height} images, but {photo.name} is stored as "
            f"{photo.stored_size[0]}×{photo.stored_size[1]}: give a COLMAP model with each camera, or no intrinsics"
        )
    camera = copy.copy(camera)
    camera.rescale(*photo.stored_size)
    return camera


def same_shape(size0: Size, size1: Size) -> bool:
    """Whether one is a resized copy of the other, but for rounding."""
    return abs(size0[0] * size1[1] - size0[1] * size1[0]) <= max(*size0, *size1)
