"""A release's tables are read beside new ones, with the recipes of that release's docs."""

import shutil
from pathlib import Path

import duckdb
import pandas as pd
import pytest

import stforecast
from tests.compatibility.conftest import FIXTURES_DIRECTORY, RELEASES, copy_release
from tests.compatibility.test_nightly import AS_OF, append_next_readings

TABLES = [
    "decisions",
    "epochs",
    "examples",
    "forecasts",
    "locations",
    "metrics",
    "quality",
    "realised",
    "runs",
    "studies",
    "study_runs",
]
# Both queries are from docs/tables.md of commit 75a0cf2.
DIFFERENCES_QUERY = """
    SELECT study, variant, runs, failed, mae_diff, mae_diff_std
    FROM 'results/tables/studies/*.parquet'
    WHERE split = 'test' AND step = 0 AND kind != 'base'
    ORDER BY mae_diff
"""
WORST_LOCATIONS_QUERY = """
    SELECT run, location, mae, coverage
    FROM 'results/tables/locations/*.parquet'
    JOIN 'results/tables/runs/*.parquet' USING (run)
    JOIN 'results/tables/quality/*.parquet' USING (snapshot, location, channel)
    ORDER BY mae DESC LIMIT 10
"""


@pytest.fixture(scope="module", params=RELEASES)
def upgraded_release(request, tmp_path_factory):
    """A release's output after this version has added a file to every table."""
    release = copy_release(request.param, tmp_path_factory.mktemp("upgraded") / request.param)
    config_path = release.get_config_path("study")
    # With the runs of both variants finished, the study starts no Ray.
    stforecast.train(config_path, "training.epochs=2")
    stforecast.train(config_path, "training.epochs=2", "model.width=4")
    stforecast.study(config_path, "training.epochs=2")
    append_next_readings(release)
    stforecast.nightly(release.get_config_path("nightly"), AS_OF)
    return release


@pytest.fixture(scope="module", params=["old_file_first", "new_file_first"])
def mixed_output(request, upgraded_release, tmp_path_factory):
    """Its tables, renamed into one order: pandas and DuckDB take the first file's schema."""
    directory = tmp_path_factory.mktemp(request.param) / "results"
    shutil.copytree(upgraded_release.output_directory / "tables", directory / "tables")
    for table in TABLES:
        old_names = {path.name for path in get_old_directory(upgraded_release, table).iterdir()}
        for path in list((directory / "tables" / table).iterdir()):
            is_first = (path.name in old_names) == (request.param == "old_file_first")
            path.rename(path.with_name(("0" if is_first else "f") + path.name))
    return directory


def get_old_directory(release, table):
    return FIXTURES_DIRECTORY / release.directory.name / "output" / "tables" / table


def read_with_stforecast(output_directory, table):
    return stforecast.results(output_directory, table).to_pandas()


def read_with_pandas(output_directory, table):
    return pd.read_parquet(output_directory / "tables" / table)


def read_with_duckdb(output_directory, table):
    pattern = output_directory / "tables" / table / "*.parquet"
    return duckdb.sql(f"FROM read_parquet('{pattern}', union_by_name=true)").df()


def normalize_rows(frame, columns):
    """Rows as a set of tuples, with None for every reader's representation of null."""
    values = frame[columns].astype(object)
    return set(values.where(values.notna(), None).itertuples(index=False, name=None))


@pytest.mark.parametrize("read_table", [read_with_stforecast, read_with_pandas, read_with_duckdb])
def test_old_rows_are_read_beside_new_rows(upgraded_release, mixed_output, read_table):
    for table in TABLES:
        old_rows = pd.read_parquet(get_old_directory(upgraded_release, table))
        paths = (mixed_output / "tables" / table).iterdir()
        row_count = sum(len(pd.read_parquet(path)) for path in paths)
        rows, columns = read_table(mixed_output, table), list(old_rows.columns)
        assert len(rows) == row_count > len(old_rows), table
        assert normalize_rows(old_rows, columns) <= normalize_rows(rows, columns), table


def test_released_duckdb_queries_read_old_and_new_rows(mixed_output, monkeypatch):
    monkeypatch.chdir(mixed_output.parent)
    study_ids = set(read_with_stforecast(mixed_output, "studies").study)
    assert len(study_ids) == 3
    assert set(duckdb.sql(DIFFERENCES_QUERY).df().study) == study_ids
    expected_errors = read_with_stforecast(mixed_output, "locations").mae.nlargest(10).tolist()
    assert duckdb.sql(WORST_LOCATIONS_QUERY).df().mae.tolist() == expected_errors


def test_old_studies_have_no_diverged_runs(mixed_output):
    assert set(read_with_stforecast(mixed_output, "studies").diverged) == {0}


@pytest.mark.parametrize("name", ["study", "search"])
def test_old_study_is_listed_with_its_scores_and_runs(upgraded_release, name):
    expected, output_directory = upgraded_release.expected[name], upgraded_release.output_directory
    study_id = expected["study"]
    rows = stforecast.results(output_directory, "studies", study=study_id, split="test", step=0)
    assert {row["variant"]: row["mae_mean"] for row in rows.to_pylist() if row["runs"]} == {
        variant: scores["test"]["mae"]
        for variant, scores in expected["variants"].items()
        if scores["runs"]
    }
    runs = stforecast.results(output_directory, "runs", study=study_id).to_pylist()
    assert {run["run"]: run["status"] for run in runs} == {
        run["run"]: run["status"] for run in expected["runs"]
    }


def test_report_shows_old_and_new_results(upgraded_release):
    page = Path(stforecast.report(upgraded_release.output_directory)["report"]).read_text()
    study_ids = set(upgraded_release.read_table("studies").study)
    assert len(study_ids) == 3
    assert [study_id for study_id in study_ids if study_id not in page] == []
    assert upgraded_release.expected["nights"][-1]["reason"] in page
