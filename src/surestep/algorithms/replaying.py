"""When a replay learner stores, warms up, steps and sweeps.

A chunk's gradient steps are taken while the next chunk is collected. So that one is collected by
a policy that is one chunk old, whether or not another core is there to do it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from surestep.algorithms.learner import Metrics
from surestep.algorithms.off_policy import OffPolicyLearner
from surestep.machine import keep_freed_memory
from surestep.maths.arrays import to_numpy
from surestep.nets.network import State
from surestep.nets.workshop import Workshop
from surestep.replay.experience import Experience
from surestep.replay.layout import Layout
from surestep.replay.memory import ReplayMemory
from surestep.rollout.batch import Batch
from surestep.seeds import Purpose, random_stream
from surestep.settings.replay import Replay
from surestep.spaces import Spaces

PERIOD = 1000  # gradient steps between sweeps, and between reports
BLOCK = 100  # gradient steps whose minibatches are drawn together
STATISTICS_ROWS = 1024


class ReplayLearner(OffPolicyLearner):
    reads_stored_targets = True

    def __init__(self, settings: Replay, spaces: Spaces, workshop: Workshop) -> None:
        super().__init__(settings, spaces, workshop)
        policy, family = self.policy, self.policy.family
        widths = policy.design.state_size, family.action_size, family.parameter_size
        self.layout = Layout(self.rules.replay_size, spaces.observations.size, *widths)
        self.experience: Experience | None = None  # an agent that only predicts needs none
        self._starts_blind = not workshop.has_whole_policy
        self._run = getattr(settings, "unroll", 1) if policy.design.state_size else 1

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

    def _acting_state(self) -> dict[str, State]:
        return {"policy": self.policy.network.state(), "normalizer": self.policy.normalizer.state()}

    def _load_acting_state(self, state: dict[str, State]) -> None:
        self.policy.network.load_state(state["policy"])
        self.policy.normalizer.load_state(state["normalizer"])

    def _take_steps(self, memory: ReplayMemory, count: int) -> None:
        stream = random_stream(self.seed, Purpose.MINIBATCHES, self.rules.steps)
        rows = memory.draw(stream, count * self.settings.batch_size, self._run)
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
            self._move_statistics(memory, memory.draw(stream, STATISTICS_ROWS))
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

    def _set_statistics(self, memory: ReplayMemory) -> None:
        rows = memory.newest_steps(memory.used)
        for part in self._minibatches(rows):
            for normalizer in self.normalizers:
                normalizer.update(memory.observations[part])
        self.reward_unit.update(memory.rewards(rows), 1.0)

    def _move_statistics(self, memory: ReplayMemory, rows: np.ndarray) -> None:
        if share := self._statistics_share:
            for normalizer in self.normalizers:
                normalizer.update(memory.observations[rows], share)
            self.reward_unit.update(memory.rewards(rows), share)

    def _catch_up_with_rewards(self, memory: ReplayMemory, stored: int) -> None:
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

    def _assess_newest(self, memory: ReplayMemory, count: int) -> None:
        rows = memory.newest(count)
        is_tail = memory.is_tail(rows)
        for part in self._minibatches(rows[~is_tail]):
            self.remember(memory, part, self.assess(memory.read(part)))
        if count and self.reads_stored_targets:
            self._value_tails(memory, rows[is_tail])
            memory.sweep(self.backup, count)

    def _sweep(self, memory: ReplayMemory) -> None:
        if self.reads_stored_targets:
            memory.sweep(self.backup)

    def _value_tails(self, memory: ReplayMemory, rows: np.ndarray) -> None:
        for part in self._minibatches(rows):
            values = self.state_values(self.networks, *memory.read(part)[:2])
            memory.refresh_tails(part, to_numpy(values))

    def _minibatches(self, rows: np.ndarray) -> list[np.ndarray]:
        size = max(self.settings.batch_size, 128)
        return [rows[first : first + size] for first in range(0, len(rows), size)]
