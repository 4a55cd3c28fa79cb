"""The default model's accuracy from five minutes to a month ahead, with one set of defaults.

    python -m benchmarks.horizons DATA_DIRECTORY OUTPUT [TASK ...] [--seeds 0,1,2]

prints one JSON line for each task and seed. `--export` instead writes each backtest's windows to
OUTPUT, for peers/chronos2.py. CONTRIBUTING.md lists the files of DATA_DIRECTORY.
"""

import json
import time
import timeit
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor

import stforecast
from stforecast.backtesting.forecasts import forecast_window
from stforecast.config import load_config
from stforecast.data.splits import split_panel
from stforecast.datasets import get_dataset
from stforecast.evaluation.evaluator import Evaluator, Prediction
from stforecast.evaluation.levels import get_interval_quantiles, interpolate_quantiles
from stforecast.ingest import read_data
from stforecast.runtime.process import Runtime

MADRID = {"dataset": "madrid", "readings": "m-dense/m_dense.npz"}
PARIS = {"readings": "exports/paris_*.csv", "target": "débit horaire"}
TAXIS = get_dataset("taxinyc").protocol["data"]  # without its split: a backtest derives its own
TAXIS = TAXIS | {"readings": "taxi-nyc/NYC1*.h5", "holidays": None, "target": "inflow"}
MONTEVIDEO = {"readings": "montevideo-bus/boardings.parquet", "columns": {"location": "stop"}}
PEMS08 = {"dataset": "pems08", "readings": "pems08/PEMS08_flow.npz", "channels": "flow"}
PEMS08 |= {"graph": "pems08/PEMS08.csv", "graph_values": None}
LOS_LOOP = {"readings": "los-loop/los_speed.csv", "graph": "los-loop/adj_mx.pkl"}
LOS_LOOP |= {"start": "2012-03-01", "interval": "5min"}
SUBWAY = {"dataset": "beijing-subway", "readings": "bj-metro/flows.parquet", "graph": None}
JAM_SPEED = 40  # mph


def define_backtest(data: dict, horizon: int, windows: int, stride: int | None = None) -> dict:
    return {"data": data, "horizon": horizon, "backtest": {"windows": windows, "stride": stride}}


TASKS = {
    "madrid-short": define_backtest(MADRID, 48, 20),
    "madrid-medium": define_backtest(MADRID, 480, 4),
    "madrid-long": define_backtest(MADRID, 720, 3),
    "holidays-short": define_backtest(MADRID | {"holidays": "ES-MD"}, 48, 20),
    "holidays-medium": define_backtest(MADRID | {"holidays": "ES-MD"}, 480, 4),
    "holidays-long": define_backtest(MADRID | {"holidays": "ES-MD"}, 720, 3),
    "paris-day": define_backtest(PARIS, 24, 84),
    "paris-week": define_backtest(PARIS, 168, 12),
    "taxis-day": define_backtest(TAXIS, 24, 7, stride=96),
    "taxis-week": define_backtest(TAXIS, 168, 4),
    "montevideo-day": define_backtest(MONTEVIDEO, 24, 7),
    "montevideo-week": define_backtest(MONTEVIDEO, 168, 1),
    "pems08": {"data": PEMS08},
    "los-loop": {"data": LOS_LOOP},
    "subway": {"data": SUBWAY},
}


def export_windows(config: dict[str, Any], path: Path) -> None:
    settings = load_config(config)
    panel, windows = read_data(settings.data).panel, config["backtest"]
    (channel,) = settings.data.get_target_indices(panel.channels)
    offsets = (windows["stride"] or settings.horizon) * np.arange(windows["windows"])[::-1]
    series = np.where(panel.observed, panel.values, np.nan)[..., channel]
    starts = len(panel) - settings.horizon - offsets
    np.savez(path, series=series, starts=starts, horizon=settings.horizon)


def measure_conditional_coverage(config: dict[str, Any], run_id: str) -> dict[str, float]:
    """Return the test coverage of 90% intervals by the target's hour, and after a slow reading."""
    settings, bundle = load_config(config), stforecast.load(config["output"], run_id).bundle
    panel, task = read_data(settings.data).panel, bundle.task
    origins = split_panel(panel, settings.split, task.horizon, task.targets)[2].origins

    def flag_covered(prediction: Prediction, target: Tensor) -> Tensor:
        offsets = bundle.primary.compute_offsets(prediction)
        lower, upper = prediction.value + interpolate_quantiles(offsets, get_interval_quantiles())
        return 100.0 * ((lower <= target) & (target <= upper)) + 0 * target

    evaluator = Evaluator(bundle.primary.model, panel, Runtime(torch.device("cpu")))
    shape = (task.horizon, task.locations, 1)
    covered = evaluator.map_predictions(origins, shape, flag_covered).numpy()[..., 0]
    steps = origins[:, None] + np.arange(1, task.horizon + 1)
    hours = panel.timeline.get_timestamps(steps.ravel()).hour.to_numpy().reshape(steps.shape)
    by_hour = [float(np.nanmean(covered[hours == hour], dtype=float)) for hour in np.unique(hours)]
    is_slow = panel.values[origins, :, 0] < JAM_SPEED
    below = float(np.nanmean(covered.swapaxes(1, 2)[is_slow], dtype=float))
    return {"lowest hour": min(by_hour), "highest hour": max(by_hour), "origin below 40": below}


def measure_forecast_time(config: dict[str, Any], run_id: str) -> float:
    """Return the median CPU seconds from readings in memory to the last window's rows."""
    settings, bundle = load_config(config), stforecast.load(config["output"], run_id).bundle
    data = read_data(settings.data)
    origin = len(data.panel) - settings.horizon - 1
    timer = timeit.Timer(
        lambda: forecast_window(bundle, data, origin, settings.faults), timer=time.process_time
    )
    return float(np.median(timer.repeat(5, 1)))


def score_task(config: dict[str, Any]) -> dict[str, Any]:
    start_time = time.perf_counter()
    result = (stforecast.backtest if "backtest" in config else stforecast.train)(config)
    scores = result.get("test", result)
    row = {key: scores[key] for key in ("mae", "rmse", "crps", "coverage", "count")}
    row["seconds"] = time.perf_counter() - start_time
    if "backtest" in config:
        row["forecast seconds"] = measure_forecast_time(config, result["run"])
        return row | {
            "weekly_median": result["baselines"]["weekly_median"]["mae"],
            **result["sources"],
        }
    return row | measure_conditional_coverage(config, result["run"])


def run_tasks(
    directory: Path,
    output: Path,
    names: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: str = "0,1,2",
    export: bool = False,
) -> None:
    for name in names or TASKS:
        data = TASKS[name]["data"]
        paths = {key: str(directory / data[key]) for key in ("readings", "graph") if data.get(key)}
        config = TASKS[name] | {"name": name, "output": str(output), "data": data | paths}
        config["faults"] = {"enabled": True}  # the default, which a data set's protocol disables
        if export and "backtest" in config:
            export_windows(config, output / f"{name}.npz")
        for seed in () if export else map(int, seeds.split(",")):
            row = score_task(config | {"training": {"seed": seed}})
            print(json.dumps({"task": name, "seed": seed} | row), flush=True)


if __name__ == "__main__":
    typer.run(run_tasks)
