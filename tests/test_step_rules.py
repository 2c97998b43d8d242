import itertools
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from surestep.algorithms.on_policy.step_rules import STEP_RULES
from surestep.settings.task_defaults import Task
from tests import worlds
from tests.helpers import rows_in, stop_at, train, train_with_rows, weights


def after_windows(means, **settings):
    """The batch and the limit after each ten updates, whose returns have these means."""
    resolved = ss.TRPO(**settings).resolved(Task())
    rule, trace = STEP_RULES[resolved.step_rule](resolved), []
    for mean in means:
        before = rule.batch_size, rule.max_kl
        for _ in range(10):
            assert (rule.batch_size, rule.max_kl) == before
            rule.observe(SimpleNamespace(episode_returns=np.array(mean, ndmin=1)), None)
        trace.append((rule.batch_size, rule.max_kl))
    return trace


def test_adaptive_grows_bolder_unless_returns_fall():
    trace = after_windows([-9, -8, -8, -10, 5], step_rule="adaptive", batch_size=3000, max_kl=0.002)
    assert trace == [(2700, 0.0025), (2400, 0.003), (2100, 0.0035), (2400, 0.003), (2100, 0.0035)]


@pytest.mark.parametrize("means", [[100, 104, 110], [-100, -96, -91]])
def test_the_margin_wants_a_gain_of_five_percent(means):
    trace = after_windows(means, step_rule="adaptive-margin", batch_size=3000, max_kl=0.002)
    assert trace == [(2700, 0.0025), (3000, 0.002), (2700, 0.0025)]


@pytest.mark.parametrize(("rule", "cap"), [("adaptive", 20_200), ("adaptive-margin", 10_000)])
def test_each_stops_at_its_bounds(rule, cap):
    means = [2.0**power for power in (*range(30), *range(28, -70, -1))]
    trace = after_windows(means, step_rule=rule, batch_size=1000, max_kl=0.001)
    assert (trace[29], trace[-1]) == ((1000, 0.01), (cap, 0.001))


def test_one_increment_alone_leaves_the_other_quantity_fixed():
    assert after_windows([1], batch_size=3000, max_kl=0.002, kl_increment=0.001) == [(3000, 0.003)]


def test_a_window_without_episodes_or_an_increment_past_zero_changes_nothing():
    increments = {"batch_increment": 5000, "kl_increment": 0.5}
    trace = after_windows([[], 5, 4], batch_size=2000, max_kl=0.02, **increments)
    assert trace == [(2000, 0.02), (2000, 0.02), (7000, 0.02)]


def test_a_run_follows_the_rule_by_its_own_logged_returns():
    settings = {"batch_size": 1300, "max_kl": 0.001, "envs": 10, "hidden": 8, "critic_epochs": 1}
    _, rows = train_with_rows(worlds.Steady, step_rule="adaptive", steps=34_000, **settings)
    # Every return is 10, and a tie counts as better.
    expected = (
        [(1300, 0.001)] * 10 + [(1000, 0.0015)] * 10 + [(1000, 0.002)] * 10 + [(1000, 0.0025)]
    )
    assert [(row["batch_size"], row["max_kl"]) for row in rows] == expected


@pytest.mark.parametrize("rule", ["adaptive", "noise"])
def test_a_rule_goes_on_exactly_after_a_stop(rule):
    settings = {"step_rule": rule, "steps": 8000, "batch_size": 200, "envs": 4, "hidden": 8}
    settings["max_kl"] = 0.005  # below the most that the adaptive rule allows
    whole = train("CartPole-v1", **settings)
    train("CartPole-v1", out="run", callback=stop_at(3000), **settings)
    assert weights(ss.resume("run", quiet=True, workers=2)) == weights(whole)
    assert len({row["max_kl"] for row in rows_in("run")}) > 1
    assert all(row["kl"] <= row["max_kl"] for row in rows_in("run"))


@pytest.mark.slow
@pytest.mark.parametrize(("signal", "grows"), [(0, True), (1, False)])
def test_the_noise_rule_takes_more_steps_for_a_gradient_that_is_noise(signal, grows):
    noise = itertools.cycle(np.random.default_rng(0).normal(size=9973))

    def env():
        pay = lambda _, action: action[0] if signal else next(noise)  # noqa: E731
        return worlds.Bandit(gym.spaces.Box(-np.inf, np.inf, (8,)), pay)

    _, rows = train_with_rows(env, step_rule="noise", batch_size=512, steps=15_000)
    assert (rows[-2]["batch_size"] > 512) == grows
    assert (rows[-2]["signal_share"] > 0.5) != grows
