"""The clients that `surestep client` writes out, built and run as the docs say."""

import glob
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from surestep.serving.clients import surestep_client
from tests.helpers import ROOT, rows_in
from tests.serving import serve_to

PROGRAMS = ROOT / "tests" / "programs"
STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"


def need(program):
    """CI installs them all, so there a missing one is a failure."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def written(cli, language):
    """Builds the example by the command that was printed."""
    status, text, _ = cli("client", language)
    assert status == 0
    for command in text.partition("To try it:")[2].strip().splitlines()[:-1]:
        need(command.split()[0])
        subprocess.run(command, shell=True, check=True)


@pytest.mark.parametrize(
    ("language", "algo", "steps"),
    [("c", "trpo", "60k"), ("c", "vracer", "30k"), ("fortran", "trpo", "60k")],
)
@pytest.mark.slow
def test_a_compiled_cart_pole_is_trained_to_475(language, algo, steps, cli):
    written(cli, language)
    launch = "serve", "--launch", "./cartpole", "--quiet"
    assert cli(*launch, "--algo", algo, "--steps", steps, "--out", "run")[0] == 0
    assert 0 < rows_in("run")[0]["info/distance"] < 2.4
    assert json.loads(cli(*launch, "--policy", "run", "--episodes", 10, "--json")[1])["mean"] >= 475
    # Gymnasium's cart-pole is the same task.
    assert ss.evaluate("run", "CartPole-v1").mean >= 475


def oldest_python():
    found = glob.glob(os.path.expanduser("~/.pyenv/versions/3.7.*/bin/python"))
    return next(iter(found), None) or shutil.which("python3.7") or sys.executable


def test_the_python_client_needs_only_an_old_standard_library(cli):
    written(cli, "python")
    launch = f"{oldest_python()} -S -E cartpole.py"
    assert cli("serve", "--launch", launch, "--steps", 500, "--out", "run")[0] == 0
    assert 15 < rows_in("run")[0]["episode_return"] < 35  # random play gets 22


@pytest.mark.parametrize(
    "command",
    [
        ["cc", "-std=c99", *STRICT, "-fsanitize=address,undefined", "-I.", PROGRAMS / "team.c"],
        ["c++", "-std=c++11", *STRICT, "-I.", "-x", "c++", PROGRAMS / "team.c"],
        [
            "gfortran",
            "-std=f2008",
            "-Wall",
            "-Werror",
            "-fcheck=all",
            "surestep.f90",
            PROGRAMS / "team.f90",
            "surestep.o",
        ],
    ],
    ids=lambda command: command[0],
)
def test_every_call_of_a_compiled_client_over_tcp(command, cli, monkeypatch):
    """The programs check their actions, and exit with 3 at a wrong one."""
    need(command[0])
    cli("client", "fortran")
    subprocess.run(["cc", "-c", "surestep.c"], check=True)
    subprocess.run([*command, "-o", "team"], check=True)
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # it cannot run under a tracer
    options = {"listen": "localhost:0", "token": 'quote"and\\slash', "on_env_error": "stop"}
    agents = ss.serve(launch="./team", steps=6, out="run", quiet=True, **options)
    (row,) = rows_in("run")
    assert (list(agents), row["episode_return"], row["info/fuel"]) == (["crew"], 1.75, 0.125)
    assert agents["crew"].learner.policy.normalizer.state_dict()["mean"].tolist() == [1.5, -3]
    with pytest.raises(ss.EnvError, match="surestep: This client cannot have the policy crew"):
        ss.serve("ddpg", launch="./team", quiet=True, **options)


def test_the_python_client_flattens_observations_and_shapes_actions():
    seen = {"dict": {"b": {"box": [2, 2]}, "a": {"tuple": [{"discrete": 3}, {"box": 2}]}}}
    fixed = {"box": 2, "low": np.array([1, 2]), "high": [1, 2]}
    acts = {"dict": {"move": fixed, "pick": {"tuple": [{"discrete": 2}, {"multi_binary": 1}]}}}
    actions = []

    def behave(server):
        policy = server.declare(seen, acts)
        observation = {"a": (np.int64(2), range(2)), "b": [np.ones(2), np.zeros(2)]}
        actions.append(policy.act(observation, mask=[False, True, 1, 0]))
        with pytest.raises(ValueError, match="has 6 numbers, and its space has 7"):
            policy.act({**observation, "b": np.ones(3)})
        for mistake in (
            partial(policy.act_all, {0: observation}, {"0": 1}),
            partial(policy.act_all, {0: observation}, masks={"0": [1] * 4}),
            partial(policy.end, observation, 1, agent="0"),
        ):
            with pytest.raises(ValueError, match="agent"):
                mistake()
        policy.end({**observation, "b": np.eye(2)}, np.float32(1))

    agent, _ = serve_to(behave, steps=1)
    assert repr(actions) == "[{'move': [1.0, 2.0], 'pick': (1, [0])}]"
    assert agent.observation_space["b"] == gym.spaces.Box(-np.inf, np.inf, (2, 2))
    assert agent.learner.policy.normalizer.state_dict()["mean"].tolist() == [
        0,
        0,
        1,
        0,
        1,
        1,
        1,
        0,
        0,
    ]


def test_a_client_says_when_no_server_answers():
    with pytest.raises(
        surestep_client.ServerError, match="No surestep server answers at unix:none"
    ):
        surestep_client.connect("unix:none", patience=0)


def test_a_file_that_the_user_has_changed_is_kept(cli):
    cli("client", "c", "--out", "mine")
    Path("mine/cartpole.c").write_text("edited")
    assert "Kept mine/cartpole.c" in cli("client", "C", "--out", "mine")[1]
    assert Path("mine/cartpole.c").read_text() == "edited"
