"""Trust Region Policy Optimization (Schulman et al. 2015): NPG with a search on the true KL."""

from dataclasses import replace

from surestep.algorithms.on_policy.npg import NPGLearner
from surestep.algorithms.on_policy.surrogate import PolicySurrogate
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.settings.on_policy import TRPO


class TRPOLearner(NPGLearner):
    settings: TRPO

    def step(self, surrogate: PolicySurrogate, region: TrustRegion) -> Step:
        searched = replace(
            region,
            backtrack_ratio=self.settings.backtrack_ratio,
            max_backtracks=self.settings.max_backtracks,
            accept_ratio=self.settings.accept_ratio,
        )
        return trust_region_step(surrogate, self.policy.network.get_weights(), searched)
