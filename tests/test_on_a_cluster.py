"""test_ray.py runs these, in a namespace."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray

import surestep as ss
from tests import worlds
from tests.helpers import (
    SMALL,
    TINY,
    agent_for,
    collect,
    rows_in,
    sampler_for,
    start,
    train,
    wait_for_rows,
    wait_until,
    weights,
)
from tests.multi_agent import Relay


def workers_alive():
    lines = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    return sum(line.startswith("ray::RayWorker") for line in lines)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Hopper-v5", {"steps": 6144}),
        ("Pendulum-v1", {"algo": "vracer", "steps": 500, **TINY}),
        ("Pendulum-v1", {"algo": "soft-trpo", "steps": 300, **TINY}),
        (Relay, {"algo": "ppo", "steps": 700, "envs": 3, "batch_size": 256}),
        (worlds.Cue, {"memory": "gru", "steps": 512, **SMALL}),
    ],
)
def test_the_weights_are_those_of_local_workers(env, settings, placed):
    assert weights(train(env, **settings, **placed)) == weights(train(env, **settings))


def test_a_sweep_runs_on_nodes_that_see_neither_its_code_nor_its_folder(cluster, monkeypatch):
    monkeypatch.setattr("surestep.tuning.segments.SEGMENT_SECONDS", 1.0)
    (cluster.hidden / "swept.py").write_text(
        "import time, gymnasium as gym\n"
        "def make():\n"
        "    time.sleep(0.1)\n"
        "    return gym.make('CartPole-v1')\n"
    )
    env, settings = f"{cluster.hidden}/swept.py:make", {"steps": 1024, **SMALL}
    where = {"ray": cluster.address, "out": cluster.hidden / "sweep", "step_timeout": 60}
    (standing,) = ss.sweep(env, seeds=2, **where, **settings).ranking
    assert Path(f"{standing.runs[1]}.log").read_text().count("/1,024") > 1  # in several segments
    assert weights(ss.Agent.load(standing.runs[1])) == weights(train(env, seed=1, **settings))
    assert ss.evaluate(standing.runs[1], episodes=1).mean > 0


def test_a_users_files_reach_both_nodes_and_their_own_connection_stays_open(cluster, placed):
    (cluster.hidden / "parts").mkdir()
    (cluster.hidden / "parts/__init__.py").write_text("from ray import get_runtime_context")
    (cluster.hidden / "sim.py").write_text(
        "import os, gymnasium as gym\n"
        "def make(log, hidden):\n"
        "    import parts\n"
        "    with open(log, 'a') as file:\n"
        "        print(parts.get_runtime_context().get_node_id(), *os.listdir(hidden), file=file)\n"
        "    return gym.make('CartPole-v1')\n"
    )
    arguments = {"log": "nodes.txt", "hidden": str(cluster.hidden)}
    with ray.init(cluster.address):
        train(f"{cluster.hidden}/sim.py:make", env_args=arguments, steps=16, envs=2, **placed)
        assert sorted(Path("nodes.txt").read_text().split()) == sorted(
            node["NodeID"] for node in ray.nodes()
        )
        wait_until(lambda: not workers_alive())


def test_a_worker_that_hangs_is_replaced_and_a_slow_batch_shows_its_progress(placed, caplog):
    class Slow(worlds.Steady):
        def step(self, action):
            if Path("hang").exists():
                Path("hang").unlink()
                time.sleep(100)
            time.sleep(0.05)
            return super().step(action)

    with sampler_for(Slow, envs=1, step_timeout=1, **placed) as sampler:
        agent = agent_for(sampler)
        collect(sampler, agent, 3)
        Path("hang").touch()
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(collect, sampler, agent, 160)
            wait_until(lambda: slow.done() or sampler.steps_in_flight())
            assert not slow.done()
    assert slow.result().batch.starts_episode.all()
    assert set(slow.result().episode_lengths) == {10}
    assert "was lost after step 0, and Ray has replaced it" in caplog.text


def test_a_replaced_worker_does_not_take_the_steps_that_crashed_it(placed):
    class Brittle(worlds.Steady):
        def reset(self, *, seed=None, options=None):
            if seed is not None and not Path("fatal").exists():
                Path("fatal").write_text(str(seed))
            if str(seed) == Path("fatal").read_text():
                os._exit(1)
            return super().reset(seed=seed)

    assert train(Brittle, envs=1, steps=8, **placed).steps == 8


def test_sigterm_saves_and_a_run_goes_on_without_the_cluster(cluster):
    flags = "--ray", cluster.address, "--out", "run"
    with start("train", "CartPole-v1", *flags) as process:
        wait_for_rows("run", 2)
        assert workers_alive() == 2  # one for each of the cluster's CPUs
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 130
    wait_until(lambda: not workers_alive())
    steps = rows_in("run")[-1]["steps"] + 16
    assert ss.resume("run", steps=steps, ray="off", workers=1, quiet=True).steps == steps


def test_with_a_node_killed_halfway_the_run_finishes_and_has_learned(cluster, placed, caplog):
    def kill_halfway(row, _):
        if row["steps"] >= 30_000 and len(cluster.processes) == 2:
            cluster.kill_last()

    agent = train("CartPole-v1", steps=60_000, callback=kill_halfway, **placed)
    assert (agent.steps, caplog.text.count("Ray has replaced it")) == (60_000, 1)
    assert ss.evaluate(agent).mean >= 475


def test_a_local_cluster_is_started_and_ended(cluster):
    while cluster.processes:
        cluster.kill_last()
    wait_until(lambda: len(psutil.pids()) == 2)
    with start("train", "CartPole-v1", "--ray", "local", "--steps", 64) as process:
        assert "Trained 64 steps" in process.communicate()[0]
    wait_until(lambda: set(psutil.pids()) == {1, os.getpid()})
