"""The table for a paper, built from result tables with known values."""

import csv
import io
import json
import re
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import stforecast
from stforecast import compare
from stforecast.reports.paper.builder import select_default_steps
from stforecast.reports.scores import read_run_scores
from stforecast.reports.short_runs import TRUNCATION_NOTE
from stforecast.reports.text import format_run
from stforecast.storage import LocalStore
from stforecast.storage.tables import read_rows, write_rows
from tests.compatibility.conftest import FIXTURES_DIRECTORY
from tests.support.result_factories import START_TIME, ResultFactory, write_sample_results
from tests.unit.test_results import invoke_results

PLUGIN = "my_model:MyModel"
MAES = {PLUGIN: (10, 10.1, 10.2), "stid": (10.1, 10.2, 10.6), "gwnet": (15, 15.1, 15.2)}


def write_benchmark(output, hours=13 * 24):
    """Write a study of MAES with a horizon of 12. A score at a step is its MAE plus that step."""
    factory, rng, variants = ResultFactory(output), np.random.default_rng(0), {}

    def draw_noise():
        noise = rng.normal(size=hours)
        return noise - noise.mean()

    baseline_losses = 20 + draw_noise()
    for index, (kind, maes) in enumerate(MAES.items()):
        runs, noise = {f"r{index}{seed}": mae for seed, mae in enumerate(maes)}, draw_noise()
        variants[kind if index else "base"] = ("variant" if index else "base", {}, runs)
        for seed, (run_id, mae) in enumerate(runs.items()):
            factory.write_run(
                run_id, mae, seed, horizon=12, model=kind, parameters=1234, device="cpu"
            )
            epochs = [{"epoch": n, "seconds": 60 + 30 * seed, "samples": 100} for n in (1, 2)]
            factory.write_partition("epochs", run_id, [row | {"run": run_id} for row in epochs])
            factory.write_origin_blocks(run_id, {kind: mae + noise, "last_value": baseline_losses})
    factory.write_study("a" * 16, variants)
    return factory


@pytest.fixture(scope="module")
def benchmark_output(tmp_path_factory):
    return write_benchmark(tmp_path_factory.mktemp("benchmark")).output


def get_rows(output, **options):
    (table,) = compare(output, **options)["tables"]
    return {row["label"]: row for row in table["rows"]}


def list_bold_labels(rows):
    return [label for label, row in rows.items() if any(score["best"] for score in row["scores"])]


def update_rows(factory, table, key, **changes):
    write_rows(
        factory.store, table, key, [x | changes for x in read_rows(factory.store, table, key)]
    )


def parse_markdown(text):
    """Return the paragraphs and cells as a reader sees them, and the kinds of their markup."""
    tokens = MarkdownIt().enable("table").parse(text)
    inlines = [token.children for token in tokens if token.type == "inline"]
    texts = ["".join(child.content for child in children) for children in inlines]
    return texts, {child.type for children in inlines for child in children}


@pytest.mark.parametrize("options", [[], ["--study", "city"]])
def test_markdown_has_scores_costs_and_test_by_default(benchmark_output, options):
    caption, body = invoke_results(benchmark_output, "--format", "markdown", *options).stdout.split(
        "\n\n"
    )
    header, _, *lines = ([cell.strip() for cell in x.split("|")[1:-1]] for x in body.splitlines())
    rows = {cells[0]: dict(zip(header, cells, strict=True)) for cells in lines}
    assert list(rows) == ["last_value", PLUGIN, "stid", "gwnet"]
    assert header[1:13:3] == ["Step 3 MAE", "Step 6 MAE", "Step 12 MAE", "All steps MAE"]
    assert [row["Step 6 RMSE"] for row in rows.values()] == [
        "26.00",
        "**16.10 ± 0.10**",
        "16.30 ± 0.26",
        "21.10 ± 0.10",
    ]
    assert list(rows[PLUGIN].values())[13:] == ["ref.", "1,234", "2", "3.0 min"]
    assert rows["gwnet"]["p"] == r"\<0.001" and float(rows["stid"]["p"]) > 0.2
    for phrase in ("over 3 seeds", f"as {PLUGIN}", "13.0 days", "4 terms", "the 6 pairs"):
        assert phrase in caption


def test_json_csv_text_and_python_give_the_same_table(benchmark_output):
    def print_table(*options):
        return invoke_results(benchmark_output, "--table", "paper", "--step", "2", *options).stdout

    result = compare(benchmark_output, step=2)
    assert json.loads(print_table("--json")) == result
    assert print_table("--format", "latex") == result["latex"]
    assert re.search(r"stid +MAPE +12.30±0.26", print_table())
    rows = list(csv.DictReader(io.StringIO(print_table("--format", "csv"))))
    assert [float(row["mean"]) for row in rows[::3]] == pytest.approx([22, 12.1, 12.3, 17.1])


def test_table_or_columns_option_keeps_stored_rows(benchmark_output):
    options = ["--format", "markdown", "--run", "r00", "--split", "test", "--step", "0"]
    assert (
        "| run | model |" in invoke_results(benchmark_output, "--table", "metrics", *options).stdout
    )
    stdout = invoke_results(benchmark_output, "--columns", "mae", *options).stdout
    assert stdout == "| mae |\n| ---: |\n| 10.000 |\n| 20.000 |\n"


def test_default_steps_follow_the_horizon():
    steps = [select_default_steps(horizon) for horizon in (1, 2, 12, 48)]
    assert steps == [[0], [1, 2, 0], [3, 6, 12, 0], [12, 24, 48, 0]]


def test_rmse_tests_squared_errors_and_validation_is_not_tested(benchmark_output):
    (table,) = compare(benchmark_output, metric="rmse", model=[PLUGIN, "gwnet"])["tables"]
    assert table["significance"]["pairs"][0]["difference"] == pytest.approx(
        10.1**2 - 15.1**2, abs=0.5
    )
    assert "squared error" in table["caption"]
    (table,) = compare(benchmark_output, split="validation", step="all")["tables"]
    assert (table["significance"], table["rows"][0]["scores"][0]["mean"]) == (None, 19)


@pytest.mark.parametrize("study", [None, "city"])
@pytest.mark.parametrize(
    "problem",
    [
        "failed",
        "diverged",
        "running",
        "not started",
        "without stored scores",
        "scored on other targets",
    ],
)
def test_row_with_a_missing_seed_is_marked_and_not_ranked(tmp_path, problem, study):
    factory = write_benchmark(tmp_path)
    if problem in ("not started", "without stored scores"):
        (
            tmp_path
            / "tables"
            / ("runs" if problem == "not started" else "metrics")
            / "r00.parquet"
        ).unlink()
    elif problem == "scored on other targets":
        update_rows(factory, "metrics", "r00", count=99)
    else:
        update_rows(factory, "runs", "r00", status=problem)
    rows = get_rows(tmp_path, study=study)
    assert (rows[PLUGIN]["runs"], rows[PLUGIN]["p_value"]) == (["r01", "r02"], None)
    assert list_bold_labels(rows) == ["stid"] and rows["gwnet"]["p_value"] < 0.01
    markdown = compare(tmp_path, study=study)["markdown"]
    assert f"| {PLUGIN} † |" in markdown and f"† {PLUGIN}: 1 of 3 runs {problem}." in markdown


@pytest.mark.parametrize(("max_steps", "expected_label"), [(8, "stid"), (9, PLUGIN)])
def test_run_that_reaches_max_steps_is_not_ranked(tmp_path, max_steps, expected_label):
    factory = write_benchmark(tmp_path)  # 2 epochs of 4 batches
    for run_id in ("r00", "r01", "r02"):
        config = json.loads(read_rows(factory.store, "runs", run_id)[0]["config"])
        config["training"] |= {"max_steps": max_steps, "batch_size": 32}
        update_rows(factory, "runs", run_id, config=json.dumps(config))
    assert list_bold_labels(get_rows(tmp_path)) == [expected_label]
    assert ("truncated by training.max_steps=8" in compare(tmp_path)["markdown"]) == (
        max_steps == 8
    )

    (study,) = json.loads(invoke_results(tmp_path, "--json").stdout)["studies"]
    assert [x["truncated"] for x in study["variants"].values()] == [3 * (max_steps == 8), 0, 0]
    assert (f"{TRUNCATION_NOTE} of base." in invoke_results(tmp_path).stdout) == (max_steps == 8)


@pytest.mark.parametrize("is_nightly", [False, True])
def test_truncated_run_is_marked_in_its_summary_and_page_unless_nightly(tmp_path, is_nightly):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 5, nightly=is_nightly)
    config = json.loads(read_rows(factory.store, "runs", "a")[0]["config"])
    config["training"] |= {"max_steps": 2, "batch_size": 32}
    update_rows(factory, "runs", "a", config=json.dumps(config))
    update_rows(factory, "epochs", "a", samples=32)
    summary = format_run(read_run_scores(factory.store, "a"))
    page = Path(stforecast.report(tmp_path, run="a")["report"]).read_text()
    note = f"{TRUNCATION_NOTE} of dstgcn."
    assert (note in list(summary)) == (note in page) == (not is_nightly)


def test_narrow_layout_has_the_cells_of_the_wide_one_in_panels(benchmark_output):
    def list_panels(**options):
        lines = compare(benchmark_output, **options)["latex"].splitlines()
        return [x.removesuffix(r" \\").split(" & ")[1:] for x in lines if x.startswith("stid &")]

    panels = list_panels()
    assert list(map(len, panels)) == [6, 6, 4]
    assert list_panels(layout="wide") == [[cell for panel in panels for cell in panel]]


def test_study_in_which_every_run_failed_gives_a_table(tmp_path):
    ResultFactory(tmp_path).write_run("a", None)
    assert get_rows(tmp_path)["dstgcn"]["incomplete"] == "1 of 1 run failed"


def test_contests_get_separate_tables_and_nights_get_none(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 5)
    factory.write_run("b", 9, seed=1, test_size=0.3, contest="d")
    factory.write_run("c", 1, seed=2, nightly=True, contest="e")
    factory.write_run("d", 1, seed=2, backtest=True, contest="f")
    tables = compare(tmp_path)["tables"]
    assert [table["settings"] for table in tables] == [{"split.test": 0.3}, {"split.test": 0.2}]
    assert [table["rows"][1]["runs"] for table in tables] == [["b"], ["a"]]
    assert all(table["rows"][1]["scores"][0]["best"] for table in tables)


def test_code_versions_are_not_pooled_and_no_seed_counts_twice(tmp_path):
    factory = ResultFactory(tmp_path)
    for run_id, seed, code in [
        ("a", 0, "1.3.old"),
        ("b", 2, "1.3.old"),
        ("c", 0, "1.3.new+x"),
        ("d", 0, "1.3.new+y"),
        ("e", 1, "1.3.new+y"),
    ]:
        factory.write_run(run_id, 5, seed, model=PLUGIN, code=code)
    assert get_rows(tmp_path)[PLUGIN]["runs"] == ["d", "e"]
    assert "Not shown: 3 runs" in compare(tmp_path)["latex"]


def test_variants_with_the_same_runs_are_one_row(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 5)
    variants = {
        name: (kind, {}, {"a": 5}) for name, kind in [("base", "base"), ("same", "variant")]
    }
    factory.write_study("a" * 16, variants)
    assert list(get_rows(tmp_path, study="city")) == ["last_value", "same"]


def test_baseline_that_is_also_a_run_is_listed_once(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 5)
    factory.write_run("b", 20, model="last_value")
    assert list(get_rows(tmp_path)) == ["last_value", "dstgcn"]
    factory.write_run("c", 6, seed=1)  # now the baselines are read from a run of dstgcn
    assert list(get_rows(tmp_path)) == ["last_value", "dstgcn"]


def test_labels_of_sweeps_and_renamed_baselines_include_the_model(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 20, model="last_value")
    factory.write_run("b", 5)
    factory.write_run("c", 6, width=8)
    variants = {"base": ("base", {}, {"b": 5}), "width=8": ("sweep", {}, {"c": 6})}
    factory.write_study("a" * 16, variants | {"naive": ("variant", {}, {"a": 20})})
    labels = list(get_rows(tmp_path, study="city"))
    assert labels == ["naive (last_value)", "dstgcn (base)", "dstgcn width=8"]


def test_only_the_selected_trial_of_a_search_is_shown(tmp_path):
    factory = ResultFactory(tmp_path)
    variants = {"base": ("base", {}, {"a": 5})}
    variants |= {"trial 1": ("search", {}, {"b": 4}), "trial 2": ("search", {}, {"c": 3})}
    for run_id, mae in {"a": 5, "b": 4, "c": 3}.items():
        factory.write_run(run_id, mae, width=mae)
    factory.write_study("a" * 16, variants)
    assert list(get_rows(tmp_path, study="city")) == ["last_value", "dstgcn (base)", "trial 2"]
    assert list(get_rows(tmp_path)) == ["last_value", "dstgcn width=5", "dstgcn width=3"]


def test_means_that_print_alike_are_both_bold(tmp_path):
    factory = ResultFactory(tmp_path)
    for kind, mae in {"a": 5.001, "b": 5.004, "c": 5.006}.items():
        factory.write_run(kind, mae, model=kind)
    assert list_bold_labels(get_rows(tmp_path)) == ["a", "b"]


def test_study_name_selects_the_latest_study(tmp_path):
    factory = ResultFactory(tmp_path, "my-city")
    for run_id, key in [("a", "b" * 16), ("b", "a" * 16)]:
        factory.write_run(run_id, 5, model=run_id)
        factory.write_study(key, {"base": ("base", {}, {run_id: 5})})

    def find_studies(study):
        (table,) = compare(tmp_path, study=study)["tables"]
        return {
            table["study"],
            *stforecast.results(tmp_path, "studies", study=study)["study"].to_pylist(),
        }

    assert find_studies("my-city") == {"my-city-aaaaaaaa"}  # older files: by the time of the runs
    assert find_studies("my-city-bbbbbbbb") == {"my-city-bbbbbbbb"}
    update_rows(factory, "study_runs", "b" * 16, updated=START_TIME + timedelta(days=1))
    assert find_studies("my-city") == {"my-city-bbbbbbbb"}  # it was run again, and reused its run
    page = Path(stforecast.report(tmp_path, study="my-city")["report"]).read_text()
    assert "my-city-bbbbbbbb" in page and "my-city-aaaaaaaa" not in page


def test_unfinished_study_is_not_replaced_by_an_earlier_one(tmp_path):
    factory = write_benchmark(tmp_path)
    fields = {"study": "city-bbbbbbbb", "seed": 0, "updated": START_TIME + timedelta(days=1)}
    rows = [
        fields | {"variant": name, "run": run_id}
        for name, run_id in [("stid", "r10"), ("new", "x")]
    ]
    factory.write_partition("study_runs", "b" * 16, rows)
    assert list(get_rows(tmp_path, study="city")) == ["last_value", "stid"]
    markdown = compare(tmp_path, study="city")["markdown"]
    assert "Not started: new." in markdown and "those trained weights" in markdown
    assert "Leaderboard" in Path(stforecast.report(tmp_path, study="city")["report"]).read_text()


def test_rows_without_stored_blocks_are_not_tested(tmp_path):
    write_benchmark(tmp_path)
    (tmp_path / "tables" / "origin_blocks" / "r11.parquet").unlink()
    (table,) = compare(tmp_path)["tables"]
    assert len(table["significance"]["pairs"]) == 3 and table["caption"].endswith("time: stid.")


def test_short_test_span_is_not_tested(tmp_path):
    (table,) = compare(write_benchmark(tmp_path, hours=48).output)["tables"]
    assert table["significance"] is None and "too short" in table["notes"][0]


def test_first_release_gives_a_table_without_a_test():
    directory = FIXTURES_DIRECTORY / "75a0cf2"
    expected = json.loads((directory / "expected.json").read_text())["study"]["variants"]["wide"]
    (table,) = compare(directory / "output", study="simulated-study", step=0)["tables"]
    assert table["rows"][-1]["scores"][0]["mean"] == expected["test"]["mae"]
    assert table["significance"] is None and "earlier release" in table["notes"][0]


def test_names_stay_text_and_simulated_data_is_labelled(tmp_path):
    factory, name = (
        ResultFactory(tmp_path, "50% *a* [b]", simulated=True),
        r"[a|b] <i> _c_ \x $&--λ路",
    )
    factory.write_run("a", 5)
    factory.write_run("b", None, width=8)
    factory.write_study(
        "a" * 16, {"base": ("base", {}, {"a": 5}), name: ("variant", {}, {"b": None})}
    )
    result = compare(tmp_path)
    texts, markup = parse_markdown(result["markdown"])
    assert markup == {"text", "strong_open", "strong_close"}
    assert f"{name} †" in texts and "Model (simulated data)" in texts
    assert texts[0].startswith("Simulated data. Test errors of flow on 50% *a* [b],")
    latex = result["latex"]
    assert (
        r"{[}a\textbar{}b] \textless{}i\textgreater{} \_c\_ \textbackslash{}x \$\&-{}-λ路" in latex
    )
    assert r"{λ}\endcsname{$\lambda$}" in latex and r"{路}\endcsname{[U+8DEF]}" in latex
    assert "Simulated data &" in latex and r"on 50\% {*}a{*}" in latex


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--study", "town"], "The names are: city."),
        (["--model", "unknown"], "No run"),
        (["--step", "13"], "exceeds the horizon, which is 12"),
        (["--step", "-1"], "not a step"),
        (["--split", "gate"], "takes test or validation"),
        (["--metric", "mape"], "takes mae or rmse"),
        (["--layout", "tall"], "takes narrow or wide"),
        (["--channel", "speed"], "not among: flow"),
        (["--where", "status=finished"], "add --table metrics"),
        (["--table", "paper", "--columns", "mae"], "use --step"),
        (["--table", "runs", "--metric", "mae"], "only to --table paper"),
    ],
)
def test_invalid_options_exit_with_error_message(benchmark_output, options, expected_message):
    result = invoke_results(benchmark_output, "--format", "latex", *options)
    assert (result.exit_code, result.stdout) == (2, "") and expected_message in result.stderr


@pytest.mark.parametrize(
    "options", [[], ["--format", "latex"], ["--table", "runs", "--variant", "base"]]
)
def test_each_file_is_read_once(tmp_path, monkeypatch, options):
    write_sample_results(tmp_path).write_run("other", 3, width=2)
    read_counts, read = Counter(), LocalStore.read
    monkeypatch.setattr(
        LocalStore, "read", lambda store, key: read_counts.update([key]) or read(store, key)
    )
    assert invoke_results(tmp_path, *options).exit_code == 0
    assert set(read_counts.values()) == {1}
