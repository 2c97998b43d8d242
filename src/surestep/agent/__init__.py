"""The agent: spaces, normaliser, networks and learner together. It is what is saved and loaded."""

import os
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np

from surestep.agent import arguments, saving
from surestep.agent.sizes import refuse_if_too_large, task_of
from surestep.agent.streams import Streams
from surestep.algorithms.learner import Metrics, Submit, learner_class, run_when_awaited
from surestep.data.batch import Batch
from surestep.envs.contract import as_reward
from surestep.errors import InputError, as_path, brief
from surestep.maths.arrays import to_numpy
from surestep.nets.actor import Actor
from surestep.nets.factory import NetworkFactory, present_device, with_autograd
from surestep.rollout.statistics import EpisodeStatistics
from surestep.settings.algorithms import Algorithm
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.record import written
from surestep.settings.run import EnvSettings, Experiment, Operation
from surestep.spaces import Spaces
from surestep.spaces.actions import invalid_actions
from surestep.spaces.observations import View
from surestep.spaces.previous import PreviousStep, in_both_observations
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.metrics import Row
from surestep.storage.run_folder import SHARED
from surestep.util.machine import one_thread
from surestep.util.seeds import Purpose, rng_for

if TYPE_CHECKING:
    from torch import nn
    from torch.distributions import Distribution

    from surestep.algorithms.off_policy.base import ReplayLearner


class Agent:
    """A policy and what trains it. Its methods take raw observations."""

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: gym.Space,
        action_space: gym.Space,
        seed: int = 0,
        network: Any = None,
        *,
        fast: bool = True,
        device: str = "cpu",
    ) -> None:
        self._set_up(algorithm, (observation_space, action_space), seed, network, fast, device)
        if self.replaying:  # not on loading: a smaller machine can still use the policy
            self.replaying.layout.refuse_if_too_large()

    def _set_up(
        self,
        algorithm: Algorithm,
        given_spaces: tuple[gym.Space, gym.Space],
        seed: int,
        network: Any,
        fast: bool,
        device: str,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm must be settings such as TRPO(); got {brief(algorithm)}.")
        checked = Experiment(seed=seed, fast=fast, network=network)
        self.seed, self.fast = checked.seed, checked.fast
        self.device = present_device(Operation(device=device).device)
        self.observation_space, self.action_space = given_spaces
        self.spaces = Spaces.of(*given_spaces)
        self.algorithm = algorithm.resolved(task_of(self.spaces))
        self.network_name = None if network is None else written(checked.network)
        refuse_if_too_large(self.algorithm, self.spaces, batch_size=0)
        factory = NetworkFactory(
            self.seed, self.fast, self.device, arguments.network_maker(network)
        )
        self._view = View(self.spaces.observations, self.algorithm.critic_only)
        self._previous = PreviousStep(self.spaces) if self.algorithm.see_previous else None
        settings, spaces = self.algorithm, self.spaces
        if self._previous:
            settings = settings.replace(critic_only=in_both_observations(settings.critic_only))
            spaces = self._previous.spaces
        with one_thread(), with_autograd():
            self.learner = learner_class(algorithm)(settings, spaces, factory)
        record_size = self._previous.record_size if self._previous else 0
        self._state_size = self.learner.policy.state_size + record_size
        self._own_modules = factory.made
        self._trainable = self._trainable_now()
        self.steps = self.episodes = 0
        self.curriculum_level: int | None = None  # the highest that training reached
        # Where it was trained, and whether a file said so: names in a file are not ours to run.
        self.env_settings = EnvSettings()
        self.env_is_trusted = True
        self._actor: Actor | None = None
        self._streams, self._statistics = Streams(), EpisodeStatistics()
        self._prediction_noise = rng_for(self.seed, Purpose.PREDICTION)
        self._exploration_noise: np.random.Generator | None = None
        self._started = 0.0

    def __repr__(self) -> str:
        return f"<surestep.Agent: {self.algorithm.name}, {self.steps:,} steps>"

    @property
    def network(self) -> "nn.Module | None":
        """The policy's instance of your own module, with its present weights."""
        self._actor = None  # the caller may be about to change them
        return self._own_modules[0] if self._own_modules else None

    @property
    def replaying(self) -> "ReplayLearner | None":
        """The learner, if it has a replay memory."""
        is_replay = (
            isinstance(self.algorithm, OffPolicyAlgorithm) and self.algorithm.learner is None
        )
        return cast("ReplayLearner", self.learner) if is_replay else None

    def act(self, observation: Any, mask: Any = None, stream: Hashable = 0) -> Any:
        """Sample an action, and remember it. `observe` must follow, with the same stream."""
        if self._exploration_noise is None:
            self._exploration_noise = rng_for(self.seed, Purpose.OWN_LOOP, self.steps)
            self._started = time.monotonic()
        present = self._present(observation, mask, stream, self.spaces.observations.encode)
        return self._streams.act(stream, self.actor(), *present, self._exploration_noise)

    def observe(
        self,
        reward: SupportsFloat,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        stream: Hashable = 0,
        *,
        life_lost: bool = False,
    ) -> Metrics | None:
        """Record what the stream's action led to. Learns when due, and returns any metrics row."""
        arguments.check_stream(stream)
        self._streams.check_pending(stream)
        with arguments.checked():
            outcome = as_reward(reward), self.spaces.observations.encode(next_observation)
        flags = arguments.end_flags(terminated, truncated, life_lost)
        self._streams.observe(stream, *outcome, *flags[:2], {"life_lost": flags[2]})
        if self._streams.trajectories.steps < self.learner.steps_wanted():
            return None
        rollout = self._streams.trajectories.drain()
        with one_thread():
            metrics = self.learn(rollout.batch)
        self.episodes += len(rollout.episode_returns)
        self._statistics.add(rollout, self.learner.policy.actions)
        if metrics is None:
            return None
        statistics, self._statistics = self._statistics, EpisodeStatistics()
        return statistics.row(self.steps, time.monotonic() - self._started, self.episodes, metrics)

    def predict(
        self, observation: Any, mask: Any = None, stream: Hashable = 0, stochastic: bool = False
    ) -> Any:
        """The most likely action, or a sampled one. Has no effect on learning."""
        present = self._present(observation, mask, stream, self._view.encode)
        noise = self._prediction_noise if stochastic else None
        return self._streams.predict(stream, self.actor(), *present, noise)

    def reset(self, stream: Hashable | None = None) -> None:
        """Clear the memory of one stream, or of all: what comes next is a new episode."""
        arguments.check_stream(stream)
        self._streams.reset(stream)

    def value(self, observation: Any, stream: Hashable = 0) -> float:
        """The expected discounted return, in the environment's own reward units."""
        present = self._present(observation, None, stream, self.spaces.observations.encode)
        states = self._streams.prediction_states(stream, self._state_size)
        return float(self.learner.values(*self._widened(present[0][None], states))[0])

    def distribution(self, observations: Any, masks: Any = None) -> "Distribution":
        """The policy at a batch of observations. One event is one whole action, before squashing.

        For a policy with memory, they are the steps of one episode, from its start. With
        `see_previous`, that is one in which the most likely actions were taken.
        """
        import torch

        from surestep.nets.torch.distributions import torch_distribution

        policy = self.learner.policy
        with arguments.checked():
            each = arguments.each_of(observations, self._view.codec.space)
            rows = np.stack(list(map(self._view.encode, each)))
            invalid = arguments.invalid_outputs(masks, policy.actions, len(rows))
        self._steady_own_modules()
        if self._previous:
            parameters = self.actor().along_episode(rows, invalid)
        else:
            states = np.zeros((len(rows), self._state_size), np.float32)
            parameters = policy.network.forward(policy.inputs_of(rows, states, [0], invalid))
        parameters = policy.split(to_numpy(parameters))[1]
        return torch_distribution(torch.tensor(parameters), policy.actions)

    def actor(self) -> Actor:
        if self._actor is None:
            self._actor = self._new_actor()
        return self._actor

    def act_on_cpu(self) -> None:
        """Wherever the learner is, so that its actors can be sent to other machines."""
        self.learner.policy.network.acts_on_device, self._actor = False, None

    def collecting_actor(self) -> Actor:
        """That of the next batch, which `work_ahead` leaves as it was."""
        if not (self.replaying and self.replaying.is_ahead):
            return self.actor()
        with self.replaying.as_before_working_ahead():
            return self._new_actor()

    def work_ahead(self) -> None:
        """Do what the next `learn` would do before it looks at its batch."""
        if self.replaying:
            with self._learning():
                self.replaying.work_ahead()

    def learn(
        self,
        batch: Batch,
        submit: Submit = run_when_awaited,
        progress: float = 0.0,
        is_last: bool = False,
    ) -> Metrics | None:
        """One update, and its metrics if a row is due. `submit` lends the learner an idle core."""
        if self._previous:
            rows, states = self._widened(batch.observations, batch.states)
            last_rows, last_states = self._widened(batch.last_observations, batch.last_states)
            batch = replace(batch, observations=rows, states=states)
            batch = replace(batch, last_observations=last_rows, last_states=last_states)
        self.learner.submit, self.learner.progress = submit, progress
        self.learner.is_last_batch = is_last
        try:
            with self._learning():
                metrics = self.learner.learn(batch)
        finally:
            self.learner.submit = run_when_awaited
        self.steps += len(batch)
        return metrics

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write an agent file, replacing any file at that path in one step.

        With `replay`, it holds any replay memory too, so that learning goes on with no warm-up.
        """
        self.to_archive(replay).write(as_path(path, "An agent's place"))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        network: Any = None,
        *,
        algo: Any = None,
        device: str = "cpu",
    ) -> "Agent":
        """Read an agent file, or a run folder's latest agent. Runs no code that the file names.

        So pass again any network or algorithm of your own.
        """
        path = saving.agent_file(path)
        archive = Archive.read(path)
        with damaged_if_unusable(path):
            return cls.from_archive(archive, network, algo, device)

    def to_archive(self, replay: bool = False) -> Archive:
        archive = saving.to_archive(self)
        saving.add_replay(archive, self.replaying if replay else None)
        return archive

    @classmethod
    def from_archive(cls, archive: Archive, network: Any, algo: Any, device: str) -> "Agent":
        metadata = archive.metadata
        algorithm, spaces = saving.stored_algorithm(archive, algo), saving.stored_spaces(archive)
        saving.check_network(archive, network, algorithm, Spaces.of(*spaces))
        agent = cls.__new__(cls)
        agent._set_up(algorithm, spaces, metadata["seed"], network, metadata["fast"], device)
        saving.load_parts(agent.learner.named_modules(), archive, is_users=network is not None)
        saving.load_replay(archive, agent.replaying)
        agent.steps, agent.learner.updates = int(metadata["steps"]), int(metadata["updates"])
        agent.episodes = int(metadata.get("episodes", 0))
        level = metadata.get("curriculum_level")
        agent.curriculum_level = None if level is None else int(level)
        agent.env_settings, agent.env_is_trusted = EnvSettings(**metadata["environment"]), False
        return agent

    def _new_actor(self) -> Actor:
        actor = self.learner.policy.actor()
        return replace(actor, state_size=self._state_size, previous=self._previous)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        self._steady_own_modules()
        self._actor = None
        with np.errstate(all="ignore"), with_autograd():  # a step rejects whatever is not finite
            yield

    def _widened(self, rows: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._previous.widened(rows, states) if self._previous else (rows, states)

    def _trainable_now(self) -> list[bool]:
        return [each.requires_grad for module in self._own_modules for each in module.parameters()]

    def _steady_own_modules(self) -> None:
        """The user holds them too."""
        for module in self._own_modules:
            module.eval()
        if self._trainable_now() != self._trainable:
            raise InputError(
                "A parameter of the network was frozen, unfrozen or added. Which ones learn is "
                "fixed when an agent is made: make another, with init= to keep the weights."
            )

    def _present(
        self, observation: Any, mask: Any, stream: Hashable, encode: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        arguments.check_stream(stream)
        with arguments.checked():
            return encode(observation), None if mask is None else invalid_actions(
                self.spaces.actions, mask
            )[None]


Agents = dict[str, Agent]  # by the name of their policy


def agent_of(row: Row, agents: Agents) -> Agent:
    return agents[row.get("policy", SHARED) if len(agents) > 1 else next(iter(agents))]
