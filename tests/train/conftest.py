import sys

import pytest
import ray
import torch

from llm import cluster
from llm.hardware import Hardware
from llm.model.memory import Sharding
from llm.train.group import Group

HARDWARE = Hardware(cuda=False, threads=1, memory=1 << 32, dtype=torch.float32, compiler=False)


@pytest.fixture(scope="module")
def on_workers(request):
    """Runs function(group) on two real workers, which stay up for the module."""
    cluster.connect()
    ray.cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    hardware = HARDWARE

    @ray.remote(num_cpus=0)
    class Worker:
        def join(self, address, rank):
            self.group = Group.join(address, rank, Sharding(2, 0), hardware)

        def run(self, function):
            return function(self.group)

    workers, address = [Worker.remote(), Worker.remote()], cluster.rendezvous()
    ray.get([worker.join.remote(address, rank) for rank, worker in enumerate(workers)])
    yield lambda function: ray.get([worker.run.remote(function) for worker in workers], timeout=120)
    for worker in workers:
        ray.kill(worker)
