"""Timing whole processes, from their start to their end."""

import statistics
import subprocess
import sys
import time

SAFEDIST = [sys.executable, "-m", "safedist"]


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def compare(commands: dict[str, list[object]], rounds: int, target: float) -> list[str]:
    """Runs two commands in turns, prints the second's time over the first's, and gives what each printed."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    printed = {}
    for turn in range(rounds):
        for name in list(commands)[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            printed[name] = run(*commands[name])
            seconds[name].append(time.perf_counter() - started)
    ratios = [second / first for first, second in zip(*seconds.values(), strict=True)]
    times = ", ".join(f"{name} {statistics.median(own):.2f} s" for name, own in seconds.items())
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {rounds} rounds"
    print(f"{times}: {statistics.median(ratios):.2f} ({spread}; the target is at most {target})", flush=True)
    return [printed[name] for name in commands]
