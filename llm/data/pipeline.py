"""Ordered Ray Data pipelines."""

import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from llm import cluster
from llm.errors import UserError


def start_bookkeeper() -> None:
    """Call this in the driver, before workers run pipelines.

    Ray Data starts a lasting actor beside its first user, which would keep a GPU node up for ever.
    """
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_stats_actor()


def map_in_order[T](
    task: Callable[[int], T], count: int, ahead_bytes: int | None = None
) -> Iterator[T]:
    """Stream task(0), task(1), ... from Ray Data's workers.

    With `ahead_bytes`, one task runs at a time, and only that far ahead of the reader.
    """
    cluster.connect()  # Or Ray Data would start a Ray of its own, with the dashboard.
    import ray.data

    def run(row: dict[str, Any]) -> dict[str, bytes]:
        try:
            return {"result": pickle.dumps(task(int(row["id"])))}
        except UserError as error:  # Ray would log it as a crash, with a traceback.
            return {"result": pickle.dumps(error)}

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    numbers = ray.data.from_items([{"id": n} for n in range(count)], override_num_blocks=count)
    # Readers take no CPU, or they would wait for ever on nodes whose workers hold them all.
    reader = {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=1)}
    # An embedded Ray has spare logical CPUs, and each more process would take seconds to start.
    limited = cluster.is_embedded() and count > cluster.cores()
    most = ray.data.TaskPoolStrategy(size=cluster.cores() if limited else None)
    dataset = numbers.map(run, **(reader if ahead_bytes else {"num_cpus": 1, "compute": most}))
    options = dataset.context.execution_options
    options.preserve_order = True
    if ahead_bytes:
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=ahead_bytes)
        options.resource_limits = limits
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in map(pickle.loads, batch["result"].to_pylist()):
            if isinstance(result, UserError):
                raise result
            yield result
