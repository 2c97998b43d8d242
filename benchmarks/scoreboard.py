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
    program: str  # "defaults", "preset", or the peer
    seed: int

    @property
    def preset(self) -> str | None:
        return preset_of(self.task) if self.program == "preset" else None

    def key(self, steps: int) -> Result:
        settings = PEER if self.program == PEER else fingerprint(self.task, self.preset)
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


def tables(results: list[Result]) -> str:
    def of(task: str, program: str) -> list[Result]:
        return [each for each in results if (each["task"], each["program"]) == (task, program)]

    lines = [f"| Task | Defaults | Preset | {PEER}, run here | Best published |", "|---" * 5 + "|"]
    for task, published in PUBLISHED.items():
        cells = [cell(of(task, program)) for program in ("defaults", "preset", PEER)]
        lines.append(f"| {' | '.join([task, *cells, published])} |")
    lines.append("")
    for cpu in sorted({each["cpu"] for each in results}):
        runs = Counter(f"{x['task']} {x['program']}" for x in results if x["cpu"] == cpu)
        lines.append(f"- On {cpu}: {', '.join(f'{name} ({n})' for name, n in runs.items())}")
    raced = [task for task in SIDE_BY_SIDE if is_fair(of(task, "defaults"), of(task, PEER))]
    if raced:
        header = f"| Task | {PEER}'s final return | Its time | The defaults reach it in | Ratio |"
        lines, ratios = [*lines, "", header, "|---" * 5 + "|"], []
        for task in raced:
            goal, theirs, ours = race(of(task, "defaults"), of(task, PEER))
            ratios.append(theirs / ours)
            reached = f"{clock(ours)} | {ratios[-1]:.1f}x" if ratios[-1] else "never | "
            lines.append(f"| {task} | {figure(goal)} | {clock(theirs)} | {reached} |")
        if all(ratios):
            lines.append(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.1f}x |")
    return "\n".join(lines)


def stored_result(stored: list[Result], key: Result) -> Result | None:
    return next((each for each in stored if key.items() <= each.items()), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--tasks", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    programs = "defaults", "preset", PEER
    parser.add_argument("--programs", nargs="+", choices=programs, default=programs)
    parser.add_argument("--seeds", type=int, default=SEEDS, help="0 only prints the tables")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    stored = list(map(json.loads, lines))
    missing = [
        entry
        for entry in entries()
        if entry.task in args.tasks and entry.program in args.programs and entry.seed < args.seeds
        if not stored_result(stored, entry.key(args.steps))
    ]
    pool = ThreadPoolExecutor(args.jobs)
    try:
        runs = {pool.submit(run, entry, args.steps, args.peers): entry for entry in missing}
        for finished in as_completed(runs):
            key = runs[finished].key(args.steps)
            result = key | finished.result()
            place = {name: key[name] for name in key if name != "settings"}
            stored = [each for each in stored if not stored_result([each], place)] + [result]
            write_atomically(args.results, "".join(json.dumps(x) + "\n" for x in stored).encode())
            print(*runs[finished], cell([result]), file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    current = (stored_result(stored, entry.key(args.steps)) for entry in entries())
    print(tables(list(filter(None, current))))


if __name__ == "__main__":
    main()
