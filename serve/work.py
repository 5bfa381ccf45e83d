"""All that the engine does for one HTTP request."""

import asyncio

from serve.deltas import Delta, Updates, gathered
from serve.protocol import Body
from serve.served import Served
from serve.worker import EngineWorker, Order


class Work:
    def __init__(self, served: Served, worker: EngineWorker) -> None:
        self.served, self._worker = served, worker
        self.orders: list[Order] = []
        self._is_open = False

    async def start(self, body: Body) -> Updates:
        """In place of whatever was started before."""
        self.close()
        with self._worker.place_in_queue():
            order = await asyncio.to_thread(self.served.prepare, body)
        self._worker.start(order)
        self.orders.append(order)
        self._is_open = True
        return order.updates()

    async def whole(self, body: Body) -> list[Delta]:
        return await gathered(await self.start(body))

    def close(self) -> None:
        if self._is_open:
            self._worker.close(self.orders[-1])
        self._is_open = False
