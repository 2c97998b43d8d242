"""Starting from a teacher: how good the clone is, whether training dips, and what it saves.

Scores are shares of the way from random play to the teacher, on the same episodes. Hopper's teacher
is trained first, and kept in the folder.
"""

import argparse
import json
import math
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import surestep as ss
from benchmarks.measure import print_table
from surestep.util.formatting import figure
from surestep.util.machine import usable_cores

REACTOR = Path(__file__).parent.parent / "examples" / "reactor.py"
LEVEL = 0.98  # the score that counts as the teacher's level
GROWTH = 1.2  # of the steps, from one evaluation to the next


def push_with_the_motion(observation: np.ndarray) -> int:
    """The usual rule for MountainCar."""
    return 2 if observation[1] >= 0 else 0


class Task(NamedTuple):
    env: str
    teacher: Any  # None stands for ten episodes of a trained agent
    episodes: int  # of an evaluation
    steps: dict[str, int]  # by algorithm, with demonstrations
    scratch_steps: dict[str, int]


TASKS = {
    "reactor": Task(
        f"{REACTOR}:Reactor",
        f"{REACTOR}:pid",
        30,
        {"trpo": 30_000, "soft-trpo": 12_000},
        {"trpo": 200_000, "soft-trpo": 12_000},
    ),
    "mountain-car": Task(
        "MountainCar-v0",
        push_with_the_motion,
        30,
        {"trpo": 100_000, "soft-trpo": 20_000},
        {"trpo": 300_000, "soft-trpo": 20_000},
    ),
    "hopper": Task(
        "Hopper-v5",
        None,
        10,
        {"trpo": 100_000, "soft-trpo": 15_000},
        {"trpo": 1_000_000, "soft-trpo": 15_000},
    ),
}


def teacher_of(task: Task, folder: Path) -> tuple[Any, Any]:
    """Return the teacher, and the demonstrations."""
    if task.teacher:
        return task.teacher, task.teacher
    run, recording = folder / "teacher", folder / "teacher.npz"
    if not recording.exists():
        ss.train(task.env, steps="1M", seed=1000, out=run, resume=True, quiet=True)
        ss.evaluate(run, episodes=10, seed=2000, record=recording)
    return run, recording


def one_run(name: str, algo: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    task = TASKS[name]
    teacher, demonstrations = teacher_of(task, args.folder)
    played = {"env": task.env, "episodes": task.episodes, "seed": 1000 + seed}
    theirs = ss.evaluate(teacher, baseline="random", **played)
    floor = theirs.baselines["random"].mean

    def score(value: float) -> float:
        return (value - floor) / (theirs.mean - floor)

    def train(steps: int, stops: bool, **settings: Any) -> tuple[ss.Agent, dict[str, Any]]:
        """Train, and note the rows' scores, the clone's, and the steps to the teacher's level."""
        notes: dict[str, Any] = {"rows": [], "reached": math.inf, "due": 0}

        def look(agent: ss.Agent) -> float:
            found = score(ss.evaluate(agent, **played).mean)
            notes["due"] = GROWTH * agent.steps
            notes["reached"] = min(notes["reached"], agent.steps if found >= LEVEL else math.inf)
            return found

        def on_row(row: dict[str, Any], agent: ss.Agent) -> bool:
            if not stops and "clone" not in notes:  # the folder has the first checkpoint's agent
                notes["clone"] = look(ss.Agent.load(folder))
            if row["episode_return"] is not None:
                notes["rows"].append(round(score(row["episode_return"]), 2))
            if notes["reached"] == math.inf and agent.steps >= notes["due"]:
                look(agent)
            return not (stops and notes["reached"] < math.inf)

        with tempfile.TemporaryDirectory() as folder:
            settings |= {"steps": steps, "seed": seed, "out": folder, "checkpoint_every": "9h"}
            return ss.train(
                task.env, algo, workers=1, quiet=True, callback=on_row, **settings
            ), notes

    agent, notes = train(task.steps[algo], False, demonstrations=demonstrations, **args.set)
    final = ss.evaluate(agent, baseline=teacher, **played)
    (lead,) = final.differences.values()
    result = {"task": name, "algo": algo, "seed": seed, "teacher": theirs.mean, "random": floor}
    result |= {"final": final.mean, "is_above": lead.low > 0, **notes}
    if not args.no_scratch:
        result["scratch"] = train(task.scratch_steps[algo], True)[1]["reached"]
    print(json.dumps(result), flush=True)
    return result


def row_of(runs: list[dict[str, Any]]) -> list[str]:
    task, algo = runs[0]["task"], runs[0]["algo"]

    def each(text_of: Any) -> str:
        return "; ".join(map(text_of, runs))

    def steps(value: float, most: int) -> str:
        return f"{value:,}" if value < math.inf else f"over {most:,}"

    return [
        task,
        algo,
        figure(statistics.fmean(run["teacher"] for run in runs)),
        each(lambda run: f"{run['clone']:.2f}"),
        each(lambda run: f"{min(run['rows']):.2f}"),
        each(lambda run: figure(run["final"]) + "*" * run["is_above"]),
        each(lambda run: steps(run["reached"], TASKS[task].steps[algo])),
        each(lambda run: steps(run["scratch"], TASKS[task].scratch_steps[algo]))
        if "scratch" in runs[0]
        else "not run",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--algos", nargs="+", default=["trpo", "soft-trpo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", type=json.loads, default={}, help="further settings, as JSON")
    parser.add_argument("--no-scratch", action="store_true", help="skips the runs from scratch")
    parser.add_argument("--folder", type=Path, default=Path("runs/demonstrations"))
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    args = parser.parse_args()
    for name in args.tasks:
        teacher_of(TASKS[name], args.folder)
    with ProcessPoolExecutor(args.jobs) as pool:
        cells = [(name, algo) for name in args.tasks for algo in args.algos]
        runs = [[pool.submit(one_run, *cell, seed, args) for seed in args.seeds] for cell in cells]
        rows = [row_of([run.result() for run in each]) for each in runs]
    header = ["Task", "Algorithm", "Teacher's return", "Clone's score", "Worst row's score"]
    print_table([*header, "Final return", "Steps to the teacher", "From scratch"], rows)


if __name__ == "__main__":
    main()
