"""The critic's targets, and the gradients of Soft TRPO and SAC, against independent references."""

import itertools
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, flatten
from torch import distributions

import surestep as ss
from surestep.algorithms.off_policy.soft import soft_trpo
from surestep.algorithms.off_policy.soft.critic import CRITICS
from surestep.algorithms.off_policy.soft.objective import LinearizedObjective, States
from surestep.maths.arrays import to_numpy
from surestep.maths.categorical_values import probabilities_and_means, project
from surestep.nets.exploration import HeldNoise
from surestep.nets.numpy.layer_norm import UnitLengthAdam
from surestep.nets.torch.distributions import torch_distribution
from tests import worlds
from tests.helpers import SOFT, TINY, random_rows, train, train_with_rows, weights

ATOMS = np.linspace(-5, 5, 51)
SMALL = {**TINY, "critic_hidden": (24, 16), "hidden": (12, 12), "warmup_steps": 64}
ACTIONS = {
    "box": Box(-2, 3, (3,)),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "discrete": Discrete(4, start=2),
    "several discrete": MultiDiscrete([3, 2, 4]),
    "mixed": Dict(gear=Discrete(3), lights=MultiBinary(1), pedal=Box(0, 1, (2,))),
}
EITHER_ARRAY = pytest.mark.parametrize("array", [np.asarray, torch.tensor], ids=["numpy", "torch"])


def brute_force_projection(probabilities, reward, discount):
    result = np.zeros(51)
    for atom, mass in zip(ATOMS, probabilities, strict=True):
        value = min(max(reward + discount * atom, -5), 5)
        below = max(index for index in range(50) if ATOMS[index] <= value)
        result[below] += mass * (ATOMS[below + 1] - value) / 0.2
        result[below + 1] += mass * (value - ATOMS[below]) / 0.2
    return result


@EITHER_ARRAY
def test_the_categorical_target_is_the_brute_force_projection(array):
    cases = list(itertools.product([0, 0.2, -0.37, 4.9, -5, 5, 80, -1e9], [0, 0.5, 0.970299, 1]))
    rewards, discounts = np.array(cases, np.float32).T.copy()
    probabilities = np.random.default_rng(0).dirichlet([0.3] * 51, len(cases)).astype(np.float32)
    expected = list(map(brute_force_projection, probabilities, rewards, discounts))
    result = project(*map(array, (probabilities, rewards, discounts)))
    assert to_numpy(result) == pytest.approx(np.array(expected), abs=1e-5)


def test_a_target_that_is_not_finite_stays_so_and_writes_nowhere_else():
    even = np.full((3, 51), 1 / 51, np.float32)
    result = project(even, np.float32([np.nan, 0, np.inf]), np.float32([1, 1, 1]))
    assert np.isnan(result[[0, 2]]).all()
    assert result[1] == pytest.approx(even[1], abs=1e-6)


def test_the_compiled_softmax_is_torchs():
    logits = random_rows(7, 2, 51) * np.float32([1, 100])[:, None]
    probabilities, means = probabilities_and_means(logits)
    expected = torch.tensor(logits).double().softmax(2).numpy()
    assert probabilities == pytest.approx(expected, abs=1e-6)
    assert means == pytest.approx(expected @ ATOMS, abs=1e-5)


def twins(actions, algo="soft-trpo", **settings):
    """Two learners with the same weights and data: on the fast path, and in plain torch."""
    space = ACTIONS[actions]
    env = worlds.Bandit(space, lambda seen, a: np.sin(3 * flatten(space, a)).sum() * seen[0])
    agent = train(env, algo, steps=300, **SMALL | {"learning_rate": 1e-2, **settings})
    archive = agent.to_archive(replay=True)
    archive.write(path := Path("fast.zip"))
    replace(archive, metadata=archive.metadata | {"fast": False}).write(path.with_stem("plain"))
    return ss.Agent.load("fast.zip").learner, ss.Agent.load("plain.zip").learner


def parts_of(learner, rows=40, penalty=0.0):
    rng = np.random.default_rng(5)
    sample = learner.replay.read(learner.replay.draw(rng, rows))
    states = States(sample, learner.policy.distribution.noise(rng, rows))
    halves = map(states.part, learner.networks.parts(rows))
    return [LinearizedObjective(learner.critic, learner.temperature, x, penalty) for x in halves]


def assert_close(fast, plain):
    fast, plain = to_numpy(fast), to_numpy(plain)
    assert abs(plain).max() > 1e-5
    assert fast == pytest.approx(plain, abs=2e-4 * float(abs(plain).max()))


@pytest.mark.parametrize(
    ("actions", "activation", "takes_lower"),
    [*((x, "relu", True) for x in ACTIONS), ("box", "tanh", True), ("mixed", "softsign", False)],
)
def test_the_fast_path_equals_autograd(actions, activation, takes_lower):
    fast, plain = twins(actions, activation=activation)
    fast.critic.takes_lower = plain.critic.takes_lower = takes_lower
    assert isinstance(plain.networks["critic"].get_weights(), torch.Tensor)
    ours, theirs = (
        x.minibatches(np.arange(32), np.random.default_rng(1))[0] for x in (fast, plain)
    )
    assert_close(ours.targets, theirs.targets)
    for name in CRITICS:
        assert_close(
            fast.critic.gradient(name, *ours[:3]), plain.critic.gradient(name, *theirs[:3])
        )

    ours, theirs = (soft_trpo.SoftSurrogate(x.networks, parts_of(x), 9.0) for x in (fast, plain))
    assert_close(gradient := ours.gradient(), theirs.gradient())
    product = theirs.fisher_product(torch.tensor(gradient))
    assert_close(ours.fisher_product(gradient), product)
    moved = fast.policy.network.get_weights() + 0.1 * gradient / np.linalg.norm(gradient)
    assert ours.measure(moved) == pytest.approx(theirs.measure(torch.tensor(moved)), rel=5e-3)


@pytest.mark.parametrize("actions", ACTIONS)
def test_the_behaviour_penalty_has_autograds_gradient(actions):
    def pull(learner):
        free, held = (
            soft_trpo.SoftSurrogate(learner.networks, parts_of(learner, penalty=x), 9.0).gradient()
            for x in (0.0, 1.0)
        )
        return held - free

    assert_close(*map(pull, twins(actions)))


@pytest.mark.parametrize(("std", "hidden"), [("learned", (9, 40, 5)), ("fixed", (7,)), (None, ())])
def test_a_policy_of_any_depth_and_std_has_autograds_derivatives(std, hidden):
    fast, plain = (x.policy for x in twins("box", std=std, hidden=hidden))
    rows, states = random_rows(11, fast.view.whole_size), np.zeros((11, 0), np.float32)
    ours, theirs = (x.network.linearize(x.inputs_of(rows, states)) for x in (fast, plain))
    assert_close(ours.outputs, theirs.outputs)
    for product, given in (
        ("vjp", random_rows(11, 6)),
        ("jvp", random_rows(len(fast.network.flat))),
    ):
        assert_close(getattr(ours, product)(given), getattr(theirs, product)(torch.tensor(given)))
    with pytest.raises(ValueError, match="does not fit"):
        ours.vjp(random_rows(12, 6))


def test_adam_keeps_each_hidden_unit_at_length_1_on_both_paths():
    fast, plain = twins("box")
    for learner in (fast, plain):
        learner.take_steps(8)
        state = learner.networks["critic"].state_dict()
        for layer in (0, 1):
            assert np.linalg.norm(state[f"layers.{layer}.weight"], axis=1) == pytest.approx(1, 1e-5)
    assert_close(*(each.networks["critic"].get_weights() for each in (fast, plain)))


@pytest.mark.parametrize("ratio_clip", [0, 0.03])
def test_sacs_gradient_is_that_of_the_papers_loss(ratio_clip):
    fast, plain = twins("box", "sac", ratio_clip=ratio_clip, policy_learning_rate=1e-2, gamma=0.9)
    (part,), alpha = parts_of(plain), plain.temperature.values[1]
    noise = np.random.default_rng(5)
    plain.replay.draw(noise, 40)
    noise = torch.tensor(plain.policy.distribution.noise(noise, 40))

    mean, log_std = plain.networks.outputs("policy", part.inputs).chunk(2, 1)
    policy, drawn = distributions.Normal(mean, log_std.exp()), mean + log_std.exp() * noise
    squashed = distributions.TanhTransform().log_abs_det_jacobian(drawn, drawn.tanh())
    inputs = plain.critic.inputs(part.inputs, None, drawn.tanh())
    atoms = torch.linspace(-5, 5, 51)
    q = sum(plain.networks.outputs(x, inputs).softmax(1) @ atoms for x in CRITICS) / 2
    losses = alpha * (policy.log_prob(drawn) - squashed).sum(1) - q
    if ratio_clip:
        old_mean, old_log_std = torch.tensor(part.sample.behaviour).chunk(2, 1)
        behaviour = distributions.Normal(old_mean, old_log_std.exp())
        played = torch.tensor(part.sample.actions)
        ratios = plain.refer.rules.ratios(policy.log_prob(played), behaviour.log_prob(played))
        assert 0 < plain.refer.rules.near(ratios).sum() < 40
        losses = plain.refer.rules.loss(
            10 * losses, distributions.kl_divergence(behaviour, policy), ratios
        )
    expected = plain.networks["policy"].gradient_of(losses.mean())
    assert_close(fast.policy_update.gradient(parts_of(fast)), expected)


def test_the_objective_of_one_discrete_dimension_is_the_exact_expectation():
    learner, _ = twins("discrete")
    for part in parts_of(learner):
        policy = distributions.Categorical(logits=torch.tensor(part.objective.parameters))
        inputs, atoms = part.inputs, torch.linspace(-5, 5, 51)
        logits = (
            torch.tensor(learner.networks[x].forward(inputs)).view(-1, 4, 51) for x in CRITICS
        )
        q = sum(each.softmax(2) @ atoms for each in logits) / 2
        expected = (policy.probs * q).sum(1) + learner.temperature.values[0] * policy.entropy()
        assert_close(part.objective.values(part.objective.parameters), expected)


@pytest.mark.parametrize("actions", ["box", "mixed", "masks"])
def test_no_policy_step_exceeds_its_kl_limit_by_torchs_own_formula(actions, monkeypatch):
    steps, step = [], soft_trpo.TrustRegionUpdate.step

    def policy_at(update, parts):
        policy = update._networks.policy
        outputs = np.vstack([policy.network.forward(part.inputs) for part in parts])
        if actions != "mixed":
            return [torch_distribution(torch.tensor(outputs).double(), policy.actions)]
        gear, lights, mean, log_std = torch.tensor(outputs).double().split([3, 2, 2, 2], 1)
        pedal = distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
        return [*(distributions.Categorical(logits=x) for x in (gear, lights)), pedal]

    def watched(update, parts, progress):
        before = policy_at(update, parts)
        step(update, parts, progress)
        kls = map(distributions.kl_divergence, before, policy_at(update, parts))
        steps.append((float(sum(kls).mean()), 0.05 * (1 - 0.6 * progress)))

    monkeypatch.setattr(soft_trpo.TrustRegionUpdate, "step", watched)
    mixed = worlds.Bandit(ACTIONS["mixed"], lambda seen, a: a["gear"] * seen[0] + a["pedal"][0])
    env = {"box": worlds.Drift, "mixed": mixed, "masks": worlds.Doors}[actions]
    sizes = {"policy_delay": 8, "policy_batch_size": 128, "final_kl_fraction": 0.4}
    _, rows = train_with_rows(env, "soft-trpo", steps=700, max_kl=0.05, **SMALL | sizes)
    assert len(steps) > 70
    assert all(kl <= limit * (1 + 1e-6) for kl, limit in steps)
    assert rows[-1]["kl"] == pytest.approx(max(kl for kl, _ in steps), rel=1e-4)
    assert rows[-1]["max_kl"] == pytest.approx(steps[0][1])
    assert rows[-1]["kl"] > 0.025


@pytest.mark.parametrize("algo", SOFT)
def test_the_second_core_changes_no_bit(algo, monkeypatch):
    both = train(worlds.Drift, algo, steps=300, **SMALL)
    monkeypatch.setattr("surestep.util.machine._helper_thread", lambda _: None)
    assert weights(train(worlds.Drift, algo, steps=300, **SMALL)) == weights(both)


def test_noise_is_held_for_k_steps_with_a_probability_of_1_over_k_squared():
    process, rng = HeldNoise(size=2, exponent=2.0, longest=4), np.random.default_rng(0)
    states, noise = np.zeros((500, 4), np.float32), []
    for _ in range(200):
        drawn = process.draw(rng, rng.standard_normal((500, 2), np.float32))
        now, states = process.step(drawn, states)
        noise.append(now.ravel())
    changes = np.diff(noise, axis=0).T != 0
    holds = np.concatenate([np.diff(np.flatnonzero(each)) for each in changes])
    odds = 1 / np.arange(1, 5) ** 2
    assert np.bincount(holds)[1:] / len(holds) == pytest.approx(odds / odds.sum(), abs=0.005)
    assert (np.mean(noise), np.std(noise)) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize(("terminates", "combine"), [(True, np.min), (False, np.mean)])
def test_targets_take_the_lower_critic_only_where_episodes_terminate(terminates, combine):
    learner = train(worlds.Steady(terminates=terminates), "sac", steps=80, **SMALL).learner
    inputs = learner.networks.critic_inputs(random_rows(9, 1))
    logits = torch.tensor(np.array([learner.networks[x].forward(inputs) for x in CRITICS]))
    each = logits.view(2, 9, 2, 51).softmax(3).numpy() @ ATOMS
    odds, ones = np.full((9, 2), 0.5, np.float32), np.ones(9, np.float32)
    targets = learner.critic.targets(learner.networks, inputs, odds, 0 * ones, ones)
    assert_close(targets @ ATOMS, combine(each, axis=0).mean(1))


@pytest.mark.parametrize(("least", "newest_quarter"), [(1000, 0.25), (16, (1 + np.log(4)) / 4)])
def test_newer_steps_are_drawn_more_often(least, newest_quarter):
    sizes = SMALL | {"warmup_steps": 1400, "replay_size": 1000}  # the ring wraps
    replay = train(worlds.Steady(length=100), "sac", steps=1401, **sizes).learner.replay
    rows = replay.draw_recent(np.random.default_rng(0), 50_000, least)
    steps = replay.newest_steps(replay.used)
    assert set(steps[100:]) <= set(rows) <= set(steps)
    share = np.isin(rows, steps[-len(steps) // 4 :]).mean()
    assert share == pytest.approx(newest_quarter, abs=0.03)


def test_an_episode_is_learned_from_while_it_is_under_way():
    agent = train(worlds.Steady(length=900), "sac", steps=400, **SMALL | {"replay_size": 9000})
    assert len(agent.learner.replay) > 300


class Stairs(gym.Env):
    """Shows its time, and pays it squared. The sixth step truncates."""

    observation_space, action_space = Discrete(7), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(self.time**2), False, self.time == 6, {}


def test_a_targets_mean_is_the_soft_bellman_backup_over_n_steps():
    soft = {"gamma": 0.5, "n_step": 2, "entropy_share": 0.6, "initial_temperature": 0.5}
    learner = train(Stairs, "soft-trpo", steps=72, **SMALL | soft).learner
    rows = learner.replay.newest_steps(7)
    assert learner.replay.observations[rows].argmax(1).tolist() == list(range(6))
    found = learner.minibatches(rows, np.random.default_rng(0))[0].targets @ ATOMS

    states = np.eye(7, dtype=np.float32)
    logits = learner.policy.network.forward(learner.policy.inputs_of(states, states[:, :0]))
    policy, inputs = (
        distributions.Categorical(logits=torch.tensor(logits)),
        learner.networks.critic_inputs(states),
    )
    heads = torch.tensor(np.array([learner.targets[x].forward(inputs) for x in CRITICS]))
    q = heads.view(2, 7, 3, 51).softmax(3).mean(0).numpy() @ ATOMS
    bonus = learner.temperature.values[0] * (policy.entropy().numpy() - 0.6 * np.log(3))
    values, expected = (policy.probs.numpy() * q).sum(1) + bonus, []
    for time in range(6):
        paid = [(k + 1) ** 2 / learner.return_bound.scale for k in range(time, min(time + 2, 6))]
        expected.append(np.polyval([values[time + len(paid)], *paid[::-1]], 0.5))
    assert bonus.min() > 0.1
    assert found[:3] == pytest.approx(expected[:3], abs=1e-4)
    assert found == pytest.approx(expected, abs=0.1)  # the largest are clipped at the last atom


def test_under_refer_the_critics_get_no_target_for_a_far_step():
    learner, _ = twins("box", "sac", ratio_clip=0.03, policy_learning_rate=1e-2)
    rows = learner.replay.newest_steps(learner.settings.batch_size)
    sample = learner.replay.read(rows)
    now, then = (
        distributions.Normal(x[:, :3], x[:, 3:].exp()).log_prob(torch.tensor(sample.actions)).sum(1)
        for x in map(
            torch.tensor,
            (learner.policy.network.forward(learner.policy.inputs(sample)), sample.behaviour),
        )
    )
    is_near = learner.refer.rules.near((now - then).exp()).numpy()
    assert 0 < is_near.sum() < len(rows)
    targets = learner.minibatches(rows, np.random.default_rng(0))[0].targets
    assert targets.sum(1) == pytest.approx(1.0 * is_near, abs=1e-5)


def test_minibatches_prefer_recent_steps_unless_recent_steps_covers_the_buffer():
    # With a window that is uniform over the buffer, a step's age is a product of two uniforms.
    for recent_steps, mean_age in ((16, 1 / 4), (10**6, 1 / 2)):
        settings = SMALL | {"warmup_steps": 400, "recent_steps": recent_steps}
        learner = train(worlds.Drift, "sac", steps=400, **settings).learner
        rows = learner._draw(np.random.default_rng(0), 5000)
        assert 1 - rows.mean() / learner.replay.used == pytest.approx(mean_age, abs=0.02)


def test_the_critics_learning_rate_falls_over_the_run(monkeypatch):
    rates, step = [], UnitLengthAdam.step
    monkeypatch.setattr(UnitLengthAdam, "step", lambda *x: (rates.append(x[2]), step(*x)))
    settings = {"learning_rate": 0.01, "final_learning_rate_fraction": 0.2, "chunk_steps": 8}
    train(worlds.Drift, "soft-trpo", steps=640, **SMALL | settings)
    assert [rates[0], rates[-1]] == pytest.approx([0.0092, 0.002], abs=3e-4)
