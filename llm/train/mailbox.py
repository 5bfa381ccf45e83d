"""An actor between a stage's first worker and its driver. It imports little, to start quickly."""

from typing import Any

import ray

Event = tuple[str, Any]


@ray.remote(num_cpus=0)
class Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._stop = False

    def post(self, event: Event) -> bool:
        """Returns whether the driver wants the run to stop."""
        self._events.append(event)
        return self._stop

    def collect(self, stop: bool) -> list[Event]:
        events, self._events, self._stop = self._events, [], stop
        return events


class Sender:
    """The worker's end. It never waits, but for a failure."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox
        self._replies: list[Any] = []

    def post(self, kind: str, content: Any) -> None:
        self._replies.append(self._mailbox.post.remote((kind, content)))

    def fail(self, message: str) -> None:
        ray.get(self._mailbox.post.remote(("fail", message)))

    def wants_stop(self) -> bool:
        if not self._replies:
            return False
        ready, self._replies = ray.wait(self._replies, num_returns=len(self._replies), timeout=0)
        return any(ray.get(ready))
