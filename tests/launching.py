"""Launching real training processes in the tests.

To start fast, `launch_ranks` forks each rank from a server that has imported torch. `start_python` starts a fresh
interpreter, as a user does. Either way, the ranks start their workers exactly as they do outside the tests.
"""

import faulthandler
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time

import psutil
import pytest

if sys.platform == "win32":
    pytest.skip("needs fork and POSIX signals", allow_module_level=True)

CONTEXT = multiprocessing.get_context("forkserver")
LIBRARIES = ["accelerate", "torch._dynamo", "torch.distributed.fsdp", "sklearn.metrics", "huggingface_hub.repocard"]
CONTEXT.set_forkserver_preload(["inkmae.api", "inkmae.cli.main", "inkmae.training.pretraining.callbacks", *LIBRARIES])


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_rank(arguments, environment, nan_calls):
    import resource

    os.setpgrp()  # so that a signal can reach its loader workers too, as a terminal's does
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # the default on macOS
    faulthandler.enable()
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    import torch

    from inkmae.cli import main as cli
    from inkmae.models.objectives import PixelLoss

    torch.set_num_threads(1)
    forward, calls = PixelLoss.forward, iter(range(10**9))
    if nan_calls:
        PixelLoss.forward = lambda *args: forward(*args) * (torch.nan if next(calls) in nan_calls else 1)
    if arguments[0].endswith(".py"):
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.argv = ["inkmae", *arguments]
        cli.main()


def launch_ranks(world_size, *arguments, nan_calls=(), environment=None):
    """Start `inkmae ARGUMENTS`, or a script, on CPU processes with torchrun's variables.

    The last rank's pixel loss is NaN in the calls `nan_calls`. A None in `environment` leaves that variable unset.
    """
    common = {"INKMAE_CACHE": os.environ["INKMAE_CACHE"], "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if world_size > 1:
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
        common |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    processes = []
    for rank in range(world_size):
        variables = common | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if world_size > 1 else {})
        args = list(map(str, arguments)), variables | (environment or {}), nan_calls if rank == world_size - 1 else ()
        processes.append(CONTEXT.Process(target=run_rank, args=args))
        processes[-1].start()
    return processes


def start_python(*arguments, **options):
    """Start a fresh interpreter in its own session, with both output streams in one pipe."""
    command = [sys.executable, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, start_new_session=True, **streams, **options)


def start_accelerate(*arguments):
    """Start `accelerate launch ARGUMENTS`."""
    return start_python("-m", "accelerate.commands.launch", "--main_process_port", find_free_port(), *arguments)


def wait_for_exit_codes(processes, timeout=120):
    """Return the exit code of each process, or None for one that hangs."""
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def run_ranks(world_size, *arguments, **options):
    """Call `launch_ranks`, and assert that all ranks succeed."""
    codes = wait_for_exit_codes(launch_ranks(world_size, *arguments, **options))
    assert codes == [0] * world_size, codes


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def wait_for_steps(run_directory, step_count):
    path = run_directory / "log.jsonl"
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= step_count)


def list_workers(pid):
    """Return the child processes of `pid` that are workers, and not resource trackers."""
    return [child for child in psutil.Process(pid).children() if "popen_loky" in " ".join(child.cmdline())]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
