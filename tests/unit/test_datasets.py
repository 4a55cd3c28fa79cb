"""The catalogue, the expansion of data.dataset, and the conversions. No test downloads a file."""

import re
import zipfile

import numpy as np
import pandas as pd
import pytest

import stforecast
from stforecast import UserError
from stforecast.config import load_config
from stforecast.datasets import catalogue
from stforecast.ingest import read_data
from stforecast.ingest.datasets import conversions
from stforecast.models.registry import get_model_settings


def load_dataset_config(name, *overrides):
    return load_config(None, [f"data.dataset={name}", *overrides])


@pytest.mark.parametrize("name", catalogue.read_datasets())
def test_protocol_is_a_valid_config_for_its_default_models(name):
    dataset = catalogue.get_dataset(name)
    for kind in dataset.models:
        config = load_dataset_config(name, f"model.kind={kind}")
        assert config.data.graph or not get_model_settings(kind).needs_graph
    assert config.name == name and not config.faults.enabled


def test_every_file_is_used_and_every_download_is_pinned_and_has_a_checksum():
    entries = catalogue.read_file_entries()
    keys = {
        key
        for dataset in catalogue.read_datasets().values()
        for key in catalogue.find_file_keys(dataset.protocol["data"].values())
    }
    sources = catalogue.get_source_files(keys)
    assert keys | sources.keys() == entries.keys()
    for key, source in sources.items():
        is_pinned = re.search(rf"/[0-9a-f]{{40}}/.*{key.partition('/')[2]}$", source.url or "")
        assert source.page or (is_pinned and source.checksum.startswith("sha256:")), key
    assert all(hasattr(conversions, entries[key].conversion) for key in keys - sources.keys())


def test_user_keys_override_the_protocol_one_by_one(tmp_path):
    (tmp_path / "mine.yaml").write_text("data: {dataset: PeMS08, graph: null}\nhorizon: 3\n")
    config = load_config(tmp_path / "mine.yaml", ["split.validation=0.1", "data.target=speed"])
    assert (config.name, config.data.dataset, config.horizon) == ("mine", "pems08", 3)
    assert (config.data.graph, config.data.target) == (None, ("speed",))
    assert (config.split.validation, config.split.test, config.data.missing) == (0.1, 0.2, (0,))
    assert load_dataset_config("pems08").split.validation == 0.2  # the catalogue is unchanged


def test_dumped_config_keeps_a_key_that_the_user_reset_to_its_default():
    config = load_dataset_config("pems08", "data.graph_values=null", "data.inputs=all")
    data = load_config(config.dump_for_training()).data
    assert (data.graph_values, data.inputs, data.readings) == (None, "all", config.data.readings)


def test_unknown_dataset_and_file_are_rejected():
    with pytest.raises(UserError, match=r"no data set 'metr-l'\. Did you mean metr-la\?"):
        load_dataset_config("metr-l")
    with pytest.raises(UserError, match="is not a file of a named data set"):
        read_data(load_config({"data": {"readings": "dataset://../readings.csv"}}).data)


def test_pems_protocol_reads_only_the_target_and_an_undirected_unweighted_graph(tmp_path):
    values = np.arange(1, 46.0).reshape(5, 3, 3)
    values[2, 1, 0] = 0
    np.savez(tmp_path / "a.npz", data=values)
    (tmp_path / "a.csv").write_text("from,to,cost\n0,1,5\n1,0,7\n1,2,9000\n")
    files = f"data.readings={tmp_path}/a.npz", f"data.graph={tmp_path}/a.csv"

    panel = read_data(load_dataset_config("pems08", *files).data).panel
    assert panel.channels == ("flow",) and np.argwhere(~panel.observed).tolist() == [[2, 1, 0]]
    assert panel.graph.to_adjacency().tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    speeds = read_data(load_dataset_config("pems08", *files, "data.target=speed").data).panel
    assert speeds.channels == ("speed",) and (speeds.values == values[..., 2:]).all()
    config = load_dataset_config("pems08", *files, "data.inputs=all")
    assert read_data(config.data).panel.channels == ("flow", "occupancy", "speed")


def test_subway_conversion_skips_nights_and_weekends(tmp_path):
    counts = np.arange(2 * 6 * 72).reshape(2, -1)  # two stations, six working days
    np.savetxt(tmp_path / "in.csv", counts, "%d", ",")
    np.savetxt(tmp_path / "out.csv", 2 * counts, "%d", ",")
    with (tmp_path / "flows.npy").open("wb") as file:
        conversions.convert_subway_flows(tmp_path / "in.csv", tmp_path / "out.csv", file)
    config = load_dataset_config(
        "beijing-subway", f"data.readings={tmp_path}/flows.npy", "data.graph=null"
    )
    panel = read_data(config.data).panel
    steps = panel.find_observed_steps()
    times = panel.timeline.get_timestamps(steps)
    assert times.day_name()[::72].str[:2].tolist() == ["Mo", "Tu", "We", "Th", "Fr", "Mo"]
    assert (str(min(times.time)), str(max(times.time))) == ("05:00:00", "22:45:00")
    assert (panel.values[steps] == np.stack([counts.T, 2 * counts.T], -1)).all()


def test_archive_and_text_conversions_keep_the_content(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "1.5 2\n3 4\n")
    with (tmp_path / "a.txt").open("wb") as file:
        conversions.extract_archive_member(tmp_path / "a.zip", file)
    with (tmp_path / "a.npy").open("wb") as file:
        conversions.convert_text_matrix(tmp_path / "a.txt", file)
    assert np.load(tmp_path / "a.npy").tolist() == [[1.5, 2], [3, 4]]


def test_largest_region_equals_the_published_preprocessing_of_simulated_files(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("STFORECAST_DATASETS", str(tmp_path))
    monkeypatch.delenv("STFORECAST_DATASET_MIRROR", raising=False)
    monkeypatch.setattr(conversions, "LARGEST_CHUNK_SIZE", 2)
    config, directory = load_dataset_config("largest-gla"), tmp_path / "largest"
    with pytest.raises(UserError, match=rf"{directory}/ca_his_raw_2019.h5\n +from .*kaggle"):
        read_data(config.data)
    assert stforecast.list_datasets("largest-gla")["datasets"][0]["status"] == "manual"

    directory.mkdir()
    generator, ids = np.random.default_rng(0), ["900", "400", "700", "800", "110"]
    sensors = {"ID": ids, "Lat": 34 + np.arange(5), "Lng": -118, "District": [12, 4, 7, 8, 11]}
    metadata = pd.DataFrame(sensors).assign(ID2=range(5)).sort_values("ID")  # as a user might
    metadata.to_csv(directory / "ca_meta.csv", index=False)
    np.save(directory / "ca_rn_adj.npy", weights := np.maximum(generator.random((5, 5)), np.eye(5)))
    times = pd.date_range("2019-01-01", periods=90, freq="5min")
    flows = pd.DataFrame(generator.integers(1, 500, (90, 5)).astype(float), times, ids)
    flows.iloc[4:9, 2] = np.nan
    for scale in (1, 2):  # a replaced file is converted again
        (scale * flows).to_hdf(directory / "ca_his_raw_2019.h5", key="t", mode="w")
        panel = read_data(config.data).panel
        expected = (scale * flows).resample("15min").mean().round().fillna(0)[["700", "800", "900"]]
        assert panel.locations == tuple(expected) and panel.channels == ("flow",)
        assert (np.where(panel.observed, panel.values, 0)[..., 0] == expected.to_numpy()).all()
    assert np.allclose(panel.graph.to_adjacency(), weights[np.ix_([2, 3, 0], [2, 3, 0])])
    assert panel.coordinates[:, 0].tolist() == [36, 37, 34]
    assert stforecast.list_datasets("largest-gla")["datasets"][0]["status"] == "cached"
    metadata.assign(District=4).to_csv(directory / "ca_meta.csv", index=False)
    with pytest.raises(UserError, match=r"no sensor in the districts \[7, 8, 12\]"):
        read_data(config.data)
