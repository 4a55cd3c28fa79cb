"""A simulated city that exports one file a day, across the end of daylight saving time."""

import numpy as np
import pandas as pd

import stforecast
from stforecast.storage.schemas import SCHEMAS

DAYS = pd.date_range("2024-10-08", periods=40, tz="Europe/Paris")  # day 19 has 25 hours
FIRST_DAY = 16  # the index in DAYS of the first night's latest export


class City:
    """Writes the exports before FIRST_DAY, and runs nightly commands. A day indexes DAYS."""

    def __init__(self, directory, output):
        self.export_directory, self.output = directory / "exports", str(output)
        self.export_directory.mkdir()
        self.config = {
            "name": "city",
            "output": self.output,
            "data": {"readings": f"{self.export_directory}/*.csv", "timezone": "Europe/Paris"},
            "horizon": 3,
            "model": {
                "kind": "mixer",
                "width": 16,
                "layers": 1,
                "history": 6,
                "days": 7,
                "weeks": 1,
            },
            "training": {"epochs": 2, "learning_rate": 0.01, "precision": "float32"},
        }
        for day in range(FIRST_DAY):
            self.write_export(day)

    def disable_decoder_and_refit(self):
        """Reduce the training time of a test that runs many nights."""
        self.config["model"]["decoder_after"] = None
        self.config["training"]["refit"] = 0

    def generate_rows(self, day, sensors="abcde"):
        times = pd.date_range(DAYS[day], DAYS[day + 1], freq="h", inclusive="left")
        random = np.random.default_rng(day)
        daily_cycle = 300 + 200 * np.sin(times.hour.to_numpy() * np.pi / 12)
        counts = {id_: random.poisson(daily_cycle * random.uniform(0.7, 1.3)) for id_ in sensors}
        wide = pd.DataFrame(counts, times.tz_localize(None)).rename_axis(
            index="time", columns="sensor"
        )
        return wide.stack().rename("flow").reset_index()

    def get_export_path(self, day):
        return self.export_directory / f"{DAYS[day]:%F}.csv"

    def write_export(self, day, rows=None):
        rows = self.generate_rows(day) if rows is None else rows
        rows.to_csv(self.get_export_path(day), index=False)

    def format_as_of(self, day):
        """Return the override that sets the clock to 02:30 after `day`."""
        return f"nightly.as_of={DAYS[day + 1]:%F}T02:30"

    def run_night(self, day, *overrides, export=True):
        if export and not self.get_export_path(day).exists():
            self.write_export(day)
        return stforecast.nightly(self.config, self.format_as_of(day), *overrides)

    def get_status(self, day):
        return stforecast.status(self.config, self.format_as_of(day))

    def read_table(self, name):
        return stforecast.results(self.output, name).to_pandas()

    def dump_tables(self):
        """Return every table as CSV, without the columns that depend on the wall clock."""
        time_columns = ["seconds", "updated", "decided"]
        return {
            name: self.read_table(name).drop(columns=time_columns, errors="ignore").to_csv()
            for name in SCHEMAS
        }
