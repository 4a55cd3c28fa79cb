"""What changes a run's id, and what does not."""

from dataclasses import replace

import pytest

from stforecast.config import load_config
from stforecast.data.splits import SplitSettings
from stforecast.models.mixer import MixerSettings
from stforecast.models.registry import BUILT_IN_MODELS
from stforecast.models.stid import STIDSettings
from stforecast.runs import run as run_module
from stforecast.runs.run import Run
from stforecast.training.settings import TrainingSettings


def create_run(*overrides):
    config = load_config(None, ["model={kind: stid}", "training={}", *overrides])
    return Run(config, "snapshot", (0,), simulated=True, label="")


@pytest.mark.parametrize(
    "override",
    ["name=other", "output=elsewhere", "resources.workers=2", "training.seed=0", "study.seeds=9"],
)
def test_names_resources_and_explicit_defaults_keep_the_id(override):
    assert create_run(override).id == create_run().id


def test_each_deciding_setting_changes_the_id():
    overrides = [
        "model.width=3",
        "model.kind=mixer",
        "training.seed=1",
        "horizon=2",
        "split.test=3d",
    ]
    runs = [create_run(), *map(create_run, overrides)]
    runs += [replace(runs[0], parent_id="parent"), replace(runs[0], snapshot_id="other")]
    assert len({run.id for run in runs}) == len(runs)


@pytest.mark.parametrize(
    ("section", "base"),
    [("model", STIDSettings), ("training", TrainingSettings), ("split", SplitSettings)],
)
def test_new_setting_changes_the_id_only_if_it_is_not_the_default(section, base, monkeypatch):
    class ExtendedSettings(base):
        new_setting: int = 1

    run = create_run()
    expected_id, stored = run.id, dict(getattr(run.config, section))
    if section == "model":
        monkeypatch.setitem(BUILT_IN_MODELS, "stid", ExtendedSettings)

    def compute_id(**fields):
        settings = ExtendedSettings(**stored, **fields)
        return replace(run, config=run.config.model_copy(update={section: settings})).id

    assert compute_id() == expected_id != compute_id(new_setting=2)


def test_model_version_changes_only_that_models_ids(monkeypatch):
    stid_id, mixer_id = create_run().id, create_run("model.kind=mixer").id
    monkeypatch.setattr(MixerSettings, "model_version", MixerSettings.model_version + 1)
    assert create_run().id == stid_id and create_run("model.kind=mixer").id != mixer_id


def test_training_version_changes_the_id_but_not_the_comparison_id(monkeypatch):
    run = create_run()
    run_id, comparison_id = run.id, run.comparison_id
    monkeypatch.setattr(run_module, "TRAINING_VERSION", run_module.TRAINING_VERSION + 1)
    assert create_run().id != run_id and create_run().comparison_id == comparison_id
