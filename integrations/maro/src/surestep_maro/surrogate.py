"""The surrogate objective and the KL of one batch, for any policy network of MARO's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from maro.rl.model import DiscretePolicyNet, PolicyNet
from torch import Tensor, nn
from torch.func import functional_call

from surestep_maro.divergence import Categorical, Divergence, continuous_divergence


class _Caller(nn.Module):
    """`functional_call` runs only `forward`, which MARO's networks lack."""

    def __init__(self, net: PolicyNet) -> None:
        super().__init__()
        self.net = net

    def forward(self, function: Callable[[PolicyNet], Any]) -> Any:
        return function(self.net)


class PolicySurrogate:
    """It never changes the network, and goes round hooks that clip its parameters' gradients."""

    def __init__(self, net: PolicyNet, states: Tensor, actions: Tensor, advantages: Tensor) -> None:
        self._caller, self._advantages = _Caller(net), advantages.double()
        named = self._caller.named_parameters()
        self.parameters = {name: each for name, each in named if each.requires_grad}
        if not self.parameters:
            raise ValueError("The policy has no parameter that may learn. Is it frozen?")
        self.start = torch.cat([each.detach().flatten() for each in self.parameters.values()])
        with torch.no_grad():
            kind = Categorical if isinstance(net, DiscretePolicyNet) else continuous_divergence
            self._divergence: Divergence = kind(net, states, actions)
        self._variable = self.start.clone().requires_grad_()

    def shaped(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([each.numel() for each in self.parameters.values()])
        pairs = zip(self.parameters.items(), pieces)
        return {name: piece.view_as(each) for (name, each), piece in pairs}

    def gradient(self) -> Tensor:
        return self._derivative(self._at_start[0])

    def fisher_product(self, vector: Tensor) -> Tensor:
        return self._derivative(self._kl_gradient @ vector)

    @torch.no_grad()
    def measure(self, parameters: Tensor) -> tuple[float, float]:
        try:
            gain, kl = self._at(parameters)
        except ValueError:  # torch refuses such a distribution
            return float("nan"), float("nan")
        return float(gain), self._divergence.bound(kl)

    @cached_property
    def _at_start(self) -> tuple[Tensor, Tensor]:
        return self._at(self._variable)

    @cached_property
    def _kl_gradient(self) -> Tensor:
        return self._derivative(self._at_start[1].mean(), create_graph=True)

    def _at(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        compare = self._divergence.compare
        log_ratios, kl = functional_call(self._caller, self.shaped(parameters), (compare,))
        return (torch.expm1(log_ratios) * self._advantages).mean(), kl

    def _derivative(self, value: Tensor, create_graph: bool = False) -> Tensor:
        return torch.autograd.grad(
            value, self._variable, retain_graph=True, create_graph=create_graph
        )[0]
