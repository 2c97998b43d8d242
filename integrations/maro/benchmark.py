"""The table of docs/maro.md. Run it in the environment of `make maro-test`; it can be continued."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

HOME = Path(__file__).absolute().parent
SURESTEP = str(HOME.parent.parent / ".venv/bin/surestep")
SEEDS, TEST_SEEDS = (0, 1, 2), range(10_000, 10_005)
FOUR, FIVE, NOISY = "toy.4p_ssdd_l0.0", "toy.5p_ssddd_l0.0", "toy.4p_ssdd_l0.4"
GLOBAL = "global_trade.22p_l0.0"
EPISODES = {FOUR: 30, NOISY: 200}  # in the toolkit; the second is what `serve` gets
Job = tuple[str, str, str, int]  # the learner, whose reward a port gets, the topology and the seed
JOBS: list[Job] = [
    *(("serve", "shared", topology, seed) for seed in SEEDS for topology in (FOUR, FIVE)),
    *(("serve", "shared", topology, 0) for topology in (NOISY, GLOBAL)),
    *(("ppo", reward, NOISY, 0) for reward in ("shared", "own")),
    *product(("trpo", "ppo", "ac"), ("shared", "own"), [FOUR], SEEDS),
]


def in_the_toolkit(job: Job, _: Path) -> dict:
    from cim_bundle.bundle import make_bundle
    from maro.rl.training import TrainingManager
    from maro.utils import set_seeds

    from surestep_maro.scenario import play

    algorithm, reward, topology, seed = job
    set_seeds(seed)
    bundle = make_bundle(algorithm, topology, shares_reward=reward == "shared")
    sampler, manager, shortages, kls = bundle.env_sampler, TrainingManager(bundle), [], [0.0]
    for _episode in range(EPISODES[topology]):
        result = sampler.sample()
        manager.record_experiences(result["experiences"])
        manager.train_step()
        shortages.append(int(result["info"][0]["shortage"]))
        kls += [each.last_step.kl for each in bundle.trainers if algorithm == "trpo"]

    def choose(event: object) -> int:
        policy = bundle.policies[event.port_idx]
        policy.exploit()
        return int(policy.get_actions(sampler.state_at(event)[None])[0, 0])

    tested = [play(sampler.env, each, choose) for each in TEST_SEEDS]
    return {"training": shortages, "The policy": tested, "largest KL": max(kls)}


def through_serve(job: Job, run: Path) -> dict:
    ours = [sys.executable, "-m", "surestep_maro"]
    launch = shlex.join([*ours, "client", "--topology", job[2]])
    flags = "--config", HOME / "examples/cim.toml", "--seed", str(job[3]), "--out", run, "--resume"
    subprocess.run([SURESTEP, "serve", "--launch", launch, "--quiet", *flags], check=True)
    log = (run / "simulators/0/log.txt").read_text().splitlines()
    tested = subprocess.check_output([*ours, "evaluate", run, "--surestep", SURESTEP, "--json"])
    return {
        "training": [int(line.split()[-1]) for line in log if "shortage" in line],
        **json.loads(tested),
    }


def result_of(job: Job, folder: Path) -> dict:
    run = folder / "-".join(map(str, job))
    kept = Path(f"{run}.json")
    if not kept.exists():
        kept.write_text(
            json.dumps((through_serve if job[0] == "serve" else in_the_toolkit)(job, run))
        )
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="runs at one time")
    parser.add_argument("--only", default="", help="runs whose names hold this, such as serve-toy")
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(SKIP_DEPLOYMENT="TRUE", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    sys.path.append(str(HOME / "examples"))
    jobs = [job for job in JOBS if flags.only in "-".join(map(str, job))]
    with ProcessPoolExecutor(flags.jobs) as pool:
        for job, result in zip(jobs, pool.map(result_of, jobs, [flags.folder] * len(jobs))):
            training = result.pop("training")
            figures = {"episodes": len(training), "last five": training[-5:], **result}
            means = (statistics.fmean(x) if isinstance(x, list) else x for x in figures.values())
            print(
                *job, *(f"| {name} {mean:,.7g}" for name, mean in zip(figures, means)), flush=True
            )


if __name__ == "__main__":
    main()
