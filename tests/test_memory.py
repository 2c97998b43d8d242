from functools import partial

import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence

import surestep as ss
from surestep.algorithms.on_policy.trpo import PolicySurrogate
from surestep.data.batch import Ending
from surestep.maths.arrays import to_numpy
from tests import worlds
from tests.helpers import (
    SMALL,
    agent_for,
    collect,
    random_rows,
    sampler_for,
    stop_at,
    train,
    weights,
)
from tests.test_distributions import torch_kl

KINDS = pytest.mark.parametrize("memory", ["gru", "lstm"])


@pytest.mark.parametrize(("algo", "memory"), [("trpo", "gru"), ("trpo", "lstm"), ("ppo", "gru")])
@pytest.mark.slow
def test_a_cue_is_remembered_for_ten_steps(algo, memory):
    # The batch's edge falls inside episodes.
    agent = train(worlds.Cue, algo, steps=16_000, batch_size=800, memory=memory)
    assert ss.evaluate(agent, episodes=100).mean == 1


@pytest.mark.slow
def test_without_memory_the_cue_task_stays_at_chance():
    agent = train(worlds.Cue, steps=48_000, batch_size=800)
    assert ss.evaluate(agent, episodes=400).mean == pytest.approx(0.5, abs=0.08)


def reference_states(agent, observations, first=None):
    """After each step of one episode, by torch's whole-sequence layer."""
    state = {
        name: torch.tensor(each) for name, each in agent.learner.policy.network.state_dict().items()
    }
    is_gru, size = agent.algorithm.memory == "gru", agent.algorithm.memory_size
    layer = (torch.nn.GRU if is_gru else torch.nn.LSTM)(observations.shape[1], size)
    cell = {f"{name.split('.')[-1]}_l0": each for name, each in state.items() if "cell" in name}
    layer.load_state_dict(cell)
    return layer(torch.tensor(observations))[0].detach().numpy()


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("workers", [1, 2])
def test_states_run_through_each_episode_across_batch_edges(memory, workers):
    with sampler_for(worlds.Drift, workers=workers) as sampler:
        agent = agent_for(sampler, memory=memory, hidden=(), normalize_observations=False)
        batches = [collect(sampler, agent, 17).batch for _ in range(4)]
    so_far, endings = {}, set()
    for batch in batches:
        for segment, (first, last) in enumerate(
            zip(batch.first_rows, batch.last_rows, strict=True)
        ):
            earlier = so_far.pop(batch.streams[segment], np.zeros((0, 3), np.float32))
            episode = np.vstack([earlier, batch.observations[first : last + 1]])
            expected = np.vstack([np.zeros(64), reference_states(agent, episode)])[len(earlier) :]
            found = np.vstack([batch.states[first : last + 1], batch.last_states[segment]])
            np.testing.assert_allclose(found[:, :64], expected, atol=1e-5)
            endings.add(batch.endings[segment])
            if batch.endings[segment] == Ending.CUT:
                so_far[batch.streams[segment]] = episode
    assert endings == set(Ending)


@KINDS
def test_the_ratio_is_one_on_any_rows_of_a_later_batch(memory):
    with sampler_for(worlds.Drift) as sampler:
        agent = agent_for(sampler, memory=memory, max_kl=0.5)
        assert agent.learn(collect(sampler, agent, 37).batch)["accepted"]
        batch = collect(sampler, agent, 150).batch
    policy = agent.learner.policy
    inputs = policy.inputs(batch)
    order = inputs.shuffled(np.random.default_rng(0))
    assert sorted(order) == list(range(600)) != order.tolist()
    for rows in (slice(None), slice(5, 77), order, order[3:90]):
        np.testing.assert_allclose(
            policy.network.forward(inputs[rows]), batch.behaviour[rows], atol=1e-5
        )


@KINDS
def test_the_fisher_product_through_time_equals_finite_differences_of_the_kl(memory):
    with sampler_for(worlds.Drift, envs=2) as sampler:
        agent = agent_for(sampler, memory=memory, memory_size=3, hidden=())
        batch = collect(sampler, agent, 45).batch
    policy, network = agent.learner.policy, agent.learner.policy.network
    start = torch.tensor(0.5 * random_rows(len(network.get_weights())))
    network.set_weights(start)
    inputs = policy.inputs(batch)
    surrogate, old = PolicySurrogate(policy, inputs, batch, np.ones(90)), network.forward(inputs)
    for seed in range(3):
        direction = torch.tensor(random_rows(len(start), seed=seed + 1))
        kls = [
            torch_kl(
                policy.distribution, old.double(), network.forward(inputs, start + step).double()
            )
            for step in (1e-3 * direction, -1e-3 * direction)
        ]
        curvature = direction @ surrogate.fisher_product(direction)
        assert curvature.item() == pytest.approx(sum(kls).mean().item() / 1e-6, rel=2e-3)


@KINDS
def test_the_limit_holds_for_whole_episodes_replayed_by_the_new_policy(memory):
    with sampler_for(worlds.Cue) as sampler:
        agent = agent_for(sampler, memory=memory, normalize_observations=False, max_kl=0.05)
        batch = collect(sampler, agent, 44).batch
    episodes = batch.observations.reshape(16, 11, 2)
    before, bits = list(map(agent.distribution, episodes)), weights(agent)
    metrics = agent.learn(batch)
    kl = torch.cat(list(map(kl_divergence, before, map(agent.distribution, episodes)))).mean()
    assert 0.01 < kl.item() == pytest.approx(metrics["kl"], rel=1e-3)
    assert kl <= 0.05
    assert weights(agent)["policy/memory.cell.weight_hh"] != bits["policy/memory.cell.weight_hh"]


@pytest.mark.slow
@KINDS
def test_workers_and_resuming_change_no_bit(memory):
    run = partial(train, worlds.Drift, steps=1100, memory=memory, **{**SMALL, "envs": 11})
    whole = run()
    run(out="run", callback=stop_at(500), workers=2)
    assert weights(ss.resume("run", worlds.Drift, workers=1, quiet=True)) == weights(whole)


@pytest.mark.slow
@KINDS
def test_predict_carries_a_state_for_each_stream_until_it_is_reset(memory):
    agent, episode = train(worlds.Drift, steps=512, memory=memory, **SMALL), random_rows(6, 3)
    expected = to_numpy(agent.distribution(episode).mean)
    assert abs(expected[5] - to_numpy(agent.distribution(episode[5:]).mean)).max() > 1e-3
    for step, observation in enumerate(episode):
        agent.predict(-observation, stream="other")
        agent.reset("third")
        np.testing.assert_allclose(agent.predict(observation), expected[step], atol=1e-5)
    carried = agent.value(episode[0])
    for reset in (partial(agent.reset, 0), agent.reset):
        reset()
        assert agent.value(episode[0]) != carried
        np.testing.assert_allclose(agent.predict(episode[0]), expected[0], atol=1e-5)
