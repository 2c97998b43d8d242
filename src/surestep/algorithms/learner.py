"""`BaseLearner`: what the agent asks of every algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from surestep.data.batch import Batch
from surestep.errors import InputError, brief
from surestep.nets.actor import Actor
from surestep.nets.factory import NetworkFactory, Workload
from surestep.nets.network import StateDict
from surestep.nets.policy import Policy
from surestep.registry import BUILT_IN, load
from surestep.settings.algorithms import Algorithm
from surestep.spaces import Spaces
from surestep.storage.archive import Archive

Metrics = dict[str, Any]
# Starts a pure, picklable job, perhaps on another core, and returns what waits for its result.
Submit = Callable[[Callable[[], Any]], Callable[[], Any]]


class UpdateContext(NamedTuple):
    """What the training loop tells a learner beside the batch.

    Attributes:
        progress: The share of the run that is done. Without a total it stays 0.
        submit: Lends the learner an idle core. By default, a job runs when it is waited for.
        is_last: Whether this is the run's last batch.
    """

    progress: float = 0.0
    submit: Submit = lambda job: job
    is_last: bool = False


class Stateful(Protocol):
    """Something that is saved with the agent. Its keys are part of the file format."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class BaseLearner(ABC):
    """Improves a policy from batches. A subclass defines `update`.

    `surestep.Learner` inherits every name here, and refuses them to users' attributes. So a new
    name must be one that no user's learner is likely to have.

    Attributes:
        settings: The algorithm's resolved settings.
        policy: What is improved.
        normalizers: The observation statistics that take in each batch after its update.
        updates: The number of updates that have given a metrics row.
        progress: The share of the run that is done, or 0 if the run has no total.
        loop_context: What the training loop says about the update under way.
        takes_batches_on_device: Whether `update` takes a batch whose wide arrays are tensors.
    """

    takes_batches_on_device = False
    updates = 0
    progress = 0.0
    loop_context = UpdateContext()

    def __init__(
        self, settings: Any, spaces: Spaces, factory: NetworkFactory, policy: Policy | None = None
    ) -> None:
        self.settings, self.seed = settings, factory.seed
        self.policy = policy or Policy(settings, spaces, factory)
        self.normalizers = [self.policy.normalizer]

    @classmethod
    def network_workload(cls) -> Workload:
        """Return how the learner uses its networks, from which the back end is chosen."""
        return Workload.BATCHES

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Learn from one batch.

        Args:
            batch: The steps that the policy has collected since the last update.

        Returns:
            The metrics to log, by name.
        """

    def learn(self, batch: Batch) -> Metrics | None:
        """Run `update`, and return its metrics. An off-policy learner may return None."""
        metrics = self.update(batch)
        self.finish_update(batch)
        return metrics

    def finish_update(self, batch: Batch) -> None:
        """Count the update, and add its batch to the observation statistics.

        They move last, so that the whole update standardises observations as the rollout did.
        """
        for normalizer in self.normalizers:
            normalizer.update(batch.observations)
        self.updates += 1

    @contextmanager
    def in_loop_context(self, context: UpdateContext) -> Iterator[None]:
        """Hold what the training loop says about an update, while `learn` runs."""
        self.loop_context, self.progress = context, context.progress
        try:
            yield
        finally:
            self.loop_context = UpdateContext()  # the agent must not keep the sampler alive

    def scheduled(self, first: float, final_fraction: float) -> float:
        """Return the present value of a `linear_schedule`."""
        return linear_schedule(first, final_fraction, self.progress)

    def take_in_demonstrations(self, batch: Batch) -> None:  # noqa: B027
        """Use whole episodes of a teacher that the policy has just been fitted to."""

    def steps_wanted(self) -> int:
        """Return the number of steps in the next batch. The default is `batch_size`."""
        return self.settings.batch_size

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return V(s) [steps] in the environment's units. `agent.value` needs this method.

        Args:
            observations: Flat observations, [steps, observation_size].
            states: The policy's recurrent states, [steps, state_size].
        """
        raise InputError(f"{type(self).__name__} has no critic: it does not define `values`.")

    def masked_values(
        self, observations: np.ndarray, states: np.ndarray, invalid: np.ndarray
    ) -> np.ndarray:
        """Return `values` under an action mask. Only a critic of actions needs to know the mask.

        Args:
            observations: As for `values`.
            states: As for `values`.
            invalid: Which discrete options are illegal, [steps, options].
        """
        return self.values(observations, states)

    def stateful_modules(self) -> dict[str, Stateful]:
        """Return everything that is saved with the agent, by its name in the file."""
        return {"policy": self.policy.network, "normalizer": self.policy.normalizer}

    # The rest is for learners with a replay buffer. An on-policy learner has nothing to do.

    def learn_while_collecting(self) -> None:  # noqa: B027
        """Do now what the next `learn` would do before it looks at its batch."""

    def actor_for_collecting(self, on_cpu: bool) -> Actor:
        """Return the next batch's actor, which `learn_while_collecting` does not change."""
        return self.policy.actor(on_cpu)

    def warmup_to_announce(self) -> int:
        """Return the length of the warm-up, which the progress display shows."""
        return 0

    def warn_if_run_is_short(self, steps: int) -> None:  # noqa: B027
        """Say so if a run of this many steps would learn nothing."""

    def check_replay_fits(self, taken: int = 0) -> int:
        """Return the replay buffer's bytes. Raises if they do not fit beside the `taken` bytes."""
        return 0

    def save_replay_to(self, archive: Archive) -> None:  # noqa: B027
        """Add the replay buffer to a checkpoint. An agent file need not hold it."""

    def load_replay_from(self, archive: Archive) -> None:  # noqa: B027
        """Load the replay buffer, if the archive holds one."""


def learner_class(algorithm: Algorithm) -> type[BaseLearner]:
    """Return the learner that the settings name, or else the one registered under their name."""
    found = algorithm.learner
    if not found and (paths := BUILT_IN.get(getattr(algorithm, "name", ""))):
        found = load(paths[1])
    if not (isinstance(found, type) and issubclass(found, BaseLearner)):
        raise InputError(
            f"{type(algorithm).__name__}.learner must be a subclass of surestep.Learner; "
            f"got {brief(found)}."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{found.__name__} must define {' and '.join(missing)}.")
    return found


def linear_schedule(first: float, final_fraction: float, progress: float) -> float:
    """Return a value that falls linearly over the run, to `final_fraction` of its first."""
    return first * (1 - (1 - final_fraction) * progress)
