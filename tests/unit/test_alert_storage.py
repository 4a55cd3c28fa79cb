"""Merging detected episodes into the `alerts` table, and reading it."""

import json
from datetime import timedelta
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import stforecast
from stforecast.cli.commands import app
from stforecast.errors import IncompatibleVersionError, UserError
from stforecast.retraining.alerts import store_alerts
from stforecast.storage import open_store
from stforecast.storage.alerts import get_alerts_key, list_open_alerts, read_alerts
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import get_table_key, write_table
from tests.support.result_factories import START_TIME, build_detected_alerts, create_alert

HOUR = timedelta(hours=1)
SINCE = START_TIME + 10 * HOUR


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def store_rows(store, *rows, name="city", since=SINCE):
    return store_alerts(store, name, build_detected_alerts(*rows), since)


def list_episodes(table):
    return [
        (
            row["location"],
            *(row[key] and (row[key] - START_TIME) / HOUR for key in ("start", "end")),
        )
        for row in table.to_pylist()
    ]


@pytest.mark.parametrize(
    "since", [SINCE, SINCE.replace(tzinfo=None), pd.Timestamp(SINCE).tz_convert("Asia/Tokyo")]
)
def test_stored_rows_are_kept_until_since_and_replaced_after_it(store, since):
    store_rows(store, create_alert("a", end=10), create_alert("b", end=11), create_alert("c"))
    detected = [create_alert("d", end=10), create_alert("e", end=11), create_alert("f", start=5)]
    assert list_episodes(store_rows(store, *detected, since=since)) == [("f", 5, None)]
    assert list_episodes(read_alerts(store, "city")) == [("a", 0, 10), ("e", 0, 11), ("f", 5, None)]


@pytest.mark.parametrize("location", ["a", None])
def test_episode_that_stays_open_keeps_its_start(store, location):
    store_rows(store, create_alert(location, start=2, observed=1))
    other_kind = create_alert(location, "missing", start=7)
    open_alerts = store_rows(store, create_alert(location, start=6, observed=3), other_kind)
    assert list_episodes(open_alerts) == [(location, 7, None), (location, 2, None)]
    assert open_alerts["observed"].to_pylist() == [None, 3]


def test_recurrence_has_its_own_start(store):
    store_rows(store, create_alert("a", start=2))
    store_rows(store, create_alert("a", start=2, end=12), create_alert("a", start=20))
    assert list_episodes(read_alerts(store, "city")) == [("a", 2, 12), ("a", 20, None)]


@pytest.mark.parametrize(
    "rows", [[], [create_alert("a", end=1), create_alert("b", observed=np.nan), create_alert(None)]]
)
def test_unchanged_alerts_are_not_written(store, rows):
    expected = store_rows(store, *rows)
    with mock.patch.object(store, "write") as write:
        assert store_rows(store, *rows[::-1]).equals(expected)
    write.assert_not_called()


def test_corrupt_partition_is_replaced_but_newer_one_is_not(store):
    store.write(get_table_key("alerts", get_alerts_key("city")), b"truncated")
    store_rows(store, create_alert("a", end=1))
    stored = read_alerts(store, "city")
    assert list_episodes(stored) == [("a", 0, 1)]
    newer = stored.replace_schema_metadata({"format": "99"})
    write_table(store, "alerts", get_alerts_key("city"), newer)
    with pytest.raises(IncompatibleVersionError):
        store_rows(store)


def test_large_table_with_local_timestamps_is_converted_to_the_schema(store):
    alerts = build_detected_alerts(create_alert("a", "spike", end=11)).take(np.zeros(200_000, int))
    local_times = alerts["start"].cast(pa.timestamp("ns", "Europe/Paris"))
    alerts = alerts.drop_columns("start").append_column("start", local_times)
    assert len(store_alerts(store, "city", alerts, SINCE)) == 0
    stored = read_alerts(store, "city")
    assert stored.schema == SCHEMAS["alerts"] and len(stored) == 200_000
    assert list_episodes(stored[:1]) == [("a", 0, 11)]


def test_open_alerts_are_json_values_with_sensor_faults_first(store):
    traffic = create_alert(None, "unusual_traffic", start=5, timezone="Europe/Paris")
    store_rows(store, traffic, create_alert("a", "invalid", observed=np.inf, expected=2))
    first, second = json.loads(json.dumps(list_open_alerts(store, "city"), allow_nan=False))
    assert (first["start"], first["observed"], first["expected"]) == (
        "2024-05-01T00:00:00",
        None,
        2,
    )
    assert (second["location"], second["start"]) == (None, "2024-05-01T07:00:00+02:00")


def test_results_filters_alerts(store):
    store_rows(store, create_alert("a", "spike", end=1), create_alert("b"), create_alert(None))
    store_rows(store, create_alert("c"), name="town")

    def query_locations(*options):
        result = CliRunner().invoke(
            app, ["results", store.root, "--table", "alerts", "--json", *options]
        )
        return [row["location"] for row in json.loads(result.stdout)["alerts"]]

    assert query_locations("--name", "town") == ["c"]
    assert query_locations("--where", "kind=spike", "--channel", "flow") == ["a"]
    assert query_locations("--name", "city", "--where", "end=") == ["b", None]
    assert query_locations("--where", "location=") == [None]
    with pytest.raises(UserError, match="The table alerts has no column 'run'"):
        stforecast.results(store.root, "alerts", run="a0")
