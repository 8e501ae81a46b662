import json
import shutil
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import oma_features as oma
from oma_features.colmap import plain
from oma_features.evaluation.estimators import ESTIMATORS
from oma_features.evaluation.imc.layout import SceneSet, scene_images
from oma_features.evaluation.truth import read_scenes
from oma_features.formats.calibrated_pairs import read_calibrated_pairs
from oma_features.pipelines.settings import Settings
from oma_features.zoo.registry import find_checkpoint
from tests.benchmark_sets import write_imc_scene
from tests.helpers import SIZE, K, motion, write_truth

PAIRS = [("0.png", "1.png"), ("3.png", "1.png"), ("2.png", "3.png")]
SHUFFLE = dict(zip("01234", "30412", strict=True))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return {"max_keypoints": 400, "store": tmp_path_factory.mktemp("store") / "store.sqlite"}


def imc_scene(rendered, folder, keys="0123", poses_of=None, bags=()):
    poses = {key: rendered.poses[f"{poses_of[key] if poses_of else key}.png"] for key in keys}
    return write_imc_scene(folder, {key: rendered.images / f"{key}.png" for key in keys}, poses, bags)


def row(*parts):
    return " ".join(str(value) for part in parts for value in np.ravel(part)) + "\n"


def pair_rows(rendered, layout):
    for a, b in PAIRS:
        pose = motion(rendered.poses[a], rendered.poses[b])
        hints, pose = ([0, 0], [*pose, np.eye(4)[3]]) if layout == "superglue" else ([], [*pose[:, :3], pose[:, 3]])
        yield row(a, b, hints, K, K, pose)


@pytest.mark.pitfall(29)
def test_imc_stereo_averages_scenes_and_keeps_failures(rendered, tmp_path, small):
    good = imc_scene(rendered, tmp_path / "phototourism/reichstag")
    np.save(good / "new-vis-pairs/keys-th-0.1.npy", ["1-0", "2-0", "3-1"])
    blank = imc_scene(rendered, tmp_path / "phototourism/sacre_coeur", "012")
    Image.new("RGB", SIZE).save(blank / "images/0.png")
    imc_scene(rendered, tmp_path / "phototourism/london_bridge", poses_of=SHUFFLE)

    scores = oma.evaluate_stereo(tmp_path, subset="val", **small)
    scenes = {name: each["maa10"] for name, each in scores["scenes"].items()}
    assert (scores["pairs"], scores["failed"], scores["protocol"]["estimator"]) == (6, 2, "DEGENSAC")
    assert scenes == pytest.approx({"reichstag": 1, "sacre_coeur": 1 / 3}, abs=0.07)
    assert scores["maa10"] == pytest.approx(sum(scenes.values()) / 2)
    assert oma.evaluate_stereo(good, estimator="degensac-8pt", **small)["maa10"] > 0.9
    assert oma.evaluate_stereo(tmp_path / "phototourism", subset="test", **small)["maa10"] == 0


def test_withdrawn_images_and_surplus_bags_take_no_part(rendered, tmp_path):
    keys = ["21416139_3508932720", *"abcde"]
    images, poses = (dict(zip(keys, values, strict=True)) for values in (rendered.paths, rendered.poses.values()))
    folder = write_imc_scene(tmp_path / "phototourism/london_bridge", images, poses, [keys[:5], keys[1:], keys[1:4]])
    np.savetxt(folder / "visibility/vis_e.txt", [-1, 100, 101, 101, 101, 101])
    np.savetxt(folder / "visibility/vis_d.txt", [100, -1, 101, 101, 101, 101])
    scene = SceneSet(folder)
    assert (len(scene.stereo_pairs()), scene.bags()) == (10, [[f"images/{key}.png" for key in "abcde"]])
    assert len(scene.overlapping()) == 14
    assert ("images/e.png", "images/d.png") not in scene.overlapping()


@pytest.mark.pitfall(29)
def test_multiview_scores_bags_and_keeps_failed_ones(rendered, tmp_path, small):
    imc_scene(rendered, tmp_path / "good", bags=["012"])
    imc_scene(rendered, tmp_path / "shuffled", poses_of=SHUFFLE, bags=["012"])
    for path in imc_scene(rendered, tmp_path / "apart", bags=["012"]).glob("visibility/*"):
        np.savetxt(path, [100] * 4)
    scenes = oma.evaluate_multiview(tmp_path, **small)["scenes"]
    assert scenes["good"]["maa10"] > 0.8
    assert (scenes["shuffled"]["maa10"], scenes["shuffled"]["registered"]) == (0, 1)
    assert (scenes["apart"]["maa10"], scenes["apart"]["registered"]) == (0, 0)


@pytest.fixture
def scene(rendered, tmp_path):
    shutil.copytree(rendered.images, tmp_path / "scene/images")
    write_truth(tmp_path / "scene/truth", dict(list(rendered.poses.items())[:3]))
    return tmp_path / "scene"


def test_multiview_draws_bags_from_a_colmap_truth(cli, scene, small):
    scores = json.loads(
        cli("evaluate", "multiview", scene, "--max-keypoints", 400, "--store", small["store"], "--json")[1]
    )
    assert scores["bags"] == {"3bag": 1}
    assert scores["maa10"] > 0.8


@pytest.mark.parametrize("layout", ["pairs_calibrated.txt", "superglue", "views.txt"])
def test_the_lists_of_megadepth_and_scannet(rendered, photos, tmp_path, small, layout):
    data = photos.rename(tmp_path / "images").parent
    if layout == "views.txt":
        camera = "PINHOLE", SIZE, K.diagonal()[:2], K[:2, 2] + 0.5
        (data / layout).write_text("".join(row(n, p[:3, :3], p[:3, 3], *camera) for n, p in rendered.poses.items()))
        (data / "pairs.txt").write_text("".join(map(row, PAIRS)))
    else:
        layout, rows = layout.replace("superglue", "scannet_test_pairs_with_gt.txt"), pair_rows(rendered, layout)
        (data / layout).write_text("".join(rows))
    assert pytest.approx(K) == read_calibrated_pairs(data / layout)[0].K1
    scores = oma.evaluate_stereo(data, **small)
    assert (scores["pairs"], scores["protocol"]["name"]) == (3, "calibrated")
    assert scores["auc20"] > 93
    (data / "images/1.png").write_bytes(rendered.paths[5].read_bytes())
    assert oma.evaluate_stereo(data, **small)["auc20"] < 34


def test_a_list_from_a_spreadsheet_reads_the_same(rendered, tmp_path):
    rows = [line.strip().replace(" ", ";") for line in pair_rows(rendered, "plain")]
    (tmp_path / "list.csv").write_bytes("\r\n".join(["\ufeffimage0;image1", *rows, ";;", ""]).encode())
    last = read_calibrated_pairs(tmp_path / "list.csv")[2]
    assert last.cam1_from_cam0 == pytest.approx(motion(*(rendered.poses[name] for name in last.names)))


def write_sequence(folder, image, homographies, names=("{}.ppm", "H_1_{}"), truths=None):
    folder.mkdir(parents=True)
    for k, H in enumerate([np.eye(3), *homographies], 1):
        Image.fromarray(cv2.warpPerspective(image, H, SIZE)).save(folder / names[0].format(k))
    for k, H in enumerate(truths or homographies, 2):
        np.savetxt(folder / names[1].format(k), 7 * H)


def test_homographies_in_both_layouts(image, tmp_path, small):
    warps = [np.array([[0.9, 0.1, 9], [-0.1, 0.9, 30], [1e-4, 0, 1]]), np.array([[1.1, 0, -40], [0, 1, 9], [0, 0, 1]])]
    write_sequence(tmp_path / "i_same", image, [np.eye(3)])
    write_sequence(tmp_path / "v_warped", image, warps)
    write_sequence(tmp_path / "v_talent", image, warps)
    write_sequence(tmp_path / "shuffled", image, warps, ("img{}.ppm", "H1to{}p"), truths=warps[::-1])
    scores = oma.evaluate_homography(tmp_path, max_size=300, **small)
    same, warped, shuffled = (scores["scenes"][name] for name in ("i_same", "v_warped", "shuffled"))
    assert (scores["pairs"], scores["protocol"]["left_out"]) == (5, ["v_talent"])
    assert same == pytest.approx(dict.fromkeys(same, 100) | {"localisation_error_px": 0}, abs=0.5)
    assert scores["viewpoint"]["auc1"] == warped["auc1"] > 80
    assert warped["matching_score"] > 40
    assert shuffled["accuracy5"] == 0
    assert shuffled["matching_score"] < 1


def test_several_models_in_one_call_share_their_work(cli, scene, tmp_path):
    command = "evaluate", "stereo", scene, "--max-keypoints", 200, "--no-refine", "--out", tmp_path / "out"
    table = cli(*command, "--extractor", "sift")[1].splitlines()
    results = json.loads(cli(*command, "--extractor", "sift", "--extractor", "lanet.oma-small", "--json")[1])["results"]
    assert [sum(scores["computed"].values()) for scores in results.values()] == [0, 6]
    assert f"{results['sift']['auc20']:.1f} (" in table[1]
    assert (tmp_path / "out/scores.md").read_text().count("\n|") == 4


def test_tuning_saves_the_best_trial_for_other_commands(cli, rendered, tmp_path, small):
    imc_scene(rendered, tmp_path / "phototourism/reichstag", "012")
    (tmp_path / "phototourism/london_bridge/set_100").mkdir(parents=True)  # Reading a test scene would fail.
    data, out = tmp_path / "phototourism", tmp_path / "tuned.json"
    grid = "--ratio", 0.1, "--ratio", 0.8, "--threshold-px", 0.25, "--threshold-px", 50
    assert (
        cli("tune", data, "--out", out, "--no-refine", "--max-keypoints", 400, "--store", small["store"], *grid)[0] == 0
    )
    tuned = json.loads(out.read_text())
    scores = [trial["score"] for trial in tuned["tuning"]["trials"]]
    assert (len(scores), min(scores), max(scores)) == (5, 0, tuned["tuning"]["score"])
    assert oma.evaluate_stereo(data, subset="val", settings=out, store=small["store"])["maa10"] == max(scores) > 0
    assert cli("match", *rendered.paths[:2], "--settings", out)[0] == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("superpoint.magicleap", (0.9, 1.0, 1.5)),
        ("superpoint.reinforced", (0.9, 1.0, 1.5)),
        ("superpoint.jau-coco", (0.95, 0.75, 1.0)),
        ("kp2d.v2", (0.99, 0.75, 1.0)),
        ("lanet.v1", (0.99, 0.5, 1.0)),
    ],
)
def test_published_thresholds_are_the_defaults(name, expected):
    def thresholds(settings):
        inliers = (ESTIMATORS["degensac"].threshold_for(settings, each) for each in ("phototourism", "pragueparks"))
        return settings.chain().matcher.config["ratio"], *inliers

    extractor = oma.SIFT()
    extractor.checkpoint = find_checkpoint(name)
    settings = Settings.resolve({"extractor": extractor, "refine": False})
    assert thresholds(settings) == expected
    assert thresholds(replace(settings, ratio=0.7, threshold_px=2)) == (0.7, 2, 2)


@pytest.mark.parametrize(
    ("command", "damaged", "cause"),
    [
        ("evaluate stereo imc", "images.txt", "images.txt"),
        ("evaluate stereo imc", "images/1.png", "1.png"),
        ("evaluate stereo imc", "calibration/calibration_1.h5", "calibration_1.h5"),
        ("evaluate stereo imc", "new-vis-pairs/keys-th-0.1.npy", "keys-th-0.1.npy"),
        ("evaluate multiview imc", "sub_set/3bag_000.txt", "bag_000.txt"),
        ("evaluate multiview imc", "visibility/vis_0.txt", "vis"),
        ("evaluate stereo imc --max-keypoints 9000", None, "allows 8000"),
        ("evaluate stereo imc --subset test", None, "none of the challenge's test scenes"),
        ("evaluate stereo imc --pairs sequential", None, "prescribes its pairs"),
        ("evaluate stereo imc --threshold-px 0", None, "above 0"),
        ("evaluate stereo imc --estimator magic", None, "degensac-8pt"),
        ("evaluate stereo absent --extractor sift --extractor lannet", None, "Unknown model 'lannet'"),
        ("evaluate stereo absent --preset fast --preset bset", None, "Unknown preset 'bset'"),
        ("evaluate stereo absent --matcher nearest --matcher adalam --ratio 0.9", None, "ratio is an option"),
        ("evaluate transfer absent --descriptor sift --descriptor sifft", None, "Unknown model 'sifft'"),
        ("evaluate tracking absent --descriptor sifft", None, "Expected a TAP-Vid pickle"),
        ("evaluate stereo list.txt", None, "give --images"),
        ("evaluate stereo short.txt", None, "line 1: expected two image names, K0"),
        ("evaluate multiview list.txt --bags 0", None, "at least 1"),
        ("evaluate homography imc", None, "H1to2p"),
        ("tune imc --out list.txt", None, "must end in .json"),
        ("tune imc --out a.json --ratio 2", None, "at most 1"),
    ],
)
def test_a_wrong_layout_is_named(cli, rendered, tmp_path, monkeypatch, command, damaged, cause):
    def check():
        code, output, message = cli(*command.split())
        assert (code, output, message.count("\n")) == (1, "", 1)
        assert cause in message

    monkeypatch.chdir(tmp_path)
    folder, line = imc_scene(rendered, tmp_path / "imc", "012", bags=["012"]), next(pair_rows(rendered, "plain"))
    (tmp_path / "list.txt").write_text(line)
    (tmp_path / "short.txt").write_text(line.rpartition(" ")[0])
    if damaged:
        (folder / damaged).write_text("other content")
        check()
        (folder / damaged).unlink()
    check()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_degenerate_matches_are_failures(name):
    xy = np.random.default_rng(0).uniform(0, 500, (50, 2))
    assert ESTIMATORS[name].fit((xy[:4], xy[4:8]), (K, K), 0.5, 0) == (None, 0)
    pose, _ = ESTIMATORS[name].fit((xy, xy), (np.diag([500.0, 500, 1]),) * 2, 0.5, 0)
    assert pose is None or np.isfinite(pose).all()


def test_a_missing_degensac_is_explained(scene, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydegensac", None)
    with pytest.raises(oma.OmaError, match=r"oma_features\[imc\]"):
        oma.evaluate_stereo(scene, protocol="imc")


def test_linked_folders_keep_the_names_that_the_user_gave(rendered, scene, tmp_path):
    imc_scene(rendered, tmp_path / "disk/one", "01")
    imc_scene(rendered, tmp_path / "disk/two", "01")
    links = {"imc/pragueparks/pond": "disk/one", "imc/pragueparks/wooden_lady": "disk/two", "root/phototourism": "disk"}
    for link, target in (links | {"mine/a": scene, "mine/b": scene, "short": "imc/pragueparks"}).items():
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / target)
    (validation,) = read_scenes(tmp_path / "imc", "val")
    assert (validation.imc.dataset, validation.group) == ("pragueparks", ("wooden_lady",))
    assert [each.group for each in read_scenes(tmp_path / "mine", "all")] == [("a",), ("b",)]
    assert list(scene_images(tmp_path / "root")) == [("phototourism", "one"), ("phototourism", "two")]
    assert list(scene_images(tmp_path / "short")) == [("pragueparks", "pond"), ("pragueparks", "wooden_lady")]


def test_a_test_scene_is_one_in_a_folder_of_any_name(rendered, tmp_path):
    for name in ("british_museum", "reichstag"):
        imc_scene(rendered, tmp_path / name, "01")
    assert [each.group for each in read_scenes(tmp_path, "val")] == [("reichstag",)]


def test_multiview_takes_turned_photos_with_keypoints_that_coincide(rendered, scene):
    Image.open(rendered.paths[2]).transpose(Image.Transpose.ROTATE_180).save(scene / "images/2.png")
    poses = dict(list(rendered.poses.items())[:4])
    shutil.rmtree(scene / "truth")
    write_truth(scene / "truth", poses | {"2.png": np.diag([-1, -1, 1]) @ poses["2.png"]})
    scores = oma.evaluate_multiview(scene, extractor="lanet.oma-small,sift", refine=False, max_keypoints=400)
    assert (scores["registered"], scores["maa10"] > 0.5) == (1, True)


def test_a_bag_on_which_colmap_fails_counts_as_wrong(rendered, tmp_path, small, monkeypatch):
    def mapper(photos, *_):
        if photos[0].name == "images/3.png":
            raise ValueError("Check failed")
        return {photo.name: rendered.poses[photo.path.name] for photo in photos}

    monkeypatch.setattr(plain, "map_raw_matches", mapper)
    scores = oma.evaluate_multiview(imc_scene(rendered, tmp_path, bags=["123", "012"]), **small)
    assert (scores["maa10"], scores["registered"]) == (0.5, 0.5)


def test_a_list_for_other_images_and_a_choice_of_lists_do_not_pass_in_silence(rendered, photos, caplog):
    (photos / "a_pairs_with_gt.txt").write_text("".join(pair_rows(rendered, "superglue")))
    read_scenes(photos, "all")
    assert not caplog.text
    Image.open(rendered.paths[1]).resize((200, 152)).save(photos / "1.png")
    read_scenes(photos, "all")
    assert "in 1.png of 200×152" in caplog.text
    shutil.copy(photos / "a_pairs_with_gt.txt", photos / "b_pairs_with_gt.txt")
    with pytest.raises(oma.InputError, match=r"b_pairs_with_gt\.txt: give one"):
        read_scenes(photos, "all")


def test_scores_are_not_replaced_by_another_task_or_by_tuning(cli, scene, tmp_path):
    data, out = scene.rename(tmp_path / "tuning"), tmp_path / "out"
    oma.compare(oma.evaluate_stereo, data, ["sift"], out=out, max_keypoints=50)
    before = (out / "scores.json").read_text()
    assert "holds the scores of stereo" in cli("evaluate", "multiview", data, "--out", out)[2]
    assert "a file that `oma tune` wrote" in cli("tune", data, "--out", out / "scores.json")[2]
    assert (out / "scores.json").read_text() == before
    assert cli("evaluate", "stereo", data, "--extractor", "sift", "--max-keypoints", 50, "--out", out)[0] == 0
