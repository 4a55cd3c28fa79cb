"""`stforecast serve`, with a real server on loopback and the output of real nights."""

import base64
import gzip
import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import stforecast
from stforecast.api.forecasting import WITHOUT_GRAPH
from stforecast.config import load_config
from stforecast.errors import UserError
from stforecast.evaluation.levels import KNOTS
from stforecast.forecasting.model import Model
from stforecast.ingest import read_data
from stforecast.runtime.threads import limit_threads
from stforecast.serving.forecasts import predict_knots
from stforecast.serving.served_model import ServedModel
from stforecast.serving.service import ForecastService
from stforecast.serving.unusual_traffic import ServedRanges, iter_evidence
from stforecast.storage import open_store
from stforecast.storage.schemas import SCHEMAS
from tests.support.nights import DAYS, FIRST_DAY, City
from tests.support.servers import Client, run_server

TOKEN = "0123456789abcdef0123"
NEXT_DAY = FIRST_DAY + 1
JSON_HEADERS, GZIP_HEADERS = {"Content-Type": "application/json"}, {"Content-Encoding": "gzip"}


@pytest.fixture(scope="module")
def trained_city(tmp_path_factory):
    """One night, and a second run that is not promoted. The city has a group and events."""
    directory = tmp_path_factory.mktemp("city")
    city = City(directory, directory / "out")
    city.disable_decoder_and_refit()
    (directory / "groups.csv").write_text("group,location\nring,a\nring,b\n")
    (directory / "sensors.csv").write_text(
        "id,latitude,longitude\n" + "".join(f"{x},48.{i},2.{i}\n" for i, x in enumerate("abcde"))
    )
    (directory / "events.csv").write_text(
        "start,end,location\n2024-10-12 10:00,2024-10-12 12:00,c\n"
        f"{DAYS[NEXT_DAY]:%F} 03:00,{DAYS[NEXT_DAY]:%F} 09:00,c\n"
    )
    files = {"groups": "groups", "locations": "sensors", "covariates": "events"}
    city.config["data"] |= {key: f"{directory}/{name}.csv" for key, name in files.items()}
    city.first_run = city.run_night(FIRST_DAY)["run"]
    city.other_run = stforecast.train(city.config, "model={kind: last_value}")["run"]
    return city


@pytest.fixture
def city(trained_city, tmp_path):
    """A copy whose exports and output may be changed."""
    city = deepcopy(trained_city)
    city.export_directory = shutil.copytree(city.export_directory, tmp_path / "exports")
    city.output = city.config["output"] = str(shutil.copytree(city.output, tmp_path / "out"))
    city.config["data"]["readings"] = f"{city.export_directory}/*.csv"
    return city


@pytest.fixture(scope="module")
def client(trained_city):
    overrides = "serve.max_body_mb=1", "serve.posts_per_second=1000"
    with run_server(
        trained_city.config, trained_city.format_as_of(FIRST_DAY), *overrides
    ) as client:
        yield client


@pytest.fixture(scope="module")
def readings(trained_city):
    return pd.concat(map(trained_city.generate_rows, range(NEXT_DAY)), ignore_index=True)


def compute_expected(city, tmp_path, **options):
    stforecast.forecast(city.config, to=tmp_path / "expected.parquet", **options)
    return pq.read_table(tmp_path / "expected.parquet")


def assert_equal_forecasts(actual, expected):
    """The thread count, and so the rounding, may differ between two forecasts."""
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), rtol=1e-4)


def encode_arrow(table, create_writer=pa.ipc.new_stream, compression=None):
    sink, options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression=compression)
    with create_writer(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


@contextmanager
def assert_no_failed_request(client):
    statuses, is_finished = [], threading.Event()

    def send_requests():
        while not (statuses and is_finished.wait(0.02)):
            statuses.append(client.send("/forecast").status)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_requests)
        try:
            yield
        finally:
            is_finished.set()
        future.result()
    assert set(statuses) == {200}


def test_forecast_equals_the_command(client, city, tmp_path):
    expected = compute_expected(city, tmp_path, level=80, quantiles=[0.1, 0.37])
    query = "/forecast?level=80&quantiles=0.37,0.1"
    assert_equal_forecasts(client.send(f"{query}&format=arrow").parse_arrow(), expected)
    assert "ring" in expected["location"].to_pylist()

    for path, table in ((query, expected), ("/forecast", compute_expected(city, tmp_path))):
        body = client.get_json(path)
        assert (body["run"], body["origin"]) == (city.first_run, "2024-10-24T23:00:00+02:00")
        for row, other in zip(body["rows"], table.to_pylist(), strict=True):
            times = {key: other[key].isoformat() for key in ("origin", "time")}
            numbers = {k: pytest.approx(x, rel=1e-4) for k, x in other.items() if type(x) is float}
            assert row == other | times | numbers


def test_updates_equal_the_command_after_faults_corrections_and_switches(
    city, tmp_path, monkeypatch
):
    monkeypatch.setattr("stforecast.data.buffer_pool.MIN_BYTES", 1)
    random, last_day, sources = np.random.default_rng(0), 34, set()  # after more than the span
    exports = [city.generate_rows(day) for day in range(last_day + 1)]
    for day, rows in enumerate(exports):
        rows.loc[random.random(len(rows)) < 0.1, "flow"] = np.nan
        rows.loc[(rows.sensor == "b") & (day >= last_day - 1), "flow"] = 77
        rows.loc[(rows.sensor == "e") & (day in (5, 6)), "flow"] = np.nan  # at the span's start
        city.write_export(day, rows)
    config = load_config(city.config, ["resources.cpus=1", *WITHOUT_GRAPH])
    service, run_id, rows = ForecastService(config), city.first_run, exports[-1]
    for hour in range(8, 18):
        city.write_export(last_day, rows[rows.time.dt.hour <= hour])
        if hour in (10, 13, 16):
            day = last_day - {10: 7, 13: 1, 16: 2}[hour]
            exports[day].loc[exports[day].sensor.isin(["a", "b"]), "flow"] = hour % 4 * 150 - 1
            city.write_export(day, exports[day])
        if hour in (14, 15):
            run_id = city.other_run if hour == 14 else city.first_run
        service.model = ServedModel.read(service.store, run_id, None, None)
        service.refresh_forecast()
        model = Model(service.model.bundle, config.faults)
        with limit_threads(1):
            expected = model.forecast_files(config.data, service.store, quantiles=KNOTS)
        assert service.state.forecast.table.equals(expected)
        sources.update(expected["source"].to_pylist())
    assert {"model", "historical_average"} <= sources


def test_location_filter_and_conditional_request(client):
    rows = client.get_json("/forecast?location=")["rows"]
    for query, ids in (("location=ring", ["ring"]), ("location=a&location=d", ["a", "d"])):
        expected = [row for row in rows if row["location"] in ids]
        assert client.get_json(f"/forecast?{query}")["rows"] == expected
    etag = client.send("/forecast").headers["ETag"]
    assert client.send("/forecast", headers={"If-None-Match": etag}).status == 304


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/forecast?location=z", 404, "no forecast for z"),
        ("/forecast?format=xml", 400, "format:"),
        ("/forecast?level=91", 400, "level: choose from"),
        ("/forecast?quantiles=nan", 400, "quantiles:"),
        ("/forecast?quantiles=a", 400, "quantiles:"),
        ("/other", 404, "Not Found"),
    ],
)
def test_invalid_query(client, path, status, message):
    reply = client.send(path)
    assert reply.status == status
    assert message in reply.parse_json()["error"].replace("'", "")


def test_posted_readings_equal_the_command_in_each_format(client, city, readings, tmp_path):
    expected, table = compute_expected(city, tmp_path), pa.Table.from_pandas(readings)
    text, rows = readings.to_csv(index=False).encode(), readings.astype({"time": str})
    for body, headers in [
        (text, {"Content-Type": "text/csv"}),
        (iter([text[:999], text[999:]]), {}),
        (gzip.compress(text), GZIP_HEADERS),
        (json.dumps({"rows": rows.to_dict("records")}), JSON_HEADERS),
        (json.dumps(rows.to_dict("list")), {}),
        (encode_arrow(table), {"Content-Type": "application/vnd.apache.arrow.stream"}),
        (encode_arrow(table, pa.ipc.new_file), {}),
    ]:
        reply = client.send("/forecast?format=arrow", body, headers)
        assert_equal_forecasts(reply.parse_arrow(), expected)


def test_oversized_and_invalid_bodies_are_refused(client, trained_city):
    table = pa.table({"time": ["2024-10-24"] * 9, "sensor": ["a"] * 9, "flow": [1] * 9})
    many_ids = "time,sensor,flow\n" + "".join(f"2024-10-24,s{i},1\n" for i in range(1100))
    long_text = pa.DictionaryArray.from_arrays([0] * 9, ["x" * 2000])
    path = str(trained_city.get_export_path(0))
    for body, headers, status, message in [
        (b"", {"Content-Length": str(2**40)}, 413, "serve.max_body_mb"),
        (iter([b"0" * 2**20, b"0"]), {}, 413, "serve.max_body_mb"),
        (gzip.compress(b"0" * 2**21), GZIP_HEADERS, 413, "serve.max_body_mb"),
        (gzip.compress(b"time")[:-4], GZIP_HEADERS, 400, "gzip"),
        (b"0", {"Content-Encoding": "br"}, 415, "gzip"),
        (encode_arrow(table, compression="zstd"), {}, 415, "Compressed Arrow"),
        (encode_arrow(pa.table({"flow": pa.nulls(10**7)})), {}, 413, "cells for each byte"),
        (encode_arrow(table.set_column(1, "sensor", long_text)), {}, 413, "1,000 bytes"),
        (encode_arrow(table)[:-40], {}, 400, "not a valid Arrow"),
        (json.dumps([{str(key): 1} for key in range(999)]), {}, 413, "cells for each byte"),
        (many_ids, {}, 413, "1,100 locations"),
        ("a," * 30_000, {}, 413, "columns"),
        (b"[" * 10**5, {}, 400, "not valid JSON"),
        (json.dumps({"rows": path}), {}, 400, "no list of readings"),
        (json.dumps(path), JSON_HEADERS, 400, "no list of readings"),
        (path, {}, 400, "The body"),
        (b"", {}, 400, "The body is empty"),
        ("time,sensor,flow\n2024-10-24 01:00,z,1\n", {}, 400, "none of the model's"),
        ("time,sensor,flow\n1700-01-01,a,1\n2200-01-01,a,2\n", {}, 400, "The body"),
    ]:
        reply = client.send("/forecast", body, headers)
        assert reply.status == status, reply.content
        assert message in reply.parse_json()["error"]


def test_pending_post_does_not_block_a_get(client, readings):
    with ThreadPoolExecutor(1) as pool:
        with client.service.lock_models():
            future = pool.submit(client.send, "/forecast", readings.to_csv(index=False))
            assert {client.send(f"/forecast?level={x}").status for x in (50, 90, 95)} == {200}
            assert not future.done()
        assert future.result().status == 200


def test_other_hosts_and_sites_are_refused(client):
    for headers, status in [
        ({"Host": "city.example"}, 403),
        ({"Host": "127.0.0.1.city.example"}, 403),
        ({"Host": "localhost:80"}, 200),
        ({"Host": "[::1]:80"}, 200),
        ({"Origin": "http://city.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": client.url}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ]:
        assert client.send("/forecast", headers=headers).status == status, headers


def test_metrics_have_bounded_labels(client):
    client.send("/unknown-path?location=a")
    text = client.send("/metrics").content.decode()
    assert 'stforecast_requests_total{method="GET",route="other",status="404"}' in text
    assert "stforecast_forecast_age_seconds 9000.0" in text  # from midnight to 02:30
    assert "unknown-path" not in text


def test_status_has_the_keys_of_the_command(client, trained_city):
    status, expected = client.get_json("/status"), trained_city.get_status(FIRST_DAY)
    assert {key: status[key] for key in expected} == expected
    assert client.get_json("/health")["status"] == "ok"


def test_token_and_rate_limit(trained_city, monkeypatch):
    with pytest.raises(UserError, match="needs a token"):
        stforecast.serve(trained_city.config, host="0.0.0.0")
    monkeypatch.setenv("STFORECAST_TOKEN", "short")
    with pytest.raises(UserError, match="at least 16"):
        stforecast.serve(trained_city.config)
    monkeypatch.setenv("STFORECAST_TOKEN", TOKEN)
    basic = f"Basic {base64.b64encode(f'user:{TOKEN}'.encode()).decode()}"
    with run_server(trained_city.config, "serve.posts_per_second=1") as client:
        for path in ("/", "/forecast", "/status", "/alerts", "/metrics", "/docs"):
            assert client.send(path).status == 401
        for value in (f"Bearer {TOKEN}0", "Bearer é", "Basic é", TOKEN):
            assert client.send("/forecast", headers={"Authorization": value}).status == 401
        for value in (f"Bearer {TOKEN}", basic):
            headers = {"Authorization": value, "Host": "city.example"}
            assert client.send("/forecast", headers=headers).status == 200
        health = client.send("/health", headers={"Host": "pod.example"})
        assert (health.status, health.parse_json()["status"]) == (200, "stale")

        replies = (client.send("/forecast", b"", headers) for _ in range(100))
        refusal = next(reply for reply in replies if reply.status == 429)
        assert refusal.headers["Retry-After"] == "1"
        assert "serve.posts_per_second" in refusal.parse_json()["error"]
        assert client.send("/forecast", headers=headers).status == 200


def test_follows_readings_nights_and_rollbacks_on_s3(city, s3, bucket, tmp_path):
    for path in filter(Path.is_file, Path(city.output).rglob("*")):
        open_store(bucket).write(str(path.relative_to(city.output)), path.read_bytes())
    city.config["output"] = bucket
    with run_server(city.config) as client, assert_no_failed_request(client):
        city.write_export(NEXT_DAY)
        client.wait_for_status(lambda status: status["origin"].startswith("2024-10-25T23"))
        night_run = city.run_night(NEXT_DAY)["run"]
        as_of = city.format_as_of(NEXT_DAY)
        stforecast.promote(city.config, as_of, run=city.other_run)
        client.wait_for_status(lambda status: status["run"] == city.other_run)
        stforecast.rollback(city.config, as_of)
        client.wait_for_status(lambda status: status["run"] == night_run)
        actual = client.send("/forecast?format=arrow").parse_arrow()
    assert_equal_forecasts(actual, compute_expected(city, tmp_path))


def test_outages_and_corrupt_files_keep_the_last_forecast(city, tmp_path):
    def wait_for_problem(component, text):
        status = client.wait_for_status(lambda status: text in " ".join(status["problems"]))
        assert (status["status"], status[component]["ok"]) == ("degraded", False)
        assert client.get_json("/forecast") == expected

    def wait_for_recovery():
        client.wait_for_status(lambda status: status["status"] != "degraded")

    with run_server(city.config) as client, assert_no_failed_request(client):
        expected = client.get_json("/forecast")
        for component, directory, text in [
            ("source", city.export_directory, "no file matches"),
            ("store", Path(city.output), "no trained model"),
        ]:
            directory.rename(tmp_path / "absent")
            wait_for_problem(component, text)
            (tmp_path / "absent").rename(directory)
            wait_for_recovery()

        path = city.get_export_path(FIRST_DAY)
        content = path.read_text()
        for half_written, component, text in [
            ("", "source", "is empty"),
            ("".join(content.splitlines(True)[:61]), "forecast", "before the last forecast"),
        ]:
            path.write_text(half_written)
            wait_for_problem(component, text)
        path.write_text(content)
        wait_for_recovery()

        stforecast.promote(city.config, city.format_as_of(FIRST_DAY), run=city.other_run)
        client.wait_for_status(lambda status: status["run"] == city.other_run)
        expected = client.get_json("/forecast")
        (weights,) = Path(city.output).glob(f"models/{city.first_run}/*.safetensors")
        weights.write_bytes(b"corrupt")
        (pointer,) = Path(city.output).glob("names/*/current.json")
        fields = {"run": city.first_run, "previous": city.other_run}
        pointer.write_text(json.dumps(json.loads(pointer.read_text()) | fields))
        wait_for_problem("store", weights.name)
    with run_server(city.config) as client:  # a restart loads the previous run
        assert client.wait_for_status(lambda status: status["run"])["run"] == city.other_run


def test_starts_without_a_model(city, tmp_path):
    Path(city.output).rename(tmp_path / "absent")
    with run_server(city.config) as client:
        assert client.send("/health").status == 503
        for body in (None, b"time"):
            reply = client.send("/forecast", body)
            assert reply.status == 503
            assert "no trained model" in reply.parse_json()["error"]
        reply = client.send("/report")
        assert reply.status == 503 and "no results" in reply.parse_json()["error"]
        (tmp_path / "absent").rename(city.output)
        client.wait_for_status(lambda status: status["run"] == city.first_run)
        assert client.send("/health").status == 200


def test_unusual_traffic_opens_and_closes(city, tmp_path):
    rows = city.generate_rows(NEXT_DAY)
    hours = rows.time.dt.hour
    rows["flow"] = (300 + 200 * np.sin(hours * np.pi / 12)).round()
    # Sensor c has an announced event, and the reading at d is a fault.
    rows.loc[hours.between(5, 6) & rows.sensor.isin(["a", "c"]), "flow"] = 20
    rows.loc[(hours == 5) & (rows.sensor == "d"), "flow"] = -7

    def list_alerts_after(hour):
        city.write_export(NEXT_DAY, rows[hours <= hour])
        client.wait_for_status(lambda status: status["origin"][8:13] == f"25T{hour:02}")
        return client.get_json("/alerts")["alerts"]

    with run_server(city.config) as client:
        assert list_alerts_after(4) == []
        fault, alert = list_alerts_after(5)
        assert list(alert) == SCHEMAS["alerts"].names
        assert (fault["location"], fault["kind"]) == ("d", "invalid")
        assert (alert["location"], alert["kind"]) == ("a", "unusual_traffic")
        assert (alert["start"], alert["observed"]) == ("2024-10-25T05:00:00+02:00", 20)
        assert alert["expected"] == pytest.approx(493, rel=0.3)
        actual = client.send("/forecast?format=arrow").parse_arrow()
        assert_equal_forecasts(actual, compute_expected(city, tmp_path))
        assert list_alerts_after(6)[1:] == [alert]
        assert list_alerts_after(7) == [fault]


def test_served_ranges_are_reused_until_their_readings_change(trained_city):
    config = load_config(trained_city.config, WITHOUT_GRAPH)
    bundle, data = stforecast.load(config.output, name="city").bundle, read_data(config.data)
    origins, ranges = np.array([len(data.panel) - 2]), ServedRanges()
    for stop in (-1, None):
        result = predict_knots(
            bundle, data._replace(panel=data.panel.slice_before_step(stop)), config
        )
        ranges.add_forecast(bundle, result, 1)
    panel = result.inputs
    (evidence,) = iter_evidence(bundle, panel, result.faults.flags, origins + 1, 1, {})
    (pair,) = ranges.find_ranges(panel, origins).values()
    expected = np.array([evidence.forecast, evidence.usual])[:, :, :1]
    np.testing.assert_allclose(pair, expected, rtol=1e-4)
    corrected = replace(
        panel, values=panel.values + (np.arange(len(panel)) == origins)[:, None, None]
    )
    assert not ranges.find_ranges(corrected, origins)


def test_geojson_and_csv(client, city, tmp_path):
    collection = client.get_json("/forecast?location=b&location=ring&format=geojson")
    assert (collection["run"], collection["simulated"]) == (city.first_run, False)
    features = collection["features"]
    assert features[0]["geometry"]["coordinates"] == pytest.approx([2.1, 48.1])
    assert (features[-1]["properties"]["location"], features[-1]["geometry"]) == ("ring", None)
    stforecast.forecast(city.config, to=tmp_path / "expected.csv")
    actual = pd.read_csv(io.BytesIO(client.send("/forecast?format=csv").content))
    pd.testing.assert_frame_equal(actual, pd.read_csv(tmp_path / "expected.csv"), rtol=1e-4)


def test_page_data_with_absent_member_and_other_spellings(city):
    for day in range(NEXT_DAY):
        rows = city.generate_rows(day).query("sensor != 'b'").rename(columns={"flow": "Flow"})
        city.write_export(day, rows.replace({"sensor": {"c": "C"}}))
    with run_server(city.config) as client:
        client.wait_for_status(lambda status: status["run"])
        view = client.get_json("/view.json")
    readings, usual = (
        np.frombuffer(base64.b64decode(view["arrays"][name]), np.float32).reshape(-1, 5)[-1]
        for name in ("readings", "usual")
    )
    assert view["ids"] == ["a", "c", "d", "e", "ring"]
    assert view["groups"]["ring"]["members"] == ["a", "b"]  # its forecast has b's fallback
    assert [0, 1] in view["layout"]["edges"] and np.max(view["layout"]["edges"]) == 3
    assert readings[:4].tolist() == rows.Flow[-4:].tolist()
    assert np.isnan([readings[4], usual[4]]).all()


def test_pages_work_offline(client, browser):
    other_urls, errors = [], []

    def forward_request(route):  # the browser resolves no host, not even loopback
        if route.request.url.startswith(client.url):
            route.fulfill(response=route.fetch(timeout=120_000))
        else:
            other_urls.append(route.request.url)
            route.abort()

    browser.route("**/*", forward_request)
    browser.on("pageerror", lambda error: errors.append(error))
    browser.goto(f"{client.url}/docs")
    browser.get_by_text("Get Alerts").wait_for()
    browser.goto(client.url)
    browser.locator(".leaflet-container").wait_for()
    with assert_no_failed_request(client):
        browser.get_by_role("link", name="Technical report").click(timeout=120_000)
        browser.get_by_role("heading", name="Nightly history").wait_for(timeout=120_000)
    assert (other_urls, errors) == ([], [])
    view = client.send("/view.json")
    assert view.content in client.send("/").content
    assert client.send("/view.json", headers={"If-None-Match": view.headers["ETag"]}).status == 304


def test_command_prints_json_and_stops_on_sigterm(trained_city, tmp_path):
    (config := tmp_path / "city.yaml").write_text(yaml.safe_dump(trained_city.config))
    script = "import sys; sys.modules['ray'] = None; from stforecast.cli.commands import app; app()"
    command = [sys.executable, "-c", script, "serve", config, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Client(json.loads(process.stdout.readline())["url"])
            client.wait_for_status(lambda status: status["run"] == trained_city.first_run)
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("", 0)


def test_port_in_use(trained_city):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(UserError, match="--port"):
        stforecast.serve(trained_city.config, port=other.getsockname()[1])
