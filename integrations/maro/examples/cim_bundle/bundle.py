"""The networks and the trainers."""

from functools import partial

import torch
from maro.rl.model import DiscreteACBasedNet, FullyConnected, VNet
from maro.rl.policy import DiscretePolicyGradient
from maro.rl.rl_component.rl_component_bundle import RLComponentBundle
from maro.rl.training.algorithms import ActorCriticParams, ActorCriticTrainer, PPOParams, PPOTrainer
from torch import nn

from cim_bundle.sampler import STATE_SIZE, ContainerSampler
from surestep_maro import TRPOParams, TRPOTrainer
from surestep_maro.scenario import CHOICES, make_env

HIDDEN, LEARNING_RATE = [256, 128, 64], 1e-3
ALGORITHMS = {
    "trpo": (TRPOTrainer, TRPOParams),
    "ppo": (PPOTrainer, partial(PPOParams, clip_ratio=0.1)),
    "ac": (ActorCriticTrainer, ActorCriticParams),
}


class Actor(DiscreteACBasedNet):
    def __init__(self) -> None:
        super().__init__(STATE_SIZE, CHOICES)
        self.layers = FullyConnected(STATE_SIZE, CHOICES, HIDDEN, nn.Tanh, head=True, softmax=True)
        self._optim = torch.optim.Adam(self.parameters(), LEARNING_RATE)

    def _get_action_probs_impl(self, states: torch.Tensor) -> torch.Tensor:
        return self.layers(states)


class Critic(VNet):
    def __init__(self) -> None:
        super().__init__(STATE_SIZE)
        self.layers = FullyConnected(
            STATE_SIZE, 1, HIDDEN, nn.LeakyReLU, head=True, batch_norm=True
        )
        self._optim = torch.optim.RMSprop(self.parameters(), LEARNING_RATE)

    def _get_v_values(self, states: torch.Tensor) -> torch.Tensor:
        return self.layers(states)[:, 0]


def make_bundle(
    algorithm: str, topology: str, duration: int = 560, shares_reward: bool = True
) -> RLComponentBundle:
    if algorithm not in ALGORITHMS:
        raise ValueError(
            f"The algorithm must be one of {', '.join(ALGORITHMS)}; got {algorithm!r}."
        )
    trainer, params = ALGORITHMS[algorithm]
    learning, testing = make_env(topology, duration), make_env(topology, duration)
    names = {port: f"{algorithm}_{port}" for port in learning.agent_idx_list}
    agent2policy = {port: f"{name}.policy" for port, name in names.items()}
    policies = [DiscretePolicyGradient(name, Actor()) for name in agent2policy.values()]
    # A reward already covers the next 99 ticks, so nothing later is added to it.
    shared = {"grad_iters": 10, "critic_loss_cls": nn.SmoothL1Loss, "lam": 0.0}
    trainers = [
        trainer(name, params(Critic, **shared), reward_discount=0.0) for name in names.values()
    ]
    sampler = ContainerSampler(
        learning, testing, policies, agent2policy, shares_reward=shares_reward
    )
    return RLComponentBundle(sampler, agent2policy, policies, trainers)
