"""Steps a second with the learner on the CPU and on a GPU, in turns. `make gpu-check` runs it.

The rates leave out the start, and all up to the first metrics row in which something was learned.
"""

import argparse
import sys

import surestep as ss
from benchmarks.measure import print_table

OFF_POLICY = {"steps": 1600, "warmup_steps": 100}
WIDE = {"hidden": (256, 256), "critic_hidden": (384, 384), "batch_size": 256}
WIDE |= {"algo": "soft-trpo", "updates_per_step": 2, "chunk_steps": 20}
RUNS = {
    "TRPO, HalfCheetah-v5": ("HalfCheetah-v5", {"steps": 40_960}),
    "TRPO, ALE/Breakout-v5": ("ALE/Breakout-v5", {"preset": "atari", "steps": 24_576}),
    "Soft TRPO, HalfCheetah-v5": ("HalfCheetah-v5", {"algo": "soft-trpo", **OFF_POLICY}),
    "Soft TRPO with wide networks": ("HalfCheetah-v5", WIDE | OFF_POLICY),
}


def steps_a_second(task: str, settings: dict, device: str) -> float:
    rows: list[dict] = []
    run = {"device": device, "workers": 2, "quiet": True}
    ss.train(task, callback=lambda row, _: rows.append(row), **run, **settings)
    first, *_, last = (row for row in rows if row.get("gradient_steps") != 0)
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device, rows = parser.parse_args().device, []
    for name, (task, settings) in RUNS.items():
        on_cpu, on_gpu = (steps_a_second(task, settings, each) for each in ("cpu", device))
        rows.append([name, f"{on_cpu:,.0f}", f"{on_gpu:,.0f}", f"{on_gpu / on_cpu:.2f}"])
        print(*rows[-1], file=sys.stderr)
    print_table(["Run", "cpu, steps/s", device, "Ratio"], rows)


if __name__ == "__main__":
    main()
