"""On a real Ray of two one-core nodes on loopback, which all tests share."""

import ipaddress
import os
import shutil
import socket
import sys
from contextlib import suppress
from functools import partial
from itertools import combinations
from pathlib import Path
from threading import Event
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.colmap.cameras import make_views
from oma_features.core.cluster import connection
from oma_features.core.cluster.host import private_ray
from oma_features.core.cluster.workers import Desk, plan_workers
from oma_features.core.photos import read_photos
from oma_features.pipelines.matching import collected
from oma_features.pipelines.remote import StoreDesk
from oma_features.pipelines.settings import Settings
from oma_features.sfm.collection import matches_of
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import Store
from oma_features.sfm.view_graph import build_view_graph
from oma_features.zoo import fast
from tests.helpers import K, run_python, write_truth
from tests.test_imc_entry import unpacked
from tests.test_kaggle_entries import competition, in_process  # noqa: F401
from tests.test_video import write_video

QUICK = {"preset": "fast", "max_keypoints": 300, "threads": 1}


@pytest.fixture(scope="module")
def cluster():
    with private_ray([(1, 0), (1, 0)]) as (address, token), patch.dict(os.environ, RAY_AUTH_TOKEN=token):
        os.environ["RAY_AUTH_MODE"] = "token"
        with oma.Cluster(address) as workers:
            assert len({worker.node for worker in workers.workers}) == 2
            yield workers


def opened(folder, store=None, **options):
    return collected(*read_photos(folder), Settings.resolve(QUICK | options), store)


def records(path):
    with Store(path) as store:
        return dict(store.connection.execute("SELECT key, arrays FROM records"))


def same(first, second):
    return len(first) > 20 and all(torch.equal(a, b) for a, b in zip(*(m.tensors().values() for m in (first, second))))  # noqa: B905


def test_workers_store_the_very_records_of_a_local_run(cluster, photos, tmp_path, monkeypatch, caplog):
    Image.open(photos / "3.png").transpose(Image.Transpose.ROTATE_90).save(photos / "3.png")
    (photos / "4.png").write_bytes((photos / "4.png").read_bytes()[:5000])
    Image.new("RGB", (400, 304)).save(photos / "5.png")
    monkeypatch.chdir(tmp_path)

    def run(store, **options):
        with opened(Path("photos"), store, **options) as collection:
            graph = build_view_graph(collection, make_views(collection.photos), PairChooser("auto", []), 0)
            return graph.inlier_counts, collection.turns, collection.unreadable, collection.computed

    local = run("local")
    caplog.clear()
    monkeypatch.setattr(oma.LANet, "encode", lambda *_: pytest.fail("The driver extracted"))
    monkeypatch.setattr("oma_features.matchers.chain.refine", lambda *_, **__: pytest.fail("The driver matched"))
    assert run("spread", cluster=cluster) == local
    assert (len(local[0]), local[1][3], list(local[2])) == (6, 3, ["4.png"])
    assert records(tmp_path / "spread") == records(tmp_path / "local")
    assert "5.png has no keypoints" in caplog.text
    monkeypatch.setattr(StoreDesk, "write", lambda *_: pytest.fail("A stored record was computed again"))
    assert run("local", cluster=cluster)[3] == {"images": 0, "pairs": 0}


def test_the_matches_are_the_same_when_a_worker_is_killed_midway(cluster, rendered, tmp_path, caplog, capfd):
    pairs, killed = list(combinations(range(5), 2)), tmp_path / "killed"

    def job(collection, pair):
        matches = collection.matches(pair)
        if pair == (0, 2) and not killed.exists():
            killed.write_text(str(os.getpid()))
            psutil.Process().kill()
        return matches, os.getpid()

    with opened(rendered.images) as local, opened(rendered.images, cluster=cluster) as spread:
        found = spread.for_pairs(job, pairs)
        assert all(same(found[pair][0], local.matches(pair)) for pair in pairs if pair[1] - pair[0] < 3)
        assert all(spread.match_key(pair) in spread.store for pair in pairs)
        assert all(torch.equal(spread.matches(pair).keypoints1, local.matches(pair).keypoints1) for pair in pairs)
    assert found[0, 2][1] not in (int(killed.read_text()), os.getpid())
    assert "Its work goes to another" in caplog.text
    assert capfd.readouterr().out == ""


def test_a_video_gives_the_local_model(cluster, rendered, tmp_path):
    video = write_video(tmp_path / "a.mp4", [np.array(Image.open(path)) for path in rendered.paths[:3]], [0, 40, 80])
    run = partial(oma.reconstruct, video, every=1, intrinsics=K, **QUICK)
    spread, local = run(tmp_path / "spread", cluster=cluster), run(tmp_path / "local")
    assert len(spread.poses) == 3
    assert (spread.folder / "poses.json").read_bytes() == (local.folder / "poses.json").read_bytes()


def test_any_job_reads_and_writes_the_drivers_store(cluster, rendered):
    def job(collection, photo):
        given = collection.store.remember("given", lambda: {"n": np.zeros(1)})["n"]
        return collection.store.remember(photo.name, lambda: {"n": given + len(photo.name)})["n"].item()

    with opened(rendered.images, cluster=cluster) as collection:
        collection.store.remember("given", lambda: {"n": np.ones(1)})
        assert collection.for_each(job, collection.photos, "Extracting") == [6] * 6
        assert collection.store.remember("5.png", dict)["n"] == 6


def test_machines_that_differ_in_bfloat16_all_use_float32(cluster, rendered, monkeypatch):
    other = not fast.has_bfloat16(torch.device("cpu"))
    exact = {"extractor": oma.load("lanet.oma-small", precision="float32")}
    exact["matcher"] = oma.NearestMatcher(ratio=1.0, precision="float32")
    monkeypatch.setattr(fast, "has_bfloat16", lambda _: other)
    with opened(rendered.images, **exact) as local, opened(rendered.images, cluster=cluster) as spread:
        assert spread.extraction == local.extraction
        assert same(spread.for_pairs(matches_of, [(0, 1)])[0, 1], local.matches((0, 1)))


@pytest.fixture
def scenes(rendered, tmp_path):
    for name, left_out in {"first": "345", "second": "012"}.items():
        shutil.copytree(rendered.folder / "images", tmp_path / "scenes" / name / "images")
        poses = {key: pose for key, pose in rendered.poses.items() if key[0] not in left_out}
        for key in left_out:
            (tmp_path / "scenes" / name / "images" / f"{key}.png").unlink()
        write_truth(tmp_path / "scenes" / name / "truth", poses)
    return tmp_path / "scenes"


@pytest.mark.parametrize(("task", "part"), [("stereo", ""), ("stereo", "first"), ("multiview", "")])
def test_scores_equal_the_local_ones(cluster, scenes, task, part):
    evaluate = partial(getattr(oma, f"evaluate_{task}"), scenes / part, **QUICK)
    local, spread = evaluate(), evaluate(cluster=cluster)
    assert spread | {"seconds": 0} == local | {"seconds": 0}
    assert local.get("auc5") or local["maa10"]


def test_a_kaggle_entry_equals_the_local_one(cluster, rendered, tmp_path, in_process):  # noqa: F811
    data = competition(2024, tmp_path, rendered, ["first", "second"])
    for name in ("first/images/000", "first/images/001", "second/images/003", "second/images/004"):
        (data / f"test/{name}.jpg").unlink()
    local = oma.submit("kaggle2024", data, tmp_path / "local.csv", **QUICK)
    spread = oma.submit("kaggle2024", data, tmp_path / "spread.csv", cluster=cluster, **QUICK)
    assert (spread["parts"], spread["answered"]) == (local["parts"], 6)
    assert (tmp_path / "spread.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()


def test_an_imc_entry_equals_the_local_one(cluster, scenes, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(scenes / name / "images", tmp_path / "data/phototourism" / name)
    for name, options in {"local": {}, "spread": {"cluster": cluster}}.items():
        assert not oma.submit("imc2021", tmp_path / "data", tmp_path / f"{name}.zip", **QUICK, **options)["failed"]
    np.testing.assert_equal(unpacked(tmp_path / "spread.zip"), unpacked(tmp_path / "local.zip"))


@pytest.mark.parametrize(("change", "message"), [(Path.unlink, "cannot read"), (Path.touch, "has another file at")])
def test_an_image_that_a_worker_does_not_see_is_an_error(cluster, photos, change, message):
    listed, settings = read_photos(photos), Settings.resolve(QUICK | {"cluster": cluster})
    (photos / "0.png").write_bytes((photos / "1.png").read_bytes())
    change(photos / "0.png")
    with pytest.raises(oma.ClusterError, match=f"{message} .*0.png"), collected(*listed, settings, None):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="It takes a path that only this process can follow")
def test_a_scene_that_a_worker_does_not_see_is_an_error(cluster, rendered, tmp_path):
    os.dup2(folder := os.open(competition(2024, tmp_path, rendered), os.O_RDONLY), 900)
    try:
        with pytest.raises(oma.ClusterError, match=r"cannot read .*000\.jpg"):
            oma.submit("kaggle2024", "/proc/self/fd/900", tmp_path / "entry.csv", cluster=cluster, **QUICK)
    finally:
        os.close(folder)
        os.close(900)


def test_other_weights_on_a_worker_are_an_error(cluster, rendered, monkeypatch):
    changed = oma.load("lanet.oma-small")
    next(changed.parameters()).data += 1
    load = {"lanet.oma-small": changed, "nearest": oma.load("nearest", ratio=1.0)}
    monkeypatch.setattr("oma_features.zoo.registry.load_once", lambda name, *_, **__: load[name])
    with pytest.raises(oma.ClusterError, match="has other weights for lanet"), opened(rendered.images, cluster=cluster):
        pass


def test_another_version_on_a_worker_is_an_error(cluster, monkeypatch):
    worker = plan_workers(sys.modules["ray"].nodes(), "cpu", 1, Event())[0]
    worker.threads = 0  # The cores are taken.
    monkeypatch.setattr(oma, "__version__", "9.9")
    with pytest.raises(oma.ClusterError, match=r"has oma_features \d.*, and this machine oma_features 9\.9"):
        worker.start()


def test_ray_listens_and_talks_on_loopback_only_and_has_no_dashboard(cluster):
    pids = cluster.on_each(lambda _: os.getpid(), Desk())
    (host,) = [each for each in psutil.Process().children() if "oma_features.core.cluster.host" in each.cmdline()]
    processes = [psutil.Process(), *host.children(recursive=True)]
    assert set(pids) <= {process.pid for process in processes}
    sockets, commands = [], ""
    for process in processes[1:]:
        with suppress(psutil.NoSuchProcess):  # A worker of an earlier test may be ending.
            sockets += process.net_connections()
            commands += " ".join(process.cmdline())
    sockets += [each for each in processes[0].net_connections() if each.status == psutil.CONN_LISTEN]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 8
    for address in {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}:
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    assert "dashboard.py" not in commands
    assert os.environ["RAY_AUTH_TOKEN"] not in commands  # Every user can read those.
    assert cluster.on_each(lambda _: os.environ["RAY_USAGE_STATS_ENABLED"], Desk()) == ["0", "0"]


def test_a_process_without_the_token_is_refused(cluster):
    code = """
import sys
from oma_features.core.cluster.connection import ClusterError, join
try:
    join(sys.argv[1], "wrong")
except ClusterError as error:
    print(error)
"""
    assert "token" in run_python(code, cluster.address).stdout.lower()


def test_the_callers_ray_stays(cluster):
    with connection.connected("local", 1, 0):
        pass
    assert cluster.on_each(lambda actor: actor.threads, Desk()) == [1, 1]


def test_the_host_outlives_its_grandchildren_and_orphans():
    code = """
import os, subprocess, sys, psutil
from oma_features.core.cluster.host import end_offspring
os.setsid()
program = "import os, time; held = bytes([1]) * 2**28; print(os.getpid(), flush=True); time.sleep(60)"
slow_to_die = f"{sys.executable} -c '{program}'"
shells = [subprocess.Popen(slow_to_die + end, shell=True, stdout=subprocess.PIPE) for end in ("; true", " &")]
started = [psutil.Process(int(shell.stdout.readline())) for shell in shells]
end_offspring()
left = [each.info for each in psutil.process_iter(["status", "cmdline"]) if each in started]
assert all(each["status"] in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) for each in left), left
"""
    run_python(code)


def test_a_local_cluster_leaves_nothing_behind(rendered, tmp_path):
    code = """
import os, signal, sys, psutil, torch, oma_features as oma
from oma_features.pipelines import matching
torch.set_num_threads(1)
state = lambda: (dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook)
before, seen, write = state(), {}, matching.hdf5.write_features

def watch(*arguments):
    seen.update({each: each.environ().get("RAY_TMPDIR") for each in psutil.Process().children(recursive=True)})
    write(*arguments)

matching.hdf5.write_features = watch
assert oma.extract_folder(sys.argv[1], sys.argv[2], cluster="local", preset="fast")["computed"] == {"images": 1}
assert state() == before
(folder,) = set(filter(None, seen.values()))
assert len(seen) > 3 and not os.path.exists(folder)
left = [each.info for each in psutil.process_iter(["status", "cmdline"]) if each in seen]
assert all(each["status"] in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) for each in left), left
assert not os.listdir(os.environ["HOME"])
"""
    (tmp_path / "home").mkdir()
    done = run_python(code, rendered.paths[0], tmp_path / "features.h5", HOME=str(tmp_path / "home"))
    assert done.stdout == done.stderr == ""


def test_a_bad_address_and_a_missing_extra_are_named(rendered, tmp_path, cli, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(oma.ClusterError, match=r"Nothing answers at 127\.0\.0\.1"):
            connection.join(f"127.0.0.1:{closed.getsockname()[1]}")
    command = "extract", rendered.images, "--out", tmp_path / "features.h5", "--cluster"
    assert "'nowhere' is no cluster" in cli(*command, "nowhere")[2]
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "oma_features[cluster]" in cli(*command, "local")[2]


def test_each_gpu_or_group_of_cores_gets_a_worker():
    def plan(device, threads):
        machines = {"gpus": {"CPU": 16, "GPU": 2}, "cores": {"CPU": 6}, "head": {}, "gone": {"CPU": 4}}
        nodes = [
            {"NodeID": n, "NodeManagerHostname": n, "Alive": n != "gone", "Resources": r} for n, r in machines.items()
        ]
        return [(each.machine, each.device, each.threads) for each in plan_workers(nodes, device, threads, Event())]

    assert plan("auto", 3) == [("gpus", "cuda", 3)] * 2 + [("cores", "cpu", 3)] * 2
    assert plan("cuda", None) == [("gpus", "cuda", 8)] * 2
    assert plan("cpu", None) == [("gpus", "cpu", 2)] * 8 + [("cores", "cpu", 1)] * 6
