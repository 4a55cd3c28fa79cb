"""Faulty and incomplete readings, in `train`, `forecast` and `nightly`, on simulated data."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stforecast
from stforecast import UserError
from stforecast.retraining import alerts

CASES = Path(__file__).with_name("cases")
HOURS = pd.date_range("2024-01-01", periods=52 * 24, freq="h", name="time")
LEVELS = pd.Series([100, 200, 300, 400, 500], list("abcde"))
LAST_DAY = 35  # the first night's data ends before it


def compute_means(hours):
    cycle = (1.1 - np.cos(hours.hour * np.pi / 12)) * np.where(hours.weekday >= 5, 0.5, 1)
    drift = 1 + 0.2 * np.sin((hours - HOURS[0]) / pd.Timedelta(days=1.6))  # which averages miss
    return pd.DataFrame(np.outer(cycle * drift, LEVELS), hours, LEVELS.index)


class Feed:
    """One wide file of hourly counts, which tests modify through `readings`."""

    def __init__(self, directory):
        self.path, self.output = directory / "counts.csv", str(directory / "out")
        self.readings = compute_means(HOURS).apply(np.random.default_rng(0).poisson).astype(float)
        self.config = {
            "output": self.output,
            "data": {"readings": str(self.path)},
            "horizon": 24,
            "model": {"kind": "mixer", "width": 16, "layers": 1, "days": 7, "weeks": 2},
            "training": {"epochs": 3, "learning_rate": 0.01, "precision": "float32"},
        }

    def write_before(self, day):
        self.readings[: 24 * day].dropna(axis=1, how="all").to_csv(self.path)
        return f"nightly.as_of={HOURS[24 * day]:%F}T02:30"

    def run_night(self, day, *overrides):
        return stforecast.nightly(self.config, self.write_before(day), *overrides)

    def get_status(self, day):
        return stforecast.status(self.config, self.write_before(day))

    def read_table(self, name):
        return stforecast.results(self.output, name).to_pandas()

    def read_published(self):
        rows = self.read_table("forecasts").query("published")
        return add_means(rows[rows.origin == rows.origin.max()])


def add_means(forecast):
    times = pd.DatetimeIndex(forecast.time).tz_localize(None)
    means = compute_means(times).a.to_numpy() * LEVELS.reindex(forecast.location).to_numpy() / 100
    return forecast.assign(mean=means, error=(forecast.value - means).abs())


def get_sources(forecast):
    return (
        forecast.groupby("location")
        .source.agg(lambda values: ",".join(sorted(set(values))))
        .to_dict()
    )


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    feed = Feed(tmp_path_factory.mktemp("first_night"))
    decision = feed.run_night(LAST_DAY)
    assert decision["run"] == decision["candidate"] and decision["alerts"] == []
    return feed, stforecast.load(feed.output, decision["run"])


@pytest.fixture
def model(first_night):
    return first_night[1]


@pytest.fixture(scope="module")
def model_without_decoder(tmp_path_factory):
    feed = Feed(tmp_path_factory.mktemp("without_decoder"))
    decision = feed.run_night(LAST_DAY, "model.decoder_after=null", "training.refit=0")
    return stforecast.load(feed.output, decision["candidate"])


@pytest.fixture
def feed(first_night, tmp_path):
    shutil.copytree(first_night[0].output, tmp_path / "out")
    return Feed(tmp_path)


@pytest.mark.parametrize("value", [2147483647, 9999, -1, -999])
def test_impossible_readings_train_and_forecast_as_if_missing(tmp_path, value):
    feed, results = Feed(tmp_path), []
    is_faulty = np.random.default_rng(1).random(feed.readings.shape) < 0.02
    is_faulty[24 * LAST_DAY - 1, 0] = True  # the latest reading
    for replacement in (value, np.nan):
        feed.readings[is_faulty] = replacement
        feed.write_before(LAST_DAY)
        run = stforecast.train(feed.config, "training.max_steps=8")
        stforecast.forecast(feed.config, to=tmp_path / "next.csv")
        results.append((run["test"], run["baselines"], (tmp_path / "next.csv").read_text()))
    assert results[0] == results[1]


@pytest.mark.parametrize(("factor", "kind"), [(0, "stuck"), (10, "level_shift")])
def test_broken_sensor_gets_a_fallback_and_an_alert_until_it_is_repaired(feed, factor, kind):
    feed.readings.loc[HOURS[24 * LAST_DAY : 24 * (LAST_DAY + 2)], "c"] *= factor
    assert feed.run_night(LAST_DAY + 2)["outcome"] == "published"
    forecast, status = feed.read_published(), feed.get_status(LAST_DAY + 2)
    assert get_sources(forecast) == dict.fromkeys("abde", "model") | {"c": "historical_average"}
    totals = forecast.groupby("location")[["error", "mean"]].sum()
    assert (totals.error < 0.4 * totals["mean"]).all()  # the faulty readings are 100% or 900% off
    assert ("c", kind) in {(alert["location"], alert["kind"]) for alert in status["alerts"]}
    assert not status["healthy"]

    feed.run_night(LAST_DAY + 4)
    assert set(feed.read_published().source) == {"model"}
    assert feed.get_status(LAST_DAY + 4)["healthy"]
    assert feed.read_table("alerts").query("kind == @kind").end.notna().any()
    target_counts = feed.read_table("realised").query("step == 0").sort_values("origin")["count"]
    assert target_counts.iloc[0] <= 5 * 24 - 12  # most of the faulty day is not scored


@pytest.mark.parametrize(
    ("day_count", "overrides"), [(9, []), (2, ["faults.accept={c: 2024-02-05}"])]
)
def test_road_closure_is_forecast_once_it_is_accepted(feed, day_count, overrides):
    feed.readings.loc[HOURS[24 * LAST_DAY] :, "c"] = 0
    decision = feed.run_night(LAST_DAY + day_count, *overrides)
    assert feed.read_published().query("location == 'c'").value.tolist() == [0] * 24
    assert [alert["kind"] for alert in decision["alerts"]] == ["unusual_traffic"]


@pytest.mark.parametrize(
    ("first_hour", "factor", "cause"),
    [
        (24 * LAST_DAY, 10, "times their usual level"),
        (24 * LAST_DAY, 1 / 12, "are 0.0"),
        (24 * LAST_DAY + 10, 0, "from 2024-02-05 10:00:00"),
        (0, 10, "from 2024-01-30"),
        (0, 1 / 12, "are 0.0"),
    ],
)
def test_wrong_export_is_refused_with_its_cause(feed, model, first_hour, factor, cause):
    feed.readings[first_hour:] *= factor
    decision = feed.run_night(LAST_DAY + 1)
    assert (decision["outcome"], decision["run"]) == ("refused", model.run)
    assert "The export is wrong" in decision["reason"] and cause in decision["reason"]
    with pytest.raises(UserError, match="The export is wrong"):
        stforecast.forecast(feed.config)
    stforecast.promote(feed.config, feed.write_before(LAST_DAY + 1), run=model.run)
    assert feed.read_published().error.mean() < 70


@pytest.mark.parametrize("factor", [10, 0])
def test_wrong_export_is_still_refused_after_weeks_and_despite_an_old_acceptance(feed, factor):
    feed.readings[24 * LAST_DAY :] *= factor
    for day in (LAST_DAY + 9, LAST_DAY + 15):
        decision = feed.run_night(day, "faults.accept={'*': 2023-01-01}")
        assert "The export is wrong" in decision["reason"]


def test_model_that_predates_a_closure_does_not_serve_it(first_night, model):
    readings = first_night[0].readings.copy()
    readings.loc[HOURS[24 * 28] :, "c"] //= 30
    forecast = model.forecast(readings).to_pandas().query("location == 'c'")
    assert set(forecast.source) == {"last_week"} and forecast.value.max() < 30


@pytest.mark.parametrize("day_count", [1, 2, 3])
def test_nights_resume_after_wrong_days_that_stay_in_the_export(feed, day_count):
    feed.readings[24 * LAST_DAY : 24 * (LAST_DAY + 4)] *= 10
    assert feed.run_night(LAST_DAY + 4 + day_count)["outcome"] == "published"
    assert feed.read_published().value.max() < 2000


def test_accepted_closures_are_not_scored_at_the_gate(feed):
    feed.readings.loc[HOURS[24 * LAST_DAY] :, ["d", "e"]] //= 30
    feed.run_night(LAST_DAY + 3, "faults.accept={d: 2024-02-05, e: 2024-02-05}")
    assert feed.get_status(LAST_DAY + 3)["model"] != "last_value"
    assert feed.read_published().query("location == 'c'").value.std() > 100


@pytest.mark.parametrize("ids", [["a"], ["a", "b", "c"]])
def test_one_stuck_sensor_does_not_stop_a_small_network(tmp_path, ids):
    feed = Feed(tmp_path)
    feed.readings = feed.readings[ids]
    feed.readings.loc[HOURS[24 * (LAST_DAY - 2)] :, "a"] = 0
    decision = feed.run_night(LAST_DAY, "model={kind: last_week}")
    assert [(alert["location"], alert["kind"]) for alert in decision["alerts"]] == [("a", "stuck")]
    assert feed.read_published().query("location == 'a'").value.max() > 100


def test_fault_that_spans_a_short_input_is_detected(first_night, model):
    readings = first_night[0].readings[24 * LAST_DAY : 24 * (LAST_DAY + 6)].assign(c=0)
    assert get_sources(model.forecast(readings).to_pandas())["c"] == "historical_average"


def test_one_old_row_does_not_count_as_history(first_night, model):
    readings = first_night[0].readings.iloc[[24 * 30, *range(24 * 40 - 12, 24 * 40)]]
    assert set(model.forecast(readings)["source"].to_pylist()) == {"model_with_averages"}


def test_new_sensor_has_a_daily_shape_after_one_day_and_is_scored_as_served(feed):
    feed.readings["new"] = feed.readings.e.where(HOURS[24 * LAST_DAY] <= HOURS) + 7
    feed.run_night(LAST_DAY + 1)
    forecast = feed.read_published().query("location == 'new'")
    assert set(forecast.source) == {"last_day"}
    assert forecast.value.tolist() == feed.readings.new[24 * LAST_DAY :][:24].tolist()

    run_id = feed.run_night(LAST_DAY + 3)["candidate"]
    readings = feed.readings.new.to_numpy()
    origins = np.arange(24 * (LAST_DAY + 1) - 1, 24 * (LAST_DAY + 2))
    steps = origins[:, None] + np.arange(1, 25)
    (mae,) = stforecast.results(feed.output, "locations", run=run_id, location="new")[
        "mae"
    ].to_pylist()
    assert mae == pytest.approx(np.abs(readings[steps] - readings[steps - 24]).mean())


@pytest.mark.parametrize("hour_count", [12, 48])
def test_short_input_is_completed_by_averages(
    first_night, model, model_without_decoder, hour_count
):
    readings = first_night[0].readings

    def score_inputs(model, length):
        stops = range(24 * LAST_DAY, 24 * 48, 41)
        rows = pd.concat(
            model.forecast(readings[stop - length : stop]).to_pandas() for stop in stops
        )
        truth = readings.stack()[list(zip(rows.time, rows.location, strict=True))].to_numpy()
        coverage = ((rows.lower <= truth) & (truth <= rows.upper)).mean()
        return set(rows.source), (rows.value - truth).abs().mean(), coverage

    short, complete = (score_inputs(model_without_decoder, n) for n in (hour_count, 24 * 30))
    assert (short[0], complete[0]) == ({"model_with_averages"}, {"model"})
    assert short[1] < 1.2 * complete[1] and short[2] >= 0.9  # the nominal coverage

    # The decoder infers the drift from the last days, which a short input lacks. So the bound on
    # its error is that of the model without a decoder.
    max_error = min(short[1], complete[1])
    short, complete = (score_inputs(model, length) for length in (hour_count, 24 * 30))
    assert (short[0], complete[0]) == ({"model_with_averages"}, {"model"})
    assert complete[1] < short[1] < max_error and short[2] >= complete[2]


def test_default_model_forecasts_the_morning_peak_from_twelve_hours_of_input(tmp_path):
    config = {"output": tmp_path, "data": {"readings": str(CASES / "six_weeks.csv")}}
    stforecast.train(config, "training.max_steps=40")
    short_input = f"data.readings={CASES / 'last_twelve_hours.csv'}"
    stforecast.forecast(config, short_input, to=tmp_path / "next.parquet")
    forecast = pd.read_parquet(tmp_path / "next.parquet")
    peak = forecast[forecast.time.dt.strftime("%F %R") == "2025-05-12 08:00"].set_index("location")
    assert len(forecast) == 12 * 2
    assert peak.value.to_dict() == pytest.approx({"Alder": 220, "Birch": 440}, rel=0.1)


def test_weekdays_without_any_reading_are_marked(tmp_path):
    feed = Feed(tmp_path)
    feed.readings.loc[HOURS.weekday >= 5] = np.nan
    feed.write_before(33)  # up to a Friday
    run = stforecast.train(
        feed.config, "horizon=72", "split={validation: 9d, test: 7d}", "training.max_steps=2"
    )
    forecast = (
        stforecast.load(feed.output, run["run"]).forecast(feed.readings[: 33 * 24]).to_pandas()
    )
    is_weekend = forecast.time.dt.weekday >= 5
    assert set(forecast.source[is_weekend]) == {"never_observed"}
    assert set(forecast.source[~is_weekend]) == {"model"}
    assert forecast.lower.isna().equals(is_weekend)


def test_one_location_does_not_decide_the_gate(tmp_path):
    """Averages are best at four locations. The fifth is larger, and now repeats each week."""
    feed, random = Feed(tmp_path), np.random.default_rng(0)
    feed.readings[:] = random.normal([100, 100, 100, 100, 3000], 10, feed.readings.shape)
    feed.readings.loc[HOURS[-21 * 24 :], "e"] += np.tile(random.normal(0, 300, 7 * 24), 3)
    decision = feed.run_night(46, "model={kind: historical_average}")
    assert "Location e alone would decide the gate" in decision["reason"]
    assert decision["run"] == decision["candidate"]


def test_ingest_reports_withheld_readings_and_keeps_them_in_the_snapshot(tmp_path):
    feed = Feed(tmp_path)
    feed.readings.iloc[[5, 24 * LAST_DAY - 1], 0] = -1
    feed.write_before(LAST_DAY)
    summary = stforecast.api.ingest(feed.config)
    assert (summary["withheld"], summary["negative"]) == ({"invalid": 2}, 2)
    assert [(alert["location"], alert["kind"]) for alert in summary["alerts"]] == [("a", "invalid")]
    assert feed.read_table("alerts").start.dt.tz_localize(None).tolist() == [
        HOURS[5],
        HOURS[24 * LAST_DAY - 1],
    ]


def test_nights_post_each_new_alert_and_refusal_once(feed, monkeypatch):
    payloads = []
    monkeypatch.setattr(alerts, "post_json", lambda url, payload, timeout: payloads.append(payload))
    monkeypatch.setenv("STFORECAST_WEBHOOK", "http://127.0.0.1:9/hook")
    feed.readings.loc[HOURS[24 * LAST_DAY] :, "c"] = 0
    feed.readings[24 * (LAST_DAY + 2) :] *= 10
    for day_count in (1, 1, 2, 3):
        feed.run_night(LAST_DAY + day_count)
    summaries = [(row["outcome"], row["new_alert_count"]) for row in payloads]
    assert summaries == [("published", 1), ("refused", 0)]
