"""Soft TRPO and SAC as users meet them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import surestep as ss
from surestep.algorithms.search import Search
from tests import networks, worlds
from tests.helpers import (
    SOFT,
    TINY,
    WORLDS,
    random_rows,
    rows_in,
    stop_at,
    train,
    train_with_rows,
    weights,
)
from tests.test_devices import OnMeta
from tests.test_own_networks import aim, whole
from tests.test_replay_learners import SteadyBox, Wide, pictures
from tests.test_resume import DRIFT, assert_same_run, resume

EACH = pytest.mark.parametrize("algo", SOFT)
pytestmark = pytest.mark.filterwarnings("error:__array")  # NumPy mixed with torch


def quick(algo, **settings):
    own = {"policy_batch_size": 128, "policy_delay": 16} if algo == "soft-trpo" else {}
    return {**TINY, "critic_hidden": (32, 32), "learning_rate": 3e-3, **own, **settings}


def assert_finite(agent):
    learned = [array for name, array in agent.to_archive().arrays.items() if "_space/" not in name]
    assert all(np.isfinite(array).all() for array in learned)


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ("soft-trpo", SteadyBox),
        pytest.param("sac", worlds.Steady, marks=pytest.mark.slow),
    ],
)
def test_values_bootstrap_at_a_time_limit_and_not_at_a_termination(algo, env):
    settings = quick(algo, gamma=0.9, steps=2000, target_delay=0.05)
    assert train(env, algo, **settings).value([1]) == pytest.approx(10, rel=0.02)
    ending = train(partial(env, terminates=True, counter=True), algo, **settings)
    assert ending.value(0) == pytest.approx(6.51, rel=0.02)


@pytest.mark.slow
def test_a_value_far_beyond_any_episodes_return_fits_between_the_atoms():
    env = partial(SteadyBox, length=3, reward=-300.0)
    agent = train(env, "soft-trpo", **quick("soft-trpo", steps=5000, target_delay=0.3))
    assert agent.value([1]) == pytest.approx(-300 / (1 - 0.99), rel=0.03)


def test_n_step_targets_stop_at_an_episodes_own_last_observation():
    for terminates in (False, True):
        env = partial(worlds.Steady, length=4, counter=True, terminates=terminates, reward=2.0)
        settings = quick("sac", steps=40, replay_size=17, chunk_steps=4)  # the ring wraps
        replay = train(env, "sac", **settings).learner.replay
        rows = replay.newest_steps(replay.used)
        times = replay.observations[rows].argmax(1)
        rewards, discounts, following = replay.look_ahead(rows, np.full(len(rows), 3), 0.5)
        steps = np.minimum(3, 4 - times)
        assert rewards == pytest.approx(4 * (1 - 0.5**steps))
        goes_on = (times + steps < 4) | (not terminates)
        assert discounts == pytest.approx(0.5**steps * goes_on)
        assert (replay.observations[following].argmax(1) == times + steps)[goes_on].all()


BANDITS = {
    "box": (Box(0, 10, (2,)), lambda x, a: -((a - 5 - 2 * x) ** 2).sum(), [6.6, 3.4]),
    "unbounded": (Box(-np.inf, np.inf, (2,)), lambda x, a: -((a - 2 * x) ** 2).sum(), [1.6, -1.6]),
    "discrete": (Discrete(3, start=-1), lambda x, a: a * x[0], 1),
    # The second dimension pays only where it equals the first.
    "several discrete": (MultiDiscrete([3, 3]), lambda x, a: a[0] + (a[0] == a[1]), [2, 2]),
}


@pytest.mark.slow
@EACH
@pytest.mark.parametrize("kind", BANDITS)
def test_it_finds_each_states_best_action(algo, kind):
    space, pay, best = BANDITS[kind]
    agent = train(lambda: worlds.Bandit(space, pay), algo, **quick(algo, steps=3000, hidden=32))
    assert agent.predict([0.8, -0.8]) == pytest.approx(best, abs=0.4)


@pytest.mark.slow
@EACH
def test_a_mixed_actions_continuous_part_suits_its_discrete_part(algo):
    def pay(_, action):
        return action["gear"] - (action["pedal"][0] - [-0.5, 0.5][action["gear"]]) ** 2

    env = worlds.Bandit(Dict(gear=Discrete(2), pedal=Box(-1, 1, (1,))), pay)
    action = train(env, algo, **quick(algo, steps=2500)).predict([0, 0])
    assert (action["gear"], action["pedal"][0]) == (1, pytest.approx(0.5, abs=0.15))


class Tempting(gym.Env):
    """Action 1 pays 1 in state 0. In state 1, which follows for good, it is illegal."""

    observation_space, action_space = Discrete(2), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": [1, 1]}

    def step(self, action):
        assert not (self.time and action)
        self.time += 1
        return 1, float(action), False, self.time == 3, {"action_mask": [1, 0]}


@pytest.mark.slow
def test_a_target_never_bootstraps_from_an_illegal_action():
    agent = train(Tempting, "soft-trpo", **quick("soft-trpo", gamma=0.9, steps=1500))
    assert agent.predict(0) == 1
    learner = agent.learner
    inputs = learner.networks.critic_inputs(np.eye(2, dtype=np.float32))
    q = learner.critic.q(inputs) * learner.return_bound.scale
    assert [q[0, 0], q[0, 1], q[1, 0]] == pytest.approx([0, 1, 0], abs=0.1)


@pytest.mark.parametrize("algo", ["soft-trpo", "dqn"])
def test_a_value_under_a_mask_is_that_of_the_legal_action(algo):
    env = worlds.Bandit(Discrete(2), lambda _, action: 1.0 + action)
    settings = (
        quick(algo) if algo == "soft-trpo" else {**TINY, "learning_rate": 1e-2, "target_delay": 0}
    )
    agent = train(env, algo, steps=900, **settings)
    values = [agent.value([0, 0], mask=mask) for mask in ([1, 0], [0, 1])]
    assert values == pytest.approx([1, 2], abs=0.15)


class PaidAtTheLimit(gym.Env):
    """Only the third step, which truncates, pays: 1 for action 1. Action 2 is never legal."""

    observation_space, action_space = Discrete(4), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": [1, 1, 0]}

    def step(self, action):
        self.time += 1
        is_last = self.time == 3
        return self.time, float(is_last * action), False, is_last, {"action_mask": [1, 1, 0]}


def test_with_masks_the_reward_of_a_truncating_step_is_learned():
    agent = train(PaidAtTheLimit, "soft-trpo", **quick("soft-trpo", gamma=0.1, steps=900))
    values = [agent.value(2, mask=mask) for mask in ([1, 0, 0], [0, 1, 0])]
    assert values == pytest.approx([0, 1], abs=0.15)


SETUPS = {
    "pictures": (pictures, {}),
    "critic only": (pictures, {"critic_only": "arm"}),
    "pictures for the critic only": (pictures, {"critic_only": "eye"}),
    "torso": (Wide, {"network": networks.noisy}),
    "own actions": (aim, whole("actions")),
    "own distribution": (aim, whole("scaled tanh")),
    "previous step": (Wide, {"see_previous": True}),
    # With 17 action dimensions and no termination, the search needs 70 stored steps to end.
    "vector": (lambda: gym.vector.SyncVectorEnv([Wide] * 3), {"steps": 150}),
    "masks": (worlds.Doors, {}),
    "free stds": (Wide, {"std": "learned", "target_delay": 0}),
    "plain": (Wide, {"fast": False, "target_delay": 5}),
}


@pytest.mark.slow
@EACH
@pytest.mark.parametrize("setup", SETUPS)
def test_it_learns_saves_and_starts_another_run_in_every_setup(algo, setup):
    env, own = SETUPS[setup]
    settings = quick(algo, warmup_steps=24, chunk_steps=12, **{"steps": 60, **own})
    before, agent = ss.train(env, algo, dry_run=True, **settings), train(env, algo, **settings)
    for part in ("policy/", "critic/", "second_critic/"):
        assert any(
            weights(before)[x] != weights(agent)[x] for x in weights(agent) if x.startswith(part)
        )
    agent.save("a.zip")
    loaded, seen = ss.Agent.load("a.zip", own.get("network")), agent.observation_space.sample()
    assert loaded.value(seen) == agent.value(seen) != 0
    heir = ss.train(
        env, "sac", init=agent, dry_run=True, network=own.get("network"), fast=own.get("fast")
    )
    assert (heir.algorithm.critic_hidden, heir.value(seen)) == ((32, 32), agent.value(seen))


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("soft-trpo", DRIFT, {"envs": 2}),
        pytest.param("sac", f"{WORLDS}:SavedDoors", {}, marks=pytest.mark.slow),
        pytest.param("sac", "Hopper-v5", {"ratio_clip": 2}, marks=pytest.mark.slow),
        pytest.param("soft-trpo", f"{WORLDS}:Goal", {"see_previous": True}, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_and_resumed_run_is_the_uninterrupted_one(algo, env, settings, caplog):
    settings = quick(algo, steps=1500, chunk_steps=60, batch_size=8, **settings)
    train(env, algo, out="whole", **settings)
    train(env, algo, out="run", callback=stop_at(0), **settings)
    resume("run", workers=2)
    assert_same_run("run", "whole")
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("at", [150, 1310])
def test_a_run_that_failed_between_two_rows_goes_on_bit_for_bit(at):
    env_args = {"fault": "raise", "at": at, "once": "failed"}
    settings = quick("soft-trpo", steps=1600, env_args=env_args)
    with pytest.raises(ss.EnvError, match="tangled"):
        train(f"{WORLDS}:FaultyRamp", "soft-trpo", out="run", workers=2, **settings)
    resume("run", workers=1)
    train(f"{WORLDS}:FaultyRamp", "soft-trpo", out="whole", **settings)
    assert_same_run("run", "whole")


def test_rows_have_the_documented_metrics():
    train(worlds.Drift, "soft-trpo", out="run", **quick("soft-trpo", steps=400))
    (row,) = rows_in("run")
    assert (row["gradient_steps"], row["accepted"]) == (200, 1)
    assert 0 < row["kl"] <= row["max_kl"]
    assert 0 < row["temperature"] < 1
    assert row["entropy"] < 3 * np.log(2)  # that of uniform actions
    _, (row,) = train_with_rows(worlds.Drift, "sac", **quick("sac", steps=400, ratio_clip=4))
    assert {"beta", "far_fraction", "entropy", "temperature"} < row.keys()


def test_under_refer_every_ratio_is_1_without_learning():
    still = {"policy_learning_rate": 0, "ratio_clip": 4, "steps": 400}
    _, (row,) = train_with_rows(Wide, "sac", **quick("sac", **still))
    assert [row["ratio_min"], row["ratio_max"]] == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.slow
@EACH
def test_the_temperature_holds_the_entropy_at_its_target(algo):
    env = worlds.Bandit(Box(-1, 1, (2,)), lambda _, action: -(action**2).sum())
    _, rows = train_with_rows(env, algo, **quick(algo, steps=6000, target_entropy=-0.5))
    assert rows[-1]["entropy"] == pytest.approx(2 * -0.5, abs=0.25)


@pytest.mark.slow
def test_the_discrete_entropy_is_held_at_its_share_of_the_legal_actions(caplog):
    class Masked(worlds.Bandit):
        def action_masks(self):
            return [1, 1, 1, 0, 0, 0, 0, 0]

    env = Masked(Discrete(8), lambda _, action: 10 + action / 10)
    _, rows = train_with_rows(env, "sac", **quick("sac", steps=6200, entropy_share=0.7))
    assert rows[-1]["entropy"] == pytest.approx(0.7 * np.log(3), abs=0.1)
    assert "almost never seen" not in caplog.text  # the best reward has become the usual one


def test_a_fixed_std_gets_no_entropy_bonus(caplog):
    env = worlds.Bandit(Box(-1, 1, (1,)), lambda _, action: -abs(action[0] - 0.8))
    narrow = {"std": "fixed", "initial_std": 0.1, "initial_temperature": 1, "target_entropy": 0}
    agent = train(env, "soft-trpo", **quick("soft-trpo", steps=3000, max_kl=0.2, **narrow))
    assert agent.predict([0, 0]) == pytest.approx([0.8], abs=0.05)
    assert "target_entropy has no effect since std is fixed" in caplog.text


class PaysOnce(SteadyBox):
    def __init__(self, env_index):
        super().__init__(length=10**6, reward=0.0)
        self.is_due = env_index == 0

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward, self.is_due = float(self.is_due), False
        return observation, reward, *rest


def test_the_search_sees_a_reward_from_early_in_the_warmup():
    settings = quick("soft-trpo", envs=32, warmup_steps=2000, steps=2100, replay_size=10**5)
    assert train(PaysOnce, "soft-trpo", **settings).learner.search.is_over


class Hot(SteadyBox):
    def step(self, action):
        return *super().step(action)[:4], {"hot": float(action[0] < 0.5)}


def test_a_broken_limit_ends_the_search_and_one_that_is_kept_does_not():
    for limit, moves in ((1, True), (1000, False)):
        settings = quick("soft-trpo", steps=300, limits={"hot": limit})
        _, (row,) = train_with_rows(Hot, "soft-trpo", **settings)
        assert (row["kl"] is not None) == moves


def test_init_does_not_search_again():
    source = train(
        partial(SteadyBox, terminates=True), "soft-trpo", **quick("soft-trpo", steps=300)
    )
    heir, (row,) = train_with_rows(
        SteadyBox, "soft-trpo", init=source, **quick("soft-trpo", steps=300)
    )
    assert row["kl"] is not None
    assert heir.learner.critic.takes_lower


@EACH
def test_a_reward_that_is_always_0_leaves_the_policy_exploring(algo, caplog):
    agent = train(partial(SteadyBox, reward=0.0), algo, **quick(algo, steps=600))
    assert_finite(agent)
    assert agent.distribution([[1.0]]).stddev.item() == pytest.approx(agent.algorithm.initial_std)
    assert agent.value([1]) == pytest.approx(0, abs=0.05)
    assert "The policy will search" in caplog.text


@pytest.mark.parametrize(
    ("pay", "is_over"),
    [
        (lambda a: -1 - 0.1 * a[:, 0] ** 2 - abs(a[:, 1]), False),
        (lambda a: -0.1 * a[:, 0] ** 2 + (np.arange(len(a)) == 7), True),
        (lambda a: -((a[:, 0] - 0.5) ** 2), True),
        (lambda a: a[:, 0] ** 2, True),
    ],
    ids=["effort", "one find", "a target", "pay for effort"],
)
def test_only_a_cost_of_effort_does_not_end_the_search(pay, is_over):
    search, actions = Search(), np.tanh(random_rows(200, 2))
    search.examine(pay(actions), actions)
    assert search.is_over == is_over


@pytest.mark.slow
def test_init_keeps_the_temperature_unless_another_is_given():
    source = train(worlds.Drift, "sac", **quick("sac", steps=400))
    kept, new = (
        ss.train(worlds.Drift, "sac", init=source, dry_run=True, **given).learner.temperature.values
        for given in ({}, {"initial_temperature": 0.5})
    )
    assert kept[1] == source.learner.temperature.values[1] != pytest.approx(0.01)
    assert new[1] == pytest.approx(0.5)


class Inflating(worlds.Drift):
    age = 0

    def step(self, action):
        self.age += 1
        observation, reward, *rest = super().step(action)
        return observation, reward * (1000 if self.age > 1000 else 1), *rest


@pytest.mark.slow
@EACH
def test_rewards_that_grow_a_thousandfold_are_still_learned_from(algo):
    agent = train(Inflating, algo, **quick(algo, steps=3500, gamma=0.9))
    assert_finite(agent)
    assert (agent.predict([1, -1, 1]) * [1, -1, 1] < -0.3).all()


class FarGoal(gym.Env):
    """Pays only at 15, which white noise of 60 steps all but never reaches."""

    observation_space, action_space = Box(-60, 60, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.place, self.time = np.zeros(1, np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        is_there = bool(self.place[0] > 15)
        return self.place, float(is_there), is_there, self.time == 60, {}


@pytest.mark.slow
@EACH
def test_held_noise_finds_a_sparse_reward_that_white_noise_does_not(algo):
    for hold_noise, expected in ((True, 1), (False, 0)):
        agent = train(FarGoal, algo, **quick(algo, steps=1500, hold_noise=hold_noise))
        assert ss.evaluate(agent, FarGoal, episodes=1).mean == expected


def test_only_the_search_holds_its_noise():
    agent = ss.Agent(ss.SoftTRPO(), FarGoal.observation_space, FarGoal.action_space)
    predicted, acted = [], []
    for _ in range(50):
        predicted.append(agent.predict([0], stochastic=True)[0])
        acted.append(agent.act([0])[0])
        agent.observe(0, [0], False, False)
    assert len(set(predicted)) == 50
    assert len(set(acted)) < 25
    for reward in range(200):
        agent.act([0])
        agent.observe(reward, [0], True, False)
    for _ in range(50):
        acted.append(agent.act([0])[0])
        agent.observe(0, [0], False, False)
    assert len(set(acted[-50:])) == 50


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"memory": "gru"}, "soft-trpo does not take memory = 'gru'"),
        ({"distribution": "beta"}, "does not take distribution = 'beta'"),
        ({"target_entropy": 1}, "target_entropy must be below 0.69"),
        ({"critic_hidden": ()}, "critic_hidden needs a layer"),
        (
            {"normalize_rewards": False},
            "normalize_rewards is a setting of .*, and not of soft-trpo",
        ),
        ({"ratio_clip": 1}, "ratio_clip is a setting of sac"),
        ({"hindsight": True}, "hindsight needs a Dict observation"),
        (whole("multivariate"), "soft-trpo needs a Gaussian"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(settings, cause):
    with pytest.raises(ss.InputError, match=cause):
        train(aim, "soft-trpo", steps=10, **settings)


@pytest.mark.parametrize(
    ("actions", "unused"), [(Discrete(2), "target_entropy"), (Box(-1, 1, (1,)), "entropy_share")]
)
def test_an_entropy_target_for_actions_that_do_not_exist_is_named(actions, unused, caplog):
    ss.Agent(ss.SAC(target_entropy=-1, entropy_share=0.5), Box(-1, 1, (1,)), actions)
    assert [message.split()[0] for message in caplog.messages if "no effect" in message] == [unused]


def test_the_large_preset_is_soft_trpo_unless_sac_is_named():
    for algo, kind in ((None, ss.SoftTRPO), ("sac", ss.SAC)):
        chosen = ss.train(worlds.Drift, algo, preset="large", dry_run=True).algorithm
        assert type(chosen) is kind
        assert chosen.updates_per_step > kind().updates_per_step


def test_it_learns_in_a_loop_of_the_users_own():
    env = worlds.Bandit(Discrete(3), lambda _, action: float(action == 2))
    agent = ss.Agent(ss.SoftTRPO(**quick("soft-trpo")), env.observation_space, env.action_space)
    for _ in range(700):
        observation, reward, *ending, _ = env.step(agent.act(env.reset()[0]))
        agent.observe(reward, observation, *ending)
    assert (agent.predict([0, 0]), agent.value([0, 0])) == (2, pytest.approx(0.9, abs=0.15))


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("soft-trpo", worlds.Drift, {"cg_iterations": 1}),
        ("soft-trpo", worlds.Bandit(MultiDiscrete([2, 3]), lambda *_: 1), {"cg_iterations": 1}),
        ("sac", worlds.Drift, {"ratio_clip": 4}),
    ],
)
@pytest.mark.slow
def test_no_operation_mixes_the_device_with_the_host(algo, env, settings, monkeypatch):
    monkeypatch.setattr("surestep.agent.present_device", lambda _: "meta")
    with OnMeta():
        agent = train(env, algo, **quick(algo, warmup_steps=4, steps=6, policy_delay=2, **settings))
        assert agent.learner.networks["critic"].get_weights().is_meta
        assert agent.learner.strategy.gradient_steps == 2


@EACH
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_learns_what_the_cpu_does(algo):
    cpu, gpu = (
        train(worlds.Drift, algo, device=d, **quick(algo, steps=250)) for d in ("cpu", "cuda")
    )
    assert gpu.value([1, 0, 0]) == pytest.approx(cpu.value([1, 0, 0]), rel=0.05)
