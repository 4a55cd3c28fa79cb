"""Run a command as a Ray job with a timeout, for a scheduler.

    python cluster/submit.py --timeout 100m -- python jobs/nightly.py

Unlike `ray job submit`, this exits with 0 only if the job succeeded. The exit code is 124 after
the timeout, 125 if the job was stopped, and otherwise the command's own. The timeout runs on the
cluster, so it ends the job even if this process is killed. SIGTERM or Ctrl-C here stops the job.
"""

import argparse
import asyncio
import shlex
import signal
import sys
import time

from ray.job_submission import JobStatus, JobSubmissionClient

STOPPED_EXIT_CODE = 125
POLL_INTERVAL_SECONDS = 1


async def print_logs(client: JobSubmissionClient, job_id: str) -> None:
    try:
        async for lines in client.tail_job_logs(job_id):
            print(lines, end="", flush=True)
    except Exception as error:  # the job is unaffected
        print(f"The log of job {job_id} was disconnected ({error}).", file=sys.stderr)


def run_job(client: JobSubmissionClient, command: list[str], timeout: str) -> int:
    """Submit `command` and return its exit code. The job is stopped if this call is interrupted."""
    command_with_timeout = ["timeout", "--verbose", "--kill-after=60s", timeout, *command]
    job_id = client.submit_job(entrypoint=f"exec {shlex.join(command_with_timeout)}")
    try:
        asyncio.run(print_logs(client, job_id))
        while not client.get_job_status(job_id).is_terminal():
            time.sleep(POLL_INTERVAL_SECONDS)
    finally:
        job = client.get_job_info(job_id)
        if not job.status.is_terminal():
            client.stop_job(job_id)
    if job.status == JobStatus.SUCCEEDED:
        return 0
    if job.status == JobStatus.FAILED:
        print(f"Job {job_id} failed: {str(job.message).splitlines()[0]}", file=sys.stderr)
        return job.driver_exit_code or 1
    print(f"Job {job_id} was stopped before it finished.", file=sys.stderr)
    return STOPPED_EXIT_CODE


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", help="the dashboard's URL (default: $RAY_API_SERVER_ADDRESS)")
    parser.add_argument("--timeout", required=True, help="such as 90s, 100m or 2h")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    return run_job(JobSubmissionClient(arguments.address), arguments.command, arguments.timeout)


if __name__ == "__main__":
    sys.exit(main())
