"""The bare simulator on two cores, and surestep's rollouts beside it.

Both take random actions: uniform ones, and those of an untrained policy. They take turns in
short rounds, so a machine whose speed drifts affects both alike. Start-up is not counted.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection

import gymnasium as gym

import surestep as ss
from surestep.envs.factory import EnvFactory
from surestep.envs.instances import EnvConfig
from surestep.rollout.collector import RolloutRequest
from surestep.settings.run import EnvSettings
from surestep.workers.processes import ProcessSampler

PROCESSES = 2
BATCH = ss.TRPO().batch_size
BATCHES_PER_ROUND = 10


def bare_process(task: str, channel: Connection) -> None:
    """Answers each number of steps with the steps per second at which it took them."""
    env = gym.make(task)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1000)]
    while steps := channel.recv():
        start = time.perf_counter()
        for step in range(steps):
            _, _, terminated, truncated, _ = env.step(actions[step % 1000])
            if terminated or truncated:
                env.reset()
        channel.send(steps / (time.perf_counter() - start))


def start_bare(task: str, stack: ExitStack) -> Callable[[int], float]:
    context, channels = multiprocessing.get_context("spawn"), []
    for _ in range(PROCESSES):
        ours, theirs = context.Pipe()
        process = context.Process(target=bare_process, args=(task, theirs))
        process.start()
        stack.callback(process.join)
        stack.callback(ours.send, 0)
        channels.append(ours)

    def seconds_for(steps: int) -> float:
        for channel in channels:
            channel.send(steps // PROCESSES)
        return steps / sum(channel.recv() for channel in channels)  # neither waits for the other

    return seconds_for


def start_rollouts(task: str, stack: ExitStack) -> Callable[[int], float]:
    env_config = EnvConfig(EnvFactory.of(EnvSettings(env=task)), ss.TRPO.default_envs, seed=0)
    sampler = stack.enter_context(ProcessSampler(env_config, PROCESSES))
    agent = ss.Agent(ss.TRPO(), sampler.spaces.observations.space, sampler.spaces.actions.space)

    def seconds_for(steps: int) -> float:
        start = time.perf_counter()
        for before in range(0, steps, BATCH):
            sampler.collect(RolloutRequest(agent.actor(), before, BATCH))
        return time.perf_counter() - start

    return seconds_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--steps", type=int, default=200_000)
    args = parser.parse_args()
    per_round = BATCH * BATCHES_PER_ROUND
    rounds = max(1, round(args.steps / per_round))
    with ExitStack() as stack:
        turns = {"bare": start_bare(args.task, stack), "rollouts": start_rollouts(args.task, stack)}
        for turn in turns.values():
            turn(BATCH)
        seconds = dict.fromkeys(turns, 0.0)
        for _ in range(rounds):
            for name, turn in turns.items():
                seconds[name] += turn(per_round)
    print(json.dumps({name: rounds * per_round / spent for name, spent in seconds.items()}))


if __name__ == "__main__":
    main()
