"""The agent: spaces, normaliser, networks and learner together. It is what is saved and loaded."""

import os
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from surestep.algorithms import LEARNERS
from surestep.algorithms.learner import Metrics, Submit, run_when_awaited
from surestep.errors import InputError, as_path, brief
from surestep.machine import one_thread, usable_memory
from surestep.maths.arrays import to_numpy
from surestep.nets.network import State
from surestep.nets.policy import policy_shape
from surestep.rollout.actor import Actor
from surestep.rollout.batch import Batch
from surestep.seeds import Purpose, random_stream
from surestep.settings.algorithms import Algorithm, algorithm_named
from surestep.settings.record import written_settings
from surestep.settings.run import EnvSettings, Experiment
from surestep.spaces import Spaces
from surestep.spaces.description import describe, rebuild
from surestep.spaces.observations import BadValue
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from torch.distributions import Distribution

_SPACES = ("observation_space", "action_space")
# Weights, Adam's moments, conjugate gradient's vectors and their copies, all in float32.
_BYTES_PER_PARAMETER = 80


class Agent:
    """A policy and what trains it. Its methods take raw observations."""

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: gym.Space,
        action_space: gym.Space,
        seed: int = 0,
        *,
        fast: bool = True,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm must be settings such as TRPO(); got {brief(algorithm)}.")
        checked = Experiment(seed=seed, fast=fast)
        self.seed, self.fast = checked.seed, checked.fast
        self.observation_space, self.action_space = observation_space, action_space
        self.spaces = Spaces.of(observation_space, action_space)
        self.algorithm = algorithm.resolved(self.spaces.actions.family.action_size)
        self.refuse_if_too_large(batch_size=0)
        with one_thread():
            self.learner = LEARNERS[algorithm.name](
                self.algorithm, self.spaces, self.seed, self.fast
            )
        self.steps = 0
        # Where it was trained, and whether a file said so: names in a file are not ours to run.
        self.env_settings = EnvSettings()
        self.env_is_trusted = True
        self._actor: Actor | None = None
        self._prediction_stream = random_stream(self.seed, Purpose.PREDICTION)

    def __repr__(self) -> str:
        return f"<surestep.Agent: {self.algorithm.name}, {self.steps:,} steps>"

    def predict(self, observation: Any, *, stochastic: bool = False) -> Any:
        """The most likely action, or a sampled one. Has no effect on learning."""
        stream = self._prediction_stream if stochastic else None
        return self.actor().act_once(self._encode(observation), stream)

    def value(self, observation: Any) -> float:
        """The expected discounted return, in the environment's own reward units."""
        return float(self.learner.values(self._encode(observation)[None])[0])

    def distribution(self, observations: Any) -> "Distribution":
        """The policy at a batch of observations. One event is one whole action, before clipping."""
        import torch

        from surestep.nets.torch_distribution import torch_distribution

        rows = list(map(self._encode, observations)) if np.iterable(observations) else []
        if not rows:
            raise InputError(
                f"distribution takes a batch of observations; got {brief(observations)}."
            )
        policy = self.learner.policy
        parameters = to_numpy(policy.network.forward(policy.inputs(np.stack(rows))))
        return torch_distribution(torch.tensor(parameters), self.spaces.actions)

    def actor(self) -> Actor:
        if self._actor is None:
            self._actor = self.learner.policy.actor()
        return self._actor

    def learn(self, batch: Batch, submit: Submit = run_when_awaited) -> Metrics:
        """One update. `submit` lends the learner an idle core while it lasts."""
        self._actor, self.learner.submit = None, submit
        try:
            with np.errstate(all="ignore"):  # the step itself rejects whatever is not finite
                metrics = self.learner.update(batch)
        finally:
            self.learner.submit = run_when_awaited
        self.learner.updates += 1
        self.steps += len(batch)
        return metrics

    def refuse_if_too_large(self, batch_size: int) -> None:
        shape = policy_shape(self.algorithm, self.spaces)
        # The grid, the batch and the inputs; then the activations, their slopes and products.
        row_bytes = 4 * (8 * shape.widths[0] + 5 * sum(shape.widths[1:]) + 32)
        needed = shape.size * _BYTES_PER_PARAMETER + batch_size * row_bytes
        if needed > usable_memory():
            raise InputError(
                f"These settings need about {needed / 1e9:,.1f} GB, and this machine has "
                f"{usable_memory() / 1e9:,.1f} GB of memory. Lower batch_size or hidden."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an agent file, replacing any file at that path in one step."""
        self.to_archive().write(as_path(path, "An agent's place"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Agent":
        """Read an agent file, or a run folder's latest agent. Runs no code from the file."""
        path = as_path(path, "An agent's place")
        if os.path.isdir(path):
            if not RunFolder(path).agent.exists():
                raise InputError(f"{path} is not a run folder: it has no agent.zip.")
            path = RunFolder(path).agent
        archive = Archive.read(path)
        with damaged_if_unusable(path):
            return cls.from_archive(archive)

    def to_archive(self) -> Archive:
        facts = {
            "algo": self.algorithm.name,
            "settings": written_settings(dict(self.algorithm)),
            "seed": self.seed,
            "fast": self.fast,
            "steps": self.steps,
            "updates": self.learner.updates,
            "environment": written_settings(dict(self.env_settings)),
        }
        archive = Archive(facts, {})
        for name in _SPACES:
            facts[name], arrays = describe(getattr(self, name))
            archive.add(name, arrays)
        for name, part in self.learner.parts().items():
            archive.add(name, part.state())
        return archive

    @classmethod
    def from_archive(cls, archive: Archive) -> "Agent":
        facts = archive.facts
        algorithm = algorithm_named(facts["algo"])(**facts["settings"])
        observations, actions = (rebuild(facts[name], archive.under(name)) for name in _SPACES)
        # Checked first, so that a small file cannot make us build a huge network.
        stored = sum(array.size for array in archive.under("policy").values())
        if stored != policy_shape(algorithm, Spaces.of(observations, actions)).size:
            raise ValueError("its weights do not fit its settings")
        agent = cls(algorithm, observations, actions, facts["seed"], fast=facts["fast"])
        for name, part in agent.learner.parts().items():
            part.load_state(_checked(archive.under(name), part.state(), name))
        agent.steps, agent.learner.updates = int(facts["steps"]), int(facts["updates"])
        agent.env_settings, agent.env_is_trusted = EnvSettings(**facts["environment"]), False
        return agent

    def _encode(self, observation: Any) -> np.ndarray:
        try:
            return self.spaces.observations.encode(observation)
        except BadValue as error:
            raise InputError(f"The agent got {error}.") from None


def _checked(stored: State, fresh: State, part: str) -> State:
    for name, expected in fresh.items():
        array = stored[name]
        grows = expected.shape == (0,) and array.ndim == 1
        if array.dtype != expected.dtype or not (grows or array.shape == expected.shape):
            raise ValueError(f"{part}/{name} has the wrong shape or type")
        if not np.isfinite(array).all():
            raise ValueError(f"{part}/{name} is not finite")
    return stored
