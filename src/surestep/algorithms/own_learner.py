"""The base of a user's own learner, which is written in plain torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from surestep.algorithms.attributes import Attributes
from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.surrogate import PolicySurrogate
from surestep.errors import InputError, SurestepError, brief
from surestep.maths.arrays import on_host
from surestep.maths.torch_policy import checked_region
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.nets.workshop import Workshop
from surestep.rollout.batch import Batch
from surestep.seeds import Purpose, draw_reset_seed, random_stream
from surestep.spaces import Spaces


class Learner(BaseLearner):
    """Define `update(batch)`, and `set_up()` for any optimiser or further network.

    The attributes that they set are saved and restored with the agent.
    """

    def __init__(self, settings: Any, spaces: Spaces, workshop: Workshop) -> None:
        super().__init__(settings, spaces, replace(workshop, needs_torch=True))
        self.device = torch.device(workshop.device)
        self._attributes = Attributes(self, (*vars(self), "_attributes", *vars(BaseLearner)))
        with self._seeded(Purpose.CRITIC_WEIGHTS), self._names_kept():
            self.set_up()

    def set_up(self) -> None:
        """Called once, when `self.settings`, `self.policy` and `self.device` exist."""

    def trust_region_step(
        self, batch: Batch, advantages: Any, region: TrustRegion | None = None
    ) -> Step:
        """Move the policy by one TRPO step, or leave it as it was."""
        weights = on_host(torch.as_tensor(advantages))
        if weights.shape != (len(batch),):
            raise InputError(f"advantages must have shape ({len(batch)},); got {weights.shape}.")
        surrogate = PolicySurrogate(self.policy, self.policy.inputs(batch), batch, weights)
        network = self.policy.network
        step = trust_region_step(surrogate, network.parameters(), checked_region(region))
        network.set_parameters(step.parameters)
        return step

    def learn(self, batch: Batch) -> Metrics:
        before = self.policy.network.parameters()
        with self._seeded(Purpose.MINIBATCHES), torch.enable_grad(), self._names_kept():
            metrics: Any = self.update(batch)
        self.finish_update(batch)
        if not self.policy.network.parameters().isfinite().all():
            self.policy.network.set_parameters(before)
            raise SurestepError(
                f"Update {self.updates} of {type(self).__name__} made the policy's weights NaN or "
                "infinite. They were put back."
            )
        if not isinstance(metrics or {}, Mapping):
            raise InputError(
                f"update must return a dict of metrics, or None; got {brief(metrics)}."
            )
        return {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in (metrics or {}).items()
        }

    def parts(self) -> dict[str, Stateful]:
        return {**super().parts(), "attributes": self._attributes}

    @contextmanager
    def _names_kept(self) -> Iterator[None]:
        """What a user puts under one of surestep's names would not be saved."""
        ours = {"settings", "seed", "policy", "normalizers", *dir(Learner)}
        before = {name: vars(self).get(name) for name in ours if not name.startswith("_")}
        yield
        for name, value in before.items():
            if vars(self).get(name) is not value:
                raise InputError(
                    f"{type(self).__name__} sets self.{name}, which surestep.Learner uses itself. "
                    "Choose another name."
                )

    @contextmanager
    def _seeded(self, purpose: Purpose) -> Iterator[None]:
        """torch's CPU generator follows the run's seed here, and the caller's is left alone."""
        with torch.random.fork_rng(devices=[]):
            stream = random_stream(self.seed, purpose, self.updates)
            torch.default_generator.manual_seed(draw_reset_seed(stream))
            yield
