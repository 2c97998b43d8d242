import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from tests.helpers import rows_in, stop_at, train, train_with_rows, weights


class Echo(gym.Env):
    """Each observation has that correlation with the last. Every step pays 1."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, correlation=0.5, joints=1, limit=0):
        self.limit = limit
        self.correlation, self.action_space = correlation, gym.spaces.Box(-1, 1, (joints,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, self.np_random.normal(size=2)
        return np.r_[self.state, 7], {}

    def step(self, action):
        noise = np.sqrt(1 - self.correlation**2) * self.np_random.normal(size=2)
        self.time, self.state = self.time + 1, self.correlation * self.state + noise
        return np.r_[self.state, 7], 1.0, self.time == 20, self.time == self.limit, {}


@pytest.mark.parametrize(("correlation", "shortening"), [(0.9, 1), (0.5, 2), (0, 3)])
def test_the_horizon_follows_how_much_changes_in_a_step(correlation, shortening):
    rows = train_with_rows(Echo, env_args={"correlation": correlation}, steps=4096)[1]
    assert 1 / (1 - rows[0]["gamma"]) == pytest.approx(200 / shortening, rel=0.06)
    assert rows[1]["gamma"] == rows[0]["gamma"]


def test_the_horizon_is_no_longer_than_a_time_limit():
    rows = train_with_rows(Echo, env_args={"correlation": 0.9, "limit": 16}, steps=2048)[1]
    assert rows[0]["gamma"] == 1 - 1 / 16


@pytest.mark.parametrize(
    ("correlation", "joints", "of_gamma", "of_lambda"),
    [(0, 1, 3, 3), (0, 10, 3, 3), (0.9, 6, 1, 1), (0.9, 10, 2.5, 2.5), (0.9, 30, 3, 7)],
)
def test_it_learns_as_if_those_settings_had_been_given(correlation, joints, of_gamma, of_lambda):
    settings = {"env_args": {"correlation": correlation, "joints": joints}, "steps": 4096}
    given = train(Echo, gamma=0.995**of_gamma, gae_lambda=0.95**of_lambda, **settings)
    assert weights(given).items() <= weights(train(Echo, **settings)).items()


@pytest.mark.parametrize(
    "settings",
    [
        {"gamma": 0.995},
        {"gae_lambda": 0.95},
        {"gamma": 0.9, "fit_horizon": True},
        {"memory": "gru"},
    ],
)
def test_a_horizon_that_the_user_chose_is_kept(settings):
    assert not train(Echo, dry_run=True, **settings).algorithm.fit_horizon


def test_it_survives_a_resume_and_a_repeat_from_the_record():
    settings = {"env_args": {"joints": 14, "limit": 16}, "steps": 6144}
    whole = train(Echo, **settings)
    train(Echo, out="run", callback=stop_at(2048), **settings)
    assert weights(ss.resume("run", Echo, quiet=True)) == weights(whole)
    assert weights(train(Echo, config="run/settings.toml")) == weights(whole)
    assert len({row["gamma"] for row in rows_in("run")}) == 1
