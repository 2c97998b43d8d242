"""The base of a user's own learner, which is written in plain torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from surestep.algorithms.attributes import Attributes
from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.errors import InputError, SurestepError, brief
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
        with self._seeded(Purpose.CRITIC_WEIGHTS):
            self.set_up()

    def set_up(self) -> None:
        """Called once, when `self.settings`, `self.policy` and `self.device` exist."""

    def learn(self, batch: Batch) -> Metrics:
        before = self.policy.network.parameters()
        with self._seeded(Purpose.MINIBATCHES), torch.enable_grad():
            metrics: Any = super().learn(batch)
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
    def _seeded(self, purpose: Purpose) -> Iterator[None]:
        """torch's CPU generator follows the run's seed here, and the caller's is left alone."""
        with torch.random.fork_rng(devices=[]):
            stream = random_stream(self.seed, purpose, self.updates)
            torch.default_generator.manual_seed(draw_reset_seed(stream))
            yield
