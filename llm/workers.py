"""What a stage asks of the machine or the cluster, and waiting for it."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llm import cluster
from llm.console import say
from llm.errors import UserError, require
from llm.nodes import NodeType, live_nodes, node_types

MOST_WAIT_SECONDS = 3600
NOTICE_SECONDS, GRACE_SECONDS = 30, 3


@dataclass(frozen=True)
class Workers:
    """A worker is a GPU, or else an equal share of a node's cores."""

    least: int
    most: int
    gpu: bool
    threads: int
    room: int = 1  # For how many the cluster has room, at its largest.

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.threads} | ({"GPU": 1} if self.gpu else {})

    def describe(self, count: int) -> str:
        each = " and ".join(f"{amount} {name}" for name, amount in self.resources.items())
        return f"{count} workers with {each} each" if count > 1 else f"a worker with {each}"


def parse_range(value: int | str, flag: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", str(value))
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise UserError(f"{flag} {value}: give a number above 0, or a range such as 2:8")
    return int(match[1]), int(match[2] or match[1])


def request_workers(wanted: int | str | None, flag: str = "--workers") -> Workers:
    """By default, every GPU that is there, or else one node's, or else one worker."""
    if cluster.is_embedded():
        import torch

        gpus = torch.cuda.device_count()
        return fit(wanted or gpus or 1, [NodeType(cluster.cores(), gpus, 1)], flag, "machine")
    cluster.connect()
    types, present = node_types(), sum(node.get("GPU", 0) for node in live_nodes().values())
    return fit(wanted or int(present) or max(kind.gpus for kind in types) or 1, types, flag)


def fit(wanted: int | str, types: list[NodeType], flag: str, place: str = "cluster") -> Workers:
    least, most = parse_range(wanted, flag)
    gpu = any(kind.gpus and kind.most for kind in types)

    def room(threads: int) -> int:
        shares = [min(k.cpus // threads, k.gpus if gpu else k.cpus) * k.most for k in types]
        return sum(shares)

    nodes = ", ".join(map(str, types))
    require(
        least <= room(1),
        f"{flag} {wanted} is too many: this {place} has room for {room(1)}, "
        f"at one {'GPU and one CPU' if gpu else 'CPU'} each, on at most {nodes}",
    )
    most = min(most, room(1))
    widest = 1 if gpu else max(kind.cpus for kind in types)
    threads = max(n for n in range(1, widest + 1) if room(n) >= most)
    return Workers(least, most, gpu, threads, room(threads))


@contextmanager
def reserve(workers: Workers, count: int) -> Iterator[Callable[[], int]]:
    """Ask for room, which an autoscaler sees. Gives a function of how much has been granted."""
    import ray

    groups = [ray.util.placement_group([workers.resources]) for _ in range(count)]
    table = ray.util.placement_group_table
    try:
        yield lambda: sum(table(group)["state"] == "CREATED" for group in groups)
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def await_room(workers: Workers, interrupted: Callable[[], bool] = bool) -> int:
    """Wait until enough workers can start, and say how many can."""
    with reserve(workers, workers.most) as granted:
        await_until(
            lambda: interrupted() or granted() >= workers.least,
            lambda: f"{workers.describe(workers.least)}; there is room for {granted()}",
        )
        patience = time.monotonic() + GRACE_SECONDS
        while granted() < workers.most and time.monotonic() < patience:
            time.sleep(0.1)
        if interrupted():
            raise KeyboardInterrupt
        return max(granted(), workers.least)


@contextmanager
def place_actors(
    workers: Workers, count: int
) -> Iterator[tuple[list[str], Callable[[type, int], Any]]]:
    """Hold `count` workers. Gives their nodes, and a function that puts an actor on one of them.

    Actors can share a worker, and see its GPU. They end with the context.
    """
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def actor(role: type, worker: int) -> Any:
        place = PlacementGroupSchedulingStrategy(group, worker)
        options = {"num_cpus": 0, "num_gpus": 0.01 * workers.gpu, "scheduling_strategy": place}
        return ray.remote(**options)(role).remote()

    group = ray.util.placement_group([workers.resources] * count)
    try:
        await_until(lambda: group.wait(1), lambda: workers.describe(count))
        yield list(ray.util.placement_group_table(group)["bundles_to_node_id"].values()), actor
    finally:
        ray.util.remove_placement_group(group)


def run_on_worker[T](workers: Workers, work: Callable[[], T]) -> T:
    """Run it where a worker would run. On one machine, that is here."""
    if cluster.is_embedded():
        return work()
    # All of them are asked for, so that their nodes start together.
    return map_on_workers(workers, lambda *_: work(), most=1)[0]


def map_on_workers[T](
    workers: Workers, work: Callable[[int, int], T], most: int | None = None
) -> list[T]:
    """Run work(index, count) on each worker that there is room for. One CPU machine is one."""
    if cluster.is_embedded() and not (workers.gpu and workers.most > 1):
        return [work(0, 1)]
    cluster.connect()
    import ray

    count = min(await_room(workers), most or workers.most)
    options = {"num_cpus": workers.threads, "num_gpus": int(workers.gpu), "max_calls": 1}
    task = ray.remote(**options)(lambda work, index: work(index, count))
    stored = ray.put(work)  # As part of a function, what it holds would be limited to 100 MB.
    return gather([task.remote(stored, index) for index in range(count)])


def await_until(ready: Callable[[], bool], what: Callable[[], str]) -> None:
    began = time.monotonic()
    next_notice = began + 0.5
    while not ready():
        now = time.monotonic()
        require(now - began < MOST_WAIT_SECONDS, f"gave up after an hour of waiting for {what()}")
        if now >= next_notice:
            say(f"waiting for {what()}")
            next_notice = now + NOTICE_SECONDS
        time.sleep(0.1)


def gather(calls: list[Any], timeout: float | None = None) -> list[Any]:
    """The results of remote calls. A complaint about the user's input is passed on bare."""
    import ray

    try:
        return ray.get(calls, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise
