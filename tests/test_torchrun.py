"""`oma train` under the real torchrun, with two processes on the loopback address."""

import json
import os
import socket
import subprocess
import sys

import torch

import oma_features as oma
from tests.helpers import ROOT
from zoo.kills import RECIPE

# torchrun would listen on every address. It takes over a store that its process already serves on that port.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
addresses = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
run.main(["--nproc-per-node=2", *addresses, *sys.argv[1:]])
"""


def torchrun(folder, data, **environment):
    """Gives the finished process, and for each rank what its objective saw at each step."""
    arguments = "-m", "oma_features", "train", folder / "recipe.toml", "--data", data, "--out", folder / "out"
    environment |= {"NOTES": str(folder), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-c", TORCHRUN, *map(str, arguments), "--device=cpu", "--threads=1", "--json"]
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True, timeout=300)
    notes = [folder / f"{rank}.txt" for rank in (0, 1)]
    assert all(path.exists() for path in notes), done.stderr
    seen = [{note.pop("step"): note for note in map(json.loads, path.read_text().splitlines())} for path in notes]
    for path in notes:
        path.unlink()
    return done, *seen


def test_two_processes_train_one_model(rendered, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace('"keypoints"', '"tests.noting:Noting"'))
    broken, first, second = torchrun(tmp_path, rendered.images, FAIL_AT="5")
    assert broken.returncode
    assert "Error: The second process gives up" in broken.stderr
    assert list(second) == list(range(6))
    for step in range(5):
        assert first[step]["batch"] != second[step]["batch"]
        assert first[step]["weights"] == second[step]["weights"]
    assert [first[step]["weights"] == first[step + 1]["weights"] for step in range(3)] == [False, True, False]
    assert first[1]["ratio"] == second[1]["ratio"] == 2  # Of two gradients: 1 in one process, and 3 in the other.

    resumed, *again = torchrun(tmp_path, rendered.images)
    assert resumed.returncode == 0, resumed.stderr
    assert list(again[0]) == list(again[1]) == [4, 5, 6, 7]
    assert again[1][5] == second[5]
    assert again[0][7]["weights"] == again[1][7]["weights"]
    assert [entry["step"] for entry in json.loads(resumed.stdout)["history"]] == [0, 2, 4, 6, 8]
    assert resumed.stderr.count("Going on from step 4") == resumed.stderr.count("step 8, held_back") == 1
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "out/state.pt")["model"].values())
    assert oma.load(tmp_path / "out").family == "lanet"
