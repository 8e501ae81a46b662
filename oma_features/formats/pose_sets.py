"""The folders of the object pose benchmarks: OnePose-LowTex, and BOP's, of which YCB-Video is one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from oma_features.core.errors import InputError
from oma_features.core.files import read_text
from oma_features.formats.bop import BOPScene, read_depth
from oma_features.formats.checks import existing, expected, listed, read_json
from oma_features.formats.intrinsics import read_calibration

ONEPOSE, ONEPOSE_MODELS = "lowtexture_test_data", "sfm_output/outputs_softmax_loftr_loftr"
ONEPOSE_STRIDE = 10
BOP_TARGETS = "test_targets_bop19.json"
SYMMETRY_STEPS = 315  # BOP's: a step moves no vertex by more than a hundredth of the diameter.


@dataclass(frozen=True, eq=False)
class Target:
    """A picture in which an object is to be found."""

    image: Path
    K: np.ndarray
    cam_from_object: np.ndarray  # (3, 4)
    depth: Path | None = None
    depth_scale: float = 1.0

    def read_depth(self) -> np.ndarray:
        assert self.depth is not None
        return read_depth(self.depth, self.depth_scale)


@dataclass(frozen=True, eq=False)
class ScannedObject:
    """An object of OnePose: a first video with 3D points, and targets from a second. Lengths are metres."""

    name: str
    points: Path
    annotations: list[Path]
    targets: list[Target]

    def views(self) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
        """Each annotated image, with its keypoints and their 3D points."""
        with expected("an array keypoints3d", self.points), np.load(self.points) as archive:
            xyz = archive["keypoints3d"]
        for path in self.annotations:
            with expected("keypoints2d, and an assign_matrix of their rows and those of keypoints3d", path):
                content = read_json(path)
                rows, columns = np.array(content["assign_matrix"], int).reshape(2, -1)
                view = np.reshape(content["keypoints2d"], (-1, 2))[rows], xyz[columns]
            if len(rows):
                yield path.parents[1] / "color" / f"{path.stem}.png", *view


@dataclass(frozen=True, eq=False)
class ModelledObject:
    """An object of a BOP set. Lengths are millimetres."""

    name: str
    mesh: Path
    scoring_mesh: Path
    diameter: float
    symmetries: np.ndarray  # (S, 4, 4), with the identity.
    targets: list[Target]


def read_onepose(data: Path) -> list[ScannedObject]:
    objects = []
    for folder in listed("objects, named like 0700-toyrobot-others,", data / ONEPOSE, "*-*/"):
        first, second = (folder / f"{folder.name.split('-')[1]}-{number}" for number in (1, 2))
        targets = []
        # In the order of their names as text, 10 before 2, since that decides which frames the authors scored.
        for image in listed("the second video's frames", second / "color", "*.png")[::ONEPOSE_STRIDE]:
            K = read_calibration(existing("intrinsics", second / "intrin_ba" / f"{image.stem}.txt")).K
            with expected("a 4×4 pose", path := existing("a pose", second / "poses_ba" / f"{image.stem}.txt")):
                targets.append(Target(image, K, np.loadtxt(read_text(path).splitlines()).reshape(4, 4)[:3]))
        points = existing("the 3D points", data / ONEPOSE_MODELS / folder.name / "anno" / "anno_3d_average.npz")
        annotations = listed("the first video's keypoints", first / "anno_loftr", "*.json")
        objects.append(ScannedObject(folder.name, points, annotations, targets))
    return objects


def read_bop(data: Path) -> list[ModelledObject]:
    with expected("a list of scene_id, im_id, obj_id and inst_count", data / BOP_TARGETS):
        keys = ("obj_id", "scene_id", "im_id", "inst_count")
        wanted = sorted([int(entry[key]) for key in keys] for entry in read_json(data / BOP_TARGETS))
        if max(count for *_, count in wanted) > 1:
            raise InputError(
                f"{data / BOP_TARGETS} has pictures with several copies of an object: one each is supported"
            )
    read, open_scene, targets = cache(read_json), cache(BOPScene), dict[int, list[Target]]()
    for number, scene_number, frame, _ in wanted:
        scene = open_scene(data / "test" / f"{scene_number:06}")
        camera, rows = scene.camera(frame), scene.instances
        with expected(f"one pose of object {number} in image {frame}", scene.folder / "scene_gt.json"):
            (pose,) = rows["cam_from_object"][(rows["frame"] == frame) & (rows["object"] == number)]
        target = Target(scene.image(frame), camera.K, pose, scene.depth_file(frame), camera.depth_scale)
        targets.setdefault(number, []).append(target)

    objects = []
    for number, own in targets.items():
        name, path = f"obj_{number:06}", existing("the objects' sizes", data / "models_eval" / "models_info.json")
        mesh, scoring_mesh = (existing("a mesh", data / kind / f"{name}.ply") for kind in ("models", "models_eval"))
        with expected(f"the diameter and symmetries of object {number}", path):
            facts = read(path)[str(number)]
            objects.append(ModelledObject(name, mesh, scoring_mesh, float(facts["diameter"]), symmetries(facts), own))
    return objects


def symmetries(facts: dict[str, Any]) -> np.ndarray:
    discrete = np.reshape([np.eye(4).ravel(), *facts.get("symmetries_discrete", [])], (-1, 4, 4))
    angles, turns = np.linspace(0, 2 * np.pi, SYMMETRY_STEPS, endpoint=False), []
    for entry in facts.get("symmetries_continuous", []):
        turn = np.tile(np.eye(4), (SYMMETRY_STEPS, 1, 1))
        turn[:, :3, :3] = Rotation.from_rotvec(
            np.outer(angles, entry["axis"]) / np.linalg.norm(entry["axis"])
        ).as_matrix()
        turn[:, :3, 3] = (np.eye(3) - turn[:, :3, :3]) @ entry["offset"]
        turns.append(turn)
    return (np.concatenate(turns)[:, None] @ discrete).reshape(-1, 4, 4) if turns else discrete
