"""Signal handling and out-of-memory error reporting."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..util.errors import UserError
from ..util.workers import STOP_SIGNALS


class RunInterrupted(SystemExit):
    """A signal stopped the run, and its checkpoint is saved. Unless this is caught, the program exits with status 0."""


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Within this context, SIGINT, SIGTERM and SIGUSR1 only set the yielded event, so that the run can save first."""
    event = threading.Event()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {number: signal.signal(number, lambda *_: event.set()) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def report_memory_errors(micro_patches: int) -> Iterator[None]:
    """Within this context, an out-of-memory error becomes a `UserError` that names the settings to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error)):
            raise
        raise UserError(
            f"out of memory. Lower --micro_patches (now {micro_patches}) or pass --recompute true; "
            "neither changes the result."
        ) from error
