"""The natural policy gradient (Kakade 2001), with its step scaled to a KL limit."""

import numpy as np

from surestep.algorithms.learner import Metrics, Stateful
from surestep.algorithms.on_policy.actor_critic import ActorCriticLearner
from surestep.algorithms.on_policy.step_rules import STEP_RULES
from surestep.algorithms.on_policy.surrogate import PolicySurrogate
from surestep.data.batch import Batch
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs
from surestep.settings.on_policy import NPG, TRPO
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, rng_for

MIN_FISHER_ROWS = 512
SHORT_BATCH = 0.1


class NPGLearner(ActorCriticLearner):
    settings: TRPO | NPG
    needs_second_derivative = True

    def __init__(self, settings: TRPO | NPG, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        self.rule = STEP_RULES[settings.step_rule](settings)

    def steps_wanted(self) -> int:
        return self.rule.batch_size

    def named_modules(self) -> dict[str, Stateful]:
        adapts = self.settings.step_rule != "none"
        return {**super().named_modules(), **({"step_rule": self.rule} if adapts else {})}

    def improve_policy(self, batch: Batch, advantages: np.ndarray) -> Metrics:
        settings, inputs = self.settings, self.policy.inputs(batch)
        final_fraction = settings.final_kl_fraction if self.rule.follows_schedule else 1.0
        max_kl = self.scheduled(self.rule.max_kl, final_fraction)
        if self.updates and len(batch) < self.rule.batch_size * SHORT_BATCH:
            # A run's remainder, or what failures left. A full step on it would follow its noise.
            max_kl *= len(batch) / self.rule.batch_size
        surrogate = PolicySurrogate(
            self.policy,
            inputs,
            batch,
            advantages,
            self._fisher_rows(inputs),
            self.entropy_bonus,
        )
        assert settings.damping is not None  # the agent has resolved it
        step = self.step(surrogate, TrustRegion(max_kl, settings.damping, settings.cg_iterations))
        of_the_rule = self.rule.observe(batch, surrogate)  # while the surrogate still holds
        self.policy.network.set_weights(step.parameters)
        return {
            "kl": step.kl,
            "max_kl": max_kl,
            "accepted": step.accepted,
            "rejection": step.rejection.value if step.rejection else None,
            "backtracks": step.backtracks,
            "improvement": step.improvement,
            "entropy": surrogate.entropy(),
            **of_the_rule,
        }

    def step(self, surrogate: PolicySurrogate, region: TrustRegion) -> Step:
        return trust_region_step(surrogate, self.policy.network.get_weights(), region, search=False)

    def _fisher_rows(self, inputs: Inputs) -> np.ndarray | None:
        count = max(MIN_FISHER_ROWS, round(self.settings.fisher_fraction * len(inputs)))
        if count >= len(inputs):
            return None
        return inputs.shuffled(rng_for(self.seed, Purpose.FISHER_ROWS, self.updates))[:count]
