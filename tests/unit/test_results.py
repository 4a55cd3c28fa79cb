"""`stforecast results`: its filters, and escaping in each table format."""

import csv
import io

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import stforecast
from stforecast.cli.commands import app
from stforecast.reports.table_formats import format_csv, format_latex, format_markdown
from tests.support.result_factories import SPECIAL_NAMES, ResultFactory, write_sample_results


@pytest.fixture(scope="module")
def sample_output(tmp_path_factory):
    output = write_sample_results(tmp_path_factory.mktemp("results")).output
    ResultFactory(output, "town").write_run("t0", 3, snapshot="s2")
    return output


def invoke_results(output, *arguments):
    return CliRunner().invoke(app, ["results", str(output), *arguments], catch_exceptions=False)


def test_filters_on_missing_columns_join_with_runs(sample_output):
    def read_column(table, name, /, **where):
        return stforecast.results(sample_output, table, **where)[name].to_pylist()

    aggregate_filters = {"split": "test", "step": 0}
    assert read_column("metrics", "mae", name="town", **aggregate_filters) == [3, 20]
    filters = {"variant": ["base", SPECIAL_NAMES], "model": "dstgcn", "seed": 1}
    assert read_column("metrics", "mae", **filters, **aggregate_filters) == [12, 17]
    filters = {"name": SPECIAL_NAMES, "status": "failed"}
    assert read_column("studies", "variant", **filters, **aggregate_filters) == ["width=32"]
    assert read_column("quality", "location", run="a0", dead=True) == [SPECIAL_NAMES]
    assert read_column("quality", "location", run="t0") == []


def test_column_selection_keeps_simulated_column(sample_output):
    options = ["--variant", "base", "--split", "test", "--step", "2", "--where", "seed=0"]
    stdout = invoke_results(
        sample_output, *options, "--columns", "model,mae", "--format", "csv"
    ).stdout
    assert stdout.split() == ["model,mae,simulated", "dstgcn,12.0,True", "last_value,22.0,True"]


def test_column_selection_adds_study_id_and_failure_count(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 5)

    def get_column_names():
        return stforecast.results(tmp_path, "studies", ["mae_mean"]).column_names

    factory.write_study("a" * 16, {"base": ("base", {}, {"a": 5})})
    assert get_column_names() == ["mae_mean"]
    factory.write_study("b" * 16, {"base": ("base", {}, {"a": 5, "b": None})})
    assert get_column_names() == ["mae_mean", "study", "runs", "failed"]


@pytest.mark.parametrize(
    ("second_row_changes", "expected_columns"),
    [
        ({"channel": "speed"}, ["channel"]),
        ({"runs": 1}, ["runs"]),
        ({"stopped": 1}, ["runs", "stopped"]),
    ],
)
def test_column_selection_adds_columns_that_distinguish_rows(
    tmp_path, second_row_changes, expected_columns
):
    factory, row = (
        ResultFactory(tmp_path),
        {"channel": "flow", "runs": 3, "failed": 0, "stopped": 0},
    )
    factory.write_run("a", 5)
    factory.write_partition("studies", "a" * 16, [row, row | second_row_changes])
    assert (
        stforecast.results(tmp_path, "studies", ["mae_mean"]).column_names[1:] == expected_columns
    )


def test_study_output_includes_run_id_of_best_variant(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 5)
    factory.write_run("b", 4, width=32)
    factory.write_study("a" * 16, {"base": ("base", {}, {"a": 5}), "slim": ("named", {}, {"b": 4})})
    assert (
        "Lowest validation MAE: slim. Its first seed is run b." in invoke_results(tmp_path).stdout
    )


def test_small_scores_get_more_decimal_places(tmp_path):
    factory = ResultFactory(tmp_path)
    factory.write_run("a", 0.0042)
    assert " 0.0042 " in invoke_results(tmp_path).stdout


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--step", "last"], "step: "),
        (["--where", "colour=red", "--format", "csv"], "no column 'colour'"),
        (["--table", "runs", "--split", "test"], "runs has no column 'split'"),
        (["--where", "failed"], "COLUMN=VALUE"),
        (["--format", "latex", "--json"], "either"),
    ],
)
def test_invalid_options_exit_with_error_message(sample_output, options, expected_message):
    result = invoke_results(sample_output, *options)
    assert (result.exit_code, result.stdout) == (2, "") and expected_message in result.stderr


def test_csv_escapes_formulas():
    values = ["=1+1", "+A1", "-2+3", "@x", "\tx", " =x", "-12.5", 'a,"b"\rc']
    rows = list(csv.reader(io.StringIO(format_csv(pa.table({"id": values, "mae": [-0.125] * 8})))))
    assert [row[0] for row in rows[1:]] == [f"'{text}" for text in values[:6]] + values[6:]
    assert rows[1][1] == "-0.125"


def test_markdown_and_latex_escape_markup():
    table = pa.table({"the_id": ["[a]|<b> *c* _d $5%\n\\e&", None], "mae": [1.23456, 0.00123456]})
    assert format_markdown(table).splitlines() == [
        "| the_id | mae |",
        "| --- | ---: |",
        r"| \[a\]\|\<b\> \*c\* \_d \$5% \\e\& | 1.235 |",
        "|  | 0.00123 |",
    ]
    assert format_latex(table).splitlines()[:5] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"the\_id & mae \\",
        r"\midrule",
        r"{[}a]\textbar{}\textless{}b\textgreater{} "
        r"{*}c{*} \_d \$5\% \textbackslash{}e\& & 1.235 \\",
    ]
