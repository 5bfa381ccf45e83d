"""`raygpt check`: try on a new cluster, in small, everything that a long run depends on."""

import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from llm import cluster
from llm.console import output
from llm.data.bpe import new_tokenizer
from llm.data.sequences import Sequence
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.errors import require
from llm.hardware import probe_hardware
from llm.model.config import preset
from llm.model.device import local_device
from llm.model.stored import Model
from llm.nodes import live_nodes
from llm.runs import Result
from llm.storage import Location
from llm.train.checkpoint import Checkpoints
from llm.train.group import Group
from llm.train.learner import Learner
from llm.train.objectives import NEXT_TOKEN
from llm.train.optimizer import Rates
from llm.train.plan import Plan, Workload, make_plan
from llm.train.settings import Training
from llm.workers import await_room, gather, place_actors, request_workers

SECONDS_EACH = 55
IDS = list(range(10, 74))
EXAMPLES = [(Sequence.continuing(IDS[:1], IDS[1:]),)]
ADVICE = {
    "storage": "Give every node the store's credentials and endpoint, or mount the folder on each.",
    "all-reduce": "Let the workers reach each other on all ports. With several network cards, set "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. Give /dev/shm several GB.",
    "ZeRO step": "Give every node the same image, and a GPU driver that suits its torch.",
    "save and resume": "Let the workers write, list and delete under --out.",
    "weights to an engine": "Let the nodes reach each other's object stores, and enlarge /dev/shm.",
}


@dataclass(frozen=True, kw_only=True)
class CheckSettings:
    out: str
    """Where runs will be stored. A few files are written below it, and deleted."""
    workers: int | str | None = None
    """A number, or MIN:MAX. Default: one a GPU, or else one."""


def check(settings: CheckSettings) -> Result:
    """Each trial has under a minute, once the workers are up."""
    workers = request_workers(settings.workers)
    folder, found = Location.of(settings.out) / f"check-{uuid.uuid4().hex[:8]}", {}
    cluster.connect()
    count, tokenizer = await_room(workers), new_tokenizer([], vocab_size=512)
    model = Model.new(preset("tiny", tokenizer.size), tokenizer, 0)
    hardware = probe_hardware(workers, "fp32")
    work = Workload(len(IDS), len(IDS), 0, ragged=False)
    plan = make_plan(Training(out="", zero=3), model.config, work, workers, hardware).on(count)

    with place_actors(workers, count) as (_, place):
        probes, engines = ([place(Probe, worker) for worker in range(count)] for _ in range(2))

        def first(calls: list[Any]) -> str:
            return gather(calls, SECONDS_EACH)[0]

        def all_reduce() -> str:
            address = probes[0].address.remote()
            return first(
                [p.all_reduce.remote(plan, rank, address) for rank, p in enumerate(probes)]
            )

        def send_weights() -> str:
            sent = [probe.weights.remote() for probe in probes]
            return first([engine.receive.remote(model, sent[0]) for engine in engines] + sent)

        trials: dict[str, Callable[[], str]] = {
            "storage": lambda: _try_storage(folder),
            "all-reduce": all_reduce,
            "ZeRO step": lambda: first([probe.learn.remote(model, plan) for probe in probes]),
            "save and resume": lambda: first([probe.resume.remote(folder) for probe in probes]),
            "weights to an engine": send_weights,
        }
        for name, trial in trials.items():
            try:
                found[name] = trial()
            except Exception as error:
                reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
                output.print(f"FAILED  {name}: {reason}\n        {ADVICE[name]}")
                return {"passed": found, "failed": {name: reason}, "exit_status": 1}
            finally:
                if name in ("storage", "save and resume"):
                    with contextlib.suppress(OSError):
                        folder.delete()
            output.print(f"ok      {name}: {found[name]}")
    return {"passed": found, "failed": {}}


def _try_storage(folder: Location) -> str:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    @ray.remote(num_cpus=0)
    def answer(node: str) -> None:
        host = ray.util.get_node_ip_address()
        require((folder / "head").is_file(), f"the node at {host} does not see {folder}")
        (folder / node).write((folder / "head").read())

    (folder / "head").write(b"raygpt")
    places = {node: NodeAffinitySchedulingStrategy(node, soft=False) for node in live_nodes()}
    gather(
        [answer.options(scheduling_strategy=p).remote(n) for n, p in places.items()], SECONDS_EACH
    )
    require(len(folder.files()) == len(places) + 1, "the head does not see what other nodes wrote")
    return f"{len(places)} nodes read and wrote"


class Probe:
    """One worker's part in the trials."""

    def address(self) -> str:
        return cluster.rendezvous()

    def all_reduce(self, plan: Plan, rank: int, address: str) -> str:
        size = plan.sharding.workers
        self._group = Group.join(address, rank, plan.sharding, plan.hardware)
        data = torch.ones(1 << (26 if plan.hardware.cuda else 23), device=local_device())
        for _ in range(3):  # The last one is timed.
            began = time.perf_counter()
            dist.all_reduce(data)
            total, seconds = data[-1].item(), time.perf_counter() - began
        require(total == size**3, "the sum is wrong")
        bandwidth = 2 * (size - 1) / size * data.nbytes / seconds / 1e9
        return f"{bandwidth:.2f} GB/s of bus bandwidth over {size} workers"

    def learn(self, model: Model, plan: Plan) -> str:
        self._new = lambda: Learner(model, plan, Rates(1e-3, 1e-3, 0), 1.0, self._group)
        self._learner = self._new()
        self._learner.start_afresh()
        before, after = (self._learner.step(EXAMPLES, NEXT_TOKEN, 1.0)["loss"] for _ in range(2))
        require(after < before, f"the loss went from {before} to {after}")
        return f"the loss fell from {before:.2f} to {after:.2f}, on {plan}"

    def resume(self, folder: Location) -> str:
        saver, other = Checkpoints(folder, {"model": self._learner}, keep=1), self._new()
        saver.save({"step": 2})
        saver.wait()
        Checkpoints(folder, {"model": other}, keep=1).restore(print)
        for learner in (self._learner, other):
            learner.step(EXAMPLES, NEXT_TOKEN, 1.0)
        gap = np.abs(self._learner.read(EXAMPLES) - other.read(EXAMPLES)).max()
        require(gap < 1e-4, f"the resumed model is off by {gap}")
        return "the next step is the same"

    def weights(self) -> tuple[dict[str, Tensor], np.ndarray]:
        names = [piece.name for piece in self._learner.optimizer.pieces]
        return {name: self._learner.zero.gather(name) for name in names}, self._learner.read(
            EXAMPLES
        )

    def receive(self, model: Model, sent: tuple[dict[str, Tensor], np.ndarray]) -> str:
        engine = Engine(model, EngineSettings(precision="fp32", max_batch=1))
        engine.load_weights(sent[0].items())
        (request,) = engine.run([Request(IDS, Sampling(max_tokens=0, score_from=1))])
        gap = np.abs(sent[1] - [choice.logprob for choice in request.scored]).max()
        require(gap < 1e-3, f"the engine's log-probabilities are off by {gap}")
        return f"its log-probabilities are the learner's, to {gap:.0e}"
