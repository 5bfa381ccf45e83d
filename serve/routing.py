"""Sends each turn of a conversation to the replica that has the earlier turns in its cache."""

import asyncio
import hashlib
import json
from collections import Counter
from typing import Any

import ray
from ray.serve.request_router import RequestRouter

OPENING_CHARACTERS = 1024
BODY_WAIT_SECONDS, BODY_POLLS = 0.05, 25


def opening_of(body: Any) -> str:
    """What all turns of a conversation have in common: the messages up to its first question."""
    if not isinstance(messages := body.get("messages"), list):
        return json.dumps(body.get("prompt"))[:OPENING_CHARACTERS]
    roles = [isinstance(message, dict) and message.get("role") for message in messages]
    return json.dumps(messages[: roles.index("user") + 1 if "user" in roles else 1], sort_keys=True)


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """Each opening ranks the replicas by a hash, so every proxy agrees without keeping a table.

    A replica that is `slack` requests busier than the idlest is passed over.
    """

    def initialize_state(self, slack: int) -> None:
        self._slack = slack
        self._held: dict[str, Any] = {}  # The replica of each request that is under way.

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> Any:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        request_id = pending_request.metadata.internal_request_id
        key = await _peek_opening(request_id) or request_id
        loads = Counter(self._held.values())
        limit = min(loads[replica.replica_id] for replica in candidate_replicas) + self._slack

        def rank(replica: Any) -> tuple[bool, bytes]:
            digest = hashlib.sha256(f"{replica.replica_id.unique_id}{key}".encode()).digest()
            return loads[replica.replica_id] >= limit, digest

        return [[replica] for replica in sorted(candidate_replicas, key=rank)]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        self._held[pending_request.metadata.internal_request_id] = replica_id

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._held.pop(internal_request_id, None)


async def _peek_opening(request_id: str) -> str | None:
    """Ray Serve shows a router no body, so we look where its proxy keeps it for the replica."""
    actors = ray._private.worker.global_worker.actors.values()
    proxies = [actor.http_proxy for actor in actors if hasattr(actor, "http_proxy")]
    inbox = proxies[0].asgi_receive_queues.get(request_id) if proxies else None
    for _ in range(BODY_POLLS if inbox else 0):
        parts = list(inbox._message_queue)  # type: ignore[union-attr]
        if parts and not parts[-1].get("more_body"):
            try:
                return opening_of(json.loads(b"".join(part.get("body", b"") for part in parts)))
            except ValueError, AttributeError, RecursionError:  # The replica will say why.
                return None
        await asyncio.sleep(BODY_WAIT_SECONDS / BODY_POLLS)
    return None
