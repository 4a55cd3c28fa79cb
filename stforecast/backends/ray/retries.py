"""How often a run is retried, in Tune and in Train. A retry resumes from the last checkpoint."""

from stforecast.backends.ray.nodes import detect_dead_nodes, list_node_ids

MAX_CRASH_RETRIES = 2
MAX_NODE_LOSS_RETRIES = 50  # ends a run that crashes its nodes itself


class RetryBudget:
    """One run's retries: `MAX_CRASH_RETRIES`, plus one for each node lost since its creation.

    Ray exempts only nodes that were drained first, which `ray up` does not do for Spot reclaims.
    Nodes are counted because errors cannot be classified: a lost node may surface as a dead
    worker process, or as another rank's connection error.
    """

    def __init__(self) -> None:
        self._initially_dead = list_node_ids(alive=False)

    def allows_retry(self, failure_count: int) -> bool:
        lost_count = len(detect_dead_nodes() - self._initially_dead)
        return failure_count <= MAX_CRASH_RETRIES + min(lost_count, MAX_NODE_LOSS_RETRIES)
