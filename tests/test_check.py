import json
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from tests import worlds
from tests.multi_agent import Relay


class Broken(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, fault=None):
        self.fault, self.buffer, self.own = fault, np.zeros(2, "f"), np.random.default_rng(0)
        if fault == "huge observations":
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        if fault == "fractions":
            self.observation_space = gym.spaces.Box(-1, 1, (2,), np.int32)
        if fault == "wide actions":
            self.action_space = gym.spaces.Box(-1e6, 1e6, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=42 if self.fault == "fixed seed" else seed)
        if self.fault == "global":
            Broken.shared = self.np_random
        self.time = 0
        return self._observe() if self.fault == "old reset" else (self._observe(), {})

    def step(self, action):
        self.time += 1
        fault = self.fault if self.time == 7 else None
        if fault == "raises":
            raise OSError("the pump leaks")
        if self.fault == "slow":
            time.sleep(0.01)
        seen = {"nan": [np.nan, 0], "outside": [0, 1.5], "shape": [0]}.get(fault, self._observe())
        reward = {"inf reward": np.inf, "text reward": "1", "huge reward": 1e9}.get(fault, 1.0)
        ends = self.time == 10 and self.fault != "endless"
        ends = self.np_random.random() < 0.2 if self.fault == "survival" else ends
        result = (
            seen,
            reward,
            "no" if fault == "flag" else ends,
            False,
            None if fault == "info" else {},
        )
        return result[:4] if fault == "old step" else result

    def _observe(self):
        random = {"unseeded": np.random.default_rng(), "own seed": self.own}.get(self.fault)
        random = Broken.shared if self.fault == "global" else random
        self.buffer[:] = (random or self.np_random).uniform(-1, 1, 2)
        scale = 1e9 if self.fault == "huge observations" else 1
        return self.buffer if self.fault == "reused" else self.buffer * scale


@pytest.mark.parametrize(
    ("fault", "name", "words", "passes"),
    [
        ("old reset", "broken contract", "not (observation, info)", False),
        ("old step", "broken contract", "4 values from step at step 7", False),
        ("raises", "broken contract", "the pump leaks at step 7", False),
        ("shape", "broken contract", "shape (1,)", False),
        ("text reward", "broken contract", "not one number", False),
        ("flag", "broken contract", "no bool", False),
        ("info", "broken contract", "no dict", False),
        ("nan", "not finite", "nan at index 0 at step 7", False),
        ("inf reward", "not finite", "a reward of inf", False),
        ("outside", "outside the space", "observation[1] was 1.5 at step 7", False),
        ("unseeded", "ignored seed", "one seed and the same actions differ", False),
        ("own seed", "ignored seed", "every seed gives the same episode", False),
        ("fixed seed", "ignored seed", "every seed gives the same episode", False),
        ("fractions", "outside the space", "had fractions", False),
        ("global", "shared state", "disturb each other", True),
        ("survival", "no time limit", "a good policy may never end", True),
        ("reused", "reused buffer", "changed in place", True),
        ("endless", "no time limit", "max_episode_steps", True),
        ("huge reward", "wild scale", "reward is 1e+09", True),
        ("huge observations", "wild scale", "largest observation", True),
        ("wide actions", "wild scale", "range over 2e+06", True),
    ],
)
def test_each_fault_is_named_and_nothing_else(fault, name, words, passes):
    checkup = ss.check(partial(Broken, fault), steps=100, workers=1)
    (finding,) = (each for each in checkup.findings if each.name != "slow")
    assert (finding.name, words in finding.text, checkup.passed) == (name, True, passes), finding


@pytest.mark.parametrize(
    "env",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
        *("FrozenLake-v1", "Taxi-v4", "Blackjack-v1", "Hopper-v5", "Humanoid-v5", "Copy-v0"),
        *(Broken, Relay),
    ],
)
def test_sound_environments_pass(env):
    checkup = ss.check(env, steps=300, envs=2, workers=None if env in ("Taxi-v4", Relay) else 1)
    assert [each for each in checkup.findings if each.name != "slow"] == []


def test_a_simulator_that_waits_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setattr("surestep.checking.usable_cores", lambda: 3)
    waiting = ss.check(partial(Broken, "slow"), max_time=0.2)
    assert waiting.envs == waiting.workers > 12
    assert (waiting.steps < 25, waiting.findings[0].name) == (True, "slow")
    busy = ss.check("CartPole-v1", steps=500)
    assert (busy.envs, busy.workers, busy.algo) == (18, 3, "trpo")


def test_a_step_that_does_not_return_is_named(monkeypatch, caplog):
    monkeypatch.setattr("surestep.checking.PATIENCE_SECONDS", 0.002)
    ss.check(partial(Broken, "slow"), max_time=0.1)
    assert "Still waiting for the environment at step" in caplog.text


def test_the_command_gives_its_verdict_as_its_status(cli):
    status, text, _ = cli("check", "CartPole-v1", "--steps", 50)
    assert (status, "--workers" in text, text.endswith("Passed.\n")) == (0, True, True)
    status, text, error = cli("check", f"{__file__}:Broken", "--env-arg", "fault=raises", "--json")
    assert (status, json.loads(text)["passed"], "in step" in error) == (1, False, True)


@pytest.mark.parametrize(
    ("pause", "algo", "preset"), [(0.004, "soft-trpo", None), (0.12, "soft-trpo", "large")]
)
@pytest.mark.slow
def test_a_slower_step_gets_a_learner_that_does_more_with_it(pause, algo, preset):
    checkup = ss.check(partial(worlds.Drift, pause=pause), steps=3)
    assert (checkup.algo, checkup.preset) == (algo, preset)
