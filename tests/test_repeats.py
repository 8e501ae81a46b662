"""With a seed and one thread, a run repeats exactly."""

import json
import shutil
from pathlib import Path

import pytest

import oma_features as oma
from oma_features.colmap.mapping import Mapper
from oma_features.colmap.native import quiet_colmap
from tests.helpers import run_python
from zoo.kills import Run, command_line, results

pytestmark = pytest.mark.pitfall(28)

ALL_IN_ONE = """
import contextlib, json, os, sys
from oma_features.cli.app import app
for place, arguments in json.loads(sys.argv[1]):
    os.makedirs(place)
    with contextlib.chdir(place):
        app(arguments, standalone_mode=False)
"""
JOBS = "reconstruct", "global", "object", "evaluate", "submit", "train"


def arguments_of(job, data, seed):
    others = {
        "global": [*command_line("reconstruct", data), "--mapper", "global"],
        "evaluate": ["evaluate", "stereo", str(data / "scene"), "--out", "out", "--max-keypoints=300", "--threads=1"],
    }
    return [*(others.get(job) or command_line(job, data)), "--seed", str(seed)]


@pytest.fixture(scope="module")
def repeats(tiny_inputs, once):
    """Two fresh processes, which differ in Python's hashes and in the order of their jobs."""

    def make(folder):
        for name, jobs in {"1": JOBS, "2": JOBS[::-1]}.items():
            runs = [(str(folder / name / job), arguments_of(job, tiny_inputs, 7)) for job in jobs]
            run_python(ALL_IN_ONE, json.dumps(runs), PYTHONHASHSEED=name)

    return once("repeats", make)


def outcome(out):
    found = results(out)
    if found.pop("scores.json", None):
        (scores,) = json.loads((out / "scores.json").read_text())["results"].values()
        found["scores"] = {name: value for name, value in scores.items() if name not in ("seconds", "computed")}
    return found


@pytest.mark.parametrize("job", JOBS)
def test_fresh_processes_write_the_same_bytes(repeats, job):
    first, second = (outcome(repeats / name / job / "out") for name in "12")
    assert first
    assert first == second


@pytest.mark.parametrize("job", ["reconstruct", "global", "object", "evaluate"])
def test_a_stored_run_gives_the_same_bytes_and_another_seed_others(repeats, tiny_inputs, tmp_path, job):
    expected = outcome(shutil.copytree(repeats / "1" / job / "out", tmp_path / "out"))
    Run(arguments_of(job, tiny_inputs, 7), tmp_path).finish()
    assert outcome(tmp_path / "out") == expected
    if name := {"reconstruct": "sparse/0/images.bin", "evaluate": "scores"}.get(job):
        Run(arguments_of(job, tiny_inputs, 8), tmp_path).finish()
        assert outcome(tmp_path / "out")[name] != expected[name]


def test_the_seed_reaches_the_drawing_of_batches(tiny_inputs, tmp_path):
    """From the same weights, only the held-back batches can change the first score."""
    options = {"start_from": "lanet.oma-small", "steps": 1, "threads": 1}
    runs = [
        oma.train(tiny_inputs / "recipe.toml", tiny_inputs / "images", tmp_path / str(seed), seed=seed, **options)
        for seed in (7, 8)
    ]
    assert runs[0].history[0]["held_back"] != runs[1].history[0]["held_back"]
    assert runs[0].history[1]["location"] != runs[1].history[1]["location"]


def test_the_seed_reaches_ransac(rendered):
    matches = oma.match(*rendered.paths[:3:2], max_keypoints=300, refine=False, threads=1)
    first, again, other = (oma.verify(matches, seed=seed).F.tobytes() for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.parametrize("method", ["incremental", "global"])
def test_the_seed_reaches_each_mapper(repeats, tmp_path, method):
    def centres(seed):
        database = shutil.copy(repeats / "1/reconstruct/out/database.db", tmp_path)
        with quiet_colmap():
            model = Mapper(method, False, 1.0, 1, seed).run(Path(database), int)[0]
        return [model.image(number).projection_center().tolist() for number in sorted(model.reg_image_ids())]

    assert centres(7) == centres(7) != centres(8)
