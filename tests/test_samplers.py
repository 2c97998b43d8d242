"""Workers, their threads and their random streams."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import threadpoolctl

import surestep as ss
from surestep.algorithms.learner import UpdateContext
from surestep.rollout.sampler import fitting_workers
from surestep.util import machine
from tests import worlds
from tests.helpers import (
    agent_for,
    collect,
    run_python,
    sampler_for,
    train,
    train_with_rows,
    weights,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {"envs": 3}),
        ("Hopper-v5", {}),
        (worlds.Drift, {"envs": 3, "fast": False}),
    ],
)
def test_the_number_of_workers_changes_no_bit(env, settings):
    runs = [train_with_rows(env, steps=5000, workers=count, **settings) for count in (1, 2, 3)]
    for agent, rows in runs[1:]:
        assert weights(agent) == weights(runs[0][0])
        assert [{**row, "seconds": 0} for row in rows] == [{**r, "seconds": 0} for r in runs[0][1]]


def test_no_two_environments_batches_or_seeds_share_a_random_stream():
    noises, starts = [], []
    for seed in range(3):
        with sampler_for(worlds.Drift, seed=seed) as sampler:
            agent = agent_for(sampler)
            for agent.steps in (0, 4):
                batch = collect(sampler, agent, 1).batch
                noises += (batch.actions - batch.behaviour[:, :3]).round(4).tolist()
                starts += batch.observations.tolist()
    assert len(set(map(tuple, noises))) == len(set(map(tuple, starts))) == 24


def test_a_worker_imports_no_torch_and_ends_with_its_sampler():
    with sampler_for("Hopper-v5", envs=16, workers=2) as sampler:
        agent = agent_for(sampler)
        agent.learn(collect(sampler, agent, 128).batch, UpdateContext(submit=sampler.submit))
        assert not sampler.submit(lambda: "torch" in sys.modules)()
        assert len(psutil.Process().children()) == 2
    assert not psutil.Process().children()


def test_a_worker_has_one_blas_thread_and_the_users_openmp_count(monkeypatch):
    def threads():
        blas = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        return {pool["num_threads"] for pool in blas}, os.environ["OMP_NUM_THREADS"]

    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with sampler_for(worlds.Drift, workers=2) as sampler:
        assert sampler.submit(threads)() == ({1}, "3")


def test_the_fast_path_never_imports_torch():
    code = "import sys, surestep as ss; ss.train('CartPole-v1', steps=64); print(*sys.modules)"
    assert "torch" not in run_python(code).split()


def test_workers_start_from_a_script_with_no_main_guard():
    Path("script.py").write_text(
        "import gymnasium as gym, surestep as ss\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv): pass\n"
        "gym.register('Mine-v0', '__main__:Mine')\n"
        "for env in ('Mine-v0', lambda: Mine()):\n"
        "    print(ss.train(env, steps=64, workers=2).steps)\n"
    )
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert result.stdout == "64\n64\n", result.stderr


def test_an_environment_that_cannot_be_sent_stays_in_this_process(caplog, monkeypatch):
    monkeypatch.setattr("surestep.workers.usable_cores", lambda: 2)
    lock = threading.Lock()

    def make():
        with lock:
            return worlds.Drift()

    assert train(make, steps=64, workers=None).steps == 64
    assert "cannot be sent to a worker" in caplog.text
    with pytest.raises(ss.InputError, match="cannot be sent to a worker"):
        train(make, steps=64, workers=2)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_are_counted_from_the_affinity_mask_and_the_quota(
    files, cores, tmp_path, monkeypatch
):
    for name, text in {**files, "own": "0::/job/step"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores() == cores


def test_default_workers_are_the_fewest_that_are_fastest():
    assert [fitting_workers(envs, cores=6) for envs in (1, 4, 8, 12)] == [1, 4, 4, 6]


def test_more_workers_than_environments_changes_nothing():
    few, many = (train(worlds.Drift, steps=64, envs=2, workers=count) for count in (1, 5))
    assert weights(few) == weights(many)
