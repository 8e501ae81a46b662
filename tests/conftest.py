import logging
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from huggingface_hub import constants
from PIL import Image

import oma_features as oma
from oma_features.cli.app import main
from oma_features.synthetic.renderer import Renderer
from oma_features.synthetic.scenes import orbit, still_life
from tests.helpers import ROOT, SIZE, K, write_truth
from tests.stand_in import write_authors_file


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("OMA_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped, which OMA_NO_SKIPS forbids: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("OMA_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "scenes").is_dir():
        pytest.skip(f"The test photos are not in {folder}; OMA_DATA names their folder")
    return folder


@pytest.fixture(scope="session")
def peer_weights():
    folder = ROOT / ".venv" / "peer-weights"
    if not folder.is_dir():
        pytest.skip(f"The weights of ALIKED, DISK, XFeat and LightGlue are not in {folder}: `make peer-weights`")
    return folder


def downloaded(name):
    try:
        return oma.load(name)
    except oma.WeightsError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def dense():
    return downloaded("dense")


@pytest.fixture(scope="session")
def sam():
    return downloaded("sam2")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make(folder)` fills, one time for all of pytest-xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def made(name, make):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                make(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return made


@dataclass
class Rendered:
    folder: Path  # Holds images/ and truth/.
    poses: dict
    renderer: Renderer

    @property
    def images(self):
        return self.folder / "images"

    @property
    def paths(self):
        return [self.images / name for name in self.poses]


@pytest.fixture(scope="session")
def rendered(tmp_path_factory):
    """Six views, 14° apart, with exact cameras."""
    folder, rng = tmp_path_factory.mktemp("rendered"), np.random.default_rng(1)
    renderer = Renderer(still_life(rng))
    poses = {f"{number}.png": pose for number, pose in enumerate(orbit(6, 84, rng))}
    (folder / "images").mkdir()
    for name, pose in poses.items():
        Image.fromarray(renderer.render(K, pose, SIZE)).save(folder / "images" / name)
    write_truth(folder / "truth", poses)
    return Rendered(folder, poses, renderer)


@pytest.fixture(scope="session")
def tiny_inputs(rendered, once):
    """What the commands of `zoo/kills.py` read, and a `scene` to evaluate."""
    from zoo.kills import render_inputs  # It needs POSIX, which the other tests do not.

    def make(folder):
        render_inputs(folder)
        shutil.copytree(rendered.folder, folder / "scene", ignore=shutil.ignore_patterns("[345].png"))

    return once("tiny inputs", make)


@pytest.fixture
def photos(rendered, tmp_path):
    """A copy of the rendered views that a test may change."""
    return shutil.copytree(rendered.images, tmp_path / "photos")


@pytest.fixture(scope="session")
def image(rendered):
    return np.array(Image.open(rendered.paths[0]))


@pytest.fixture(scope="session")
def authors_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authors")
    return {v: write_authors_file(f"lanet_{v}", folder / f"PointModel_{v}.pth") for v in ("v0", "v1")}


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run `oma` in this process. Gives the exit code, stdout and stderr, pycolmap's own output included."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["oma", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("oma_features"), "handlers", [])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Call it to cut the Hub off and forget what came from it."""

    def cut():
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    monkeypatch.delenv("OMA_WEIGHTS", raising=False)
    return cut


@pytest.fixture
def serve():
    """Start a server on the loopback address for the test, and give its URL."""
    servers = []

    def start(handler):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
