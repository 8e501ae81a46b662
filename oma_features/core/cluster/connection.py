"""Joining a Ray cluster, and leaving this process as it was."""

import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from unittest.mock import patch

from oma_features.core.cluster.host import private_ray
from oma_features.core.errors import ClusterError

CONNECT_S = 5


@contextmanager
def connected(address: str, cores: int, gpus: int) -> Iterator[None]:
    """`cores` and `gpus` are those of a `local` cluster. A Ray that the caller has started is used, and stays."""
    if address not in ("local", "auto") and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise ClusterError(f"{address!r} is no cluster: give local, auto, or the HOST:PORT that `ray start` printed")
    if not (find_spec("ray") and find_spec("psutil")):
        raise ClusterError("A cluster needs Ray: pip install 'oma_features[cluster]'")
    with quiet_guest():
        import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            where, token = stack.enter_context(private_ray([(cores, gpus)])) if address == "local" else (address, None)
            stack.callback(reread_token)
            stack.callback(ray.shutdown)
            join(where, token)
        elif address not in ("local", "auto", joined := ray.get_runtime_context().gcs_address):
            raise ClusterError(f"This process has joined the Ray at {joined}: give that, or call ray.shutdown() first")
        yield


def join(address: str, token: str | None = None) -> None:
    import ray
    from ray._private import ray_constants, services

    try:
        if address != "auto":  # Ray would keep trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
    except (OSError, OverflowError) as error:
        raise ClusterError(f"Nothing answers at {address} ({error}): start it with `ray start --head`") from error
    if not services.find_node_ids():
        raise ClusterError(f"This machine is in no Ray cluster: join it with `ray start --address {address}`")
    # The first is as in `host.py`. The last would copy the working folder to the cluster.
    constants = {"ENABLE_RAY_CLUSTER": False, "NUM_REDIS_GET_RETRIES": 1, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    mute = patch("ray._private.worker.listen_error_messages")  # It prints to stdout, which is for results.
    with quiet_guest(), mute, patch.multiple(ray_constants, **constants):  # type: ignore[call-overload]
        os.environ.update({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {})
        os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(CONNECT_S))  # For a port that is not Ray's.
        reread_token()
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise ClusterError(f"Cannot join the Ray cluster at {address}: {cause}") from error


def reread_token() -> None:
    """Ray reads it from the environment only once in a process."""
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def quiet_guest() -> Iterator[None]:
    """Undo what Ray does to the environment, to uncaught errors and to SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with patch.dict(os.environ), patch.object(sys, "excepthook", sys.excepthook):
            yield
    finally:
        with suppress(ValueError, TypeError):  # Only the main thread may, and only for a handler of Python's.
            signal.signal(signal.SIGTERM, handler)
