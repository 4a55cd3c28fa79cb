"""Runs a task on a given node, and detects the nodes that a cluster has lost."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

RESPONSE_TIMEOUT_SECONDS = 180


def submit_to_node(node_id: str, function: Callable[[], Any], **options: Any) -> ray.ObjectRef:
    """Run `function` on that node, even if it is busy, in a process that exits afterwards."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(lambda: function())
    return task.options(scheduling_strategy=strategy, **options).remote()


def list_node_ids(*, alive: bool) -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"] == alive}


def detect_dead_nodes() -> set[str]:
    """Return the ids of dead nodes, including those that Ray's health check has yet to find."""
    # A task for an unreachable node stays pending until Ray marks that node as dead.
    pings = [submit_to_node(node_id, lambda: None) for node_id in list_node_ids(alive=True)]
    ray.wait(pings, num_returns=len(pings), timeout=RESPONSE_TIMEOUT_SECONDS)
    return list_node_ids(alive=False)
