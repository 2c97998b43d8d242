import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import surestep as ss
from surestep.envs.factory import EnvFactory
from surestep.envs.instances import EnvConfig
from surestep.rollout.collector import RolloutRequest
from surestep.settings.run import EnvSettings, Operation
from surestep.workers import open_sampler

ROOT = Path(__file__).parent.parent
WORLDS = ROOT / "tests" / "worlds.py"
SMALL = {"batch_size": 256, "envs": 4, "hidden": (16,), "critic_epochs": 2}
SMALL_FLAGS = ["--batch-size", 256, "--envs", 4, "--hidden", 16, "--critic-epochs", 2]


def train(env, algo=None, **settings):
    return ss.train(env, algo, **{"workers": 1, "quiet": True, **settings})


def train_with_rows(env, algo=None, **settings):
    rows = []
    return train(env, algo, callback=lambda row, _: rows.append(row), **settings), rows


def stop_at(steps):
    return lambda row, _: row["steps"] < steps


def sampler_for(env, envs=4, workers=1, seed=0, **operation):
    world = EnvConfig(EnvFactory.of(EnvSettings(env=env)), envs, seed)
    return open_sampler(world, Operation(workers=workers, **operation))


def agent_for(sampler, fast=True, algo=ss.TRPO, network=None, **settings):
    spaces = sampler.spaces.observations.space, sampler.spaces.actions.space
    return ss.Agent(algo(**settings), *spaces, network=network, fast=fast)


def collect(sampler, agent, steps_per_env):
    return sampler.collect(
        RolloutRequest(agent.actor(), agent.steps, steps_per_env * sampler.config.envs)
    )


def weights(agent):
    """Every bit that the agent has learned."""
    return {name: array.tobytes() for name, array in agent.to_archive().arrays.items()}


def rows_in(folder, without=()):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (Path(folder) / "metrics.jsonl").read_text()
    assert not text or text.endswith("\n")
    rows = [json.loads(line, parse_constant=refuse) for line in text.splitlines()]
    return [{key: row[key] for key in row if key not in without} for row in rows]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def start(*arguments, **options):
    command = [sys.executable, "-m", "surestep", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **{**pipes, **options})


def run(*arguments, **options):
    with start(*arguments, **options) as process:
        output = process.communicate(timeout=120)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def wait_for_rows(folder, count):
    path = Path(folder) / "metrics.jsonl"
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count)


def random_rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


ON_POLICY = {"trpo": ss.TRPO, "npg": ss.NPG, "ppo": ss.PPO}
REPLAY = ["vracer", "racer", "ddpg", "naf"]
SOFT = ["soft-trpo", "sac"]
OFF_POLICY = [*REPLAY, *SOFT]
TINY = {"batch_size": 32, "hidden": (16,), "warmup_steps": 200, "replay_size": 1000}
