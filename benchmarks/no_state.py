"""CMA on a 10-dimensional problem with no state, which a client of `serve` poses.

Run it by `python -m benchmarks.no_state`. It prints each seed's squared distance from the optimum.
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import surestep as ss
from surestep.serving.client_files import write_client

EVALUATIONS, SEEDS = 3000, 3
CLIENT = """
import surestep_client
with surestep_client.connect() as server:
    policy = server.declare({"box": 0}, {"box": 10})
    while True:
        x = policy.act([], 0)
        policy.end([], -sum((each - i / 2) ** 2 for i, each in enumerate(x)))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        list(write_client("python", Path()))
        Path("problem.py").write_text(CLIENT)
        served = {"launch": [sys.executable, "problem.py"], "quiet": True}
        for seed in range(SEEDS):
            agent = ss.serve("cma", steps=EVALUATIONS, seed=seed, out=f"seed-{seed}", **served)
            print(f"Seed {seed}: {-ss.serve(policy=agent, episodes=1, **served).mean:.1e}")


if __name__ == "__main__":
    main()
