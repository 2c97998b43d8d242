"""Environments that break an unwritten rule, or return values in an unusual form."""

import fcntl
import os
import re
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from pettingzoo import ParallelEnv

import surestep as ss
from surestep.util.intercepting import intercepting
from tests.helpers import rows_in, train, train_with_rows, weights
from tests.worlds import Steady

SHORT = {"steps": 64, "envs": 2}


def findings(env, **settings):
    checkup = ss.check(env, **{"steps": 50, "workers": 1, **settings})
    return {each.name: each.text for each in checkup.findings}


class Pair(ParallelEnv):
    """One agent ends after 2 steps and the other after 5, but both stay in `agents`."""

    metadata, possible_agents = {}, ["left", "right"]

    def __init__(self, repeats_flags=True):
        self.repeats_flags = repeats_flags

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each([0]), self.each({})

    def step(self, actions):
        self.time += 1
        left = self.time >= 2 if self.repeats_flags else self.time == 2
        ends = {"left": left, "right": self.time >= 5}
        return self.each([0]), self.each(1.0), ends, self.each(self.time >= 5), self.each({})


def test_agents_that_stay_listed_after_their_end_are_not_started_again(said):
    agent, rows = train_with_rows(Pair, steps=70, envs=1)
    assert rows[0]["episode_return"] == ss.evaluate(agent, Pair).mean == (2 + 5) / 2
    assert not said()
    train(Pair, env_args={"repeats_flags": False}, **SHORT)
    assert "stayed in `agents`" in said()
    assert "listed agents" in findings(Pair, env_args={"repeats_flags": False})


class Shifting(Steady):
    def __init__(self, in_place):
        super().__init__()
        self.action_space, self.in_place = gym.spaces.Box(-1, 1, (1,)), in_place

    def step(self, action):
        if self.in_place:
            self.action_space.high[0] = 0.5
        else:
            self.action_space = gym.spaces.Box(-1, 0.5, (1,))
        return super().step(action)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_action_space_that_changes_is_named_once(in_place, said):
    train(partial(Shifting, in_place), batch_size=16, **SHORT)
    assert said().count("changes its action_space") == 1
    assert list(findings(partial(Shifting, in_place))) == ["changing space"]


class Filed(Steady):
    """Keeps its position in a file, as the wrapper of a solver does."""

    def __init__(self, is_shared=True, env_index=0):
        super().__init__()
        self.file = Path(f"state{'' if is_shared else env_index}.txt")

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.file.write_text(str(self.np_random.random()))
        return result

    def step(self, action):
        observation, _, *rest = super().step(action)
        with open("log.txt", "a") as log:
            log.write("step\n")
        return observation, float(self.file.read_text() or 0), *rest


def test_a_file_that_environments_share_is_named_by_train(placed, said):
    train(Filed, **SHORT, **placed)
    assert f"write the same file, {Path('state.txt').absolute()}" in said()
    train(Filed, env_args={"is_shared": False}, **SHORT, **placed)
    assert not said()


def test_the_agents_of_a_parallel_environment_are_watched_too(said):
    class Odd(Pair):
        time = 0

        def action_space(self, agent):
            return gym.spaces.Discrete(3 if self.time else 2)

        def reset(self, seed=None, options=None):
            seen, _ = super().reset()
            self.time = 1
            return seen, self.each({"avail_actions": [1, 0]})

    train(Odd, batch_size=16, **SHORT)
    assert re.search(r"(?s)(?=.*changes its action_space).*info\['avail_actions'\]", said())


def test_a_shared_file_is_named_however_and_whenever_it_is_written(said):
    def make():
        Path("case.txt").write_text("1")
        return Steady()

    class Patching(Steady):
        def step(this, action):
            open("case.txt", "r+").close()
            return super().step(action)

    for env in (make, Patching):
        train(env, **SHORT)
        assert "write the same file" in said()


def test_overlapping_watches_leave_pythons_function_as_it_was():
    calls, real = [], os.getcwd
    first, second = (intercepting(os, "getcwd", partial(calls.append, n)) for n in (1, 2))
    first.__enter__(), second.__enter__(), os.getcwd()
    first.__exit__(None, None, None), os.getcwd(), second.__exit__(None, None, None)
    assert (calls, os.getcwd) == ([2, 1, 2], real)


class Native(Steady):
    """Each step leaves a mark in a file, without Python's `open`. Only processes disturb it."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        os.close(os.open(f"mark-{os.getpid()}", os.O_CREAT))
        others = [x for x in Path().glob("mark-*") if Path(f"/proc/{x.name[5:]}").exists()]
        return observation, float(len(others) > 1), *rest


def test_check_tries_the_workers_that_train_would_use():
    assert findings(Filed).keys() == {"shared state", "shared file"}
    assert not findings(Native)
    checkup = ss.check(Native, steps=50, workers=2)
    assert [each.name for each in checkup.findings] == ["disturbed in parallel"]
    assert not checkup.passed


def test_environments_that_change_the_working_folder_are_named(cli, said):
    Path("case.py").write_text(
        "import os, tempfile, gymnasium as gym\ndef make():\n"
        "    os.chdir(tempfile.mkdtemp(dir='.'))\n    return gym.make('CartPole-v1')"
    )
    run = Path("run").absolute()
    flags = "--steps", 64, "--envs", 2, "--workers", 1, "--out", "run"
    assert cli("train", "case.py:make", *flags)[0] == 0
    assert "changes the working folder" in said()
    assert rows_in(run)[-1]["steps"] == 64


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_statistics_is_named(name, said):
    wrapper = getattr(gym.wrappers, name)
    agent = train(Steady, wrappers=wrapper, **SHORT)
    assert said().count(name) == 1
    ss.evaluate(agent)
    assert name in said()
    assert name in findings(Steady, wrappers=wrapper)["wrapper with statistics"]
    train(getattr(gym.wrappers.vector, name)(gym.make_vec("CartPole-v1", 2)), steps=64)
    assert name in said()


def test_wrappers_are_seen_in_other_processes_and_in_any_entry_of_a_list(said):
    wrappers = gym.wrappers.ClipAction, gym.wrappers.NormalizeObservation
    with closing(gym.make_vec("Pendulum-v1", 2, "async", wrappers=wrappers)) as vector:
        agent = train(vector, steps=64)
    assert "behind NormalizeObservation" in said()
    assert agent.env_record.wrappers == ["ClipAction", "NormalizeObservation"]
    train([Steady, lambda: gym.wrappers.NormalizeReward(Steady())], steps=64)
    assert "behind NormalizeReward" in said()


def test_an_export_names_its_bounds_and_the_wrappers_that_it_lacks(said):
    import onnx

    def make():
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(5))

    train(make, **SHORT).save("a.zip")
    for name in ("a.c", "a.py", "a.onnx"):
        ss.export("a.zip", name)
        assert "RescaleAction" in said()
        text = onnx.load(name).doc_string if name == "a.onnx" else Path(name).read_text()[:600]
        assert "between [0.0] and [5.0]" in text
        assert "RescaleAction" in text
    ss.export(train("Pendulum-v1", **SHORT), "a.c")
    assert not said()


SIMULATOR = """import gymnasium as gym
from physics import drag
GAIN = 1  # a comment
STEPS = 64
x = 0
SIZES = {}
SIZES["mass"] = 1
SIZES.update(length=1)

def make():
    'A pole.'
    scale = GAIN * len(SIZES)
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda x: scale * drag(x))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "is_named"),
    [
        ("sim.py", "GAIN = 1", "GAIN = 2", True),
        ("physics.py", "-x", "x", True),
        ("sim.py", '"] = 1', '"] = 2', True),
        ("sim.py", "length=1", "length=2", True),
        ("sim.py", "x = 0", "x = 1", False),
        ("sim.py", "A pole", "A cart", False),
        ("sim.py", "a comment", "another", False),
        ("sim.py", "STEPS = 64", "STEPS = 128", False),
    ],
)
def test_resume_names_a_file_whose_simulator_was_edited(file, old, new, is_named, said):
    Path("sim.py").write_text(SIMULATOR)
    Path("physics.py").write_text("def drag(x):\n    return -x\n")
    train("sim.py:make", out="run", **SHORT)
    Path(file).write_text(Path(file).read_text().replace(old, new))
    ss.evaluate("run", episodes=1)
    assert (f"in {file} has changed" in said()) == is_named
    ss.resume("run", steps=128, quiet=True)
    assert (f"in {file} has changed" in said()) == is_named


def test_an_edit_is_found_at_the_end_of_a_long_chain_of_definitions(said):
    chain = "".join(f"x{n + 1} = x{n}\n" for n in range(1200))
    Path("sim.py").write_text(SIMULATOR.replace("GAIN = 1", f"x0 = 1\n{chain}GAIN = x1200"))
    Path("physics.py").write_text("def drag(x):\n    return -x\n")
    train("sim.py:make", out="run", **SHORT)
    Path("sim.py").write_text(Path("sim.py").read_text().replace("x0 = 1", "x0 = 2"))
    ss.evaluate("run", episodes=1)
    assert "in sim.py has changed" in said()


def test_an_evaluation_without_the_wrappers_of_training_is_named(said):
    def wrapped():
        return gym.wrappers.TransformObservation(Steady(), np.negative, None)

    ss.evaluate(train(wrapped, **SHORT), Steady)
    assert "behind the wrappers TransformObservation, and this environment has none" in said()


class Converted(gym.Wrapper):
    def __init__(self, observation, reward):
        super().__init__(gym.make("Pendulum-v1"))
        self.convert = observation, reward

    def reset(self, **keywords):
        return [self.convert[0](self.env.reset(**keywords)[0]), {}]

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.convert[0](observation), self.convert[1](round(reward)), *rest


@pytest.mark.parametrize(
    ("observation", "reward"),
    [
        (
            lambda x: torch.tensor(x, requires_grad=True),
            lambda x: torch.tensor(1.0 * x).requires_grad_(),
        ),
        (lambda x: list(torch.tensor(x, requires_grad=True)), Decimal),
        (pd.Series, lambda x: pd.Series([x])),
        (lambda x: pd.Series(x, dtype="Float32"), Fraction),
        (lambda x: pd.Series(list(x), dtype=object), lambda x: [x]),
        (lambda x: [x[:1], x[1], float(x[2])], lambda x: torch.tensor([[x]], dtype=torch.bfloat16)),
    ],
)
def test_whatever_holds_numbers_is_taken_as_an_array_is(observation, reward):
    plain = train(partial(Converted, np.array, float), **SHORT)
    assert weights(train(partial(Converted, observation, reward), **SHORT)) == weights(plain)
    assert not findings(partial(Converted, observation, reward), envs=2)


def test_text_in_an_observation_is_left_out_with_a_notice(said):
    def make():
        space = gym.spaces.Dict(own=Steady().observation_space, mission=gym.spaces.Text(9))
        return gym.wrappers.TransformObservation(
            Steady(), lambda x: {"own": x, "mission": "go"}, space
        )

    agent = train(make, **SHORT)
    assert said().count("'mission'") == 1
    assert (
        weights(agent)["policy/layers.0.weight"]
        == weights(train(Steady, **SHORT))["policy/layers.0.weight"]
    )
    assert agent.predict(make().reset()[0]) in agent.action_space


def test_a_value_just_outside_its_bounds_is_shown_with_enough_digits():
    def make():
        space = gym.spaces.Box(-1, 1, (1,), np.float64)
        return gym.wrappers.TransformObservation(Steady(), lambda _: np.array([-1 - 1e-9]), space)

    assert "was -1.000000001 " in findings(make)["outside the space"]


def test_other_interfaces_are_named():
    old_space = type("Box", (), {"__module__": "gym.spaces.box"})()
    with pytest.raises(ss.InputError, match=r"written for old Gym.*shimmy"):
        train(type("Legacy", (type("Env", (), {"__module__": "gym.core"}),), {}))
    with pytest.raises(ss.InputError, match=r"old Gym's gym\.spaces"):
        train(type("Half", (Steady,), {"action_space": old_space}))
    with pytest.raises(ss.EnvError, match="6 values"):
        train(type("Six", (Steady,), {"step": lambda *_: (0, 0, 0, 0, False, False, {})}))
    agent = train(Steady, **SHORT)
    with pytest.raises(ss.InputError, match=r"ss\.resume"):
        agent.learn(total_timesteps=10)
    with pytest.raises(ss.InputError, match="returns the action alone"):
        agent.predict([0], deterministic=True)
    with pytest.raises(ss.InputError, match=r"ss\.train\(env, ss\.PPO"):
        ss.PPO("MlpPolicy", Steady())


class Licensed(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=10))
        self.seat = open("licence", "a")  # noqa: SIM115
        try:
            fcntl.flock(self.seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.seat.close()
            raise OSError("licence in use") from None

    def close(self):
        self.seat.close()


def test_a_simulator_with_one_licence_is_named_with_its_cure(placed):
    with pytest.raises(ss.EnvError, match=r"(?s)licence in use.*pass envs=1\."):
        train(Licensed, **SHORT, **placed)


def test_check_recommends_one_environment_for_one_licence():
    checkup = ss.check(Licensed, steps=50)
    assert [each.name for each in checkup.findings] == ["limited instances"]
    assert "licence in use" in checkup.findings[0].text
    assert (checkup.envs, checkup.workers) == (1, 1)


def test_evaluation_borrows_the_only_instance_and_the_run_still_resumes_exactly(said):
    settings = {"steps": 100, "envs": 1, "batch_size": 25, "eval_every": 25, "eval_episodes": 2}
    agent, rows = train_with_rows(Licensed, **settings)
    assert "evaluates on the environments that train" in said()
    assert [row["episode_length"] for row in rows] == [10] * 4
    assert rows[-1]["eval_return"] == ss.evaluate(agent, episodes=2).mean
    train(Licensed, out="run", callback=lambda row, _: row["steps"] < 50, **settings)
    assert weights(ss.resume("run", Licensed, quiet=True)) == weights(agent)
