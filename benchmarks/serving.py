"""Latency and memory of `stforecast serve`, on simulated five-minute counts.

    python -m benchmarks.serving [--sensors 207 8600] [--faults] [--switches 20] [--profile]

The model is the default mixer, trained for one step: its speed does not depend on its weights.
The load generator shares the machine with the server.
"""

import argparse
import asyncio
import cProfile
import io
import json
import pstats
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, urlsplit

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import stforecast
from benchmarks.simulate import write_simulation
from stforecast.api.forecasting import WITHOUT_GRAPH
from stforecast.config import load_config
from stforecast.forecasting.pointer import record_last_trained
from stforecast.serving.service import ForecastService
from stforecast.storage import open_store

DAY_COUNT = 38  # more than the mixer's input span, after the last day is withheld
FIRST_STEP, STEP_COUNT = 144, 24  # from noon, when the rewritten file has its mean size
RATE, REQUEST_COUNT, CONNECTION_COUNT = 1000, 10_000, 16
MAX_SMALL_SENSORS = 1000  # a larger network skips the switches and the whole-network load
HOST_LINE = b"Host: localhost\r\n\r\n"
SHORT_TRAINING = ["training={max_steps: 1, batch_size: 1, refit: 0}"]
SHORT_TRAINING += ["split={validation: 70min, test: 70min}"]


class City:
    """Daily Parquet files, a trained model, and a last day that is delivered step by step."""

    def __init__(self, directory: Path, sensor_count: int, has_faults: bool) -> None:
        self.config = write_simulation(
            directory, sensor_count, DAY_COUNT, "daily-parquet", has_faults=has_faults
        )
        *_, self._last_path = sorted(directory.rglob("*.parquet"))
        self.last_day, self._step = pq.read_table(self._last_path), FIRST_STEP - 1
        self._last_path.unlink()
        self.run_id = self.train_model(0)
        self.deliver_step()

    def train_model(self, seed: int) -> str:
        return stforecast.train(self.config, *SHORT_TRAINING, f"training.seed={seed}")["run"]

    def deliver_step(self) -> str:
        """Replace the last day's file with one that has another step, and return its time."""
        self._step += 1
        time_ = self.last_day["time"].unique()[self._step]
        temporary_path = self._last_path.with_suffix(".tmp")
        pq.write_table(self.last_day.filter(pc.field("time") <= time_), temporary_path)
        temporary_path.replace(self._last_path)
        return time_.as_py().isoformat()


class Server:
    def __init__(self, url: str, process_id: int) -> None:
        self.address, self.process = urlsplit(url), psutil.Process(process_id)

    def send(self, path: str, body: bytes | None = None) -> bytes:
        with closing(HTTPConnection(self.address.netloc)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(response.read())
            return response.read()

    def wait_for_status(self, key: str, value: str) -> dict:
        deadline = time.monotonic() + 300
        while (status := json.loads(self.send("/status")))[key] != value:
            if time.monotonic() > deadline:
                raise RuntimeError(status["problems"])
            time.sleep(0.1)
        return status

    def read_memory_mb(self) -> int:
        time.sleep(0.3)  # memory is released after a forecast is published
        return self.process.memory_info().rss >> 20

    async def generate_load(self, paths: list[str], request_count: int) -> np.ndarray:
        """Send RATE requests a second. Latency counts from when a request was due, if later."""
        latencies, start_time = np.zeros(request_count), time.perf_counter() + 0.1

        async def send_requests(first_index: int) -> None:
            host, port = self.address.hostname, self.address.port
            reader, writer = await asyncio.open_connection(host, port, limit=2**22)
            for index in range(first_index, request_count, CONNECTION_COUNT):
                due_time = start_time + index / RATE
                if (delay := due_time - time.perf_counter()) > 0:
                    await asyncio.sleep(delay)
                    due_time = time.perf_counter()  # the timer's own delay is not the server's
                writer.write(f"GET {paths[index % len(paths)]} HTTP/1.1\r\n".encode() + HOST_LINE)
                head = await reader.readuntil(b"\r\n\r\n")
                if not head.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(head)
                await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
                latencies[index] = time.perf_counter() - due_time
            writer.close()

        await asyncio.gather(*map(send_requests, range(CONNECTION_COUNT)))
        return latencies


@contextmanager
def run_server(city: City) -> Iterator[Server]:
    command = [sys.executable, "-c", "from stforecast.cli.commands import app; app()", "serve"]
    command += [str(city.config), "serve.poll_seconds=0.2", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(json.loads(process.stdout.readline())["url"], process.pid)
            server.wait_for_status("run", city.run_id)
            yield server
        finally:
            process.terminate()


def print_latencies(label: str, seconds: np.ndarray | list[float]) -> None:
    median, p99 = 1000 * np.quantile(seconds, [0.5, 0.99])
    print(f"  {label}: median {median:.1f} ms, p99 {p99:.1f} ms, of {len(seconds):,}", flush=True)


def time_calls(function: Callable[[], object], count: int) -> np.ndarray:
    times = [time.perf_counter()]
    for _ in range(count):
        function()
        times.append(time.perf_counter())
    return np.diff(times)


def measure_server(city: City, server: Server, is_small: bool, switch_count: int) -> None:
    statuses = [server.wait_for_status("origin", city.deliver_step()) for _ in range(STEP_COUNT)]
    print_latencies("fresh forecast and alerts", [x["compute_seconds"] for x in statuses])
    first_hour = city.last_day.filter(pc.field("time") < city.last_day["time"].unique()[12])
    pyarrow.csv.write_csv(first_hour, body := io.BytesIO())
    seconds = time_calls(lambda: server.send("/forecast", body.getvalue()), 10 if is_small else 2)
    print_latencies("POST of an hour of readings", seconds)

    ids = city.last_day["sensor"].unique().cast(pa.string()).to_pylist()
    loads = {"one sensor": ([f"/forecast?location={quote(id_)}" for id_ in ids], REQUEST_COUNT)}
    if is_small:
        loads |= {"all sensors": (["/forecast"], REQUEST_COUNT // 2)}
    else:
        print_latencies("GET of all sensors", time_calls(lambda: server.send("/forecast"), 10))
    for label, (paths, count) in loads.items():
        memory_mb, cpu_seconds = server.read_memory_mb(), sum(server.process.cpu_times()[:2])
        latencies = asyncio.run(server.generate_load(paths, count))
        cpu_ms = 1000 * (sum(server.process.cpu_times()[:2]) - cpu_seconds) / count
        print_latencies(f"GET of {label} at {RATE:,}/s", latencies)
        print(
            f"    {cpu_ms:.2f} CPU ms each; {memory_mb} MB before, {server.read_memory_mb()} after"
        )
    if not is_small:
        return
    with ThreadPoolExecutor(1) as pool:
        posts = pool.submit(time_calls, lambda: server.send("/forecast", body.getvalue()), 15)
        latencies = asyncio.run(server.generate_load(loads["one sensor"][0], 2 * RATE))
        posts.result()
    print_latencies(f"GET of one sensor at {RATE:,}/s during POSTs", latencies)

    config, run_ids, sizes = load_config(city.config), [city.train_model(1), city.run_id], []
    for index in range(switch_count):
        run_id = run_ids[index % 2]
        record_last_trained(open_store(config.output), config.name, run_id, config.horizon)
        server.wait_for_status("run", run_id)
        sizes.append(server.read_memory_mb())
    print(f"  MB after each of {switch_count} model switches: {sizes}")


def profile_refresh(city: City) -> None:
    service = ForecastService(load_config(city.config, WITHOUT_GRAPH))
    service.refresh_model()
    service.refresh_forecast()
    cpu_seconds = []
    for _ in range(STEP_COUNT):
        city.deliver_step()
        service._source.poll()  # as in `compute_seconds`, parsing the new file is excluded
        start_time = time.process_time()
        service.refresh_forecast()
        cpu_seconds.append(time.process_time() - start_time)
    print_latencies("CPU time of a fresh forecast and alerts", cpu_seconds)
    city.deliver_step()
    with cProfile.Profile() as profile:
        service.refresh_forecast()
    pstats.Stats(profile).sort_stats("cumulative").print_stats("stforecast", 30)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sensors", type=int, nargs="+", default=[207, 8600])
    parser.add_argument("--faults", action="store_true", help="add sensor faults to each day")
    parser.add_argument("--switches", type=int, default=20, help="the number of model switches")
    parser.add_argument("--profile", action="store_true", help="also profile a fresh forecast")
    arguments = parser.parse_args()
    for sensor_count in arguments.sensors:
        with tempfile.TemporaryDirectory() as directory:
            city = City(Path(directory), sensor_count, arguments.faults)
            print(f"{sensor_count:,} simulated sensors", flush=True)
            with run_server(city) as server:
                measure_server(city, server, sensor_count <= MAX_SMALL_SENSORS, arguments.switches)
            if arguments.profile:
                profile_refresh(city)
