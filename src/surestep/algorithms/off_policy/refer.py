"""ReF-ER as a replay strategy: what V-RACER, RACER, DDPG and NAF keep for each stored step.

The rules themselves are in `maths/refer.py`. This file applies them to a replay buffer. Each row
holds the value, the advantage and the importance ratio that it had when it was last sampled, and
its Retrace target (`maths.retrace`):

    Q[t] = r[t] + gamma (V[t+1] + lambda min(1, rho[t+1]) (Q[t+1] - A[t+1] - V[t+1]))

A row's target is renewed from the next row whenever the row is sampled. Every `REPORT_EVERY`
gradient steps, all targets are renewed from the last row to the first.

A "tail" is the row after a truncated episode's last step. It holds only the last observation and
its value, from which the episode's targets bootstrap.
"""

import math
from typing import NamedTuple

import numpy as np

from surestep.algorithms.learner import Metrics
from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.schedule import ReplayStrategy
from surestep.data.replay_buffer import ReplayBuffer, ReplaySample
from surestep.maths.arrays import Array, to_numpy
from surestep.maths.refer import FarCount, ImportanceStatistics, ReFER, importance_statistics
from surestep.maths.returns import (
    ADVANTAGE,
    IS_STEP,
    RATIO,
    VALUE,
    RetraceRule,
    retrace_backwards,
    retrace_rows,
)
from surestep.nets.network import StateDict
from surestep.settings.off_policy import OffPolicyAlgorithm, ReFERSettings
from surestep.util.compiler import compiled


class Estimates(NamedTuple):
    """V(s) and A(s, a) of replayed steps, both [batch], and the steps' importance ratios."""

    values: Array
    advantages: Array
    importance: ImportanceStatistics


class ReFERReplay(ReplayStrategy):
    """Keeps Retrace's numbers and the count of far steps up to date, and steers beta.

    Args:
        learner: Its `estimates` must return `Estimates`. It is not used until steps are stored.
        settings: The algorithm's settings, which must also be `ReFERSettings`.
        stores_targets: Whether targets come from the buffer, and not from target networks.
    """

    estimate_columns, bytes_per_row = 4, 1
    _ratio_min: float
    _ratio_max: float

    def __init__(
        self, learner: OffPolicyLearner, settings: OffPolicyAlgorithm, stores_targets: bool = True
    ) -> None:
        super().__init__()
        assert isinstance(settings, ReFERSettings)
        assert settings.replay_size is not None  # the agent has resolved these two
        assert settings.ratio_clip is not None
        self._learner, self.stores_targets = learner, stores_targets
        sizes = settings.batch_size, settings.replay_size
        self.rules = ReFER(
            *sizes, settings.ratio_clip, settings.far_tolerance, settings.anneal_rate
        )
        self._is_reverse = settings.kl_direction == "reverse"
        trace_lambda = 0.0 if settings.returns == "one_step" else settings.trace_lambda
        self._retrace = settings.gamma, trace_lambda, settings.returns != "gae"
        self._has_durations = settings.duration_key is not None
        self._recent: list[ImportanceStatistics] = []
        self._clear_metrics()

    def importance(self, parameters: Array, sample: ReplaySample) -> ImportanceStatistics:
        """Compare the policy's parameters [batch, parameter_size] with the sample's behaviour."""
        array, distribution = self._learner.array, self._learner.policy.distribution
        stored = array(sample.behaviour), array(sample.actions)
        return importance_statistics(
            distribution, parameters, *stored, self.rules, self._is_reverse
        )

    def loss_terms(self, parameters: Array, sample: ReplaySample) -> tuple[Array, Array, Array]:
        """Return log pi(a|s), rho and the KL for a torch loss, each [batch]. rho is a constant."""
        array, distribution = self._learner.array, self._learner.policy.distribution
        behaviour, actions = array(sample.behaviour), array(sample.actions)
        log_prob = distribution.log_prob(parameters, actions)
        ratios = self.rules.ratios(log_prob.detach(), distribution.log_prob(behaviour, actions))
        pair = (parameters, behaviour) if self._is_reverse else (behaviour, parameters)
        return log_prob, ratios, distribution.kl(*pair)

    @property
    def annealing(self) -> float:
        return self.rules.annealing

    @property
    def far_fraction(self) -> float:
        return self.far.count / max(self.replay.steps, 1)

    def attach(self, replay: ReplayBuffer) -> None:
        self.replay, self.far = replay, FarCount(replay.size)

    def on_stored(self, count: int) -> None:
        """Give new rows their first estimates and targets."""
        replay, learner = self.replay, self._learner
        rows = replay.newest(count)
        is_tail = replay.is_tail(rows)
        for part in learner.in_parts(rows[~is_tail]):
            self.remember(part, learner.estimates(replay.read(part)))
        if count and self.stores_targets:
            self._value_tails(rows[is_tail])
            self.renew_targets(count)

    def on_evict(self, rows: np.ndarray) -> None:
        self.far.record(rows, False)

    def on_rescaled(self) -> None:
        self.renew_targets(self.replay.used)

    def before_steps(self, minibatches: np.ndarray, steps_kept: int) -> None:
        self.rules.replay_size = steps_kept  # beta's rate follows the buffer's present size
        if self.stores_targets:  # no gradient step renews the value of a tail, so this does
            following = self.replay.after(minibatches.ravel())
            self._value_tails(np.unique(following[self.replay.is_tail(following)]))

    def stored_targets(self, rows: np.ndarray) -> np.ndarray:
        """Renew these rows' targets by the equation at the top of this file, and return them."""
        return retrace_rows(self.replay.numbers, self.replay.flags, rows, self._retrace_rule())

    def after_step(self, rows: np.ndarray, estimates: Estimates) -> None:
        self.remember(rows, estimates)
        self.rules.update(self.far_fraction)
        self._recent.append(estimates.importance)
        self.gradient_steps += 1

    def after_steps(self) -> None:
        ratios = np.concatenate([to_numpy(each.ratios) for each in self._recent])
        kl = np.concatenate([to_numpy(each.kl) for each in self._recent])
        self._recent.clear()
        self._samples += len(ratios)
        self._kl_sum += float(kl.sum(dtype=np.float64))
        self._ratio_min = min(self._ratio_min, float(ratios.min()))
        self._ratio_max = max(self._ratio_max, float(ratios.max()))

    def refresh(self) -> None:
        """Count the far steps again, since c_max has shrunk, and renew all targets."""
        ratios = np.ascontiguousarray(self.replay.numbers[:, RATIO])
        self.far.recount(~self.rules.near(ratios) & (self.replay.flags & IS_STEP > 0))
        self.renew_targets(self.replay.used)

    def remember(self, rows: np.ndarray, estimates: Estimates) -> None:
        """Store the newest estimates of these rows, and whether each is far."""
        values, advantages, importance = estimates
        _store(self.replay.numbers, rows, *map(to_numpy, (values, advantages, importance.ratios)))
        self.far.record(rows, ~to_numpy(importance.near))

    def renew_targets(self, count: int) -> None:
        """Renew the Retrace targets of the newest `count` rows, from the last to the first."""
        replay = self.replay
        if self.stores_targets:
            end, count = (replay.head + replay.used) % replay.size, min(count, replay.used)
            retrace_backwards(replay.numbers, replay.flags, end, count, self._retrace_rule())

    def report(self) -> Metrics:
        rules, samples = self.rules, self._samples
        metrics = super().report() | {
            "beta": rules.beta,
            "far_fraction": self.far_fraction,
            "c_max": rules.c_max if rules.ratio_clip else None,
            "kl": self._kl_sum / samples if samples else None,
            "ratio_min": self._ratio_min if samples else None,
            "ratio_max": self._ratio_max if samples else None,
        }
        self._clear_metrics()
        return metrics

    def filled_arrays(self) -> dict[str, np.ndarray]:
        return {"is_far": self.far.is_far[: self.replay.head + self.replay.used]}

    def on_restored(self) -> None:
        self.far.recount(self.far.is_far)

    def state_dict(self) -> StateDict:
        counts = self.gradient_steps, self.reported_at, self._samples
        figures = self.rules.beta, self._kl_sum, self._ratio_min, self._ratio_max
        return {"counts": np.array(counts, np.int64), "figures": np.array(figures)}

    def load_state_dict(self, state: StateDict) -> None:
        self.gradient_steps, self.reported_at, self._samples = state["counts"].tolist()
        self.rules.beta, self._kl_sum, self._ratio_min, self._ratio_max = state["figures"].tolist()
        self.rules.steps = self.gradient_steps

    def _value_tails(self, rows: np.ndarray) -> None:
        """Store V(s) of truncated episodes' last observations, from which targets bootstrap."""
        learner = self._learner
        for part in learner.in_parts(rows):
            observations, states, *_ = self.replay.read(part)
            values = learner.state_values(learner.networks, observations, states)
            self.replay.numbers[part, VALUE] = to_numpy(values)

    def _retrace_rule(self) -> tuple:
        durations = self.replay.durations[: None if self._has_durations else 0]
        return tuple(RetraceRule(1 / self._learner.reward_scale.scale, *self._retrace, durations))

    def _clear_metrics(self) -> None:
        self._samples, self._kl_sum, self._ratio_min, self._ratio_max = 0, 0.0, math.inf, 0.0


@compiled
def _store(
    table: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    advantages: np.ndarray,
    ratios: np.ndarray,
) -> None:
    for index in range(len(rows)):
        row = table[rows[index]]
        row[VALUE], row[ADVANTAGE], row[RATIO] = values[index], advantages[index], ratios[index]
