"""The interface of a tracker, and the state of a run that it receives."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class RunState:
    """All that the result tables hold about one run so far.

    Attributes:
        name: The config's name.
        label: Tells the run from the others of its job, as in the log.
        status: running, finished, diverged, stopped or failed.
        parameters: The settings, by dotted key, without credentials.
        epochs: The values of each curve, by epoch number in ascending order.
        scores: The final metrics, such as `scores/test_mae`. Empty until the run is scored.
    """

    run_id: str
    name: str
    label: str
    status: str
    parameters: dict[str, Any]
    epochs: dict[int, dict[str, float]]
    scores: dict[str, float]


class Tracker(Protocol):
    """A destination of curves. One thread calls it, so it may block, and raise any exception.

    Attributes:
        key: Its setting, for messages.
    """

    key: str

    def update_run(self, state: RunState) -> None:
        """Add what the destination lacks of `state`. Repeating a call must add nothing."""

    def describe_error(self, error: Exception) -> str:
        """Return the cause of an error of `update_run`, without credentials."""
