import shutil

import numpy as np
import pytest

import surestep as ss
from tests import networks, worlds
from tests.helpers import ROOT, SMALL, random_rows, rows_in, train, weights

SHAPE = {"hidden": (5,), "distribution": "beta", "memory": "gru", "memory_size": 4}


def started(env, algo=None, **settings):
    return ss.train(env, algo, dry_run=True, **settings)


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_weights_and_statistics_carry_over_and_the_rest_is_fresh(algo):
    first = train(worlds.Drift, steps=512, batch_size=256, out="first", **SHAPE)
    for init in ("first", "first/agent.zip", first):
        second, observations = started(worlds.Drift, algo, init=init, seed=1), 3 * random_rows(4, 3)
        np.testing.assert_array_equal(*(a.distribution(observations).mean for a in (first, second)))
        assert second.value(observations[0]) == first.value(observations[0])
        assert (second.steps, second.algorithm.batch_size) == (0, 2048)
        assert second.to_archive().arrays["critic_optimizer/steps"] == 0


def test_a_fine_tuned_run_has_fresh_schedules_and_outlives_its_origin(cli):
    origin = weights(train("CartPole-v1", steps=20_000, out="first"))
    command = [
        "train",
        "CartPole-v1",
        "--init",
        "first",
        "--out",
        "second",
        "--resume",
        "--envs",
        2,
    ]
    assert cli(*command, "--steps", 2048, "--workers", 1)[0] == 0
    (row,) = rows_in("second")
    assert (row["steps"], row["max_kl"]) == (2048, 0.01)
    assert row["episode_return"] > 3 * rows_in("first")[0]["episode_return"]
    assert weights(ss.Agent.load("first")) == origin
    shutil.rmtree("first")
    assert "Trained 4,096 steps" in cli(*command, "--steps", 4096, "--workers", 1)[1]


def test_a_users_network_carries_over_by_its_recorded_name_or_by_being_passed():
    first = train(
        worlds.Drift, steps=256, network=f"{ROOT}/tests/networks.py:mlp", out="a", **SMALL
    )
    for settings in ({"init": "a"}, {"init": "a/agent.zip", "network": networks.mlp}):
        assert started(worlds.Drift, **settings).value(np.ones(3)) == first.value(np.ones(3))
    with pytest.raises(ss.InputError, match="network of its own"):
        started(worlds.Drift, init="a/agent.zip")


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (
            "Acrobot-v1",
            {},
            "first/agent.zip does not fit Acrobot-v1, whose observation space is Box",
        ),
        (worlds.Drift, {}, r"whose action space is Box\(-1.0, 1.0, \(3,\).*not Box\(-2.0"),
        ("Pendulum-v1", {"hidden": 9}, r"has hidden = \(64, 64\), so it cannot start .* \(9,\)"),
        ("Pendulum-v1", {"network": networks.mlp}, "has the built-in network"),
        ("Pendulum-v1", {"init": "nowhere"}, "Cannot read nowhere"),
        ("Pendulum-v1", {"init": 3}, "init must be a run folder"),
    ],
)
def test_what_differs_is_refused_by_name(env, settings, words, tmp_path):
    train("Pendulum-v1", steps=16, out="first")
    with pytest.raises(ss.InputError, match=words):
        train(env, **{"init": "first", "out": "second", **settings})
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize(("given", "std"), [({}, 0.3), ({"initial_std": 0.1}, 0.1)])
def test_another_initial_std_sets_the_std_anew(given, std):
    first = train("Pendulum-v1", steps=32, std="fixed", initial_std=0.3)
    second = train("Pendulum-v1", steps=32, init=first, **given)
    assert second.algorithm.initial_std == std
    assert second.distribution([[1, 0, 0]]).stddev.item() == pytest.approx(2 * std)
