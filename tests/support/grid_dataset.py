"""A small simulated grid with weather and holidays, for the tests of grid models."""

import numpy as np
import pandas as pd

from tests.support import REPOSITORY, write_text
from tests.support.grids import format_slots, write_h5

TIMES = pd.date_range("2023-12-18", periods=28 * 24, freq="h")
SMALL_MODEL = {"units": 1, "width": 8}
CONFIG_DIRECTORY = REPOSITORY / "jobs" / "configs"


def write_grid_dataset(directory):
    """Write three channels on a sparse 3 x 4 grid, and return an ST-ResNet config for them.

    The temperature equals the step index, and is not reported at steps 100 to 103.
    """
    daily_profile = 1.2 + np.sin(np.arange(len(TIMES)) * np.pi / 12)[:, None, None, None]
    mean_flows = np.zeros((3, 3, 4))
    mean_flows[:, 1, 2] = 200, 100, 50
    flows = np.random.default_rng(0).poisson(daily_profile * mean_flows)
    weather_steps = np.r_[0:100, 104 : len(TIMES)]
    weather_slots = format_slots(TIMES[weather_steps])
    data = {
        "readings": write_h5(directory / "flows.h5", format_slots(TIMES), data=flows),
        "weather": write_h5(directory / "weather.h5", weather_slots, Temperature=weather_steps),
        "holidays": write_text(directory / "holidays.txt", "20231225\n20240101\n"),
    }
    model, training = {"kind": "stresnet"} | SMALL_MODEL, {"epochs": 4, "learning_rate": 0.01}
    return {"data": data, "model": model, "training": training, "horizon": 1, "output": directory}
