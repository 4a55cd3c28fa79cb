"""The only module that uses Ray's private names, or patches anything. Review it on each upgrade.

Tune and Train take seconds to import, so they are imported where they are used.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.services import canonicalize_bootstrap_address
from ray._private.state import available_resources_per_node

HEAD_NODE_RESOURCE = HEAD_NODE_RESOURCE_NAME
PLACEMENT_GROUP_CLEANER_LOGGER = (
    "ray.train.v2._internal.execution.controller.placement_group_cleaner"
)


def resolve_head_address(address: str) -> str | None:
    """Return the `host:port` that `ray.init(address)` connects to."""
    return canonicalize_bootstrap_address(address)


def list_available_resources() -> list[dict[str, float]]:
    """Return each node's unreserved resources."""
    return list(available_resources_per_node().values())


def import_torch_backend() -> Any:
    """Return the class with which Train creates and destroys torch's process group."""
    from ray.train.torch.config import _TorchBackend

    return _TorchBackend


def patch_environment(variables: Mapping[str, str]) -> AbstractContextManager[Any]:
    """Set environment variables. On exit, restore the whole environment."""
    return mock.patch.dict(os.environ, variables)


@contextmanager
def patch_for_single_machine() -> Iterator[None]:
    """Make a head that starts in this block bind to loopback, and start no autoscaler."""
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # set when Ray is imported
        mock.patch.object(Node, "start_monitor"),  # the autoscaler is slow to start and to stop
    ):
        yield


def patch_trial_retries(allows_retry: Callable[[str, int], bool]) -> AbstractContextManager[Any]:
    """Let `allows_retry(trial_id, failure_count)` decide whether Tune retries a failed trial.

    Tune's only setting is a fixed max_failures, and it calls no hook before it decides.
    """
    from ray.tune.experiment import Trial

    return mock.patch.object(
        Trial, "should_recover", lambda trial: allows_retry(trial.trial_id, trial.num_failures)
    )
