"""The forecast view, from readings and forecasts with known values."""

import base64
import csv
import io
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from playwright.sync_api import expect

import stforecast
from stforecast.config import load_config
from stforecast.data.grid import Grid
from stforecast.data.groups import Group
from stforecast.data.panel import Panel
from stforecast.data.snapshot import compute_snapshot_id, get_snapshot_key, write_snapshot
from stforecast.data.timeline import Timeline
from stforecast.errors import UserError
from stforecast.forecasting.display import Display, DisplaySettings, write_display
from stforecast.forecasting.display_loading import load_display
from stforecast.forecasting.pointer import Pointer, VersionedPointer
from stforecast.ingest.settings import DataSettings
from stforecast.reports.forecast_view import (
    ForecastData,
    encode_geojson,
    encode_view,
    read_accuracy,
    render_live_page,
    series,
)
from stforecast.reports.page import plotting
from stforecast.runs.run import PreparedData
from stforecast.storage import open_store
from stforecast.storage.alerts import get_alerts_key
from stforecast.storage.tables import build_table, write_rows, write_table

ZONE = "Europe/Berlin"
SPECIAL_ID = '=1+1,"</script><img src=x onerror=window.ran=1>'
IDS = ("a", "b", SPECIAL_ID)
LEVELS = {"a": 100, "b": 200, SPECIAL_ID: 400}
STEP_COUNT = 35 * 24  # it ends at midnight before the clocks go back, on 27 October 2024
DISPLAY = Display(title="Riverton", units={"flow": "vehicles"}, names={"a": "Müller Bridge"})
ALERT = {"name": "city", "location": "b", "channel": "flow", "kind": "stuck", "timezone": ZONE}


def build_panel(**fields):
    """Each reading is its sensor's level plus the local hour."""
    timeline = Timeline(datetime(2024, 9, 21, 22), timedelta(hours=1), ZONE)
    hours = timeline.get_calendar(np.arange(STEP_COUNT))[1]
    defaults = {
        "timeline": timeline,
        "locations": IDS,
        "channels": ("flow",),
        "coordinates": np.array([[52.5, 13.4], [52.6, 13.5], [np.nan, np.nan]]),
        "groups": (Group("Ring", ("a", "b"), "sum"),),
        "simulated": True,
    }
    values = np.add.outer(hours, list(LEVELS.values()))[..., None].astype(np.float32)
    return Panel.from_readings(values, **defaults | fields)


def build_forecast(panel, offsets, origin=STEP_COUNT - 1, horizon=6):
    """Each forecast is the usual reading plus the series' offset. Sensor b has a fallback."""
    times = panel.timeline.get_timestamps(origin + np.arange(horizon + 1))
    rows = [
        {"origin": times[0], "time": time, "step": step, "location": id_, "channel": "flow"}
        | {"value": value, "lower": value - 5, "upper": value + 5, "level": 90}
        | {"source": {"b": "last_week", "Ring": "group_with_fallbacks"}.get(id_, "model")}
        for id_, offset in offsets.items()
        for step, time in enumerate(times[1:], 1)
        for value in [LEVELS.get(id_, 300 + time.hour) + time.hour + offset]
    ]
    return build_table("forecasts", rows)


def build_data(panel=None, **fields):
    panel = panel or build_panel()
    forecast = build_forecast(panel, {"a": 60, "b": -30, SPECIAL_ID: 0, "Ring": 30})
    return replace(ForecastData("city", forecast, panel, build_table("alerts", [])), **fields)


def decode_array(view, name):
    values = np.frombuffer(base64.b64decode(view["arrays"][name]), np.float32)
    return values.reshape(-1, len(view["ids"]))


def write_output(directory, earlier_forecast_count=2, **decision_fields):
    """Sensor a has read 20 above usual in the last two days, and was forecast 15 above."""
    store, panel = open_store(str(directory)), build_panel()
    panel.values[-48:, 0] += 20
    panel.values[-48:, 1] = 9999
    stuck_start, end = panel.timeline.get_timestamps(np.array([STEP_COUNT - 48, STEP_COUNT]))
    write_snapshot(store, snapshot_id := compute_snapshot_id(panel), panel)
    forecasts = [
        build_forecast(panel, {"a": 15, "b": 0, "Ring": 15}, STEP_COUNT - 1 - 24 * days)
        for days in range(earlier_forecast_count, 0, -1)
    ]
    for key, rows in enumerate([*forecasts, build_data().forecast]):
        write_table(store, "forecasts", str(key), rows)
    write_rows(store, "alerts", get_alerts_key("city"), [ALERT | {"start": stuck_start}])
    decision = {"name": "city", "action": "nightly", "outcome": "published", "promoted": True}
    decision |= {"run": "r", "candidate": "r", **decision_fields}
    write_rows(store, "decisions", "night", [decision | {"as_of": end, "decided": end}])
    pointer = Pointer(
        name="city",
        run_id="r",
        decision=decision,
        snapshot_id=snapshot_id,
        forecast_keys=tuple(map(str, range(earlier_forecast_count + 1))),
        data_end=end.isoformat(),
    )
    VersionedPointer.read(store, "city").compare_and_swap(store, pointer)
    write_display(store, "city", DISPLAY)
    return store


@pytest.fixture(autouse=True)
def stub_charts(monkeypatch):
    monkeypatch.setattr(plotting, "render_chart", lambda *_: {"svg": b"<svg/>"})


@pytest.fixture
def page(browser):
    """Return a page in another time zone than the data's, whose clock is in the forecast's span."""
    page = browser.context.browser.new_page(timezone_id="Asia/Tokyo")
    page.set_default_timeout(120_000)
    page.clock.install(time=datetime(2024, 10, 26, 22, 30, tzinfo=UTC))
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert not errors


def open_view(page, url):
    page.goto(url)
    page.wait_for_selector("#forecast[data-ready]")


def download_text(page, label):
    with page.expect_download() as download:
        page.get_by_text(label).click()
    return Path(download.value.path()).read_text("utf-8-sig")


@contextmanager
def serve_files(files):
    """Yield a loopback URL and its requested paths. `files` is keyed by a path's first segment."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            content = files.get(self.path.split("/")[1])
            self.send_response(200 if content else 503)
            self.end_headers()
            self.wfile.write(content or b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


def test_usual_traffic_follows_local_time_and_ignores_one_outlier():
    panel = build_panel()
    panel.values[-7 * 24 :, 0] = 5000
    view = json.loads(encode_view(build_data(panel)))
    assert [time[11:] for time in view["times"][view["pastCount"] :]][1:5] == [
        "01:00:00+02:00",
        "02:00:00+02:00",
        "02:00:00+01:00",
        "03:00:00+01:00",
    ]
    usual = decode_array(view, "usual")[view["pastCount"] :]
    assert usual[:, 0].tolist() == [100, 101, 102, 102, 103, 104]
    assert usual[:, 3].tolist() == [300, 302, 304, 304, 306, 308]
    assert decode_array(view, "readings")[-1].tolist() == [5000, 223, 423, 5223]


def test_usual_traffic_reads_nothing_after_origin():
    panel, origin = build_panel(), 14 * 24
    panel.values[origin + 1 :] = 9999
    steps = origin + np.arange(1, 20 * 24)
    usual = series.compute_usual(panel, steps, origin, [0], build_table("alerts", []))[:, 0, 0]
    assert usual.tolist() == (100 + steps % 24).tolist()


def test_usual_traffic_excludes_sensor_faults():
    panel = build_panel()
    panel.values[-21 * 24 :, 1] = 0
    (start,) = panel.timeline.get_timestamps(np.array([STEP_COUNT - 21 * 24]))
    data = build_data(panel, alerts=build_table("alerts", [ALERT | {"start": start}]))
    view = json.loads(encode_view(data))
    assert decode_array(view, "usual")[view["pastCount"]].tolist() == [100, 200, 400, 300]


def test_large_forecast_is_sampled_at_the_same_times_each_day(monkeypatch):
    monkeypatch.setattr(series, "MAX_POINTS_PER_ARRAY", 20)
    panel = build_panel()
    data = build_data(forecast=build_forecast(panel, {"a": 1}, STEP_COUNT - 97, horizon=96))
    view = json.loads(encode_view(data))
    assert view["stride"] == 6 and view["end"] == "2024-10-27T00:00:00+02:00"
    assert decode_array(view, "value")[:, 0].tolist() == [101, 107, 113, 119] * 4


def test_accuracy_excludes_faulty_readings_and_groups(tmp_path):
    assert read_accuracy(write_output(tmp_path), "city")["flow"].describe("vehicles") == (
        "The previous 2 nightly forecasts were off by 5 vehicles (4%) on average, which is 75% "
        "less error than assuming usual traffic."
    )


def test_first_night_quotes_gate_even_if_model_is_worse(tmp_path):
    store = write_output(tmp_path, 0, candidate_error=12.0, baseline_error=10.0)
    accuracy = read_accuracy(store, "city")["flow"]
    assert "can be checked yet" in accuracy.describe(1)
    assert accuracy.describe(1).endswith("20% more error than the best simple rule.")
    assert accuracy.describe(2).endswith("rule, over all measurements together.")


def test_geojson_has_longitude_first_and_null_for_unknown_values():
    panel = build_panel()
    frame = pd.DataFrame({"location": ["b", SPECIAL_ID, "Ring"], "value": [1.5, np.nan, 3]})
    frame["time"] = pd.Timestamp("2024-07-01 08:00", tz=ZONE)
    rows = pa.Table.from_pandas(frame)
    first, second, third = json.loads(encode_geojson(rows, IDS, panel.coordinates))["features"]
    assert first == {
        "type": "Feature",
        "geometry": {"type": "Point", "coordinates": [13.5, 52.6]},
        "properties": {"location": "b", "value": 1.5, "time": "2024-07-01T08:00:00+02:00"},
    }
    assert (second["properties"]["location"], second["properties"]["value"]) == (SPECIAL_ID, None)
    assert second["geometry"] is None and third["geometry"] is None
    assert json.loads(encode_geojson(rows[:0], IDS, None))["features"] == []


def test_report_survives_missing_snapshot(tmp_path):
    store = write_output(tmp_path)
    store.delete(get_snapshot_key(VersionedPointer.read(store, "city").pointer.snapshot_id))
    html = Path(stforecast.report(tmp_path)["report"]).read_text()
    assert "The forecast cannot be shown" in html and "Nightly history" in html
    assert "<title>city · stforecast" in html and len(html) < 100_000


def test_display_changes_no_id(config):
    def compute_ids(*overrides):
        settings = load_config(config, overrides)
        run = PreparedData(settings).create_run(settings, "x")
        return run.id, run.snapshot_id, settings.dump_for_training()

    assert compute_ids() == compute_ids("display={title: T, units: {flow: cars}, names: {a: b}}")


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffname,location\n"Süd, 1",007\n,8\n'.encode(),
        "Sensor ID;Name\r\n007 ; Süd, 1\r\n8;\r\n".encode(),
    ],
)
def test_names_are_read_like_other_tables(tmp_path, content):
    (path := tmp_path / "names.csv").write_bytes(content)
    settings = DisplaySettings(names=str(path)), DataSettings(readings=str(path))
    assert load_display(*settings).names == {"007": "Süd, 1"}
    path.write_text("id,street\n1,A\n")
    with pytest.raises(UserError, match=r"display\.names: .* columns `location` and `name`"):
        load_display(*settings)


@pytest.mark.parametrize("url", ["https://a.example/tiles", "https://a.example; */{z}/{x}/{y}"])
def test_invalid_tile_url_is_rejected(config, url):
    with pytest.raises(UserError, match=r"display\.tiles: must be a URL"):
        load_config(config | {"display": {"tiles": url}})


def test_report_opens_on_forecast_and_works_by_keyboard(page, tmp_path):
    write_output(tmp_path, outcome="refused", reason="The export is empty.")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_view(page, url := Path(stforecast.report(tmp_path)["report"]).as_uri())
    text = page.locator("#forecast").inner_text()
    for expected in (
        "Riverton simulated data",
        "Sun 27 Oct 2024, 00:00 to Sun 27 Oct, 05:00 · intervals of 1 hour · Europe/Berlin time",
        "refused, so this is an earlier forecast. The export is empty.",
        "4% above usual overall. Of 3 sensors, 1 is at least 10% higher and 1 at least 10% lower.",
        "75% less error",
        "1 sensor without coordinates can be found by search. 1 sensor has a fallback forecast.",
        "Stuck since Fri 25 Oct, 00:00",
    ):
        assert expected in text
    assert "out of date" not in text and not re.search(r"step|[0-9a-f]{16}", text)

    def search_series(query):
        page.locator("#search").fill(query)
        page.keyboard.press("Enter")
        return page.locator("#figures dd").all_inner_texts()

    page.locator("#time").press("End")
    page.locator("#time").press("ArrowLeft")
    page.locator("#time").press("ArrowLeft")
    assert page.locator("#time-label").inner_text() == "Sun 27 Oct, 02:00 (UTC+01:00)"
    page.locator("#time").press("End")
    assert page.locator("#time-label").inner_text() == "Sun 27 Oct, 04:00"
    assert search_series("ring") == ["338", "333 to 343", "308", "+10%"]
    assert search_series("b")[0] == "174"
    assert "its reading a week earlier" in page.locator("#series-warnings").inner_text()
    assert search_series("muller") == ["164", "159 to 169", "104", "+58%"]
    plotted = page.evaluate("Bokeh.documents[0].roots()[0].renderers.at(-1).data_source.data.y")
    assert plotted[-7:] == [143, 160, 161, 162, 162, 163, 164]  # a reading, then the forecast
    search_series("script")
    assert page.locator("#series-name").inner_text() == SPECIAL_ID

    pixels = matplotlib.image.imread(io.BytesIO(page.locator("#map").screenshot()))[..., :3]
    (high_y, high_x), (low_y, low_x) = (
        np.argwhere(((255 * pixels).round() == list(bytes.fromhex(colour))).all(-1)).mean(0)
        for colour in ("a34a00", "a3cde8")
    )
    assert high_y > low_y and high_x < low_x  # sensor a is south-west of b
    page.locator("#map").click(position={"x": low_x, "y": low_y})
    assert page.locator("#series-name").inner_text() == "b"

    rows = list(csv.DictReader(io.StringIO(download_text(page, "Download CSV"))))
    assert len(rows) == 24 and rows[12]["location"] == f"'{SPECIAL_ID}"
    assert ",".join(rows[3].values()) == (
        "2024-10-27T02:00:00+01:00,a,Müller Bridge,flow,vehicles,162,157,167,102,model,true"
    )
    features = json.loads(download_text(page, "Download GeoJSON"))["features"]
    data = build_data()
    served = encode_geojson(data.forecast.take([5, 11, 17, 23]), IDS, data.panel.coordinates)
    for feature, expected in zip(features, json.loads(served)["features"], strict=True):
        assert feature["geometry"] == expected["geometry"]
        for key in ("location", "channel", "value", "lower", "upper", "source"):
            assert feature["properties"][key] == expected["properties"][key]
    assert [feature["properties"]["value"] for feature in features] == [164, 174, 404, 338]

    page.clock.fast_forward(3 * 86_400_000)
    expect(page.locator("#notices")).to_contain_text("out of date: it ended 2 days ago")
    page.set_viewport_size({"width": 360, "height": 740})
    page.wait_for_function("() => document.documentElement.scrollWidth === 360")
    page.wait_for_function("() => Bokeh.documents[0].roots()[0].below[0].ticker.ticks.length < 4")
    assert page.evaluate("window.ran") is None
    assert [request for request in requests if not request.startswith(("data:", "blob:"))] == [url]


@pytest.mark.parametrize(
    ("zone", "text"),
    [(None, "ended 4 hours ago. The data has no time zone"), (ZONE, "ended 6 hours ago.")],
)
def test_staleness_of_local_times_ignores_the_viewers_zone(page, zone, text):
    panel = build_panel(timeline=Timeline(datetime(2024, 9, 21, 12), timedelta(hours=1)))
    data = build_data(panel, zone=zone)  # it ends at 18:00, and the page's clock is 22:30 UTC
    with serve_files({"": render_live_page(encode_view(data), DISPLAY)}) as (url, _):
        open_view(page, url)
    assert text in page.locator("#notices").inner_text()


def test_map_is_refitted_on_resize_until_the_viewer_moves_it(page):
    def resize_and_get_scale(height):
        page.locator("#map").evaluate(
            """async (map, height) => {
                map.style.cssText += `; flex: none; min-height: 0; height: ${height}px`;
                await new Promise((resolve) => new ResizeObserver(resolve).observe(map));
            }""",
            height,
        )
        return page.locator(".leaflet-control-scale").inner_html()

    with serve_files({"": render_live_page(encode_view(build_data()), DISPLAY)}) as (url, _):
        open_view(page, url)
    scale = resize_and_get_scale(500)
    assert resize_and_get_scale(150) != scale
    assert resize_and_get_scale(500) == scale
    page.locator("#map").press("ArrowLeft")
    assert resize_and_get_scale(150) == scale


def test_live_page_follows_server_and_requests_only_configured_tiles(page):
    def request_image(url):
        script = "(url) => { const image = new Image(); image.src = url; return image.decode(); }"
        page.evaluate(f"(url) => ({script})(url).catch(() => null)", url)

    files = {}
    with serve_files(files) as (url, paths), serve_files({}) as (tile_url, tile_paths):
        display = Display(tiles=f"{tile_url}/{{z}}/{{x}}/{{y}}.png", attribution="<b>Maps</b>")
        files[""] = render_live_page(encode_view(build_data(display=display)), display)
        open_view(page, url)
        request_image(f"{url}/blocked.png")
        assert "/blocked.png" not in paths and not tile_paths
        with page.expect_response(re.compile(rf"{tile_url}/\d+/\d+/\d+\.png")):
            page.get_by_label("Street map").check()
        assert "<b>Maps</b>" in page.locator("#map").inner_text()

        page.locator("#time").press("End")
        page.clock.fast_forward(16_000)
        expect(page.locator("#notices")).to_contain_text("cannot be reached", timeout=60_000)
        panel = build_panel(coordinates=None, grid=Grid(1, 3))
        data = build_data(panel, forecast=build_forecast(panel, {"b": 0, "a": -50}))
        alert = ALERT | {
            "location": None,
            "kind": "unusual_traffic",
            "observed": 0.4,
            "expected": 1,
        }
        alerts = build_table("alerts", [alert | {"start": datetime(2024, 10, 26, tzinfo=UTC)}])
        files["view.json"] = encode_view(replace(data, alerts=alerts))
        page.clock.fast_forward(16_000)
        expect(page.locator("#notices")).to_be_empty(timeout=60_000)
        assert page.locator("#figures dd").first.inner_text() == "54"  # still sensor a, at 04:00
        assert "26 Oct, 02:00: about 40% of usual" in page.locator("#alerts").inner_text()
        assert "Of 2 cells" in page.locator("#outlook").inner_text()
