# For Ray's cluster launcher: an on-demand head, and spot workers that come and go.
# Put the secrets in ./raygpt.env (see docs/cluster.md), then: ray up cluster/aws.yaml
cluster_name: raygpt
max_workers: 16
idle_timeout_minutes: 5 # Long enough for workers to stay between a recipe's stages.

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  # From outside, the launcher's security group lets in SSH alone. `ray dashboard` tunnels through it.

auth:
  ssh_user: ubuntu

file_mounts:
  /tmp/raygpt.env: ./raygpt.env

docker:
  image: REGISTRY/raygpt:0.1.0
  container_name: raygpt
  run_options:
    - --env-file=/tmp/ray_tmp_mount/raygpt/tmp/raygpt.env
    - --env=RAY_AUTH_MODE=token
    - --env=RAY_JOB_STOP_WAIT_TIME_S=120
    - --env=RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=110
    - --stop-timeout=120
    - --ulimit=nofile=65536:65536
  head_run_options: [--shm-size=8g]
  worker_run_options: [--shm-size=256g]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs drivers, and no tasks.
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# The image has everything, and each container is new.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
