"""surestep and rsl_rl on batched torch simulators, in turns. `make benchmark` includes this.

Without `--peers`, only surestep runs. `make gpu-check` does that on a GPU.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import surestep as ss
from benchmarks.batched_race import TASKS
from benchmarks.batched_tasks import Reach
from benchmarks.measure import measure, print_table
from surestep.envs.factory import EnvFactory
from surestep.envs.instances import EnvConfig
from surestep.rollout.collector import RolloutRequest
from surestep.rollout.sampler import LocalSampler
from surestep.settings.run import EnvSettings
from surestep.util.machine import keep_freed_memory, one_thread

OURS = {"surestep, TRPO": {"algo": "trpo"}, "surestep, PPO": {"algo": "ppo"}}
# 24 steps is the length of Isaac Lab's examples, and 8 is surestep's.
PEERS = {
    f"rsl_rl, {length} steps a batch": {"steps_per_env": length, "threads": 2, "normalize": True}
    for length in (24, 8)
}


def race_rows(task: str, peers: Path | None, rounds: int, device: str) -> Iterator[list[str]]:
    programs = {name: (sys.executable, "benchmarks.batched_run", x) for name, x in OURS.items()}
    if peers and task == "pendulum":
        script = peers.absolute() / "bin/python", "benchmarks.peers.rsl_rl_ppo"
        programs |= {name: (*script, settings) for name, settings in PEERS.items()}
    results: dict[str, list[dict]] = {name: [] for name in programs}
    for seed in range(rounds):
        for name, (python, module, settings) in programs.items():
            arguments = task, json.dumps(settings), "--seed", seed, "--device", device
            results[name].append(json.loads(measure(python, "-m", module, *arguments).lines[-1]))
            print(f"{task}, seed {seed}, {name}: {results[name][-1]}", file=sys.stderr)
    for name, runs in results.items():
        speeds = (statistics.harmonic_mean(x[key] for x in runs) for key in ("speed", "cpu_speed"))
        times = (f"{x['seconds_to_goal']:.1f}" if "seconds_to_goal" in x else "never" for x in runs)
        returns = (f"{x['return']:.1f}" for x in runs)
        yield [task, name, *(f"{x:,.0f}" for x in speeds), "; ".join(times), "; ".join(returns)]


def collector_microseconds(batches: int = 30) -> tuple[float, float]:
    """Return the time of one step in the collector, and in the policy's forward pass."""
    seconds = {"simulator": 0.0, "policy": 0.0}

    def timed(part: str, function: Callable) -> Callable:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments)
            seconds[part] += time.perf_counter() - start
            return result

        return call

    class Timed(Reach):
        step = timed("simulator", Reach.step)

    keep_freed_memory()
    config = EnvConfig(EnvFactory.of(EnvSettings(env=Timed)), 1, seed=0)
    with LocalSampler(config) as sampler, one_thread():
        spaces, size = sampler.spaces, 8 * Reach.default_envs
        actor = ss.Agent(ss.TRPO(), spaces.observations.space, spaces.actions.space).actor()
        actor = replace(actor, policy_function=timed("policy", actor.policy_function))
        seconds["simulator"], start = 0.0, time.perf_counter()
        for batch in range(batches):
            sampler.collect(RolloutRequest(actor, batch * size, size))
        own = time.perf_counter() - start - sum(seconds.values())
    return 1e6 * own / (batches * size), 1e6 * seconds["policy"] / (batches * size)


def report(peers: Path | None, rounds: int, device: str = "cpu") -> None:
    header = ["Task", "Program", "Steps/s", "Steps a CPU second", "Seconds to the goal", "Returns"]
    print_table(header, [row for task in TASKS for row in race_rows(task, peers, rounds, device)])
    own, policy = collector_microseconds()
    print(f"On the CPU, a step takes the collector {own:.2f} µs and the policy {policy:.2f}.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="the peers' virtual environment")
    parser.add_argument("--rounds", type=int, default=3, help="each with a seed of its own")
    parser.add_argument("--device", default="cpu", help="of surestep and of its simulator")
    report(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
