"""Joins the cluster that the job was submitted to, or else starts a private Ray."""

import logging
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray
import torch

from stforecast.backends import get_cluster_address
from stforecast.backends.ray.private_api import (
    PLACEMENT_GROUP_CLEANER_LOGGER,
    patch_environment,
    patch_for_single_machine,
    resolve_head_address,
)
from stforecast.errors import UserError

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE_ENVIRONMENT = {
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # else Ray writes one into the user's home
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # Start-up would wait for these workers, which no run can use because their HOME is wrong.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}


@contextmanager
def connect_to_ray() -> Iterator[bool]:
    """Connect, and yield whether this Ray is private. An existing connection is left open."""
    if ray.is_initialized():
        yield False
        return
    address = get_cluster_address()
    with _join_cluster(address) if address else _start_private_ray():
        yield not address


def _join_cluster(address: str) -> AbstractContextManager:
    try:
        # Ray itself would retry an unreachable head for over ten minutes.
        head = urlsplit(address if "://" in address else f"//{resolve_head_address(address)}")
        socket.create_connection((head.hostname, head.port or 0), timeout=20).close()
        return ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address} ({error}). "
            "Use `ray job submit`, or unset RAY_ADDRESS to run on this machine."
        ) from error


@contextmanager
def _start_private_ray() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(prefix="stforecast-") as home,
        patch_environment(_PRIVATE_ENVIRONMENT),
        patch_for_single_machine(),
    ):
        # A head queries cloud metadata addresses unless its HOME has this file. So it gets a
        # temporary HOME, and its workers get the real one, which has the user's AWS settings.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        runtime_env = {
            "env_vars": {"HOME": str(Path.home())},
            # Without a dashboard the cleaner warns every second. A private Ray ends with its job.
            "worker_process_setup_hook": lambda: logging.getLogger(
                PLACEMENT_GROUP_CLEANER_LOGGER
            ).setLevel("ERROR"),
        }
        with patch_environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
            connection = ray.init(
                "local",
                include_dashboard=False,
                # device_count() includes GPUs whose driver is too old for this torch.
                num_gpus=torch.cuda.device_count() if torch.cuda.is_available() else 0,
                logging_level=logging.ERROR,
                object_store_memory=2**28,  # readings are memory-mapped, not passed through Ray
                runtime_env=runtime_env,
            )
        with connection:
            yield
