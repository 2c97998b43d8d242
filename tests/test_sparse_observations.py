import runpy

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from tests.helpers import ROOT, SMALL, stop_at, train, weights


class Bumps(gym.Env):
    """A speed that is never 0, and a force of 500 in one step of 16."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._seen(), {}

    def step(self, action):
        self.time += 1
        return self._seen(), float(action[0]), False, self.time == 16, {}

    def _seen(self):
        return np.float32([(-1) ** self.time, 500 * (self.time == 3)])


@pytest.mark.parametrize(("power", "spike"), [(0, 15**0.5), (None, 15**0.5 / 4), (1, 15**0.5 / 16)])
def test_a_rare_force_is_muted_and_a_steady_number_is_not(power, spike):
    """An event in one step of 16 lies sqrt(15) stds from the mean."""
    agent = train(Bumps, steps=512, mute_sparse=power, **SMALL)
    seen = agent.learner.policy.normalizer.read(np.float32([[1, 500]]))[0]
    assert seen[0] == pytest.approx([1, spike], rel=1e-3)


@pytest.mark.parametrize("steps", [100, 1000, 10_000])
def test_a_flag_stays_visible_however_rare_it_is(steps):
    normalizer = train(Bumps, dry_run=True).learner.policy.normalizer
    rows = np.float32(np.c_[np.ones(steps), np.arange(steps) == 0])
    normalizer.update(rows)
    assert normalizer.read(rows[:1])[0][0, 1] == pytest.approx(1, abs=0.01)


def test_numbers_that_are_never_zero_are_learned_from_as_before():
    muted, plain = (train("Pendulum-v1", steps=512, mute_sparse=x, **SMALL) for x in (2, 0))
    assert weights(plain).items() < weights(muted).items()


@pytest.mark.parametrize(
    ("env", "settings", "power"),
    [
        (Bumps, {}, 0.5),
        (Bumps, {"algo": "ppo"}, 0.5),
        (Bumps, {"algo": "vracer"}, 0),
        (Bumps, {"preset": "pytorch-trpo"}, 0),
        ("CartPole-v1", {}, 0.5),
    ],
)
def test_where_it_is_the_default(env, settings, power):
    assert train(env, dry_run=True, **settings).algorithm.mute_sparse == power


def test_it_survives_a_resume_a_file_and_an_export():
    whole = train(Bumps, steps=768, **SMALL)
    train(Bumps, steps=768, out="run", callback=stop_at(256), **SMALL)
    assert weights(ss.resume("run", Bumps, quiet=True)) == weights(whole)
    ss.export("run", "policy.py")
    for seen in np.float32([[1, 500], [-1, 0], [1, 1e6]]):
        exported = runpy.run_path("policy.py")["predict"](seen)
        assert exported == pytest.approx(whole.predict(seen), abs=1e-5)
        assert ss.Agent.load("run").predict(seen) == whole.predict(seen)


def test_an_agent_that_was_stored_without_the_setting_starts_a_run_without_it():
    origin = ROOT / "tests/fixtures/format-1/agent.zip"
    assert train("Pendulum-v1", init=origin, steps=256).algorithm.mute_sparse == 0
    record = origin.with_name("settings.toml")
    assert train("Pendulum-v1", config=record, dry_run=True).algorithm.mute_sparse == 0
