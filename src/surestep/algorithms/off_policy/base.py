"""The small things that a replay learner keeps: its unit of reward, and its next metrics.

One gradient step under ReF-ER, for any learner that can assess stored steps.

When a replay learner stores, warms up, steps and sweeps.

A chunk's gradient steps are taken while the next chunk is collected. So that one is collected by
a policy that is one chunk old, whether or not another core is there to do it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.data.batch import Batch
from surestep.data.replay_buffer import Backup, Experience, Layout, ReplayBuffer, Steps
from surestep.errors import log
from surestep.maths.arrays import Array, namespace, on_host, to_numpy
from surestep.maths.distributions import MASKED
from surestep.maths.drift import ImportanceStatistics, importance_statistics
from surestep.maths.refer import ReFER
from surestep.nets.factory import NetworkFactory, NetworkSpec
from surestep.nets.network import Inputs, ReplayNetwork, StateDict
from surestep.nets.normalizer import Normalizer
from surestep.nets.numpy.compiled import standardized
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec, View
from surestep.util.machine import keep_freed_memory
from surestep.util.seeds import Purpose, rng_for

OUTGROWN = 10


def _mean_square(rewards: np.ndarray) -> float:
    return float(np.square(rewards, dtype=np.float64).mean())


class RewardUnit:
    """The rewards' root mean square. Subtracting a mean would change when to end an episode."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._mean_square = enabled, 0.0

    @property
    def is_set(self) -> bool:
        return self._mean_square > 0

    @property
    def unit(self) -> float:
        return math.sqrt(self._mean_square) if self._enabled and self.is_set else 1.0

    def update(self, rewards: np.ndarray, share: float) -> None:
        """Rewards that are all 0 say nothing of their scale."""
        found = _mean_square(rewards) or self._mean_square or 1.0
        self._mean_square += share * (found - self._mean_square)

    def is_outgrown_by(self, rewards: np.ndarray) -> bool:
        return _mean_square(rewards) > OUTGROWN**2 * self._mean_square

    def state_dict(self) -> StateDict:
        return {"mean_square": np.array(self._mean_square)}

    def load_state_dict(self, state: StateDict) -> None:
        self._mean_square = float(state["mean_square"])


class Gauges:
    """The state of the rules, and what the samples since the last report showed."""

    _least: float
    _most: float

    def __init__(self, rules: ReFER) -> None:
        self._rules = rules
        self._start_anew()

    def note(self, ratios: np.ndarray, kl: np.ndarray) -> None:
        self._samples += len(ratios)
        self._kl += float(kl.sum(dtype=np.float64))
        self._least = min(self._least, float(ratios.min()))
        self._most = max(self._most, float(ratios.max()))

    def report(self, far_fraction: float) -> Metrics:
        rules, samples = self._rules, self._samples
        metrics = {
            "gradient_steps": rules.steps,
            "beta": rules.beta,
            "far_fraction": far_fraction,
            "c_max": rules.c_max if rules.ratio_clip else None,
            "kl": self._kl / samples if samples else None,
            "ratio_min": self._least if samples else None,
            "ratio_max": self._most if samples else None,
        }
        self._start_anew()
        return metrics

    def state_dict(self) -> StateDict:
        counts = self._rules.steps, self.reported_at, self._samples
        figures = self._rules.beta, self._kl, self._least, self._most
        return {"counts": np.array(counts, np.int64), "figures": np.array(figures)}

    def load_state_dict(self, state: StateDict) -> None:
        self._rules.steps, self.reported_at, self._samples = state["counts"].tolist()
        self._rules.beta, self._kl, self._least, self._most = state["figures"].tolist()

    def _start_anew(self) -> None:
        self.reported_at, self._samples = self._rules.steps, 0
        self._kl, self._least, self._most = 0.0, math.inf, 0.0


Networks = dict[str, ReplayNetwork]
Gradients = dict[str, Array]  # by the network's name


class Assessment(NamedTuple):
    """Stored steps as the networks now see them."""

    values: Array
    advantages: Array
    drift: ImportanceStatistics
    gradients: Callable[[Array], Gradients]  # of the loss, given the steps' targets


class OffPolicyLearner(BaseLearner):
    settings: Any
    _has_warned = False

    def __init__(self, settings: Any, spaces: Spaces, factory: NetworkFactory) -> None:
        assert settings.replay_size is not None
        assert settings.ratio_clip is not None
        self.settings, factory.compiles = settings, True
        factory.matches_modules = bool(
            spaces.observations.has_images or factory.network or settings.memory != "none"
        )
        super().__init__(settings, spaces, factory, self.policy_spec)
        self.networks: Networks = {"policy": cast(ReplayNetwork, self.policy.network)}
        if self.policy.network.is_portable:
            self.policy.standardize = standardized
        self.array = self.policy.network.array
        if settings.critic_only:
            self.normalizers.append(Normalizer(View(spaces.observations), settings))
        self.set_up(spaces, factory)
        if factory.made:
            self.policy.try_derivatives(second=False)
        self.optimizers = {name: network.adam() for name, network in self.networks.items()}
        sizes = settings.batch_size, settings.replay_size
        self.rules = ReFER(
            *sizes, settings.ratio_clip, settings.far_tolerance, settings.anneal_rate
        )
        self.gauges, self.reward_unit = Gauges(self.rules), RewardUnit(settings.normalize_rewards)

    @abstractmethod
    def policy_spec(self, spec: NetworkSpec, actions: ActionCodec) -> NetworkSpec:
        """With any further outputs. It ignores the observation, until its statistics are set."""

    @abstractmethod
    def set_up(self, spaces: Spaces, factory: NetworkFactory) -> None:
        """Add any critic to `networks`."""

    @abstractmethod
    def assess(self, steps: Steps) -> Assessment: ...

    @abstractmethod
    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        """In units of reward. Each row starts from its own state."""

    def gradient_step(
        self, memory: ReplayBuffer, rows: np.ndarray, targets: Array
    ) -> ImportanceStatistics:
        """Returns how far the policy was from those steps."""
        assessment = self.assess(memory.read(rows))
        gradients = assessment.gradients(targets)
        if math.isfinite(sum(float(each.dot(each)) for each in gradients.values())):
            for name, gradient in gradients.items():
                self.optimizers[name].step(gradient, *self.rate_and_decay(name))
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Gradient step {self.rules.steps + 1:,} overflowed. Such steps are skipped, so "
                "learning may stall. Check learning_rate, and the scale of the rewards."
            )
        self.remember(memory, rows, assessment)
        self.rules.update(memory.far_fraction)
        return assessment.drift

    def remember(self, memory: ReplayBuffer, rows: np.ndarray, assessment: Assessment) -> None:
        estimates = assessment.values, assessment.advantages, assessment.drift.ratios
        memory.refresh(rows, *map(to_numpy, (*estimates, assessment.drift.near)))

    def targets(self, memory: ReplayBuffer, minibatches: np.ndarray) -> Iterator[Array]:
        """Each minibatch's are asked for once the step before it has been taken."""
        rule = self.backup
        return (self.array(memory.targets(rows, rule)) for rows in minibatches)

    @property
    def backup(self) -> Backup:
        settings = self.settings
        trace = 0.0 if settings.returns == "one_step" else settings.trace_lambda
        return Backup(1 / self.reward_unit.unit, settings.gamma, trace, settings.returns != "gae")

    def rate_and_decay(self, network: str) -> tuple[float, float]:
        return self.settings.learning_rate * self.rules.annealing, self.settings.weight_decay

    def near_only(self, terms: Array, drift: ImportanceStatistics) -> Array:
        """Rule 1, for terms of a gradient. The mean is still over the whole minibatch."""
        return namespace(terms).where(drift.near, terms, 0) * (1 / len(terms))

    def with_penalty(self, gradient: Array, drift: ImportanceStatistics) -> Array:
        """Rule 2, for a gradient in the policy's parameters."""
        beta = self.rules.beta
        return beta * gradient + (1 - beta) / len(gradient) * drift.kl_gradient

    def drift(self, parameters: Array, steps: Steps) -> ImportanceStatistics:
        stored = self.array(steps.behaviour), self.array(steps.actions)
        is_reverse = self.settings.kl_direction == "reverse"
        return importance_statistics(
            self.policy.distribution, parameters, *stored, self.rules, is_reverse
        )

    def policy_inputs(self, steps: Steps) -> Inputs:
        invalid = steps.behaviour <= MASKED if self.policy.actions.options else None
        return self.policy.inputs_of(steps.observations, steps.states, steps.first_rows, invalid)

    def critic_inputs(self, observations: np.ndarray) -> Inputs:
        return Inputs(*self.normalizers[-1].read(observations, self.policy.standardize)).converted(
            self.array
        )

    def add_critic(
        self, factory: NetworkFactory, seen: ObservationCodec, outputs: np.ndarray, **options: Any
    ) -> None:
        settings = self.settings
        shape = seen, settings.hidden, outputs, Purpose.CRITIC_WEIGHTS, settings.output_gain
        spec = NetworkSpec(*shape, cnn=settings.cnn, activation=settings.activation, **options)
        self.networks["critic"] = cast(ReplayNetwork, factory.build(spec))

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        states = states[:, : self.policy.spec.state_size]
        values = self.state_values(self.networks, observations, states)
        return on_host(values) * self.reward_unit.unit

    def named_modules(self) -> dict[str, Stateful]:
        parts = {**super().named_modules(), **self.networks, "gauges": self.gauges}
        parts |= {f"{name}_optimizer": each for name, each in self.optimizers.items()}
        if self.settings.critic_only:
            parts["critic_normalizer"] = self.normalizers[-1]
        return {**parts, "reward_scale": self.reward_unit}


PERIOD = 1000  # gradient steps between sweeps, and between reports
BLOCK = 100  # gradient steps whose minibatches are drawn together
STATISTICS_ROWS = 1024


class ReplayLearner(OffPolicyLearner):
    reads_stored_targets = True

    def __init__(self, settings: Any, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        policy, distribution = self.policy, self.policy.distribution
        widths = policy.spec.state_size, distribution.action_size, distribution.parameter_size
        self.layout = Layout(self.rules.replay_size, spaces.observations.size, *widths)
        self.experience: Experience | None = None  # an agent that only predicts needs none
        self._starts_blind = not factory.has_whole_policy
        self._run = getattr(settings, "unroll", 1) if policy.spec.state_size else 1

    def steps_wanted(self) -> int:
        """Few enough that no report is passed over, and that a stop does not wait long."""
        settings = self.settings
        return min(settings.chunk_steps, math.ceil(PERIOD / 2 / settings.updates_per_step))

    def learn(self, batch: Batch) -> Metrics | None:
        self.update(batch)
        experience = self._experience()
        if self.is_last_batch:
            self.work_ahead()
        elif self.rules.steps // PERIOD == self.gauges.reported_at // PERIOD:
            return None
        self.updates += 1
        return self.gauges.report(experience.memory.far_fraction)

    def update(self, batch: Batch) -> Metrics:
        self.work_ahead()
        experience, warmup = self._experience(), self.settings.warmup_steps or 0
        experience.acting = {}
        experience.received += len(batch)
        if experience.skips_a_batch:
            experience.skips_a_batch = False
            return {}
        stored = experience.store(experience.open.take(batch))
        past_warmup = min(max(experience.received - warmup, 0), len(batch))
        experience.owed += past_warmup * self.settings.updates_per_step
        if experience.is_warm:
            experience.memory.keep(self._steps_to_keep(experience))
            self._catch_up_with_rewards(experience.memory, stored)
            self._assess_newest(experience.memory, stored)
        elif not (self._starts_blind or self.reward_unit.is_set):
            if 4 * experience.received >= warmup:
                self._set_statistics_early(experience)
        elif experience.received >= warmup:
            self._end_warmup(experience)
        return {}

    def work_ahead(self) -> None:
        """Take the gradient steps that are due before the next chunk is stored."""
        experience = self._experience()
        if experience.acting or not experience.is_warm:
            return
        experience.acting = self._acting_state()
        self.rules.replay_size = self._steps_to_keep(experience)
        start = self.rules.steps
        end = start + int(experience.owed + 1e-6)
        if end // PERIOD > start // PERIOD:  # the rest waits, so that the report is on the mark
            end -= end % PERIOD
        experience.owed -= end - start
        while (now := self.rules.steps) < end:
            self._take_steps(experience.memory, min(BLOCK, end - now, PERIOD - now % PERIOD))

    @property
    def is_ahead(self) -> bool:
        return bool(self.experience and self.experience.acting)

    @contextmanager
    def as_before_working_ahead(self) -> Iterator[None]:
        present = self._acting_state()
        try:
            self._load_acting_state(self._experience().acting)
            yield
        finally:
            self._load_acting_state(present)

    def new_experience(self) -> Experience:
        keep_freed_memory()
        self.experience = Experience(self.layout)
        return self.experience

    def on_warm(self) -> None:
        """The weights are now those that learning starts from."""

    def _steps_to_keep(self, experience: Experience) -> int:
        """The policy must stay near the whole memory, so the first steps would hold it back."""
        warmup, share = self.settings.warmup_steps or 0, self.settings.replay_share
        if share == 1:
            return self.layout.rows
        return min(self.layout.rows, warmup + int(share * (experience.received - warmup)))

    def _experience(self) -> Experience:
        return self.experience or self.new_experience()

    def _acting_state(self) -> dict[str, StateDict]:
        return {
            "policy": self.policy.network.state_dict(),
            "normalizer": self.policy.normalizer.state_dict(),
        }

    def _load_acting_state(self, state: dict[str, StateDict]) -> None:
        self.policy.network.load_state_dict(state["policy"])
        self.policy.normalizer.load_state_dict(state["normalizer"])

    def _take_steps(self, memory: ReplayBuffer, count: int) -> None:
        rng = rng_for(self.seed, Purpose.MINIBATCHES, self.rules.steps)
        rows = memory.draw(rng, count * self.settings.batch_size, self._run)
        if self.reads_stored_targets:
            following = memory.after(rows)
            self._value_tails(memory, np.unique(following[memory.is_tail(following)]))
        minibatches, ratios, kl = rows.reshape(count, -1), [], []
        for each, targets in zip(minibatches, self.targets(memory, minibatches), strict=True):
            drift = self.gradient_step(memory, each, targets)
            ratios.append(to_numpy(drift.ratios))
            kl.append(to_numpy(drift.kl))
        self.gauges.note(np.concatenate(ratios), np.concatenate(kl))
        if self.rules.steps % PERIOD == 0:
            self._move_statistics(memory, memory.draw(rng, STATISTICS_ROWS))
            memory.recount(self.rules)
            self._sweep(memory)

    def _end_warmup(self, experience: Experience) -> None:
        experience.store(experience.open.cut())
        if not self.reward_unit.is_set:  # trained weights keep the statistics that they know
            self._set_statistics(experience.memory)
        self.on_warm()
        self._assess_newest(experience.memory, experience.memory.used)
        experience.is_warm = True

    def _set_statistics_early(self, experience: Experience) -> None:
        """They change a user's own policy, so the steps that it took before are dropped.

        So is the next batch, which may hold actions that were pending.
        """
        experience.store(experience.open.cut())
        self._set_statistics(experience.memory)
        fresh = self.new_experience()
        fresh.received, fresh.skips_a_batch = experience.received, True

    def _set_statistics(self, memory: ReplayBuffer) -> None:
        rows = memory.newest_steps(memory.used)
        for part in self._minibatches(rows):
            for normalizer in self.normalizers:
                normalizer.update(memory.observations[part])
        self.reward_unit.update(memory.rewards(rows), 1.0)

    def _move_statistics(self, memory: ReplayBuffer, rows: np.ndarray) -> None:
        if share := self._statistics_share:
            for normalizer in self.normalizers:
                normalizer.update(memory.observations[rows], share)
            self.reward_unit.update(memory.rewards(rows), share)

    def _catch_up_with_rewards(self, memory: ReplayBuffer, stored: int) -> None:
        """Rewards that dwarf the warm-up's, such as a first goal's, would swamp Adam's moments."""
        unit, newest = self.reward_unit, memory.newest_steps(stored)
        if stored and self._statistics_share and unit.is_outgrown_by(memory.rewards(newest)):
            rewards = memory.rewards(memory.newest_steps(memory.used))
            if unit.is_outgrown_by(rewards):
                unit.update(rewards, 1.0)
                self._sweep(memory)

    @property
    def _statistics_share(self) -> float:
        return min(1.0, self.settings.statistics_rate * self.rate_and_decay("policy")[0])

    def _assess_newest(self, memory: ReplayBuffer, count: int) -> None:
        rows = memory.newest(count)
        is_tail = memory.is_tail(rows)
        for part in self._minibatches(rows[~is_tail]):
            self.remember(memory, part, self.assess(memory.read(part)))
        if count and self.reads_stored_targets:
            self._value_tails(memory, rows[is_tail])
            memory.sweep(self.backup, count)

    def _sweep(self, memory: ReplayBuffer) -> None:
        if self.reads_stored_targets:
            memory.sweep(self.backup)

    def _value_tails(self, memory: ReplayBuffer, rows: np.ndarray) -> None:
        for part in self._minibatches(rows):
            values = self.state_values(self.networks, *memory.read(part)[:2])
            memory.refresh_tails(part, to_numpy(values))

    def _minibatches(self, rows: np.ndarray) -> list[np.ndarray]:
        size = max(self.settings.batch_size, 128)
        return [rows[first : first + size] for first in range(0, len(rows), size)]
