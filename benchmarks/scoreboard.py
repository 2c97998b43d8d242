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
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from benchmarks.measure import measure
from surestep.api.training import resolve_settings
from surestep.figures import clock, figure
from surestep.machine import usable_cores
from surestep.settings.presets import PRESETS
from surestep.storage.atomic import write_atomically

RESULTS = Path(__file__).with_name("scoreboard.jsonl")
STEPS, EPISODES, SEEDS, PEER_SEEDS = 1_000_000, 20, 5, 2
PEER, ZOO_LAYOUT = "sb3-contrib", {"threads": 1, "envs": 2, "subprocesses": False}
SIDE_BY_SIDE = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"
# Where the defaults end under the peer, they race with runs of this many times the steps.
LONGER, LONGER_BY = "longer", 3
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
    program: str  # "defaults", "preset", LONGER or PEER
    seed: int

    @property
    def preset(self) -> str | None:
        return preset_of(self.task) if self.program == "preset" else None

    def key(self, steps: int) -> Result:
        settings = PEER if self.program == PEER else fingerprint(self.task, self.preset)
        steps *= LONGER_BY if self.program == LONGER else 1
        return {**self._asdict(), "steps": steps, "settings": settings}


def preset_of(task: str) -> str | None:
    name = task.partition("-")[0].lower()
    return name if name in PRESETS else None


@cache
def fingerprint(task: str, preset: str | None) -> str:
    agent, record = resolve_settings({"env": task, "preset": preset})
    settings = agent.algorithm, tomllib.loads(record)["envs"]
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:8]


def entries() -> Iterator[Entry]:
    """Seed by seed, so that the programs take turns and a part covers every task."""
    for seed in range(SEEDS):
        for task in PUBLISHED:
            yield Entry(task, "defaults", seed)
            if preset_of(task):
                yield Entry(task, "preset", seed)
            if task in SIDE_BY_SIDE and seed < PEER_SEEDS:
                yield Entry(task, PEER, seed)
                yield Entry(task, LONGER, seed)


def run(entry: Entry, steps: int, peers: Path) -> Result:
    command: list[object] = [sys.executable, "-m", "benchmarks.scoreboard_run", entry.task]
    if entry.program == PEER:
        command = [peers.absolute() / "bin/python", "-m", "benchmarks.peers.sb3", entry.task]
        command += ["--layout", json.dumps(ZOO_LAYOUT)]
    elif entry.preset:
        command += ["--preset", entry.preset]
    elif entry.task in SIDE_BY_SIDE:
        command += ["--curve"]
    flags = "--steps", steps, "--seed", entry.seed, "--episodes", EPISODES
    measured = measure(*command, *flags, until="trained")
    told, seconds = json.loads(measured.lines[-1]), measured.seconds
    curve = [(round(seconds - x, 1), round(y)) for x, y in told.get("seconds_left_and_return", ())]
    result = {"return": round(told["mean"], 2), "seconds": round(seconds, 1)}
    return result | {"cpu": cpu_name(), "curve": curve}


def cpu_name() -> str:
    """With its family and model: a virtual machine gives several generations one name."""
    facts = Path("/proc/cpuinfo")
    pattern = r"cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)"
    found = facts.exists() and re.search(pattern, facts.read_text())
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
    return f"{text} in {clock(statistics.fmean(each['seconds'] for each in results))}"


def is_fair(ours: list[Result], theirs: list[Result]) -> bool:
    """Times from different processors make no ratio."""
    return bool(ours and theirs) and len({each["cpu"] for each in ours + theirs}) == 1


def race(ours: list[Result], theirs: list[Result]) -> tuple[float, float, float]:
    """The peer's final return, its seconds, and ours until our seeds' mean first reaches it."""
    goal, their_seconds = (statistics.fmean(x[k] for x in theirs) for k in ("return", "seconds"))
    for points in zip(*(each["curve"] for each in ours), strict=True):
        seconds, value = map(statistics.fmean, zip(*points, strict=True))
        if value >= goal:
            return goal, their_seconds, seconds
    return goal, their_seconds, math.inf


def runs_of(results: list[Result], task: str, program: str) -> list[Result]:
    return [each for each in results if (each["task"], each["program"]) == (task, program)]


def needs_longer_runs(results: list[Result], task: str) -> bool:
    ours, theirs = (runs_of(results, task, program) for program in ("defaults", PEER))
    return bool(ours and theirs) and race(ours, theirs)[2] == math.inf


def returns_table(results: list[Result]) -> Iterator[str]:
    yield f"| Task | Defaults | Preset | {PEER}, run here | Best published |"
    yield "|---" * 5 + "|"
    for task, published in PUBLISHED.items():
        cells = [cell(runs_of(results, task, program)) for program in ("defaults", "preset", PEER)]
        yield f"| {' | '.join([task, *cells, published])} |"
    yield ""
    for cpu in sorted({each["cpu"] for each in results}):
        runs = Counter(f"{x['task']} {x['program']}" for x in results if x["cpu"] == cpu)
        yield f"- On {cpu}: {', '.join(f'{name} ({n})' for name, n in runs.items())}"


def race_table(results: list[Result]) -> Iterator[str]:
    yield f"| Task | {PEER}'s final return | Its time | The defaults reach it in | Ratio |"
    yield "|---" * 5 + "|"
    ratios = []
    for task in SIDE_BY_SIDE:
        longer = runs_of(results, task, LONGER) if needs_longer_runs(results, task) else []
        ours, theirs = longer or runs_of(results, task, "defaults"), runs_of(results, task, PEER)
        if is_fair(ours, theirs):
            goal, their_seconds, our_seconds = race(ours, theirs)
            ratios.append(their_seconds / our_seconds)
            reached = clock(our_seconds) if ratios[-1] else "never"
            ratio = f"{ratios[-1]:.1f}x" if ratios[-1] else ""
            reached += f", in runs of {ours[0]['steps']:,} steps" if longer else ""
            yield f"| {task} | {figure(goal)} | {clock(their_seconds)} | {reached} | {ratio} |"
    if len(ratios) == len(SIDE_BY_SIDE) and all(ratios):
        yield f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.1f}x |"


def tables(results: list[Result]) -> str:
    return "\n".join([*returns_table(results), "", *race_table(results)])


def stored_result(stored: list[Result], key: Result) -> Result | None:
    return next((each for each in stored if key.items() <= each.items()), None)


def read_results(path: Path) -> list[Result]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def current_results(path: Path, steps: int) -> list[Result]:
    stored = read_results(path)
    return list(filter(None, (stored_result(stored, entry.key(steps)) for entry in entries())))


def run_missing(wanted: list[Entry], args: argparse.Namespace) -> None:
    stored = read_results(args.results)
    keys = {entry: entry.key(args.steps) for entry in wanted}
    missing = [entry for entry in wanted if not stored_result(stored, keys[entry])]
    pool = ThreadPoolExecutor(args.jobs)
    try:
        runs = {pool.submit(run, x, keys[x]["steps"], args.peers): x for x in missing}
        for finished in as_completed(runs):
            key = keys[runs[finished]]
            result = key | finished.result()
            place = {name: key[name] for name in key if name != "settings"}
            others = [x for x in read_results(args.results) if not stored_result([x], place)]
            lines = "".join(json.dumps(each) + "\n" for each in [*others, result])
            write_atomically(args.results, lines.encode())
            print(*runs[finished], cell([result]), file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--tasks", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    programs = "defaults", "preset", PEER, LONGER
    parser.add_argument("--programs", nargs="+", choices=programs, default=programs)
    parser.add_argument("--seeds", type=int, default=SEEDS, help="0 only prints the tables")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    args = parser.parse_args()
    wanted = [
        entry
        for entry in entries()
        if entry.task in args.tasks and entry.program in args.programs and entry.seed < args.seeds
    ]
    run_missing([entry for entry in wanted if entry.program != LONGER], args)
    results = current_results(args.results, args.steps)
    behind = [task for task in SIDE_BY_SIDE if needs_longer_runs(results, task)]
    run_missing([x for x in wanted if x.program == LONGER and x.task in behind], args)
    print(tables(current_results(args.results, args.steps)))


if __name__ == "__main__":
    main()
