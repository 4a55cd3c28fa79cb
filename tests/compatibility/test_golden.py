"""A run id reuses a stored result, so no result may change unless a version in the id does."""

import json

import pytest

from stforecast.training import trainer
from tests.compatibility.golden import CASES, GOLDEN_PATH, compute_entry, find_changes

GOLDEN = json.loads(GOLDEN_PATH.read_text())
UPDATE = "run `python -m tests.compatibility.golden`"


@pytest.mark.parametrize("case", CASES)
def test_outputs_defaults_and_run_id_match_their_versions(case, tmp_path):
    entry, golden = compute_entry(case, tmp_path), GOLDEN[case]
    assert entry["versions"] == golden["versions"], UPDATE
    assert find_changes(entry, golden) == [], f"increment a version, and {UPDATE}"
    assert entry["defaults"].keys() == golden["defaults"].keys(), f"for a new setting, {UPDATE}"


def test_changed_schedule_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "WARM_UP_FRACTION", 0.12)
    changes = find_changes(compute_entry("stid", tmp_path), GOLDEN["stid"])
    assert "test mae" in changes and "run_id" not in changes
