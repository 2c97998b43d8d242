"""`ss.ReplayBuffer` and `ss.TargetNetwork`, in a user's own learner."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import surestep as ss
from tests import worlds
from tests.helpers import stop_at, train, weights


class FittedValuesLearner(ss.Learner):
    """Fits V to r + gamma V'(s'), and leaves the policy alone."""

    def set_up(self):
        self.replay_buffer = ss.ReplayBuffer(self.policy, size=200)
        self.critic = nn.Linear(self.policy.input_size, 1)
        self.target_network = ss.TargetNetwork(self.critic)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), 0.05)
        self.rng = np.random.default_rng(self.seed)

    def update(self, batch):
        self.replay_buffer.add(batch)
        policy = self.policy
        for _ in range(10 if len(self.replay_buffer) else 0):
            sample = self.replay_buffer.sample(32, self.rng)
            following = self.target_network(policy.standardized(sample.last_observations))[:, 0]
            targets = (
                policy.tensor(sample.rewards) + 0.5 * policy.tensor(~sample.terminated) * following
            )
            errors = self.critic(policy.standardized(sample.observations))[:, 0] - targets
            self.optimizer.zero_grad()
            errors.square().mean().backward()
            self.optimizer.step()
            self.target_network.update(0.2)
        return {"stored": len(self.replay_buffer)}

    def values(self, observations, states):
        return self.critic(self.policy.standardized(observations))[:, 0].detach().numpy()


class FittedValues(ss.Algorithm):
    learner = FittedValuesLearner
    batch_size: int = 20


def counting(terminates):
    return partial(worlds.Steady, length=3, counter=True, terminates=terminates)


def test_values_learned_from_the_buffer_are_the_discounted_sums():
    agent = train(counting(terminates=True), FittedValues, envs=2, steps=800)
    assert [agent.value(time) for time in range(3)] == pytest.approx([1.75, 1.5, 1], abs=0.01)


@pytest.mark.parametrize("terminates", [True, False])
def test_a_sample_is_a_batch_of_whole_transitions(terminates):
    learner = train(counting(terminates), FittedValues, envs=2, steps=400).learner
    sample = learner.replay_buffer.sample(300, np.random.default_rng(0))
    times, following = sample.observations.argmax(1), sample.last_observations.argmax(1)
    assert set(times) == {0, 1, 2}
    assert (sample.terminated == ((times == 2) & terminates)).all()
    assert (following == times + 1)[~sample.terminated].all()
    assert (sample.starts_episode == (times == 0)).all()
    assert len(learner.replay_buffer) == (198 if terminates else 150)  # a truncation takes a row
    # The policy has not moved, so it is still the behaviour.
    assert torch.allclose(
        learner.policy.log_prob(sample), learner.policy.behaviour_log_prob(sample)
    )


def test_a_run_resumes_exactly_and_only_checkpoints_hold_the_buffer():
    settings = {"envs": 2, "steps": 400}
    whole = train(worlds.Drift, FittedValues, **settings)
    stopped = train(worlds.Drift, FittedValues, out="run", callback=stop_at(260), **settings)
    stopped.save("with.zip", replay=True)
    assert len(ss.Agent.load("run", algo=FittedValues).learner.replay_buffer) == 0
    stored = len(ss.Agent.load("with.zip", algo=FittedValues).learner.replay_buffer)
    assert stored == len(stopped.learner.replay_buffer) > 0
    assert weights(ss.resume("run", worlds.Drift, algo=FittedValues, quiet=True)) == weights(whole)


def test_a_target_network_moves_by_tau_and_takes_no_gradient():
    source = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    target, before = ss.TargetNetwork(source), source[0].bias.item()
    with torch.no_grad():
        source[0].bias += 4
        source[1].running_mean += 2
    target.update(0.25)
    assert target.module[0].bias.item() == pytest.approx(before + 1)
    assert target.module[1].running_mean.item() == 2
    assert not target(torch.ones(1, 1)).requires_grad


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: ss.ReplayBuffer(1000, 1000), "policy must be a learner's self.policy"),
        (lambda x: ss.ReplayBuffer(x.policy, 0.5), "size must be a whole number"),
        (lambda x: ss.ReplayBuffer(x.policy, 1e15), "Lower replay_size"),
        (lambda x: x.replay_buffer.sample(4, x.rng), "no finished episode yet"),
        (lambda x: x.replay_buffer.sample(4, 0), "rng must be a numpy.random.Generator"),
        (lambda x: x.replay_buffer.add((1, 2)), "add takes the Batch"),
        (lambda x: ss.TargetNetwork(x.policy), "follows a torch.nn.Module"),
        (lambda x: x.target_network.update(100), "tau must be a number from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(use, words):
    spaces = worlds.Drift.observation_space, worlds.Drift.action_space
    with pytest.raises(ss.InputError, match=words):
        use(ss.Agent(FittedValues(), *spaces).learner)


def with_learner(**members):
    learner = type("Changed", (FittedValuesLearner,), members)
    return type("FittedValues", (FittedValues,), {"learner": learner, "__module__": __name__})


def test_a_buffer_that_could_not_be_resumed_is_refused_at_once():
    def update(self, batch):
        self.late = ss.ReplayBuffer(self.policy, 100)

    with pytest.raises(ss.InputError, match=r"replay buffer late in update\(\)"):
        train(worlds.Drift, with_learner(update=update), envs=2, steps=20)


def test_a_changed_size_is_named():
    def set_up(self):
        FittedValuesLearner.set_up(self)
        self.replay_buffer = ss.ReplayBuffer(self.policy, size=300)

    train(worlds.Drift, FittedValues, envs=2, steps=20).save("agent.zip", replay=True)
    with pytest.raises(ss.InputError, match=r"size 200, but set_up\(\) makes one of 300"):
        ss.Agent.load("agent.zip", algo=with_learner(set_up=set_up))


def test_a_learner_may_also_be_a_torch_module_and_override_learn():
    class Both(ss.Learner, nn.Module):
        steps_before_learning = 5

        def set_up(self):
            nn.Module.__init__(self)
            self.critic = nn.Linear(1, 1)

        def update(self, batch):
            return {"tensors": len(list(self.parameters()))}

        def learn(self, batch):
            return super().learn(batch) | {"rate": self.scheduled(2.0, 1.0)}

    class Algo(ss.Algorithm):
        learner = Both

    rows = []
    ss.train(worlds.Drift, Algo, envs=2, steps=20, callback=lambda row, _: rows.append(row))
    assert (rows[0]["tensors"], rows[0]["rate"]) == (2, 2.0)
