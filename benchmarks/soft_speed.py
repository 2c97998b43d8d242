"""Time SAC and Soft TRPO against the SAC of SBX (JAX) and of Stable-Baselines3, and their memory.

Run it on a machine that does nothing else. It prints Markdown tables.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import surestep as ss
from benchmarks.measure import measure, print_table, run_parts
from benchmarks.replay_speed import TASK, ours, speeds_of

SIZES = {
    "surestep's": {"hidden": [128, 128], "critic_hidden": [192, 192], "batch_size": 128},
    "The peers'": {"hidden": [256, 256], "critic_hidden": [256, 256], "batch_size": 256},
}
# The peers' threads, and their steps between updates. JAX chooses its own threads.
LAYOUTS = {"sbx": [(0, 1), (0, 100)], "stable_baselines3": [(1, 100), (2, 100)]}
GOAL, EVERY, OUR_STEPS, PEERS_STEPS = 5000, 2000, 100_000, 300_000


def peer(peers: Path, package: str, **flags: Any) -> dict[str, Any]:
    command = peers.absolute() / "bin/python", "-m", "benchmarks.peers.sac", package, TASK
    words = [word for name, value in flags.items() for word in (f"--{name}", json.dumps(value))]
    return json.loads(measure(*command, *words).lines[-1])


def peer_speed(
    peers: Path, package: str, sizes: dict, layout: tuple, steps: int, seed: int
) -> dict:
    return peer(
        peers, package, sizes=sizes, threads=layout[0], chunk=layout[1], steps=steps, seed=seed
    )


def speed(peers: Path, rounds: int) -> None:
    """Every program takes one step of the policy for each of the critics."""
    rows = []
    for name, sizes in SIZES.items():
        runs = {"ours": partial(ours, "sac", 2000, policy_delay=1, **sizes)}
        for package, layouts in LAYOUTS.items():
            run = partial(peer_speed, peers, package, sizes)
            layout = max(layouts, key=lambda each, run=run: run(each, 500, 0)["speed"])
            print(f"{package}'s threads and steps between updates: {layout}", file=sys.stderr)
            runs[package] = partial(run, layout, 1500)
        own, *others = speeds_of(runs, rounds).values()
        rows.append([name, f"{own:.0f}", *(f"{x:.0f} ({own / x:.1f}x)" for x in others)])
    print_table(["Sizes", "SAC, gradient steps/s", "SBX", "Stable-Baselines3"], rows)


def our_race(seed: int) -> dict[str, Any]:
    """Train with the defaults, until an evaluation reaches the goal. Evaluation is not timed."""
    start, result = time.perf_counter(), {"steps": None}

    def goes_on(row: dict, agent: ss.Agent) -> bool:
        nonlocal start
        paused = time.perf_counter()
        result["seconds"] = paused - start
        if row["gradient_steps"] % EVERY == 0:
            if ss.evaluate(agent, TASK, episodes=5, seed=1000 + seed, workers=1).mean >= GOAL:
                result["steps"] = row["steps"]
            start += time.perf_counter() - paused
        return result["steps"] is None

    ss.train(TASK, "soft-trpo", steps=OUR_STEPS, seed=seed, quiet=True, callback=goes_on)
    return result


def race(peers: Path, rounds: int) -> None:
    def cell(result: dict[str, Any]) -> str:
        outcome = f"at step {result['steps']:,}" if result["steps"] else "without reaching it"
        return f"{result['seconds']:.0f} s, {outcome}"

    rows = []
    for seed in range(rounds):
        own = our_race(seed)
        theirs = peer(peers, "sbx", goal=GOAL, every=EVERY, steps=PEERS_STEPS, seed=seed)
        rows.append(
            [str(seed), cell(own), cell(theirs), f"{theirs['seconds'] / own['seconds']:.1f}x"]
        )
        print(*rows[-1], file=sys.stderr)
    print_table(["Seed", f"Soft TRPO's time to {GOAL:,}", "SBX's SAC", "Ratio"], rows)


def memory(_peers: Path, _rounds: int) -> None:
    rows, sizes = [], SIZES["surestep's"]
    for task, size in ((TASK, 1_000_000), ("Humanoid-v5", 200_000)):
        full = ours(
            "soft-trpo", 1000, 0, task, replay_size=size, warmup_steps=size, envs=10, **sizes
        )
        rows.append([task, f"{size:,}", f"{full['arrays_mb']:.0f}", f"{full['peak_mb']:.0f}"])
    print_table(["Task", "Stored steps", "Arrays, MB", "Peak MB"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (speed, race, memory)})
