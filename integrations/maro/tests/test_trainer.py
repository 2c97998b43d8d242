"""The trainer, within MARO's own toolkit. KLs are held against torch.distributions."""

import asyncio
import copy
import math

import numpy as np
import pytest
import torch
from cim_bundle.bundle import make_bundle
from maro.rl.model import ContinuousACBasedNet, DiscreteACBasedNet, FullyConnected, VNet
from maro.rl.policy import ContinuousRLPolicy, DiscretePolicyGradient
from maro.rl.rollout import ExpElement
from maro.rl.training import TrainingManager
from maro.rl.training.algorithms import PPOParams
from maro.utils import set_seeds
from torch import distributions, nn

from surestep_maro import TRPOParams, TRPOTrainer
from surestep_maro.surrogate import PolicySurrogate


class DiscreteNet(DiscreteACBasedNet):
    def __init__(self, **options):
        super().__init__(2, 3)
        self.layers = FullyConnected(2, 3, [4], nn.Tanh, head=True, softmax=True, **options)
        self._optim = torch.optim.Adam(self.parameters())

    def _get_action_probs_impl(self, states):
        return self.layers(states)

    def distribution(self, states):
        return distributions.Categorical(self.layers(states).double())


class Gaussian(ContinuousACBasedNet):
    def __init__(self, std=0.5):
        super().__init__(2, 2)
        self.layers, self.std = FullyConnected(2, 4, [4], nn.Tanh, head=True), std
        self._optim = torch.optim.Adam(self.parameters())

    def distribution(self, states):
        mean, spread = self.layers(states).chunk(2, 1)
        return distributions.Independent(distributions.Normal(mean, self.std * spread.exp()), 1)

    def _get_actions_with_logps_impl(self, states, exploring):
        actions = self.distribution(states).sample()
        return actions, self._get_states_actions_logps_impl(states, actions)

    def _get_states_actions_logps_impl(self, states, actions):
        return self.distribution(states).log_prob(actions)


class Beta(Gaussian):
    def distribution(self, states):
        return distributions.Independent(
            distributions.Beta(*(1 + self.layers(states).exp()).chunk(2, 1)), 1
        )


class Squashed(Gaussian):
    """`distribution` is the one before the tanh, whose KL is the same."""

    def _squashed(self, states):
        return distributions.TransformedDistribution(
            self.distribution(states), distributions.TanhTransform(), validate_args=False
        )

    def _get_actions_with_logps_impl(self, states, exploring):
        actions = self._squashed(states).sample()
        return actions, self._get_states_actions_logps_impl(states, actions)

    def _get_states_actions_logps_impl(self, states, actions):
        normal, inner = self.distribution(states).base_dist, actions.atanh()
        normal._validate_args = False
        return (normal.log_prob(inner) - torch.log1p(-(actions**2))).sum(1)


class Attending(DiscreteNet):
    def __init__(self):
        super().__init__()
        attention = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True, norm_first=True)
        self.layers = nn.Sequential(nn.Unflatten(1, (1, 2)), attention, nn.Flatten(), self.layers)


class Critic(VNet):
    def __init__(self):
        super().__init__(2)
        self.layers = nn.Linear(2, 1)
        self._optim = torch.optim.Adam(self.parameters(), 0.05)

    def _get_v_values(self, states):
        return self.layers(states)[:, 0]


NETS = {
    "discrete": DiscreteNet,
    "dropout, batch norm and clipping": lambda: DiscreteNet(
        dropout_p=0.5, batch_norm=True, gradient_threshold=1e-4
    ),
    "gaussian": Gaussian,
    "narrow gaussian": lambda: Gaussian(0.05),
    "beta": Beta,
    "squashed": Squashed,
    "attention": Attending,
}


@pytest.fixture(autouse=True)
def seeded():
    set_seeds(0)


def trainer_for(net, critic=Critic, params=TRPOParams, **settings):
    if isinstance(net, DiscreteNet):
        policy = DiscretePolicyGradient("a.policy", net)
    else:
        policy = ContinuousRLPolicy("a.policy", (-math.inf, math.inf), net)
    trainer = TRPOTrainer("a", params(critic, **settings), reward_discount=0.5)
    trainer.register_policies([policy], {"a.policy": "a"})
    trainer.register_logger(None)
    trainer.build()
    policy.explore()
    return trainer, policy


def record(trainer, policy, reward=lambda action: float(action[0]), size=200, ends=True):
    """Steps of a bandit whose best action has a large first number."""
    policy.eval()
    states = np.random.normal(size=(size, 2)).astype(np.float32)
    actions = policy.get_actions(states)
    steps = [
        ExpElement(
            0,
            state,
            {0: state},
            {0: action},
            {0: reward(action)},
            {0: ends or step == size - 1},
            state,
            {},
            False,
        )
        for step, (state, action) in enumerate(zip(states, actions))
    ]
    trainer.record_multiple(0, steps)
    return torch.from_numpy(states), actions


def kl_between(old, new, states):
    with torch.no_grad():
        return float(
            distributions.kl_divergence(*(x.eval().distribution(states) for x in (old, new))).mean()
        )


def flat(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach().clone()


@pytest.mark.parametrize("max_kl", [0.002, 0.1])
@pytest.mark.parametrize("name", NETS)
def test_the_kl_is_within_its_limit_and_the_policy_learns(name, max_kl):
    net = NETS[name]()
    (trainer, policy), means = trainer_for(net, max_kl=max_kl), []
    for _ in range(8):
        states, actions = record(trainer, policy)
        old = copy.deepcopy(net)
        trainer.train_step()
        kl = kl_between(old, net, states)
        assert kl <= max_kl * (1 + 1e-4)
        assert trainer.last_step.kl == pytest.approx(
            kl, rel=0.2 if name in ("beta", "squashed") else 2e-3
        )
        means.append((actions[:, 0].mean(), kl))
    assert means[0][1] > max_kl / 20
    assert means[-1][0] > means[0][0]


@pytest.mark.parametrize("name", list(NETS)[:3])
def test_the_fisher_product_is_the_hessian_of_the_kl(name):
    net = NETS[name]().eval()
    states = torch.randn(5, 2)
    problem = PolicySurrogate(net, states, net.get_actions(states, True), torch.ones(5))
    vector = torch.randn_like(problem.start)
    moved = [copy.deepcopy(net) for _ in range(2)]
    for each, sign in zip(moved, (1, -1)):
        nn.utils.vector_to_parameters(problem.start + sign * 0.01 * vector, each.parameters())
    curvature = sum(kl_between(net, each, states) for each in moved) / 0.01**2
    assert float(vector @ problem.fisher_product(vector)) == pytest.approx(curvature, rel=0.01)


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_actor_is_updated_before_the_critic_and_both_in_train_mode(is_remote):
    net, seen = DiscreteNet(), []

    class Watching(Critic):
        def _get_v_values(self, states):
            seen.append((self.training, net.training, flat(net)))
            return super()._get_v_values(states)

    trainer, policy = trainer_for(net, Watching, grad_iters=3)
    record(trainer, policy)
    before = flat(net)
    seen.clear()
    if is_remote:
        local = trainer.ops.get_critic_grad
        trainer.ops.get_critic_grad = lambda batch: asyncio.sleep(0, local(batch))
        asyncio.run(trainer.train_step_as_task())
    else:
        trainer.train_step()
    assert [each[:2] for each in seen] == [(True, True)] * 3
    assert not torch.equal(seen[0][2], before)
    assert torch.equal(seen[0][2], flat(net))


def test_returns_and_advantages_are_computed_as_steps_are_recorded():
    trainer, policy = trainer_for(DiscreteNet(), lam=1.0, standardize_returns=False)
    nn.utils.vector_to_parameters(
        torch.tensor([0, 0, 0.25]), trainer.ops._v_critic_net.parameters()
    )
    record(trainer, policy, lambda _: 1.0, size=3, ends=False)
    batch = trainer.replay_memory.sample(-1)
    assert batch.returns.tolist() == [1.75, 1.5, 1]
    assert batch.advantages.tolist() == [1.5, 1.25, 0.75]


def test_the_critic_learns_returns_of_any_scale_and_keeps_it_through_save_and_load():
    trainer, policy = trainer_for(DiscreteNet(), grad_iters=100)
    record(trainer, policy, lambda action: 1e6 + 100 * float(action[0]))
    trainer.train_step()
    trainer.save(".")
    loaded, policy = trainer_for(DiscreteNet())
    loaded.load(".")
    record(loaded, policy, lambda _: 1e6 + 100)
    assert abs(loaded.replay_memory.sample(-1).advantages.mean()) < 50

    raw, policy = trainer_for(DiscreteNet(), standardize_returns=False)
    raw.load(".")
    record(raw, policy)
    raw.train_step()
    record(raw, policy)
    assert abs(raw.replay_memory.sample(-1).advantages.mean()) < 10


def test_samples_on_the_bounds_neither_stop_learning_nor_pass_in_silence():
    net, states = Squashed(4.0), torch.zeros(50, 2)
    with pytest.warns(UserWarning, match="lie on their bounds"):
        problem = PolicySurrogate(net, states, torch.rand(50, 2) - 0.5, torch.randn(50))
    assert problem.fisher_product(problem.gradient()).isfinite().all()


def test_an_agent_without_rewards_stays_as_it_is():
    net = DiscreteNet()
    (trainer, policy), before = trainer_for(net), flat(net)
    for _ in range(2):
        record(trainer, policy, lambda _: 0.0)
        trainer.train_step()
    assert torch.equal(flat(net), before)


@pytest.mark.parametrize("size", [0, 1])
def test_without_a_signal_no_bit_changes(size):
    net = DiscreteNet()
    (trainer, policy), before = trainer_for(net), flat(net)
    if size:
        record(trainer, policy, size=size)
    trainer.train_step()
    assert torch.equal(flat(net), before)
    assert trainer.last_step.rejection == "no_gradient" if size else trainer.last_step is None


def test_a_saturated_softmax_and_frozen_layers_stay_finite_and_fixed():
    net = DiscreteNet()
    first, *_, bias = net.parameters()
    first.requires_grad_(False)
    with torch.no_grad():
        bias[0] = -200
    (trainer, policy), frozen = trainer_for(net), first.clone()
    record(trainer, policy)
    trainer.train_step()
    assert (trainer.last_step.accepted, torch.equal(first, frozen)) == (True, True)
    assert flat(net).isfinite().all()


def test_what_cannot_work_is_named():
    net = DiscreteNet()

    class Sharing(Critic):
        def __init__(self):
            super().__init__()
            self.torso = net.layers

    with pytest.raises(ValueError, match="shares parameters with its actor"):
        trainer_for(net, Sharing)
    with pytest.raises(TypeError, match="takes TRPOParams; got PPOParams"):
        trainer_for(net, params=PPOParams, clip_ratio=0.1)
    with pytest.raises(ValueError, match="max_kl must be a number above 0; got '1'"):
        TRPOParams(Critic, max_kl="1")
    with pytest.raises(ValueError, match="NaN or infinite"):
        record(*trainer_for(net), lambda _: math.nan)


def test_on_the_real_simulator_the_kl_holds_and_maros_save_and_load_work():
    bundle = make_bundle("trpo", "toy.4p_ssdd_l0.0")
    manager, nets = TrainingManager(bundle), [each.policy_net for each in bundle.policies]
    for _ in range(2):
        experiences, old = bundle.env_sampler.sample()["experiences"], copy.deepcopy(nets)
        manager.record_experiences(experiences)
        manager.train_step()
        for port, pair in enumerate(zip(old, nets)):
            own = [x.agent_state_dict[port] for x in experiences[0] if port in x.agent_state_dict]
            states = torch.tensor(np.array(own), dtype=torch.float32)
            both = (distributions.Categorical(net.get_action_probs(states)) for net in pair)
            assert 0 < distributions.kl_divergence(*both).mean() <= TRPOParams.max_kl * 1.0001
    manager.save("saved")
    fresh = make_bundle("trpo", "toy.4p_ssdd_l0.0")
    TrainingManager(fresh).load("saved")
    for ours, loaded in zip(bundle.trainers, fresh.trainers):
        assert torch.equal(flat(ours.ops._v_critic_net), flat(loaded.ops._v_critic_net))
    assert all(torch.equal(flat(a), flat(b.policy_net)) for a, b in zip(nets, fresh.policies))
