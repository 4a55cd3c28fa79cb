"""Chronos-2's scores on the windows that `benchmarks.horizons` exports. Needs chronos-forecasting.

python benchmarks/peers/chronos2.py WINDOWS.npz [CONTEXT_STEPS] [joint|separate]
"""

import json
import sys
import time

import numpy as np
import torch
from chronos import Chronos2Pipeline

LEVELS = np.arange(1, 10) / 10


def score_windows(path: str, context_steps: int = 2048, mode: str = "joint") -> dict:
    """Forecast each window from the readings before it. `joint` lets series attend to others."""
    with np.load(path) as file:
        series, starts, horizon = file["series"], file["starts"], int(file["horizon"])
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    forecasts, start_time, start_cpu = [], time.perf_counter(), time.process_time()
    for start in starts:
        context = torch.from_numpy(series[max(0, start - context_steps) : start].T.copy())
        quantiles, _ = pipeline.predict_quantiles(
            context[:, None],
            horizon,
            LEVELS.tolist(),
            cross_learning=mode == "joint",
            batch_size=100,
        )
        forecasts.append(torch.cat(quantiles).clamp(min=0).numpy())  # counts are not negative
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu
    truth = np.stack([series[start : start + horizon].T for start in starts])
    is_observed = ~np.isnan(truth)
    residuals = (truth[..., None] - np.stack(forecasts))[is_observed].astype(float)
    pinball = np.maximum(LEVELS * residuals, (LEVELS - 1) * residuals)
    return {
        "mae": np.abs(residuals[:, 4]).mean(),
        "crps": 2 * pinball.mean() / np.abs(truth[is_observed]).mean(dtype=float),
        "count": len(residuals),
        "seconds_per_window": seconds / len(starts),
        "cpu_seconds_per_window": cpu_seconds / len(starts),
    }


if __name__ == "__main__":
    context = int(sys.argv[2]) if sys.argv[2:] else 2048
    print(json.dumps(score_windows(sys.argv[1], context, *sys.argv[3:])))
