import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.evaluation.scores import areas_under_curve
from oma_features.zoo.registry import load_once
from tests.helpers import SIZE, contents, write_truth


def test_the_demo_does_the_photo_job_offline_and_says_what_it_left_out(cli, tmp_path, offline):
    offline()
    load_once.cache_clear()
    code, output, _ = cli("demo", "--out", tmp_path, "--json")
    summary = json.loads(output)
    assert (code, summary["counts"]["posed"], summary["intrinsics"]) == (0, 18, ["estimated"])
    assert summary["median_pose_error_deg"] < 0.1
    assert summary["object"] is None
    assert "The object scan was left out" in cli("demo", "--out", tmp_path)[1]


def test_reconstruct_says_where_the_result_is(cli, rendered, tmp_path):
    code, output, log = cli(
        "reconstruct", rendered.images, "--out", tmp_path, "--intrinsics", rendered.folder / "truth"
    )
    assert (code, log) == (0, "Matching 15 pairs of 6 images\n")
    assert "Posed 6 of 6 images" in output
    assert f"The result is in {tmp_path}" in output


def test_models_tells_ours_from_the_authors(cli):
    rows = {line.split()[0]: line for line in cli("models")[1].splitlines()}
    assert all(word in rows["lanet.oma"] for word in ("default", "oma_features", "Apache-2.0", "in the package"))
    assert all(word in rows["lanet.v0"] for word in ("the authors", "MIT", "download"))
    assert [row["name"] for row in json.loads(cli("models", "--json")[1])] == oma.list_models()


def test_extract_and_match_write_what_python_gives(cli, photos, tmp_path):
    (photos / "a b").mkdir()
    (photos / "1.png").rename(photos / "a b" / "é.png")
    Image.new("RGB", SIZE).save(photos / "black.png")
    assert cli("extract", photos, "--out", tmp_path / "features.h5")[0] == 0
    features = oma.read_features(tmp_path / "features.h5")
    expected = oma.load(features["0.png"].checkpoint).extract(photos / "a b/é.png")
    assert (len(features), len(features["black.png"]), features["0.png"].image_size) == (7, 0, SIZE)
    torch.testing.assert_close(features["a b/é.png"].tensors(), expected.tensors(), atol=1e-3, rtol=0)

    (tmp_path / "pairs.txt").write_text("a b/é.png 0.png\n0.png black.png\n")
    arguments = "--pairs", tmp_path / "pairs.txt", "--out", tmp_path / "matches.h5", "--no-refine", "--json"
    assert json.loads(cli("match", photos, *arguments)[1])["computed"] == {"images": 0, "pairs": 2}
    matches = oma.read_matches(tmp_path / "matches.h5")
    found = matches["a b/é.png", "0.png"]
    assert len(found) > 200
    assert torch.equal(features["a b/é.png"].keypoints[found.indices[:, 0]], found.keypoints0)
    assert matches["0.png", "black.png"].keypoints0.shape == (0, 2)


def test_match_two_images(cli, rendered, tmp_path):
    code, output, _ = cli(
        "match", *rendered.paths[:2], "--plot", tmp_path / "a.png", "--out", tmp_path / "a.h5", "--json"
    )
    result, expected = json.loads(output), oma.match(*rendered.paths[:2])
    assert (code, result["geometry"], result["keypoints1"]) == (0, "fundamental", expected.keypoints1.tolist())
    assert len(oma.read_matches(tmp_path / "a.h5")["0.png", "1.png"]) == result["matches"]
    assert (np.array(Image.open(tmp_path / "a.png"))[..., :3] == [0, 255, 0]).all(2).sum() > 500


@pytest.mark.pitfall(29)
def test_stereo_scores_true_poses_high_and_keeps_failures(cli, rendered, tmp_path):
    def score(poses):
        shutil.rmtree(tmp_path / "truth", ignore_errors=True)
        write_truth(tmp_path / "truth", poses)
        return json.loads(cli("evaluate", "stereo", tmp_path, "--json")[1])

    shutil.copytree(rendered.images, tmp_path / "images")
    poses = dict(list(rendered.poses.items())[:4])
    assert score(poses)["auc5"] > 97
    assert score(dict(zip(poses, reversed(poses.values()), strict=True)))["auc5"] == 0
    Image.new("RGB", SIZE).save(tmp_path / "images/0.png")
    half = score(poses)
    assert (half["pairs"], half["auc5"]) == (6, pytest.approx(50, abs=1.5))
    assert areas_under_curve([0, 1, 2.5, 180], [5])["auc5"].mean() == pytest.approx(57.5)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("reconstruct absent --out out", "absent does not exist"),
        ("reconstruct nothing --out out", "holds no images"),
        ("reconstruct broken --out out", "the file is empty"),
        ("reconstruct photos/0.png --out out", "two or more"),
        ("reconstruct photos --out text.txt", "Cannot write to the folder text.txt"),
        ("reconstruct photos --out out --masks small", "is 10×10 but its image is 400×304"),
        ("reconstruct photos --out out --masks broken", "0.png has no mask"),
        ("reconstruct photos --out out --masks photos", "folder of their own"),
        ("reconstruct photos --out out --intrinsics text.txt", "3×3"),
        ("reconstruct photos --out out --intrinsics absent.txt", "No such file"),
        ("reconstruct photos --out out --intrinsics photos", "not a COLMAP model"),
        ("reconstruct photos --out out --pairs all", "exhaustive"),
        ("reconstruct photos --out out --mapper fast", "Unknown mapper"),
        ("reconstruct photos --out out --extractor lannet", "Unknown model 'lannet'"),
        ("reconstruct photos --out out --extractor nearest", "not an extractor"),
        ("reconstruct photos --out out --matcher sift", "not a matcher"),
        ("reconstruct photos --out out --device cuda:99", "not available"),
        ("reconstruct photos --out out --weights absent", "oma fetch"),
        ("reconstruct photos --out out --max-keypoints 0", "max_keypoints"),
        ("reconstruct photos --out out --settings text.txt", "not a settings file"),
        ("extract broken --out out/a.h5", "No image could be read"),
        ("extract photos --out text.txt", "text.txt exists"),
        ("match photos/0.png absent.png", "absent.png"),
        ("match photos/0.png photos/1.png --mask1 small/0.png", "10×10"),
        ("match photos/0.png photos/1.png --plot photos/1.png", "replace the input"),
        ("match photos/0.png photos/1.png --plot plot.doc", "Cannot save a plot"),
        ("match photos", "--out"),
        ("evaluate stereo photos", "must hold images/"),
        ("fetch lanet.v7 --to out", "Unknown model"),
        ("train nothing --data photos --out out", "Unknown recipe"),
        ("demo --out .", "did not make"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(cli, photos, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("nothing", "broken", "small", "images"):
        (tmp_path / name).mkdir()
    for path in photos.iterdir():
        Image.new("L", (10, 10)).save(tmp_path / "small" / path.name)
    for name in ("broken/a.jpg", "broken/b.jpg", "images/mine.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "text.txt").write_text("some words")
    before = contents(tmp_path)
    code, output, message = cli(*command.split())
    assert (code, output, message.count("\n")) == (1, "", 1)
    assert message.startswith("Error: ")
    assert cause in message
    assert {path: content for path, content in contents(tmp_path).items() if path.name != ".lock"} == before


def test_one_pair_replaces_neither_a_photo_nor_a_folders_matches(photos, tmp_path, cli):
    oma.match_folder(photos, tmp_path / "all.h5", max_keypoints=50)
    before, pair = contents(tmp_path), ["match", photos / "0.png", photos / "1.png", "--max-keypoints", 50]
    assert "would replace" in cli(*pair, "--out", tmp_path / "all.h5")[2]
    assert "would replace" in cli(*pair, "--plot", photos / "5.png")[2]
    assert contents(tmp_path) == before
    assert [cli(*pair, "--plot", tmp_path / "plot.png", "--threshold-px", 2)[0] for _ in range(2)] == [0, 0]
    plot = tmp_path / "plot.png"
    assert "replace the input" in cli("match", plot, photos / "1.png", "--plot", plot)[2]
