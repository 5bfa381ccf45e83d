import pytest
import ray
import torch

from llm import cluster
from llm.rl.transfer import Link


@pytest.mark.slow
def test_a_handle_reaches_the_senders_own_memory():
    """Shared memory stands in for CUDA's IPC, which the same pickler passes."""

    def receive(parcel):
        Link("handle").receive(parcel, {}, torch.float32)["w"].add_(1)

    cluster.connect()
    strategy, bucket = torch.multiprocessing.get_sharing_strategy(), {"w": torch.arange(3.0)}
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        ray.get(ray.remote(receive).remote(Link("handle").send(bucket)))
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)
    assert bucket["w"].tolist() == [1, 2, 3]
