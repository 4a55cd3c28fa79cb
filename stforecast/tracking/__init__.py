"""Copies of the runs' curves and scores in TensorBoard and MLflow, updated while a job runs."""

from stforecast.tracking.mirror import track_runs
from stforecast.tracking.settings import TrackingSettings

__all__ = ["TrackingSettings", "track_runs"]
