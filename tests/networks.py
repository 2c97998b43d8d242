"""Modules as users write them. The policies are for three observations and `Box(2, 10, (2,))`."""

import gymnasium as gym
import torch
from torch import distributions as td
from torch import nn


def mlp(space):
    return nn.Sequential(nn.Linear(gym.spaces.flatdim(space), 8), nn.Tanh())


def noisy(space):
    return nn.Sequential(
        mlp(space), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.LazyLinear(8), nn.ReLU(True)
    )


class Sequences(nn.Module):
    """Layers whose fast kernels have no second derivative."""

    def __init__(self, space):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.unused = nn.Linear(2, 2)

    def forward(self, observations):
        return self.attention(self.lstm(observations[..., None])[0])


class Whole(nn.Module):
    """`finish` makes the output from two numbers for the state and two free ones."""

    def __init__(self, finish):
        super().__init__()
        self.finish, self.layer, self.free = finish, nn.Linear(3, 2), nn.Parameter(torch.zeros(2))

    def forward(self, observations):
        self.kept = self.layer(observations)  # a tensor of a graph, which deepcopy refuses
        return self.finish(self.kept, self.free.expand_as(self.kept))


def squash(mean, free, *transforms):
    return td.TransformedDistribution(
        td.Normal(mean, free.exp()), [td.TanhTransform(), *transforms]
    )


def correlated(mean, free):
    rows = torch.diag_embed(free.exp()) + torch.tensor([[0, 0], [0.5, 0]])
    return td.MultivariateNormal(6 + mean, scale_tril=rows)


BOX_POLICIES = {
    "normal": lambda mean, free: td.Normal(6 + mean, free.exp()),
    "bare std": lambda mean, free: td.Independent(td.Normal(6 + mean, 1 + free), 1),
    "tanh": squash,
    "scaled tanh": lambda mean, free: squash(mean, free, td.AffineTransform(6, 4)),
    "beta": lambda mean, free: td.Beta(2 + mean.exp(), 2 + free.exp()),
    "multivariate": correlated,
    "actions": lambda mean, _: 6 + mean,
}
