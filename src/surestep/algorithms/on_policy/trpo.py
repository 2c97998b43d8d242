"""Trust Region Policy Optimization (Schulman et al. 2015, arXiv 1502.05477).

Each update solves, from one batch that the present policy pi_old collected (equation 14):

    maximise    L(w) = mean(pi_w(a|s) / pi_old(a|s) * A(s, a))
    subject to  mean(KL(pi_old(.|s) || pi_w(.|s))) <= max_kl

`TRPOLearner.update` is the algorithm, and `PolicySurrogate` is this problem. `trust_region_step`
in `maths/trust_region.py` solves it as appendix C does: conjugate gradient finds the natural
gradient F^-1 g, which is scaled to the KL limit and then shrunk until the measured KL is within
that limit and L has improved.
"""

from functools import partial

import numpy as np

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.on_policy.bound_penalty import BoundPenalty
from surestep.algorithms.on_policy.cost_critics import CostCritics
from surestep.algorithms.on_policy.cpo import CPO
from surestep.algorithms.on_policy.critic import make_critic
from surestep.algorithms.on_policy.fisher_history import FisherHistory
from surestep.algorithms.on_policy.reuse import Reuse, centred, importance_ratios
from surestep.algorithms.on_policy.step_rules import STEP_RULES
from surestep.data.batch import Batch
from surestep.maths.arrays import Array, beside, namespace, precise_beside
from surestep.maths.fisher import LinearizedPolicy, fisher_product
from surestep.maths.statistics import standardized
from surestep.maths.trust_region import Rejection, Step, TrustRegion, trust_region_step
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs
from surestep.nets.policy import Policy
from surestep.settings.limits import limits_of
from surestep.settings.on_policy import TRPO
from surestep.spaces import Spaces
from surestep.storage.archive import Archive
from surestep.util.seeds import Purpose, rng_for

MIN_FISHER_STEPS = 512
# A batch below this share of the usual size gets a KL limit in proportion.
SHORT_BATCH = 0.1


class TRPOLearner(BaseLearner):
    """TRPO with generalised advantage estimation."""

    settings: TRPO
    uses_line_search = takes_batches_on_device = True

    def __init__(self, settings: TRPO, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        self.critic = make_critic(settings, spaces, self.policy, factory)
        self.normalizers += self.critic.own_normalizers
        self.step_rule = STEP_RULES[settings.step_rule](settings)
        size = round(settings.fisher_history * self._fisher_count(settings.batch_size))
        self.history = FisherHistory(size, self.policy) if size else None
        self.reuse = Reuse(settings.reuse) if settings.reuse else None
        self._bound_penalty = BoundPenalty.of(settings.bound_penalty, self.policy.actions)
        self.costs = self._cpo = None
        if limits_of(settings):
            self.costs = CostCritics(self.critic, spaces, self.policy, factory)
            self._cpo = CPO(self.costs)
        self.policy.check_derivatives(needs_second=True)

    def update(self, batch: Batch) -> Metrics:
        """Run one iteration of TRPO (section 6)."""
        policy, critic, new = self.policy, self.critic, slice(len(batch))

        # 1. Estimate advantages with the critic as it was when the batch was collected.
        #    `steps.advantages` only marks where segments end, and calls `gae` in maths/returns.py.
        #    With `reuse`, which is not part of TRPO, some earlier steps follow the batch's own.
        critic.take_in(batch, is_first=not self.updates)
        steps = critic.in_own_unit(self.reuse.joined(batch, self.updates) if self.reuse else batch)
        inputs = policy.inputs(steps)
        is_reusing = len(steps) > len(batch)
        ratios = importance_ratios(policy, inputs, steps, len(batch)) if is_reusing else None
        traces = None if ratios is None else ratios.clip(max=1)
        prediction = critic.predict(steps)
        paid = critic.centered(steps, prediction, traces)
        advantages = paid.advantages(*prediction[:2], critic.gamma, critic.gae_lambda, traces)

        # 2. Fit the critic to the returns, on another core if one is idle.
        targets = critic.value_targets(paid, prediction, advantages, traces)
        finish_fit = critic.start_fit(prediction.inputs, targets, self.updates, self.loop_context)

        # 3. Maximise the surrogate objective within the trust region.
        advantages = critic.for_the_policy(steps, advantages, self.updates, self.progress)
        region = self.trust_region(len(batch))
        surrogate = PolicySurrogate(
            policy,
            inputs,
            steps,
            standardized(advantages)
            if ratios is None
            else centred(standardized(advantages), ratios),
            self._fisher_steps(inputs, len(batch)),
            self.settings.entropy_bonus_at(self.progress),
            self._bound_penalty,
            new,
        )
        if self.history:  # this is not part of TRPO, and is only for batches from many environments
            self.history.add(batch, rng_for(self.seed, Purpose.FISHER_ROWS, self.updates, 1))
            surrogate.mix_in_fisher(policy.inputs(self.history), self.settings.fisher_history)
        weights = policy.network.get_weights()
        step: Step
        cost_metrics = Metrics()
        if self.costs and self._cpo:  # with `limits`, this is Constrained Policy Optimization
            of_costs = self.costs.update(batch, steps, traces, self.updates, self.progress)
            step = self._cpo.step(
                surrogate, [centred(x, ratios) for x in of_costs], weights, region, self.progress
            )
            cost_metrics = {"recovery": step.is_recovery, **self.costs.episodes.report()}
        elif critic.finds_solved(batch):  # this is not part of TRPO
            step = Step(weights, rejection=Rejection.NOTHING_TO_GAIN)
        else:
            step = trust_region_step(surrogate, weights, region, search=self.uses_line_search)
        # This is not part of TRPO. An optional step rule sets the next KL limit or batch size by
        # how far the gradients of the batch's halves agree, which it measures at the old weights.
        rule_metrics = self.step_rule.observe(batch, surrogate.half_gradients)
        policy.network.set_weights(step.parameters)

        finish_fit()
        return {
            "kl": step.kl,
            "max_kl": region.max_kl,
            "accepted": step.accepted,
            "rejection": step.rejection.value if step.rejection else None,
            "backtracks": step.backtracks,
            "improvement": step.improvement,
            "entropy": surrogate.entropy(),
            **rule_metrics,
            **cost_metrics,
            **critic.metrics(prediction.values[new], targets[new]),
        }

    def trust_region(self, batch_size: int) -> TrustRegion:
        """Return this update's KL limit, and the settings of the step that keeps it."""
        settings, rule = self.settings, self.step_rule
        final_fraction = settings.final_kl_fraction if rule.follows_schedule else 1.0
        max_kl = self.scheduled(rule.max_kl, final_fraction)
        if self.updates and batch_size < rule.batch_size * SHORT_BATCH:
            # This is a run's remainder, or what failures left. A full step would follow its noise.
            max_kl *= batch_size / rule.batch_size
        assert settings.damping is not None  # the agent has resolved it
        if not self.uses_line_search:
            return TrustRegion(max_kl, settings.damping, settings.cg_iterations)
        return TrustRegion(
            max_kl,
            settings.damping,
            settings.cg_iterations,
            settings.backtrack_ratio,
            settings.max_backtracks,
            settings.accept_ratio,
        )

    def steps_wanted(self) -> int:
        return self.step_rule.batch_size

    def take_in_demonstrations(self, batch: Batch) -> None:
        self.critic.take_in_demonstrations(batch)
        if self.costs:
            self.costs.take_in_demonstrations(batch)

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        return self.critic.unscaled_values(observations, states)

    def stateful_modules(self) -> dict[str, Stateful]:
        modules = super().stateful_modules() | self.critic.stateful_modules()
        if self.settings.step_rule != "none":
            modules["step_rule"] = self.step_rule
        if self.history:
            modules["fisher_history"] = self.history
        if self.costs and self._cpo:
            modules |= self.costs.stateful_modules() | {"cpo": self._cpo}
        return modules

    def save_replay_to(self, archive: Archive) -> None:
        if self.reuse:
            self.reuse.save_to(archive)

    def load_replay_from(self, archive: Archive) -> None:
        if self.reuse:
            self.reuse.load_from(archive)

    def _fisher_count(self, steps: int) -> int:
        return max(MIN_FISHER_STEPS, round(self.settings.fisher_fraction * steps))

    def _fisher_steps(self, inputs: Inputs, batch_size: int) -> np.ndarray | None:
        """Draw the steps that estimate the Fisher matrix (appendix C.1), or return None for all."""
        count = self._fisher_count(batch_size)
        if count >= len(inputs):
            return None
        return inputs.shuffled(rng_for(self.seed, Purpose.FISHER_ROWS, self.updates))[:count]


class PolicySurrogate:
    """The objective and the constraint of one batch, around the policy's present weights.

        L(w) = mean(ratio(w) * A) + entropy_bonus * mean(entropy(w)) - bound penalty
        ratio(w) = pi_w(a|s) / mu(a|s)

    mu is the behaviour that chose the action. It equals pi_old, unless the step is reused, or its
    action was still pending in a user's own loop when the last update came.

    Args:
        policy: The policy to improve.
        inputs: The batch as the policy's network takes it.
        batch: The steps.
        advantages: A, [steps].
        fisher_steps: The indices of the steps that estimate the Fisher matrix, or None for all.
        entropy_bonus: The weight of the entropy.
        bound_penalty: What is charged for means beyond the actions' bounds.
        new: The steps that the present policy collected, on which the KL is measured.
    """

    def __init__(
        self,
        policy: Policy,
        inputs: Inputs,
        batch: Batch,
        advantages: np.ndarray,
        fisher_steps: np.ndarray | None = None,
        entropy_bonus: float = 0.0,
        bound_penalty: BoundPenalty | None = None,
        new: slice = slice(None),
    ) -> None:
        self._network, self._distribution = policy.network, policy.distribution
        self._inputs, self._entropy_bonus = inputs, entropy_bonus
        self._bound_penalty, self._new = bound_penalty, new
        self._measured: tuple[Array, Array] = None, None  # the last weights, and the ratios' change
        self._linear = sampled = self._network.linearize(inputs)
        if fisher_steps is not None:
            sampled = self._network.linearize(inputs[fisher_steps])
        # Maps v to F v, where F is the Hessian of the mean KL.
        self.fisher_product = fisher_product(LinearizedPolicy(sampled, self._distribution))

        # The line search compares small differences of large sums, so it measures in float64.
        self._precise = partial(precise_beside, batch.actions)
        self._old, self._actions, behaviour, self._advantages = map(
            self._precise, (self._linear.outputs, batch.actions, batch.behaviour, advantages)
        )
        self._behaviour_log_prob = self._distribution.log_prob(behaviour, self._actions)
        self.ratios = self._ratios(self._old)

    def mix_in_fisher(self, inputs: Inputs, share: float) -> None:
        """Take that share of the Fisher matrix from other states. `measure` keeps to the batch."""
        own, linear = self.fisher_product, self._network.linearize(inputs)
        other = fisher_product(LinearizedPolicy(linear, self._distribution))
        self.fisher_product = lambda vector: (1 - share) * own(vector) + share * other(vector)

    def gradient(self) -> Array:
        """Return the policy gradient g = mean(ratio * A * grad log pi(a|s)), [weights]."""
        return self._linear.vjp(self._network.array(self._gradient_at_outputs()))

    def measure(self, parameters: Array) -> tuple[float, float]:
        """Return L(w) - L(w_old) and the mean KL(pi_old || pi_w), at other weights w."""
        new = self._precise(self._network.forward(self._inputs, parameters))
        self._measured = parameters, self._ratios(new) - self.ratios
        improvement = (self._measured[1] * self._advantages).mean()
        if self._entropy_bonus:
            entropy = self._distribution.entropy
            improvement += self._entropy_bonus * (entropy(new).mean() - entropy(self._old).mean())
        if penalty := self._bound_penalty:
            improvement -= penalty.mean(new) - penalty.mean(self._old)
        kl = self._distribution.kl(self._old[self._new], new[self._new]).mean()
        return float(improvement), float(kl)

    def gradient_of(self, advantages: np.ndarray) -> Array:
        """Return the gradient of mean(ratio(w) * A) for other advantages, such as a cost's."""
        return self._linear.vjp(self._network.array(self._weighted_scores(advantages)))

    def gain_of(self, advantages: np.ndarray, parameters: Array) -> float:
        """Return by how much mean(ratio(w) * A) rises at other weights, for other advantages."""
        if self._measured[0] is not parameters:
            self.measure(parameters)
        return float((self._measured[1] * advantages).mean())

    def entropy(self) -> float:
        """Return the mean entropy of pi_old."""
        return float(self._distribution.entropy(self._old[self._new]).mean())

    def half_gradients(self) -> list[Array]:
        """Return the parts of the gradient that come from the batch's first and second half."""
        whole = self._gradient_at_outputs()
        first = whole * beside(whole, np.arange(len(whole)) < len(whole) // 2)[:, None]
        return [self._linear.vjp(self._network.array(half)) for half in (first, whole - first)]

    def _gradient_at_outputs(self) -> Array:
        """Return the gradient of L in the distributions' parameters, [steps, parameter_size]."""
        gradient = self._weighted_scores(self._advantages)
        if self._entropy_bonus:
            entropy_gradient = self._distribution.entropy_gradient(self._old)
            gradient += self._entropy_bonus / len(gradient) * entropy_gradient
        if self._bound_penalty:
            gradient -= self._bound_penalty.gradient(self._old) / len(gradient)
        return gradient

    def _weighted_scores(self, advantages: Array) -> Array:
        weights = self.ratios * advantages / len(self.ratios)
        return weights[:, None] * self._distribution.score(self._old, self._actions)

    def _ratios(self, outputs: Array) -> Array:
        log_prob = self._distribution.log_prob(outputs, self._actions)
        return namespace(log_prob).exp(log_prob - self._behaviour_log_prob)
