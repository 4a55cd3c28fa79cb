"""Each command through the CLI, the Python API and a Ray job, on a directory and on S3."""

import compileall
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import stforecast
from benchmarks.inputs import Inputs
from benchmarks.measure import STFORECAST, Measurement, measure_command
from cluster.rehearse import OUTPUT, start_local_cluster
from stforecast.storage.tables import Row

INPUT_SIZES = {"small": (43, 18), "large": (610, 27)}  # sensors and days, as daily CSV files
INTERFACES = ("cli", "s3", "python", "job")  # s3 is the CLI on S3, and a job's output is on S3 too
SHORT_RUN = ["training.max_steps=20", "split={validation: 1d, test: 1d}"]
JOB_SCRIPTS = ("train", "nightly", "backtest", "benchmark")  # in jobs/
PLUGIN = "examples.my_model:MyModel"
# A Python caller imports once for many calls, so its time excludes the function's imports.
API_CALL_SCRIPT = """
import json, sys, time, stforecast
name, arguments, keywords = json.loads(sys.argv[1])
function = getattr(stforecast.api if name == "ingest" else stforecast, name)
start_time = time.perf_counter()
function(*arguments, **keywords)
print(time.perf_counter() - start_time)
"""


class Call(NamedTuple):
    command: str
    arguments: Sequence[str] = ()  # of both the command and the function
    options: dict[str, Any] | None = None  # the command's options, and the function's keywords
    function: str | None = None  # in the Python API, if its name is not the command's
    requires: Sequence[str] = ()  # the calls whose output it reads


def list_calls(config: list[str], output: str, day_count: int, directory: str) -> dict[str, Call]:
    """Return the calls by name, each after those that it requires. `directory` must be empty."""
    night = [*config, f"nightly.as_of=2024-01-{day_count + 1}T03:00"]
    two_models = [*config, "training.seed=3", "study.seeds=1"]
    quantiles = {"quantiles": [0.05, 0.5, 0.95], "to": f"{directory}/forecast.csv"}
    return {
        "help": Call("--help"),
        "models": Call("models", function="list_models"),
        "datasets": Call("datasets", function="list_datasets"),
        "init": Call("init", [directory]),
        "check-model": Call("check-model", [PLUGIN], function="check_model"),
        "ingest": Call("ingest", config),
        "train": Call("train", config),
        "forecast": Call("forecast", config, requires=["train"]),
        "quantiles": Call("forecast", config, quantiles, requires=["train"]),
        "evaluate": Call("evaluate", config, requires=["train"]),
        "backtest": Call("backtest", [*config, "backtest.windows=12"]),
        "study": Call("study", [*config, "training.seed=1", "study.seeds=2"]),
        "benchmark": Call("benchmark", two_models, {"models": "mixer,stid"}),
        "nightly": Call("nightly", night),
        "status": Call("status", night, requires=["nightly"]),
        "promote": Call("promote", night, requires=["train", "nightly"]),
        "rollback": Call("rollback", night, requires=["train", "nightly", "promote"]),
        "results": Call("results", [output], requires=["train"]),
        "paper": Call("results", [output], {"format": "latex"}, "compare", ["train"]),
        "report": Call("report", [output], requires=["train"]),
    }


COMMANDS = tuple(list_calls([], "", 0, ""))


def measure_interfaces(inputs: Inputs) -> Iterator[Row]:
    """Time each command on simulated daily CSV files. Each run has 20 optimizer steps."""
    directory, interfaces = inputs.temporary_directory, inputs.interfaces or INTERFACES
    sizes, selected = inputs.sizes or [*INPUT_SIZES], inputs.commands or COMMANDS
    with prepare_environment(needs_cluster=bool({"s3", "job"} & set(interfaces))):
        for size, interface in ((x, y) for x in sizes for y in interfaces):
            sensor_count, day_count = INPUT_SIZES[size]
            output = f"{OUTPUT if interface in ('s3', 'job') else directory}/{size}-{interface}"
            city = inputs.prepare_city(sensor_count, day_count, "daily-csv")
            config = [*city, *SHORT_RUN, f"output={output}"]
            calls = list_calls(config, output, day_count, tempfile.mkdtemp(dir=directory))
            required = {other for name in selected for other in calls[name].requires}
            for name, call in calls.items():
                # Each call starts with an empty cache, but a job uses its cluster's cache.
                os.environ["STFORECAST_CACHE"] = tempfile.mkdtemp(dir=directory)
                uses_output = output in call.arguments or config[-1] in call.arguments
                is_repeated = not uses_output and (size != sizes[0] or interface == "s3")
                is_applicable = not is_repeated and (name != "help" or interface == "cli")
                if name in selected and is_applicable:
                    row: Row = {"input": size, "interface": interface, "command": name}
                    yield row | measure_call(interface, call).to_row()
                elif name in required:
                    measure_call("cli", call)


@contextmanager
def prepare_environment(needs_cluster: bool) -> Iterator[None]:
    """Compile the package, as pip does on installation. Restore the environment after the block."""
    compileall.compile_dir(Path(stforecast.__file__).parent, quiet=1)
    with start_local_cluster() if needs_cluster else mock.patch.dict(os.environ):
        yield


def measure_call(interface: str, call: Call) -> Measurement:
    options = call.options or {}
    if interface == "python":
        keywords = {} if call.function else options
        request = json.dumps([call.function or call.command, call.arguments, keywords])
        measurement = measure_command(sys.executable, "-c", API_CALL_SCRIPT, request)
        return measurement._replace(seconds=float(measurement.stdout))
    arguments = [*call.arguments]
    for key, value in options.items():
        arguments += f"--{key}", ",".join(map(str, value)) if isinstance(value, list) else value
    if interface != "job":
        return measure_command(STFORECAST, call.command, *arguments)
    is_script = call.command in JOB_SCRIPTS
    job = ["python", f"jobs/{call.command}.py"] if is_script else ["stforecast", call.command]
    ray = Path(STFORECAST).with_name("ray")
    measurement = measure_command(ray, "job", "submit", "--", *job, *arguments)
    return measurement._replace(peak_memory_gb=None)  # it is the client's, not the job's
