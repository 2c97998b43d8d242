"""Each rule fires on a real run that was built to have its fault, and none on a healthy one."""

import re
import time

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from surestep.diagnostics.history import History
from surestep.diagnostics.rules import RULES, diagnose
from surestep.spelling import spelled
from tests import worlds
from tests.helpers import SMALL, TINY, WORLDS, rows_in, train, train_with_rows
from tests.test_env_pitfalls import Pair


class Target(gym.Env):
    """Episodes of five steps. The reward is highest where the action equals `aim`."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, aim=0.5, length=5, noise=0.0, weight=1.0, breaks_at=np.inf, sleep=0.0):
        self.aim, self.length, self.noise, self.weight = aim, length, noise, weight
        self.breaks_at, self.sleep, self.age = breaks_at, sleep, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample() * 0, {}

    def step(self, action):
        self.time, self.age = self.time + 1, self.age + 1
        if self.sleep:
            time.sleep(self.sleep)
        weight = self.weight if self.age < self.breaks_at else 0
        reward = weight * (1 - abs(action[0] - self.aim)) + self.noise * self.np_random.normal()
        return np.zeros(1, np.float32), reward, self.time == self.length, False, {}


class Deaf(Target):
    """Its episodes last up to 500 steps, whatever is done; and no longer end after `breaks_at`."""

    def reset(self, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.integers(20, 500) if self.age < self.breaks_at else 0
        return result

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.weight, *rest


def target(**arguments):
    return {"env": Target, "env_args": arguments, "steps": 8192, **SMALL}


PENDULUM = {"env": "Pendulum-v1", "algo": "vracer", "steps": 7000, **TINY}
SOFT_PENDULUM = PENDULUM | {"algo": "soft-trpo", "critic_hidden": 16}
FAULTS = [
    (
        "constant_rewards",
        {"env": "MountainCar-v0", "steps": 4096, "seek_novelty": False, **SMALL},
        "--wrapper",
    ),
    ("constant_rewards", target(weight=0), "--initial-std"),
    ("rare_reward", {"env": "Taxi-v4", "steps": 4096, **SMALL}, "soft-trpo"),
    ("near_random", {"env": "Pendulum-v1", "steps": 20_480}, "For so few steps, try"),
    ("endless_episodes", target(length=0), "--max-episode-steps"),
    ("endless_episodes", target(breaks_at=600) | {"env": Deaf, "envs": 1}, "last return is from"),
    ("stuck_return", target() | {"env": Deaf, "envs": 16, "steps": 20_000}, "no gain"),
    ("stuck_return", target(weight=-1) | {"env": Deaf, "envs": 32, "steps": 20_000}, "no gain"),
    ("unmet_limit", {"env": worlds.Menu, "limits": "heat=-1", "steps": 2048, **SMALL}, "of -1"),
    ("rejected_steps", target() | {"max_kl": 100, "max_backtracks": 0}, "of the last"),
    ("kl_near_zero", target() | {"damping": 1e6}, "--damping"),
    ("kl_near_zero", PENDULUM | {"learning_rate": 0}, "--learning-rate"),
    ("collapsed_exploration", target(noise=1) | {"initial_std": 1e-4}, "--initial-std"),
    (
        "kl_near_zero",
        SOFT_PENDULUM | {"algo": "sac", "policy_learning_rate": 0, "ratio_clip": 4},
        "--policy-learning-rate",
    ),
    ("kl_near_zero", SOFT_PENDULUM | {"damping": 1e6, "final_kl_fraction": 1}, "--damping"),
    ("clipped_actions", target() | {"initial_std": 50}, "--initial-std"),
    ("blind_critic", target(weight=0, noise=1, length=1), "--critic-epochs"),
    ("stuck_return", target(weight=0, noise=1), "try --gamma 0.6"),
    ("collapsed_return", target(breaks_at=1500) | {"steps": 12_288}, "--eval-every"),
    ("low_beta", PENDULUM | {"learning_rate": 0.1, "ratio_clip": 0.01}, "--ratio-clip"),
    ("far_fraction", PENDULUM | {"learning_rate": 0.1, "ratio_clip": 0.01}, "target of 10%"),
    ("slow_simulator", target(sleep=0.002) | {"steps": 2048}, "--workers"),
]


def test_every_rule_has_a_faulty_run():
    assert {name for name, *_ in FAULTS} == set(RULES)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings", "words"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_fault_is_named_with_its_evidence_and_a_flag(name, settings, words, caplog):
    train(**settings, out="run")
    found = {each.name: each for each in ss.diagnose("run")}
    assert words in str(found[name])
    assert any(map(str.isdigit, found[name].evidence))
    assert "--" in found[name].advice
    if name != "slow_simulator":  # its figures move until the last save
        assert spelled(f"At the end: {found[name]}") in caplog.messages


@pytest.mark.parametrize(("start", "is_slow"), [(90, False), (0, True)])
def test_a_slow_start_is_no_slow_simulator(start, is_slow):
    history = History({}, {"collecting": 95.0, "learning": 5.0})
    for row in range(1, 11):
        history.add({"steps": 1000 * row, "seconds": start + (100 - start) * row / 10})
    assert ("slow_simulator" in {each.name for each in diagnose(history)}) == is_slow


def test_a_saturated_softmax_counts_as_collapsed():
    def overconfident(space):
        import torch

        layer = torch.nn.Linear(4, 2)
        layer.bias.data = torch.tensor([20.0, 0.0])
        return layer

    settings = {"network": overconfident, "network_output": "actions", "max_kl": 1e-6}
    train("CartPole-v1", steps=4096, out="run", **settings, **SMALL)
    assert "collapsed_exploration" in [each.name for each in ss.diagnose("run")]


def test_it_is_said_once_in_training_then_at_the_end_and_in_the_report(cli, caplog):
    flags = "--batch-size", 256, "--envs", 4, "--workers", 1, "--out", "run"
    status, out, _ = cli("train", f"{WORLDS}:Steady", "--steps", 8192, *flags)
    assert status == 0
    assert sum("Rewards are constant" in each for each in caplog.messages) == 1
    assert out.count("Diagnosis: Rewards are constant.") == 1
    assert "Rewards are constant" in ss.report("run").read_text()


def test_a_resumed_run_is_judged_by_all_its_rows(caplog):
    train(**target(breaks_at=1500) | {"steps": 12_032}, out="run")
    caplog.clear()
    ss.resume("run", Target, steps=12_288, quiet=True)
    assert "At the end: The return has collapsed" in caplog.text


def test_the_metrics_of_exploration_have_their_closed_forms():
    settings = {"steps": 4096, "batch_size": 4096}
    (row,) = train_with_rows(Target, initial_std=1, **settings)[1]
    assert row["action_std"] == pytest.approx(1)
    assert row["at_bounds"] == pytest.approx(0.3173, abs=0.02)  # beyond one standard deviation
    (row,) = train_with_rows(Target, distribution="beta", initial_std=0.4, **settings)[1]
    assert row["action_std"] == pytest.approx(0.4, abs=1e-3)
    space = gym.spaces.MultiDiscrete([2, 5])
    (row,) = train_with_rows(lambda: worlds.Bandit(space, lambda *_: 0), **settings)[1]
    assert row["certainty"] == pytest.approx((1 / 2 + 1 / 5) / 2, abs=0.01)
    assert "action_std" not in row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algo", "steps"),
    [
        ("CartPole-v1", "trpo", 300_000),
        ("Pendulum-v1", "trpo", 200_000),
        ("HalfCheetah-v5", "trpo", 300_000),
        ("CartPole-v1", "vracer", 30_000),
        ("Pendulum-v1", "vracer", 30_000),
        ("HalfCheetah-v5", "vracer", 40_000),
    ],
)
def test_none_fires_at_any_time_in_a_healthy_run(env, algo, steps, caplog, monkeypatch):
    monkeypatch.setattr("surestep.reporting.console.GROWTH_BETWEEN_CHECKS", 1)
    train(env, algo, steps=steps, out="run", quiet=False)
    assert len(rows_in("run")) > 20
    assert [each.message for each in caplog.records if each.name == "surestep"] == []


def history_of(rows, **settings):
    history = History(settings, {})
    for row in rows:
        history.add(row)
    return history


def in_step(last_cycle_return=100):
    """Of 100 environments that start together, one fails in each row, and the rest at 50 rows."""
    rows, episodes = [], 0
    for number in range(1, 240):
        is_time_limit, full = number % 50 == 0, last_cycle_return if number > 150 else 100
        episodes += 100 if is_time_limit else 1
        length = 500 if is_time_limit else 10 * (number % 50)
        returns = {"episode_return": full * length / 500, "episode_length": length}
        rows.append({"steps": 1000 * number, "episodes": episodes, "reward_per_step": 1, **returns})
    return rows


def test_environments_that_stay_in_step_are_not_taken_for_a_collapse():
    def names(rows):
        return [each.name for each in diagnose(history_of(rows, envs=100))]

    assert not any("collapsed_return" in names(in_step()[:end]) for end in range(10, 240, 3))
    assert "collapsed_return" in names(in_step(last_cycle_return=1))


def test_many_agents_in_one_environment_are_not_taken_for_endless_episodes():
    class Crowd(Pair):
        possible_agents = list(range(256))

        def step(self, actions):
            return self.each([0]), self.each(0.0), self.each(False), self.each(False), self.each({})

    train(Crowd, envs=1, steps=256 * 24, out="run", critic_epochs=0)
    assert rows_in("run")[-1]["parallel_episodes"] == 256
    assert "endless_episodes" not in [each.name for each in ss.diagnose("run")]


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({"serve": True}, "--(wrapper|max-episode-steps|envs|eval-every|workers|ray|tune|copies)"),
        ({"record": {"kind": "batched"}}, "--(max-episode-steps|envs|workers|ray|copies)"),
        ({"record": {"kind": "instance"}}, "--(eval-every|envs|workers|ray|tune)"),
        ({"critic": "linear", "network": "a.py:b"}, "--(critic-epochs|memory|distribution)"),
    ],
)
def test_advice_names_no_flag_that_the_run_would_refuse(settings, refused):
    def advice(settings):
        texts = []
        for returns in ([None] * 60, [1] * 60, [0] * 10 + [9] * 25 + [0] * 25):
            rows = [
                {"steps": 9000 * n, "seconds": 99 * n, "episodes": 0 if value is None else 9 * n}
                | {"episode_return": value, "reward_per_step": 0, "explained_variance": 0}
                | {"certainty": 1, "at_bounds": 1}
                for n, value in enumerate(returns, 1)
            ]
            history = history_of(rows, **dict(ss.TRPO()) | {"algo": "trpo"} | settings)
            history.spent["collecting"] = 99 * 60
            texts += [each.advice for each in diagnose(history)]
        return " ".join(texts)

    assert re.search(refused, advice({}))
    assert not re.search(refused, advice(settings))
