"""What the additions in TRPO's defaults cost: steps a second, and the time to reach a return.

Run it on a machine that does nothing else. Runs with and without the additions take turns, and are
timed as in the race. It prints a Markdown table.
"""

import argparse
import json
import math
import statistics
import sys
import time

from benchmarks.measure import measure, print_table
from benchmarks.race import first_seconds
from benchmarks.scoreboard import Result
from surestep.util.formatting import figure

TASKS = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Swimmer-v5", "Humanoid-v5"
WITHOUT = {
    "reuse": 0,
    "center_rewards": False,
    "critic_layer_norm": False,
    "bound_penalty": 0.0,
    "seek_novelty": False,
    "hold_when_solved": False,
}
# The goals, as shares of the median final return without the additions.
SHARES = 0.5, 0.9


def run(task: str, steps: int, seed: int, settings: dict[str, object]) -> Result:
    flags = "--steps", steps, "--seed", seed, "--set", json.dumps(settings)
    command = sys.executable, "-m", "benchmarks.race_run", task, *flags, "--started", time.time()
    result = json.loads(measure(*command).lines[-1])
    print(f"{task}, seed {seed}, {settings or 'the defaults'}: {result}", file=sys.stderr)
    return result


def row_of(task: str, both: list[tuple[Result, ...]]) -> list[str]:
    """Compare the runs with the defaults, which come first, to those without the additions."""
    seconds = [sum(each["curve"][-1][1] for each in runs) for runs in both]
    finals = [statistics.median(each["curve"][-1][2] for each in runs) for runs in both]
    cells = [task, f"{seconds[1] / seconds[0] - 1:+.0%}", " and ".join(map(figure, finals))]
    for share in SHARES:
        goal = share * finals[1]
        times = [statistics.median(first_seconds(goal, each) for each in runs) for runs in both]
        cells.append(" and ".join("never" if math.isinf(x) else f"{x:.1f}" for x in times))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    rows = []
    for task in args.tasks:
        turns = [[run(task, args.steps, seed, x) for x in ({}, WITHOUT)] for seed in args.seeds]
        rows.append(row_of(task, list(zip(*turns, strict=True))))
    goals = [f"Seconds to {share:.0%}" for share in SHARES]
    print_table(["Task", "Change in steps/s", "Final return, with and without", *goals], rows)


if __name__ == "__main__":
    main()
