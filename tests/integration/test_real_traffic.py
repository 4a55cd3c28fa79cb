"""Real traffic that resembles a fault is kept."""

import numpy as np

import stforecast
from stforecast.data.splits import count_targets
from stforecast.faults.detection import detect_faults
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import Flag
from stforecast.faults.settings import FaultSettings
from tests.support import read_panel


def detect(path, **settings):
    panel = read_panel(str(path), **settings)
    profile = SensorProfile.from_panel(panel.slice_before_step(int(0.6 * len(panel))))
    return detect_faults(panel, profile, FaultSettings())


def get_timestamps(faults):
    return faults.panel.timeline.get_timestamps(np.arange(len(faults.panel)))


def test_new_york_blizzard(public_data):
    faults = detect(public_data / "jonas-nyc/jonas_nyc.npz", start="2015-10-24", interval="30min")
    times = get_timestamps(faults)
    assert not (faults.flags[(times >= "2016-01-23") & (times < "2016-01-25")] >= Flag.SPIKE).any()
    assert not any(network.is_export_error.any() for network in faults.networks)
    assert sum(faults.count_withheld().values()) < 0.001 * faults.flags.size


def test_nights_publish_during_the_blizzard(public_data, tmp_path):
    data = {
        "readings": str(public_data / "jonas-nyc/jonas_nyc.npz"),
        "start": "2015-10-24",
        "interval": "30min",
    }
    config = {"output": str(tmp_path), "data": data, "horizon": 48, "model": {"kind": "last_week"}}
    for day in (23, 24, 25):
        decision = stforecast.nightly(
            config, f"nightly.as_of=2016-01-{day}T00:00", "nightly.history=5w"
        )
        assert decision["outcome"] == "published", decision["reason"]


def test_montevideo_zeros(public_data):
    faults = detect(public_data / "montevideo-bus/boardings.parquet", columns={"location": "stop"})
    assert not faults.flags.any()


def test_madrid_holidays_without_a_calendar(public_data):
    faults = detect(public_data / "m-dense/m_dense.npz", start="2018-01-01", interval="1h")
    is_holiday = (
        get_timestamps(faults).strftime("%m-%d").isin(["01-01", "01-06", "05-01", "08-15", "12-25"])
    )
    assert not np.isin(faults.flags[is_holiday], [Flag.LEVEL_SHIFT, Flag.SPIKE]).any()
    assert not faults.networks[0].is_export_error.any()


def test_los_angeles_jams(public_data):
    faults = detect(public_data / "los-loop/los_speed.csv", start="2012-03-01", interval="5min")
    is_jam = faults.panel.values < 20
    assert is_jam.sum() > 10_000 and not (faults.flags[is_jam] >= Flag.SPIKE).any()


def test_pems08_keeps_its_test_targets(pems08):
    faults = detect(pems08["readings"], **{k: v for k, v in pems08.items() if k != "readings"})
    test_start = int(0.8 * len(faults.panel))
    counts = count_targets(faults.withhold(test_start), 12, (0,))
    assert counts[test_start - 1 : -12].sum() == 7_239_861
