"""Fixed against adaptive steps: the return after equal steps, and after equal time.

Run it on a machine that does nothing else. It prints a Markdown table.
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import surestep as ss
from benchmarks.measure import print_table
from surestep.util.machine import usable_cores

TASKS = "Reacher-v5", "HalfCheetah-v5", "Hopper-v5"
# The rules of parallel-trpo start where its authors' runs did. All else is surestep's default.
THEIR_START = {"batch_size": 1000, "max_kl": 0.001}
RULES: dict[str, dict[str, Any]] = {
    "Fixed: the defaults": {},
    "Fixed: batch 1,000, KL 0.001": {**THEIR_START, "final_kl_fraction": 1},
    "`adaptive`": {**THEIR_START, "step_rule": "adaptive"},
    "`adaptive-margin`": {**THEIR_START, "step_rule": "adaptive-margin"},
    "`noise`": {"step_rule": "noise"},
}
RECENT_EPISODES = 16
Rows = list[dict[str, Any]]


def rows_of(task: str, seed: int, steps: int, settings: dict[str, Any]) -> Rows:
    rows: Rows = []
    run = {"seed": seed, "steps": steps, "envs": 8, "workers": 1, "quiet": True}
    ss.train(task, callback=lambda row, _: rows.append(row), **run, **settings)
    return rows


def return_at(rows: Rows, seconds: float) -> float:
    """The mean of the last rows until then that together hold enough episodes."""
    rows = [{"episodes": 0}, *(row for row in rows if row["seconds"] <= seconds)]
    total = count = 0
    while count < RECENT_EPISODES and len(rows) > 1:
        row = rows.pop()
        ended = row["episodes"] - rows[-1]["episodes"]
        total, count = total + ended * (row["episode_return"] or 0), count + ended
    return total / count


def summary(values: list[float]) -> str:
    digits = 1 if abs(values[0]) < 100 else 0
    return f"{statistics.fmean(values):,.{digits}f} ± {statistics.stdev(values):,.{digits}f}"


def compare(task: str, steps: int, seeds: list[int]) -> list[list[str]]:
    with ProcessPoolExecutor(usable_cores()) as pool:  # the rules take turns, each on one core
        started = {
            (seed, name): pool.submit(rows_of, task, seed, steps, settings)
            for seed in seeds
            for name, settings in RULES.items()
        }
    runs = {name: [started[seed, name].result() for seed in seeds] for name in RULES}
    shortest = min(rows[-1]["seconds"] for each in runs.values() for rows in each)
    table: list[list[str]] = []
    for name, each in runs.items():
        at_the_end = summary([return_at(rows, rows[-1]["seconds"]) for rows in each])
        seconds = statistics.fmean(rows[-1]["seconds"] for rows in each)
        in_time = summary([return_at(rows, shortest) for rows in each])
        title = "" if table else f"{task} ({shortest:.0f} s)"
        table.append([title, name, at_the_end, f"{seconds:.0f}", in_time])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    header = ["Task (equal time)", "Steps", f"Return at {args.steps:,} steps", "Seconds"]
    rows = [row for task in args.tasks for row in compare(task, args.steps, args.seeds)]
    print_table([*header, "Return at equal time"], rows)


if __name__ == "__main__":
    main()
