"""Joins the Ray cluster at RAY_ADDRESS, or starts one that ends with this process."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from xdapo.cluster.node import is_reachable, split_address
from xdapo.errors import InputError, RunError, format_error
from xdapo.resources.hardware import OWN_HEAD, usable_cores

_connected = threading.Lock()  # Ray allows a process one connection


@contextmanager
def connect(on_gpu: bool) -> Iterator[None]:
    """Connects this process to Ray for the length of the block."""
    import ray  # a run on one device never imports it
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized() or not _connected.acquire(blocking=False):
        raise InputError(
            "this process is connected to Ray already. Let its other run end, or call "
            "ray.shutdown() first; RAY_ADDRESS names a cluster to join"
        )
    with ExitStack() as stack:
        stack.callback(_connected.release)
        if address := os.environ.get("RAY_ADDRESS"):
            _check_reachable(address)
        else:
            if not os.environ.get(OWN_HEAD) and "RAY_AUTH_TOKEN" not in os.environ:
                # Ray admits only those who know its token, and no other machine needs this one.
                os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
                stack.callback(os.environ.pop, "RAY_AUTH_TOKEN", None)
            address = stack.enter_context(_own_head(on_gpu))
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address.startswith("127.0.0.1:"):
            # What LOOPBACK_ONLY sets for a node. Ray read that on import, perhaps long ago.
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        AuthenticationTokenLoader.instance().reset_cache()  # it may hold an earlier cluster's
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"cannot join Ray at {address}: {format_error(error)}") from None
        finally:
            if signal.getsignal(signal.SIGTERM) != sigterm_handler:  # only on the main thread
                signal.signal(signal.SIGTERM, sigterm_handler)
        yield


def _check_reachable(address: str) -> None:
    """Refuses an address at which nothing answers, which Ray would try for many minutes."""
    if address == "auto":
        return
    try:
        head = split_address(address)
    except ValueError:
        raise InputError(
            f"RAY_ADDRESS is {address!r}: it must be the head's HOST:PORT or auto, and the "
            "launcher must run on one of the cluster's nodes"
        ) from None
    if not is_reachable(head, within_s=3):
        raise InputError(f"nothing answers at RAY_ADDRESS={address}")


@contextmanager
def _own_head(on_gpu: bool) -> Iterator[str]:
    """Starts a Ray head for the length of the block, and yields its address."""
    gpus = torch.cuda.device_count() if on_gpu else 0
    options = ["--head", f"--num-cpus={usable_cores()}", f"--num-gpus={gpus}"]
    if at := os.environ.get(OWN_HEAD):
        options.append(f"--at={at}")
    # In a session of its own, so that Ctrl-C reaches only the launcher, which still has to save.
    with subprocess.Popen(
        [sys.executable, "-m", "xdapo.cluster.node", *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as node:
        assert node.stdout
        if not (address := node.stdout.readline().strip()):
            raise RunError("Ray did not start; its last words are above")
        yield address
