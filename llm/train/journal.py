"""A run's metrics.jsonl, and its copies for TensorBoard and Weights & Biases."""

import importlib.util
import json
import math
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llm.errors import UserError, require
from llm.storage import Location

Row = dict[str, Any]
FILE = "metrics.jsonl"


def read_metrics(out: Location) -> list[Row]:
    lines = (out / FILE).read().splitlines() if (out / FILE).is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{out / FILE} is damaged: {error}") from None


def require_wandb(project: str | None) -> None:
    require(not project or importlib.util.find_spec("wandb"), "--wandb needs the wandb extra")


class Journal:
    """An object store cannot append, so the files are written whole, in the background."""

    def __init__(self, out: Location, earlier: list[Row], wandb_project: str | None) -> None:
        self._out = out
        self._lines = [json.dumps(row) for row in earlier]
        self._uncharted = list(earlier)
        self._writer = ThreadPoolExecutor(1)
        self._written_at = time.monotonic()
        self._scratch = tempfile.TemporaryDirectory(prefix="raygpt-")
        self._board: Any = None
        self._wandb: Any = None
        if wandb_project:
            import wandb

            self._wandb = wandb.init(project=wandb_project, name=out.name, dir=self._scratch.name)

    def add(self, row: Row) -> None:
        # JSON has no NaN.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        self._lines.append(json.dumps(row))
        self._uncharted.append(row)
        if time.monotonic() - self._written_at > 10 + len(self._lines) / 1000:
            self._start_writing()

    def flush(self) -> None:
        self._start_writing().result()

    def close(self) -> None:
        self.flush()
        if self._wandb:
            self._wandb.finish()
        self._scratch.cleanup()

    def _start_writing(self) -> Future[None]:
        rows, self._uncharted, self._written_at = self._uncharted, [], time.monotonic()
        return self._writer.submit(self._write, len(self._lines), rows)

    def _write(self, count: int, rows: list[Row]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter
        from tensorboardX.summary import scalar

        events = Path(self._scratch.name, "events.out.tfevents.0.raygpt")
        self._board = self._board or RecordWriter(str(events))
        for row in rows:
            numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and k != "step"}
            for name, value in numbers.items():
                event = Event(wall_time=time.time(), step=row["step"], summary=scalar(name, value))
                self._board.write(event.SerializeToString())
            if self._wandb:
                self._wandb.log(numbers, step=row["step"])
        self._board.flush()
        try:
            (self._out / FILE).write("".join(f"{line}\n" for line in self._lines[:count]).encode())
            (self._out / "tensorboard" / events.name).write(events.read_bytes())
        except OSError as error:
            raise UserError(f"cannot write to {self._out}: {error.strerror or error}") from None
