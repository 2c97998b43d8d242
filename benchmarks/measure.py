"""Timing a command from its start, watching its processes' memory, and printing the figures."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


@dataclass
class Measurement:
    seconds: float = 0.0
    peak_mb: float = 0.0  # resident memory, summed over the processes
    largest_child_mb: float = 0.0
    lines: list[str] = field(default_factory=list)


def measure(*command: object, until: str | None = None) -> Measurement:
    """The clock stops when the command prints the line `until`, or else when it has exited."""
    result, stopped = Measurement(), threading.Event()
    search_path = str(ROOT), os.environ.get("PYTHONPATH")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path))},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process:
            watcher = threading.Thread(target=_watch, args=(process.pid, result, stopped))
            watcher.start()
            for line in process.stdout:
                result.lines.append(line.strip())
                if line.strip() == until:
                    result.seconds = time.perf_counter() - start
                    stopped.set()
        result.seconds = result.seconds or time.perf_counter() - start
        stopped.set()
        watcher.join()
        if process.returncode:
            errors.seek(0)
            raise SystemExit(f"{command} failed:\n{errors.read()}")
    return result


def _watch(pid: int, result: Measurement, stopped: threading.Event) -> None:
    while not stopped.wait(0.2):
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            children = [child.memory_info().rss / 1e6 for child in parent.children(recursive=True)]
            result.peak_mb = max(result.peak_mb, parent.memory_info().rss / 1e6 + sum(children))
            result.largest_child_mb = max([result.largest_child_mb, *children])


def in_turns(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Mean speeds. Taking turns spreads the machine's drift over all of them."""
    speeds = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    print(speeds, file=sys.stderr)
    return {name: statistics.harmonic_mean([each[name] for each in speeds]) for name in runs}


def run_parts(description: str | None, parts: dict[str, Callable[[Path, int], None]]) -> None:
    """Run the parts that the command line names. Each takes the peers' folder and the rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.only:
        parts[name](args.peers, args.rounds)


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
