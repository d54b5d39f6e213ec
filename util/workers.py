"""Worker processes that behave the same in a script without a main guard, in a notebook, and on every platform.

A worker is a fresh interpreter that loky starts. Unlike `spawn` and `forkserver`, loky does not import the parent's
main module, and it sends lambdas and interactively defined classes by value. Unlike `fork`, it passes on no threads,
locks or CUDA state.
"""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.context import SpawnContext
from typing import Any

from loky.backend.process import LokyProcess

from .errors import UserError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
"""The signals with which a terminal or a scheduler stops a job. They reach all of its processes."""

_worker_function: Callable[[Any], Any]


def map_in_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, computed in `worker_count` processes.

    `function` is sent to each worker once, so its caches persist between items. At most two items for each worker are
    in flight, so `items` may be infinite. The workers exit when the generator is closed or this process dies.
    """
    parent_exit_reader, parent_exit_writer = Pipe(duplex=False)
    with block_stop_signals():  # the executor starts a resource tracker, which SIGUSR1 would kill
        arguments = function, os.getpid(), parent_exit_reader
        executor = ProcessPoolExecutor(worker_count, WorkerContext(), initialize_worker, arguments)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(call_worker_function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError("a worker process died, possibly for lack of memory. Lower --workers.") from error
    finally:
        executor.shutdown(cancel_futures=True)
        parent_exit_writer.close()


class WorkerProcess(LokyProcess):
    """A single-threaded process in which the stop signals are blocked from its first instruction on."""

    def start(self) -> None:
        self.env = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with block_stop_signals():
            super().start()

    def terminate(self) -> None:
        """Kill the worker, which would forward SIGTERM to its parent."""
        if self.pid and self.is_alive():
            with suppress(OSError):
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


class WorkerContext(SpawnContext):
    """The queues and locks of `spawn`, with loky's processes."""

    Process: Any = WorkerProcess


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Defer the stop signals in this thread. A process that it starts meanwhile inherits the signal mask."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def initialize_worker(function: Callable[[Any], Any], parent_pid: int, parent_exit_reader: Connection) -> None:
    """Store `function`, and tie this worker's lifetime to its parent's.

    The worker must outlive a stop signal until its parent has saved a checkpoint. It therefore forwards SIGTERM to the
    parent, ignores the other stop signals, and exits as soon as the parent has.
    """
    global _worker_function
    _worker_function = function

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent_exit_reader.recv()
        os._exit(1)

    def forward_signal(number: int, _frame: object) -> None:
        if os.getppid() == parent_pid:
            os.kill(parent_pid, number)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.signal(signal.SIGTERM, forward_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def call_worker_function(item: Any) -> Any:
    """Apply the function that `initialize_worker` stored."""
    return _worker_function(item)
