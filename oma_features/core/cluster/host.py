"""A private Ray on this machine: on loopback, behind a token, and with no contact to the outside.

It lives in a process of its own, which clears everything away once its input closes, as it does if we are killed.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from unittest.mock import patch

from oma_features.core.errors import ClusterError

ENDING_S = 30  # A process that is stuck in a driver cannot be killed.
PRIVATE = {
    # Ray's default for laptops. Otherwise it listens everywhere, and finds its address by a route to a public server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def private_ray(nodes: Sequence[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """Start a node for each count of cores and GPUs. Yields the address and the token."""
    token = secrets.token_hex(32)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(
        [sys.executable, "-m", __name__, json.dumps(nodes)],
        env=inherited | PRIVATE | {"RAY_AUTH_TOKEN": token, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C is for us alone.
    ) as host:
        assert host.stdout is not None
        try:
            said = json.loads(host.stdout.readline() or "{}")
            if "address" not in said:
                raise ClusterError(f"Ray did not start ({said.get('error', 'it crashed')}): leave out --cluster")
            yield said["address"], token
        finally:
            host.communicate("\n")  # A process forked from ours would keep the pipe open.


def serve(nodes: list[list[int]], folder: str) -> None:
    os.environ.update(RAY_TMPDIR=folder, TMPDIR=folder)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    # Even with no dashboard and no statistics, this server asks the clouds' metadata addresses where it runs.
    with patch.object(Node, "start_api_server"):
        for cores, gpus in nodes:
            cluster.add_node(
                num_cpus=cores,
                num_gpus=gpus,
                resources={"TPU": 0},  # A TPU that Ray finds is looked up at such an address too.
                object_store_memory=2**29,
                no_monitor=True,
                include_log_monitor=False,
            )
    print(json.dumps({"address": cluster.address}), flush=True)
    sys.stdin.readline()


def end_offspring() -> None:
    """Kill all that this process has started, at any remove, and return once it is gone.

    A kill takes a while, and until then its victim may start another. An orphan is known by our session.
    """
    import psutil

    me, known, deadline = psutil.Process(), set(), time.monotonic() + ENDING_S
    while time.monotonic() < deadline:
        known.update(me.children(recursive=True))
        living = False
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # The number 0, which macOS lists, would stand for this process.
                ours = process in known or (os.name == "posix" and process.pid and os.getsid(process.pid) == me.pid)
                if ours and process != me and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    living = True
        if not living:
            psutil.wait_procs(me.children())
            return
        time.sleep(0.01)


def main() -> None:
    # Ray's sockets lie in it, and their paths may have only a hundred characters.
    parent = "/tmp" if os.name == "posix" else None
    with tempfile.TemporaryDirectory(prefix="oma-ray-", dir=parent, ignore_cleanup_errors=True) as folder:
        try:
            serve(json.loads(sys.argv[1]), folder)
        except Exception as error:
            print(json.dumps({"error": str(error)}), flush=True)
        finally:
            end_offspring()


if __name__ == "__main__":
    main()
