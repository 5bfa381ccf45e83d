"""The nodes that a cluster has, and those that its autoscaler could add."""

import contextlib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

KUBERNETES_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class NodeType:
    cpus: int
    gpus: int
    most: int

    def __str__(self) -> str:
        return f"{self.most} x ({self.cpus} CPUs, {self.gpus} GPUs)"


def live_nodes() -> dict[str, dict[str, float]]:
    """Each node's resources, by its id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def draining_nodes() -> set[str]:
    """Those that have had notice to go, as a spot machine gets."""
    import ray

    return set(ray._private.state.state.get_draining_nodes())


def node_types() -> list[NodeType]:
    """The cluster at its largest. Without an autoscaler, a lost node may yet be replaced."""
    import ray

    if config := _autoscaler_config():
        return types_in(config)
    nodes = ray.nodes()
    live = [node for node in nodes if node["Alive"]]
    addresses = {node["NodeManagerAddress"] for node in live}
    lost = {n["NodeManagerAddress"]: n for n in nodes if n["NodeManagerAddress"] not in addresses}
    shapes = Counter(_shape(node["Resources"]) for node in [*live, *lost.values()])
    return [NodeType(*shape, count) for shape, count in shapes.items()]


def types_in(config: dict[str, Any]) -> list[NodeType]:
    """Read the config of Ray's autoscaler."""
    most = config.get("max_workers", 2)
    return [
        NodeType(
            *_shape(kind.get("resources", {})),
            1 if name == config["head_node_type"] else min(kind.get("max_workers", most), most),
        )
        for name, kind in config["available_node_types"].items()
    ]


def _shape(resources: dict[str, float]) -> tuple[int, int]:
    return int(resources.get("CPU", 0)), int(resources.get("GPU", 0))


def _autoscaler_config() -> dict[str, Any] | None:
    """Ray has no API for it. A job's driver is on the head, and asks where the autoscaler does."""
    import ray

    if "RAY_CLUSTER_NAME" in os.environ and KUBERNETES_NAMESPACE.exists():
        from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

        with contextlib.suppress(OSError):  # Only an autoscaling head may read its RayCluster.
            name, namespace = os.environ["RAY_CLUSTER_NAME"], KUBERNETES_NAMESPACE.read_text()
            return AutoscalingConfigProducer(name, namespace)()
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        for argument in arguments if ours in arguments else []:
            if argument.startswith("--autoscaling-config="):
                return yaml.safe_load(Path(argument.partition("=")[2]).read_bytes())
    return None
