"""Limits on MuJoCo tasks: TRPO's constrained step, beside a plain Lagrangian TRPO.

The tasks are Safety-Gymnasium's: a step above a speed costs 1, and an episode may cost 25. Run this
by `python -m benchmarks.velocity`. Each result is added to velocity.jsonl, so it continues after a
stop.
"""

import argparse
import json
import math
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

import surestep as ss
from benchmarks.measure import in_turns, measure, print_table
from benchmarks.scoreboard import Result, cpu_name, digest, matching, read_results, run_missing
from surestep.algorithms.learner import Metrics
from surestep.algorithms.on_policy.trpo import TRPOLearner
from surestep.maths.trust_region import trust_region_step
from surestep.util.formatting import figure
from surestep.util.machine import usable_cores

RESULTS = Path(__file__).with_name("velocity.jsonl")
LIMIT = 25
# Each task's speed, and the return of OmniSafe's CPO after 10M steps.
TASKS = {
    "Hopper-v4": (0.7402, 1714),
    "HalfCheetah-v4": (3.2096, 2786),
    "Walker2d-v4": (2.3415, 2075),
    "Ant-v4": (2.6222, 3099),
}


class SpeedLimit(gym.Wrapper):
    """Adds info["cost"]. Ant's speed is in the plane, and the others' is signed."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._speed = TASKS[env.spec.id][0]

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        speed = info["x_velocity"]
        speed = math.hypot(speed, info["y_velocity"]) if "y_velocity" in info else speed
        return *result, {"cost": float(speed > self._speed)}


class PlainMultiplier:
    """Takes the place of the constrained step: TRPO's step on (A - m A_cost) / (1 + m).

    As in OmniSafe's TRPOLag, Adam moves m, at a rate of 0.035 for each update. Updates are ten
    times as frequent here. At OmniSafe's rate for each step, the baseline's excess is far larger.
    """

    def __init__(self, learner: TRPOLearner) -> None:
        self._learner, self._multiplier, self._moments, self._count = learner, 0.001, [0.0, 0.0], 0

    def step(
        self, surrogate: Any, advantages: list[np.ndarray], weights: Any, region: Any, _: float
    ) -> Any:
        excess = float(self._learner.costs.episodes.estimate[0]) - LIMIT
        self._count += 1
        for power, decay in enumerate((0.9, 0.999), 1):
            weight = (1 - decay) / (1 - decay**self._count)
            self._moments[power - 1] += weight * (excess**power - self._moments[power - 1])
        move = 0.035 * self._moments[0] / (math.sqrt(self._moments[1]) + 1e-8)
        self._multiplier = max(self._multiplier + move, 0.0)
        of_cost = advantages[0] / (advantages[0].std() + 1e-8)
        mixed = surrogate._advantages - self._multiplier * of_cost
        surrogate._advantages = mixed / (1 + self._multiplier)
        return ss.maths.ConstrainedStep(**vars(trust_region_step(surrogate, weights, region)))

    def state_dict(self) -> dict:
        return {}


class LagrangianLearner(TRPOLearner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cpo = PlainMultiplier(self)


class LagrangianTRPO(ss.TRPO):
    name: ClassVar[str] = "lagrangian"
    learner: ClassVar[Any] = LagrangianLearner


PROGRAMS = {"trpo": ss.TRPO, "lagrangian": LagrangianTRPO}


def train(task: str, program: str, seed: int, steps: int, **settings: Any) -> Result:
    """Return the mean return and cost of the last tenth's episodes, and the mean excess of all."""
    rows: list[Metrics] = []
    run = {"wrappers": [SpeedLimit], "limits": {"cost": LIMIT}, "workers": 1, "quiet": True}
    run |= {"steps": steps, "seed": seed, "callback": lambda row, _: rows.append(row)}
    ss.train(task, PROGRAMS[program], **run, **settings)
    ended = np.diff([row["episodes"] for row in rows], prepend=0)
    keys = "steps", "episode_return", "cost/cost"
    at, returns, costs = np.array([[row[key] for key in keys] for row in rows], float)[ended > 0].T
    ended = ended[ended > 0]
    # The mean cost is taken over each hundredth of the run, so that single episodes do not count.
    parts = ((at - 1) * 100 // steps).astype(int)
    counts = np.bincount(parts, ended)
    means = np.bincount(parts, ended * costs)[counts > 0] / counts[counts > 0]
    return {
        "return": round(float(np.average(returns, weights=ended * (parts >= 90))), 1),
        "cost": round(float(np.average(costs, weights=ended * (parts >= 90))), 2),
        "excess": round(float((means - LIMIT).clip(0).mean()), 2),
    }


def speed(task: str, limits: dict[str, float] | None, steps: int = 100_000) -> float:
    """Return the steps a second of a run that has the whole machine."""
    start = time.perf_counter()
    ss.train(task, wrappers=[SpeedLimit], limits=limits, steps=steps, quiet=True)
    return steps / (time.perf_counter() - start)


def print_speeds(tasks: list[str]) -> None:
    rows = []
    for task in tasks:
        runs = {
            "free": partial(speed, task, None),
            "limited": partial(speed, task, {"cost": LIMIT}),
        }
        free, limited = in_turns(runs, rounds=2).values()
        rows.append([task, f"{free:,.0f}", f"{limited:,.0f}", f"{1 - limited / free:.0%}"])
    print_table(["Task", "Steps/s", "With one limit", "Lost"], rows)


class Entry(NamedTuple):
    task: str
    program: str
    seed: int

    def key(self, steps: int) -> Result:
        return self._asdict() | {"steps": steps, "settings": digest(dict(ss.TRPO()))}

    def run(self, steps: int, _: object) -> Result:
        command = sys.executable, "-m", "benchmarks.velocity", "--one", json.dumps([*self, steps])
        return json.loads(measure(*command).lines[-1]) | {"cpu": cpu_name()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--seeds", nargs="*", type=int, default=range(3), help="none: the table")
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.add_argument("--speed", action="store_true", help="times a limit instead")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    parser.set_defaults(peers=None)
    args = parser.parse_args()
    if args.one:
        return print(json.dumps(train(*args.one)))
    if args.speed:
        return print_speeds(args.tasks)
    wanted = [Entry(x, y, seed) for seed in args.seeds for x in args.tasks for y in args.programs]
    run_missing(wanted, args)
    stored, table = read_results(args.results), []
    for task, (_, published) in TASKS.items():
        for program in PROGRAMS:
            key = {x: y for x, y in Entry(task, program, 0).key(args.steps).items() if x != "seed"}
            if runs := matching(stored, key):
                means = (statistics.fmean(x[y] for x in runs) for y in ("return", "cost", "excess"))
                table.append([task, program, str(len(runs)), *map(figure, (*means, published))])
    header = ["Task", "Program", "Seeds", "Return", "Cost", "Mean excess", "OmniSafe's CPO"]
    return print_table(header, table)


if __name__ == "__main__":
    main()
