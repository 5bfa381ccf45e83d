"""Keeps a stage going while workers die, nodes drain, and more nodes arrive."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from llm import cluster
from llm.console import say
from llm.interrupts import stop_request
from llm.model.stored import Model
from llm.nodes import draining_nodes, live_nodes
from llm.storage import Location
from llm.train.checkpoint import list_checkpoints
from llm.workers import Workers, await_room, reserve

ATTEMPTS = 3  # From the same checkpoint, not counting those that lost a node or their room.
SETTLE_SECONDS = 5  # Nodes come in bunches, and each restart takes time.


class Watch:
    """Tells one attempt when it should save and end."""

    def __init__(self, workers: Workers, count: int, interrupted: threading.Event) -> None:
        self.count, self.nodes = count, set[str]()
        self._workers, self._interrupted = workers, interrupted
        self._reservations = ExitStack()
        self._spare: Callable[[], int] = int
        self._spare_since: float | None = None
        self._reason: str | None = None

    def running_on(self, nodes: Iterable[str]) -> None:
        """Once the workers have their places, more can be asked for without taking theirs."""
        self.nodes = set(nodes)
        missing = self._workers.most - self.count
        self._spare = self._reservations.enter_context(reserve(self._workers, missing))

    def wants_stop(self) -> bool:
        if not self._reason and (reason := self._find_reason()):
            self._reason = reason
            say(f"{reason}: saving, to go on with other workers")
        return bool(self._reason) or self._interrupted.is_set()

    def close(self) -> None:
        self._reservations.close()

    def _find_reason(self) -> str | None:
        if self.nodes & draining_nodes():
            return "a node has notice to drain"
        self._spare_since = (self._spare_since or time.monotonic()) if self._spare() else None
        if self._spare_since and time.monotonic() - self._spare_since > SETTLE_SECONDS:
            return "there is room for more workers"
        return None


def supervise(
    out: Location, steps: int, workers: Workers, attempt: Callable[[Watch], None]
) -> tuple[Model, dict[str, Any]]:
    """Make attempts until the last step is saved. Returns that checkpoint's model and state."""
    cluster.connect()
    import ray
    from ray.train import TrainingFailedError
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError as StartupTimeout

    failed_at: list[int] = []
    with stop_request("saving a checkpoint; interrupt again to stop at once") as interrupted:
        while True:
            watch = Watch(workers, await_room(workers, interrupted.is_set), interrupted)
            try:
                attempt(watch)
                if interrupted.is_set():
                    raise KeyboardInterrupt
                if final := list_checkpoints(out).get(steps):
                    return Model.open(str(final)), (final / "manifest.json").read_json()["state"]
            except (TrainingFailedError, ray.exceptions.RayError) as error:
                saved = max(list_checkpoints(out), default=0)
                no_room = isinstance(getattr(error, "controller_failure", None), StartupTimeout)
                failed_at += [] if no_room or watch.nodes - live_nodes().keys() else [saved]
                if failed_at.count(saved) >= ATTEMPTS:
                    raise
                reason = [line for line in str(error).splitlines() if line.strip()][-1]
                say(f"a worker failed ({reason[:200]}): restarting from the last checkpoint")
            finally:
                watch.close()
