"""surestep's run of the race, in a process of its own. Its last line is the curve, as JSON."""

import argparse
import json

import surestep as ss
from benchmarks.curve import Curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--started", type=float, required=True, help="when the command was given")
    parser.add_argument("--set", type=json.loads, default={}, help="settings, as JSON")
    args = parser.parse_args()
    curve = Curve(args.task, args.steps, args.started)

    def watch(row: dict, agent: ss.Agent) -> None:
        curve.watch(row["steps"], agent.predict)

    run = {"steps": args.steps, "seed": args.seed, "out": "run", "quiet": True}
    ss.train(args.task, callback=watch, **run, **args.set)
    print(json.dumps({"curve": curve.points}))


if __name__ == "__main__":
    main()
