"""Runs a job on Ray Train's workers, shows its progress, and restarts it if a worker dies."""

import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from llm import cluster
from llm.console import progress, say
from llm.errors import UserError
from llm.interrupts import stop_request
from llm.model.stored import Model
from llm.storage import Location
from llm.train.checkpoint import list_checkpoints
from llm.train.group import Group
from llm.train.journal import Row
from llm.train.loop import Job, Loop

ATTEMPTS = 3  # From the same checkpoint.
SHOWN = {
    "loss": "loss {:.3f}",
    "val_loss": "held-out {:.3f}",
    "val_accuracy": "accuracy {:.1%}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "utilisation": "{:.0%} of peak",
}


def train(stage: str, job: Job) -> tuple[Model, dict[str, Any]]:
    """Returns the model in the last checkpoint, and its held-out metrics "before" and "after"."""
    say(f"{stage}: {job.settings.total_steps:,} steps on {job.plan}")
    cluster.connect()
    with (
        stop_request("saving a checkpoint; interrupt again to stop at once") as stop,
        progress(stage, job.settings.total_steps) as update,
    ):
        latest: Row = {}

        def show(row: Row) -> None:
            latest.update(row)
            shown = [form.format(latest[name]) for name, form in SHOWN.items() if name in latest]
            update(row["step"], "  ".join(shown))

        restart_on_failure(job.out, lambda: _attempt(job, stop, show))
    return load_final(job.out, job.settings.total_steps)


def restart_on_failure(out: Location, attempt: Callable[[], None]) -> None:
    """Try again for as long as the failures leave new checkpoints behind, and a little longer."""
    import ray
    from ray.train import TrainingFailedError

    failed_at: list[int] = []
    while True:
        try:
            return attempt()
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            failed_at.append(max(list_checkpoints(out), default=0))
            if failed_at.count(failed_at[-1]) >= ATTEMPTS:
                raise
            reason = [line for line in str(error).splitlines() if line.strip()][-1]
            say(f"a worker failed, so the run restarts from its last checkpoint: {reason[:200]}")


def load_final(out: Location, steps: int) -> tuple[Model, dict[str, Any]]:
    final = list_checkpoints(out).get(steps)
    if final is None:  # The workers were asked to stop.
        raise KeyboardInterrupt
    return Model.open(str(final)), (final / "manifest.json").read_json()["state"]


def _attempt(job: Job, stop: threading.Event, show: Callable[[Row], None]) -> None:
    import ray

    from llm.train.mailbox import Mailbox

    mailbox = Mailbox.remote()  # type: ignore[attr-defined]
    # Ray Train takes over Ctrl-C if it runs on the main thread.
    fitting = _in_background(lambda: _fit(job, mailbox))
    failure, finished = None, False
    while not finished:
        finished = bool(wait([fitting], timeout=0.25).done)
        for kind, content in ray.get(mailbox.collect.remote(stop.is_set())):
            if kind == "fail":
                failure = content
            else:
                show(content) if kind == "show" else say(content)
    if failure:
        raise UserError(failure)
    fitting.result()


def _fit(job: Job, mailbox: Any) -> None:
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):  # type: ignore[misc]
        def _create_default_callbacks(self) -> list[Any]:
            """Ray's cleaner polls the dashboard, and stalls for 15 s where there is none."""
            callbacks = super()._create_default_callbacks()
            return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    hardware, parcel = job.plan.hardware, ray.put(job)

    # The job is fetched by reference, so that Ray Train's controller need not import torch.
    def work() -> None:
        from llm.train.launch import _work

        _work(ray.get(parcel), mailbox)

    with tempfile.TemporaryDirectory(prefix="raygpt-") as unused:  # We keep our own checkpoints.
        Trainer(
            work,
            scaling_config=ScalingConfig(
                num_workers=hardware.workers,
                use_gpu=hardware.gpu,
                resources_per_worker=hardware.resources,
            ),
            run_config=RunConfig(storage_path=unused),
        ).fit()


def _work(job: Job, mailbox: Any) -> None:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    from llm.train.mailbox import Sender

    rank, sender = ray.train.get_context().get_world_rank(), Sender(mailbox)
    address = broadcast_from_rank_zero(cluster.rendezvous() if rank == 0 else None)
    try:
        Loop(job, Group.join(address, rank, job.plan.hardware), sender).run()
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
