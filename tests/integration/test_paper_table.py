"""The table for a paper from real runs: its stored errors, its imports, and its LaTeX."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import stforecast
from stforecast import backends, compare
from tests.support import run_command
from tests.support.result_factories import write_sample_results
from tests.unit.test_paper import write_benchmark

HOUR_COUNT, TEST_HOURS, HORIZON = 110 * 24, 25 * 24, 3


@pytest.fixture(scope="module")
def readings():
    daily_cycle = 100 + 60 * np.sin(np.arange(HOUR_COUNT) * np.pi / 12)
    scales = np.array([[1, 2], [2, 3], [3, 5]])
    values = np.random.default_rng(0).poisson(daily_cycle[:, None, None] * scales).astype(float)
    values[: -TEST_HOURS - 300, 0] = np.nan  # an untrained location, which a fallback serves
    return values


@pytest.fixture(scope="module")
def study_output(readings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    np.savez(directory / "flows.npz", data=readings)
    data = {"readings": str(directory / "flows.npz"), "start": "2024-01-01", "interval": "1h"}
    variants = {
        "last_week": {"model": {"kind": "last_week"}},
        "short": {"training.max_steps": 2},
        "one step": {"model": {"kind": "last_day"}, "horizon": 1},
    }
    config = {
        "name": "city",
        "output": str(directory / "out"),
        "data": data | {"channels": ["inflow", "outflow"]},
        "split": {"validation": "14d", "test": "25d"},
        "faults": {"enabled": False},
        "horizon": HORIZON,
        "model": {"kind": "stid", "width": 4},
        "training": {"epochs": 1, "precision": "float32"},
        "study": {"seeds": 2, "variants": variants},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "select_executor", backends.open_in_process_executor)
        return stforecast.study(config)["output"]


def test_blocks_pool_to_the_stored_metrics(study_output):
    blocks = stforecast.results(study_output, "origin_blocks").to_pandas()
    totals = blocks[["mae", "mse"]].mul(blocks["count"], axis=0).assign(count=blocks["count"])
    totals = totals.groupby([blocks.run, blocks.model, blocks.channel]).sum()
    channels = ["inflow", "outflow"]
    metrics = stforecast.results(study_output, split="test", step=0, channel=channels).to_pandas()
    expected = metrics.set_index(["run", "model", "channel"]).sort_index()
    assert totals.index.equals(expected.index) and totals["count"].equals(expected["count"])
    np.testing.assert_allclose(
        totals.div(totals["count"], axis=0)[["mae", "mse"]], expected[["mae", "mse"]]
    )


def test_blocks_hold_the_errors_of_their_own_origins(study_output, readings):
    filters = {"variant": "last_week", "model": "last_value", "channel": "outflow"}
    blocks = stforecast.results(study_output, "origin_blocks", **filters).to_pandas()
    origins = np.arange(HOUR_COUNT - TEST_HOURS - 1, HOUR_COUNT - HORIZON)
    targets = readings[origins[:, None] + np.arange(1, HORIZON + 1), :, 1]
    errors = np.abs(targets - readings[origins, None, :, 1])
    np.testing.assert_allclose(blocks.mae, errors.reshape(len(origins) // 2, -1).mean(1), rtol=1e-4)
    assert str(blocks.start[0]) == "2024-03-25 23:00:00+00:00"


def test_study_gives_a_table_for_each_horizon(study_output):
    first, second = compare(study_output, study="city")["tables"]
    assert (first["steps"], second["steps"]) == ([1, 2, 3, 0], [0])
    rows = {row["label"]: row for row in first["rows"]}
    assert len(rows["last_week"]["runs"]) == 1  # one run serves both seeds
    assert "max_steps=2" in rows["short"]["incomplete"] and rows["short"]["p_value"] is None
    assert rows["last_value"]["p_value"] < 0.01
    summaries = stforecast.results(study_output, "studies", variant="base", split="test", step=0)
    for summary in summaries.to_pylist():
        options = {"study": "city", "variant": "base", "channel": summary["channel"], "step": 0}
        (table,) = compare(study_output, **options)["tables"]
        score = table["rows"][-1]["scores"][0]
        assert (score["mean"], score["std"]) == (summary["mae_mean"], summary["mae_std"])


def test_results_command_does_not_import_torch(study_output):
    code = "from stforecast.cli.commands import app; app()"
    arguments = ["results", study_output, "--format", "latex"]
    result = run_command(sys.executable, "-X", "importtime", "-c", code, *arguments)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert r"\bottomrule" in result.stdout and "pyarrow" in modules
    assert not modules & {"torch", "ray", "matplotlib"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_a_one_column_article_at_90_percent_or_more(study_output, tmp_path):
    unscaled = compare(write_benchmark(tmp_path / "twelve_steps").output)["latex"]
    special = compare(write_sample_results(tmp_path / "special").output, layout="wide")["latex"]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    body = (
        special
        + compare(study_output)["latex"]
        + r"\renewcommand{\resizebox}[3]{\scalebox{0.9}{#3}}"
        + unscaled
    )
    (tmp_path / "paper.tex").write_text(preamble + rf"\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0 and b"Overfull" not in result.stdout, result.stdout
