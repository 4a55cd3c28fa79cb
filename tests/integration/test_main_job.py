"""The README's cluster command, on two Ray nodes and MinIO while one S3 request in ten fails."""

import re
import shlex
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support import REPOSITORY, run_command

OUTPUT = "s3://rehearsal/study"
JOB = f"ray job submit -- python jobs/tune_dstgcn.py jobs/configs/pems08.yaml output={OUTPUT}"
# MinIO ends with the rehearsal, so the tables are read inside it.
COPY_TABLES = f"""
import stforecast
for table in ("runs", "metrics", "studies"):
    stforecast.results("{OUTPUT}", table).to_pandas().to_parquet(table + ".parquet")
"""


@pytest.mark.skipif(not shutil.which("minio"), reason="there is no minio on PATH")
def test_tuning_job_finishes_on_two_nodes_despite_s3_failures(tmp_path):
    daily_profile = 100 + 60 * np.sin(np.arange(3 * 288) * np.pi / 144)
    readings = np.random.default_rng(0).poisson(daily_profile[:, None, None] * np.ones((4, 3)))
    np.savez(tmp_path / "readings.npz", data=readings.astype(float))
    (tmp_path / "roads.csv").write_text("from,to,cost\n0,1,1\n1,2,2\n2,3,1\n")
    overrides = [
        f"data.readings={tmp_path}/readings.npz",
        f"data.graph={tmp_path}/roads.csv",
        "training.epochs=1",
        "study={seeds: 2, sweep: {model.width: [16]}}",
    ]
    script = f"{JOB} {shlex.join(overrides)} && python -c {shlex.quote(COPY_TABLES)}"
    rehearse = [REPOSITORY / "cluster" / "rehearse.py", "--nodes=2", "--s3-failure-rate=0.1"]
    result = run_command(sys.executable, *rehearse, "sh", "-c", script, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 run(s) on the cluster" in result.stdout
    assert "Trial task failed" not in result.stdout  # requests were retried, not whole runs
    assert int(re.search(r"(\d+) of \d+ S3 requests failed", result.stderr)[1]) >= 10

    runs = pd.read_parquet(tmp_path / "runs.parquet")
    assert list(runs.status) == ["finished"] * 4
    metrics = pd.read_parquet(tmp_path / "metrics.parquet")
    scores = metrics.query("model == 'dstgcn' and split == 'test' and step == 0")
    assert sorted(scores.run) == sorted(runs.run) and scores.mae.between(1, 100).all()
    assert set(pd.read_parquet(tmp_path / "studies.parquet").runs) == {2}
