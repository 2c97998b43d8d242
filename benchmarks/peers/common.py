"""What every peer script does around its own training code."""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from benchmarks.curve import Curve, mean_return

SEARCH_STEPS = 8192


@dataclass(frozen=True)
class Layout:
    """How a peer uses the machine. Its batch size is the same in every layout."""

    threads: int
    envs: int
    subprocesses: bool


# A set-up takes the task, the steps, a seed, a layout and, for the race, a curve. It returns a
# function that trains, and then gives what is to be scored.
SetUp = Callable[..., Callable[[], Any]]

LAYOUTS = [
    *itertools.starmap(Layout, itertools.product((1, 2), (2, 8, 16, 32, 64), (False,))),
    *itertools.starmap(Layout, itertools.product((1, 2), (2, 8, 16), (True,))),
]


def search_layouts(set_up: SetUp, task: str, layouts: list[Layout]) -> list[dict[str, Any]]:
    """Time every layout without its start-up, fastest first. The leaders get a longer trial."""

    def speed(layout: Layout, steps: int) -> float:
        torch.set_num_threads(layout.threads)
        train = set_up(task, steps, 0, layout)
        start = time.perf_counter()
        train()
        return steps / (time.perf_counter() - start)

    speed(layouts[0], 2048)  # pays for lazy imports and compilation
    leaders = sorted(layouts, key=lambda layout: -speed(layout, SEARCH_STEPS))[:3]
    speeds = {layout: speed(layout, 3 * SEARCH_STEPS) for layout in leaders}
    return [asdict(layout) for layout in sorted(leaders, key=lambda layout: -speeds[layout])]


def main(
    set_up: SetUp, layouts: list[Layout] = LAYOUTS, score: Callable[..., float] = mean_return
) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("task")
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layout", type=json.loads, help="without it, search for the fastest")
    parser.add_argument("--one-env", action="store_true", help="search only the thread count")
    parser.add_argument("--episodes", type=int, help="of the final evaluation")
    parser.add_argument("--started", type=float, help="measures a curve, with times from this one")
    args = parser.parse_args()
    if args.layout is None:
        layouts = [Layout(threads, 1, False) for threads in (1, 2)] if args.one_env else layouts
        print(json.dumps(search_layouts(set_up, args.task, layouts)[0]))
        return
    layout = Layout(**args.layout)
    torch.set_num_threads(layout.threads)
    if args.started:
        curve = Curve(args.task, args.steps, args.started)
        predict = set_up(args.task, args.steps, args.seed, layout, curve)()
        curve.watch(args.steps, predict)
        print(json.dumps({"curve": curve.points}))
        return
    predict = set_up(args.task, args.steps, args.seed, layout)()
    print("trained", flush=True)  # stops the clock: evaluation is not timed
    episodes = [args.episodes] if args.episodes else []
    print(json.dumps({"mean": score(predict, args.task, *episodes)}))
