"""The learner of Soft TRPO and SAC, which differ only in their policy step.

Gradient steps go in rounds of up to `ROUND_STEPS`, so that two cores seldom wait for each other:

1. The policy and the target networks give the targets of all the round's minibatches. With n steps
   of rewards R, a target is the distribution of
   R + gamma^n (Z(s', a') + temperature * (entropy(s') - target entropy)).
   The target entropy is subtracted so that the bonus is no reason to end or to prolong an episode.
2. The policy takes the steps that are due.
3. The critics take their Adam steps, and the target networks catch up.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from surestep.algorithms.costs import EpisodeCosts, Multipliers
from surestep.algorithms.learner import Metrics, Stateful, linear_schedule
from surestep.algorithms.off_policy.hindsight import Hindsight
from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.networks import LearnerNetworks
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.algorithms.off_policy.schedule import REPORT_EVERY
from surestep.algorithms.off_policy.soft.critic import CRITICS, SoftCritic
from surestep.algorithms.off_policy.soft.objective import (
    LinearizedObjective,
    SoftObjective,
    States,
    Temperature,
)
from surestep.algorithms.off_policy.soft.sac import AdamUpdate
from surestep.algorithms.off_policy.soft.soft_trpo import TrustRegionUpdate
from surestep.algorithms.reward_scaling import ReturnBound
from surestep.algorithms.search import Search
from surestep.data.batch import Batch
from surestep.data.replay_buffer import LONGEST_EPISODE, ReplaySample
from surestep.errors import InputError
from surestep.maths.arrays import Array, namespace, on_host, to_numpy
from surestep.maths.distributions import MASKED, ActionDistribution, Gaussian
from surestep.nets.exploration import HeldNoise
from surestep.nets.factory import NetworkFactory, Workload
from surestep.nets.network import Inputs, StateDict
from surestep.nets.spec import NetworkSpec
from surestep.settings.limits import limits_of
from surestep.settings.soft import ROUND_STEPS, SAC, SoftTRPO
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, rng_for

EPISODE_PART = 100  # steps, after which the critics may learn from an episode that is under way
SEARCH_ROWS = 1000  # the earlier steps that the search compares new ones with
VALUE_DRAWS = 32  # the actions over which `values` averages


class Minibatches(NamedTuple):
    """What the critics learn from. See `SoftCritic.loss`."""

    inputs: Inputs
    heads: Array
    targets: Array
    cost_targets: dict[str, Array] = {}  # noqa: RUF012


class SoftLearner(OffPolicyLearner):
    """A soft actor-critic with a categorical critic, whose policy TRPO's step or Adam moves."""

    settings: SoftTRPO | SAC

    def __init__(self, settings: SoftTRPO | SAC, spaces: Spaces, factory: NetworkFactory) -> None:
        self.refer = None
        if isinstance(settings, SAC) and settings.ratio_clip:
            self.refer = ReFERReplay(self, settings, stores_targets=False)
        networks = LearnerNetworks(settings, spaces, factory, _blind_at_first, self._exploration)
        if type(networks.policy.actions.continuous) is not Gaussian:
            raise InputError(
                f"{settings.name} needs a Gaussian for Box actions, squashed by tanh or not. "
                "vracer takes other distributions."
            )
        self.critic = SoftCritic(settings, spaces, networks)
        delay = settings.target_delay
        trained = [*CRITICS, *self.critic.cost_critics]
        super().__init__(settings, spaces, factory, networks, self.refer, delay, trained)
        self.policy_update = (
            AdamUpdate(settings, networks, self.refer, self.are_finite)
            if isinstance(settings, SAC)
            else TrustRegionUpdate(settings, networks)
        )
        self.temperature = Temperature(settings, self.critic)
        self.return_bound, self.search = ReturnBound(settings.gamma), Search()
        limits = limits_of(settings)
        self.costs = EpisodeCosts(limits) if limits else None
        self._multipliers = Multipliers(len(limits))
        self._cost_bounds = {name: ReturnBound(settings.gamma) for name in self.critic.cost_critics}
        self.hindsight = Hindsight(spaces.observations) if settings.hindsight else None
        # The progress when the last chunk was stored, so that it is the same whether the gradient
        # steps are taken during the next chunk or after it.
        self._progress, self._entropy, self._has_masks = 0.0, 0.0, False

    @classmethod
    def network_workload(cls) -> Workload:
        return Workload.MINIBATCHES

    # Gradient steps.

    def take_steps(self, count: int) -> None:
        strategy, size, delay = self.strategy, self.settings.batch_size, self.settings.policy_delay
        rng = rng_for(self.seed, Purpose.MINIBATCHES, strategy.gradient_steps)
        end = strategy.gradient_steps + count
        self.critic.charge_for_costs(self._multipliers.values)
        while (done := strategy.gradient_steps) < end:
            steps = min(ROUND_STEPS - done % ROUND_STEPS, end - done)
            rows = self._draw(rng, steps * size).reshape(steps, size)
            strategy.before_steps(rows, self.schedule.steps_to_keep)
            minibatches, estimates = self.minibatches(rows.ravel(), rng)
            due = (done + steps) // delay - done // delay if self._may_move(done) else 0
            self._improve(minibatches, [self._draw_states(rng) for _ in range(due)])
            for step, each in zip(rows, estimates, strict=True):
                strategy.after_step(step, each)
            strategy.after_steps()
            self.targets.after_steps(steps, strategy.gradient_steps)
        if strategy.gradient_steps % REPORT_EVERY == 0:
            strategy.refresh()

    def _improve(self, minibatches: Minibatches, policy_samples: list[States]) -> None:
        """Take a round's steps of the policy, and then those of the critics."""

        def improve_policy(critic: SoftCritic) -> None:
            for states in policy_samples:
                self._improve_policy(critic, states)

        def fit_critics() -> None:
            self.networks.map(lambda name: self._fit(name, minibatches), list(self.optimizers))

        if policy_samples and self.networks.is_too_small_to_split(self.policy_update.batch_size):
            # The policy gets one core and the critics the other, which gives the same result.
            jobs = partial(improve_policy, self.critic.frozen()), fit_critics
            self.networks.map(lambda job: job(), jobs)
        else:
            improve_policy(self.critic)
            fit_critics()

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.replay.draw_recent(rng, count, self.settings.recent_steps)

    def minibatches(
        self, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[Minibatches, list[Any]]:
        """Return what the critics learn at these rows, and each minibatch's ReF-ER estimates."""
        replay, array = self.replay, self.array
        sample, steps = replay.read(rows), np.full(len(rows), self.settings.n_step)
        goals = self.hindsight and self.hindsight.draw(replay, rows, rng)
        if goals:
            steps[goals.samples] = 1  # the later actions were aimed at another goal
        ahead = rows, steps, self.settings.gamma, self._has_masks
        rewards, discounts, next_rows = replay.look_ahead(*ahead)
        following = replay.read(next_rows)
        if goals:
            rewards[goals.samples] = goals.rewards(following.observations)
            discounts[goals.terminating(rewards[goals.samples])] = 0
            goals.relabel(sample.observations, following.observations)
        # A truncated episode's last observation has no action mask, so the step's own stands in.
        at_tail = replay.is_tail(next_rows)
        following.behaviour[at_tail] = sample.behaviour[at_tail]
        next_states = States(following, self.policy.distribution.noise(rng, len(rows)))
        rewards /= self.return_bound.scale

        costs = {
            name: replay.costs_ahead(cost, *ahead) / bound.scale
            for cost, (name, bound) in enumerate(self._cost_bounds.items())
        }

        def targets_of(part: slice) -> list[Array]:
            objective = self._objective(next_states.part(part))
            bonus = self.temperature.surplus(objective) @ self.temperature.values
            bonus *= self.search.is_over  # until then, the temperature has no scale
            following = (
                self.targets or self.networks,
                objective.critic_inputs(objective.present),
                objective.head_weights(objective.present),
            )
            paid = {"": rewards[part] + discounts[part] * bonus} | {
                x: costs[x][part] for x in costs
            }
            return [
                self.critic.targets(*following, array(each), array(discounts[part]), name)
                for name, each in paid.items()
            ]

        parts = self.networks.map(targets_of, self.networks.parts(len(rows)))
        targets = list(map(namespace(parts[0][0]).vstack, zip(*parts, strict=True)))
        size = self.settings.batch_size
        estimates: list[Any] = [None] * (len(rows) // size)
        if self.refer:
            estimates = [self.estimates(replay.read(each)) for each in rows.reshape(-1, size)]
            near = np.concatenate([to_numpy(each.importance.near) for each in estimates])
            targets = [each * array(near)[:, None] for each in targets]
        states = self.networks.critic_inputs(sample.observations)
        taken = self.critic.at_samples(states, array(sample.actions))
        return Minibatches(
            *taken, targets[0], dict(zip(costs, targets[1:], strict=True))
        ), estimates

    def _fit(self, name: str, minibatches: Minibatches) -> None:
        """Take one critic's Adam steps."""
        settings, size = self.settings, self.settings.batch_size
        rate = settings.learning_rate * self.strategy.annealing
        rate = linear_schedule(rate, settings.final_learning_rate_fraction, self._progress)
        targets = minibatches.cost_targets.get(name, minibatches.targets)
        columns: tuple[Any, ...] = minibatches.inputs, minibatches.heads, targets
        for first in range(0, len(minibatches.targets), size):
            gradient = self.critic.gradient(name, *(x[first : first + size] for x in columns))
            if self.are_finite([gradient]):
                self.optimizers[name].step(gradient, rate, settings.weight_decay)

    def _draw_states(self, rng: np.random.Generator) -> States:
        """Draw the sample of one policy step."""
        rows = self._draw(rng, self.policy_update.batch_size)
        states = States(self.replay.read(rows), self.policy.distribution.noise(rng, len(rows)))
        if goals := self.hindsight and self.hindsight.draw(self.replay, rows, rng):
            goals.relabel(states.sample.observations)
        return states

    def _improve_policy(self, critic: SoftCritic, states: States) -> None:
        """Take one step of the policy, and one of the temperatures."""
        penalty, count = self.settings.behaviour_penalty or 0.0, len(states.noise)
        linearize = partial(LinearizedObjective, critic, self.temperature, penalty=penalty)
        parts = self.networks.map(linearize, list(map(states.part, self.networks.parts(count))))
        self.policy_update.step(parts, self._progress)
        objectives = [part.objective for part in parts]
        surplus = np.vstack(list(map(self.temperature.surplus, objectives))).mean(0)
        self.temperature.update(surplus, self.settings.policy_delay)
        entropy = sum(float(each.present.entropies.sum()) for each in objectives) / count
        self._entropy = entropy if math.isfinite(entropy) else 0.0

    def _objective(self, states: States) -> SoftObjective:
        return LinearizedObjective(self.critic, self.temperature, states).objective

    def estimates(self, sample: ReplaySample) -> Estimates:
        """Return the importance ratios that ReF-ER keeps. It needs no values here."""
        assert self.refer is not None
        parameters = self.policy.network.forward(self.policy.inputs(sample))
        unused = np.zeros(len(parameters), np.float32)
        return Estimates(unused, unused, self.refer.importance(parameters, sample))

    # Storing chunks, and exploring.

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        if self.costs:  # and not in `store`, which also gets a teacher's episodes
            self.costs.take_in(batch)
            self.search.is_over |= bool((self.costs.estimate > self.costs.limits).any())
            if self.schedule.is_warm and self._may_move(self.strategy.gradient_steps):
                self._multipliers.update(self.costs)
        return metrics

    def _may_move(self, gradient_steps: int) -> bool:
        """Return whether the policy takes steps yet."""
        return self.search.is_over and gradient_steps >= (self.settings.critic_warmup or 0)

    def store(self, batch: Batch) -> None:
        replay, schedule = self.replay, self.schedule
        self._progress = self.progress
        self._has_masks |= bool((batch.behaviour <= MASKED).any())
        if batch.ends_return.any():
            self.critic.takes_lower = self.search.is_over = True
        self.return_bound.update(batch)
        for cost, bound in enumerate(self._cost_bounds.values()):
            bound.update(batch.paid_in(cost))
        if hindsight := self.hindsight:
            hindsight.examine(batch)
            self.return_bound.expect(hindsight.goal_reward, repeats=not hindsight.ends_at_goal)
            self.search.is_over |= not hindsight.is_off
        for normalizer in self.normalizers:
            normalizer.update(batch.observations)
        # Hindsight needs an episode's later goals, and a cut loses an action mask.
        is_kept_whole = self.hindsight or self._has_masks
        stored = replay.add(batch, longest=LONGEST_EPISODE if is_kept_whole else EPISODE_PART)
        if schedule.is_warm:
            replay.keep(schedule.steps_to_keep)
            self.strategy.on_stored(stored)
        elif schedule.received >= schedule.warmup:
            self.end_warmup()
            stored = replay.used  # with the episodes that were under way
        if not self.search.is_over:
            rows = replay.newest_steps(stored + SEARCH_ROWS)
            self.search.examine(replay.rewards(rows), self.critic.continuous(replay.actions[rows]))

    def _exploration(self, distribution: ActionDistribution) -> HeldNoise | None:
        if self.refer or not self.settings.hold_noise:
            return None
        return self.search.noise(self.policy.actions.options + self.policy.actions.continuous_size)

    # What the agent asks for.

    def report(self) -> Metrics:
        temperature = self.temperature.values[int(self.policy.actions.continuous_size > 0)]
        own = {"entropy": self._entropy or None, "temperature": float(temperature)}
        if self.schedule.is_warm:
            self.search.tell_if_under_way(self.schedule.received)
        own |= self.costs.report() if self.costs else {}
        return super().report() | self.policy_update.report() | own

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        unmasked = np.zeros((len(observations), self.policy.actions.options), bool)
        return self.masked_values(observations, states, unmasked)

    def masked_values(
        self, observations: np.ndarray, states: np.ndarray, invalid: np.ndarray
    ) -> np.ndarray:
        """Return the mean of Q(s, a) over the policy's actions, from the same draws each time."""
        noise = self.policy.distribution.noise(rng_for(self.seed, Purpose.PREDICTION), VALUE_DRAWS)
        values = []
        for observation, illegal in zip(observations, invalid, strict=True):
            logits = np.zeros((VALUE_DRAWS, self.policy.distribution.parameter_size), np.float32)
            logits[:, np.flatnonzero(illegal)] = MASKED
            sample = ReplaySample(np.tile(observation, (VALUE_DRAWS, 1)), logits, logits, logits)
            objective = self._objective(States(sample, noise))
            q = self.critic.q(
                objective.critic_inputs(objective.present), dict.fromkeys(CRITICS, 0.5)
            )
            values.append(on_host(objective.head_weights(objective.present) * q).sum(1).mean())
        return np.array(values) * self.return_bound.scale

    def stateful_modules(self) -> dict[str, Stateful]:
        modules = super().stateful_modules() | self.policy_update.stateful_modules()
        modules |= {
            "temperature": self.temperature,
            "soft": self,
            "search": self.search,
            "reward_scale": self.return_bound,
        }
        if self.costs:
            modules |= {"episode_costs": self.costs, "multipliers": self._multipliers}
            modules |= {f"{name}_scale": each for name, each in self._cost_bounds.items()}
        return modules | ({"hindsight": self.hindsight} if self.hindsight else {})

    def state_dict(self) -> StateDict:
        return {
            "figures": np.array([self._progress, self._entropy]),
            "flags": np.array([self._has_masks, self.critic.takes_lower]),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._progress, self._entropy = state["figures"].tolist()
        self._has_masks, self.critic.takes_lower = state["flags"].tolist()


def _blind_at_first(spec: NetworkSpec, _: object) -> NetworkSpec:
    return replace(spec.with_heads(np.zeros(0), 0.0), layer_norm=True)
