"""Your own torch module: as a torso under surestep's head, or as the whole policy.

surestep train CartPole-v1 --network examples/own_network.py:torso --steps 50k
"""

import gymnasium as gym
import torch
from torch import nn

import surestep as ss


def torso(space: gym.spaces.Box) -> nn.Module:
    """Called once for the policy and once for the critic."""
    return nn.Sequential(nn.Linear(space.shape[0], 64), nn.SiLU(), nn.Linear(64, 64), nn.Tanh())


class WholePolicy(nn.Module):
    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__()
        self.logits = nn.Linear(space.shape[0], 2)

    def forward(self, observations: torch.Tensor) -> torch.distributions.Distribution:
        return torch.distributions.Categorical(logits=self.logits(observations))


if __name__ == "__main__":
    for network in (torso, WholePolicy):
        out = f"runs/{network.__name__}"
        ss.train("CartPole-v1", network=network, steps=60_000, out=out, resume=True)
        ss.resume(out, network=network, steps=120_000)
        agent = ss.Agent.load(out, network=network)  # no file holds code, so pass it again
        print("Mean return:", ss.evaluate(agent).mean)
