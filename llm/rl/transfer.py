"""How a bucket of new weights gets from the learners to the engines. It never touches a disk."""

import pickle
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.multiprocessing  # It teaches ForkingPickler to pass a tensor by its handle.
from torch import Tensor

from llm.model.device import local_device

Bucket = dict[str, Tensor]
Route = Literal["store", "handle", "broadcast"]
TIMEOUT = timedelta(minutes=10)


def choose_route(cuda: bool, shared: bool) -> Route:
    """NCCL refuses two ranks on one GPU, so a shared one passes handles to its own memory."""
    return "store" if not cuda else "handle" if shared else "broadcast"


class Link:
    """One end of a route. For a broadcast, the first learner is rank 0 and the engines follow."""

    def __init__(self, route: Route, address: str = "", rank: int = 0, size: int = 1) -> None:
        self._route, self._held = route, Bucket()
        if route == "broadcast" and address:
            store = next(dist.rendezvous(address, rank, size, timeout=TIMEOUT))[0]
            cuda = local_device().type == "cuda"
            kind: Any = getattr(dist, "ProcessGroupNCCL" if cuda else "ProcessGroupGloo")
            self._group = kind(store, rank, size)

    def send(self, bucket: Bucket) -> Any:
        """Returns the parcel that `receive` takes. The memory is held until the next call."""
        self._held = bucket
        if self._route == "store":
            return {name: tensor.view(torch.uint8).numpy() for name, tensor in bucket.items()}
        if self._route == "handle":
            return bytes(ForkingPickler.dumps(bucket))
        for tensor in bucket.values():
            self._group.broadcast([tensor]).wait(TIMEOUT)
        return None

    def receive(self, parcel: Any, shapes: dict[str, torch.Size], dtype: torch.dtype) -> Bucket:
        if self._route == "store":  # Ray maps arrays, where it would copy tensors.
            return {name: torch.from_numpy(array).view(dtype) for name, array in parcel.items()}
        if self._route == "handle":
            return Bucket(pickle.loads(parcel))
        bucket = {
            n: torch.empty(shape, dtype=dtype, device=local_device()) for n, shape in shapes.items()
        }
        for tensor in bucket.values():
            self._group.broadcast([tensor]).wait(TIMEOUT)
        return bucket
