"""`oma submit` for the Kaggle years: from photos to a file that validates and scores."""

import ast
import json
import os
import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import oma_features as oma
from oma_features.evaluation.kaggle import entry as entries
from oma_features.evaluation.kaggle import schedule, solving
from oma_features.sfm import clusters
from tests.helpers import ROOT, SIZE, K, model_poses, save_tagged
from tests.kaggle_sets import NO_POSE, image_path, read_csv, write_csv, write_entry, write_labels

QUICK = {"preset": "fast", "max_keypoints": 512}


@pytest.fixture
def in_process(monkeypatch):
    """A thread in place of the worker process, which takes seconds to start and sees no patches."""

    class Worker(ThreadPoolExecutor):
        def shutdown(self, kill_workers):
            super().shutdown()

    monkeypatch.setattr(schedule, "start_worker", lambda: Worker(1))


def competition(year, root, rendered, scenes=("bike",)):
    """Five views for each scene, for training and for test. One is stored upside down, with a tag that says so."""
    truth = {}
    for scene in scenes:
        for number, pose in enumerate(list(rendered.poses.values())[:5]):
            key, pixels = (scene, scene, f"00{number}.jpg"), np.array(Image.open(rendered.paths[number]))
            truth[key] = np.diag([-1, -1, 1]) @ pose if number == 2 else pose
            for split in ("train", "test"):
                (path := root / image_path(year, split, *key)).parent.mkdir(parents=True, exist_ok=True)
                save_tagged(pixels, path, 3 if number == 2 else 1)
    flipped = K.copy()
    flipped[:2, 2] = np.subtract(SIZE, 1) - K[:2, 2]
    write_entry(year, root / "sample_submission.csv", truth, "test")
    return write_labels(year, root, truth, {"002.jpg": flipped})


@pytest.mark.parametrize(("year", "floor"), [(2022, 0.9), (2023, 0.85), (2024, 0.8), (2025, 95)])
def test_an_entry_is_valid_and_scores_in_the_stored_frame(rendered, tmp_path, in_process, year, floor):
    data, out = competition(year, tmp_path, rendered), tmp_path / "entry.csv"
    summary = oma.submit(f"kaggle{year}", data, out, split="train", **QUICK)
    assert summary["answered"] == summary["rows"] == (10 if year == 2022 else 5)
    assert oma.validate(out, data, split="train") == []
    assert oma.evaluate_kaggle(out, data)["score"] > floor


def test_the_test_pairs_of_2022_keep_their_names_and_survive_a_broken_image(rendered, tmp_path, in_process):
    shutil.copytree(rendered.images, tmp_path / "test_images/007")
    (tmp_path / "test_images/007/2.png").write_text("no image")
    rows = [["0012", "007", 0, 1], ["1e5", "007", 1, 2], ["é, x", "007", 4, 3]]
    write_csv(tmp_path / "test.csv", ["sample_id", "batch_id", "image_1_id", "image_2_id"], rows)
    summary = oma.submit("kaggle2022", tmp_path, tmp_path / "entry.csv", **QUICK)
    assert [row["sample_id"] for row in read_csv(tmp_path / "entry.csv")] == ["0012", "1e5", "é, x"]
    assert summary["answered"] == 2
    assert "2.png: it is no image" in summary["parts"]["pairs from 1"]["errors"][0]
    assert oma.validate(tmp_path / "entry.csv", tmp_path) == []


def test_three_scenes_and_ten_photos_come_out_as_three_clusters_and_outliers(data, tmp_path, cli):
    rng, truth = np.random.default_rng(0), {}
    files = [("outliers", path, NO_POSE) for path in sorted(data.glob("photos/*/*.jpg"))[::33]]
    for scene in ("fountain-P11", "tum-office", "reichstag"):
        poses = model_poses(data / "scenes" / scene / "truth")
        files += [(scene, data / "scenes" / scene / "images" / name, poses[name]) for name in sorted(poses)]
    (tmp_path / "train/mixed").mkdir(parents=True)
    for scene, path, pose in files:
        truth["mixed", scene, name := f"{rng.bytes(6).hex()}.jpg"] = pose
        shutil.copy(path, tmp_path / "train/mixed" / name)
    write_labels(2025, tmp_path, dict(sorted(truth.items(), key=lambda item: item[0][2])))
    options = ["--split", "train", "--pairs", "retrieval", "--preset", "fast", "--time-budget", "1h"]
    code, output, _ = cli("submit", "kaggle2025", tmp_path, "--out", tmp_path / "entry.csv", *options)
    assert (code, output.splitlines()[0]) == (
        0,
        "mixed: 37 of 47 rows answered; clusters of [16, 11, 10] images and 10 outliers",
    )
    scores = oma.evaluate_kaggle(tmp_path / "entry.csv", tmp_path)
    assert (scores["clustering"], scores["mAA"] > 70) == (100, True)


def test_one_false_pair_joins_no_scenes_and_several_weak_ones_do():
    inliers = {(0, 1): 400, (1, 2): 300, (3, 4): 200, (2, 3): 30, (5, 0): 30, (5, 1): 25, (6, 4): 20}
    assert sorted(clusters.connected_groups(inliers, 8)) == [[0, 1, 2, 5], [3, 4]]


@pytest.mark.pitfall(30)
def test_the_file_is_legal_throughout_and_a_failing_scene_costs_only_itself(
    rendered, tmp_path, in_process, monkeypatch
):
    data, out = competition(2024, tmp_path, rendered, ["first", "second", "third"]), tmp_path / "entry.csv"
    (data / "test/second/images/004.jpg").unlink()
    seen = []

    def solve(images, *arguments, **options):
        seen.append((oma.validate(out, data), sum(row["translation_vector"] != "0.0;0.0;0.0" for row in read_csv(out))))
        if len(seen) != 2:
            raise ZeroDivisionError("unforeseen")
        return solving.solve_folder(images, *arguments, **options)

    monkeypatch.setattr(entries, "solve_folder", solve)
    parts = oma.submit("kaggle2024", data, out, **QUICK)["parts"]
    assert seen == [([], 0), ([], 0), ([], 4)]
    assert [part["answered"] for part in parts.values()] == [0, 4, 0]
    assert parts["first"]["errors"] == ["ZeroDivisionError: unforeseen"]
    assert "004.jpg" in parts["second"]["errors"][0]


def test_a_crash_and_a_hang_in_the_worker_are_survived():
    def solver(rows, _):
        if rows == [0]:
            os._exit(1)
        time.sleep(600 * (len(rows) > 1))
        return SimpleNamespace(answers=rows, unfinished=[])  # A `Solution` would make the worker import torch.

    groups, start = {"crash": [0], "fine": [1], "hang": [2, 3]}, time.monotonic()
    results = dict(schedule.solve_in_time(groups, solver, start + 5))
    assert "crashed" in results["crash"].errors[0]
    assert (results["fine"].answers, results["hang"].unfinished) == ([1], [2, 3])
    assert time.monotonic() - start < 8


def test_time_is_shared_by_size_and_what_is_left_goes_to_what_was_cut_short(in_process):
    calls = []

    def solver(rows, deadline):
        calls.append((rows, round((deadline - time.monotonic()) / schedule.PLANNED_SHARE, -2)))
        return solving.Solution(unfinished=rows if rows == [3] else [])

    list(schedule.solve_in_time({"large": [0, 1, 2], "small": [3]}, solver, time.monotonic() + 4000))
    assert calls == [([3], 1000), ([0, 1, 2], 4000), ([3], 4000)]


def test_a_folder_without_time_is_still_mapped_from_its_likeliest_pairs(rendered, tmp_path):
    images, settings = {row: [path] for row, path in enumerate(rendered.paths)}, solving.Settings.resolve(QUICK)
    solution = solving.solve_folder(images, settings, 0, pairs="retrieval", mapper="incremental", store=tmp_path / "s")
    assert len(solution.answers) >= 2
    assert solution.unfinished == list(images)


@pytest.mark.pitfall(30)
@pytest.mark.parametrize("year", [2023, 2024, 2025])
def test_a_spent_budget_leaves_a_complete_legal_file(rendered, tmp_path, year):
    data = competition(year, tmp_path, rendered)
    summary = oma.submit(f"kaggle{year}", data, tmp_path / "entry.csv", time_budget_s=1e-6)
    assert (summary["answered"], summary["parts"]["bike"]["cut_short"]) == (0, True)
    assert oma.validate(tmp_path / "entry.csv", data) == []


def test_bad_input_is_named_and_nothing_is_replaced(rendered, tmp_path):
    data, out = competition(2025, tmp_path / "input/competition", rendered), tmp_path / "entry.csv"
    before = {path: path.read_bytes() for path in data.glob("*.csv")}
    for arguments, options, message in [
        (("kaggle2026", data, out), {}, "Unknown challenge"),
        (("kaggle2025", data.parent, out), {}, "there is .*competition/sample_submission.csv"),
        (("kaggle2022", data, out), {}, "expects .*test.csv with the columns sample_id"),
        (("kaggle2023", data, out), {}, "no header with the columns image_path"),
        (("kaggle2025", data, data / "sample_submission.csv"), {}, "no earlier entry"),
        (("kaggle2025", data, data / "train_labels.csv"), {}, "no earlier entry"),
        (("kaggle2025", data, out), {"authors": "me"}, "no option --authors"),
        (("imc2021", data, out), {"split": "train"}, "no option --split"),
        (("kaggle2025", data, out), {"time_budget_s": 0}, "above 0"),
        (("kaggle2025", data, out), {"extractor": "unheard"}, "Unknown model"),
    ]:
        with pytest.raises(oma.OmaError, match=message):
            oma.submit(*arguments, **options)
    shutil.rmtree(data / "test")
    with pytest.raises(oma.InputError, match=r"expects .*test/bike/000\.jpg"):
        oma.submit("kaggle2025", data, out)
    assert not out.exists()
    assert before == {path: path.read_bytes() for path in before}


def test_the_labels_of_2023_are_not_taken_for_an_earlier_entry(rendered, tmp_path):
    labels = competition(2023, tmp_path, rendered) / "train/train_labels.csv"
    before = labels.read_bytes()
    with pytest.raises(oma.InputError, match="no earlier entry"):
        oma.submit("kaggle2023", tmp_path, labels, time_budget_s=1e-6)
    assert labels.read_bytes() == before


def test_an_interrupted_run_leaves_the_earlier_entry(rendered, tmp_path, monkeypatch):
    data = competition(2025, tmp_path, rendered)
    out, draft = shutil.copy(data / "sample_submission.csv", tmp_path / "a.csv"), tmp_path / "a.partial.csv"
    before = out.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(entries, "solve_in_time", Mock(side_effect=KeyboardInterrupt))
        oma.submit("kaggle2025", data, out)
    assert (out.read_bytes(), oma.validate(draft, data)) == (before, [])
    oma.submit("kaggle2025", data, out, time_budget_s=1e-6)
    assert ({row["scene"] for row in read_csv(out)}, draft.exists()) == ({"outliers"}, False)


@pytest.mark.skipif(os.name != "posix", reason="Only there does an orphan see that its parent has gone")
def test_the_worker_ends_with_a_run_that_is_killed():
    run = "from oma_features.evaluation.kaggle.worker import *\n"
    run += "w = start_worker(); w.submit(int).result(); w.submit(time.sleep, 30); os.kill(os.getpid(), 9)"
    # The call returns once every process that inherited the pipes has ended.
    assert subprocess.run([sys.executable, "-c", run], capture_output=True, timeout=20).returncode == -9


def test_the_commands_serve_imc2021_too(rendered, tmp_path, cli):
    (folder := tmp_path / "data/phototourism/own").mkdir(parents=True)
    for path in rendered.paths[:2]:
        Image.open(path).save(folder / f"{path.stem}.jpg")
    out, data = tmp_path / "entry.zip", tmp_path / "data"
    assert cli("submit", "imc2021", data, "--out", out, "--features-only", "--name", "mine", "--preset", "fast")[0] == 0
    assert cli("validate", out, "--data", data)[0] == 0
    out.write_bytes(out.read_bytes()[:500])
    assert cli("validate", out)[0] == 1


@pytest.mark.parametrize("name", ["kaggle-kit", "kaggle-submit"])
def test_the_notebooks_are_plain_python(name):
    cells = json.loads((ROOT / "examples" / f"{name}.ipynb").read_text())["cells"]
    assert ast.parse("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")).body


def test_the_example_scores_and_writes_an_entry(rendered, tmp_path, in_process, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(competition(2025, tmp_path / "data", rendered)), "2025", "fast"])
    runpy.run_path(str(ROOT / "examples" / "challenge_entry.py"))
    score, entry = capsys.readouterr().out.splitlines()
    assert float(score.split()[-1]) > 95
    assert entry == "submission.csv is valid, and answers 5 of 5 rows"
