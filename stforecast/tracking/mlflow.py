"""MLflow: one experiment for each config name, and one MLflow run for each run id."""

import json
import os
import re
import time
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from stforecast.tracking.base import RunState

# MLflow reads these from the environment only, and the first one when it is imported.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",  # it would reset the handlers of all loggers
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a repeated request could create a run twice
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, Run, RunTag  # noqa: E402

RUN_ID_TAG, STATUS_TAG = "stforecast.run", "stforecast.status"
EPOCH_METRIC = "epoch"
EPOCHS_PER_REQUEST = 100  # MLflow accepts 1,000 metrics in a request
STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


class MlflowTracker:
    """Logs to the server or database at `uri`, which it first contacts in `update_run`."""

    key = "tracking.mlflow"

    def __init__(self, uri: str) -> None:
        self._uri = uri

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient(self._uri)

    def update_run(self, state: RunState) -> None:
        client, run = self._client, self._get_or_create_run(state)
        run_id, stored, timestamp = run.info.run_id, run.data, int(1000 * time.time())

        def list_metrics(step: int, values: dict[str, float]) -> list[Metric]:
            return [Metric(key, value, timestamp, step) for key, value in values.items()]

        epochs = [
            list_metrics(epoch, values | {EPOCH_METRIC: epoch})
            for epoch, values in state.epochs.items()
            if epoch > stored.metrics.get(EPOCH_METRIC, 0)
        ]
        for start in range(0, len(epochs), EPOCHS_PER_REQUEST):
            batch = epochs[start : start + EPOCHS_PER_REQUEST]
            client.log_batch(run_id, [metric for metrics in batch for metric in metrics])
        if (
            stored.tags.get(STATUS_TAG) == state.status
            and run.info.status == STATUSES[state.status]
        ):
            return
        scores = {key: value for key, value in state.scores.items() if key not in stored.metrics}
        parameters = [
            Param(key, _format_parameter(value))
            for key, value in state.parameters.items()
            if key not in stored.params  # MLflow's parameters are immutable
        ]
        metrics = list_metrics(max(state.epochs, default=0), scores)
        client.log_batch(run_id, metrics, parameters, [RunTag(STATUS_TAG, state.status)])
        if state.status == "running":
            client.update_run(run_id, STATUSES[state.status])
        else:
            client.set_terminated(run_id, STATUSES[state.status])

    def describe_error(self, error: Exception) -> str:
        message = " ".join(str(error).split())
        for secret in re.findall(r"(?<=://).*(?=@)|(?<=\?).+", self._uri):
            for text in filter(None, [secret, password := secret.partition(":")[2]]):
                message = message.replace(text, "***")
            message = message.replace(unquote(password), "***") if password else message
        return message

    def _get_or_create_run(self, state: RunState) -> Run:
        client = self._client
        experiment = client.get_experiment_by_name(state.name)
        id_ = experiment.experiment_id if experiment else client.create_experiment(state.name)
        runs = client.search_runs([id_], f"tags.`{RUN_ID_TAG}` = '{state.run_id}'", max_results=1)
        tags = {RUN_ID_TAG: state.run_id}
        return runs[0] if runs else client.create_run(id_, tags=tags, run_name=state.label)


def _format_parameter(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
