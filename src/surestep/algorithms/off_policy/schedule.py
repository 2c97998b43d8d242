"""When an off-policy learner takes gradient steps, and a replay method's hooks in those steps."""

import math
from typing import Any

import numpy as np

from surestep.algorithms.learner import Metrics
from surestep.data.replay_buffer import ReplayBuffer
from surestep.nets.network import StateDict
from surestep.settings.off_policy import OffPolicyAlgorithm

REPORT_EVERY = 1000  # gradient steps between metrics rows, and between refreshes of the statistics


class UpdateSchedule:
    """Counts the steps that a learner has received, and the gradient steps that they have earned.

    Attributes:
        capacity: The replay buffer's size.
        warmup: The steps before the first gradient step.
        chunk_steps: The size of a batch. It is small enough that no metrics row is passed over,
            and that a stop does not wait long.
        pending: The gradient steps that are earned and not yet taken.
    """

    def __init__(self, settings: OffPolicyAlgorithm) -> None:
        assert settings.replay_size is not None  # the agent has resolved it
        self._settings, self.capacity = settings, settings.replay_size
        self.warmup = settings.warmup_steps or 0
        # Many environments need long chunks, even if the run's last two rows then become one.
        is_long = settings.chunk_steps >= REPORT_EVERY
        most = math.ceil(REPORT_EVERY / (1 if is_long else 2) / settings.updates_per_step)
        self.chunk_steps = min(settings.chunk_steps, most)
        self.received, self.pending = 0, 0.0
        self.is_warm = self.skips_a_chunk = False

    def receive(self, steps: int) -> bool:
        """Count a chunk, and return whether it is to be stored."""
        self.received += steps
        if self.skips_a_chunk:
            self.skips_a_chunk = False
            return False
        past_warmup = min(max(self.received - self.warmup, 0), steps)
        self.pending += past_warmup * self._settings.updates_per_step
        return True

    def take_pending(self, done: int) -> int:
        """Return the count of gradient steps to go on to, from the `done` so far."""
        end = done + int(self.pending + 1e-6)
        if end // REPORT_EVERY > done // REPORT_EVERY:  # the rest waits, so the row is on the mark
            end -= end % REPORT_EVERY
        self.pending -= end - done
        return end

    @property
    def steps_to_keep(self) -> int:
        """The steps that the buffer should hold by now, as `replay_share` has it.

        The policy must stay near the whole buffer, so a run's first steps would hold it back.
        """
        share = self._settings.replay_share
        if share == 1:
            return self.capacity
        return min(self.capacity, self.warmup + int(share * (self.received - self.warmup)))

    def state_dict(self, head: int, used: int) -> StateDict:
        """Return the state. The file format stores the buffer's `head` and `used` with it."""
        counts = head, used, self.received, self.is_warm, self.skips_a_chunk
        return {"counts": np.array(counts, np.int64), "owed": np.array(self.pending)}

    def load_state_dict(self, state: StateDict) -> tuple[int, int]:
        """Load the state, and return the buffer's `head` and `used`."""
        head, used, self.received, is_warm, skips_a_chunk = map(int, state["counts"])
        if is_warm and not used:
            raise ValueError("its replay buffer does not fit its settings")
        self.is_warm, self.skips_a_chunk = bool(is_warm), bool(skips_a_chunk)
        self.pending = float(state["owed"])
        return head, used


class ReplayStrategy:
    """Plain experience replay, which only counts gradient steps.

    A method that keeps numbers for each stored step, or corrects for its age, overrides the hooks.

    Attributes:
        estimate_columns: How many numbers the buffer keeps for the strategy, beside each reward.
        bytes_per_row: The size of a row of its own `filled_arrays`.
        stores_targets: Whether `stored_targets` replaces the one-step targets.
    """

    estimate_columns = bytes_per_row = 0
    stores_targets = False

    def __init__(self) -> None:
        self.gradient_steps = self.reported_at = 0

    @property
    def annealing(self) -> float:
        """The factor on the learning rate."""
        return 1.0

    @property
    def report_is_due(self) -> bool:
        return self.gradient_steps // REPORT_EVERY > self.reported_at // REPORT_EVERY

    def attach(self, replay: ReplayBuffer) -> None:
        """Take a new, empty buffer."""
        self.replay = replay

    def on_stored(self, count: int) -> None:
        """Take in the buffer's newest `count` rows."""

    def on_evict(self, rows: np.ndarray) -> None:
        """Forget these rows."""

    def on_rescaled(self) -> None:
        """Adapt to a sudden change of the reward scale."""

    def before_steps(self, minibatches: np.ndarray, steps_kept: int) -> None:
        """Prepare for gradient steps on the rows [steps, batch]. The buffer keeps `steps_kept`."""

    def stored_targets(self, rows: np.ndarray) -> Any:
        """Return the estimates of Q(s, a) for these rows, if the strategy `stores_targets`."""

    def after_step(self, rows: np.ndarray, estimates: Any) -> None:
        """Take in the learner's estimates from one gradient step."""
        self.gradient_steps += 1

    def after_steps(self) -> None:
        """Finish the gradient steps that `before_steps` announced."""

    def refresh(self) -> None:
        """Do the work on the whole buffer that is due every `REPORT_EVERY` gradient steps."""

    def report(self) -> Metrics:
        """Return the metrics of the gradient steps since the last report."""
        self.reported_at = self.gradient_steps
        return {"gradient_steps": self.gradient_steps}

    def filled_arrays(self) -> dict[str, np.ndarray]:
        """Return views of any arrays of its own with an entry for each row, for a checkpoint."""
        return {}

    def on_restored(self) -> None:
        """Take in what a checkpoint has written to the buffer and to `filled_arrays`."""

    def state_dict(self) -> StateDict:
        return {"counts": np.array([self.gradient_steps, self.reported_at], np.int64)}

    def load_state_dict(self, state: StateDict) -> None:
        self.gradient_steps, self.reported_at = state["counts"].tolist()[:2]
