"""What a user can tell the environments of a run, and continuing an agent in memory."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import surestep as ss
from tests import worlds
from tests.batched import RslRl
from tests.helpers import SMALL, TINY, WORLDS, rows_in, stop_at, train, train_with_rows, weights

QUICK = {"batch_size": 40, "steps": 80, "hidden": 4, "critic_epochs": 1}


def made_in(folder):
    numbers = sorted(map(int, (folder / "made").read_text().split()))
    (folder / "made").unlink()
    return numbers


def test_each_environment_learns_its_number_and_keeps_it_after_a_resume(placed, tmp_path):
    env = partial(worlds.Numbered, tmp_path)
    _, rows = train_with_rows(env, envs=4, out="run", **QUICK, **placed)
    assert (made_in(tmp_path), rows[0]["reward_per_step"]) == ([0, 1, 2, 3], 1.5)
    ss.resume("run", env, steps=120, quiet=True)
    assert made_in(tmp_path) == [0, 1, 2, 3]


def test_evaluation_environments_continue_the_count(placed, tmp_path):
    train(partial(worlds.Numbered, tmp_path), envs=4, eval_every=40, **QUICK, **placed)
    assert made_in(tmp_path) == list(range(4 + placed["workers"]))


def test_a_restarted_environment_has_its_old_number(tmp_path):
    train(
        partial(worlds.Numbered, tmp_path, dies=2),
        envs=4,
        workers=2,
        on_env_error="restart",
        **QUICK,
    )
    assert made_in(tmp_path) == [0, 1, 2, 2, 3, 3]


def test_a_list_of_functions_makes_one_environment_each(placed):
    functions = [partial(worlds.Steady, reward=reward) for reward in (1.0, 2.0, 3.0, 10.0)]
    assert train_with_rows(functions, **QUICK, **placed)[1][0]["reward_per_step"] == 4


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ([], {}, "A list as env holds a function for each"),
        ([worlds.Steady()], {}, "A list as env holds a function for each"),
        ([worlds.Steady] * 2, {"envs": 3}, "lists 2 environments, but envs is 3"),
        ([worlds.Steady, worlds.Drift], {}, "differ"),
        ([RslRl, RslRl], {}, "takes no list"),
        (worlds.Steady, {"eval_env": worlds.Steady}, "need eval_every"),
        (
            worlds.Steady,
            {"eval_env": worlds.Drift, "eval_every": 40},
            "cannot be evaluated on Drift",
        ),
        (worlds.Steady, {"steps_per_env": 7, "envs": 2}, "batches of 14 steps .* batch_size is 40"),
        (worlds.Steady, {"action_type": "torch"}, "action_type is for batched simulators"),
        (worlds.Steady, {"central_critic": True}, "needs a PettingZoo environment"),
        (worlds.Steady, {"envs": 5000, "steps": 5000}, "at most 4,096, except within a batched"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(ss.InputError, match=message):
        train(env, **QUICK | settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eval_env_args": {"length": 3}}, 6),
        ({"eval_env": worlds.Steady}, 10),
        ({"eval_env": f"{WORLDS}:Steady", "eval_env_args": {"reward": 5}}, 50),
        ({"eval_env": worlds.Steady(length=7)}, 7),
    ],
)
def test_eval_env_is_what_eval_every_evaluates_on(settings, expected, placed):
    given = {"env_args": {"reward": 2.0}, "envs": 2, "eval_every": 40, **QUICK, **placed}
    _, rows = train_with_rows(worlds.Steady, **given, **settings)
    assert [(row["episode_return"], row["eval_return"]) for row in rows] == [(20, expected)] * 2


class PaidByOption(worlds.Steady):
    def reset(self, *, seed=None, options=None):
        self.reward = options.pop("pay")
        return super().reset(seed=seed)


def test_every_reset_gets_the_options(cli):
    flags = (
        "--reset-option",
        "pay=3",
        "--steps",
        80,
        "--batch-size",
        40,
        "--envs",
        2,
        "--workers",
        1,
    )
    assert cli("train", f"{__file__}:PaidByOption", *flags, "--out", "run")[0] == 0
    assert ss.resume("run", steps=120, quiet=True).steps == 120
    assert [row["episode_return"] for row in rows_in("run")] == [30] * 3
    assert ss.evaluate("run").mean == 30
    assert ss.evaluate("run", reset_options={"pay": 1}).mean == 10


def test_a_partial_is_named_after_its_function():
    with pytest.raises(ss.InputError, match=r"^RslRl is a batched .*'num_envs': N"):
        train(partial(RslRl, 2), envs=8)


def test_steps_per_env_is_the_batchs_length_in_time():
    _, rows = train_with_rows(worlds.Steady, envs=3, steps_per_env=7, steps=42)
    assert [row["steps"] for row in rows] == [21, 42]
    with pytest.raises(ss.InputError, match="takes chunk_steps in place of steps_per_env"):
        train("Pendulum-v1", "vracer", steps_per_env=7)


def curriculum(row, agent):
    agent.set_env_attr("offset", row["steps"] / 256)


def test_a_curriculum_gives_the_same_weights_on_any_workers_and_after_a_resume():
    run = partial(train, worlds.Drift, steps=1024, **SMALL)
    expected = weights(run(callback=curriculum))
    assert weights(run()) != expected
    assert weights(run(callback=curriculum, workers=2)) == expected
    run(callback=lambda *given: curriculum(*given) or stop_at(512)(*given), out="run")
    resumed = ss.resume("run", worlds.Drift, callback=curriculum, workers=2, quiet=True)
    assert weights(resumed) == expected


def test_an_attribute_is_set_through_wrappers_before_the_next_batch_and_is_kept():
    def raise_pay(row, agent):
        rows.append(row)
        if row["steps"] == 40:
            agent.set_env_attr("reward", 5.0)

    rows, wrappers = [], [gym.wrappers.RecordEpisodeStatistics]
    train(worlds.Steady, envs=2, callback=raise_pay, wrappers=wrappers, out="run", **QUICK)
    ss.resume("run", worlds.Steady, steps=120, callback=raise_pay, wrappers=wrappers, quiet=True)
    assert [row["reward_per_step"] for row in rows] == [1, 5, 5]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_evaluations_see_each_new_attribute(workers):
    def raise_pay(row, agent):
        returns.append(row["eval_return"])
        agent.set_env_attr("reward", row["steps"])

    returns, settings = [], QUICK | {"steps": 120, "eval_every": 40, "eval_episodes": 2}
    train(worlds.Steady, envs=2, workers=workers, callback=raise_pay, **settings)
    assert returns == [10, 400, 800]


def test_an_attribute_of_a_batched_simulator_is_set():
    env = RslRl()
    env.wind = 0
    train(env, callback=lambda _, agent: agent.set_env_attr("wind", 4), **QUICK)
    assert env.wind == 4


def test_a_misspelt_attribute_or_a_call_outside_a_run_is_refused():
    with pytest.raises(ss.InputError, match=r"Steady has no such attribute.*reward"):
        train(worlds.Steady, envs=2, callback=lambda _, x: x.set_env_attr("rewrad", 1), **QUICK)
    with pytest.raises(ss.InputError, match="works in a callback"):
        train(worlds.Steady, envs=2, **QUICK).set_env_attr("reward", 1)


@pytest.mark.parametrize("actions", [Box(-2, 2, (2,)), Discrete(5, start=1)], ids=str)
@pytest.mark.parametrize(
    "seen", [Box(-1, 1, (3,)), Discrete(4), Dict(a=Box(0, 1), b=Discrete(3))], ids=str
)
def test_predict_on_a_batch_is_predict_on_each(seen, actions):
    agent, space = ss.Agent(ss.TRPO(), seen, actions), gym.vector.utils.batch_space(seen, 3)
    space.seed(0)
    batch = space.sample()
    expected = [agent.predict(each) for each in gym.vector.utils.iterate(space, batch)]
    assert agent.predict(batch) in gym.vector.utils.batch_space(actions, 3)
    np.testing.assert_allclose(agent.predict(batch), expected, atol=1e-6)


def test_predict_on_a_batch_has_a_mask_and_a_memory_for_each_row():
    agent = ss.Agent(ss.TRPO(), Box(-1, 1, (2,)), Discrete(3))
    assert agent.predict(np.zeros((2, 2)), mask=[[0, 0, 1], [0, 1, 0]]).tolist() == [2, 1]
    agent = ss.Agent(ss.TRPO(memory="gru"), Box(-1, 1, (2,)), Box(-1, 1, (1,)))
    for batch in np.random.default_rng(0).normal(size=(3, 2, 2)):
        expected = [agent.predict(row, stream=1 + index) for index, row in enumerate(batch)]
        np.testing.assert_allclose(agent.predict(batch), expected, rtol=1e-4)
    with pytest.raises(ss.InputError, match="remembers 2 episodes, and got 5"):
        agent.predict(np.zeros((5, 2)))


def test_an_agent_in_memory_goes_on_with_its_optimisers_and_replay_buffer():
    agent = train(worlds.Drift, "vracer", steps=400, envs=2, **TINY)
    replay, before = agent.learner.replay, weights(agent)
    assert ss.resume(agent, worlds.Drift, steps=700, workers=1, quiet=True) is agent
    assert (agent.steps, agent.learner.strategy.gradient_steps) == (700, 700 - 200)
    assert agent.learner.replay is replay
    assert len(replay) > 700 - 400
    assert weights(agent) != before


def test_an_agent_in_memory_goes_on_being_evaluated():
    agent, rows = train(worlds.Steady, envs=2, eval_every=40, eval_episodes=1, **QUICK), []
    ss.resume(agent, steps=120, workers=1, quiet=True, callback=lambda row, _: rows.append(row))
    assert [row["eval_return"] for row in rows] == [10]


def test_check_compares_the_entries_of_a_list():
    assert ss.check([worlds.Steady] * 3, steps=20).envs == 3
    findings = ss.check([worlds.Steady, worlds.Drift], steps=20).findings
    assert any(x.is_fault and "Entry 1 of the list is unlike" in x.text for x in findings)


def test_an_agent_in_memory_may_go_on_elsewhere_and_into_a_folder():
    agent = train(worlds.Steady, envs=2, **QUICK)
    ss.resume(agent, partial(worlds.Steady, reward=3.0), steps=160, envs=4, out="run", quiet=True)
    assert [(row["steps"], row["episode_return"]) for row in rows_in("run")] == [
        (120, 30),
        (160, 30),
    ]
    assert weights(ss.Agent.load("run")) == weights(agent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has taken 80 steps. steps is its new total"),
        ({"steps": 50}, "has taken 80 steps. steps is its new total"),
        ({"steps": 160, "max_kl": 0.1}, "keeps its max_kl"),
        ({"steps": 160, "env": worlds.Drift}, "does not fit Drift"),
    ],
)
def test_a_resume_in_memory_that_cannot_work_leaves_the_agent_as_it_was(settings, message):
    agent = train(worlds.Steady, envs=2, **QUICK)
    before = weights(agent)
    with pytest.raises(ss.InputError, match=message):
        ss.resume(agent, workers=1, **settings)
    assert weights(agent) == before


def test_workers_without_an_environment_are_told_of(caplog):
    train("CartPole-v1", envs=1, workers=3, steps=50)
    assert "Only 1 of the 3 workers can work" in caplog.text
