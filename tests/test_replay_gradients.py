"""Each learner's fast gradient, against autograd of its own loss and of a float64 reference."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.distributions import Categorical, Independent, Normal, kl_divergence
from torch.nn import functional

import surestep as ss
from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.racer import gaussian_advantage
from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import to_numpy
from tests import worlds
from tests.helpers import REPLAY, TINY, random_rows, train

ROWS, BETA, C_MAX = 40, 0.7, 5.0
BOX = Box(-1, 1, (3,))


class Reference:
    """Rows of the weights' state, as a plain float64 MLP."""

    def __init__(self, network, activation):
        self.activation = getattr(functional, activation)
        self.weights = {
            name: torch.tensor(array, dtype=torch.float64, requires_grad=True)
            for name, array in network.state_dict().items()
        }

    def __call__(self, values, frozen=False):
        """The outputs, and the first hidden layer."""
        _, *tensors = (each.detach() if frozen else each for each in self.weights.values())
        *hidden, last = zip(tensors[::2], tensors[1::2], strict=True)
        layers = [values := self.activation(functional.linear(values, *layer)) for layer in hidden]
        return functional.linear(values, *last), layers[0]

    def gradient(self, loss):
        tensors = list(self.weights.values())
        found = torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True)
        return torch.cat([each.ravel() for each in found]).numpy()


class Case:
    def __init__(self, algo, space, fast, **settings):
        algorithm = getattr(ss, algo.upper())(hidden=(8, 8), initial_std=0.5, **settings)
        agent = ss.Agent(algorithm, Box(-1, 1, (4,)), space, fast=fast)
        self.settings, self.learner = agent.algorithm, agent.learner
        self.twin = ss.Agent(algorithm, Box(-1, 1, (4,)), space, fast=False).learner
        self.learner.refer.rules.beta = self.twin.refer.rules.beta = BETA
        for name, network in self.learner.networks.items():
            shaken = to_numpy(network.get_weights())
            shaken[3:] += 0.15 * random_rows(len(shaken) - 3)
            network.set_weights(network.array(shaken))
            self.twin.networks[name].load_state_dict(network.state_dict())
        networks = self.learner.networks.items()
        self.nets = {name: Reference(each, algorithm.activation) for name, each in networks}
        family, stream = self.learner.policy.distribution, np.random.default_rng(1)
        spread = 1.5 if space == Discrete(3) else 0.3
        behaviour = spread * random_rows(ROWS, family.parameter_size, seed=2)
        if space != Discrete(3):
            behaviour[:, -3:] -= 0.7
        actions = family.sample(behaviour, family.noise(stream, ROWS)).astype(np.float32)
        self.steps = ReplaySample(
            random_rows(ROWS, 4, seed=3), np.zeros((ROWS, 0)), actions, behaviour
        )
        self.seen, _, self.actions, self.behaviour = (
            torch.tensor(each, dtype=torch.float64) for each in self.steps[:4]
        )
        self.targets = torch.tensor(random_rows(ROWS, seed=4))

    def found(self, steps=None, targets=None):
        targets = self.learner.array((self.targets if targets is None else targets).numpy())
        gradients, _ = self.learner.gradients(steps or self.steps, targets)
        return {name: to_numpy(each) for name, each in gradients.items()}

    def compare(self, logits, means, log_stds):
        """log pi(a), the ratio, the near mask and the KL."""
        pairs = []
        if logits is not None:
            old = Categorical(logits=self.behaviour[:, :3])
            pairs.append((old, Categorical(logits=logits), self.actions[:, 0]))
        if means is not None:
            old = Normal(self.behaviour[:, -6:-3], self.behaviour[:, -3:].exp())
            new = Normal(means, log_stds.exp())
            pairs.append((Independent(old, 1), Independent(new, 1), self.actions[:, -3:]))
        log_prob = sum(new.log_prob(action) for _, new, action in pairs)
        ratios = (log_prob - sum(old.log_prob(action) for old, _, action in pairs)).detach().exp()
        order = -1 if self.settings.kl_direction == "reverse" else 1
        near = (ratios > 1 / C_MAX) & (ratios < C_MAX)
        assert 0 < near.sum() < ROWS
        return log_prob, ratios, near, sum(kl_divergence(*pair[:2][::order]) for pair in pairs)

    def check(self, loss):
        of_own_loss = self.twin.networks.gradients_of(
            lambda: self.twin.loss(self.steps, self.targets)
        )
        for name, gradient in self.found().items():
            assert gradient == pytest.approx(to_numpy(of_own_loss[name]), abs=2e-5), name
            assert gradient == pytest.approx(self.nets[name].gradient(loss), abs=2e-5), name


PATHS = pytest.mark.parametrize("fast", [True, False])


@PATHS
@pytest.mark.parametrize("algo", ["vracer", "racer"])
@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (BOX, {}),
        (BOX, {"kl_direction": "reverse", "activation": "softsign"}),
        (BOX, {"std": "state_dependent", "activation": "relu"}),
        (Discrete(3), {}),
        (Dict(gear=Discrete(3), steer=BOX), {"kl_direction": "reverse"}),
    ],
)
def test_the_racer_pair(algo, space, settings, fast):
    case = Case(algo, space, fast, **settings)
    net, has_choices, has_boxes = case.nets["policy"], space != BOX, space != Discrete(3)
    outputs = torch.hstack([net(case.seen)[0], net.weights["free"].expand(ROWS, -1)])
    widths = 1, 3 * has_choices, 7 * (has_boxes and algo == "racer"), 3 * has_choices
    raw, y, shape, logits, means, log_stds = outputs.split([*widths, *[3 * has_boxes] * 2], 1)
    log_prob, ratios, near, kl = case.compare(
        logits if has_choices else None, means if has_boxes else None, log_stds
    )
    size = raw[:, 0].abs()
    values = raw[:, 0].sign() * (100 * (size + 51) - 100 * (2601 + 100 * size).sqrt())
    advantages = torch.zeros(ROWS)
    if has_choices:
        chosen = y[torch.arange(ROWS), case.actions[:, 0].long()]
        advantages = chosen - (logits.softmax(1).detach() * y).sum(1)
    if shape.numel():
        height, above, below = functional.softplus(shape).split([1, 3, 3], 1)
        off, variance = (case.actions[:, -3:] - means).detach(), (2 * log_stds).exp().detach()
        bump = (-(off**2 / above.where(off > 0, below)).sum(1) / 2).exp()
        mean = (sum((p / (p + variance)).sqrt() for p in (above, below)) / 2).prod(1)
        advantages = advantages + height[:, 0] * (bump - mean)
    gain, weight = (case.targets - values).detach(), ratios.clamp(max=C_MAX)
    error = gain - advantages.detach()
    own = -weight * gain * log_prob - ratios.clamp(max=1) * error * values
    case.check((BETA * near * (own - weight * error * advantages) + (1 - BETA) * kl).mean())


@PATHS
@pytest.mark.parametrize("settings", [{}, {"encoder": 6}, {"distribution": "gaussian"}])
def test_ddpg(settings, fast):
    case = Case("ddpg", BOX, fast, **settings)
    actor, critic = case.nets.values()
    means, features = actor(case.seen)
    _, _, near, kl = case.compare(None, means, actor.weights["free"].detach())
    seen = features if "encoder" in settings else case.seen
    squash = (lambda same: same) if "distribution" in settings else torch.tanh
    q = critic(torch.hstack([seen, squash(case.actions)]))[0][:, 0]
    at_mean = critic(torch.hstack([seen.detach(), squash(means)]), frozen=True)[0][:, 0]
    case.check((near * ((q - case.targets) ** 2 / 2 - BETA * at_mean) + (1 - BETA) * kl).mean())


@PATHS
def test_naf(fast):
    case = Case("naf", BOX, fast)
    net = case.nets["policy"]
    values, diagonal, below, means = net(case.seen)[0].split([1, 3, 3, 3], 1)
    _, _, near, kl = case.compare(None, means, net.weights["free"].detach())
    factor = functional.softplus(diagonal).diag_embed()
    factor[:, [1, 2, 2], [0, 0, 1]] = below
    off = (case.actions - BETA * means - (1 - BETA) * means.detach())[:, :, None]
    q = values[:, 0] - (off.mT @ factor @ factor.mT @ off)[:, 0, 0] / 2
    case.check((near * (q - case.targets) ** 2 / 2 + (1 - BETA) * kl).mean())


@PATHS
@pytest.mark.parametrize("algo", REPLAY)
def test_a_far_samples_only_gradient_is_the_kls(algo, fast):
    case = Case(algo, BOX, fast)
    net = case.nets["policy"]
    log_stds = net.weights["free"] if "racer" in algo else net.weights["free"].detach()
    _, _, near, kl = case.compare(None, net(case.seen)[0][:, -3:], log_stds)
    far = ReplaySample(*(each[~near.numpy()] for each in case.steps[:4]))
    found = case.found(far, 1e6 * case.targets[~near])
    assert found.pop("policy") == pytest.approx(
        net.gradient((1 - BETA) * kl[~near].mean()), abs=2e-5
    )
    assert not any(map(np.any, found.values()))


def test_racers_advantage_has_mean_zero_under_the_policy():
    stds = np.array([0.3, 1, 2])
    deviations = stds * random_rows(400_000, 3)
    outputs = np.tile(random_rows(7), (len(deviations), 1))
    advantages, _ = gaussian_advantage(outputs, deviations, np.ones_like(deviations) * stds**2)
    assert abs(advantages.mean()) < 0.01 * advantages.std()


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, {}) for algo in REPLAY),
        ("vracer", {"distribution": "beta", "weight_decay": 0.5}),
        ("ddpg", {"encoder": 8, "target_delay": 7}),
        ("ddpg", {"returns": "retrace", "ratio_clip": 0}),
    ],
)
def test_the_fast_path_learns_what_autograd_does(algo, settings):
    settings = {**TINY, "steps": 300, "activation": "tanh", "learning_rate": 3e-4, **settings}
    agents = [train(worlds.Drift, algo, fast=fast, **settings) for fast in (True, False)]
    untrained = ss.Agent(agents[0].algorithm, worlds.Drift.observation_space, BOX)
    for name in untrained.learner.networks:
        fast, plain, first = (
            to_numpy(each.learner.networks[name].get_weights()) for each in (*agents, untrained)
        )
        assert np.linalg.norm(fast - plain) < 0.01 * np.linalg.norm(fast - first)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        *((algo, worlds.Drift, {}) for algo in REPLAY),
        ("racer", worlds.Doors, {"memory": "gru", "memory_size": 4, "unroll": 4}),
        ("ddpg", worlds.Drift, {"encoder": 8}),
    ],
)
def test_a_learner_with_its_loss_alone_learns_what_its_fast_gradient_does(
    algo, env, settings, monkeypatch
):
    settings = {**TINY, "steps": 240, "activation": "tanh", "learning_rate": 3e-4, **settings}
    by_hand = train(env, algo, **settings)
    untrained = ss.Agent(by_hand.algorithm, by_hand.observation_space, by_hand.action_space)
    losses, loss = [], ss.maths.ReFER.loss
    monkeypatch.setattr(ss.maths.ReFER, "loss", lambda *a: losses.append(1) or loss(*a))
    monkeypatch.setattr(type(by_hand.learner), "gradients", OffPolicyLearner.gradients)
    by_autograd = train(env, algo, **settings)
    assert len(losses) == 40
    for name in untrained.learner.networks:
        fast, plain, first = (
            to_numpy(each.learner.networks[name].get_weights())
            for each in (by_hand, by_autograd, untrained)
        )
        assert np.linalg.norm(fast - plain) < 0.01 * np.linalg.norm(fast - first)
