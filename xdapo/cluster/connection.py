"""Joins the Ray cluster at RAY_ADDRESS, or starts one that ends with this process."""

import logging
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from xdapo.cluster.node import LOOPBACK_ONLY, answers, split_address
from xdapo.errors import InputError, RunError, describe
from xdapo.resources.hardware import OWN_HEAD, usable_cores


@contextmanager
def connect(on_gpu: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if address := os.environ.get("RAY_ADDRESS"):
            _check_reachable(address)
        else:
            address = stack.enter_context(_own_head(on_gpu))
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address.startswith("127.0.0.1:"):
            os.environ.update(LOOPBACK_ONLY)
        import ray  # only now, since it reads its environment on import

        own_handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"cannot join Ray at {address}: {describe(error)}") from None
        finally:
            signal.signal(signal.SIGTERM, own_handler)
        stack.callback(ray.shutdown)
        yield


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    if address == "auto":
        return
    try:
        head = split_address(address)
    except ValueError:
        raise InputError(
            f"RAY_ADDRESS is {address!r}: it must be the head's HOST:PORT or auto, and the "
            "launcher must run on one of the cluster's nodes"
        ) from None
    if not answers(head, within_s=3):
        raise InputError(f"nothing answers at RAY_ADDRESS={address}")


@contextmanager
def _own_head(on_gpu: bool) -> Iterator[str]:
    gpus = torch.cuda.device_count() if on_gpu else 0
    options = ["--head", f"--num-cpus={usable_cores()}", f"--num-gpus={gpus}"]
    if at := os.environ.get(OWN_HEAD):
        options.append(f"--at={at}")
    else:  # Ray admits only those who know its token, and no other machine needs this one
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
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
