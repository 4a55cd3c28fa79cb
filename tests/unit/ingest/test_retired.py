"""data.retired, with each layout of readings and graphs."""

from pathlib import Path

import numpy as np
import pytest

from stforecast import UserError
from stforecast.data.snapshot import compute_snapshot_id, write_snapshot
from stforecast.ingest import read_data
from stforecast.ingest.readings import parsed
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.simulation import simulate_city
from stforecast.storage import open_store
from tests.support import write_text

WIDE = "time,c,b,a\n2024-01-01 00:00,3,2,1\n2024-01-01 01:00,6,5,4\n"
LONG = "time,sensor,flow\n" + "".join(
    f"2024-01-01 0{hour}:00,{id_},{3 * hour + value}\n"
    for hour in range(2)
    for value, id_ in enumerate("abc", 1)
)
EDGES = "from,to,weight\na,b,0.9\nb,c,0.8\nc,a,0.5\n"


@pytest.mark.parametrize(
    ("readings", "graph"),
    [
        (LONG + "2024-01-01 00:00,b,99\n2024-01-01 07:13,b,1\n", EDGES),  # invalid rows at b
        (WIDE, EDGES),
        (WIDE, "1,0,0.5\n0.75,1,0\n0,0.25,1\n"),
        (LONG, "a,b,c\n1,0.25,0\n0,1,0.75\n0.5,0,1\n"),
    ],
)
def test_a_retired_location_leaves_the_readings_and_the_graph(tmp_path, readings, graph):
    settings = DataSettings(
        readings=write_text(tmp_path / "counts.csv", readings),
        graph=write_text(tmp_path / "graph.csv", graph),
        locations=write_text(tmp_path / "map.csv", "id,lat,lon\na,1,1\nb,2,2\nc,3,3\n"),
        retired=["b"],
    )
    panel = read_data(settings).panel
    assert (panel.locations, panel.values[..., 0].tolist()) == (("a", "c"), [[1, 3], [4, 6]])
    assert panel.graph.to_adjacency().tolist() == [[1, 0], [0.5, 1]]
    assert panel.coordinates.tolist() == [[1, 1], [3, 3]]


def test_an_array_keeps_the_numbers_of_its_locations(tmp_path):
    np.save(path := tmp_path / "counts.npy", np.arange(12.0).reshape(4, 3))
    graph = write_text(tmp_path / "graph.csv", "from,to,weight\n0,1,1\n2,0,0.5\n")
    settings = DataSettings(
        readings=str(path), graph=graph, start="2024-01-01", interval="1h", retired=1
    )
    panel = read_data(settings).panel
    assert (panel.locations, panel.graph.to_lists()) == (("0", "2"), ([1], [0], [0.5]))


def test_a_snapshot_and_the_parse_cache_are_reused(tmp_path, monkeypatch):
    store = open_store(str(tmp_path / "out"))
    fields = {
        "readings": [write_text(tmp_path / f"{index}.csv", LONG) for index in range(2)],
        "graph": write_text(tmp_path / "graph.csv", EDGES),
    }
    write_snapshot(store, "full", read_data(DataSettings(**fields), store).panel)
    monkeypatch.setattr(parsed, "parse_file", lambda file, _: pytest.fail(f"{file} is parsed"))
    from_files, from_snapshot = (
        read_data(DataSettings(**source, retired="b"), store).panel
        for source in (fields, {"snapshot": "full"})
    )
    assert from_snapshot.locations == ("a", "c")
    assert compute_snapshot_id(from_files) == compute_snapshot_id(from_snapshot)
    assert len(list(Path(store.root, "parsed").iterdir())) == 4


def test_an_unknown_id_is_a_warning_and_all_ids_are_an_error(tmp_path, capsys):
    path = write_text(tmp_path / "counts.csv", LONG)
    assert read_data(DataSettings(readings=path, retired="z")).panel.locations == ("a", "b", "c")
    assert "has no location 'z'" in capsys.readouterr().err
    with pytest.raises(UserError, match="lists every location"):
        read_data(DataSettings(readings=path, retired=list("abc")))


def test_a_grid_cannot_have_retired_cells(tmp_path):
    store, city = open_store(str(tmp_path)), DataSettings(simulated={"grid": True, "days": 1})
    write_snapshot(store, "grid", simulate_city(city.simulated, None))
    with pytest.raises(UserError, match="a grid needs all of its cells"):
        read_data(DataSettings(snapshot="grid", retired="0"), store)


@pytest.mark.parametrize("fields", [{}, {"interval": "2h", "aggregate": "mean"}])
def test_a_file_may_hold_only_a_retired_location(tmp_path, fields):
    for id_ in "ab":
        write_text(tmp_path / f"{id_}.csv", "time,flow\n2024-01-01 00:00,2\n2024-01-01 01:00,2\n")
    settings = DataSettings(readings=f"{tmp_path}/*.csv", layout="per_file", retired="a", **fields)
    panel = read_data(settings).panel
    assert panel.locations == ("b",) and (panel.values == 2).all()
