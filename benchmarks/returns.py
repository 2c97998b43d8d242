"""What the defaults learn: the final agent's mean return over 20 episodes, for several seeds.

python -m benchmarks.returns [TASK ...] [--seeds 0 1 2] [--set algo=vracer] [--set gamma=0.99]
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor

import surestep as ss
from surestep.util.machine import usable_cores

STEPS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 100_000,
    "MountainCar-v0": 300_000,
    "MountainCarContinuous-v0": 300_000,
}

REPLAY_STEPS = {
    "CartPole-v1": 100_000,
    "Pendulum-v1": 60_000,
    "HalfCheetah-v5": 500_000,
    "Hopper-v5": 500_000,
}
WATCH_EVERY = 20_000


def final_return(
    task: str, seed: int, settings: dict[str, str], episodes: int, lowest_from: int | None
) -> float:
    is_replay = settings.get("algo") in ("vracer", "racer", "ddpg", "naf")
    chosen = {"steps": (REPLAY_STEPS if is_replay else STEPS).get(task, 1_000_000), **settings}
    returns: list[float] = []

    def evaluate(agent: ss.Agent) -> None:
        returns.append(ss.evaluate(agent, task, episodes=episodes, seed=1000 + seed).mean)

    def watch(row: dict, agent: ss.Agent) -> None:
        if lowest_from and row["steps"] >= lowest_from + WATCH_EVERY * len(returns):
            evaluate(agent)

    evaluate(ss.train(task, seed=seed, workers=1, quiet=True, callback=watch, **chosen))
    return min(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(STEPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument(
        "--lowest-from",
        type=int,
        metavar="STEP",
        help=f"gives the lowest return of evaluations every {WATCH_EVERY:,} steps from there on",
    )
    args = parser.parse_args()
    settings = dict(pair.split("=", 1) for pair in args.set)
    with ProcessPoolExecutor(usable_cores()) as pool:
        runs = {
            task: [
                pool.submit(final_return, task, seed, settings, args.episodes, args.lowest_from)
                for seed in args.seeds
            ]
            for task in args.tasks
        }
        for task, futures in runs.items():
            returns = [future.result() for future in futures]
            each = "; ".join(f"{value:,.1f}" for value in returns)
            print(f"{task:24} mean {statistics.fmean(returns):9,.1f}   seeds {each}", flush=True)


if __name__ == "__main__":
    main()
