"""The `resources` section of a config."""

from datetime import timedelta
from typing import Literal

from pydantic import Field, PositiveInt

from stforecast.settings import Duration, Settings


class ResourceSettings(Settings):
    workers: PositiveInt = 1  # for each run
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpus: PositiveInt | None = None  # for each worker; default: an even share of all CPUs
    runs_per_gpu: PositiveInt = Field(8, le=64)  # at most; only runs with one worker share
    wait: Duration = timedelta(minutes=30)  # for a busy or growing cluster to have capacity
