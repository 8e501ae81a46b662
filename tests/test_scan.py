"""Scans of a rendered video of a made-up object in a hand, against its exact poses, masks and surface."""

import json
import runpy
import shutil
import sys
from itertools import islice

import cv2
import numpy as np
import pycolmap
import pytest
import trimesh
from PIL import Image, ImageOps

import oma_features as oma
from oma_features.core.video import read_frames
from oma_features.formats.intrinsics import Calibration
from oma_features.objects.keyframes import KeyframeGraph
from oma_features.sfm.store import Store
from oma_features.synthetic.renderer import Renderer, Surface, look_at
from oma_features.synthetic.scenes import painted
from oma_features.synthetic.videos import painted_object, render_video
from tests.helpers import ROOT, auc5, contents, model_poses, motion_error, save_tagged
from tests.object_sets import circling, placed, write_bop_scene
from tests.test_video import write_video

FRAMES = 48


class Film:
    def __init__(self, folder):
        self.folder, self.video, self.K = folder, folder / "video.mp4", np.loadtxt(folder / "intrinsics.txt")
        self.frames = [frame.picture.pixels for frame in read_frames(self.video)]
        self.masks = [np.array(Image.open(path)) > 0 for path in sorted((folder / "masks").iterdir())]
        self.poses = model_poses(folder / "truth")

    def scanner(self, numbers, matcher, **options):
        scanner = oma.ObjectScanner(intrinsics=self.K, matcher=matcher, **options)
        return scanner, [scanner.add(self.frames[i], mask=self.masks[i]) for i in numbers]

    def truth(self, numbers):
        return {f"{i:06}.jpg": self.poses[f"{number:06}.jpg"] for i, number in enumerate(numbers)}


@pytest.fixture(scope="module")
def film(once):
    return Film(once("film", lambda out: render_video(painted_object(), out, "dynamic", FRAMES, (480, 360))))


@pytest.fixture(scope="module")
def scan(film, once, dense, sam):
    def make(out):
        oma.reconstruct_object(film.video, out, mask=film.folder / "mask.png", intrinsics=film.K, mesh=True, length=0.2)

    return oma.Scan.load(once("scan", make))


def test_one_mask_gives_every_pose_and_the_surface(film, scan):
    scores = oma.evaluate_object(film.folder, model=scan.folder)
    assert scan.good
    assert scores["posed"] == FRAMES == len(scan.poses)
    assert scores["auc5"] > 85
    assert scores["f5"] > 0.9
    assert scores["mask_iou"] > 0.9
    assert scan.summary["counts"]["loop_closures"] > 0
    assert 10 < len(scan.summary["keyframes"]) < FRAMES


def test_the_folder_holds_what_the_design_says(scan):
    names, folder = [f"{i:06}.jpg" for i in range(FRAMES)], scan.folder
    assert sorted(path.name for path in (folder / "images").iterdir()) == names
    assert np.unique(Image.open(folder / "masks/000007.png")).tolist() == [0, 255]
    model, records = pycolmap.Reconstruction(folder / "sparse/0"), json.loads((folder / "poses.json").read_text())
    assert model.compute_mean_reprojection_error() < 0.7
    assert records["000008.jpg"]["time_s"] == pytest.approx(1, abs=0.01)
    assert all(record["measured"] and record["inliers"] >= 15 for record in records.values())
    with pycolmap.Database.open(shutil.copy(folder / "database.db", folder.parent / "copy.db")) as database:
        for image in model.images.values():
            assert database.read_image(image.image_id).name == image.name
            assert len(database.read_keypoints(image.image_id)) == image.num_points2D()
        first, last = (model.find_image_with_name(names[i]).image_id for i in scan.summary["loop_closures"][0])
        assert len(database.read_two_view_geometry(first, last).inlier_matches) >= 15
    cloud, mesh = trimesh.load(folder / "points.ply"), trimesh.load(folder / "mesh.ply")
    assert len(cloud.vertices) == len(scan.points) > 5000
    assert max(scan.summary["extents"]) == pytest.approx(0.2) == pytest.approx(cloud.extents.max(), rel=0.08)
    np.testing.assert_allclose(mesh.bounds, cloud.bounds, atol=0.015)
    assert np.array(Image.open(folder / "preview.png")).std() > 10
    assert (folder / "report.html").stat().st_size > 100_000


def test_it_is_found_again_in_another_video_and_not_where_it_is_absent(scan, image, tmp_path, cli):
    other = Film(render_video(painted_object(), tmp_path / "other", "static", 5, (640, 480), seed=3))
    frames = [np.rot90(frame).copy() if i == 2 else frame for i, frame in enumerate(other.frames)]
    (fx, _, cx), (_, fy, cy), _ = other.K
    cameras = [[[fy, 0, cy], [0, fx, 639 - cx], [0, 0, 1]] if i == 2 else other.K for i in range(5)]
    found = [scan.locate(frame, K).cam_from_object[:3] for frame, K in zip(frames, cameras, strict=True)]
    found[2] = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]]) @ found[2]
    assert auc5(dict(zip(other.truth(range(5)), found, strict=True)), other.poses) > 70
    assert scan.locate(image, [[430, 0, 200], [0, 430, 150], [0, 0, 1]]) is None
    with pytest.raises(oma.InputError, match="give --intrinsics"):
        scan.locate(image)

    tagged = save_tagged(other.frames[0], tmp_path / "tagged.jpg", orientation=6)
    code, printed, _ = cli("locate", scan.folder, tagged, "--intrinsics", other.folder / "intrinsics.txt", "--json")
    assert code == 0
    assert motion_error(np.array(json.loads(printed)["tagged.jpg"]["cam_from_object"]), found[0]) < 1
    Image.fromarray(image).resize((480, 360)).save(tmp_path / "absent.png")
    assert cli("locate", scan.folder, tmp_path / "absent.png")[:2] == (3, "absent.png: not found\n")


def test_following_its_own_video_gives_its_own_poses(film, scan):
    for name, pose in zip(sorted(scan.poses)[:3], scan.follow(film.frames[:3]), strict=True):
        assert motion_error(pose.cam_from_object, scan.poses[name]) < 1


def test_turning_back_makes_no_new_keyframes(film, dense, tmp_path):
    there_and_back = [*range(10), *range(8, -1, -1), *range(1, 10)]
    scanner, states = film.scanner(there_and_back, dense)
    assert 3 <= states[9].keyframes >= states[-1].keyframes - 1
    assert states[18].source == 0
    assert auc5(scanner.finish(tmp_path).poses, film.truth(there_and_back)) > 70


@pytest.mark.pitfall(17)
def test_frames_without_the_object_are_listed_and_it_is_found_again(film, dense, tmp_path):
    scanner, _ = film.scanner(range(10), dense)
    assert scanner.add(film.frames[0], mask=np.zeros_like(film.masks[0])).lost
    for number in (1, 2):
        scanner.add(film.frames[number], mask=film.masks[number])
    scan = scanner.finish(tmp_path)
    assert scan.summary["lost_frames"] == [10]
    assert scan.summary["left_out"] == {"000010.jpg": "It does not show the object"}
    assert motion_error(scan.poses["000012.jpg"], scan.poses["000002.jpg"]) < 0.5
    assert scan.good
    for _ in range(14):
        scanner.add(film.frames[0], mask=np.zeros_like(film.masks[0]))
    assert "found in only 12 of 27 frames" in scanner.finish(tmp_path).summary["problems"][0]


@pytest.mark.parametrize("known", [True, False])
def test_a_folder_keeps_its_names_with_a_bending_lens_and_turned_files(film, dense, tmp_path, known):
    numbers, terms = range(0, 26, 2), (-0.6, 0, 0, 0)
    pixels = np.dstack(np.indices((360, 480))[::-1]).reshape(-1, 1, 2).astype("f4")
    ideal = cv2.undistortPoints(pixels, film.K, np.array(terms), P=film.K).reshape(360, 480, 2)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for i in numbers:
        save_tagged(cv2.remap(film.frames[i], ideal, None, cv2.INTER_CUBIC), tmp_path / f"images/é {i}.jpg", 6)
        Image.fromarray(cv2.remap(np.uint8(film.masks[i]) * 255, ideal, None, 0)).save(tmp_path / f"masks/é {i}.png")
    (tmp_path / "images/é 5.jpg").write_bytes((tmp_path / "images/é 4.jpg").read_bytes()[:9000])
    shutil.copy(tmp_path / "masks/é 4.png", tmp_path / "masks/é 5.png")
    (tmp_path / "images/é 7.jpg").touch()
    before, lens = contents(tmp_path), Calibration(film.K, distortion=terms) if known else None
    scan = oma.reconstruct_object(
        tmp_path / "images", tmp_path, masks=tmp_path / "masks", intrinsics=lens, matcher=dense
    )
    assert contents(tmp_path).items() > before.items()
    assert scan.summary["left_out"].keys() == {"é 5.jpg", "é 7.jpg"}
    assert auc5(scan.poses, {f"é {i}.jpg": film.poses[f"{i:06}.jpg"] for i in numbers}) > (70 if known else 45)
    assert scan.model.cameras[1].mean_focal_length() == pytest.approx(film.K[0, 0], rel=0.15)
    upright = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "images/é 4.jpg")))
    assert motion_error(scan.locate(upright).cam_from_object, scan.poses["é 4.jpg"]) < 1.5


@pytest.mark.pitfall(10)
@pytest.mark.usefixtures("dense", "sam")
def test_a_killed_run_goes_on_from_its_masks_and_matches(film, tmp_path, monkeypatch, cli):
    video = write_video(tmp_path / "short.mp4", film.frames[:10], range(0, 1000, 100))
    x, y, width, height = cv2.boundingRect(film.masks[0].view(np.uint8))
    command = "object", video, "--out", tmp_path / "out", "--box", f"{x},{y},{x + width},{y + height}", "--json"
    command += "--mask", f"8:{film.folder / 'masks/000008.png'}", "--intrinsics", film.folder / "intrinsics.txt"
    add = KeyframeGraph.add
    with monkeypatch.context() as patch:
        patch.setattr(KeyframeGraph, "add", lambda graph, cutout: add(graph, cutout) if cutout.frame < 6 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli(*command)
    with Store(tmp_path / "out/oma-store.sqlite") as store:
        (killed,) = store.query("SELECT COUNT(*) FROM records")
    summary = json.loads(cli(*command)[1])
    assert (summary["computed"]["masks"], summary["counts"]["posed"]) == (3, 10)
    with Store(tmp_path / "out/oma-store.sqlite") as store:
        assert 0 < summary["computed"]["pairs"] <= store.query("SELECT COUNT(*) FROM records")[0] - killed - 3
    assert killed > 7 + 3  # Masks, and some pairs.
    masks = [np.array(Image.open(tmp_path / f"out/masks/{i:06}.png")) > 0 for i in (7, 8)]
    assert (masks[0] & film.masks[7]).sum() > 0.85 * (masks[0] | film.masks[7]).sum()
    assert (masks[1] == film.masks[8]).all()
    assert json.loads(cli(*command)[1])["computed"] == {"masks": 0, "pairs": 0}

    for name in ("images/mine.txt", "masks/000003.xcf"):
        (tmp_path / "out" / name).touch()
        code, _, message = cli(*command)
        assert (code, "was changed since the last run" in message) == (1, True)
        (tmp_path / "out" / name).unlink()
    oma.reconstruct(tmp_path / "out/images", tmp_path / "out", masks=tmp_path / "out/masks", intrinsics=film.K)
    assert len(list((tmp_path / "out/images").iterdir())) == len(list((tmp_path / "out/masks").iterdir())) == 10
    assert not (tmp_path / "out/preview.png").exists()


def test_too_little_motion_is_named(film, dense, tmp_path):
    scanner = oma.ObjectScanner(intrinsics=film.K, matcher=dense)
    for shift in range(0, 60, 10):  # It slides, and never turns.
        scanner.add(np.roll(film.frames[0], shift, 1), mask=np.roll(film.masks[0], shift, 1))
    with pytest.raises(oma.ReconstructionError, match="too little motion"):
        scanner.finish(tmp_path)
    assert not (tmp_path / "images").exists()


@pytest.mark.usefixtures("dense", "sam")
def test_bad_input_is_named(film, tmp_path, cli):
    Image.new("L", (480, 360)).save(tmp_path / "empty.png")
    Image.new("L", (48, 36), 255).save(tmp_path / "small.png")
    (tmp_path / "theirs/images").mkdir(parents=True)
    (tmp_path / "theirs/images/a.jpg").touch()
    mask = "--mask", film.folder / "mask.png"
    cases = {
        "is empty": ("--mask", tmp_path / "empty.png"),
        "is 48×36 but its image is 480×360": ("--mask", tmp_path / "small.png"),
        "Point out the object": (),
        "has no area": ("--box", "50,50,10,10"),
        "outside the 480×360 frame": ("--click", "500,20"),
        "no frame 900": (*mask, "--click", "900:5,5"),
        "nothing is tracked": (*mask, "--masks", film.folder / "masks"),
        "need a dense matcher": (*mask, "--matcher", "adalam"),
        "above 0": (*mask, "--length", "0"),
        "holds images that oma_features did not write": (*mask, "--out", tmp_path / "theirs"),
    }
    for expected, options in cases.items():
        code, _, message = cli("object", film.video, "--out", tmp_path / "out", *options)
        assert (code, expected in message) == (1, True), message
    with pytest.raises(oma.InputError, match="holds no scan"):
        oma.Scan.load(tmp_path)


@pytest.mark.usefixtures("dense", "sam")
def test_a_soft_toy_is_no_good_scan(data, tmp_path):
    scanner = oma.ObjectScanner(data / "videos/hand-teddy/mask.png")
    for frame in islice(read_frames(data / "videos/hand-teddy/video.mp4"), 0, 90, 3):
        scanner.add(frame.picture)
    scan = scanner.finish(tmp_path)
    assert not scan.good
    assert "bends" in scan.summary["problems"][0]


def test_the_example_scans_from_the_store_and_locates(film, scan, tmp_path, monkeypatch, capsys):
    (tmp_path / "scan").mkdir()
    shutil.copy(scan.folder / "oma-store.sqlite", tmp_path / "scan")
    files = film.video, film.folder / "mask.png", scan.folder / "images/000020.jpg", film.folder / "intrinsics.txt"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", *map(str, files)])
    pose = runpy.run_path(str(ROOT / "examples/scan_object.py"))["pose"]
    assert motion_error(pose.cam_from_object, scan.poses["000020.jpg"]) < 1
    assert f"{FRAMES} of {FRAMES} frames" in capsys.readouterr().out


def test_a_scan_exports_for_other_tools(scan, tmp_path, cli):
    assert cli("export", "bop", scan.folder, "--out", tmp_path / "bop", "--mm-per-unit", "1000")[0] == 0
    assert len(list((tmp_path / "bop").rglob("mask_visib/*.png"))) == FRAMES
    assert cli("export", "nerfstudio", scan.folder, "--out", tmp_path / "nerf")[0] == 0
    assert len(json.loads((tmp_path / "nerf/transforms.json").read_text())["frames"]) == FRAMES


def test_evaluate_runs_the_scan_itself(film, scan, tmp_path):
    shutil.copy(scan.folder / "oma-store.sqlite", tmp_path)
    scores = oma.evaluate_object(film.folder, scans=tmp_path)
    assert scores["auc5"] == pytest.approx(oma.evaluate_object(film.folder, model=scan.folder)["auc5"], abs=1)


@pytest.mark.usefixtures("dense", "sam")
def test_the_demo_scans_an_object(tmp_path, monkeypatch, cli):
    monkeypatch.setattr("oma_features.pipelines.demo.FRAMES", 24)
    code, printed, _ = cli("demo", "--out", tmp_path, "--preset", "fast", "--json")
    found = json.loads(printed)["object"]
    assert (code, found["counts"]["posed"], found["good"]) == (0, 24, True)
    assert found["median_pose_error_deg"] < 1.5


@pytest.mark.pitfall(15)
def test_sides_that_are_printed_alike_are_not_fused_and_a_second_turn_reuses_keyframes(tmp_path, dense):
    rng, K = np.random.default_rng(0), np.array([[520, 0, 159.5], [0, 520, 119.5], [0, 0, 1]])
    half = painted(trimesh.creation.box([60, 80, 100]).apply_translation([30, 0, 0]), 500, 128, rng)
    renderer = Renderer(
        [half, Surface(half.mesh.copy().apply_transform(placed(180, [0, 0, 0])), half.uv, half.texture)]
    )
    scanner, truth, states = oma.ObjectScanner(intrinsics=K, preset="fast"), {}, []
    for i, angle in enumerate(np.radians(np.arange(0, 720, 15))):
        pose = truth[f"{i:06}.jpg"] = look_at(
            450 * np.array([0.93 * np.cos(angle), 0.93 * np.sin(angle), 0.36]), np.zeros(3)
        )
        states.append(
            scanner.add(renderer.render(K, pose, (320, 240)), mask=np.isfinite(renderer.depth(K, pose, (320, 240))))
        )
    assert auc5(scanner.finish(tmp_path).poses, {name: truth[name] for name in list(truth)[:24]}) > 75
    assert motion_error(*(oma.Scan.load(tmp_path).poses[f"0000{i}.jpg"] for i in (23, 47))) < 2
    assert states[-1].keyframes < 1.7 * states[23].keyframes


def test_a_thin_mask_does_not_crash(film, dense):
    scanner, strip = oma.ObjectScanner(matcher=dense), np.zeros((304, 400), bool)
    strip[150:166, 50:350] = True
    pixels = np.random.default_rng(0).integers(256, size=(76, 100, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    assert [scanner.add(np.roll(pixels, i, 1), mask=np.roll(strip, i, 1)).source for i in range(3)] == [0, 0, 0]


@pytest.mark.usefixtures("sam")
def test_tracking_goes_on_from_a_ready_mask(film, dense):
    scanner, _ = film.scanner([0], dense)
    mask = scanner.add(film.frames[1]).mask
    assert (mask & film.masks[1]).sum() > 0.85 * (mask | film.masks[1]).sum()


def test_a_bop_folder_scans_with_its_own_masks_and_a_scan_may_lie_among_its_frames(tmp_path, dense):
    poses = dict(zip(range(0, 80, 10), circling(8, 14, 380), strict=True))
    scene = write_bop_scene(tmp_path / "obj_000003_up", {n: (pose, [np.eye(4)]) for n, pose in poses.items()})
    scan = oma.reconstruct_object(scene, tmp_path / "scan", matcher=dense)
    assert scan.summary["intrinsics"] == ["given"]
    assert auc5(scan.poses, {f"{n:06}.jpg": pose for n, pose in poses.items()}) > 70

    frames = shutil.copytree(scene / "rgb", tmp_path / "frames")
    for _ in range(2):
        again = oma.reconstruct_object(frames, frames / "scan", masks=scan.folder / "masks", matcher=dense)
        assert again.summary["frames"] == scan.summary["frames"]


@pytest.mark.usefixtures("dense")
def test_a_scan_of_the_first_format_still_opens():
    """It was written once, and is never made again."""
    scan = oma.Scan.load(ROOT / "tests/stored/1/scan")
    assert len(scan.points) == scan.summary["counts"]["points"]
    assert scan.model.num_reg_images() == len(scan.poses) == 3
    assert motion_error(scan.locate(scan.folder / "images/000001.jpg").cam_from_object, scan.poses["000001.jpg"]) < 1
