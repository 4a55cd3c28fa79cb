"""Nights on simulated exports with corrections, invalid files, late data and retired sensors."""

import pandas as pd
import pytest

import stforecast
from tests.support.nights import DAYS, FIRST_DAY, City


@pytest.fixture
def city(tmp_path):
    city = City(tmp_path, tmp_path / "out")
    city.config["model"] = {"kind": "last_value"}
    return city


def read_published(city):
    forecasts = city.read_table("forecasts").query("published")
    return forecasts[forecasts.origin == forecasts.origin.max()]


@pytest.mark.parametrize("stem", ["0-fix", "2024-10-11-fix", "fix"])
def test_a_conflicting_correction_is_refused_until_duplicates_is_last(city, stem):
    correction = city.export_directory / f"{stem}.csv"
    city.generate_rows(3)[7:8].assign(flow=1).to_csv(correction, index=False)
    refused = city.run_night(FIRST_DAY)
    assert refused["outcome"] == "refused"
    for expected in (f"{stem}.csv, row 2", "2024-10-11.csv, row 9", "data.duplicates: last"):
        assert expected in refused["reason"]

    city.config["data"]["duplicates"] = "last"
    if stem == "0-fix":  # sorts before the file that it corrects
        city.config["data"]["readings"] = [city.config["data"]["readings"], str(correction)]
    assert city.run_night(FIRST_DAY)["outcome"] == "published"
    rows = pd.concat(map(city.generate_rows, range(FIRST_DAY + 1)))
    expected_total = rows.flow.sum() - city.generate_rows(3).flow[7] + 1
    assert city.read_table("quality").total.sum() == expected_total


def test_a_conflict_within_one_file_is_refused(city):
    rows = city.generate_rows(3)
    city.write_export(3, pd.concat([rows, rows[:1].assign(flow=1)]))
    decision = city.run_night(FIRST_DAY)
    assert decision["outcome"] == "refused"
    assert "row 2," in decision["reason"] and "row 122)" in decision["reason"]


@pytest.mark.parametrize("row", ["1970-01-01 00:00:00,a,5", "2024-10-08 00:00:00,a,inf"])
@pytest.mark.parametrize("day_count", [1, 8])
def test_an_invalid_file_is_skipped_only_if_it_holds_few_readings(city, row, day_count):
    for day in range(day_count):
        city.get_export_path(day).unlink()
    city.write_export(0, pd.concat(map(city.generate_rows, range(day_count))))
    with city.get_export_path(0).open("a") as file:
        file.write(f"{row}\n")
    decision = city.run_night(FIRST_DAY)
    assert "2024-10-08.csv" in decision["reason"]
    if day_count == 1:
        assert decision["outcome"] == "published"
    else:
        assert decision["outcome"] == "refused" and "about 47% of the" in decision["reason"]


def test_an_invalid_file_before_the_history_does_not_refuse_a_night(city):
    rows = pd.concat(map(city.generate_rows, range(8)))
    rows["time"] -= pd.Timedelta(weeks=30)
    rows.iloc[0, 0] = pd.Timestamp("1970-01-01")
    rows.to_csv(city.export_directory / "archive.csv", index=False)
    assert city.run_night(FIRST_DAY)["outcome"] == "published"


def test_a_row_ahead_of_all_others_does_not_move_the_origin(city):
    rows = city.generate_rows(FIRST_DAY)
    city.write_export(FIRST_DAY, pd.concat([rows, city.generate_rows(17)[25:26]]))
    decision = stforecast.nightly(city.config, f"nightly.as_of={DAYS[17]:%F}T07:00")
    assert "('a') are ignored" in decision["reason"] and "row 122" in decision["reason"]
    assert set(read_published(city).origin) == {DAYS[17] - pd.Timedelta(hours=1)}


def test_an_expired_forecast_from_data_over_a_day_old_is_refused(city):
    refused = city.run_night(FIRST_DAY, export=False)
    assert refused["outcome"] == "refused" and "already past" in refused["reason"]
    accepted = city.run_night(FIRST_DAY, "nightly.max_age=36h", export=False)
    assert accepted["outcome"] == "published" and "has expired" in accepted["reason"]
    longer = city.run_night(FIRST_DAY, "horizon=27", "name=longer", export=False)
    assert longer["outcome"] == "published" and "expired" not in longer["reason"]


def test_a_short_horizon_is_published_promoted_and_rolled_back_with_a_note(city):
    city.config["horizon"] = 1
    night = city.run_night(FIRST_DAY)
    assert night["outcome"] == "published" and "has expired" in night["reason"]
    run_id = stforecast.train(city.config)["run"]
    city.write_export(17)
    as_of = city.format_as_of(18)  # the data is 26.5 hours old
    assert "has expired" in stforecast.promote(city.config, as_of)["reason"]
    published = read_published(city)
    assert (set(published.run), published.time.min()) == ({run_id}, DAYS[18])
    assert stforecast.rollback(city.config, as_of)["run"] == night["run"]


@pytest.mark.parametrize("sensors", ["abcde", "ab"])
@pytest.mark.parametrize("promote_first", [False, True])
def test_retiring_most_sensors_is_neither_partial_nor_a_data_loss(city, sensors, promote_first):
    first = city.run_night(FIRST_DAY)
    city.config["data"]["retired"] = ["c", "d", "e"]
    if promote_first:
        stforecast.promote(city.config, city.format_as_of(FIRST_DAY), run=first["run"])
    city.write_export(17, city.generate_rows(17, sensors))
    assert city.run_night(17)["outcome"] == "published"
    assert set(read_published(city).location) == {"a", "b"}


def test_stored_models_omit_retired_locations(city):
    first = city.run_night(FIRST_DAY)["run"]
    stforecast.promote(
        city.config, city.format_as_of(FIRST_DAY), run=stforecast.train(city.config)["run"]
    )
    city.config["data"]["retired"] = "c"
    assert stforecast.rollback(city.config)["run"] == first  # from the snapshot: the export is late
    assert set(read_published(city).location) == set("abde")
    assert stforecast.forecast(city.config)["locations"] == 4
    model = stforecast.load(city.output, stforecast.train(city.config)["run"])
    assert set(model.forecast(city.generate_rows(3))["location"].to_pylist()) == set("abde")
