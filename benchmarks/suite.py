"""A broad suite for judging defaults, with scores from 0 for random play to 1 for the best known.

Run it by `make suite`. Each result is added to the results file at once, so it continues after a
stop. A candidate is an algorithm with some settings. After a change to the code, name it anew.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import scoreboard
from benchmarks.measure import print_table
from benchmarks.scoreboard import (
    EPISODES,
    PEER,
    Result,
    digest,
    matching,
    read_results,
    result_of,
    run_missing,
)
from surestep.reporting.comparison import interquartile_mean
from surestep.settings.algorithms import built_in_algorithm
from surestep.util.formatting import figure
from surestep.util.machine import usable_cores

RESULTS = Path(__file__).with_name("suite.jsonl")
RESAMPLES, RANDOM_EPISODES = 2000, 50


class Task(NamedTuple):
    steps: int
    best: float  # the best known return, of any algorithm


# MuJoCo's best are Tianshou's SAC or the RL Zoo's TRPO at 1M steps. dm_control's is the most that
# an episode can pay, and simple_spread's the best seen here. The others are the Zoo's best agents.
TUNING = {
    "HalfCheetah-v5": Task(1_000_000, 12_139),
    "Hopper-v5": Task(1_000_000, 3618),
    "Walker2d-v5": Task(1_000_000, 5007),
    "Ant-v5": Task(1_000_000, 5850),
    "Swimmer-v5": Task(1_000_000, 366),
    "Humanoid-v5": Task(1_000_000, 5489),
    "Pendulum-v1": Task(100_000, -151),
    "Acrobot-v1": Task(100_000, -69),
    "MountainCarContinuous-v0": Task(300_000, 96.7),
    "envpool/LunarLander-v3": Task(300_000, 242),
    "envpool/LunarLanderContinuous-v3": Task(300_000, 278),
    "envpool/BipedalWalker-v3": Task(1_000_000, 330),
    "envpool/CartpoleSwingup-v1": Task(300_000, 1000),
    "envpool/CheetahRun-v1": Task(300_000, 1000),
    "envpool/FingerSpin-v1": Task(300_000, 1000),
    "envpool/ReacherHard-v1": Task(300_000, 1000),
    "envpool/WalkerWalk-v1": Task(300_000, 1000),
    "envpool/MiniGrid-DoorKey-5x5-v0": Task(100_000, 0.97),
    "mpe2:mpe/simple_spread-v4": Task(300_000, -15.4),
}
# These are for the report alone, once the defaults are final. Walker2D's best is the Zoo's TRPO.
HELD_OUT = {
    "pybullet_envs_gymnasium:AntBulletEnv-v0": Task(1_000_000, 3457),
    "pybullet_envs_gymnasium:HalfCheetahBulletEnv-v0": Task(1_000_000, 3675),
    "pybullet_envs_gymnasium:HopperBulletEnv-v0": Task(1_000_000, 2682),
    "pybullet_envs_gymnasium:Walker2DBulletEnv-v0": Task(1_000_000, 1483),
    "pybullet_envs_gymnasium:ReacherBulletEnv-v0": Task(300_000, 18),
}
TASKS = TUNING | HELD_OUT


class Entry(NamedTuple):
    task: str
    program: str  # the candidate's name, or "random"
    seed: int
    steps: int
    given: str  # its algorithm and settings, as JSON
    is_named: bool = False  # a named candidate may be of other code than the scoreboard's runs

    def key(self, _: object = None) -> Result:
        given = json.loads(self.given)
        is_ours = given.get("algo", PEER) != PEER
        defaults = dict(built_in_algorithm(given["algo"])()) if is_ours else {}
        return dict(zip(self._fields[:4], self, strict=False)) | {
            "settings": digest(defaults | given)
        }

    def run(self, steps: int, peers: Path) -> Result:
        given = json.loads(self.given)
        program = PEER if given == {"algo": PEER} else "defaults"
        same_run = scoreboard.Entry(self.task, program, self.seed)
        is_plain = given in ({"algo": "trpo"}, {"algo": PEER}) and not self.is_named
        if is_plain and self.task in scoreboard.PUBLISHED:
            for found in matching(read_results(scoreboard.RESULTS), same_run.key(steps)):
                return {name: found[name] for name in ("return", "seconds", "cpu")}
        if program == PEER:
            return same_run.run(steps, peers)
        settings = given | {"steps": steps, "seed": self.seed, "workers": 1}
        episodes = EPISODES if steps else RANDOM_EPISODES
        command = sys.executable, "-m", "benchmarks.task_run", self.task, json.dumps(settings)
        return result_of(*command, "--episodes", episodes)


def summary(scores: np.ndarray) -> tuple[float, float, float]:
    """Return the interquartile mean of scores [tasks, seeds], and its 95% interval.

    The bootstrap draws seeds anew for each task (Agarwal et al. 2021, arXiv 2108.13264).
    """
    picks = np.random.default_rng(0).integers(scores.shape[1], size=(RESAMPLES, *scores.shape))
    resampled = np.take_along_axis(scores[None], picks, 2).reshape(RESAMPLES, -1)
    low, high = np.quantile(interquartile_mean(resampled), [0.025, 0.975])
    return float(interquartile_mean(scores.ravel())), float(low), float(high)


def report(stored: list[Result], entries: dict[str, list[Entry]]) -> None:
    """Print each task's returns. Its first entry is random play, and the others are the seeds."""
    rows, scores = [], []
    for task, own in entries.items():
        floor, *returns = (matching(stored, entry.key())[0]["return"] for entry in own)
        scores.append([(each - floor) / (TASKS[task].best - floor) for each in returns])
        figures = map(figure, (own[-1].steps, floor, TASKS[task].best, statistics.fmean(returns)))
        score = f"{statistics.fmean(scores[-1]):.2f}"
        rows.append([short_name(task), *figures, "; ".join(map(figure, returns)), score])
    print_table(["Task", "Steps", "Random", "Best known", "Mean", "Seeds", "Score"], rows)
    print(
        "Interquartile mean {:.3f} (95% interval {:.3f} to {:.3f}).".format(
            *summary(np.array(scores))
        )
    )


def short_name(task: str) -> str:
    return task.replace(":", "/").rpartition("/")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    by_name = {short_name(task): task for task in TASKS}
    parser.add_argument("--tasks", nargs="+", choices=by_name, help="default: those for tuning")
    parser.add_argument("--held-out", action="store_true", help="runs PyBullet's tasks instead")
    parser.add_argument("--algo", default="trpo", help=f"one of surestep's, or {PEER}")
    parser.add_argument("--peers", type=Path, default=".venv-peers", help="their environment")
    parser.add_argument("--set", type=json.loads, default={}, help="settings, as JSON")
    parser.add_argument("--name", default="defaults", help="of the candidate")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="to tune: from 100")
    parser.add_argument("--share", type=float, default=1.0, help="of each task's steps")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.set_defaults(steps=None)
    args = parser.parse_args()
    if args.algo == PEER and args.set:
        parser.error(f"{PEER} runs the RL Zoo's MuJoCo settings, and takes no --set.")
    tasks: Any = HELD_OUT if args.held_out else TUNING
    given = json.dumps({"algo": args.algo, **args.set}, sort_keys=True)
    name, entries = f"{args.algo} {args.name} {digest(args.set)}", {}
    is_named = args.name != parser.get_default("name")
    for task in map(by_name.__getitem__, args.tasks) if args.tasks else tasks:
        steps = round(args.share * TASKS[task].steps)
        runs = [Entry(task, name, seed, steps, given, is_named) for seed in args.seeds]
        entries[task] = [Entry(task, "random", 0, 0, "{}"), *runs]
    # Seed by seed, so that a part covers every task.
    run_missing([x for column in zip(*entries.values(), strict=True) for x in column], args)
    report(read_results(args.results), entries)


if __name__ == "__main__":
    main()
