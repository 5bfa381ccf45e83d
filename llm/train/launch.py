"""Runs a job on Ray Train's workers, and shows its progress."""

import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from llm import cluster
from llm.console import progress, say
from llm.errors import UserError
from llm.model.stored import Model
from llm.train.group import Group
from llm.train.journal import Row
from llm.train.loop import Job, Loop
from llm.train.supervisor import Watch, supervise

SHOWN = {
    "loss": "loss {:.3f}",
    "val_loss": "held-out {:.3f}",
    "val_accuracy": "accuracy {:.1%}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "utilisation": "{:.0%} of peak",
}
# One polls the dashboard, and stalls for 15 s where there is none. The other starts an idle actor.
UNNEEDED = ("PlacementGroupCleanerCallback", "DatasetsCallback")
# Ray Train works on a thread of its own, whose heap glibc would unmap and fault in at every step.
ONE_HEAP = {"env_vars": {"MALLOC_ARENA_MAX": "1"}}


def train(stage: str, job: Job) -> tuple[Model, dict[str, Any]]:
    """Returns the model in the last checkpoint, and its held-out metrics "before" and "after"."""
    steps = job.settings.total_steps

    def attempt(watch: Watch) -> None:
        plan, latest = job.plan.on(watch.count), Row()
        say(f"{stage}: {steps:,} steps on {plan}")
        with progress(stage, steps) as update:

            def show(row: Row) -> None:
                latest.update(row)
                shown = [form.format(latest[k]) for k, form in SHOWN.items() if k in latest]
                update(row["step"], "  ".join(shown))

            _follow(replace(job, plan=plan), watch, show)

    return supervise(job.out, steps, job.plan.workers, attempt)


def _follow(job: Job, watch: Watch, show: Callable[[Row], None]) -> None:
    import ray

    from llm.train.mailbox import Mailbox

    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=False
    )
    mailbox = Mailbox.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    # Ray Train takes over Ctrl-C if it runs on the main thread.
    fitting = _in_background(lambda: _fit(job, mailbox))
    failures: list[str] = []
    handlers: dict[str, Callable[[Any], None]] = {
        "say": say,
        "show": show,
        "nodes": watch.running_on,
        "fail": failures.append,
    }
    finished = False
    while not finished:
        finished = bool(wait([fitting], timeout=0.25).done)
        for kind, content in ray.get(mailbox.collect.remote(watch.wants_stop())):
            handlers[kind](content)
    if failures:
        raise UserError(failures[0])
    fitting.result()


def _fit(job: Job, mailbox: Any) -> None:
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):  # type: ignore[misc]
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [c for c in callbacks if type(c).__name__ not in UNNEEDED]

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    workers, parcel = job.plan.workers, ray.put(job)

    # The job is fetched by reference, so that Ray Train's controller need not import torch.
    def work() -> None:
        from llm.train.launch import _work

        _work(ray.get(parcel), mailbox)

    once = FailureConfig(controller_failure_limit=0)  # The supervisor retries, with a new count.
    with tempfile.TemporaryDirectory(prefix="raygpt-") as unused:  # We keep our own checkpoints.
        Trainer(
            work,
            scaling_config=ScalingConfig(
                num_workers=job.plan.sharding.workers,
                use_gpu=workers.gpu,
                resources_per_worker=workers.resources,
            ),
            run_config=RunConfig(
                storage_path=unused, failure_config=once, worker_runtime_env=ONE_HEAP
            ),
        ).fit()


def _work(job: Job, mailbox: Any) -> None:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    from llm.train.mailbox import Sender

    rank, sender = ray.train.get_context().get_world_rank(), Sender(mailbox)
    address = broadcast_from_rank_zero(cluster.rendezvous() if rank == 0 else None)
    try:
        group = Group.join(address, rank, job.plan.sharding, job.plan.hardware)
        nodes = group.gather(ray.get_runtime_context().get_node_id())
        if rank == 0:
            sender.post("nodes", nodes)
        Loop(job, group, sender).run()
    except UserError as error:
        sender.fail(str(error))
        raise


def _in_background(work: Callable[[], None]) -> Future[None]:
    """On a daemon thread, which a second Ctrl-C does not have to wait for."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
