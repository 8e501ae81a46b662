import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

import oma_features as oma
from oma_features.core.images import load_mask
from oma_features.formats.object_sets import read_object_set
from tests.helpers import write_truth
from tests.object_sets import BOX, K, circling, placed, write_bop_models, write_bop_scene, write_model, write_navi_set

NUMBERS = (0, 2, 5, 10, 11, 12)
POSES = {f"{number:06}.jpg": pose for number, pose in zip(NUMBERS, circling(6, 60), strict=True)}
SURFACE = trimesh.sample.sample_surface(trimesh.creation.box(BOX), 20_000, seed=1)[0]


@pytest.fixture(scope="module")
def bop(tmp_path_factory):
    root = tmp_path_factory.mktemp("onboarding") / "set"
    write_bop_models(root)
    frames = {number: (pose, [np.eye(4)]) for number, pose in zip(NUMBERS, POSES.values(), strict=True)}
    static = write_bop_scene(root / "onboarding_static/obj_000003_up", frames)
    held = shutil.copytree(static, root / "onboarding_dynamic/obj_000003")
    (held / "scene_gt.json").write_text(json.dumps({"0": json.loads((static / "scene_gt.json").read_text())["0"]}))
    write_bop_scene(root / "test/000001", {0: (circling(1, 0)[0], [placed(0, [0, y, 0]) for y in (-70, 70)])})
    return root, static, held


def test_a_bop_sequence_is_read_without_its_poses(bop, tmp_path):
    folder = shutil.copytree(bop[1], tmp_path / "copy", ignore=shutil.ignore_patterns("scene_gt*", "000002_*"))
    found = read_object_set(folder)
    assert (found.layout, found.images) == ("bop", folder / "rgb")
    assert [(frame.number, frame.image.name) for frame in found.frames] == list(zip(NUMBERS, POSES, strict=True))
    assert [frame.mask and frame.mask.name for frame in found.frames[:2]] == ["000000_000000.png", None]
    assert np.array_equal(found.K, K)
    cameras = json.loads((folder / "scene_camera.json").read_text())
    cameras["5"]["cam_K"][2] += 3
    (folder / "scene_camera.json").write_text(json.dumps(cameras), encoding="utf-8-sig")
    assert read_object_set(folder).K is None
    assert read_object_set(folder).frames[2].K[0, 2] == K[0, 2] + 3
    assert read_object_set(folder / "rgb") is None
    (folder / "scene_camera.json").write_text("{}")
    for message, path in {"cam_K of image 0": folder, "several objects": bop[0] / "test/000001"}.items():
        with pytest.raises(oma.InputError, match=message):
            read_object_set(path)


def test_a_navi_set_is_read_upright(tmp_path):
    folder = write_navi_set(tmp_path / "box/video-00-pixel_5-a", POSES, orientation=6)
    found = read_object_set(folder)
    assert found.layout == "navi"
    assert [frame.image.name for frame in found.frames] == list(POSES)
    assert np.array_equal(found.K, [[70, 0, 19.5], [0, 70, 29.5], [0, 0, 1]])
    assert load_mask(found.frames[0].mask, (41, 60)).sum() == 220
    Image.new("RGB", (20, 30)).save(folder / "images/000002.jpg")
    with pytest.raises(oma.InputError, match=r"000002\.jpg is not 41×60"):
        read_object_set(folder)
    (folder / "annotations.json").write_text('{"images": []}')
    assert read_object_set(folder) is None


def write_noisy_case(root):
    """A rendered layout, and a model of it with noisy poses, two missing frames and half a noisy cloud."""
    rng, poses = np.random.default_rng(0), {f"{i:06}.jpg": pose for i, pose in enumerate(circling(12, 30))}
    (folder := root / "box").mkdir()
    (folder / "video.mp4").touch()
    write_truth(folder / "truth", {name: pose / [1, 1, 1, 1000] for name, pose in poses.items()})
    trimesh.PointCloud(SURFACE / 1000).export(folder / "truth/surface.ply")
    found = {
        f"frames/{name[:6]}.png": Rotation.from_rotvec(rng.normal(0, 0.01, 3)).as_matrix() @ pose
        + np.outer(rng.normal(0, 3, 3), [0, 0, 0, 1])
        for name, pose in list(poses.items())[:-2]
    }
    half = SURFACE[SURFACE[:, 2] > 0]
    return folder, write_model(root / "model", found, half + rng.normal(0, 2.5, half.shape))


# What a scorer that shares no code with the package gives for that case, for every frame and every third.
INDEPENDENT = {
    1: {"posed": 10, "images": 12, "auc1": 4.5, "auc5": 49.7, "auc10": 58.9, "rot_deg": 0.923, "centre_err": 0.00375}
    | {"points": 10015, "p2": 0.481, "r2": 0.41, "f2": 0.443, "p5": 0.929, "r5": 0.533, "f5": 0.678},
    3: {"posed": 4, "images": 4, "auc1": 13.4, "auc5": 81.6, "auc10": 90.8, "rot_deg": 0.873, "centre_err": 0.0023}
    | {"points": 10015, "p2": 0.356, "r2": 0.347, "f2": 0.351, "p5": 0.845, "r5": 0.518, "f5": 0.642},
}


@pytest.mark.parametrize("every", INDEPENDENT)
def test_the_exact_protocol_equals_an_independent_scorer(every, tmp_path):
    folder, model = write_noisy_case(tmp_path)
    scores = oma.evaluate_object(folder, model, cloud=model / "dense.ply", every=every)
    for name, value in INDEPENDENT[every].items():
        assert scores[name] == pytest.approx(value, abs=0.051 if "auc" in name else 1e-5 if "err" in name else 6e-4)


def test_omas_protocol_aligns_by_orientations_and_forgives_missing_frames(bop, tmp_path):
    # Opposite rolls about the object's z axis leave the centres, and the mean orientation, where they were.
    poses = dict(list(POSES.items())[:4])
    for name, degrees in zip(poses, (3.5, -3.5), strict=False):
        rotation = poses[name][:, :3] @ placed(degrees, 0 * BOX)[:3, :3]
        poses[name] = np.column_stack([rotation, rotation @ poses[name][:, :3].T @ poses[name][:, 3]])
    shift = np.mean([np.linalg.norm(poses[name][:, 3] - POSES[name][:, 3]) for name in poses]) / 10
    model = write_model(tmp_path / "model", poses, np.vstack([SURFACE, 10 * SURFACE[:5000]]))
    scores = oma.evaluate_object(bop[1], model, cloud=model / "dense.ply")
    expected = {"success": 100, "posed": 4, "images": 6, "rot_deg": 1.75, "trans_cm": shift, "within2deg": 50}
    expected |= {"within1cm": 50, "within5cm": 100, "rot_auc5": 70, "rot_auc10": 85, "p5": 0.8, "r5": 1, "f5": 8 / 9}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert scores["accuracy_mm"] == pytest.approx(0.2 * 20 + 0.8 * 0.38, abs=0.05)  # The mesh's points are 0.38 apart.
    assert oma.evaluate_object(bop[1], model, protocol="exact")["auc20"] < 100 * 6 / 15


@pytest.mark.parametrize("tracks", [True, False])
def test_a_hand_held_sequence_is_scaled_by_its_first_depth_map(bop, tmp_path, tracks):
    top = SURFACE[SURFACE[:, 2] > 49.99]
    model = write_model(tmp_path / "model", POSES, np.vstack([top, SURFACE]) if tracks else top, observed=300 * tracks)
    scores = oma.evaluate_object(bop[2], model, cloud=model / "dense.ply")
    assert scores["p2"] > 0.99
    assert "rot_deg" not in scores
    late = write_model(tmp_path / "late", dict(list(POSES.items())[1:]), top)
    assert oma.evaluate_object(bop[2], late)["success"] == 0
    with pytest.raises(oma.InputError, match="give --protocol oma"):
        oma.evaluate_object(bop[2], model, protocol="exact")


@pytest.mark.parametrize("stored", [True, False])
def test_navi_is_scored_whether_or_not_the_method_applied_exif(tmp_path, stored):
    for name in ("video-00-pixel_5-a", "wild_set"):
        write_navi_set(tmp_path / "navi/box" / name, POSES, orientation=6)
    turn = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]) if stored else np.eye(3)
    poses, size = {name: turn @ pose for name, pose in POSES.items()}, (60, 41) if stored else (41, 60)
    write_model(tmp_path / "out/box/video-00-pixel_5-a/sparse/0", poses, SURFACE, size)
    scores = oma.evaluate_object(tmp_path / "navi", tmp_path / "out", cloud="sparse/0/dense.ply")
    assert scores["sequences"] == 1
    assert scores["rot_deg"] + scores["trans_cm"] < 1e-3
    assert scores["f5"] == 1


def test_the_command_compares_models_on_a_data_set(bop, tmp_path, cli):
    for method, count in {"ours": 6, "theirs": 2}.items():
        result = tmp_path / method / "onboarding_static/obj_000003_up"
        write_model(result / "sparse/0", dict(list(POSES.items())[:count]), SURFACE)
        (result / "masks").mkdir()
        for name in list(POSES)[:count]:
            shutil.copy(bop[1] / f"mask_visib/{name[:6]}_000000.png", result / f"masks/{name[:6]}.png")
    models = "--model", tmp_path / "ours", "--model", tmp_path / "theirs"
    options = "--masks", "masks", "--cloud", "sparse/0/dense.ply", "--out", tmp_path / "scores", "--json"
    code, out, err = cli("evaluate", "object", bop[0], *models, *options)
    assert code == 0, err
    ours, theirs = json.loads(out)["results"].values()
    assert (ours["sequences"], ours["success"], ours["f5"], ours["mask_iou"]) == (2, 50, 1, 1)
    assert (theirs["success"], theirs["mask_iou"], theirs["worst_iou"]) == (0, pytest.approx(1 / 3, abs=1e-4), 0)
    assert "obj_000003 has no model" in err
    assert "obj\\_000003\\_up" in (tmp_path / "scores/scores.md").read_text()


def test_an_output_folder_of_ours_brings_its_cloud_and_masks(bop, tmp_path):
    (write_model(tmp_path / "sparse/0", POSES, SURFACE) / "dense.ply").rename(tmp_path / "points.ply")
    (tmp_path / "masks").mkdir()
    shutil.copy(bop[1] / "mask_visib/000005_000000.png", tmp_path / "masks/000005.jpg.png")
    assert oma.evaluate_object(bop[1], tmp_path)["f5"] == 0
    (tmp_path / "summary.json").write_text('{"generator": "oma_features"}')
    scores = oma.evaluate_object(bop[1], tmp_path)
    assert (scores["f5"], scores["mask_iou"]) == (1, pytest.approx(1 / 6, abs=1e-4))


def test_bad_input_to_the_object_scores_is_named(bop, tmp_path):
    model = write_model(tmp_path / "model", POSES)
    renamed = write_model(tmp_path / "renamed", {f"frame_{name}": pose for name, pose in POSES.items()})
    (tmp_path / "bad.ply").write_text("ply\nnonsense")
    for message, (data, options) in {
        "Expected in or below": (tmp_path, {"model": model}),
        "Expected a COLMAP model": (bop[1], {"model": tmp_path}),
        "named after no frame: the frames are 000000.jpg to 000012.jpg": (bop[1], {"model": renamed}),
        "bad.ply as a PLY": (bop[1], {"model": model, "cloud": tmp_path / "bad.ply"}),
        "No mask in": (bop[1], {"model": model, "masks": bop[1] / "mask_visib"}),
        "give --model too": (bop[1], {"cloud": "a.ply"}),
        "Unknown protocol": (bop[1], {"model": model, "protocol": "x"}),
        "lower --every": (bop[1], {"model": model, "every": 3}),
    }.items():
        with pytest.raises(oma.InputError, match=message):
            oma.evaluate_object(data, **options)
