# For cluster/local.py: Ray's real autoscaler, whose nodes are processes on this machine.
# They declare a GPU each, so jobs ask for GPUs as on a real cluster, and compute on what there is.
cluster_name: raygpt-local
max_workers: 2
idle_timeout_minutes: 0.3
upscaling_speed: 2

provider:
  type: fake_multinode
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true

head_node_type: ray.head.default
available_node_types:
  ray.head.default:
    resources: {CPU: 0}
    node_config: {}
    max_workers: 0
  gpu:
    resources: {CPU: 1, GPU: 1, object_store_memory: 300000000}
    node_config: {}
    min_workers: 0
    max_workers: 2

auth: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
