"""Write the fixture of the imported stforecast release, from simulated data.

    PYTHONPATH=RELEASE_SOURCE python tests/compatibility/write_fixture.py FIXTURE_DIRECTORY

Stored configs contain absolute paths, so the script creates /data and /results and then moves them
into FIXTURE_DIRECTORY. Neither may exist; run it in a container. The studies start a local Ray.
"""

import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import yaml

import stforecast

DATA_DIRECTORY, OUTPUT_DIRECTORY = Path("/data"), Path("/results")
CHECKPOINT_EPOCH = 2
SENSOR_DATA = {
    "readings": "readings.csv",
    "graph": "graph.csv",
    "holidays": "holidays.txt",
    "timezone": "Europe/Berlin",
}
MIXER = {"kind": "mixer", "history": 4, "days": 2, "weeks": 1, "width": 8, "layers": 1, "hubs": 2}
DSTGCN = {"kind": "dstgcn", "history": 3, "width": 8, "heads": 2, "node2vec": {"dimensions": 4}}
STID = {"kind": "stid", "history": 4, "width": 2, "layers": 1}
MODELS = {
    "mixer": MIXER,
    "dstgcn_dense": DSTGCN | {"form": "dense"},
    "dstgcn_sparse": DSTGCN | {"form": "sparse", "nearest": 2, "layers": 2},
    "stresnet": {"kind": "stresnet", "width": 4, "units": 1},
    "stid": STID,
    "var": {"kind": "var", "history": 3},
    "svr": {"kind": "svr", "history": 3},
    **{kind: {"kind": kind} for kind in ("last_value", "last_week", "historical_average")},
}
STUDIES = {
    "study": {"seeds": 1, "variants": {"wide": {"model.width": 4}}},
    "search": {
        "seeds": 1,
        "search": {"training.learning_rate": {"low": 0.001, "high": 0.05, "log": True}},
        "trials": 3,
        "min_epochs": 1,
    },
}
# readings.csv ends with 21 January, so the last night is refused.
NIGHT_TIMES = ("2024-01-21T00:00", "2024-01-22T00:00", "2024-01-24T00:00")


def write_simulated_data():
    """Hourly counts: a daily cycle times an autoregressive factor, with 2% missing readings."""
    generator = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=23 * 24, freq="h", name="time")
    factors = pd.DataFrame(generator.normal(size=(len(times), 4))).ewm(alpha=0.05).mean()
    cycle = 200 + 120 * np.sin(np.arange(len(times)) * np.pi / 12)
    counts = generator.poisson(cycle[:, None] * np.exp(factors.to_numpy()) * [1, 1.5, 2, 2.5])
    columns = pd.Index([f"sim-{index}" for index in range(4)], name="location")
    readings = pd.DataFrame(counts, times, columns).stack().rename("flow").reset_index()
    readings = readings[generator.random(len(readings)) > 0.02]
    is_initial = readings.time < "2024-01-22"
    readings[is_initial].to_csv(DATA_DIRECTORY / "readings.csv", index=False)
    readings[~is_initial].to_csv(DATA_DIRECTORY / "next_readings.csv", index=False)
    edges = "from,to,cost\nsim-0,sim-1,1\nsim-1,sim-2,2\nsim-2,sim-3,1\nsim-3,sim-0,9\n"
    (DATA_DIRECTORY / "graph.csv").write_text(edges)
    (DATA_DIRECTORY / "holidays.txt").write_text("2024-01-01\n2024-01-22\n")
    with h5py.File(DATA_DIRECTORY / "grid.h5", "w") as file:
        file["data"] = np.stack([counts, counts[:, ::-1]], 1).reshape(-1, 2, 2, 2).astype("int16")
        file["date"] = np.array(times.strftime("%Y%m%d%H").tolist(), "S10")


def write_config(name, model, **sections):
    config = {
        "name": f"simulated-{name}",
        "output": str(OUTPUT_DIRECTORY),
        "data": {"readings": "grid.h5"} if model["kind"] == "stresnet" else SENSOR_DATA,
        "horizon": 1 if model["kind"] == "stresnet" else 2,
        "model": model,
        "training": {"epochs": 4, "batch_size": 16, "learning_rate": 0.01, "precision": "float32"},
        "resources": {"device": "cpu", "cpus": 1},
    }
    path = DATA_DIRECTORY / f"{name}.yaml"
    path.write_text(yaml.safe_dump(config | sections, sort_keys=False))
    return path


def record_checkpoints():
    """Return a mapping, filled during training, of each run id to its checkpoint of each epoch."""
    checkpoints = {}

    def record_rename(event, arguments):
        if event == "os.rename" and Path(arguments[1]).parent.name == "checkpoints":
            source, destination = map(Path, arguments[:2])
            checkpoints.setdefault(destination.stem, []).append(source.read_bytes())

    sys.addaudithook(record_rename)
    return checkpoints


def write_fixture(fixture_directory):
    for name in ("forecasts", "checkpoints"):
        (fixture_directory / name).mkdir(parents=True)
    DATA_DIRECTORY.mkdir()
    OUTPUT_DIRECTORY.mkdir()
    write_simulated_data()
    checkpoints = record_checkpoints()
    expected = {"checkpoint_epoch": CHECKPOINT_EPOCH, "runs": {}, "evaluations": {}}
    for name, model in MODELS.items():
        config = write_config(name, model)
        run_id = expected["runs"][name] = stforecast.train(config)["run"]
        stforecast.forecast(config, to=fixture_directory / "forecasts" / f"{name}.csv")
        if name in ("mixer", "dstgcn_dense"):
            path = fixture_directory / "checkpoints" / f"{name}.safetensors"
            path.write_bytes(checkpoints[run_id][CHECKPOINT_EPOCH - 1])
            expected["evaluations"][name] = stforecast.evaluate(config)
    # The cold night is undertrained, so that the warm night replaces its model.
    training = {"epochs": 1, "learning_rate": 0.002, "precision": "float32"}
    config = write_config("nightly", MIXER, training=training, nightly={"warm_share": 1})
    expected["nights"] = [stforecast.nightly(config, f"nightly.as_of={t}") for t in NIGHT_TIMES]
    expected["status"] = stforecast.status(config, f"nightly.as_of={NIGHT_TIMES[-1]}")
    for name, design in STUDIES.items():
        # On two cores this runs one trial at a time, so the search stops its second trial.
        expected[name] = stforecast.study(
            write_config(name, STID, study=design), "resources.cpus=2"
        )
    text = json.dumps(expected, indent=1, default=str)
    (fixture_directory / "expected.json").write_text(text + "\n")
    shutil.rmtree(OUTPUT_DIRECTORY / ".scratch")
    shutil.move(DATA_DIRECTORY, fixture_directory / "simulated_data")
    shutil.move(OUTPUT_DIRECTORY, fixture_directory / "output")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]).absolute())
