"""Ctrl-C and SIGTERM, for work that should save before it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llm.console import say

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_request(notice: str) -> Iterator[threading.Event]:
    """The first signal sets the event. A second one raises KeyboardInterrupt."""
    requested = threading.Event()

    def handle(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()
        say(notice)

    on_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in SIGNALS if on_main}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
