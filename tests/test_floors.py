"""One short use of each dependency. `make test-floors` runs these with its lowest version."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from tests.helpers import TINY, rows_in, run, stop_at, train, weights
from tests.multi_agent import Relay
from tests.ray_nodes import in_a_namespace

pytestmark = pytest.mark.slow
SHORT = {"steps": 128, "envs": 2, "batch_size": 32}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Hopper-v5", SHORT | {"workers": 2}),
        ("CartPole-v1", SHORT | {"algo": "ppo", "memory": "gru", "minibatch": 16}),
        ("Pendulum-v1", SHORT | {"critic": "lbfgs", "distribution": "beta", "fast": False}),
        ("ALE/Breakout-v5", SHORT | {"preset": "atari"}),
        ("Pendulum-v1", TINY | {"algo": "vracer", "steps": 1400}),
        ("Pendulum-v1", TINY | {"algo": "soft-trpo", "steps": 1400, "critic_hidden": (16,)}),
    ],
    ids=["mujoco", "torch", "scipy", "atari", "numba", "soft"],
)
def test_a_run_resumes_exactly(env, settings, said):
    whole = train(env, **settings)
    train(env, out="run", callback=stop_at(64), **settings)
    assert weights(ss.resume("run", quiet=True)) == weights(whole)
    assert not said()


def test_retired_ids_and_vector_environments_are_known(said):
    assert ss.make_env("Hopper-v3").spec.id == "Hopper-v5"
    assert "Hopper-v3 is retired" in said()
    for mode in gym.vector.AutoresetMode:
        envs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode})
        assert train(envs, steps=128, batch_size=32).steps == 128


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_the_commands_read_files_and_draw(name):
    Path(name).write_text('{"gamma": 9e-1, "steps": 64, "envs": 2,}')
    assert (
        run("train", "CartPole-v1", "--config", name, "--out", "run", "--tensorboard").returncode
        == 0
    )
    assert ss.Agent.load("run").algorithm.gamma == 0.9
    assert Path("run/curve.png").read_bytes().startswith(b"\x89PNG")
    assert list(Path("run/tensorboard").glob("events.*"))
    assert "<svg" in ss.report("run").read_text()


def test_check_agents_video_and_the_progress_bar(monkeypatch, capsys):
    assert ss.check("CartPole-v1", steps=100).passed
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert ss.train(Relay, workers=1, **SHORT).steps == 128
    assert "128/128" in capsys.readouterr().err
    pong = train("ALE/Pong-v5", preset="atari", max_episode_steps=5, steps=2, envs=1)
    ss.evaluate(pong, episodes=1, video="pong.mp4")
    assert b"ftyp" in Path("pong.mp4").read_bytes()[:32]


def test_a_sweep_tunes():
    result = ss.sweep("CartPole-v1", tune=2, seeds=1, quiet=True, out="sweep", steps=128, envs=2)
    assert len(result.ranking) == 2


def test_the_trackers_log_offline(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    offline |= {"MLFLOW_TRACKING_URI": "sqlite:///m.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    flags = "--wandb", "a", "--mlflow", "b", "--steps", 64, "--envs", 2, "--out", "run"
    ended = run("train", "CartPole-v1", *flags, env=os.environ | offline)
    assert (ended.returncode, "failed" in ended.stderr) == (0, False), ended.stderr
    assert {path.name for path in Path("run").glob("*-run.txt")} == {
        "wandb-run.txt",
        "mlflow-run.txt",
    }


def test_a_local_ray_cluster_keeps_to_loopback_though_ray_was_imported_first():
    script = f"""import ray, surestep as ss
def note(row, agent):
    row["address"] = ray.nodes()[0]["NodeManagerAddress"]
out = "{Path("run").absolute()}"
ss.train("CartPole-v1", ray="local", workers=2, out=out, callback=note, **{SHORT})"""
    # The namespace reaches nothing. With this route, Ray would find another address of its own.
    route = "ip addr add 10.9.9.9/8 dev lo && ip route add default dev lo src 10.9.9.9"
    command = in_a_namespace(
        "sh", "-c", f'{route} && exec "$@"', "sh", sys.executable, "-c", script
    )
    if not (command and shutil.which("ip")):
        pytest.skip("needs unshare and ip")
    subprocess.run(command, check=True, timeout=200)
    assert {row["address"] for row in rows_in("run")} == {"127.0.0.1"}


def test_onnx_gives_the_agents_actions():
    import onnxruntime

    agent, observations = train("Pendulum-v1", **SHORT), np.float32([[1, 0, 0], [0, 1, 3]])
    ss.export(agent, "a.onnx")
    (actions,) = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": observations})
    assert actions == pytest.approx(agent.predict(observations), abs=1e-5)
