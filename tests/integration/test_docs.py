"""Run the manual's examples, and check its links and source paths."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stforecast.storage.schemas import SCHEMAS
from tests.support import REPOSITORY, run_command
from tests.support.result_factories import write_sample_results

MARKDOWN_PATHS = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


def read_prose(path: Path) -> str:
    """Return the Markdown file's text without its fenced code blocks."""
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def find_relative_links(path: Path) -> list[tuple[Path, str]]:
    """Return the target file and the anchor of each relative link and image."""
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read_prose(path))
    return [((path.parent / (target or path.name)).resolve(), anchor) for target, anchor in links]


def find_anchors(path: Path) -> set[str]:
    """Return the anchors that GitHub generates for the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(path):
    broken_links = [
        (target, anchor)
        for target, anchor in find_relative_links(path)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]
    assert broken_links == []


@pytest.mark.parametrize(
    "path",
    [path for path in MARKDOWN_PATHS if path.name != "CHANGELOG.md"],  # it may name removed files
    ids=lambda path: path.name,
)
def test_named_source_files_exist(path):
    pattern = r"(?<![\w/])(?:benchmarks|cluster|jobs|stforecast|tests)/[\w/-]+\.\w+"
    source_paths = re.findall(pattern, path.read_text("utf-8"))
    assert [name for name in source_paths if not (REPOSITORY / name).exists()] == []


def test_readme_links_to_every_page():
    readme = REPOSITORY / "README.md"
    linked_paths = {target for target, _ in find_relative_links(readme)}
    assert {path.resolve() for path in MARKDOWN_PATHS if path != readme} <= linked_paths


def test_tutorial_produces_an_accurate_forecast(tmp_path):
    page = (REPOSITORY / "docs" / "forecasting.md").read_text()
    (_, sample), (_, config), *steps = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "city.yaml").write_text(config)
    (tmp_path / "exports").mkdir()
    rng = np.random.default_rng(0)
    for day in pd.date_range("2024-02-13", periods=21):
        rows = [
            f"{station};{day:%d.%m.%Y};{hour};{rng.poisson(50 + 40 * min(hour, 24 - hour))};41,5"
            for hour in range(24)
            for station in ("0042", "0107")
        ]
        text = "\n".join([sample.splitlines()[0], *rows])
        (tmp_path / "exports" / f"{day:%F}.csv").write_text(text)

    assert [language for language, _ in steps] == ["sh", "sh", "python"]
    for language, code in steps:
        result = run_command(
            *(["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]), code, cwd=tmp_path
        )
        assert result.returncode == 0, result.stderr
    assert "2024-04-03 23:00:00+02:00" in result.stdout

    forecast = pd.read_csv(tmp_path / "tomorrow.csv", dtype={"location": str})
    assert forecast.location.tolist() == ["0042"] * 24 + ["0107"] * 24
    assert forecast.time[0] == "2024-03-05T00:00:00+01:00"
    expected = 50 + 40 * np.minimum(forecast.step - 1, 25 - forecast.step)
    assert (forecast.value - expected).abs().mean() < 20  # last_value's error is 200


def test_tables_page_lists_every_column_and_its_examples_run(tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "tables.md").read_text()
    for table, schema in SCHEMAS.items():
        section = page.partition(f"### {table}\n")[2].partition("\n#")[0]
        first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(schema.names), table

    write_sample_results(tmp_path / "results")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, namespace)
    assert namespace["by_step"]["mae"].to_pylist()[:4] == [10, 11, 12, 13]
    assert namespace["test_scores"].query("model == 'dstgcn'").mae.tolist() == [
        9,
        10,
        12,
        13,
        17,
        30,
        30,
    ]
    assert namespace["differences"].fetchall()[0][1:] == ("width=32", 1, 1, -1.0, None)
    assert namespace["worst_locations"].fetchall()[0] == ("c0", "7", 3.0, 1.0)
