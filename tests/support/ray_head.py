"""A Ray head on loopback, to which tests add nodes."""

from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster

FAST_HEALTH_CHECK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@contextmanager
def start_head(**options):
    """Yield a cluster whose head has no CPUs to train on, as in ray_cluster.yaml."""
    cluster = Cluster(shutdown_at_exit=False)
    try:
        options = {"include_dashboard": False, "_system_config": FAST_HEALTH_CHECK} | options
        cluster.add_node(num_cpus=0, **options)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
