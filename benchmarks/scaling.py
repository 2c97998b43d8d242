"""Workers, Ray and `serve`: their speeds, and where the one learner becomes the limit.

Run it on a machine that does nothing else. It prints Markdown tables. Its Ray cluster has two
nodes, in a network namespace that has only loopback.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import surestep as ss
from benchmarks import sleeper
from benchmarks.measure import in_turns, print_table
from surestep.algorithms.learner import UpdateContext
from surestep.rollout.collector import RolloutRequest
from surestep.serving.client_files import CLIENTS, write_client
from surestep.util.machine import one_thread
from surestep.util.user_code import pickled
from tests.helpers import agent_for, collect, sampler_for
from tests.ray_nodes import in_a_namespace, two_nodes

STEPS_PER_ENV = 128  # in a default batch


def speed_of(call: Callable[..., Any], skip: int = 2, **settings: Any) -> float:
    """Return the steps per second, updates included, after the first `skip` metrics rows."""
    rows: list[dict] = []
    call(quiet=True, callback=lambda row, _: rows.append(row), **settings)
    first, last = rows[skip - 1], rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def rollout_speed(workers: int, ray: str | None) -> float:
    steps_per_env = STEPS_PER_ENV if workers > 1 else STEPS_PER_ENV // 8
    with sampler_for(f"{sleeper.__file__}:make", 16, workers, ray=ray) as sampler:
        agent = agent_for(sampler)
        collect(sampler, agent, 2)
        start = time.perf_counter()
        steps = sum(collect(sampler, agent, steps_per_env).steps for _ in range(3))
        return steps / (time.perf_counter() - start)


def sleeping(address: str, rounds: int) -> None:
    def served(simulators: int) -> float:
        sizes = {"batch_size": STEPS_PER_ENV * simulators, "steps": 8 * STEPS_PER_ENV * simulators}
        launch = [sys.executable, sleeper.__file__]
        return speed_of(ss.serve, 4, launch=launch, copies=simulators, **sizes)

    ways = {
        "Local workers": partial(rollout_speed, ray=None),
        "Ray workers": partial(rollout_speed, ray=address),
        "`serve` clients, updates included": served,
    }
    rows = []
    for name, way in ways.items():
        one, many = way(1), way(16)
        rows.append([name, f"{one:,.0f}", f"{many:,.0f}", f"{many / one:.1f}x"])
    print_table(["10 ms a step", "Steps/s with 1", "With 16", "Ratio"], rows)


def uneven(address: str, rounds: int) -> None:
    def busy_share(algo: str, seed: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            run = {"envs": 16, "workers": 16, "steps": 16 * 1024, "seed": seed, "quiet": True}
            ss.train(f"{sleeper.__file__}:Uneven", algo, env_args={"folder": folder}, **run)
            sleeps = np.vstack([np.loadtxt(file) for file in Path(folder).iterdir()])
        return np.diff(sleeps).sum() / (run["workers"] * np.ptp(sleeps))

    rows = [
        [algo, "; ".join(f"{busy_share(algo, seed):.1%}" for seed in range(rounds))]
        for algo in ("trpo", "vracer")
    ]
    print_table(["16 uneven simulators", "Share of the time that they are busy"], rows)


def hopper(address: str, rounds: int) -> None:
    seconds: dict[str | None, list[float]] = {None: [], address: []}

    def run(ray: str | None) -> float:
        start = time.perf_counter()
        speed = speed_of(partial(ss.train, "Hopper-v5"), steps=100_000, workers=2, ray=ray)
        seconds[ray].append(time.perf_counter() - start)
        return speed

    local, remote = in_turns({str(ray): partial(run, ray) for ray in seconds}, rounds).values()
    starts = (
        f"{statistics.fmean(each) - 100_000 / speed:.1f}"
        for each, speed in zip(seconds.values(), (local, remote), strict=True)
    )
    print_table(
        ["Hopper-v5", "Local workers", "Ray", "Share"],
        [
            ["Steps/s", f"{local:,.0f}", f"{remote:,.0f}", f"{remote / local:.0%}"],
            ["Seconds to start and end", *starts, ""],
        ],
    )


def learner(address: str, rounds: int) -> None:
    rows = []
    for task in ("CartPole-v1", "Hopper-v5", "Humanoid-v5"):
        with sampler_for(task, 16, 2, ray=address) as sampler, one_thread():
            agent, seconds = agent_for(sampler), []
            for _ in range(12):
                rollout, start = collect(sampler, agent, STEPS_PER_ENV), time.perf_counter()
                agent.learn(rollout.batch, UpdateContext(submit=sampler.submit))
                seconds.append(time.perf_counter() - start)
            out = len(pickled(RolloutRequest(agent.actor(), 0, len(rollout.batch))))
            back = sum(len(pickle.dumps(reply.result())) for reply in sampler._pending)
        each = statistics.fmean(seconds[2:]) / len(rollout.batch)
        figures = out / 1e3, back / 1e3, each * 1e6, 1 / each
        rows.append([task, *(f"{figure:,.0f}" for figure in figures)])
    header = ["Task", "kB out", "kB back", "Learner's µs a step", "Its most steps/s"]
    print_table(header, rows)


def own_loop_speed(steps: int) -> float:
    env = gym.make("CartPole-v1")
    agent = ss.Agent(ss.TRPO(), env.observation_space, env.action_space)
    observation, rows = env.reset(seed=0)[0], []
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
        rows += filter(None, [agent.observe(reward, observation, terminated, truncated)])
        if terminated or truncated:
            observation, _ = env.reset()
    return (rows[-1]["steps"] - rows[1]["steps"]) / (rows[-1]["seconds"] - rows[1]["seconds"])


def client(address: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        list(write_client("c", Path(folder)))
        subprocess.run(CLIENTS["c"][1].split(), cwd=folder, check=True)
        served = partial(speed_of, ss.serve, launch=f"{folder}/cartpole", steps=40_960)
        runs = {
            "CartPole-v1, `act` and `observe`": partial(own_loop_speed, 40_960),
            "One C client": served,
            "One C client, over TCP": partial(served, listen=0),
            "16 C clients": partial(served, copies=16),
        }
        speeds = in_turns(runs, rounds)
    first = next(iter(speeds.values()))
    rows = [[name, f"{each:,.0f}", f"{each / first:.2f}"] for name, each in speeds.items()]
    print_table(["TRPO on a cart-pole", "Steps/s", "Ratio"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (sleeping, hopper, learner, uneven, client)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "SURESTEP_TEST_NAMESPACE" not in os.environ:
        command = in_a_namespace(sys.executable, "-m", "benchmarks.scaling", *sys.argv[1:])
        sys.exit(subprocess.call(command) if command else "`unshare` cannot make a namespace here.")
    if on_ray := [name for name in args.only if parts[name] not in (uneven, client)]:
        with two_nodes() as nodes:
            for name in on_ray:
                parts[name](nodes.address, args.rounds)
    for name in (name for name in args.only if name not in on_ray):
        parts[name]("", args.rounds)


if __name__ == "__main__":
    main()
