"""The policy step of Soft Actor-Critic (Haarnoja et al. 2018, arXiv 1812.05905).

Every `policy_delay` gradient steps of the critic, Adam takes one step on a minibatch's loss:

    -J = -mean(Q(s, a) + temperature * entropy(pi(.|s)))

Under ReF-ER, the loss is mean(beta * near * -J * horizon + (1 - beta) * KL(behaviour || policy)).
ReF-ER is made for rewards of about 1 a step, but this critic's unit is a whole return. Without the
horizon 1 / (1 - gamma), the KL would hold the policy still until beta was nearly 1.
"""

from collections.abc import Callable

from surestep.algorithms.learner import Metrics, Stateful, linear_schedule
from surestep.algorithms.off_policy.networks import LearnerNetworks
from surestep.algorithms.off_policy.refer import ReFERReplay
from surestep.algorithms.off_policy.soft.objective import LinearizedObjective
from surestep.maths.arrays import Array
from surestep.settings.soft import SAC

LONGEST_HORIZON = 1000  # steps; it stands in where gamma is 1, or nearly


class AdamUpdate:
    """Takes the policy's steps. `refer` is None if ReF-ER is off. `are_finite` is the learner's."""

    def __init__(
        self,
        settings: SAC,
        networks: LearnerNetworks,
        refer: ReFERReplay | None,
        are_finite: Callable[[list[Array]], bool],
    ) -> None:
        self._are_finite = are_finite
        self._settings, self._networks, self._refer = settings, networks, refer
        self.batch_size, self._adam = settings.batch_size, networks["policy"].adam()
        self._horizon = 1 / max(1 - settings.gamma, 1 / LONGEST_HORIZON)

    def step(self, parts: list[LinearizedObjective], progress: float) -> None:
        """Take one Adam step. `progress` is the share of the run that is done."""
        settings, gradient = self._settings, self.gradient(parts)
        rate = settings.policy_learning_rate * (self._refer.annealing if self._refer else 1)
        rate = linear_schedule(rate, settings.final_learning_rate_fraction, progress)
        if self._are_finite([gradient]):
            self._adam.step(gradient, rate, settings.weight_decay)

    def gradient(self, parts: list[LinearizedObjective]) -> Array:
        """Return the gradient of the loss in the policy's weights."""

        def of_part(part: LinearizedObjective) -> Array:
            slopes = -part.objective.values_and_gradient()[1]
            if refer := self._refer:
                importance = refer.importance(part.objective.parameters, part.sample)
                slopes = refer.rules.beta * self._horizon * importance.near[:, None] * slopes
                slopes += (1 - refer.rules.beta) * importance.kl_gradient
            return part.policy_pass.vjp(slopes)

        return sum(self._networks.map(of_part, parts)) / sum(len(part.inputs) for part in parts)

    def report(self) -> Metrics:
        return {}

    def stateful_modules(self) -> dict[str, Stateful]:
        return {"policy_optimizer": self._adam}
