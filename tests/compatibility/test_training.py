"""Training continues from a release's checkpoints, snapshots and node vectors."""

import shutil

import pandas as pd
import pytest

import stforecast
from stforecast.api import ingest

# Relative. Non-AVX CPU kernels differ by 3e-8, and zeroed optimizer moments by at least 2e-3.
RESUME_TOLERANCE = 1e-4


def read_epochs(release, run_id):
    epochs = release.read_table("epochs")
    return epochs[epochs.run == run_id].set_index("epoch").sort_index()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("mixer", [], id="muon"),
        pytest.param("dstgcn_dense", ["model.self_term=false"], id="adamw"),
    ],
)
def test_checkpoint_resumes_to_the_same_epochs(release, name, overrides):
    expected = read_epochs(release, release.expected["runs"][name])
    # Without the finished run, which a version with equal run ids would reuse.
    shutil.rmtree(release.output_directory)
    config_path = release.get_config_path(name)
    (planned_run,) = stforecast.study(config_path, *overrides, "study.seeds=1", dry_run=True)[
        "runs"
    ]
    checkpoint_path = release.output_directory / "checkpoints" / f"{planned_run['run']}.safetensors"
    checkpoint_path.parent.mkdir(parents=True)
    shutil.copy(release.directory / "checkpoints" / f"{name}.safetensors", checkpoint_path)

    epochs = read_epochs(release, stforecast.train(config_path, *overrides)["run"])

    # An equal duration shows that an epoch was restored, and not trained again.
    restored_epochs = epochs.index[epochs.seconds == expected.seconds].tolist()
    assert restored_epochs == list(range(1, release.expected["checkpoint_epoch"] + 1))
    columns = ["samples", "train_loss", "validation_mae", "validation_rmse"]
    pd.testing.assert_frame_equal(epochs[columns], expected[columns], rtol=RESUME_TOLERANCE)


def test_node_vectors_are_reused(release):
    directory = release.output_directory / "node_vectors"
    (path,) = directory.iterdir()
    modification_time = path.stat().st_mtime_ns
    stforecast.train(release.get_config_path("dstgcn_dense"), "training.max_steps=1")
    assert list(directory.iterdir()) == [path]
    assert path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("name", ["stid", "stresnet"])
def test_same_files_give_the_same_snapshot_id(release, name):
    old_run = release.read_table("runs").set_index("run").loc[release.expected["runs"][name]]
    assert ingest(release.get_config_path(name))["snapshot"] == old_run.snapshot


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_old_and_new_runs_on_the_same_data_have_the_same_contest(release, from_snapshot):
    old_run = release.read_table("runs").set_index("run").loc[release.expected["runs"]["var"]]
    overrides = [f"data={{snapshot: '{old_run.snapshot}'}}"] if from_snapshot else []
    run_id = stforecast.train(release.get_config_path("var"), "model.history=2", *overrides)["run"]
    assert run_id != old_run.name
    assert release.read_table("runs").set_index("run").contest[run_id] == old_run.contest
