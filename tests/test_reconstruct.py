import itertools
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import pytest
import torch
import trimesh
from PIL import Image

import oma_features as oma
from oma_features.core.files import exclusive
from oma_features.pipelines import outputs
from oma_features.sfm import pairs
from oma_features.sfm.tracks import merge_matches
from oma_features.sfm.view_graph import Edge
from oma_features.synthetic.renderer import Renderer
from oma_features.synthetic.scenes import orbit, still_life
from tests.helpers import (
    OWN_EXTRACTORS,
    SIZE,
    K,
    auc5,
    contents,
    model_poses,
    open_as_colmap_3,
    pose_errors,
    save_tagged,
)


def worst_error(scene, truth):
    return pose_errors({name: pose.cam_from_world for name, pose in scene.poses.items()}, truth).max()


def test_fountain_with_the_true_intrinsics(data, tmp_path, cli):
    scene = data / "scenes/fountain-P11"
    code, *_ = cli(
        "reconstruct", scene / "images", "--out", tmp_path, "--extractor", "lanet", "--intrinsics", scene / "truth"
    )
    found = model_poses(tmp_path / "sparse/0")
    assert (code, len(found)) == (0, 11)
    assert auc5(found, model_poses(scene / "truth")) >= 98


@pytest.mark.parametrize(("name", "floor"), [("fountain-P11", 90), ("reichstag", 60)])
def test_real_scenes_without_intrinsics(data, tmp_path, name, floor):
    scene = oma.reconstruct(data / "scenes" / name / "images", tmp_path)
    assert not scene.left_out
    assert auc5(model_poses(tmp_path / "sparse/0"), model_poses(data / "scenes" / name / "truth")) > floor


@pytest.mark.pitfall(3, 19)
def test_the_output_files_agree(rendered, tmp_path):
    scene = oma.reconstruct(rendered.images, tmp_path, intrinsics=K)
    model, poses = pycolmap.Reconstruction(tmp_path / "sparse/0"), json.loads((tmp_path / "poses.json").read_text())
    assert worst_error(scene, rendered.poses) < 0.1
    assert [camera.params.tolist() for camera in model.cameras.values()] == [[430, 436, 204.5, 148.5]]
    assert model.compute_mean_track_length() > 4
    assert model.compute_mean_reprojection_error() < 0.2
    assert json.loads((tmp_path / "summary.json").read_text()) == scene.summary
    assert scene.summary["checkpoints"]["extractor"]["trained_by"] == "oma_features"

    cloud, image = trimesh.load(tmp_path / "points.ply"), model.find_image_with_name("2.png")
    assert len(cloud.vertices) == model.num_points3D() > 500
    assert (poses["2.png"]["inliers"], poses["2.png"]["measured"]) == (image.num_points3D, True)
    seen = [point for point in image.points2D if point.has_point3D()]
    points = [model.points3D[point.point3D_id] for point in seen]
    projected = (
        np.array([[*point.xyz, 1] for point in points])
        @ (poses["2.png"]["K"] @ np.array(poses["2.png"]["cam_from_world"])).T
    )
    xy = projected[:, :2] / projected[:, 2:]
    assert np.abs(np.median(xy + 0.5 - [point.xy for point in seen], 0)).max() < 0.02
    x, y = xy.round().astype(int).clip(0, [399, 303]).T
    colours = np.array(Image.open(rendered.images / "2.png"))[y, x].astype(int)
    assert np.median(np.abs(colours - [point.color for point in points])) < 6

    open_as_colmap_3(tmp_path / "database.db")
    (remapped,) = pycolmap.incremental_mapping(tmp_path / "database.db", rendered.images, tmp_path / "again").values()
    assert remapped.num_reg_images() == 6


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"intrinsics": K, "mapper": "global"}, 0.1),
        ({"intrinsics": K, "refine": False}, 0.5),
        ({"intrinsics": K, "extractor": "sift", "pairs": "sequential"}, 0.1),
        ({"intrinsics": K, "preset": "fast", "max_size": 300}, 0.3),
        ({"intrinsics": K, "preset": "best"}, 0.1),
        ({}, 2),
        ({"mapper": "global"}, 2),
        ({"camera_model": "pinhole", "single_camera": True}, 2),
    ],
)
def test_options_find_the_true_poses(rendered, tmp_path, options, limit):
    scene = oma.reconstruct(rendered.images, tmp_path, **options)
    assert worst_error(scene, rendered.poses) < limit
    assert scene.summary["models"][0]["cameras"] == 1
    assert scene.poses["0.png"].K[0, 0] == pytest.approx(430, rel=0.05)


@pytest.mark.parametrize("count", [2, 3])
def test_very_few_photos(rendered, photos, tmp_path, count):
    for path in sorted(photos.iterdir())[count:]:
        path.unlink()
    scene = oma.reconstruct(photos, tmp_path / "out", intrinsics=K)
    assert worst_error(scene, dict(list(rendered.poses.items())[:count])) < 0.3


@pytest.mark.pitfall(1, 19)
@pytest.mark.parametrize("given", [True, False])
def test_a_phone_turned_between_shots(rendered, tmp_path, given):
    """The sensor is always 400×304. Turning the phone rolls the camera, and the tag turns the picture back."""
    (folder := tmp_path / "photos").mkdir()
    truth, sensor_poses = {}, {}
    sensor = K if given else np.array([[430, 0, 199.5], [0, 430, 151.5], [0, 0, 1]])
    rolls = {1: np.eye(3), 3: np.diag([-1, -1, 1]), 6: np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])}
    for (name, pose), tag in zip(rendered.poses.items(), [1, 6, 6, 3, 1, 6], strict=True):
        name = name.replace("png", "jpg")
        truth[name], sensor_poses[name] = pose, rolls[tag] @ pose
        stored = rendered.renderer.render(sensor, sensor_poses[name], SIZE)
        save_tagged(np.rot90(stored, {1: 0, 3: 2, 6: -1}[tag]).copy(), folder / name, tag, focal_35mm=35)
    scene = oma.reconstruct(folder, tmp_path / "out", intrinsics=K if given else None)
    (camera,) = scene.models[0].cameras.values()
    assert (camera.width, camera.height) == SIZE
    assert scene.summary["intrinsics"] == ["given" if given else "exif"]
    assert worst_error(scene, truth) < 0.3
    assert pose_errors(model_poses(tmp_path / "out/sparse/0"), sensor_poses).max() < 0.3


def test_zoomed_photos_of_one_size_get_their_own_cameras(rendered, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    focals = dict(zip(rendered.poses, [400, 520, 430, 560, 380, 480], strict=True))
    for name, focal in focals.items():
        camera = np.array([[focal, 0, 199.5], [0, focal, 151.5], [0, 0, 1]])
        Image.fromarray(rendered.renderer.render(camera, rendered.poses[name], SIZE)).save(folder / name)
    scene = oma.reconstruct(folder, tmp_path / "out")
    assert {name: pose.K[0, 0] for name, pose in scene.poses.items()} == pytest.approx(focals, rel=0.03)


@pytest.mark.pitfall(7, 19)
def test_large_distorted_photos_with_a_calibration_of_another_size(rendered, photos, tmp_path):
    terms, large = np.array([0.25, 0.05, 0.003, -0.002]), np.diag([4, 4, 1]) @ K + [[0, 0, 1.5], [0, 0, 1.5], [0, 0, 0]]
    grid = np.stack(np.meshgrid(np.arange(1600.0), np.arange(1216.0)), -1).reshape(-1, 1, 2)
    source = cv2.undistortPoints(grid, large, terms, P=K).reshape(1216, 1600, 2).astype(np.float32)
    for path in photos.iterdir():
        cv2.imwrite(path, cv2.remap(cv2.imread(path), source, None, cv2.INTER_CUBIC))
    (tmp_path / "K.json").write_text(json.dumps({"K": K.tolist(), "dist": terms.tolist(), "width": 400, "height": 304}))
    scene = oma.reconstruct(photos, tmp_path / "out", intrinsics=tmp_path / "K.json", max_size=400)
    assert worst_error(scene, rendered.poses) < 0.15
    assert scene.models[0].compute_mean_track_length() > 4


@pytest.mark.pitfall(16)
def test_no_keypoint_lies_outside_its_mask(rendered, tmp_path):
    (tmp_path / "masks").mkdir()
    mask = np.zeros((304, 400), np.uint8)
    mask[:, 90:310] = 255
    for name in rendered.poses:
        Image.fromarray(mask).save(tmp_path / "masks" / name)
    scene = oma.reconstruct(rendered.images, tmp_path / "out", masks=tmp_path / "masks", intrinsics=K)
    x = [point.xy[0] for image in scene.models[0].images.values() for point in image.points2D]
    assert len(scene.poses) == 6
    assert 90 <= min(x) < max(x) <= 310


def test_a_still_background_does_not_vote(rendered, photos, tmp_path):
    room = np.array(Image.open(photos / "5.png"))[::-1]
    for path in photos.iterdir():
        pixels = np.array(Image.open(path))
        pixels[:, :120], pixels[:, 290:] = room[:, :120], room[:, 290:]
        Image.fromarray(pixels).save(path)
    assert worst_error(oma.reconstruct(photos, tmp_path / "out", intrinsics=K), rendered.poses) < 1


@pytest.fixture
def two_scenes(photos):
    rng = np.random.default_rng(7)
    renderer = Renderer(still_life(rng))
    (photos / "other é").mkdir()
    for number, pose in enumerate(orbit(4, 56, rng)):
        Image.fromarray(renderer.render(K, pose, SIZE)).save(photos / "other é" / f"view {number}.PNG")
    return photos


@pytest.mark.pitfall(5, 8, 18)
def test_every_model_is_returned_and_every_left_out_image_explained(two_scenes, tmp_path, caplog):
    Image.new("RGB", SIZE).save(two_scenes / "black.png")
    Image.effect_noise(SIZE, 60).save(two_scenes / "noise.png")
    (two_scenes / "empty.jpg").touch()
    (two_scenes / "cut.png").write_bytes((two_scenes / "0.png").read_bytes()[:20_000])
    scene = oma.reconstruct(two_scenes, tmp_path / "out", intrinsics=K)
    assert [len(model_poses(tmp_path / "out/sparse" / n)) for n in "01"] == [6, 4]
    assert scene.poses["other é/view 0.PNG"].model == 1
    assert scene.summary["counts"]["connected_groups"] == [6, 4]
    causes = {"black.png": "No keypoints", "noise.png": "matches none", "empty.jpg": "is empty", "cut.png": "truncated"}
    assert scene.left_out.keys() == causes.keys()
    assert all(cause in scene.left_out[name] for name, cause in causes.items())
    assert "black.png has no keypoints" in caplog.text


@pytest.mark.pitfall(8)
def test_retrieval_pairs_each_photo_with_its_own_scene(two_scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "RETRIEVED", 2)
    monkeypatch.setattr(pairs, "LOOP_ROUNDS", 0)
    oma.match_folder(two_scenes, tmp_path / "matches.h5", pairs="retrieval")
    chosen = oma.read_matches(tmp_path / "matches.h5")
    assert len(chosen) >= 10
    assert all(("/" in first) == ("/" in second) for first, second in chosen)


@pytest.mark.pitfall(8)
def test_groups_that_retrieval_leaves_apart_are_bridged(rendered, tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "RETRIEVED", 1)
    monkeypatch.setattr(pairs, "global_descriptors", lambda *_: np.eye(3, dtype=np.float32).repeat(2, 0))
    assert oma.reconstruct(rendered.images, tmp_path, pairs="retrieval").summary["counts"]["connected_groups"] == [6]


@pytest.mark.pitfall(8)
def test_only_listed_pairs_are_matched(rendered, tmp_path):
    (tmp_path / "pairs.txt").write_text("1.png 0.png\n1.png 2.png\n2.png 0.png\n3.png 2.png\n1.png 3.png")
    scene = oma.reconstruct(rendered.images, tmp_path / "out", intrinsics=K, pairs=tmp_path / "pairs.txt")
    assert (scene.summary["counts"]["pairs"], sorted(scene.left_out)) == (5, ["4.png", "5.png"])
    assert worst_error(scene, dict(list(rendered.poses.items())[:4])) < 0.15


@pytest.mark.pitfall(18)
@pytest.mark.parametrize("mapper", ["incremental", "global"])
def test_a_failed_run_explains_itself_and_keeps_the_earlier_result(rendered, photos, tmp_path, mapper):
    oma.reconstruct(photos, tmp_path / "out")
    before = contents(tmp_path / "out")
    for path in photos.iterdir():
        Image.effect_noise(SIZE, 60).save(path)
    with pytest.raises(
        oma.ReconstructionError, match=r"6 images, 15 pairs tried, 0 verified, 0 inliers, 0 tracks.*overlap"
    ):
        oma.reconstruct(photos, tmp_path / "out", mapper=mapper)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("options", [{"intrinsics": K}, {}, {"intrinsics": K, "mapper": "global"}])
def test_a_camera_that_only_turns_gives_no_model(rendered, photos, tmp_path, options):
    for number, path in enumerate(photos.iterdir()):
        turned = cv2.Rodrigues(np.array([0.01 * number**2, 0.07 * number, 0]))[0] @ rendered.poses["0.png"]
        Image.fromarray(rendered.renderer.render(K, turned, SIZE)).save(path)
    with pytest.raises(oma.ReconstructionError, match="move the camera"):
        oma.reconstruct(photos, tmp_path / "out", **options)


def test_a_rerun_drops_models_that_no_longer_exist(two_scenes, tmp_path):
    oma.reconstruct(two_scenes, tmp_path / "out", intrinsics=K)
    shutil.rmtree(two_scenes / "other é")
    oma.reconstruct(two_scenes, tmp_path / "out", intrinsics=K)
    assert [path.name for path in (tmp_path / "out/sparse").iterdir()] == ["0"]


@pytest.mark.pitfall(20)
@pytest.mark.parametrize("name", ["database.db", "sparse/0/cameras.bin", "summary.json"])
def test_another_programs_results_are_never_replaced(rendered, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("[]")
    with pytest.raises(oma.InputError, match="did not write"):
        oma.reconstruct(rendered.images, tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"[]"}


def test_two_runs_cannot_share_a_folder(rendered, tmp_path):
    with exclusive(tmp_path), pytest.raises(oma.InputError, match="Another run"):
        oma.reconstruct(rendered.images, tmp_path)


@pytest.mark.pitfall(28)
def test_one_thread_repeats_a_run_exactly(rendered, tmp_path):
    for name in ("a", "b", "b"):
        oma.reconstruct(rendered.images, tmp_path / name, threads=1, seed=3)
        assert (tmp_path / name / "poses.json").read_text() == (tmp_path / "a/poses.json").read_text()


@pytest.mark.pitfall(14)
@pytest.mark.parametrize("seed", range(3))
def test_merging_makes_exact_tracks_of_matches_private_to_each_pair(seed):

    rng = np.random.default_rng(seed)
    maps, plane = np.eye(2) + rng.normal(0, 0.1, (4, 2, 2)), np.mgrid[1:10, 1:10].reshape(2, -1).T * 40.0
    edges = {}
    for i, j in [(0, 1), (0, 2), (1, 2), (3, 1), (2, 3)]:
        near = plane + rng.uniform(-0.7, 0.7, plane.shape)
        ends = (torch.tensor(near @ maps[k].T).float() for k in (i, j))
        affines = torch.tensor(maps[j] @ np.linalg.inv(maps[i])).float().expand(81, 2, 2)
        edges[i, j] = Edge(oma.Matches(*ends, torch.ones(81), SIZE, SIZE, affines=affines), np.eye(3))
    keypoints, merged = merge_matches(dict.fromkeys(edges, 81), edges.get, np.ones(4))
    assert [len(xy) for xy in keypoints] == [81] * 4
    assert [len(pair.indices) for pair in merged] == [81] * 5
    for pair in merged:
        on_plane = [
            keypoints[k][rows] @ np.linalg.inv(maps[k]).T
            for k, rows in zip((pair.image0, pair.image1), pair.indices.T, strict=True)
        ]
        np.testing.assert_allclose(*on_plane, atol=0.03)


@pytest.mark.parametrize("name", OWN_EXTRACTORS)
def test_every_shipped_extractor_poses_the_fountain(data, tmp_path, name):
    folder = data / "scenes" / "fountain-P11"
    oma.reconstruct(folder / "images", tmp_path, intrinsics=folder / "truth", extractor=name, max_size=512)
    assert pose_errors(model_poses(tmp_path / "sparse/0"), model_poses(folder / "truth")).max() < 1


@pytest.mark.parametrize("model", ["OPENCV_FISHEYE", "FULL_OPENCV"])
def test_lenses_with_many_terms_can_be_estimated(rendered, tmp_path, model):
    scene = oma.reconstruct(rendered.images, tmp_path, camera_model=model, max_keypoints=512)
    assert scene.models[0].num_reg_images() == 6
    assert scene.summary["intrinsics"] == ["estimated"]


@pytest.mark.pitfall(10)
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("renames", range(11))
def test_an_interrupted_replacement_leaves_the_old_results(tmp_path, monkeypatch, renames, killed):
    def write(text, models):
        with outputs.staged(tmp_path) as staging:
            for name in ("summary.json", "poses.json", "points.ply", *(f"sparse/{n}/images.bin" for n in models)):
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).write_text(json.dumps({"generator": "oma_features", "run": text}))

    def rename(path, target):
        if next(calls) == renames:
            if killed:
                monkeypatch.setattr(outputs, "roll_back", lambda *_: None)
            raise KeyboardInterrupt
        return path.replace(target)

    write("old", [0, 1])
    (tmp_path / "sparse" / "notes.txt").write_text("mine")
    before, calls = contents(tmp_path), itertools.count()
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        write("new", [0, 2])
    monkeypatch.undo()
    if killed:  # The next run fails too, but first puts them back.
        with pytest.raises(ZeroDivisionError), outputs.staged(tmp_path):
            _ = 1 / 0
    assert contents(tmp_path) == before
    write("new", [0])
    assert sorted(path.name for path in (tmp_path / "sparse").iterdir()) == ["0", "notes.txt"]
