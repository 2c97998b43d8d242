"""One run for the scoreboard, in a process of its own. Its last line is the result, as JSON."""

import argparse
import json

import surestep as ss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--preset")
    for name in ("--steps", "--seed", "--episodes"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    chosen = {"steps": args.steps, "seed": args.seed, "preset": args.preset, "workers": 1}
    agent = ss.train(args.task, out="run", quiet=True, **chosen)
    print("trained", flush=True)  # stops the clock: evaluation is not timed
    final = ss.evaluate(agent, episodes=args.episodes, seed=1000 + args.seed, workers=1)
    print(json.dumps({"mean": final.mean}))


if __name__ == "__main__":
    main()
