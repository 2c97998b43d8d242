"""How fast `serve` answers one client with many agents, and how long slow clients wait for it.

Run it by `python -m benchmarks.serving`, on a quiet machine with two cores and a C++ compiler.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import surestep as ss
from benchmarks.measure import ROOT, print_table
from surestep.serving.client_files import write_client

AGENTS, STEP_SECONDS, SLOW_CLIENTS = 4096, 0.05, 16
SLOW_CLIENT = f"""
import os, random, time, surestep_client
waited, began = 0.0, None
with surestep_client.connect() as server:
    policy = server.declare({{"box": 17}}, {{"box": 6, "low": -1, "high": 1}})
    for step in range(10**9):
        if step == 150:  # the warm-up is over, and the learner has compiled its kernels
            waited, began = 0.0, time.monotonic()
        start = time.monotonic()
        policy.act([random.random() for _ in range(17)], random.random())
        waited += time.monotonic() - start
        share = began and waited / (time.monotonic() - began)
        time.sleep({STEP_SECONDS})
print(share)
"""


def seconds_of(**settings: object) -> float:
    start = time.perf_counter()
    ss.serve(launch=f"./swarm {AGENTS}", quiet=True, **settings)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        list(write_client("smarties", Path()))
        list(write_client("python", Path()))
        source = ROOT / "tests" / "applications" / "swarm.cpp"
        subprocess.run(["g++", "-O2", "-I.", source, "-o", "swarm"], check=True)
        learning = 2**20 / seconds_of(steps=2**20, out="run")
        acting = 250 * AGENTS / seconds_of(policy="run", episodes=25 * AGENTS)  # of 10 steps each

        Path("slow.py").write_text(SLOW_CLIENT)
        run = {"copies": SLOW_CLIENTS, "steps": 500 * SLOW_CLIENTS, "warmup_steps": 500}
        ss.serve("vracer", launch=[sys.executable, "slow.py"], out="slow", quiet=True, **run)
        shares = [float(log.read_text()) for log in Path("slow/simulators").glob("*/log.txt")]
    rows = [
        [f"Actions a second for {AGENTS:,} agents, with --policy", f"{acting:,.0f}"],
        ["The same while TRPO learns", f"{learning:,.0f}"],
        ["The share of their time that slow clients wait", f"{statistics.fmean(shares):.1%}"],
    ]
    print_table(["Measure", "Value"], rows)


if __name__ == "__main__":
    main()
