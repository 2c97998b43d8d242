"""One run for the scoreboard, in a process of its own. Its last line is the result, as JSON."""

import argparse
import json
import time
from functools import partial

import surestep as ss

SNAPSHOTS, SNAPSHOT_EPISODES = 20, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--preset")
    parser.add_argument("--curve", action="store_true", help="also evaluate along the way")
    for name in ("--steps", "--seed", "--episodes"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    moments: list[float] = []

    def keep_snapshot(row: dict, agent: ss.Agent) -> None:
        if args.curve and row["steps"] * SNAPSHOTS >= (len(moments) + 1) * args.steps:
            agent.save(f"{len(moments)}.zip")
            moments.append(time.monotonic())

    chosen = {"steps": args.steps, "seed": args.seed, "preset": args.preset, "workers": 1}
    agent = ss.train(args.task, out="run", quiet=True, callback=keep_snapshot, **chosen)
    print("trained", flush=True)  # stops the clock: evaluation is not timed
    end, seed = time.monotonic(), 1000 + args.seed
    play = partial(ss.evaluate, seed=seed, workers=1)
    curve = [
        (end - moment, play(f"{number}.zip", episodes=SNAPSHOT_EPISODES).mean)
        for number, moment in enumerate(moments)
    ]
    final = play(agent, episodes=args.episodes)
    print(json.dumps({"mean": final.mean, "seconds_left_and_return": curve}))


if __name__ == "__main__":
    main()
