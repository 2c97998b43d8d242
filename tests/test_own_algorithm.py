import collections
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import surestep as ss
from tests import networks, worlds
from tests.helpers import ROOT, rows_in, stop_at, train, train_with_rows, weights

FLAGS = ["--steps", 256, "--envs", 2, "--batch-size", 128, "--workers", 1]


class HoardingLearner(ss.Learner):
    """Every update depends on every kind of state that a learner may keep."""

    def set_up(self):
        self.critics = {"main": nn.Linear(self.policy.input_size, 1).to(self.device)}
        self.temperature = torch.zeros((), requires_grad=True, device=self.device)
        trained = [*self.policy.parameters(), *self.critics["main"].parameters(), self.temperature]
        self.optimizer = torch.optim.Adam(trained, self.settings.rate)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)
        self.recent, self.random = collections.deque(maxlen=2), np.random.default_rng(0)

    def update(self, batch):
        self.recent.append(batch.rewards.mean())
        self.total = getattr(self, "total", np.zeros(1)) + sum(self.recent) + self.random.random()
        values = self.critics["main"](self.policy.standardized(batch.observations))[:, 0]
        errors = self.policy.tensor(batch.returns(0.9) - self.total) - values + torch.rand(())
        ratios = (self.policy.log_prob(batch) - self.policy.behaviour_log_prob(batch)).exp()
        loss = errors**2 - ratios * errors.detach() - self.temperature * self.policy.entropy(batch)
        self.optimizer.zero_grad()
        loss.mean().backward()
        kl = self.policy.kl(batch).max()
        self.optimizer.step()
        self.schedule.step()
        return {"ratio": ratios.mean(), "kl": kl, "steps": -1, "progress": self.progress}

    def steps_wanted(self):
        return 64 * (1 + self.updates % 2)


class Hoarding(ss.Algorithm):
    learner = HoardingLearner
    rate: float = 0.01


def algorithm_with(**methods):
    class Mine(ss.Algorithm):
        learner = type("MineLearner", (ss.Learner,), methods)

    return Mine()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"memory": "lstm"}, {"network": networks.mlp}],
    ids=lambda settings: ",".join(settings),
)
def test_a_stopped_run_goes_on_bit_for_bit_with_all_that_the_learner_keeps(settings):
    run = partial(train, worlds.Drift, Hoarding(rate=0.02), steps=576, envs=4, **settings)
    expected, network = weights(run()), settings.get("network")
    run(out="run", callback=stop_at(192), workers=1 if settings else 2)
    resumed = ss.resume("run", worlds.Drift, network=network, algo=Hoarding, workers=1, quiet=True)
    assert weights(resumed) == expected == weights(ss.Agent.load("run", network, algo=Hoarding))
    rows = rows_in("run")
    assert [row["steps"] for row in rows] == [64, 192, 256, 384, 448, 576]
    assert rows[2]["progress"] == pytest.approx(1 / 3)
    np.testing.assert_allclose([(row["ratio"], row["kl"]) for row in rows], [[1, 0]] * 6, atol=1e-5)


def test_it_sees_masks_and_works_in_a_users_loop():
    _, rows = train_with_rows(worlds.Doors(), Hoarding, steps=64)
    assert rows[0]["ratio"] == pytest.approx(1)
    agent = ss.Agent(Hoarding(), worlds.Doors.observation_space, worlds.Doors.action_space)
    updates = [agent.observe(agent.act([0]), [0], True, False) for _ in range(64)]
    assert updates[-1]["steps"] == 64
    with pytest.raises(ss.InputError, match="HoardingLearner has no critic"):
        agent.value([0])


def test_returns_are_discounted_within_segments():
    seen = []
    algo = algorithm_with(update=lambda _, batch: seen.append(batch.returns(0.5)))
    train(worlds.Steady(length=3), algo, steps=5)
    assert seen[0].tolist() == [1.75, 1.5, 1, 1.5, 1]


def test_its_settings_are_flags_and_keys_and_are_recorded(cli):
    shutil.copy(ROOT / "examples/own_algorithm.py", "mine.py")
    command = ["train", "CartPole-v1", "--algo", "mine.py:Reinforce", *FLAGS]
    assert "--entropy-weight" in cli(*command, "--help")[1]
    assert "Did you mean --entropy-weight" in cli(*command, "--entropy-wait", 1)[2]
    assert "entropy_weight must be a valid number" in cli(*command, "--entropy-weight", "x")[2]
    assert (
        "max_kl is a setting of trpo, npg, soft-trpo and acer, and not of reinforce"
        in cli(*command, "--max-kl", 1)[2]
    )
    for _ in range(2):
        assert cli(*command, "--entropy_weight", 0.5, "--out", "run", "--resume")[0] == 0
    assert "entropy_weight = 0.5" in cli("train", "--config", "run/settings.toml", "--dry-run")[1]
    assert ss.Agent.load("run", algo="mine.py:Reinforce").algorithm.learning_rate == 0.002

    status, _, error = cli("eval", "run/agent.zip")
    assert (status, "an algorithm of its own, 'Reinforce'" in error) == (2, True)
    Path("mine.py").rename("moved.py")
    assert cli("eval", "run/agent.zip", "--algo", "moved.py:Reinforce")[0] == 0
    assert cli("resume", "run", "--steps", 512, "--algo", "moved.py:Reinforce")[0] == 0
    assert cli("eval", "run")[0] == 0


def test_a_missing_or_other_algorithm_is_named():
    train("CartPole-v1", Hoarding, steps=64, out="own")
    train("CartPole-v1", "ppo", steps=64, out="ppo")
    for call, words in (
        (partial(ss.resume, "own"), r"algo came from Python \(Hoarding\).*Pass algo again"),
        (partial(ss.evaluate, "own"), "Pass algo again"),
        (partial(ss.Agent.load, "own"), "algorithm of its own, 'Hoarding'"),
        (partial(ss.Agent.load, "own", algo="trpo"), "algorithm is 'Hoarding', not TRPO"),
        (partial(ss.Agent.load, "ppo", algo=Hoarding), "algorithm is 'ppo', not Hoarding"),
        (partial(ss.resume, "ppo", algo="trpo"), "algo = 'ppo', not 'trpo'"),
        (partial(ss.resume, "own", algo=Hoarding(rate=1)), "rate = 0.01, not 1"),
        (partial(train, "CartPole-v1", ss.Algorithm), "that names its `learner`"),
        (partial(train, "CartPole-v1", HoardingLearner), "that names its `learner`"),
        (partial(train, "CartPole-v1", algorithm_with()), "MineLearner must define update"),
    ):
        with pytest.raises(ss.InputError, match=words):
            call()
    assert len(ss.evaluate("own", algo=Hoarding).returns) == 10


def test_an_update_that_makes_nan_stops_the_run_and_is_not_saved():
    def spoil(self, batch):
        self.policy.parameters()[-1].data *= np.nan if self.updates else 1

    algo = algorithm_with(update=spoil)
    with pytest.raises(ss.SurestepError, match="Update 2 of MineLearner made the policy's weights"):
        train("CartPole-v1", algo, batch_size=16, out="run", checkpoint_every=1e-9)
    assert ss.Agent.load("run", algo=algo).steps == 16


def test_an_attribute_that_cannot_be_saved_gets_one_notice(caplog):
    algo = algorithm_with(
        set_up=lambda self: setattr(self, "box", object()), update=lambda *_: None
    )
    train("CartPole-v1", algo, steps=16, out="run")
    assert caplog.text.count("MineLearner.box is not saved") == 1


@pytest.mark.parametrize("name", ["values", "updates", "policy"])
@pytest.mark.parametrize("method", ["set_up", "update"])
def test_a_name_that_the_base_class_uses_is_refused(name, method):
    methods = {"update": lambda *_: None, method: lambda self, *_: setattr(self, name, 77)}
    with pytest.raises(ss.InputError, match=f"sets self.{name},"):
        train(worlds.Steady, algorithm_with(**methods), steps=32)


def test_a_minibatch_has_the_segments_and_the_policy_of_its_rows():
    seen = []

    def update(self, batch):
        rows = [8, 9, 10, 11, 3]  # episodes last 10 steps, and the observation counts them
        part = batch[torch.tensor(rows)]
        torch.testing.assert_close(self.policy.log_prob(part), self.policy.log_prob(batch)[rows])
        seen.extend([part, batch, self.policy.shaped(part.observations)])

    env = worlds.Steady(terminates=True, counter=True)
    train(env, algorithm_with(update=update), steps=32, memory="gru")
    part, batch, shaped = seen
    assert part.lengths.tolist() == [2, 2, 1]
    assert part.terminated.tolist() == [True, False, False]
    assert part.starts_episode.tolist() == [False, True, False]
    np.testing.assert_array_equal(part.last_observations[1:], batch.observations[[12, 4]])
    assert shaped.shape == (5, 11)


def test_a_learner_can_take_trust_region_steps():
    def update(self, batch):
        returns = batch.returns(0.9)
        step = self.trust_region_step(batch, returns - returns.mean(), ss.maths.TrustRegion(0.02))
        return {"kl": step.kl, "measured": self.policy.kl(batch).mean()}

    _, rows = train_with_rows("CartPole-v1", algorithm_with(update=update), steps=4096)
    assert all(0.005 < row["measured"] <= 0.0201 for row in rows)
