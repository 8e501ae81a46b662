"""Real processes that meet each other, signals, limits and kills."""

import os
import resource
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.cli import ending
from oma_features.colmap.building import write_mesh
from oma_features.colmap.writing import new_database, write_model
from oma_features.core.shortages import lacks_memory
from oma_features.formats.hdf5 import write_features
from oma_features.formats.ply import write_cloud
from oma_features.sfm.store import STORE, Store
from tests.helpers import contents
from zoo.kills import RECIPE, Run, command_line, forks, kill_and_rerun, read_all, results, scratch_in


@pytest.fixture(scope="module")
def finished(tiny_inputs, once):
    return once("finished", lambda place: Run(command_line("reconstruct", tiny_inputs), place).finish())


def wait_for(path, run):
    while not path.exists():
        assert run.process.is_alive(), run.end()
        time.sleep(0.01)


def arguments_of(name, data, finished):
    others = {
        "evaluate": ["evaluate", "stereo", data / "scene", "--out", "out", "--max-keypoints", 100],
        "export": ["export", "nerfstudio", finished / "out", "--out", "out"],
        "extract": ["extract", data / "images", "--out", "out/features.h5", "--max-keypoints", 100],
        "match": ["match", data / "images", "--out", "out/matches.h5", "--max-keypoints=100", "--pairs=exhaustive"],
    }
    return others.get(name) or command_line(name, data)


def hold():
    """Stop the run as it first stages or renames something, for as long as the file `held` is there."""
    held = []

    def hear(event, arguments):
        if not held and (event == "os.rename" or (event == "os.mkdir" and ".staging" in str(arguments[0]))):
            held.append(Path("held"))
            held[0].touch()
            while held[0].exists():
                time.sleep(0.01)

    sys.addaudithook(hear)


@pytest.mark.parametrize("name", ["reconstruct", "object", "submit", "train", "evaluate", "export"])
def test_a_second_run_on_a_folder_is_refused_and_changes_nothing(tiny_inputs, finished, tmp_path, name):
    arguments = arguments_of(name, tiny_inputs, finished)
    if name == "reconstruct":
        shutil.copytree(finished / "out", tmp_path / "out")
    first = Run(arguments, tmp_path, hold)
    wait_for(tmp_path / "held", first)
    before = contents(tmp_path / "out")
    status, text = Run(arguments, tmp_path).end()
    after = contents(tmp_path / "out")
    first.send(signal.SIGTERM)
    assert (status, text.startswith("Error: Another run is writing to out"), after) == (1, True, before)
    status, text = first.end()
    assert (status, text.splitlines()[-1]) == (143, "Stopped by SIGTERM. Finished work is kept")
    assert not scratch_in(tmp_path)


def test_runs_that_write_single_files_share_a_folder_and_its_store(tiny_inputs, tmp_path):
    held = Run(arguments_of("match", tiny_inputs, tmp_path), tmp_path, hold)
    runs = [Run(arguments_of(name, tiny_inputs, tmp_path), tmp_path) for name in ("match", "extract")]
    wait_for(tmp_path / "held", held)
    for run in runs:
        run.finish()
    Run(arguments_of("extract", tiny_inputs, tmp_path), tmp_path).finish()  # It must spare the held run's scratch.
    (tmp_path / "held").unlink()
    held.finish()
    assert len(oma.read_features(tmp_path / "out/features.h5")) == 4
    assert len(oma.read_matches(tmp_path / "out/matches.h5")) == 6
    assert not scratch_in(tmp_path)


def fill_stores(folder, barrier, name):
    for number in range(40):
        barrier.wait(60)
        with Store(folder / str(number)) as store:
            store.remember(name, lambda: {"values": np.arange(9)})


def test_two_processes_may_make_one_store_at_once(tmp_path):
    barrier = forks.Barrier(2)
    processes = [forks.Process(target=fill_stores, args=(tmp_path, barrier, name)) for name in "ab"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    for number in range(40):
        with Store(tmp_path / str(number)) as store:
            assert ("a" in store, "b" in store) == (True, True)


@pytest.mark.pitfall(10)
@pytest.mark.parametrize("name", ["reconstruct", "train"])
def test_a_killed_run_leaves_readable_files_and_its_rerun_the_same_result(tiny_inputs, tmp_path, name):
    tally = kill_and_rerun(name, tiny_inputs, tmp_path, [2], seed=1)
    assert (tally["writing"], tally["timed"], tally["equal reruns"]) == (1, 1, 1)


@pytest.mark.pitfall(10)
def test_a_kill_while_writing_hdf5_leaves_the_old_file(tiny_inputs, tmp_path):
    arguments = arguments_of("extract", tiny_inputs, tmp_path)
    Run(arguments, tmp_path).finish()
    before, run = results(tmp_path / "out"), Run([*arguments, "--max-keypoints", 50], tmp_path, hold)
    wait_for(tmp_path / "held", run)
    run.send(signal.SIGKILL)
    assert (run.end()[0], results(tmp_path / "out"), bool(scratch_in(tmp_path))) == (-9, before, True)
    assert '"images": 0' in Run([*arguments, "--max-keypoints", 50, "--json"], tmp_path).finish()
    assert [len(each) for each in oma.read_features(tmp_path / "out/features.h5").values()] == [50] * 4
    assert not scratch_in(tmp_path)


def map_long(method, database):
    """Give the mapper a database that takes it many seconds."""
    mapping, ending.GRACE_S = getattr(pycolmap, f"{method}_mapping"), 0.3 if method == "global" else 60

    def long(_, *arguments, **options):
        Path("mapping").touch()
        mapping(database, *arguments, **options)
        Path("mapped").touch()

    setattr(pycolmap, f"{method}_mapping", long)


@pytest.mark.parametrize(("method", "number"), [("incremental", signal.SIGINT), ("global", signal.SIGTERM)])
def test_a_signal_stops_a_mapper(tiny_inputs, finished, tmp_path, method, number):
    with new_database(tmp_path / "large.db") as database:
        options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=40, num_points3D=500)
        pycolmap.synthesize_dataset(options, database)
    before = results(shutil.copytree(finished / "out", tmp_path / "out"))
    arguments = [*command_line("reconstruct", tiny_inputs), "--mapper", method]
    wait_for(tmp_path / "mapping", run := Run(arguments, tmp_path, partial(map_long, method, tmp_path / "large.db")))
    time.sleep(0.2)
    run.send(number)
    status, text = run.end()
    assert (status, "Traceback" in text, text.splitlines()[-1][:10]) == (128 + number, False, "Stopped by")
    assert (results(tmp_path / "out"), (tmp_path / "mapped").exists()) == (before, False)


def records(place):
    with closing(sqlite3.connect(place / "out" / STORE)) as store:
        return store.execute("SELECT count(*) FROM records").fetchone()[0]


def interrupt_from_a_job():
    remember = Store.remember

    def remembering(store, key, compute):
        arrays = remember(store, key, compute)
        if "keypoints0" in arrays and not Path("sent").exists():
            Path("sent").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return arrays

    Store.remember = remembering


def test_ctrl_c_stops_a_thread_pool_and_keeps_its_work(rendered, tmp_path):
    arguments = "reconstruct", rendered.images, "--out", "out", "--threads", 2, "--max-keypoints", 300
    status, text = Run(arguments, tmp_path, interrupt_from_a_job).end()
    assert (status, text.splitlines()[-1]) == (130, "Stopped by Ctrl-C. Finished work is kept")
    assert (records(tmp_path) > 6, scratch_in(tmp_path), results(tmp_path / "out")) == (True, [], {})


def test_ctrl_c_stops_an_entrys_worker_too(tiny_inputs, tmp_path):
    (run := Run(command_line("submit", tiny_inputs), tmp_path)).wait_for_work()
    run.send(signal.SIGINT)
    assert run.end() == (130, "Stopped by Ctrl-C. Finished work is kept\n")
    assert (read_all(tmp_path / "out", tiny_inputs), scratch_in(tmp_path)) == (1, [])


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@contextmanager
def no_room_beyond(size):
    """A limit on each file's size fails writes as a full disk does, and needs no right to mount one."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    limit_files(size)
    try:
        with pytest.raises(OSError, match=r"No space left|File too large"):
            yield
    finally:
        limit_files(before)


@pytest.mark.pitfall(10)
@pytest.mark.parametrize(
    ("name", "size"),
    [("reconstruct", 40_000), ("reconstruct", 150_000), ("submit", 100_000), ("train", 500_000)],
)
def test_a_full_disk_gets_one_line_and_replaces_nothing(tiny_inputs, finished, tmp_path, name, size):
    (tmp_path / "out").mkdir()
    if name == "reconstruct":
        shutil.copytree(finished / "out", tmp_path / "out", dirs_exist_ok=True)
    if name == "submit":
        oma.submit("kaggle2025", tiny_inputs, tmp_path / "out/entry.csv", time_budget_s=1e-6)
    before = results(tmp_path / "out")
    status, text = Run(command_line(name, tiny_inputs), tmp_path, partial(limit_files, size)).end()
    assert (status, "Traceback" in text) == (1, False)
    assert text.splitlines()[-1].startswith("Error: Cannot write ")
    assert "Make room" in text
    read_all(tmp_path / "out", tiny_inputs)
    assert {name: digest for name, digest in results(tmp_path / "out").items() if "partial" not in name} == before


def test_no_file_of_a_model_or_a_mesh_is_cut_off_unnoticed(tmp_path):
    for points, cameras in ((0, 4), (50, 1)):  # So that different files are the longest.
        options = pycolmap.SyntheticDatasetOptions(num_cameras_per_rig=cameras, num_points3D=points)
        write_model(model := pycolmap.synthesize_dataset(options), tmp_path / "whole")
        with no_room_beyond(max(path.stat().st_size for path in (tmp_path / "whole").iterdir()) - 1):
            write_model(model, tmp_path / "short")
    ball = torch.nn.functional.normalize(torch.randn(500, 3, generator=torch.Generator().manual_seed(0))).numpy()
    write_cloud(tmp_path / "cloud.ply", ball, np.zeros((500, 3), np.uint8), ball)
    with no_room_beyond(4000):
        write_mesh(tmp_path / "cloud.ply", tmp_path / "mesh.ply", 1)


@pytest.mark.pitfall(10)
def test_hdf5_without_room_leaves_the_old_file(tiny_inputs, tmp_path):
    oma.extract_folder(tiny_inputs / "images", out := tmp_path / "features.h5", max_keypoints=100)
    before, features = out.read_bytes(), oma.read_features(out)
    for size in (0, len(before) // 3, len(before) - 1):
        with no_room_beyond(size):
            write_features(out, features.items())
        assert (out.read_bytes(), scratch_in(tmp_path)) == (before, [])


def limit_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="Only Linux enforces a limit on memory")
def test_too_little_memory_names_the_option_to_lower(tiny_inputs, tmp_path):
    photos = shutil.copytree(tiny_inputs / "images", tmp_path / "photos")
    Image.new("RGB", (2400, 2000)).save(photos / "9.jpg")
    arguments = "extract", photos, "--out", "out/features.h5", "--max-size", 2400, "--extractor", "lanet.oma"
    advice = "Error: Out of memory: lower --max-size, --max-keypoints or --threads. Finished work is kept\n"
    assert Run([*arguments, "--threads", 1], tmp_path, limit_memory).end() == (1, advice)
    assert records(tmp_path) == 4
    (tmp_path / "large.toml").write_text(RECIPE.replace("crop = 64", "crop = 2048"))
    arguments = "train", "large.toml", "--data", tiny_inputs / "images", "--out", "run", "--threads", 1
    status, text = Run(arguments, tmp_path, limit_memory).end()
    assert (status, text.startswith("Error: Out of memory: lower batch_size")) == (1, True)


def test_each_librarys_lack_of_memory_is_known_and_nothing_else():
    def error_of(call):
        with pytest.raises(Exception) as raised:  # noqa: PT011
            call()
        return raised.value

    assert lacks_memory(error_of(lambda: torch.empty(2**58)))
    assert lacks_memory(error_of(lambda: np.empty(2**58)))
    assert lacks_memory(error_of(lambda: cv2.resize(np.zeros((1, 1)), (2**28, 2**28))))
    assert not lacks_memory(error_of(lambda: torch.empty(-1)))
    assert not lacks_memory(error_of(lambda: oma.load("out of memory")))
