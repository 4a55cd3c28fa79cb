"""A writable copy of each release's stored output. All of its data is simulated."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import yaml

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
RELEASES = sorted(path.name for path in FIXTURES_DIRECTORY.iterdir() if path.is_dir())


@dataclass(frozen=True)
class Release:
    """A copy of the files that write_fixture.py wrote with one release."""

    directory: Path
    expected: dict

    @property
    def output_directory(self):
        return self.directory / "output"

    @property
    def data_directory(self):
        return self.directory / "simulated_data"

    def get_config_path(self, name):
        return self.data_directory / f"{name}.yaml"

    def read_table(self, table):
        return pd.read_parquet(self.output_directory / "tables" / table)


def copy_release(name, directory):
    """Copy the fixture of release `name`, and set each config's `output` to the copy."""
    shutil.copytree(FIXTURES_DIRECTORY / name, directory)
    release = Release(directory, json.loads((directory / "expected.json").read_text()))
    for path in release.data_directory.glob("*.yaml"):
        config = yaml.safe_load(path.read_text()) | {"output": str(release.output_directory)}
        path.write_text(yaml.safe_dump(config))
    return release


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    return copy_release(request.param, tmp_path / "release")
