import csv
import json
import re
import runpy
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

import oma_features as oma
from oma_features.formats.tracks import read_points
from oma_features.geometry.absolute import lift, project
from oma_features.tasks import pose
from tests.helpers import ROOT, SIZE, K
from tests.stand_in import VECTORS
from tests.task_sets import SMALL, sliding
from tests.test_video import write_video


@pytest.fixture(scope="module")
def model():
    return oma.load(SMALL)


@pytest.fixture(scope="module")
def unrelated():
    return cv2.resize(np.array(Image.open(VECTORS / "input.png").convert("RGB")), SIZE)


@pytest.fixture(scope="module")
def estimator(model, rendered):
    estimator = oma.PoseEstimator(model)
    for path, camera in list(zip(rendered.paths, rendered.poses.values(), strict=True))[0:3:2]:
        estimator.add_depth(path, rendered.renderer.depth(K, camera, SIZE), K, camera)
    return estimator


def test_a_new_view_is_located_and_alignment_sharpens_it(estimator, rendered):
    coarse, sharp = (estimator.locate(rendered.paths[1], K, align=align) for align in (False, True))
    errors = [np.abs(found.cam_from_object[:3] - rendered.poses["1.png"]).max() for found in (coarse, sharp)]
    assert (coarse.aligned, sharp.aligned) == (False, True)
    assert 2 * errors[1] < errors[0] < 0.005


def test_an_object_that_is_not_there_has_no_pose(estimator, image, unrelated):
    assert estimator.locate(unrelated, K) is None
    assert estimator.locate(np.zeros_like(image), K) is None
    assert estimator.locate(image, K, np.zeros(image.shape[:2])) is None


def test_the_stored_points_are_a_bounded_sample_of_all_views(model, image, monkeypatch):
    monkeypatch.setattr(pose, "MAX_STORED", 60)
    estimator, xy = oma.PoseEstimator(model), np.random.default_rng(0).uniform(0, 63, (50, 2))
    for number in range(3):
        estimator.add_points(image[:64, :64], xy, np.column_stack([xy, np.full(50, number)]))
    assert len(estimator.points) == 60
    assert np.bincount(estimator.owners).min() > 10
    assert (estimator.points[:, 2] == estimator.owners).all()
    expected = model.describe(image[:64, :64], estimator.points[:, :2]).descriptors
    np.testing.assert_allclose(estimator.descriptors, expected, atol=0.01)


def test_bad_input_to_the_tasks_is_named(model, image):
    small, depth, estimator = image[:40, :50], np.ones((40, 50)), oma.PoseEstimator(model)
    for message, call in {
        "No view of the object": lambda: estimator.locate(small, K),
        "has 2 for 1": lambda: estimator.add_points(small, [[1, 1]], np.ones((2, 3))),
        "depth map has the shape": lambda: estimator.add_depth(small, depth.T, K, np.eye(4)),
        "no depth inside": lambda: estimator.add_depth(small, 0 * depth, K, np.eye(4)),
        "must be a rotation": lambda: estimator.add_depth(small, depth, K, 2 * np.eye(4)),
        "absent.ply does not exist": lambda: estimator.add_mesh("absent.ply"),
        "nearest does not describe": lambda: oma.PoseEstimator("nearest"),
        r"\(3, 45\) is outside the 50×40": lambda: oma.transfer_keypoints(small, small, [[3, 45]], model),
        "finite": lambda: oma.transfer_keypoints(small, small, [[np.nan, 1]], model),
        "nowhere to go": lambda: oma.transfer_keypoints(small, small, [[1, 1]], model, mask1=0 * depth),
        "frames are 0 to 1": lambda: oma.track([small] * 2, [[1, 1]], model, frames=2),
        "whole number": lambda: oma.track([small], [[1, 1]], model, frames=0.5),
        "no points": lambda: oma.track([small], [], model),
        "32 px a side": lambda: oma.track([small[:9]], [[1, 1]], model),
        "one for each": lambda: oma.pca_colours([small], model, masks=[]),
        "too little to colour": lambda: oma.pca_colours([small], model, masks=[0 * depth]),
    }.items():
        with pytest.raises(oma.InputError, match=message):
            call()


@pytest.mark.parametrize("name", [SMALL, "sift"])
def test_points_are_hidden_behind_a_bar_and_found_again_both_ways(name, image):
    frames, xy, visible, clear = sliding(image)
    starts = np.where(np.arange(len(xy)) % 2, 0, 11)
    rows = np.flatnonzero(visible[np.arange(len(xy)), starts] & clear[np.arange(len(xy)), starts])
    tracks = oma.track(iter(frames), xy[rows, starts[rows]], name, frames=starts[rows])
    xy, visible, clear = xy[rows], visible[rows], clear[rows]
    returning = visible[:, 0] & visible[:, -1] & ~visible.all(1) & clear[:, 0] & clear[:, -1]
    assert returning.sum() > 5
    assert tracks.visible[returning][:, [0, -1]].mean() > 0.9
    assert tracks.visible[clear & ~visible].mean() < 0.08
    assert tracks.visible[clear & visible].mean() > 0.95
    assert np.percentile(np.linalg.norm(tracks.xy - xy, axis=2)[clear & visible], 90) < 0.2


def test_a_cut_hides_the_points_and_they_return_elsewhere(model, image, unrelated):
    frames = [image[60:180, 100:260], unrelated[:120, :160], np.zeros((120, 160), np.uint8), image[85:205, 130:290]]
    points = np.mgrid[50:150:20, 45:110:20].reshape(2, -1).T
    large = [frame.repeat(2, 0).repeat(2, 1) for frame in frames]
    tracks = oma.track(large, 2 * points + 0.5, model, max_size=160)
    assert not tracks.visible[:, 1:3].any()
    assert (back := tracks.visible[:, 3]).mean() > 0.7
    assert np.median(np.abs(tracks.xy[back, 3] - tracks.xy[back, 0] + [60, 50])) < 0.2


@pytest.mark.pitfall(9)
def test_tracking_holds_no_frames(model, image):
    peaks = []
    for count in (3, 20):
        tracemalloc.start()
        oma.track((image[t : t + 64, :96].copy() for t in range(count)), [[40, 40]], model, frames=count - 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 5 * 64 * 96 * 3


def test_the_track_command_writes_a_table_and_spares_other_files(image, tmp_path, cli):
    video = write_video(tmp_path / "a.mp4", [image[100:164, x : x + 96] for x in (100, 104, 108)], [0, 40, 200])
    (points := tmp_path / "points.csv").write_text("frame,x,y\n1,50,30\n")
    command = "track", video, "--points", points, "--descriptor", SMALL
    for _ in range(2):
        code, printed, _ = cli(*command, "--out", tmp_path / "out.csv", "--plot", tmp_path / "out.png", "--json")
        assert (code, json.loads(printed)["frames"]) == (0, 3)
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["point", "frame", "time", "x", "y", "visible"]
    expected = [[0, 0, 0, 54, 30, 1], [0, 1, 0.04, 50, 30, 1], [0, 2, 0.2, 46, 30, 1]]
    np.testing.assert_allclose(np.array(rows, float), expected, rtol=0.01)
    Image.fromarray(image).save(photo := tmp_path / "photo.png")
    assert "does not hold tracks" in cli(*command, "--out", points)[2]
    assert "did not draw" in cli(*command, "--out", tmp_path / "out.csv", "--plot", photo)[2]
    assert "matcher has no part" in cli(*command, "--out", tmp_path / "out.csv", "--matcher", "adalam")[2]


@pytest.mark.parametrize(
    "text",
    [
        "0 10.5 20\n3 30 40.25\n",
        '\ufeffMy points\r\n\r\nName;Y;X;Frame;\r\nleft eye;20;10,5;0;\r\n;;;;\r\n"a; b";40,25;30;3;\r\n',
        "# frame x y\n0.0e+00 1.05e+01 2e1\n3 30 40.25  # the nose\n",
        't,x,y\n0,"10,5",20\n3,30,"40,25"',
        "0 10,5 20\n3 30 40,25\n",
        "[[0, 10.5, 20], [3, 30, 40.25]]",
        '{"points": [{"x": 10.5, "y": 20}, {"y": 40.25, "x": 30, "frame": 3}]}',
    ],
)
def test_points_are_read_as_people_save_them(text, tmp_path):
    (tmp_path / "points").write_bytes(text.encode())
    xy, frames = read_points(tmp_path / "points")
    assert (xy.tolist(), frames.tolist()) == ([[10.5, 20], [30, 40.25]], [0, 3])


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n1 2 3",
        "x,y\n1,5,2,5",
        "1 2\n3 4O",
        "0 1 2\n1.5 1 2",
        "x y\n1",
        "\nframe,x\n0,5",
        "\n3 4O\n1 2",
        "#\n1 2 3 4",
    ],
)
def test_a_doubtful_row_of_points_is_named(text, tmp_path):
    (tmp_path / "points").write_text(text)
    with pytest.raises(oma.InputError, match="row 2"):
        read_points(tmp_path / "points")


def test_keypoints_go_to_another_view_but_are_not_confirmed_in_another_picture(model, rendered, unrelated):
    xy, (first, second, *_) = np.mgrid[100:320:30, 120:260:30].reshape(2, -1).T, rendered.poses.values()
    truth = project(lift(xy, rendered.renderer.depth(K, first, SIZE)[xy[:, 1], xy[:, 0]], K, first), K, second)
    found = oma.transfer_keypoints(*rendered.paths[:2], xy, model)
    errors = np.linalg.norm(found.keypoints1.numpy() - truth, axis=1)[found.mutual]
    assert len(errors) > 0.6 * len(xy)
    assert np.median(errors) < 1.5
    mask = np.zeros(SIZE[::-1], bool)
    mask[:, 250:] = True
    nonsense = oma.transfer_keypoints(rendered.paths[0], unrelated, xy, model, mask1=mask)
    assert nonsense.mutual.float().mean() < 0.25
    assert nonsense.keypoints1[:, 0].min() >= 249.5
    assert len(oma.transfer_keypoints(unrelated, unrelated, [], model)) == 0


def test_a_place_has_one_colour_in_all_images(model, image):
    mask = np.ones((120, 168), bool)
    mask[:, 150:] = False
    crops = [image[96:216, 48:216], image[96:216, 120:288]]
    left, right = oma.pca_colours(crops, model, masks=[None, mask])
    (alone,) = oma.pca_colours(crops[1:], model)
    shared, separate = (np.abs(left[:, 100:140] - each[:, 28:68].astype(int)).mean() for each in (right, alone))
    assert shared < 10 < separate
    assert left.std((0, 1)).min() > 20
    assert not right[~mask].any()


@pytest.mark.parametrize(
    ("name", "descriptor", "limit_px"),
    [
        ("object_pose", SMALL, 0.5),
        ("track_points", SMALL, 0.5),
        ("transfer_keypoints", "dinov2", 15),
        ("pca_colours", SMALL, 0),
    ],
)
def test_the_examples_draw_their_pictures(name, descriptor, limit_px, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, descriptor])
    try:
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    except oma.WeightsError as error:
        pytest.skip(str(error))
    assert np.array(Image.open(f"{name}.png")).std() > 20
    assert not limit_px or float(re.search(r"([\d.]+) px", capsys.readouterr().out)[1]) < limit_px
