"""Scenes with true poses, from any of the layouts that the stereo and multiview protocols read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from oma_features.colmap.cameras import View, make_views
from oma_features.colmap.reading import read_poses
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.photos import Photo, model_in, read_photo, read_photos
from oma_features.evaluation.imc.layout import ALL_TEST_SCENES, SET, SceneSet, find_sets
from oma_features.evaluation.scenes import ListedPairs, name_of, require_readable
from oma_features.formats.calibrated_pairs import LISTS, CalibratedPair, find_list, read_calibrated_pairs
from oma_features.geometry.poses import relative_pose
from oma_features.pipelines.remote import files_of
from oma_features.sfm.pairs import PairChooser

log = logging.getLogger(__name__)

SUBSETS = ("all", "val", "test")
OFF_CENTRE = 0.1  # Of a side. Beyond it, a principal point is more likely that of another image size.


@dataclass(frozen=True, eq=False)
class Pinhole:
    """Intrinsics that apply to our keypoints as they are."""

    K: np.ndarray

    def undistorted(self, xy: np.ndarray) -> np.ndarray:
        return xy.astype(float)


Camera = Pinhole | View


@dataclass(frozen=True, eq=False, kw_only=True)
class PosedScene:
    group: tuple[str, ...]  # Its name, after its data set's if there are several.
    protocol: str  # The one that its layout is made for.
    photos: list[Photo]
    chooser: PairChooser
    cameras: dict[str, Camera] = field(default_factory=dict)
    poses: dict[str, np.ndarray] = field(default_factory=dict)
    listed: dict[tuple[str, str], CalibratedPair] = field(default_factory=dict)  # In place of cameras and poses.
    imc: SceneSet | None = None

    @property
    def dataset(self) -> str:
        return self.imc.dataset if self.imc else ""

    def files(self) -> list[Path]:
        return files_of(self.photos)

    def truth(self, name0: str, name1: str) -> tuple[Camera, Camera, np.ndarray]:
        """Both cameras, and `cam1_from_cam0`."""
        if pair := self.listed.get((name0, name1)):
            return Pinhole(pair.K0), Pinhole(pair.K1), pair.cam1_from_cam0
        return self.cameras[name0], self.cameras[name1], relative_pose(self.poses[name0], self.poses[name1])


def read_scenes(
    data: Path,
    subset: str,
    pairs: PathLike = "exhaustive",
    masks: PathLike | None = None,
    images: PathLike | None = None,
) -> list[PosedScene]:
    """Recognise the layout of `data`, and read all that is scored before any work is done."""
    if subset not in SUBSETS:
        raise InputError(f"Unknown subset {subset!r}: give one of {', '.join(SUBSETS)}")
    sets, listing = find_sets(data), None if model_in(data) else find_list(data)
    if images is not None and not listing:
        raise InputError(f"--images goes with a list of pairs, which {data} is not")
    if (sets or listing) and (pairs != "exhaustive" or masks is not None):
        raise InputError(f"{data} prescribes its pairs and has no masks: leave out --pairs and --masks")
    if sets:
        return imc_scenes(sets, subset, data)
    if subset == "test":
        raise InputError(f"Only the IMC layout has test scenes, and {data} holds no {SET}: leave out --subset")
    if listing:
        return [listed_scene(listing, Path(images) if images else None)]
    inner = [path for path in sorted(data.glob("[!.]*")) if model_in(path) or (path / "images").is_dir()]
    return [colmap_scene(folder, pairs, masks) for folder in ([data] if model_in(data) or not inner else inner)]


def colmap_scene(folder: Path, pairs: PathLike, masks: PathLike | None) -> PosedScene:
    model = model_in(folder)
    if model is None or not (folder / "images").is_dir():
        raise InputError(
            f"{folder} must hold images/ and a COLMAP model in truth/, sparse/0/ or sparse/; or folders that do; "
            f"or IMC's [DATASET/][SCENE/]{SET}/; or a list of pairs ({', '.join(LISTS)})"
        )
    photos, unreadable = read_photos(folder / "images", Path(masks) if masks else None)
    names = [*(photo.name for photo in photos), *unreadable]
    chooser, poses = PairChooser(pairs, names), read_poses(model, names)
    require_readable({name: cause for name, cause in unreadable.items() if name in poses})
    photos = [photo for photo in photos if photo.name in poses]
    if len(photos) < 2:
        raise InputError(f"The model in {model} poses {len(photos)} images of {folder / 'images'}: two are needed")
    views: dict[str, Camera] = {view.photo.name: view for view in make_views(photos, model)}
    group = (name_of(folder),)
    return PosedScene(group=group, protocol="exact", photos=photos, chooser=chooser, cameras=views, poses=poses)


def listed_scene(listing: Path, images: Path | None) -> PosedScene:
    pairs = read_calibrated_pairs(listing)
    names = list(dict.fromkeys(name for pair in pairs for name in pair.names))
    roots = [images] if images else [listing.parent / "images", listing.parent]
    root = next((root for root in roots if (root / names[0]).is_file()), None)
    if root is None:
        raise InputError(f"{listing} names {names[0]}, which is not in {' or '.join(map(str, roots))}: give --images")
    photos = [read_photo(root, name) for name in names]
    cameras = {name: K for pair in pairs for name, K in zip(pair.names, (pair.K0, pair.K1), strict=True)}
    if odd := [photo for photo in photos if np.abs(cameras[photo.name][:2, 2] / photo.size - 0.5).max() > OFF_CENTRE]:
        log.warning(
            f"{listing}: the principal points of {len(odd)} images are far from their middle, such as "
            f"{cameras[odd[0].name][:2, 2].tolist()} in {odd[0].name} of {odd[0].size[0]}×{odd[0].size[1]}. "
            "If the images were resized or have an EXIF rotation that the list ignores, the score is wrong"
        )
    return PosedScene(
        group=(listing.stem,),
        protocol="calibrated",
        photos=photos,
        chooser=ListedPairs([pair.names for pair in pairs]),
        listed={pair.names: pair for pair in pairs},
    )


def imc_scenes(sets: Sequence[SceneSet], subset: str, data: Path) -> list[PosedScene]:
    if subset != "all":
        sets = [each for each in sets if (each.scene in ALL_TEST_SCENES) == (subset == "test")]
    if not sets:
        raise InputError(f"{data} holds none of the challenge's {'test' if subset == 'test' else 'validation'} scenes")
    several = len({each.dataset for each in sets}) > 1

    def read(each: SceneSet) -> PosedScene:
        calibrations = each.calibrations()
        return PosedScene(
            group=(each.dataset, each.scene) if several else (each.scene,),
            protocol="imc",
            photos=[read_photo(each.folder, name) for name in calibrations],
            chooser=ListedPairs(each.stereo_pairs()),
            cameras={name: Pinhole(K) for name, (K, _) in calibrations.items()},
            poses={name: pose for name, (_, pose) in calibrations.items()},
            imc=each,
        )

    return [read(each) for each in sets]
