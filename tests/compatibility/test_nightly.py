"""Nightly retraining continues from a release's pointers, plans and published forecasts."""

import pandas as pd
import pytest

import stforecast
from stforecast.models.mixer import MixerSettings

AS_OF = "nightly.as_of=2024-01-24T00:00"
NO_DECODER = "model.decoder_after=null"  # the value in bundles that predate the setting


def append_next_readings(release):
    paths = [release.data_directory / name for name in ("readings.csv", "next_readings.csv")]
    pd.concat(map(pd.read_csv, paths)).to_csv(paths[0], index=False)


def get_latest_publisher(release):
    """The run id of the published forecast with the latest origin."""
    forecasts = release.read_table("forecasts").query("published")
    (run_id,) = forecasts.run[forecasts.origin == forecasts.origin.max()].unique()
    return run_id


def read_model_version(release):
    model = stforecast.load(release.output_directory, release.expected["status"]["run"])
    return model.bundle.metadata.model_version


def test_status_is_unchanged(release):
    status = stforecast.status(release.get_config_path("nightly"), AS_OF)
    expected = dict(release.expected["status"])
    expected_realised = expected.pop("realised")
    assert {key: status[key] for key in expected} == expected
    assert status["realised"]["mae"] == expected_realised["mae"]
    assert status["realised"]["origin"] == pd.Timestamp(expected_realised["origin"])


def test_refused_night_keeps_the_current_model(release):
    config_path, current_id = release.get_config_path("nightly"), release.expected["status"]["run"]
    decision = stforecast.nightly(config_path, "nightly.as_of=2024-01-25T00:00")
    assert (decision["outcome"], decision["run"]) == ("refused", current_id)
    assert stforecast.forecast(config_path)["run"] == current_id


@pytest.mark.parametrize("overrides", [[], [NO_DECODER, "training.refit=0"]], ids=str)
@pytest.mark.parametrize("night_index", [0, 1])
def test_repeated_night_is_unchanged(release, night_index, overrides):
    as_of = f"nightly.as_of={release.expected['nights'][night_index]['as_of']}"
    decision = stforecast.nightly(release.get_config_path("nightly"), as_of, *overrides)
    assert (decision["outcome"], decision["run"]) == (
        "unchanged",
        release.expected["status"]["run"],
    )


@pytest.mark.parametrize(
    "override", ["training.seed=7", "training.refit=1", "model.layers=2", "nightly.gate=2d"]
)
def test_repeated_night_with_other_settings_is_trained(release, override):
    as_of = f"nightly.as_of={release.expected['nights'][1]['as_of']}"
    decision = stforecast.nightly(release.get_config_path("nightly"), as_of, override)
    assert decision["outcome"] == "published"


@pytest.mark.parametrize("overrides", [[], [NO_DECODER]], ids=str)
def test_next_night_starts_cold_after_a_model_version_increment(release, overrides, monkeypatch):
    monkeypatch.setattr(MixerSettings, "model_version", read_model_version(release) + 1)
    append_next_readings(release)
    decision = stforecast.nightly(release.get_config_path("nightly"), AS_OF, *overrides)
    assert (decision["outcome"], decision["parent"]) == ("published", None)
    assert decision["current_error"] < decision["baseline_error"]


def test_next_night_starts_warm_from_a_model_of_the_same_version(release, monkeypatch):
    monkeypatch.setattr(MixerSettings, "model_version", read_model_version(release))
    config_path, current_id = release.get_config_path("nightly"), release.expected["status"]["run"]
    append_next_readings(release)
    decision = stforecast.nightly(config_path, AS_OF, NO_DECODER)
    assert (decision["outcome"], decision["parent"]) == ("published", current_id)
    assert decision["current_error"] < decision["baseline_error"]
    assert decision["run"] in (decision["candidate"], current_id)
    status = stforecast.status(config_path, AS_OF)
    assert (status["run"], status["stale"]) == (decision["run"], False)
    # The release's last forecast had no readings to be scored against until this night.
    assert current_id in set(release.read_table("realised").run)


def test_next_night_prunes_the_old_nights(release):
    append_next_readings(release)
    first_night, second_night, _ = release.expected["nights"]
    config_path = release.get_config_path("nightly")
    # After this, the first night's model is neither the current nor the previous one.
    stforecast.promote(config_path, AS_OF, run=release.expected["runs"]["last_value"])
    stforecast.promote(config_path, AS_OF, run=second_night["run"])
    path = release.output_directory / "snapshots" / f"{first_night['snapshot']}.arrow"
    assert path.exists()
    # With a shorter history, this night's data differs from the promotion's.
    stforecast.nightly(config_path, AS_OF, "nightly.keep=1d", "nightly.history=20d")
    assert not path.exists()


@pytest.mark.parametrize("has_readings", [True, False])
def test_rollback_restores_the_previous_model(release, has_readings):
    config_path = release.get_config_path("nightly")
    previous_id = release.expected["nights"][0]["run"]
    assert get_latest_publisher(release) != previous_id
    if has_readings:
        append_next_readings(release)
    else:
        (release.data_directory / "readings.csv").unlink()
    assert stforecast.rollback(config_path, AS_OF)["run"] == previous_id
    assert stforecast.status(config_path, AS_OF)["run"] == previous_id
    assert get_latest_publisher(release) == previous_id


def test_promote_accepts_an_old_run_id(release):
    config_path, run_id = release.get_config_path("nightly"), release.expected["runs"]["stid"]
    assert stforecast.promote(config_path, AS_OF, run=run_id)["promoted"]
    status = stforecast.status(config_path, AS_OF)
    assert (status["run"], status["previous"]) == (run_id, release.expected["status"]["run"])
    assert get_latest_publisher(release) == run_id


def test_promote_defaults_to_the_last_trained_run(release):
    decision = stforecast.promote(release.get_config_path("mixer"), AS_OF)
    assert decision["run"] == release.expected["runs"]["mixer"]
