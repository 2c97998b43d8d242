"""The natural policy gradient (Kakade 2001), with its step scaled to a KL limit."""

import numpy as np

from surestep.algorithms.actor_critic import ActorCriticLearner
from surestep.algorithms.learner import Metrics
from surestep.algorithms.surrogate import PolicySurrogate
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.nets.inputs import Inputs
from surestep.rollout.batch import Batch
from surestep.seeds import Purpose, random_stream
from surestep.settings.algorithms import NaturalGradient

MIN_FISHER_ROWS = 512


class NPGLearner(ActorCriticLearner):
    settings: NaturalGradient
    needs_second_derivative = True

    def improve_policy(self, batch: Batch, advantages: np.ndarray) -> Metrics:
        settings, inputs = self.settings, self.policy.inputs(batch)
        assert settings.max_kl is not None  # the agent has resolved it
        max_kl = self.scheduled(settings.max_kl, settings.final_kl_fraction)
        surrogate = PolicySurrogate(
            self.policy, inputs, batch, advantages, self._fisher_rows(inputs)
        )
        step = self.step(surrogate, TrustRegion(max_kl, settings.damping, settings.cg_iterations))
        self.policy.network.set_parameters(step.parameters)
        return {
            "kl": step.kl,
            "max_kl": max_kl,
            "accepted": step.accepted,
            "rejection": step.rejection.value if step.rejection else None,
            "backtracks": step.backtracks,
            "improvement": step.improvement,
            "entropy": surrogate.entropy(),
        }

    def step(self, surrogate: PolicySurrogate, region: TrustRegion) -> Step:
        return trust_region_step(surrogate, self.policy.network.parameters(), region, search=False)

    def _fisher_rows(self, inputs: Inputs) -> np.ndarray | None:
        count = max(MIN_FISHER_ROWS, round(self.settings.fisher_fraction * len(inputs)))
        if count >= len(inputs):
            return None
        return inputs.shuffled(random_stream(self.seed, Purpose.FISHER_ROWS, self.updates))[:count]
