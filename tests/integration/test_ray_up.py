"""ray_cluster.yaml through the code of `ray up` and autoscaler v2.

EC2 and IAM are moto's. SSH is replaced by a recorder, so no command runs on a node.
"""

import json
import os
import shutil
import tomllib
from contextlib import chdir
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import boto3
import pytest
import yaml
from botocore.client import BaseClient
from moto import mock_aws
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws import node_provider
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.autoscaler.v2.instance_manager.node_provider import NodeProviderAdapter
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
from ray.core.generated.instance_manager_pb2 import Instance

from tests.support import REPOSITORY, wait_until

CONFIG = yaml.safe_load((REPOSITORY / "ray_cluster.yaml").read_text())
NODE_TYPES = list(CONFIG["available_node_types"])
WORKER_TYPES = [name for name in NODE_TYPES if name != CONFIG["head_node_type"]]
HEAD_IP = "127.0.0.1"
SSH_OUTPUTS = {
    "command -v docker": "/usr/bin/docker",
    "printenv HOME": "/home/ray",
    ".Config.Env": '["HOME=/home/ray"]',
    "/proc/meminfo": "MemAvailable: 16000000 kB",
}


@dataclass
class RecordedNode:
    """Replaces `subprocess` for one node, whose Docker lists no nvidia runtime."""

    commands: list[str] = field(default_factory=list)
    uploads: dict[str, bytes | None] = field(default_factory=dict)  # by path; None for a directory

    def check_output(self, arguments, **_):
        if arguments[0] == "rsync":
            source, destination = Path(arguments[-2]), arguments[-1].partition("/stforecast/")[2]
            self.uploads[destination] = source.read_bytes() if source.is_file() else None
        self.commands.append(arguments[-1])
        outputs = (output for key, output in SSH_OUTPUTS.items() if key in arguments[-1])
        return next(outputs, "").encode()

    check_call = check_output

    def find_command(self, text):
        (command,) = (command for command in self.commands if text in command)
        return command


@dataclass
class LaunchedCluster:
    nodes: dict[str, RecordedNode]  # by node type
    launch_requests: dict[str, dict] = field(default_factory=dict)  # by node type
    head_actions: set[str] = field(default_factory=set)
    terminated_tags: list[dict[str, str]] = field(default_factory=list)


def run_autoscaler(cluster, home):
    """Launch, set up and terminate a worker of each type, from the files that the head received."""
    for path, content in cluster.nodes[CONFIG["head_node_type"]].uploads.items():
        if content:
            Path(path).expanduser().write_bytes(content)
    reader = FileConfigReader(home / "ray_bootstrap_config.yaml")
    config = reader.get_cached_autoscaling_config()
    config.get_config("file_mounts")["/home/ray/project"] = "."  # the mount inside the container
    provider = node_provider.AWSNodeProvider(config.get_provider_config(), CONFIG["cluster_name"])
    cloud = NodeProviderAdapter(provider, reader)

    def list_workers():
        assert not cloud.poll_errors()
        return [n for n in cloud.get_non_terminated().values() if n.node_type in WORKER_TYPES]

    cloud.launch(dict.fromkeys(WORKER_TYPES, 1), "launch")
    wait_until(lambda: len(list_workers()) == len(WORKER_TYPES), interval=0.2)
    for worker in list_workers():
        instance_id, node_type = worker.cloud_instance_id, worker.node_type
        instance = Instance(instance_type=node_type, cloud_instance_id=instance_id)
        RayInstaller(provider, config, cluster.nodes[node_type]).install_ray(instance, HEAD_IP)
        cluster.terminated_tags.append(provider.node_tags(instance_id))
        cloud.terminate([instance_id], "terminate")
    wait_until(lambda: not list_workers(), interval=0.2)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home, checkout = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("checkout")
    shutil.copy(REPOSITORY / "ray_cluster.yaml", checkout)
    (home / ".ray").mkdir()
    cluster = LaunchedCluster({name: RecordedNode() for name in NODE_TYPES})
    call_api = BaseClient._make_api_call

    def record_api_call(client, operation, parameters):
        cluster.head_actions.add(f"{client.meta.service_model.service_name}:{operation}")
        if operation == "RunInstances":
            tags = {tag["Key"]: tag["Value"] for tag in parameters["TagSpecifications"][0]["Tags"]}
            cluster.launch_requests[tags["ray-user-node-type"]] = parameters
        return call_api(client, operation, parameters)

    with (
        chdir(checkout),
        mock.patch.dict(os.environ, HOME=str(home), MOTO_EC2_LOAD_DEFAULT_AMIS="false"),
        mock.patch.object(node_provider, "TAG_BATCH_DELAY", 0),
        mock.patch.object(BaseClient, "_make_api_call", record_api_call),
        mock_aws(),
    ):
        del os.environ["AWS_ENDPOINT_URL"]  # moto intercepts only Amazon's own URLs
        for name in ("stforecast-head", "stforecast-worker"):
            boto3.client("iam").create_instance_profile(InstanceProfileName=name)
        commands.get_or_create_head_node(
            commands._bootstrap_config(CONFIG, no_config_cache=True),
            "ray_cluster.yaml",
            no_restart=False,
            restart_only=False,
            yes=True,
            override_cluster_name=None,
            _runner=cluster.nodes[CONFIG["head_node_type"]],
        )
        cluster.head_actions.clear()  # the earlier calls used the operator's credentials
        run_autoscaler(cluster, home)
    return cluster


@pytest.mark.parametrize("node_type", NODE_TYPES)
def test_every_node_gets_the_container_project_and_token(cluster, node_type):
    node = cluster.nodes[node_type]
    docker_run = node.find_command("docker run")
    has_gpu = "GPU" in CONFIG["available_node_types"][node_type]["resources"]
    assert f"-py311-{'gpu' if has_gpu else 'cpu'} bash" in docker_run
    assert ("--gpus all" in docker_run) == has_gpu
    assert {"TZ=UTC", "RAY_AUTH_MODE=token"} <= set(docker_run.split())
    assert ":/home/ray/project " in docker_run and "home/ray/project/" in node.uploads
    assert ":/home/ray/.ray/auth_token " in docker_run
    assert node.uploads["~/.ray/auth_token"].decode() == os.environ["RAY_AUTH_TOKEN"]


@pytest.mark.parametrize("node_type", NODE_TYPES)
def test_every_node_installs_the_project_with_boto3_before_ray_starts(cluster, node_type):
    node = cluster.nodes[node_type]
    install, start = node.find_command("pip install"), node.find_command("ray start")
    assert node.commands.index(install) < node.commands.index(start)
    assert "docker exec" in install and "cd /home/ray/project" in install
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert ".[aws]" in install and "boto3" in project["optional-dependencies"]["aws"]


def test_the_head_runs_autoscaler_v2_with_the_dashboard_on_loopback(cluster):
    start = cluster.nodes[CONFIG["head_node_type"]].find_command("ray start --head")
    assert "RAY_enable_autoscaler_v2=1" in start and "--dashboard-host=127.0.0.1" in start
    assert "--autoscaling-config=/home/ray/ray_bootstrap_config.yaml" in start


@pytest.mark.parametrize("node_type", WORKER_TYPES)
def test_workers_are_spot_instances_that_join_the_head(cluster, node_type):
    start = cluster.nodes[node_type].find_command("ray start")
    assert f"RAY_HEAD_IP={HEAD_IP}" in start and "--address=$RAY_HEAD_IP:6379" in start
    request = cluster.launch_requests[node_type]
    head_request = cluster.launch_requests[CONFIG["head_node_type"]]
    assert request["InstanceMarketOptions"] == {"MarketType": "spot"}
    for key in ("KeyName", "SecurityGroupIds"):
        assert request[key] == head_request[key]


@pytest.mark.parametrize("node_type", NODE_TYPES)
def test_ray_passes_the_ami_parameter_to_ec2(cluster, node_type):
    image_id = cluster.launch_requests[node_type]["ImageId"]
    assert image_id.startswith("resolve:ssm:/aws/service/deeplearning/ami/x86_64/")


def find_statements(action, resource="*"):
    """Return the statements of the head's policy that allow `action` on `resource`."""

    def matches_any(value, patterns):
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return any(fnmatchcase(value, pattern) for pattern in patterns)

    policy = json.loads((REPOSITORY / "cluster" / "head-policy.json").read_text())
    return [
        statement
        for statement in policy["Statement"]
        if statement["Effect"] == "Allow"
        and matches_any(action, statement["Action"])
        and matches_any(resource, statement["Resource"])
    ]


def test_the_head_policy_allows_every_call_of_the_autoscaler(cluster):
    assert {"ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances"} < cluster.head_actions
    assert [action for action in cluster.head_actions if not find_statements(action)] == []
    (statement,) = find_statements("ec2:TerminateInstances")
    for tags in cluster.terminated_tags:
        condition_keys = {f"aws:ResourceTag/{key}": value for key, value in tags.items()}
        assert statement["Condition"]["StringEquals"].items() <= condition_keys.items()


@pytest.mark.parametrize("node_type", WORKER_TYPES)
def test_the_head_policy_allows_the_role_and_ami_of_a_launch(cluster, node_type):
    request, region = cluster.launch_requests[node_type], CONFIG["provider"]["region"]
    role, parameter = request["IamInstanceProfile"]["Name"], request["ImageId"].rpartition(":")[2]
    assert find_statements("iam:PassRole", f"arn:aws:iam::123456789012:role/{role}")
    assert find_statements("ssm:GetParameters", f"arn:aws:ssm:{region}::parameter{parameter}")
