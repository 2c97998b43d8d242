"""The scoreboard: returns and wall times at 1M steps, beside sb3-contrib and published figures.

Run it by `make scoreboard`, on a machine that does nothing else. Each result is added to
scoreboard.jsonl at once, so it continues after a stop. Results of other settings are made anew.
Every run has one core, as the peer's set-up uses no more.
"""

import argparse
import hashlib
import json
import math
import platform
import re
import statistics
import string
import sys
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from benchmarks.measure import measure
from surestep.settings.files import written_settings
from surestep.settings.presets import PRESETS
from surestep.storage.atomic import write_atomically
from surestep.training.env_trainer import EnvTrainer
from surestep.training.train import resolve_settings
from surestep.util.formatting import clock, figure
from surestep.util.machine import usable_cores

RESULTS = Path(__file__).with_name("scoreboard.jsonl")
STEPS, EPISODES, SEEDS, PEER_SEEDS = 1_000_000, 20, 5, 2
PEER, ZOO_LAYOUT = "sb3-contrib", {"threads": 1, "envs": 2, "subprocesses": False}
SIDE_BY_SIDE = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"
# The best published TRPO figure at 1M steps, on the v3 task, and its source.
PUBLISHED = {
    "HalfCheetah-v5": "4,471 (Tianshou)",
    "Hopper-v5": "3,618 (Zoo)",
    "Walker2d-v5": "4,933 (Zoo)",
    "Ant-v5": "4,982 (Zoo)",
    "Swimmer-v5": "366 (Zoo)",
    "Humanoid-v5": "810 (Tianshou)",
    "Reacher-v5": "",
}
Result = dict[str, Any]


class Entry(NamedTuple):
    task: str
    program: str  # "defaults", "preset" or PEER
    seed: int

    @property
    def preset(self) -> str | None:
        return preset_of(self.task) if self.program == "preset" else None

    def key(self, steps: int) -> Result:
        settings = PEER if self.program == PEER else fingerprint(self.task, self.preset)
        return {**self._asdict(), "steps": steps, "settings": settings}

    def run(self, steps: int, peers: Path) -> Result:
        command: list[object] = [sys.executable, "-m", "benchmarks.scoreboard_run", self.task]
        if self.program == PEER:
            command = [peers.absolute() / "bin/python", "-m", "benchmarks.peers.sb3", self.task]
            command += ["--layout", json.dumps(ZOO_LAYOUT)]
        elif self.preset:
            command += ["--preset", self.preset]
        return result_of(*command, "--steps", steps, "--seed", self.seed, "--episodes", EPISODES)


def preset_of(task: str) -> str | None:
    name = task.partition("-")[0].lower()
    return name if name in PRESETS else None


@cache
def fingerprint(task: str, preset: str | None) -> str:
    agent, record = resolve_settings(EnvTrainer, {"env": task, "preset": preset})
    return digest(dict(agent.algorithm) | {"envs": tomllib.loads(record)["envs"]})


def digest(settings: dict[str, Any]) -> str:
    """Unset settings are left out, so that adding one to surestep voids no result."""
    text = json.dumps(written_settings(settings), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def entries() -> Iterator[Entry]:
    """Seed by seed, so that the programs take turns and a part covers every task."""
    for seed in range(SEEDS):
        for task in PUBLISHED:
            yield Entry(task, "defaults", seed)
            if preset_of(task):
                yield Entry(task, "preset", seed)
            if task in SIDE_BY_SIDE and seed < PEER_SEEDS:
                yield Entry(task, PEER, seed)


def result_of(*command: object) -> Result:
    """Run a command that prints "trained", and then its evaluation as JSON."""
    measured = measure(*command, until="trained")
    mean = json.loads(measured.lines[-1])["mean"]
    return {"return": round(mean, 2), "seconds": round(measured.seconds, 1), "cpu": cpu_name()}


def cpu_name() -> str:
    """With its family and model: a virtual machine gives several generations one name."""
    metadata = Path("/proc/cpuinfo")
    pattern = r"cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)"
    found = metadata.exists() and re.search(pattern, metadata.read_text())
    return found.expand(r"\3 (family \1, model \2)") if found else platform.processor()


def cell(results: list[Result]) -> str:
    """The mean, Student's 95% interval, and the mean time."""
    if not results:
        return ""
    returns, count = [each["return"] for each in results], len(results)
    if count > 2:
        half = stats.t.ppf(0.975, count - 1) * statistics.stdev(returns) / math.sqrt(count)
        text = f"{figure(statistics.fmean(returns))} ± {figure(float(f'{half:.2g}'))}"
    else:
        text = "; ".join(map(figure, returns))
    text += f" ({count} seeds)" * (2 < count < SEEDS)
    return f"{text} in {clock(mean_of(results, 'seconds'))}"


def mean_of(results: list[Result], name: str) -> float:
    return statistics.fmean(each[name] for each in results)


def by_cpu(results: list[Result]) -> dict[str, list[Result]]:
    return {x["cpu"]: [each for each in results if each["cpu"] == x["cpu"]] for x in results}


def runs_of(results: list[Result], task: str, program: str) -> list[Result]:
    return [each for each in results if (each["task"], each["program"]) == (task, program)]


def returns_table(results: list[Result]) -> Iterator[str]:
    marks = dict(zip(by_cpu(results), string.ascii_uppercase, strict=False))

    def marked(runs: list[Result]) -> str:
        return f"{cell(runs)} ({', '.join(map(marks.get, by_cpu(runs)))})" if runs else ""

    yield f"| Task | Defaults | Preset | {PEER}, run here | Best published |"
    yield "|---" * 5 + "|"
    for task, published in PUBLISHED.items():
        cells = [marked(runs_of(results, task, program)) for program in ("defaults", "preset")]
        theirs = "<br>".join(map(marked, by_cpu(runs_of(results, task, PEER)).values()))
        yield f"| {' | '.join([task, *cells, theirs, published])} |"
    yield ""
    yield f"Processors: {'; '.join(f'{mark} is {cpu}' for cpu, mark in marks.items())}."


def matching(stored: list[Result], key: Result) -> list[Result]:
    return [each for each in stored if key.items() <= each.items()]


def read_results(path: Path) -> list[Result]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def current_results(path: Path, steps: int) -> list[Result]:
    stored = read_results(path)
    return [each for entry in entries() for each in matching(stored, entry.key(steps))]


def with_result(stored: list[Result], result: Result) -> list[Result]:
    """It replaces an earlier one. The peer's from other processors stay: they are evidence too."""
    names = ["task", "program", "seed", "steps", *["cpu"] * (result["program"] == PEER)]
    replaced = matching(stored, {name: result[name] for name in names})
    return [*(each for each in stored if each not in replaced), result]


def run_missing(wanted: list[Any], args: argparse.Namespace, **required: str) -> None:
    """Run and store each entry that has no result yet. An entry has `key` and `run`."""
    stored = read_results(args.results)
    keys = {entry: entry.key(args.steps) for entry in wanted}
    missing = [entry for entry in wanted if not matching(stored, keys[entry] | required)]
    pool = ThreadPoolExecutor(args.jobs)
    try:
        runs = {pool.submit(x.run, keys[x]["steps"], args.peers): x for x in missing}
        for finished in as_completed(runs):
            key = keys[runs[finished]]
            result = key | finished.result()
            results = with_result(read_results(args.results), result)
            lines = "".join(json.dumps(each) + "\n" for each in results)
            write_atomically(args.results, lines.encode())
            print(*runs[finished], result["return"], file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--tasks", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    programs = "defaults", "preset", PEER
    parser.add_argument("--programs", nargs="+", choices=programs, default=programs)
    parser.add_argument("--seeds", type=int, default=SEEDS, help="0 only prints the table")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    args = parser.parse_args()
    wanted = [
        entry
        for entry in entries()
        if entry.task in args.tasks and entry.program in args.programs and entry.seed < args.seeds
    ]
    run_missing(wanted, args)
    print(*returns_table(current_results(args.results, args.steps)), sep="\n")


if __name__ == "__main__":
    main()
