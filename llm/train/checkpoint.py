"""Checkpoints. They hold tensors by name, so any number of workers at any stage can resume one."""

import math
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from llm.errors import UserError, require
from llm.model.tensor_files import (
    CHECKPOINT_FORMAT,
    NewerFormat,
    SlicedTensors,
    checksum,
    in_buckets,
    serialize,
)
from llm.runs import Result, improvement
from llm.storage import Location
from llm.train.group import Group
from llm.train.learner import Learner

FILE_BYTES = 128 << 20
Slices = dict[str, tuple[int, Tensor]]  # For each key, where this worker's span starts, and it.


def list_checkpoints(out: Location) -> dict[int, Location]:
    """The finished ones by step, the oldest first."""
    return {step: folder for step, folder in _folders(out) if (folder / "manifest.json").is_file()}


def note_best(state: dict[str, Any], step: int, merit: float | None) -> bool:
    """Whether this step beats the state's best on held-out data. If so, it must be saved."""
    if merit is None or not merit > state.get("best", {}).get("merit", -math.inf):
        return False
    state["best"] = {"step": step, "merit": merit}
    return True


def outcome(out: Location, state: dict[str, Any], measure: str) -> Result:
    """What a finished stage's result says of held-out data."""
    best = list_checkpoints(out).get(state.get("best", {}).get("step"))
    return (
        {f"val_{name}": value for name, value in state["after"].items()}
        | ({"best_checkpoint": str(best)} if best else {})
        | improvement(measure, state["before"].get(measure), state["after"].get(measure))
    )


class Checkpoints:
    """Saves in the background. The learner named "model" makes a checkpoint a model too."""

    def __init__(self, out: Location, learners: dict[str, Learner], keep: int) -> None:
        self._out, self._learners, self._keep = out, learners, keep
        self._group = Group.new()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def restore(
        self, warn: Callable[[str], None], origin: Location | None = None
    ) -> dict[str, Any] | None:
        """Load the newest sound checkpoint, or `origin`, and give its state. Or start afresh."""
        folders = [*reversed(list_checkpoints(self._out).values()), *([origin] if origin else [])]
        for folder in self._group.gather(folders)[0]:
            if damage := next(filter(None, self._group.gather(self._find_damage(folder))), None):
                warn(f"passing over a damaged checkpoint: {damage}")
                continue
            stored = SlicedTensors(folder)
            for role, learner in self._learners.items():
                for key, (start, tensor) in _slices(role, learner).items():
                    tensor.copy_(stored.read(key, start, start + len(tensor)))
                learner.optimizer.updates = stored.manifest["updates"][role]
                learner.zero.publish()
            return dict(stored.manifest["state"])
        require(not folders, f"every checkpoint is damaged: delete {self._out} to start again")
        for learner in self._learners.values():
            learner.start_afresh()
        return None

    def save(self, state: dict[str, Any], pinned: bool = False, wait: bool = False) -> None:
        """`state` has the step, and all else that a resume needs.

        A pinned one is never pruned, nor the one that the state names as the best. If the caller
        will `wait`, nothing is copied first.
        """
        self.wait()
        copies = {
            key: (start, tensor.to("cpu", copy=not wait))
            for role, learner in self._learners.items()
            for key, (start, tensor) in _slices(role, learner, once=True).items()
        }
        updates = {role: learner.optimizer.updates for role, learner in self._learners.items()}
        manifest = {
            "format": CHECKPOINT_FORMAT,
            "state": state,
            "updates": updates,
            "pinned": pinned,
            "adapter": self._learners["model"].model.adapter_entry,
        }
        self._writing = self._writer.submit(self._write, copies, manifest)
        if wait:
            self.wait()

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, slices: Slices, manifest: dict[str, Any]) -> None:
        step, leads = manifest["state"]["step"], self._group.rank == 0
        folder, files = self._out / "checkpoints" / f"step-{step}", {}

        def write_tensors() -> None:
            tensors = ((key, tensor) for key, (_, tensor) in slices.items())
            for number, bucket in enumerate(in_buckets(tensors, FILE_BYTES)):
                name = f"rank-{self._group.rank}-{number}.safetensors"
                (folder / name).write(serialize(bucket))
                files[name] = {
                    key: [slices[key][0], slices[key][0] + len(span), checksum(span)]
                    for key, span in bucket.items()
                }

        def finish() -> None:
            self._learners["model"].model.save_description(folder)
            (folder / "manifest.json").write_json(manifest | {"files": merged})
            self._prune(step, manifest["state"].get("best", {}).get("step"))

        self._together(folder, folder.delete if leads else None)  # What a killed run left.
        self._together(folder, write_tensors)
        merged = {name: entry for part in self._group.gather(files) for name, entry in part.items()}
        self._together(folder, finish if leads else None)

    def _together(self, folder: Location, work: Callable[[], None] | None) -> None:
        """Wait for all workers. If one fails, all do, and none waits for it."""
        failure = None
        try:
            if work:
                work()
        except OSError as error:
            failure = error.strerror or str(error)
        if failure := next(filter(None, self._group.gather(failure)), None):
            if self._group.rank == 0 and not (folder / "manifest.json").is_file():
                folder.delete()
            raise UserError(f"cannot write {folder}: {failure}. Earlier checkpoints are intact")

    def _prune(self, newest: int, best: int | None) -> None:
        whole = [step for step in list_checkpoints(self._out) if step <= newest]
        for step, folder in _folders(self._out):
            if (
                step < newest
                and step not in (best, *whole[-self._keep :])
                and not _is_pinned(folder)
            ):
                (folder / "manifest.json").delete()  # First, so that it never looks whole.
                folder.delete()

    def _find_damage(self, folder: Location) -> str | None:
        """Each worker checks some of the files."""
        try:
            SlicedTensors(folder).check(slice(self._group.rank, None, self._group.size))
        except NewerFormat:
            raise
        except UserError as error:
            return str(error)
        return None


def _slices(role: str, learner: Learner, once: bool = False) -> Slices:
    """Views of this worker's state. With `once`, what all workers hold is left to one of them."""
    slices, group = {}, learner.group
    for index, piece in enumerate(learner.optimizer.pieces):
        replicated = sum(piece.sizes) > piece.shape.numel()
        if piece.size and not (once and replicated and index % group.size != group.rank):
            for kind, tensor in ({"weight": piece.weight} | piece.moments).items():
                slices[f"{role}/{piece.name}/{kind}"] = (piece.start, tensor)
    return slices


def _folders(out: Location) -> list[tuple[int, Location]]:
    folders = (out / "checkpoints").children()
    return sorted((int(f.name[5:]), f) for f in folders if re.fullmatch(r"step-\d+", f.name))


def _is_pinned(folder: Location) -> bool:
    try:
        return bool((folder / "manifest.json").read_json().get("pinned"))
    except UserError, FileNotFoundError:
        return False
