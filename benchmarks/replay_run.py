"""Measure an off-policy run's steps per second after the warm-up, and its peak memory."""

import argparse
import json
import tempfile

import surestep as ss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("settings", type=json.loads)
    args = parser.parse_args()
    rows: list[dict] = []
    sizes = {"batch_size": 256, "hidden": (128, 128), "updates_per_step": 1}
    with tempfile.TemporaryDirectory() as out:
        run = {"out": out, "quiet": True, "callback": lambda row, _: rows.append(row)}
        agent = ss.train(args.task, **run, **sizes | args.settings)
        first, last = rows[0], rows[-1]
    result = {
        "speed": (last["gradient_steps"] - first["gradient_steps"])
        / (last["seconds"] - first["seconds"]),
        "arrays_mb": agent.learner.check_replay_fits() / 1e6,
        "peak_mb": peak_bytes() / 1e6,
    }
    print(json.dumps(result))


def peak_bytes() -> int:
    """Of this process, as the kernel counts it, so that no brief peak is missed."""
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    main()
