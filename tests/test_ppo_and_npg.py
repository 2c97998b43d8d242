import numpy as np
import pytest
import torch

import surestep as ss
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
    train_with_rows,
    weights,
)
from tests.test_distributions import torch_kl, torch_log_prob, torch_parts
from tests.test_update import EACH_ENV, PATHS, reference_outputs


@PATHS
@EACH_ENV
def test_a_ppo_update_is_torch_adam_on_the_clipped_loss(env, fast):
    settings = {"epochs": 12, "learning_rate": 0.02, "entropy_bonus": 0.1, "max_gradient_norm": 0.3}
    with sampler_for(env) as sampler:
        agent = agent_for(sampler, fast, ss.PPO, hidden=(5,), clip_range=0.1, **settings)
        batch = collect(sampler, agent, 16).batch
    policy, family, advantages = (
        agent.learner.policy,
        agent.learner.policy.distribution,
        random_rows(64),
    )
    state, inputs = policy.network.state_dict(), torch.tensor(batch.observations).double()
    flat = torch.tensor(to_numpy(policy.network.get_weights())).double().requires_grad_()
    actions, old, gains = (
        torch.tensor(x).double() for x in (batch.actions, batch.behaviour, advantages)
    )
    adam = torch.optim.Adam([flat], 0.02)

    def outputs_and_ratios():
        new = reference_outputs(state, flat, inputs)
        return new, (
            torch_log_prob(family, new, actions) - torch_log_prob(family, old, actions)
        ).exp()

    for _ in range(12):
        new, ratios = outputs_and_ratios()
        entropy = sum(part.entropy() for part in torch_parts(family, new))
        adam.zero_grad()
        (
            -torch.min(ratios * gains, ratios.clamp(0.9, 1.1) * gains) - 0.1 * entropy
        ).mean().backward()
        torch.nn.utils.clip_grad_norm_([flat], 0.3)
        adam.step()
    metrics = agent.learner.improve_policy(batch, advantages)
    np.testing.assert_allclose(policy.network.get_weights(), flat.detach(), atol=1e-4)
    new, ratios = outputs_and_ratios()
    assert metrics["kl"] == pytest.approx(torch_kl(family, old, new).mean().item(), rel=1e-3)
    assert 0 < metrics["clip_fraction"] == ((ratios - 1).abs() > 0.1).double().mean()


def test_npg_takes_the_full_step_that_trpo_has_to_shrink():
    moves = {}
    for algo in (ss.NPG, ss.TRPO):
        with sampler_for(worlds.Drift) as sampler:
            agent = agent_for(sampler, algo=algo, max_kl=3, damping=1e-3)
            start = agent.learner.policy.network.get_weights()
            row = agent.learn(collect(sampler, agent, 64).batch)
        moves[algo] = row, agent.learner.policy.network.get_weights() - start
    (npg, full), (trpo, shrunk) = moves.values()
    assert trpo["backtracks"] > 0 == npg["backtracks"]
    assert npg["kl"] != trpo["kl"] <= 3
    np.testing.assert_allclose(shrunk, 0.8 ** trpo["backtracks"] * full, atol=1e-6)


@pytest.mark.parametrize(("algo", "summary"), [("npg", np.median), ("ppo", min)])
@pytest.mark.slow
def test_the_defaults_solve_cartpole(algo, summary):
    """NPG does not check its steps, so one of its seeds may lose the pole again."""
    agents = [train("CartPole-v1", algo, steps=100_000, seed=seed) for seed in range(5)]
    assert summary([ss.evaluate(agent).mean for agent in agents]) >= 475


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["npg", "ppo"])
def test_workers_and_resuming_change_no_bit(algo):
    whole, rows = train_with_rows("Pendulum-v1", algo, steps=1024, **SMALL)
    train("Pendulum-v1", algo, steps=1024, out="run", callback=stop_at(512), workers=2, **SMALL)
    assert weights(ss.resume("run", quiet=True)) == weights(whole)
    assert all(row["kl"] > 0 for row in rows)
