"""Run a command, or by default a shell, against a temporary local Ray cluster and MinIO server.

    python cluster/rehearse.py ray job submit -- python jobs/tune_dstgcn.py

Both listen on loopback only, with new credentials. The command's `output` is a new bucket, and all
of it is deleted at the end. `minio` must be on PATH.
"""

import argparse
import importlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

REPOSITORY = Path(__file__).resolve().parents[1]
OUTPUT = "s3://rehearsal/stforecast"


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_environment(directory: str, s3_port: int, dashboard_port: int) -> dict[str, str]:
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("AWS_", "RAY_"))
    }
    password = secrets.token_hex(16)
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "STFORECAST_OUTPUT": OUTPUT,
        "STFORECAST_CACHE": f"{directory}/cache",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
        "AWS_ACCESS_KEY_ID": "rehearsal",
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MINIO_ROOT_USER": "rehearsal",
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_UPDATE": "off",
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": directory,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


@contextmanager
def inject_s3_failures(failure_rate: float) -> Iterator[None]:
    """Point AWS_ENDPOINT_URL at the tests' fault-injecting proxy, and report its counts."""
    with mock.patch.object(sys, "path", [str(REPOSITORY), *sys.path]):
        proxy_type = importlib.import_module("tests.support.faulty_proxy").FaultyProxy
    with (
        proxy_type(os.environ["AWS_ENDPOINT_URL"], failure_rate) as proxy,
        mock.patch.dict(os.environ, AWS_ENDPOINT_URL=proxy.url),
    ):
        yield
    print(f"{proxy.injected.total()} of {len(proxy.requests)} S3 requests failed", file=sys.stderr)


@contextmanager
def start_local_cluster(node_count: int = 1, s3_failure_rate: float = 0) -> Iterator[None]:
    """Start Ray and MinIO, and point the environment variables at both for the block."""
    if not shutil.which("minio"):
        sys.exit("There is no minio on PATH. conda-forge has it, as minio-server.")
    s3_port, dashboard_port = find_free_port(), find_free_port()
    with ExitStack() as stack:
        directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="stf-", ignore_cleanup_errors=True)
        )
        environment = build_environment(directory, s3_port, dashboard_port)
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        from ray.cluster_utils import Cluster  # it reads the environment as it is imported

        if s3_failure_rate:
            stack.enter_context(inject_s3_failures(s3_failure_rate))
        Path(directory, "buckets", OUTPUT.split("/")[2]).mkdir(parents=True)
        # A head queries cloud metadata endpoints unless its home directory has this file.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, HOME=directory), chdir(REPOSITORY):
            minio_command = [
                "minio",
                "server",
                "--quiet",
                "--address",
                f"127.0.0.1:{s3_port}",
                f"{directory}/buckets",
            ]
            minio = stack.enter_context(
                subprocess.Popen(minio_command, stdout=subprocess.DEVNULL, start_new_session=True)
            )
            stack.callback(minio.terminate)
            cluster = Cluster(shutdown_at_exit=False)
            stack.callback(cluster.shutdown)
            head_options: dict[str, Any] = {
                "include_dashboard": True,
                "dashboard_port": dashboard_port,
            }
            for index in range(node_count):
                # As on separate machines, each node has its own download cache.
                with mock.patch.dict(os.environ, STFORECAST_CACHE=f"{directory}/cache-{index}"):
                    cluster.add_node(
                        num_cpus=max(1, (os.cpu_count() or 1) // node_count),
                        dashboard_agent_listen_port=find_free_port(),
                        **(head_options if index == 0 else {}),
                    )
        print(
            f"Ray's dashboard is at http://127.0.0.1:{dashboard_port}, and results go to {OUTPUT}",
            file=sys.stderr,
        )
        yield


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1, help="Ray nodes, which share the cores")
    parser.add_argument(
        "--s3-failure-rate",
        type=float,
        default=0,
        help="the fraction of S3 requests that get a 500, a 503 or a dropped connection",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.nodes < 1 or not 0 <= arguments.s3_failure_rate <= 1:
        parser.error("--nodes must be at least 1, and --s3-failure-rate between 0 and 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with start_local_cluster(arguments.nodes, arguments.s3_failure_rate):
        return subprocess.call(arguments.command or [os.getenv("SHELL", "sh")])


if __name__ == "__main__":
    sys.exit(main())
