"""The base of the off-policy learners: a replay buffer, a schedule, and target networks.

Each batch, which is called a chunk, goes into the replay buffer. After the warm-up, every step of
a chunk earns `updates_per_step` gradient steps on minibatches from that buffer.

A chunk's gradient steps are taken while the next chunk is collected. So each chunk is collected by
a policy that is one chunk old, whether or not another core is there to collect it.

Every `REPORT_EVERY` (1,000) gradient steps, the statistics move and a row of metrics is logged.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.off_policy.networks import (
    Gradients,
    LearnerNetworks,
    Networks,
    TargetNetworks,
)
from surestep.algorithms.off_policy.schedule import REPORT_EVERY, ReplayStrategy, UpdateSchedule
from surestep.algorithms.reward_scaling import RewardScale
from surestep.data.batch import Batch
from surestep.data.replay_buffer import ReplayBuffer, ReplayLayout, ReplaySample
from surestep.errors import log
from surestep.maths.arrays import Array, on_host
from surestep.nets.actor import Actor
from surestep.nets.factory import NetworkFactory, Workload
from surestep.nets.network import StateDict
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.spaces import Spaces
from surestep.storage.archive import Archive
from surestep.util.machine import in_a_thread
from surestep.util.seeds import Purpose, rng_for

DRAWN_TOGETHER = 100  # the most gradient steps whose minibatches are drawn at once
STATISTICS_STEPS = 1024  # the sample from which the observation and reward scales move


class OffPolicyLearner(BaseLearner):
    """Learns from a replay buffer. A subclass defines `loss` and `state_values`.

    A subclass may also define `gradients`, as a faster way to the gradient of `loss`. One whose
    targets are not single numbers replaces `take_steps`, `store` and `values` instead.

    Args:
        settings: The algorithm's settings.
        spaces: The observation and action spaces.
        factory: What built the networks.
        networks: The policy and any critic.
        strategy: What is kept and corrected for each replayed step. The default is nothing.
        target_delay: As the setting of that name. With 0 there are no target networks.
        trained: The names of the networks that get an optimiser and a target. The default is all.
    """

    settings: OffPolicyAlgorithm

    def __init__(
        self,
        settings: OffPolicyAlgorithm,
        spaces: Spaces,
        factory: NetworkFactory,
        networks: LearnerNetworks,
        strategy: ReplayStrategy | None = None,
        target_delay: float = 0.0,
        trained: Collection[str] | None = None,
    ) -> None:
        super().__init__(settings, spaces, factory, networks.policy)
        self.policy.check_derivatives(needs_second=False)
        self.networks, self.normalizers = networks, networks.normalizers
        own = {name: networks[name] for name in trained or networks}
        self.optimizers = {name: network.adam() for name, network in own.items()}
        self.strategy = strategy or ReplayStrategy()
        self.targets = TargetNetworks(own, 0 if self.strategy.stores_targets else target_delay)
        self.schedule = UpdateSchedule(settings)
        self.reward_scale = RewardScale(settings.normalize_rewards)
        self.array = self.policy.network.array
        self._replay: ReplayBuffer | None = None  # an agent that only predicts needs none
        # The policy that collects the next chunk, once learning has gone past it.
        self._collecting: dict[str, StateDict] = {}
        self._has_warned = False

    @classmethod
    def network_workload(cls) -> Workload:
        has_fast_gradients = cls.gradients is not OffPolicyLearner.gradients
        return Workload.MINIBATCHES if has_fast_gradients else Workload.AUTOGRAD

    # What an algorithm defines.

    def loss(self, sample: ReplaySample, targets: Array) -> Array:
        """Return a minibatch's loss as a torch scalar. `targets` [batch] estimate Q(s, a)."""
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        """Return V(s) [batch] in scaled rewards, by the learner's or by the target networks."""
        raise NotImplementedError(f"{type(self).__name__} must define state_values.")

    def gradients(self, sample: ReplaySample, targets: Array) -> tuple[Gradients, Any]:
        """Return the gradient of `loss` for each network, and the sample's `estimates`."""
        gradients = self.networks.gradients_of(lambda: self.loss(sample, targets))
        return gradients, self.estimates(sample)

    def estimates(self, sample: ReplaySample) -> Any:
        """Return what the strategy keeps for each step of a sample, by the present networks."""
        return None

    def optimizer_settings(self, network: str) -> tuple[float, float]:
        """Return the learning rate and the weight decay of the network with this name."""
        return self.settings.learning_rate * self.strategy.annealing, self.settings.weight_decay

    # Gradient steps.

    def gradient_step(self, rows: np.ndarray, targets: Array) -> None:
        """Take one Adam step for each network, on these rows of the replay buffer."""
        gradients, estimates = self.gradients(self.replay.read(rows), targets)
        if self.are_finite(gradients.values()):
            for name, gradient in gradients.items():
                self.optimizers[name].step(gradient, *self.optimizer_settings(name))
        self.strategy.after_step(rows, estimates)

    def are_finite(self, gradients: Iterable[Array]) -> bool:
        """Return whether a step may be taken. The first time that one may not, say so."""
        if math.isfinite(sum(float(gradient.dot(gradient)) for gradient in gradients)):
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Gradient step {self.strategy.gradient_steps + 1:,} overflowed. Such steps are "
                "skipped, so learning may stall. Check learning_rate, and the scale of the rewards."
            )
        return False

    def learn_while_collecting(self) -> None:
        """Take the gradient steps that are due before the next chunk is stored."""
        if self._collecting or not self.schedule.is_warm:
            return
        self._collecting = self._policy_state()
        end = self.schedule.take_pending(self.strategy.gradient_steps)
        while (done := self.strategy.gradient_steps) < end:
            self.take_steps(min(DRAWN_TOGETHER, end - done, REPORT_EVERY - done % REPORT_EVERY))

    def take_steps(self, count: int) -> None:
        """Draw `count` minibatches, and take a gradient step on each.

        The strategy's hooks do nothing in plain replay. An algorithm's own file says which
        strategy it has.
        """
        replay, strategy = self.replay, self.strategy
        rng = rng_for(self.seed, Purpose.MINIBATCHES, strategy.gradient_steps)
        run_length = getattr(self.settings, "unroll", 1) if self.policy.spec.state_size else 1
        drawn = replay.draw(rng, count * self.settings.batch_size, run_length)
        minibatches = drawn.reshape(count, -1)
        strategy.before_steps(minibatches, self.schedule.steps_to_keep)
        for rows, targets in zip(minibatches, self._value_targets(minibatches), strict=True):
            self.gradient_step(rows, targets)
        strategy.after_steps()
        if strategy.gradient_steps % REPORT_EVERY == 0:
            self._move_statistics(replay.draw(rng, STATISTICS_STEPS))
            strategy.refresh()

    def _value_targets(self, minibatches: np.ndarray) -> Iterator[Array]:
        """Yield each minibatch's targets, once the gradient step before it has been taken."""
        if self.strategy.stores_targets:
            yield from (self.array(self.strategy.stored_targets(rows)) for rows in minibatches)
        elif self.targets.steps_at_once > 1:
            yield from self._targets_ahead(minibatches, self.targets.steps_at_once)
        else:
            for rows in minibatches:
                yield self._td_targets(rows)
                self.targets.after_steps(1, self.strategy.gradient_steps)

    def _td_targets(self, rows: np.ndarray) -> Array:
        """Return r + gamma (1 - terminated) V(s'), by the target networks."""
        replay = self.replay
        next_observations = replay.observations.take(replay.after(rows), 0)
        next_states = replay.states.take(replay.after(rows), 0) if replay.states.size else None
        next_values = self.state_values(
            self.targets or self.networks, next_observations, next_states
        )
        discounts = replay.discounts(rows, self.settings.gamma)
        rewards = replay.rewards(rows) / self.reward_scale.scale
        return self.array(rewards) + self.array(discounts) * next_values

    def _targets_ahead(self, minibatches: np.ndarray, size: int) -> Iterator[Array]:
        """Move slow target networks once for `size` steps, whose targets another core computes."""
        groups = [minibatches[first : first + size] for first in range(0, len(minibatches), size)]

        def start(group: np.ndarray) -> Callable[[], Array]:
            if self.policy.network.concurrency == "process":
                return in_a_thread(lambda: self._td_targets(group.ravel()).reshape(group.shape))
            return lambda: [self._td_targets(rows) for rows in group]

        wait = start(groups[0])
        for number, group in enumerate(groups, 1):
            targets = wait()
            self.targets.after_steps(len(group), self.strategy.gradient_steps)
            if number < len(groups):
                wait = start(groups[number])
            yield from targets

    # Storing chunks, and the warm-up.

    def steps_wanted(self) -> int:
        return self.schedule.chunk_steps

    def learn(self, batch: Batch) -> Metrics | None:
        """Store a chunk. Returns metrics every `REPORT_EVERY` gradient steps, and at the end."""
        self.update(batch)
        if self.loop_context.is_last:
            self.learn_while_collecting()
        elif not self.strategy.report_is_due:
            return None
        self.updates += 1
        return self.report()

    def report(self) -> Metrics:
        """Return the metrics of the gradient steps since the last row."""
        return self.strategy.report()

    def update(self, batch: Batch) -> Metrics:
        self.learn_while_collecting()  # unless that was done while this chunk was collected
        self._collecting = {}
        if self.schedule.receive(len(batch)):
            self.store(batch)
        return {}

    def store(self, batch: Batch) -> None:
        """Add a chunk to the replay buffer, and end the warm-up when that is due."""
        schedule, replay = self.schedule, self.replay
        stored = replay.add(batch)
        if schedule.is_warm:
            replay.keep(schedule.steps_to_keep)
            self._catch_up_with_rewards(stored)
            self.strategy.on_stored(stored)
        elif self.policy.is_user_policy and not self.reward_scale.is_set:
            # The statistics change such a policy, so its earlier steps are dropped. So is the next
            # chunk, which may hold actions that were pending.
            if 4 * schedule.received >= schedule.warmup:
                self._set_statistics()
                replay.clear()
                schedule.skips_a_chunk, schedule.pending = True, 0.0
        elif schedule.received >= schedule.warmup:
            self._set_statistics()
            self.end_warmup()

    def take_in_demonstrations(self, batch: Batch) -> None:
        """Keep the episodes in the replay buffer. The warm-up follows, as if it were empty."""
        self.reward_scale.update(batch.rewards, 1.0)  # and so the observations' statistics stay
        self.store(batch)

    def end_warmup(self) -> None:
        """Store the episodes under way, and get ready for the first gradient step."""
        self.replay.flush()
        self.targets.copy_weights()  # `init` may have replaced the networks' weights
        self.strategy.on_stored(self.replay.used)
        self.schedule.is_warm = True

    def _set_statistics(self) -> None:
        """Store the episodes under way, and set the observation and reward scales."""
        self.replay.flush()
        if self.reward_scale.is_set:  # trained weights keep the statistics that they know
            return
        rows = self.replay.newest_steps(self.replay.used)
        for part in self.in_parts(rows):
            for normalizer in self.normalizers:
                normalizer.update(self.replay.observations[part])
        self.reward_scale.update(self.replay.rewards(rows), 1.0)

    def _move_statistics(self, rows: np.ndarray) -> None:
        if share := self._statistics_share:
            for normalizer in self.normalizers:
                normalizer.update(self.replay.observations[rows], share)
            self.reward_scale.update(self.replay.rewards(rows), share)

    def _catch_up_with_rewards(self, stored: int) -> None:
        """Rescale at once for rewards so far above the warm-up's that they would swamp Adam."""
        scale, replay = self.reward_scale, self.replay
        newest = replay.rewards(replay.newest_steps(stored))
        if stored and self._statistics_share and scale.is_outgrown_by(newest):
            rewards = replay.rewards(replay.newest_steps(replay.used))
            if scale.is_outgrown_by(rewards):
                scale.update(rewards, 1.0)
                self.strategy.on_rescaled()

    @property
    def _statistics_share(self) -> float:
        """The weight of a new sample in the observation and reward scales, from 0 to 1."""
        return min(1.0, self.settings.statistics_rate * self.optimizer_settings("policy")[0])

    def in_parts(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split many rows into parts of about a minibatch, which bounds the memory of a pass."""
        size = max(self.settings.batch_size, 128)
        return [rows[first : first + size] for first in range(0, len(rows), size)]

    # What the agent asks for.

    @property
    def replay(self) -> ReplayBuffer:
        """The replay buffer, which is allocated when it is first needed."""
        if self._replay is None:
            columns, on_evict = self.strategy.estimate_columns, self.strategy.on_evict
            self._replay = ReplayBuffer(
                self.policy, self.schedule.capacity, estimates=columns, on_evict=on_evict
            )
            self.strategy.attach(self._replay)
        return self._replay

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        states = states[:, : self.policy.spec.state_size]
        values = self.state_values(self.networks, observations, states)
        return on_host(values) * self.reward_scale.scale

    def actor_for_collecting(self, on_cpu: bool) -> Actor:
        if not self._collecting:
            return self.policy.actor(on_cpu)
        present = self._policy_state()
        try:
            self._load_policy_state(self._collecting)
            return self.policy.actor(on_cpu)
        finally:
            self._load_policy_state(present)

    def warmup_to_announce(self) -> int:
        return self.schedule.warmup

    def warn_if_run_is_short(self, steps: int) -> None:
        if (steps - self.schedule.warmup) * self.settings.updates_per_step < 1:
            log.warning(
                f"After a warm-up of {self.schedule.warmup:,} steps, a run of {steps:,} takes no "
                "gradient step, so nothing will be learned. Raise steps, or lower warmup_steps."
            )

    def check_replay_fits(self, taken: int = 0) -> int:
        extras = self.strategy.estimate_columns, self.strategy.bytes_per_row
        layout = ReplayLayout(self.schedule.capacity, self.policy.step_sizes, *extras)
        layout.refuse_if_too_large(taken)
        return layout.nbytes

    def stateful_modules(self) -> dict[str, Stateful]:
        # "gauges" is the strategy's name in the file format.
        modules = {**super().stateful_modules(), **self.networks, "gauges": self.strategy}
        modules |= {f"{name}_optimizer": each for name, each in self.optimizers.items()}
        modules |= {f"{name}_target": each for name, each in self.targets.items()}
        if self.settings.critic_only:
            modules["critic_normalizer"] = self.normalizers[-1]
        return modules | {"reward_scale": self.reward_scale}

    def save_replay_to(self, archive: Archive) -> None:
        if self._replay is None and not self.schedule.received:
            return
        replay = self.replay
        archive.add("replay", self.schedule.state_dict(replay.head, replay.used))
        for name, state in {"open": replay.open_episodes.state_dict(), **self._collecting}.items():
            archive.add(f"replay/{name}", state)
        replay.save_to(archive)
        archive.bulk.update(self.strategy.filled_arrays())

    def load_replay_from(self, archive: Archive) -> None:
        if not (state := archive.under("replay")):
            return
        self.replay.restore(*self.schedule.load_state_dict(state), archive)
        self.replay.open_episodes.load_state_dict(archive.under("replay/open"))
        archive.fill(self.strategy.filled_arrays())
        self.strategy.on_restored()
        if archive.under("replay/policy"):
            self._collecting = {
                name: archive.under(f"replay/{name}") for name in self._policy_state()
            }

    def _policy_state(self) -> dict[str, StateDict]:
        return {name: each.state_dict() for name, each in super().stateful_modules().items()}

    def _load_policy_state(self, state: dict[str, StateDict]) -> None:
        for name, module in super().stateful_modules().items():
            module.load_state_dict(state[name])
