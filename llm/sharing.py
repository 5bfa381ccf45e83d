"""Whether the other nodes of a cluster see the files that this one sees."""

import os
import uuid
from collections.abc import Iterable

from llm import cluster
from llm.errors import UserError, require
from llm.nodes import live_nodes, node_types
from llm.storage import Location
from llm.workers import await_until, gather

JOB_FOLDER = "/runtime_resources/working_dir_files/"
ADVICE = "use an s3:// or gs:// URI, or a folder that every node mounts"


def require_shared(
    inputs: Iterable[Location], out: Location | None = None, flag: str = "--out"
) -> None:
    """Refuse a path that is on this node alone, and an `out` that cannot be written."""
    paths = {str(place): str(place) for place in inputs if place.is_local}
    marker = out and out / f".seen-{uuid.uuid4().hex}"
    if marker:
        require(JOB_FOLDER not in marker.uri, f"{flag} would be deleted with the job: {ADVICE}")
        marker.write(b"")
        if marker.is_local:  # Another node may have a folder of the same name.
            paths[str(marker)] = f"{flag} {out}"
    try:
        if missing := paths and not cluster.is_embedded() and _missing_elsewhere(list(paths)):
            raise UserError(f"{paths[missing[0]]} is not on the cluster's other nodes: {ADVICE}")
    finally:
        if marker:
            marker.delete()


def kept(folder: str, copy: Location) -> str:
    """The folder itself or, if it came with a job and will go with it, a copy."""
    if JOB_FOLDER not in folder:
        return folder
    for file in Location.of(folder).files():
        (copy / os.path.relpath(file.uri, folder)).write(file.read())
    return copy.uri


def _missing_elsewhere(paths: list[str]) -> list[str]:
    cluster.connect()
    import ray

    find = ray.remote(num_cpus=0)(lambda: [path for path in paths if not os.path.exists(path)])
    nodes = live_nodes()
    here = nodes.pop(ray.get_runtime_context().get_node_id())
    places = [ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(n, True) for n in nodes]
    calls = [find.options(scheduling_strategy=place).remote() for place in places]
    if not calls:  # Have the autoscaler start one, by asking for what this node lacks.
        types = node_types()
        if not here.get("CPU") and any(kind.cpus for kind in types):
            calls = [find.options(num_cpus=1).remote()]
        elif not here.get("GPU") and any(kind.gpus for kind in types):
            calls = [find.options(num_gpus=1).remote()]
    await_until(
        lambda: not calls or not ray.wait(calls, num_returns=len(calls), timeout=0)[1],
        lambda: "another node, to see whether it shares this one's files",
    )
    return [path for missing in gather(calls) for path in missing]
