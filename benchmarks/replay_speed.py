"""Time the off-policy algorithms against `--no-fast` and Stable-Baselines3.

This script also measures speed and memory with a large replay buffer.
Run it on a machine that does nothing else. It prints Markdown tables.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import in_turns, measure, print_table, run_parts

TASK, WARMUP = "HalfCheetah-v5", 2000


def ours(algo: str, steps: int, seed: int, task: str = TASK, **settings: Any) -> dict[str, float]:
    """The first 1,000 gradient steps are not timed."""
    settings = {"algo": algo, "seed": seed, "warmup_steps": WARMUP, **settings}
    settings["steps"] = settings["warmup_steps"] + 1000 + steps
    command = sys.executable, "-m", "benchmarks.replay_run", task, json.dumps(settings)
    return json.loads(measure(*command).lines[-1])


def sb3(peers: Path, layout: tuple[int, int], steps: int, seed: int) -> dict[str, float]:
    command = peers.absolute() / "bin/python", "-m", "benchmarks.peers.sb3_ddpg", TASK
    flags = "--warmup", WARMUP, "--steps", steps, "--seed", seed
    layout_flags = "--threads", layout[0], "--chunk", layout[1]
    return json.loads(measure(*command, *flags, *layout_flags).lines[-1])


def speeds_of(runs: dict[str, Callable[[int], dict[str, float]]], rounds: int) -> dict[str, float]:
    """Each round has a seed of its own."""
    seeded = {name: map(run, range(rounds)) for name, run in runs.items()}
    return in_turns(
        {key: lambda own=own: next(own)["speed"] for key, own in seeded.items()}, rounds
    )


def speed(peers: Path, rounds: int) -> None:
    layouts = [(threads, chunk) for threads in (1, 2) for chunk in (1, 100)]
    layout = max(layouts, key=lambda each: sb3(peers, each, 1000, 0)["speed"])
    print(f"Stable-Baselines3's threads and steps between updates: {layout}", file=sys.stderr)
    plain, peer = "V-RACER, `--no-fast`", "Stable-Baselines3's DDPG"
    runs = {
        "V-RACER": partial(ours, "vracer", 10_000),
        plain: partial(ours, "vracer", 4000, fast=False),
        "DDPG": partial(ours, "ddpg", 8000),
        peer: partial(sb3, peers, layout, 3000),
        "RACER": partial(ours, "racer", 4000),
        "NAF": partial(ours, "naf", 4000),
    }
    speeds = speeds_of(runs, rounds)
    ratios = {a: f"{speeds[a] / speeds[b]:.1f}x" for a, b in (("V-RACER", plain), ("DDPG", peer))}
    rows = [[name, f"{each:,.0f}", ratios.get(name, "")] for name, each in speeds.items()]
    print_table(["Algorithm", "Steps/s", "Ratio to the next row"], rows)


def scaling(_peers: Path, rounds: int) -> None:
    def full(size: int) -> Callable[[int], dict[str, float]]:
        return partial(ours, "vracer", 10_000, replay_size=size, warmup_steps=size, envs=10)

    speeds = speeds_of({"100,000": full(100_000), "1,000,000": full(1_000_000)}, rounds)
    rows = [[size, f"{1e6 / each:.0f}"] for size, each in speeds.items()]
    print_table(["Stored steps", "Microseconds a step"], rows)


def memory(_peers: Path, _rounds: int) -> None:
    rows = []
    for task, size in ((TASK, 1_000_000), ("Humanoid-v5", 200_000)):
        small, large = (
            ours("vracer", 1000, 0, task, replay_size=steps, warmup_steps=steps, envs=10)
            for steps in (1000, size)
        )
        arrays, growth = (large[key] - small[key] for key in ("arrays_mb", "peak_mb"))
        figures = large["arrays_mb"], small["peak_mb"], large["peak_mb"]
        rows.append([task, f"{size:,}", *(f"{x:.0f}" for x in figures), f"{growth / arrays:.2f}"])
    sizes = "Arrays, MB", "Peak MB with 1,000 steps", "Peak MB", "Growth over arrays"
    print_table(["Task", "Stored steps", *sizes], rows)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (speed, scaling, memory)})
