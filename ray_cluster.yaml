# A Ray cluster on AWS: a CPU head, and spot GPU workers that start when a job needs them.
# Set YOUR-BUCKET and the region, and see docs/operations.md. Run `ray up` from this directory.
cluster_name: stforecast
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: stforecast
  image: rayproject/ray:2.61.0-py311-cpu  # the autoscaler needs this key; head_image is no substitute
  worker_image: rayproject/ray:2.61.0-py311-gpu
  run_options:
    - --env RAY_AUTH_MODE=token  # `ray up` copies your token to the nodes
    - --env TZ=UTC  # Ray's images set America/Los_Angeles
    - --env STFORECAST_CONFIG=/home/ray/project/jobs/configs/pems08.yaml
    - --env STFORECAST_OUTPUT=s3://YOUR-BUCKET/stforecast

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs drivers, and no training
    node_config:
      InstanceType: m6i.xlarge
      # Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04), which EC2 looks up at launch.
      # torch needs NVIDIA driver 580 or newer, and Ray's default AMI is too old for that.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: stforecast-head}  # with both policies in cluster/
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    docker:
      worker_run_options: [--gpus all]  # also where Docker lists no nvidia runtime
    node_config:
      InstanceType: g5.xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: stforecast-worker}  # with cluster/bucket-policy.json
      BlockDeviceMappings: *disk

file_mounts:
  /home/ray/project: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# These replace Ray's defaults, which install a nightly Ray and open the dashboard to the network.
setup_commands: []  # a worker would run these twice
head_setup_commands: &setup
  # s3fs replaces the image's botocore, so the autoscaler's boto3 is installed along with it.
  - cd ~/project && pip install --constraint constraints.txt --editable '.[aws]'
worker_setup_commands: *setup
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; cd ~/project; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
