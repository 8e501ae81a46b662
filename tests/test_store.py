import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.core.photos import read_photos
from oma_features.pipelines.matching import collected
from oma_features.pipelines.settings import Settings
from oma_features.sfm.store import STORE, Store
from oma_features.zoo import fast
from oma_features.zoo.dense import DenseMatcher
from tests.helpers import ROOT, SIZE


def work(photos, tmp_path, **options):
    computed = oma.match_folder(photos, tmp_path / "matches.h5", **{"max_keypoints": 200} | options)["computed"]
    return computed["images"], computed["pairs"]


@pytest.mark.pitfall(11)
def test_only_new_work_is_done(photos, tmp_path):
    (photos / "2.png").rename(tmp_path / "2.png")
    assert work(photos, tmp_path) == (5, 10)
    first = oma.read_matches(tmp_path / "matches.h5")
    assert work(photos, tmp_path) == (0, 0)
    for pair, matches in oma.read_matches(tmp_path / "matches.h5").items():
        torch.testing.assert_close(matches.tensors(), first[pair].tensors(), atol=0, rtol=0)
    (tmp_path / "2.png").rename(photos / "2.png")
    assert work(photos, tmp_path) == (1, 5)


@pytest.mark.pitfall(11)
def test_stale_work_is_never_reused(photos, tmp_path):
    work(photos, tmp_path)
    assert work(photos, tmp_path, max_keypoints=201) == (6, 15)
    assert work(photos, tmp_path, max_size=300) == (6, 15)
    for options in ({"refine": False}, {"ratio": 0.8}, {"growth_rounds": 1}):
        assert work(photos, tmp_path, **options) == (0, 15)

    Image.open(photos / "0.png").rotate(3).save(photos / "0.png")
    assert work(photos, tmp_path) == (1, 5)

    model = oma.load("lanet.oma-small")
    for _ in range(2):
        with torch.no_grad():
            model.score_out.bias += 0.1
        assert work(photos, tmp_path, extractor=model.save_pretrained(tmp_path / "model")) == (6, 15)

    (masks := tmp_path / "masks").mkdir()
    for path in photos.iterdir():
        Image.new("L", SIZE, 255).save(masks / path.name)
    work(photos, tmp_path, masks=masks)
    Image.new("L", SIZE, 0).save(masks / "3.png")
    assert work(photos, tmp_path, masks=masks) == (1, 5)
    assert len(oma.read_matches(tmp_path / "matches.h5")["2.png", "3.png"]) == 0


@pytest.mark.pitfall(11)
def test_a_dense_matchers_arithmetic_is_part_of_the_key(rendered, monkeypatch):
    class Plain(DenseMatcher):
        family = "plain"

    extractor, keys = oma.load("lanet.oma-small", precision="float32"), []
    settings = Settings.resolve({"extractor": extractor, "matcher": Plain(), "max_size": 64})
    for native in (False, True, False):
        monkeypatch.setattr(fast, "has_bfloat16", lambda _, native=native: native)
        with collected(*read_photos(rendered.paths[0]), settings, None) as collection:
            keys.append(collection.match_key((0, 0)))
    assert keys[0] == keys[2] != keys[1]


def records(path):
    try:
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as connection:
            return connection.execute("SELECT count(*) FROM records").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


@pytest.mark.pitfall(10)
def test_a_killed_run_keeps_its_finished_work(rendered, tmp_path):
    command = [
        sys.executable,
        "-m",
        "oma_features",
        "reconstruct",
        rendered.images,
        "--out",
        tmp_path,
        "--threads",
        "1",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while records(tmp_path / STORE) < 14 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "summary.json").exists()
    scene = oma.reconstruct(rendered.images, tmp_path)
    assert scene.summary["computed"]["images"] == 0
    assert scene.summary["computed"]["pairs"] < 15
    assert len(scene.poses) == 6


@pytest.mark.pitfall(10)
def test_a_failed_write_leaves_the_old_file(rendered, tmp_path, monkeypatch):
    oma.extract_folder(rendered.images, tmp_path / "features.h5", max_keypoints=10)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("h5py.Group.__setitem__", full_disk)
    with pytest.raises(OSError, match="No space"):
        oma.extract_folder(rendered.images, tmp_path / "features.h5", max_keypoints=20)
    assert [len(each) for each in oma.read_features(tmp_path / "features.h5").values()] == [10] * 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["features.h5", STORE]


def test_foreign_damaged_and_newer_stores_are_refused(tmp_path):
    with Store(tmp_path / "newer") as store:
        store.query("PRAGMA user_version = 2")
    with closing(sqlite3.connect(tmp_path / "foreign")) as connection:
        connection.execute("CREATE TABLE images (name)")
    (tmp_path / "damaged").write_bytes(b"x" * 5000)
    for name, cause in {"newer": "newer", "foreign": "another program's", "damaged": "damaged"}.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(oma.InputError, match=cause):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_files_of_format_1_keep_opening(tmp_path):
    """The files in `stored/` were written once, by the first release. They are never made again."""
    stored = shutil.copytree(ROOT / "tests" / "stored" / "1", tmp_path / "1")
    with Store(stored / STORE) as store:
        record = store.remember("key", lambda: pytest.fail("The record is gone"))
    np.testing.assert_array_equal(record["keypoints"], [[1.5, 2], [3, 4.25]])
    features = oma.read_features(stored / "features.h5")["a b/c.jpg"]
    assert (features.keypoints.tolist(), features.image_size, features.checkpoint) == (
        [[1.5, 2], [3, 4.25]],
        (8, 6),
        "sift",
    )
    assert features.descriptors.tolist() == [[1, 0], [0, 1]]
    matches = oma.read_matches(stored / "matches.h5")["a b/c.jpg", "d%.jpg"]
    assert (matches.indices.tolist(), matches.image_size1) == ([[0, 0], [1, 1]], (8, 6))
    assert oma.load(stored / "model").config["ratio"] == 0.8
