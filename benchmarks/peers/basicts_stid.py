"""Print the training samples per second of BasicTS's STID, in its own runner, over whole epochs.

Both networks have the paper's size: three layers, four embeddings of 32, batch 32.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from basicts import BasicTSLauncher
from basicts.configs import BasicTSForecastingConfig
from basicts.models.STID import STID, STIDConfig
from basicts.runners.callback import BasicTSCallback

WINDOW_STEPS, STEPS_PER_DAY, EPOCHS = 12, 288, 3
EPOCH_SECONDS: list[float] = []


class EpochTimer(BasicTSCallback):
    def on_epoch_start(self, *_: Any, **__: Any) -> None:
        self.start_time = time.perf_counter()
        EPOCH_SECONDS.append(0)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        EPOCH_SECONDS[-1] = time.perf_counter() - self.start_time


os.chdir(Path(sys.argv[1]).parent)
readings = np.load(sys.argv[1])["readings"]
steps = np.arange(len(readings))
timestamps = np.c_[steps % STEPS_PER_DAY / STEPS_PER_DAY, steps // STEPS_PER_DAY % 7 / 7].astype(
    np.float32
)
training_steps = int(0.6 * len(readings))
(directory := Path("datasets/panel")).mkdir(parents=True)
for mode, span in {
    "train": slice(training_steps),
    "val": slice(-50, None),
    "test": slice(-50, None),
}.items():
    np.save(directory / f"{mode}_data.npy", readings[span])
    np.save(directory / f"{mode}_timestamps.npy", timestamps[span])

model_config = STIDConfig(
    input_len=WINDOW_STEPS,
    output_len=WINDOW_STEPS,
    num_features=readings.shape[1],
    num_layers=3,
    if_time_in_day=True,
    if_day_in_week=True,
    num_time_in_day=STEPS_PER_DAY,
)
BasicTSLauncher.launch_training(
    BasicTSForecastingConfig(
        model=STID,
        model_config=model_config,
        dataset_name="panel",
        input_len=WINDOW_STEPS,
        output_len=WINDOW_STEPS,
        use_timestamps=True,
        batch_size=32,
        num_epochs=EPOCHS,
        null_val=0.0,
        rescale=True,
        callbacks=[EpochTimer()],
    )
)
print((training_steps - 2 * WINDOW_STEPS + 1) / np.mean(EPOCH_SECONDS[1:]))
