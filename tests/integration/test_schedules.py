"""cluster/submit.py, and the commands of the two schedules, against a real Ray head."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import psutil
import pytest
import yaml
from ray.job_submission import JobStatus, JobSubmissionClient

from cluster.submit import run_job
from tests.support import REPOSITORY, find_free_port, run_command, wait_until
from tests.support.ray_head import start_head

SUBMIT_COMMAND = [sys.executable, REPOSITORY / "cluster" / "submit.py"]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """Return the head's working directory, whose nightly job prints its arguments and exits 2."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "jobs").mkdir()
    (directory / "jobs" / "nightly.py").write_text("import sys; print(sys.argv); sys.exit(2)")
    return directory


@pytest.fixture(scope="module")
def dashboard_url(project_directory):
    port = find_free_port()
    options = {"dashboard_port": port, "dashboard_agent_listen_port": find_free_port()}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(project_directory)
        with start_head(include_dashboard=True, **options):
            monkeypatch.undo()
            yield f"http://127.0.0.1:{port}"


@contextmanager
def start_long_job(dashboard_url, directory, timeout):
    """Yield the submitter once the job runs, and afterwards require that the job has terminated."""
    pid_file = directory / "pid"
    job = ["sh", "-c", f"echo $$ >{pid_file}; exec sleep 600"]
    command = [*SUBMIT_COMMAND, "--address", dashboard_url, "--timeout", timeout, "--", *job]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as submitter:
        try:
            wait_until(lambda: pid_file.exists() and pid_file.read_text())
            yield submitter
            wait_until(lambda: not psutil.pid_exists(int(pid_file.read_text())), 30)
        finally:
            submitter.kill()


def test_a_successful_job_exits_with_0_and_keeps_its_arguments(dashboard_url):
    result = run_command(
        *SUBMIT_COMMAND,
        "--address",
        dashboard_url,
        "--timeout",
        "1m",
        "--",
        "printf",
        "<%s>",
        "a; b",
    )
    assert result.returncode == 0 and "<a; b>" in result.stdout, result.stderr


def test_job_succeeds_if_log_stream_disconnects(dashboard_url, monkeypatch):
    client = JobSubmissionClient(dashboard_url)
    monkeypatch.setattr(client, "tail_job_logs", Mock(side_effect=ConnectionResetError))
    assert run_job(client, ["sleep", "2"], "1m") == 0


def test_job_that_times_out_is_terminated_with_124(dashboard_url, tmp_path):
    with start_long_job(dashboard_url, tmp_path, "1s") as submitter:
        assert submitter.wait(60) == 124


def test_timeout_terminates_job_after_submitter_is_killed(dashboard_url, tmp_path):
    with start_long_job(dashboard_url, tmp_path, "3s") as submitter:
        submitter.kill()


def test_terminating_the_submitter_stops_the_job(dashboard_url, tmp_path):
    with start_long_job(dashboard_url, tmp_path, "10m") as submitter:
        submitter.terminate()
        assert submitter.wait(60) == 143


def test_stopped_job_exits_with_125(dashboard_url, tmp_path):
    client = JobSubmissionClient(dashboard_url)
    with start_long_job(dashboard_url, tmp_path, "10m") as submitter:
        (job,) = (job for job in client.list_jobs() if str(tmp_path) in job.entrypoint)
        client.stop_job(job.submission_id)
        assert submitter.wait(60) == 125 and "was stopped" in submitter.stderr.read()
    assert client.get_job_status(job.submission_id) == JobStatus.STOPPED


def test_crontab_prints_the_output_of_a_failed_job(dashboard_url):
    lines = (REPOSITORY / "cluster" / "crontab").read_text().splitlines()
    (entry,) = (line for line in lines if line[:1].isdigit())
    command = (
        entry.split(maxsplit=5)[5]
        .replace("docker exec stforecast ", "")
        .replace("/home/ray/project", str(REPOSITORY))
        .replace("http://127.0.0.1:8265", dashboard_url)
    )
    result = run_command("sh", "-c", command, env=os.environ | {"STFORECAST_CONFIG": "city.yaml"})
    assert "['jobs/nightly.py', 'city.yaml']" in result.stdout and "exit code 2" in result.stdout


def test_kubernetes_cron_job_propagates_the_exit_code(dashboard_url):
    *_, schedule = yaml.safe_load_all((REPOSITORY / "cluster" / "kubernetes.yaml").read_text())
    (container,) = schedule["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    command = [
        dashboard_url if argument.startswith("http") else argument
        for argument in container["command"]
    ]
    result = run_command(*command, *container["args"], cwd=REPOSITORY)
    assert result.returncode == 2 and "['jobs/nightly.py']" in result.stdout, result.stderr
