"""surestep, its peers and the bare simulator, in turns.

Run it by `make benchmark`, on a machine that does nothing else. It prints Markdown tables.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks import batched_speed
from benchmarks.contests import CONTESTS, Contest, Result, run_surestep
from benchmarks.measure import measure, print_table

BARE_TASKS, WHOLE_STEPS = ("CartPole-v1", "HalfCheetah-v5", "Hopper-v5"), 1_000_000


def compare(peers: Path, contest: Contest, rounds: int) -> list[list[str]]:
    """One contest's rows for the table of programs."""
    task, steps, label = contest.task, contest.steps, f"{contest.title}, {contest.task}"
    entries = contest.contenders(peers, task)
    results: dict[str, list[Result]] = defaultdict(list)
    for seed in range(rounds):
        for entry in entries:
            measured, final = entry.run(steps, seed)
            results[entry.name].append((measured, final))
            outcome = f"{measured.seconds:.1f} s, return {final:,.0f}"
            print(f"{label}, seed {seed}, {entry.name}: {outcome}", file=sys.stderr)

    speed = {
        name: steps / statistics.fmean(measured.seconds for measured, _ in runs)
        for name, runs in results.items()
    }
    rows = []
    for entry in entries:
        runs, rival = results[entry.name], max(map(speed.get, entry.rivals), default=None)
        ratio = f"{speed[entry.name] / rival:.1f}x" if rival else ""
        memory = max(measured.peak_mb for measured, _ in runs)
        returns = "; ".join(f"{final:,.0f}" for _, final in runs)
        first = "" if rows else label
        rows.append(
            [first, entry.name, f"{speed[entry.name]:,.0f}", ratio, f"{memory:.0f}", returns]
        )
    return rows


def bare_rows(rounds: int) -> Iterable[list[str]]:
    """Rollouts and whole runs, as shares of what two bare simulators do."""
    for task in BARE_TASKS:
        turns = []
        for seed in range(rounds):
            speeds = json.loads(
                measure(sys.executable, "-m", "benchmarks.simulator", task).lines[-1]
            )
            whole = WHOLE_STEPS / run_surestep(task, [], WHOLE_STEPS, seed)[0].seconds
            turns.append((speeds["bare"], speeds["rollouts"], whole))
        bare, *others = map(statistics.harmonic_mean, zip(*turns, strict=True))
        yield [task, f"{bare:,.0f}", *(f"{each / bare:.0%}" for each in others)]


def memory_rows() -> Iterable[list[str]]:
    for steps in (100_000, 1_000_000):
        measured, _ = run_surestep("HalfCheetah-v5", [], steps, seed=0)
        figures = measured.seconds, measured.peak_mb, measured.largest_child_mb
        yield [f"{steps:,}", *(f"{figure:.0f}" for figure in figures)]


def main() -> None:
    names = [*CONTESTS, "bare", "batched", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3, help="each with a seed of its own")
    args = parser.parse_args()
    chosen = [CONTESTS[name] for name in args.only if name in CONTESTS]
    compared = [compare(args.peers, contest, args.rounds) for contest in chosen]
    if compared:
        print_table(
            ["Contest", "Program", "Steps/s", "Ratio", "Peak MB", "Final returns"],
            [row for rows in compared for row in rows],
        )
    if "bare" in args.only:
        header = ["Task", "Two bare simulators, steps/s", "Rollouts alone", "Whole run"]
        print_table(header, bare_rows(args.rounds))
    if "batched" in args.only:
        batched_speed.report(args.peers, args.rounds)
    if "memory" in args.only:
        header = ["HalfCheetah-v5 steps", "Seconds", "Peak MB", "Largest worker, MB"]
        print_table(header, memory_rows())


if __name__ == "__main__":
    main()
