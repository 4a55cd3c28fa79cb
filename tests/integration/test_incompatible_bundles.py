"""Intact bundles that this release cannot load, as a newer release or a plug-in may write them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch

import stforecast
from stforecast.errors import CorruptFileError, IncompatibleVersionError
from stforecast.retraining import plans
from tests.support.nights import FIRST_DAY, City


def edit_metadata(directory, change):
    metadata = json.loads((directory / "model.json").read_text())
    change(metadata)
    (directory / "model.json").write_text(json.dumps(metadata))


def set_unknown_kind(directory):
    edit_metadata(directory, lambda fields: fields["config"]["model"].update(kind="future_kind"))


def add_unknown_setting(directory):
    edit_metadata(directory, lambda fields: fields["config"]["model"].update(future_setting=1))


def set_newer_model_version(directory):
    edit_metadata(directory, lambda fields: fields.update(model_version=999))


def rename_tensor(directory):
    path = directory / "weights.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model/future_tensor"] = tensors.pop("model/node")
    path.write_bytes(safetensors.torch.save(tensors))


INCOMPATIBILITIES = [
    (set_unknown_kind, "future_kind"),
    (add_unknown_setting, "future_setting"),
    (set_newer_model_version, "version 999"),
    (rename_tensor, "future_tensor"),
]


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    """Return the output directory and the decision of a night that published a mixer."""
    directory = tmp_path_factory.mktemp("first_night")
    city = City(directory, directory / "out")
    decision = city.run_night(FIRST_DAY)
    assert decision["run"] == decision["candidate"]
    return city.output, decision


@pytest.fixture
def city(first_night, tmp_path):
    city = City(tmp_path, shutil.copytree(first_night[0], tmp_path / "out"))
    city.write_export(FIRST_DAY)
    return city


@pytest.fixture
def bundle_directory(city, first_night):
    return Path(city.output, "models", first_night[1]["run"])


@pytest.mark.parametrize(("modify_bundle", "cause"), INCOMPATIBILITIES)
def test_loading_raises_a_version_error_with_the_cause(
    city, bundle_directory, modify_bundle, cause
):
    modify_bundle(bundle_directory)
    with pytest.raises(IncompatibleVersionError, match=f"{cause}.*Upgrade stforecast") as caught:
        stforecast.load(city.output, bundle_directory.name)
    assert Path(caught.value.path).parent == bundle_directory
    assert "damaged" not in str(caught.value) and "Delete" not in str(caught.value)


@pytest.mark.parametrize(("modify_bundle", "cause"), INCOMPATIBILITIES)
def test_a_night_replaces_the_model_and_records_why(city, bundle_directory, modify_bundle, cause):
    modify_bundle(bundle_directory)
    assert city.get_status(FIRST_DAY)["run"] == bundle_directory.name
    decision = city.run_night(FIRST_DAY + 1)
    assert (decision["outcome"], decision["promoted"]) == ("published", True)
    assert decision["parent"] is None and decision["current_error"] is None
    reason = decision["reason"]
    assert "without the current model" in reason and cause in reason and "damaged" not in reason
    assert reason in city.read_table("decisions").reason.tolist()
    assert decision["run"] in city.read_table("forecasts").query("published").run.tolist()


@pytest.mark.parametrize("file_name", ["model.json", "weights.safetensors"])
def test_a_truncated_file_is_reported_as_corrupt(city, bundle_directory, file_name):
    path = bundle_directory / file_name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(CorruptFileError, match=f"{file_name} is damaged"):
        stforecast.load(city.output, bundle_directory.name)


def test_metadata_without_a_model_section_is_corrupt(city, bundle_directory):
    edit_metadata(bundle_directory, lambda fields: fields["config"].pop("model"))
    with pytest.raises(CorruptFileError, match=r"model\.json is damaged \(config: "):
        stforecast.load(city.output, bundle_directory.name)


def test_night_with_a_newer_plan_raises_without_recording_a_refusal(city, monkeypatch):
    with monkeypatch.context() as newer_release:
        newer_release.setattr(plans, "PLAN_FORMAT", replace(plans.PLAN_FORMAT, version=2))
        newer_release.setattr(plans, "_read_plan", lambda *_: 1 / 0)  # after storing the plan
        with pytest.raises(ZeroDivisionError):
            city.run_night(FIRST_DAY + 1)
    with pytest.raises(IncompatibleVersionError, match="newer stforecast"):
        city.run_night(FIRST_DAY + 1)
    assert city.read_table("decisions").outcome.tolist() == ["published"]
