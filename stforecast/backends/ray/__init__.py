"""Runs on Ray: Tune schedules them on a cluster, and Train gives one run several workers."""

import os

# Ray reads some of these as it is imported.
_ENVIRONMENT_DEFAULTS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # no banner that names Ray's temporary result directory
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",  # lines that differ only in their numbers are not duplicates
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # every epoch is checkpointed
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # results are stored in the tables
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # an interrupted study must not appear finished
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial's last report has no metric
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # sic; resources are checked beforehand
}
for _name, _value in _ENVIRONMENT_DEFAULTS.items():
    os.environ.setdefault(_name, _value)
