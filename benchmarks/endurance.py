"""Training scenarios that take too long for the test suite.

kills     30 SIGKILLs at random times; the resumed run must equal an uninterrupted one bit for bit
hosts     two simulated hosts whose link is disconnected once; needs Linux, root and iproute2
compiled  DDP and FSDP2 with torch.compile
long_run  memory use over 20,000 steps
"""

import argparse
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import MICRO_CONFIG, ROOT, assert_same, load_last_weights, read_log, write_corpus
from launching import launch_ranks, list_workers, run_ranks, wait_for_exit_codes, wait_for_steps
from support.network_namespaces import HOST_NAMES, TwoHostNetwork


def count_log_lines(run: Path) -> int:
    """Return the number of complete lines in the run's log."""
    return (run / "log.jsonl").read_text().count("\n") if (run / "log.jsonl").exists() else 0


def compute_max_weight_difference(run: Path, other_run: Path) -> float:
    """Return the largest absolute difference between the final weights of two runs."""
    weights, other_weights = load_last_weights(run), load_last_weights(other_run)
    return max((weights[name] - other_weights[name]).abs().max().item() for name in weights)


def check_kills(directory: Path, flags: list) -> None:
    """Kill and resume a run that saves after every step, so that many kills interrupt a save."""
    command = ["pretrain", *flags, "--steps", 600, "--save_every", 1]
    reference, run = directory / "uninterrupted", directory / "killed"
    run_ranks(1, *command, "--output", reference)
    rng = random.Random(0)
    interrupted_saves = 0
    for index in range(30):
        (process,) = launch_ranks(1, *command, "--output", run)
        if index % 5:  # every fifth process is killed during startup
            wait_for_steps(run, count_log_lines(run) + 1)
        time.sleep(rng.uniform(0, 0.3))
        assert process.is_alive()
        process.kill()
        process.join()
        interrupted_saves += any(run.glob("checkpoints/partial")) or any(run.glob(".*model*"))
    run_ranks(1, *command, "--output", run)
    assert_same(load_last_weights(run), load_last_weights(reference), 0)
    actual, expected = ([(record["step"], record["loss"]) for record in read_log(path)] for path in (run, reference))
    assert actual == expected
    print(f"RESULT 30 kills, {interrupted_saves} of which interrupted a save: weights and losses are bit-identical")


def check_two_hosts(directory: Path, flags: list) -> None:
    """Train with two ranks on each of two hosts, disconnect their link, and resume."""
    flags = [*flags, "--steps", 60, "--save_every", 10]
    reference, run = directory / "single-process", directory / "two-hosts"
    run_ranks(1, "pretrain", *flags, "--output", reference)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 4]
    launch += ["--main_process_ip", HOST_NAMES[0], "--config_file", ROOT / "configs/accelerate/several_machines.yaml"]
    script = [ROOT / "main_pretrain.py", *flags, "--output", run]
    with TwoHostNetwork(directory) as network:
        launchers = [network.start_process(host, [*launch, "--machine_rank", host, *script]) for host in range(2)]
        wait_for_steps(run, 15)
        ranks = [process for launcher in launchers for process in psutil.Process(launcher.pid).children()]
        network.is_connected = False
        disconnect_time = time.monotonic()
        assert not psutil.wait_procs(ranks, 30)[1], "a rank was still running 30 seconds after the disconnect"
        rank_exit_seconds = time.monotonic() - disconnect_time
        assert 0 not in [launcher.wait(600) for launcher in launchers]
        print(f"RESULT after the disconnect, the ranks exited in {rank_exit_seconds:.0f} s", end=", ")
        print(f"and their launchers in {time.monotonic() - disconnect_time:.0f} s, with errors")
        network.is_connected = True
        launchers = [network.start_process(host, [*launch, "--machine_rank", host, *script]) for host in range(2)]
        assert [launcher.wait(600) for launcher in launchers] == [0, 0]
    difference = compute_max_weight_difference(reference, run)
    assert difference < 1e-4
    print(f"RESULT resumed on two hosts: weights differ from a single process's by at most {difference:.1e}")


def check_compiled(directory: Path, flags: list) -> None:
    """Compare compiled DDP and FSDP2 with an eager run. This uses Inductor, which the tests replace with a mock."""
    command = ["pretrain", *flags, "--steps", 20]
    run_ranks(1, *command, "--output", directory / "eager")
    for name, shard in (("DDP", "false"), ("FSDP2", "true")):
        processes = launch_ranks(2, *command, "--compile", "true", "--shard", shard, "--output", directory / name)
        assert wait_for_exit_codes(processes, 900) == [0, 0]
        difference = compute_max_weight_difference(directory / "eager", directory / name)
        assert difference < 1e-4
        print(f"RESULT compiled {name} on 2 ranks: weights differ from a single eager process's by {difference:.1e}")


def check_long_run(directory: Path, flags: list) -> None:
    """Print the resident memory of the trainer and its loader worker at three points of a long run."""
    run = directory / "long"
    settings = "--steps", 20_000, "--log_every", 100, "--save_every", 1000, "--workers", 1
    (process,) = launch_ranks(1, "pretrain", *flags, *settings, "--output", run)
    measurements = []
    for step in (2000, 10_000, 19_900):
        while count_log_lines(run) < step // 100:
            assert process.is_alive()
            time.sleep(0.2)
        processes = psutil.Process(process.pid), *list_workers(process.pid)
        megabytes = " + ".join(f"{member.memory_info().rss / 1e6:.0f}" for member in processes)
        measurements.append(f"{megabytes} MB at step {step}")
    process.join()
    print(f"RESULT memory of trainer + worker: {', '.join(measurements)}")


def main() -> None:
    trials = {"kills": check_kills, "hosts": check_two_hosts, "compiled": check_compiled, "long_run": check_long_run}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        os.environ |= {"INKMAE_CACHE": directory, "CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"}
        corpus = write_corpus(Path(directory) / "corpus.txt", 500)
        for name in arguments.trials:
            trials[name](Path(directory), ["--config", MICRO_CONFIG, "--data", corpus])


if __name__ == "__main__":
    main()
