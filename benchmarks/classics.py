"""The classic results: the tape tasks, Breakout, and pytorch-trpo's Reacher.

python -m benchmarks.classics tapes|breakout|reacher
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium as gym

import surestep as ss
from benchmarks.measure import measure, print_table
from surestep.util.machine import usable_cores

TUNED = {"preset": "tape-tuned"}
# Each task's settings, and its number of seeds.
TAPES: dict[str, tuple[dict[str, Any], int]] = {
    "Copy-v0": ({}, 5),
    "DuplicatedInput-v0": ({"preset": "tape", "steps": "300k"}, 3),
    "RepeatCopy-v0": ({**TUNED, "gamma": 0.9}, 3),
    "Reverse-v0": (TUNED, 3),
    "ReversedAddition-v0": ({**TUNED, "steps": "300k"}, 3),
    "ReversedAddition3-v0": ({**TUNED, "steps": "300k"}, 3),
}
GAME = "ALE/Breakout-v5"


def tape_run(task: str, seed: int) -> tuple[str, str]:
    """When training returns first passed the mark, and the final agent's return."""
    mark, rows = gym.spec(f"surestep/{task}").reward_threshold, []
    settings = {"seed": seed, "workers": 1, "quiet": True, **TAPES[task][0]}

    def record(row: dict[str, Any], _: ss.Agent) -> bool:
        rows.append(row)
        return task != "Copy-v0" or row["steps"] < 498_000  # the last update within 500k

    agent = ss.train(task, callback=record, **settings)
    passed = [f"{row['steps'] // 1000}k" for row in rows if (row["episode_return"] or 0) >= mark]
    result = ss.evaluate(agent, episodes=100, seed=1000)
    print(f"{task}, seed {seed}: {result.mean:.1f} at level {result.level}", file=sys.stderr)
    return passed[0] if passed else "never", f"{result.mean:.1f} at level {result.level}"


def tapes() -> None:
    with ProcessPoolExecutor(usable_cores()) as pool:
        runs = {
            task: pool.map(tape_run, [task] * seeds, range(seeds))
            for task, (_, seeds) in TAPES.items()
        }
        rows = [[task, *map("; ".join, zip(*each, strict=True))] for task, each in runs.items()]
    print_table(["Task", "Steps until solved", "Final return"], rows)


def random_score(games: int = 100) -> float:
    env, total = ss.make_env(GAME), 0.0
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(games):
        ended = False
        while not ended:
            _, reward, *ends, _ = env.step(env.action_space.sample())
            total, ended = total + reward, any(ends)
        env.reset()
    return total / games


def breakout() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = "train", GAME, "--preset", "atari", "--out", folder
        measured = measure(sys.executable, "-m", "surestep", *command)
        scores = ss.evaluate(folder, episodes=30, seed=1000, workers=2).returns
    score = f"{statistics.fmean(scores):.1f} ± {statistics.stdev(scores):.1f}"
    figures = score, f"{random_score():.1f}", f"{measured.peak_mb:,.0f}"
    print_table(["Score", "Random play", "Peak MB"], [list(figures)])


def reacher() -> None:
    rows: list[dict[str, Any]] = []
    agent = ss.train(preset="pytorch-trpo", quiet=True, callback=lambda row, _: rows.append(row))
    passed = [f"{row['steps']:,}" for row in rows if row["episode_return"] >= -7] or ["never"]
    finals = rows[-1]["episode_return"], ss.evaluate(agent, episodes=100, seed=1000).mean
    header = ["Steps until -7", "Final training return", "Most likely action"]
    print_table(header, [[passed[0], *(f"{each:.1f}" for each in finals)]])


if __name__ == "__main__":
    parts = {each.__name__: each for each in (tapes, breakout, reacher)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
