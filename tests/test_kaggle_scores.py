"""The Kaggle metrics, the files that they read, and the validator."""

import json
import re

import numpy as np
import pytest

import oma_features as oma
from tests.kaggle_sets import (
    SCENES,
    disturbed,
    imperfect_case,
    random_poses,
    read_csv,
    write_csv,
    write_entry,
    write_labels,
)

# What copies of the organisers' scorers gave for `imperfect_case`, by seed. docs/kaggle.md names the copies.
ORGANISERS = {
    2022: [0.41888888888888887, 0.7058333333333333, 0.4188888888888889],
    2023: [0.3558802306652069, 0.41360029578208923, 0.3490440249443054],
    2024: [0.29967948717948717, 0.38621794871794873, 0.391025641025641],
    2025: [42.229326513213984, 50.29088558500323, 64.85411140583554, 53.265306122448976, 73.62637362637362],
}


@pytest.mark.parametrize(("year", "seed"), [(year, n) for year, each in ORGANISERS.items() for n in range(len(each))])
def test_the_scores_are_the_organisers(tmp_path, year, seed):
    scores = oma.evaluate_kaggle(*imperfect_case(year, tmp_path, seed))
    assert scores["interval"][0] < scores["score"] < scores["interval"][1]
    assert scores["challenge"] == f"kaggle{year}"
    assert scores["score"] == pytest.approx(ORGANISERS[year][seed], abs=1e-6)


def test_a_hundred_cameras_score_as_for_the_organisers(tmp_path):
    rng = np.random.default_rng(0)
    truth = random_poses([("church", "church", 100)], rng)
    entry = write_entry(2024, tmp_path / "entry.csv", disturbed(truth, rng))
    score = oma.evaluate_kaggle(entry, write_labels(2024, tmp_path, truth))["score"]
    assert score == pytest.approx(0.6494845360824743, abs=1e-6)


@pytest.mark.parametrize("year", SCENES)
def test_a_perfect_entry_scores_the_maximum_and_a_shuffled_one_next_to_nothing(tmp_path, year):
    rng, best = np.random.default_rng(0), 100 if year == 2025 else 1
    truth = random_poses([(dataset, scene, 2 * size) for dataset, scene, size in SCENES[year]], rng)
    poses, data = disturbed(truth, rng, noise=0), write_labels(year, tmp_path, truth)
    assert oma.evaluate_kaggle(write_entry(year, tmp_path / "a.csv", poses), data)["score"] == pytest.approx(best)
    shuffled = dict(zip(poses, rng.permutation(list(poses.values())), strict=True))
    assert oma.evaluate_kaggle(write_entry(year, tmp_path / "b.csv", shuffled), data)["score"] < 0.03 * best


def test_the_command_prints_each_data_set(tmp_path, cli):
    code, output, _ = cli("evaluate", "kaggle", *imperfect_case(2025, tmp_path, 2))
    assert code == 0
    assert [line.split()[0] for line in output.splitlines()] == ["kaggle2025", "mixed", "pure", "mean", "95%"]
    assert output.splitlines()[1].split()[3] == "50.0000"  # Two scenes in one cluster.
    assert "64.8541" in output


def test_labels_that_a_spreadsheet_saved_give_the_same_score(tmp_path):
    entry, data = imperfect_case(2025, tmp_path, 0)
    for path in (entry, data / "train_labels.csv", data / "train_thresholds.csv"):
        header, *rows = [";".join(f'"{c}"' for c in line.split(",")) for line in path.read_text().splitlines()]
        lines = ["My labels;;", "", header.title().replace("_", " "), ";;", *rows, ""]
        path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert oma.evaluate_kaggle(entry, data)["score"] == pytest.approx(ORGANISERS[2025][0])
    assert "line 1: expected exactly image_id," in oma.validate(entry)[0]


@pytest.mark.parametrize(
    ("year", "file", "old", "new", "message"),
    [
        (2025, "entry.csv", r"\n[^\n]*gate_003[^\n]*", "", "lacks 1 of the labelled images, such as mixed gate_003"),
        (2025, "entry.csv", "gate_003.jpg,", "new.jpg,", "line 5: new.jpg has no training label"),
        (2025, "train_thresholds.csv", "hall", "hill", "no row for the scene hall of pure"),
        (2025, "train_thresholds.csv", r"0\.01;.*", '"0,01;0,02;0,05"', "line 2: thresholds is not numbers"),
        (2025, "train_labels.csv", "gate_001", "gate_000", "line 3: mixed gate_000.jpg is listed twice"),
        (2024, "train/train_labels.csv", "image_name", "name", "no header with the columns dataset,scene,image_name"),
        (2023, "entry.csv", ",haiper,bike,", ",haiper,car,", "line 2: the data set or the scene is not"),
        (2022, "entry.csv", "phototourism;gate;", "", "not of the form dataset;scene;first-second"),
        (2022, "train/gate/calibration.csv", "gate_001", "other", "has no image gate_001"),
    ],
)
def test_what_cannot_be_scored_is_named(tmp_path, year, file, old, new, message):
    case = imperfect_case(year, tmp_path, 0)
    (tmp_path / file).write_text(re.sub(old, new, (tmp_path / file).read_text()))
    with pytest.raises(oma.InputError, match=message):
        oma.evaluate_kaggle(*case)


@pytest.mark.pitfall(30)
@pytest.mark.parametrize(
    ("year", "column", "value", "message"),
    [
        (2022, "fundamental_matrix", "1 0 0 0 1 0 0 0 1", "rank 2"),
        (2022, "fundamental_matrix", "0 0 0 0 0 0 0 0 0", "rank 2"),
        (2022, "fundamental_matrix", "0;0;0;0;0;-1;0;1;0", "not numbers"),
        (2023, "translation_vector", "nan;nan;nan", "only finite"),
        (2023, "rotation_matrix", "1;0;0;0;1;0;0;0;-1", "not a rotation"),
        (2023, "scene", "other", "scene should be 'bike'"),
        (2024, "rotation_matrix", "2;0;0;0;2;0;0;0;2", "not a rotation"),
        (2024, "translation_vector", "1;2", "needs 3 numbers and has 2"),
        (2024, "image_path", "train/church/images/church_000.jpg", "has 2 rows"),
        (2025, "translation_vector", "1;inf;2", "nan in all 12 places"),
        (2025, "scene", "Outlier", "would count as a cluster"),
        (2025, "scene", "", "scene is empty"),
        (2025, "scene", "gate ", "ends with a space"),
        (2025, "image_id", "7", "image_id should be"),
        (2025, "image", "new.jpg", "no row for mixed gate_001.jpg"),
    ],
)
def test_the_validator_finds_one_wrong_cell(tmp_path, year, column, value, message):
    entry, data = imperfect_case(year, tmp_path, 0)
    assert oma.validate(entry, data, split="train") == []
    rows = read_csv(entry)
    rows[1][column] = value
    write_csv(entry, rows[0], [row.values() for row in rows])
    assert message in "\n".join(oma.validate(entry, data, split="train"))


def test_the_exit_code_tells_valid_from_invalid_from_unchecked(tmp_path, cli):
    entry, data = imperfect_case(2025, tmp_path, 0)
    assert cli("validate", entry, "--data", data, "--split", "train")[:2] == (0, f"{entry} is valid\n")
    code, _, error = cli("validate", entry, "--data", data)
    assert (code, f"expects {data / 'sample_submission.csv'}" in error) == (2, True)
    assert cli("validate", tmp_path / "none.csv")[0] == 2
    assert cli("validate", data / "train_thresholds.csv")[0] == 1
    entry.write_text(entry.read_text() + "\n")
    code, output, _ = cli("validate", entry, "--json")
    assert (code, json.loads(output)["valid"], "line 42" in output) == (1, False, True)
