import io
import json
import shutil
import time
import zipfile
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
from PIL import Image

import oma_features as oma
from oma_features.evaluation.imc import entry as writing
from oma_features.evaluation.imc.entry import check_entry, write_entry
from oma_features.evaluation.imc.validation import read_arrays
from oma_features.evaluation.keypoints import shared_keypoints
from oma_features.evaluation.scenes import planned
from oma_features.evaluation.truth import read_scenes
from oma_features.matchers.chain import MatchingChain
from oma_features.pipelines.settings import Settings
from oma_features.sfm.collection import matches_of
from tests.helpers import K, motion

POND, STEREO, MULTIVIEW = "pragueparks/pond/", "config_pragueparks_stereo", "config_pragueparks_multiview"


@pytest.fixture(scope="module")
def challenge(rendered, tmp_path_factory):
    """The test scenes of PragueParks: one whole with a turned photo, one with a broken photo, one with nothing else."""
    root = tmp_path_factory.mktemp("challenge")
    for scene, keys in {"pond": "012", "lizard": "012", "tree_new": "01"}.items():
        (root / "pragueparks" / scene).mkdir(parents=True)
        for key in keys:
            shutil.copy(rendered.images / f"{key}.png", root / "pragueparks" / scene)
    Image.open(rendered.paths[2]).transpose(Image.Transpose.ROTATE_180).save(root / POND / "2.png")
    for name in ("lizard/0", "tree_new/0", "tree_new/1"):
        (root / f"pragueparks/{name}.png").write_text("broken")
    return root


@pytest.fixture(scope="module")
def entries(challenge, tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("entries"), {"refined": {}, "plain": {"refine": False}}
    options = {"max_keypoints": 400, "store": folder / "store.sqlite"}
    kinds["features"] = {"features_only": True}
    return {kind: write_entry(challenge, folder / f"{kind}.zip", **own, **options) for kind, own in kinds.items()}


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        files = {name: read_arrays(archive.read(name)) for name in archive.namelist() if name.endswith(".h5")}
        return files | {"config.json": json.loads(archive.read("config.json"))}


def packed(files, path):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            if isinstance(content, dict):
                with h5py.File(buffer := io.BytesIO(), "w") as file:
                    file.update(content)
                content = buffer.getvalue()
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return path


@pytest.mark.pitfall(30)
def test_entries_are_legal_whatever_fails(challenge, entries):
    for summary in entries.values():
        assert check_entry(summary["out"], challenge) == check_entry(summary["out"]) == []
        assert (list(summary["failed"]), list(summary["left_out"])) == (
            ["pragueparks/tree_new"],
            ["pragueparks/lizard/0.png"],
        )
    files = unpacked(entries["features"]["out"])
    expected = oma.load("lanet.oma-small").extract(challenge / POND / "0.png", max_keypoints=400)
    assert files[POND + "descriptors.h5"]["0"] == pytest.approx(expected.descriptors.numpy(), abs=2e-3)


@pytest.mark.parametrize("kind", ["refined", "plain"])
def test_stereo_matches_lie_on_the_true_epipolar_lines(rendered, entries, kind):
    files = unpacked(entries[kind]["out"])
    keypoints = files[POND + "keypoints.h5"]
    keypoints["2"] = [399, 303] - keypoints["2"]
    for key, rows in files[POND + "matches_stereo.h5"].items():
        a, b = key.split("-")
        pose = motion(rendered.poses[f"{a}.png"], rendered.poses[f"{b}.png"])
        F = np.linalg.inv(K).T @ np.cross(pose[:, 3], pose[:, :3].T).T @ np.linalg.inv(K)
        lines = keypoints[a][rows[0]] @ F[:, :2].T + F[:, 2]
        distances = ((lines[:, :2] * keypoints[b][rows[1]]).sum(1) + lines[:, 2]) / np.hypot(*lines[:, :2].T)
        assert 30 < rows.shape[1] <= files[POND + "matches_multiview.h5"][key].shape[1]
        assert np.percentile(abs(distances), 90) < (0.5 if kind == "refined" else 2)


def test_the_budget_keeps_the_keypoints_that_most_pairs_use(rendered):
    (scene,) = read_scenes(rendered.folder, "all")
    with planned(scene.photos[:3], scene.chooser, Settings.resolve({"max_keypoints": 400}), None) as (
        collection,
        pairs,
    ):
        keypoints, indices = shared_keypoints(collection, collection.for_pairs(matches_of, pairs), 60)
    assert [len(xy) for xy in keypoints] == [60] * 3
    assert min(map(len, indices.values())) > 30


@pytest.mark.pitfall(30)
def test_a_legal_zip_exists_all_along_and_the_time_budget_holds(challenge, tmp_path, monkeypatch):
    clock, seen, match = [0.0], [], MatchingChain.match

    def slow(*arguments):
        seen.append(check_entry(tmp_path / "a.zip", challenge))
        clock[0] += 100
        return match(*arguments)

    monkeypatch.setattr(MatchingChain, "match", slow)
    monkeypatch.setattr(writing, "time", type("Clock", (), {"monotonic": lambda: clock[0] + time.monotonic()}))
    summary = write_entry(challenge, tmp_path / "a.zip", time_budget_s=400, max_keypoints=200)
    assert (seen, summary["unfinished_pairs"]) == ([[]] * 3, {"pragueparks/pond": 1})
    assert summary["seconds"] < 400
    assert check_entry(tmp_path / "a.zip", challenge) == []


def test_an_interrupted_run_leaves_the_earlier_entry(challenge, entries, tmp_path, monkeypatch):
    out, draft = shutil.copy(entries["plain"]["out"], tmp_path / "a.zip"), tmp_path / "a.partial.zip"
    before = out.read_bytes()
    monkeypatch.setattr(writing, "extracted", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        write_entry(challenge, out)
    assert (out.read_bytes(), check_entry(draft, challenge)) == (before, [])
    monkeypatch.undo()
    write_entry(challenge, out, features_only=True, max_keypoints=50)
    assert (POND + "descriptors.h5" in unpacked(out), draft.exists()) == (True, False)


def changing(file, key, change):
    return lambda files: files[POND + file].update({key: change(files[POND + file][key])})


def setting(block, **values):
    return lambda files: files["config.json"][0][block].update(values)


@pytest.mark.pitfall(30)
@pytest.mark.parametrize(
    ("kind", "damage", "problem"),
    [
        ("plain", changing("matches_stereo.h5", "2-1", lambda rows: rows + 400), "2-1 points outside"),
        ("plain", changing("matches_stereo.h5", "2-1", np.transpose), "must be integers (2, M)"),
        ("plain", changing("matches_multiview.h5", "2-1", np.float32), "must be integers"),
        ("plain", changing("keypoints.h5", "2", lambda xy: xy * np.nan), "must be finite"),
        ("plain", changing("keypoints.h5", "2", lambda xy: xy * 2), "outside the image"),
        ("plain", lambda f: (m := f[POND + "matches_stereo.h5"]).update({"0-1": m.pop("1-0")}), "A > B"),
        ("plain", lambda f: f[POND + "keypoints.h5"].pop("1"), "keypoints.h5 lacks 1 keys"),
        ("plain", lambda f: f.pop(POND + "matches_multiview.h5"), "custom matches need"),
        ("plain", lambda f: f.update({POND + "matches.h5": f[POND + "matches_stereo.h5"]}), "matches.h5 alone"),
        ("plain", lambda f: f.update({POND + "keypoints.h5": b"text"}), "not an HDF5 file"),
        ("plain", lambda f: [f.pop(name) for name in list(f) if "lizard" in name], "lacks the scenes lizard"),
        ("plain", lambda f: f.update({"entry/config.json": f.pop("config.json")}), "missing from the top"),
        ("plain", lambda f: f.update({"config.json": [3]}), "must be an object"),
        ("plain", setting("config_common", num_keypoints=100), "over the budget of 100"),
        ("plain", setting("config_common", keypoint="My_Net"), "config_common.keypoint must be made of"),
        ("plain", setting(STEREO, geom={"method": "cmp-degensac-f"}), "one of cv2-8pt"),
        ("plain", setting(MULTIVIEW, outlier_filter={"method": "none"}), "outlier_filter is not allowed"),
        ("features", setting(STEREO, geom={"method": "cv2-ransac-f"}), "geom.threshold is missing"),
        ("features", changing("descriptors.h5", "2", lambda rows: rows[1:]), "(400, D)"),
        ("features", changing("descriptors.h5", "0", lambda rows: np.tile(rows, 8)), "over 512 bytes"),
        ("features", changing("scores.h5", "2", lambda rows: rows[1:]), "400 finite numbers"),
        ("features", lambda f: f.pop(POND + "descriptors.h5"), "descriptors.h5 is missing"),
    ],
)
def test_the_validator_names_each_slip(challenge, entries, tmp_path, kind, damage, problem):
    damage(files := unpacked(entries[kind]["out"]))
    assert problem in "\n".join(check_entry(packed(files, tmp_path / "a.zip"), challenge))


def test_a_configuration_may_have_comments_and_trailing_commas(entries, tmp_path):
    files = unpacked(entries["plain"]["out"])
    files["config.json"][0]["metadata"]["link_to_pdf"] = "file://paper"
    files["config.json"] = f"// Ours\n{json.dumps(files['config.json'])[:-1]}, /* only one */ ]".encode()
    assert check_entry(packed(files, tmp_path / "a.zip")) == []


@pytest.mark.pitfall(12)
def test_wrong_input_is_refused_before_anything_is_written(challenge, tmp_path):
    before = packed({"notes": b"mine"}, tmp_path / "mine.zip").read_bytes()
    with pytest.raises(oma.InputError, match="not an entry from oma_features"):
        write_entry(challenge, tmp_path / "mine.zip")
    with pytest.raises(oma.InputError, match="expected DATASET/SCENE"):
        write_entry(challenge / POND, tmp_path / "a.zip")
    shutil.copytree(challenge, tmp_path / "data")
    (tmp_path / "data" / POND / "a-b.jpg").touch()
    with pytest.raises(oma.InputError, match="hyphen"):
        write_entry(tmp_path / "data", tmp_path / "a.zip")
    assert [path.read_bytes() for path in tmp_path.glob("*.zip")] == [before]
