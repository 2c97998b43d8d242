"""The scoreboard of Soft TRPO and SAC: returns after few steps, on a CPU.

Run it by `make scoreboard-few-steps`. Each result is added to scoreboard.jsonl at once, so it
continues after a stop. Results of other settings are made anew.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import print_table
from benchmarks.scoreboard import (
    EPISODES,
    RESULTS,
    Result,
    digest,
    matching,
    read_results,
    result_of,
    run_missing,
)
from benchmarks.suite import short_name
from surestep.settings.algorithms import built_in_algorithm
from surestep.util.formatting import figure
from surestep.util.machine import usable_cores

SEEDS = 3
PROGRAMS = {
    "soft-trpo": {"algo": "soft-trpo"},
    "sac": {"algo": "sac"},
    "sac-refer": {"algo": "sac", "ratio_clip": 4},
}
MUJOCO = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"
FROM_ENVPOOL = "CartpoleSwingup-v1", "FingerSpin-v1", "WalkerWalk-v1", "LunarLander-v3"
# Each row's task, steps and seeds. Only the MuJoCo tasks at 100k steps are run with every program.
ROWS = [
    *((task, 100_000, SEEDS) for task in MUJOCO),
    ("Humanoid-v5", 300_000, 2),
    *((f"envpool/{task}", 100_000, SEEDS) for task in FROM_ENVPOOL),
    ("Pendulum-v1", 5000, SEEDS),
    ("CartPole-v1", 20_000, SEEDS),
    ("gymnasium_robotics:FetchReach-v4", 20_000, SEEDS),
]


class Entry(NamedTuple):
    task: str
    program: str
    seed: int
    steps: int

    def key(self, _: object = None) -> Result:
        given = dict(PROGRAMS[self.program])
        settings = built_in_algorithm(given.pop("algo"))(**given)
        return self._asdict() | {"settings": digest(dict(settings))}

    def run(self, steps: int, _: object) -> Result:
        settings = PROGRAMS[self.program] | {"steps": steps, "seed": self.seed, "workers": 1}
        command = sys.executable, "-m", "benchmarks.task_run", self.task
        result = result_of(*command, json.dumps(settings), "--episodes", EPISODES)
        return {name: result[name] for name in ("return", "cpu")}  # soft_speed.py has the times


def entries() -> Iterator[Entry]:
    """Program by program and seed by seed, so that a part covers every task."""
    for program in PROGRAMS:
        for seed in range(SEEDS):
            for task, steps, seeds in ROWS:
                is_compared = task in MUJOCO and steps == ROWS[0][1]
                if seed < seeds and (program == "soft-trpo" or is_compared):
                    yield Entry(task, program, seed, steps)


def cell(results: list[Result]) -> str:
    """The mean, and then each seed's return."""
    returns = [each["return"] for each in results]
    if len(returns) < 2:
        return "".join(map(figure, returns))
    return f"{figure(statistics.fmean(returns))} ({'; '.join(map(figure, returns))})"


def table_rows(stored: list[Result]) -> Iterator[list[str]]:
    current = [each for entry in entries() for each in matching(stored, entry.key())]
    for task, steps, _ in ROWS:
        keys = ({"task": task, "steps": steps, "program": program} for program in PROGRAMS)
        yield [
            short_name(task),
            f"{steps // 1000}k",
            *(cell(matching(current, key)) for key in keys),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = list(dict.fromkeys(task for task, *_ in ROWS))
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--seeds", type=int, default=SEEDS, help="0 only prints the table")
    parser.add_argument("--longest", type=int, default=sys.maxsize, help="skips longer runs")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.set_defaults(steps=None, peers=None)
    args = parser.parse_args()
    wanted = [x for x in entries() if x.task in args.tasks and x.program in args.programs]
    run_missing([x for x in wanted if x.seed < args.seeds and x.steps <= args.longest], args)
    header = ["Task", "Steps", "Soft TRPO", "SAC", "SAC under ReF-ER"]
    print_table(header, list(table_rows(read_results(args.results))))


if __name__ == "__main__":
    main()
