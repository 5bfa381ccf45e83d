"""Progress and notices go to stderr, and results to stdout."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)  # --json silences it.
PLAIN_LINE_SECONDS = 10


def say(message: str) -> None:
    console.print(message)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Give a function of (done, detail). It draws a bar, or prints lines without a terminal."""
    columns = (
        TextColumn(label),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
    )
    first: tuple[float, int] | None = None
    printed = -float("inf")

    def update(done: int, detail: str) -> None:
        nonlocal first, printed
        now = time.monotonic()
        first = first or (now, done)
        if first[1] < done < total:
            left = (now - first[0]) / (done - first[1]) * (total - done)
            detail += f"  {timedelta(seconds=round(left))} left"
        bar.update(task, completed=done, description=detail)
        if bar.disable and (now - printed >= PLAIN_LINE_SECONDS or done == total):
            say(f"{label} {done}/{total}  {detail}")
            printed = now

    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=total)
        yield update
