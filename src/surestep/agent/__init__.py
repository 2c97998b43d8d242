"""The agent: spaces, normaliser, networks and learner together. It is what is saved and loaded."""

import os
import tempfile
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np

from surestep.agent import arguments, saving
from surestep.agent.adjusting import adjusted
from surestep.agent.choices import has_embedding, notify_of_choices
from surestep.agent.sizes import refuse_if_too_large, task_of
from surestep.agent.streams import Streams
from surestep.algorithms.learner import Metrics, UpdateContext, learner_class
from surestep.data.batch import Batch, fields_by_key
from surestep.envs import attributes
from surestep.envs.attributes import Attributes
from surestep.envs.contract import as_reward, field_values
from surestep.envs.record import EnvRecord
from surestep.errors import InputError, as_path, brief, log
from surestep.maths.arrays import to_numpy
from surestep.maths.distributions import MASKED, Gaussian
from surestep.nets.actor import Actor
from surestep.nets.factory import Backend, NetworkFactory, present_device
from surestep.nets.network import with_autograd
from surestep.rollout.statistics import EpisodeStatistics
from surestep.settings.algorithms import Algorithm
from surestep.settings.files import written, written_settings
from surestep.settings.limits import LimitSettings, limits_of
from surestep.settings.run import EnvSettings, Experiment, Operation
from surestep.settings.soft import SoftSettings
from surestep.spaces import Spaces
from surestep.spaces.actions import invalid_actions
from surestep.spaces.goals import GoalReward
from surestep.spaces.observations import View
from surestep.spaces.previous import PreviousStep, in_both_observations
from surestep.spaces.tree import without_text
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.replay_files import MissingReplayFile
from surestep.storage.run_folder import SHARED_POLICY, MetricsRow
from surestep.util.machine import one_thread
from surestep.util.seeds import Purpose, rng_for

if TYPE_CHECKING:
    from torch import nn
    from torch.distributions import Distribution

RECENT_EPISODES = 20


class Agent:
    """A policy and the learner that trains it. `train` returns one, and `load` reads one.

    The methods take observations as the environment gives them, because the normaliser is part of
    the agent. Make an agent yourself to learn in a loop of your own, by `act` and `observe`.

    Args:
        algorithm: The algorithm's settings, such as `TRPO()`.
        observation_space: The Gymnasium space of the observations.
        action_space: The Gymnasium space of the actions.
        seed: The source of all randomness.
        network: A function from the observation space to your own torch module, or its name.
        fast: Whether to use the fast path where it applies. Without it, plain PyTorch runs.
        device: Where the learner runs: "cpu", "cuda", "cuda:N", "mps" or "auto".
        compute_reward: A goal environment's function of that name, which lets Soft TRPO and SAC
            replay with hindsight.
        limits: For each key of `info`, the most that its sum over an episode may be, in the mean.
        chosen: The names of the settings that get a warning if they have no effect. The default is
            those that were passed to `algorithm`.

    Attributes:
        observation_space: The space that the agent was made for.
        action_space: The space that its actions lie in.
        seed: The seed that the agent was made with.
        device: The device that the learner runs on.
        steps: The steps that the agent has learned from.
        episodes: The episodes that ended in those steps.
        recent_returns: The returns of the last 20 of those episodes.
        curriculum_level: The highest level that training reached, or None.
    """

    _actor: Actor | None
    _exploration_rng: np.random.Generator | None
    _statistics: EpisodeStatistics
    _streams: Streams
    recent_returns: list[float]
    was_masked: bool
    _has_warned_of_masks: bool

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
        compute_reward: GoalReward | None = None,
        limits: Mapping[str, float] | None = None,
        chosen: Collection[str] | None = None,
    ) -> None:
        if limits is not None and isinstance(algorithm, LimitSettings):
            algorithm = algorithm.replace(limits=limits)
        elif limits and isinstance(algorithm, Algorithm):
            raise InputError(f"{algorithm.name} cannot keep limits. trpo, ppo and soft-trpo can.")
        spaces = without_text(observation_space), action_space
        self._set_up(algorithm, spaces, seed, network, fast, device, compute_reward is not None)
        if self._looks_up_ids():
            self._algorithm = self.algorithm.replace(normalize_integers=False)
            self._build_learner()
        notify_of_choices(self, algorithm, algorithm.model_fields_set if chosen is None else chosen)
        self.relabel_goals_by(compute_reward)
        self.learner.check_replay_fits()  # not on loading: a smaller machine can use the policy

    def __repr__(self) -> str:
        return f"<surestep.Agent: {self.algorithm.name}, {self.steps:,} steps>"

    def __setattr__(self, name: str, value: Any) -> None:
        settings = type(self._algorithm).model_fields if "_algorithm" in vars(self) else ()
        if name in settings and not hasattr(self, name):
            log.warning(
                f"Setting agent.{name} has no effect. Write agent.algorithm = "
                f"agent.algorithm.replace({name}=...)."
            )
        super().__setattr__(name, value)

    @property
    def algorithm(self) -> Algorithm:
        """The settings, with the defaults that depend on the spaces filled in.

        Between runs, you may assign others. Those of the updates take effect, such as `max_kl` and
        `learning_rate`. Any other change is left out, with a warning.
        """
        return self._algorithm

    @algorithm.setter
    def algorithm(self, wanted: Algorithm) -> None:
        if type(wanted) is not type(self.algorithm):
            return log.warning(
                f"The agent keeps its algorithm, {self.algorithm.name}. train(init=agent) starts "
                "another from its weights."
            )
        if self.is_training:
            return log.warning("A run keeps its settings, so agent.algorithm stays as it is.")
        self._take_on(adjusted(self.algorithm, wanted, wanted.model_fields_set))

    @property
    def network(self) -> "nn.Module | None":
        """The policy's instance of your own module, with its present weights."""
        self._actor = None  # the caller may be about to change the weights
        return self._user_modules[0] if self._user_modules else None

    def act(self, observation: Any, mask: Any = None, stream: Hashable = 0) -> Any:
        """Sample an action to learn from. `observe` must follow, with the same stream.

        Args:
            observation: What the environment shows now.
            mask: An action mask, which says which discrete options are allowed.
            stream: Any hashable name for one environment's episodes, if there are several.

        Returns:
            An action within the action space.
        """
        if self._exploration_rng is None:
            self._exploration_rng = rng_for(self.seed, Purpose.OWN_LOOP, self.steps)
            self._started = time.monotonic()
        seen = self._encode(observation, mask, stream, self.spaces.observations.encode)
        self._warn_if_unmasked(*seen)
        return self._streams.act(stream, self.actor(), *seen, self._exploration_rng)

    def observe(
        self,
        reward: SupportsFloat,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        stream: Hashable = 0,
        *,
        life_lost: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> Metrics | None:
        """Record what the stream's last action led to, and learn if a batch is full.

        Args:
            reward: The step's reward.
            next_observation: At an episode's end, its last observation, from before the reset.
            terminated: Whether the episode ended, so that nothing follows.
            truncated: Whether the episode was cut short, for example by a time limit.
            stream: The name that `act` was given.
            life_lost: Whether the return ends here, although the episode goes on.
            info: The step's `info`, which must hold any `duration_key`, and each key of `limits`.

        Returns:
            A metrics row if one is due, and otherwise None.
        """
        arguments.check_stream(stream)
        self._streams.check_pending(stream)
        with arguments.checked():
            outcome = as_reward(reward), self.spaces.observations.encode(next_observation)
            fields = field_values(info or {}, self._fields)
        ends = arguments.flag("terminated", terminated), arguments.flag("truncated", truncated)
        fields["life_lost"] = arguments.flag("life_lost", life_lost) or fields["life_lost"]
        self._streams.observe(stream, *outcome, *ends, fields)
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
        self,
        observation: Any,
        mask: Any = None,
        stream: Hashable = 0,
        stochastic: bool = False,
        **others: Any,
    ) -> Any:
        """Return the policy's action for an observation. This has no effect on learning.

        A recurrent policy's state advances with each call, so call `reset` before each episode.

        Args:
            observation: One observation, or a batch of them as a vector environment gives it.
            mask: An action mask, or one for each observation of a batch.
            stream: Any hashable name for one environment's episodes, if there are several.
                With a batch, the stream has a recurrent state for each row.
            stochastic: Whether to sample the action. Without it, the most likely one is taken.
            **others: Refused with a hint, for those who know Stable-Baselines3's arguments.

        Returns:
            The action, or a batch of actions.
        """
        if others:
            raise InputError(
                f"predict has no argument {min(others)}. It takes mask, stream and stochastic, and "
                "returns the action alone, where Stable-Baselines3 returns a pair."
            )
        rng, codec = self._prediction_rng if stochastic else None, self._view.codec
        observation = arguments.under_policy_key(observation, codec.space)
        if (count := arguments.batch_length(observation, codec)) is None:
            row, invalid = self._encode(observation, mask, stream, self._view.encode)
            self._warn_if_unmasked(row, invalid)
            return self._streams.predict(stream, self.actor(), row[None], invalid, rng)[0]
        arguments.check_stream(stream)
        actor = replace(self.actor(), is_batched=True)
        with arguments.checked():
            rows = self._view.widen(arguments.encoded_batch(observation, codec, count))
            if mask is not None:
                mask = arguments.invalid_outputs(mask, actor.codec, count)[:, : actor.codec.options]
        self._warn_if_unmasked(rows, mask)
        return self._streams.predict(stream, actor, rows, mask, rng)

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set an attribute of every environment before the next batch, from a callback of `train`.

        Args:
            name: An attribute that the environment or one of its wrappers has already.
            value: Its new value, which must be picklable. Checkpoints keep the value.
        """
        if not self.is_training:
            raise InputError(
                "set_env_attr works in a callback of train or resume, which step the environments."
            )
        attributes.record(self.env_attributes, name, value)

    def reset(self, stream: Hashable | None = None) -> None:
        """Start a new episode, by clearing the policy's recurrent state.

        An action that still waits for `observe` is dropped at the next `act`, and the steps so far
        then count as a truncated episode.

        Args:
            stream: The stream to reset. The default is all of them.
        """
        arguments.check_stream(stream)
        self._streams.reset(stream)

    def value(self, observation: Any, stream: Hashable = 0, *, mask: Any = None) -> float:
        """Return the critic's estimate of the discounted return, in the environment's own units.

        Args:
            observation: The observation to start from.
            stream: The stream whose recurrent state, as `predict` left it, is read and not changed.
            mask: The action mask there. Soft TRPO, SAC and DQN need it to leave out the values of
                illegal actions.
        """
        row, invalid = self._encode(observation, mask, stream, self.spaces.observations.encode)
        if columns := self.spaces.mask_columns:
            invalid = self.spaces.actions.invalid_under(row[None, columns], invalid)
        states = self._streams.prediction_states(stream, 1, self._state_size)
        seen, learner = self._widened(row[None], states), self.learner
        values = learner.values(*seen) if invalid is None else learner.masked_values(*seen, invalid)
        return float(to_numpy(values)[0])

    def distribution(self, observations: Any, masks: Any = None) -> "Distribution":
        """Return the policy at a batch of observations, as a torch distribution.

        One event is one whole action. A Box's is in the space's units before clipping, or before
        the tanh if it is squashed, or from 0 to 1 for a Beta. Discrete actions count from 0. A
        Dict's or Tuple's parts are joined in one vector, and `.parts` has their own distributions.

        Args:
            observations: A sequence of observations, or a dict of batches. For a recurrent policy,
                they are the steps of one episode, from its start. With `see_previous`, that is an
                episode in which the most likely actions were taken.
            masks: An action mask for each observation.
        """
        import torch

        from surestep.nets.torch.distributions import torch_distribution

        policy = self.learner.policy
        with arguments.checked():
            separate = arguments.unbatched(observations, self._view.codec.space)
            rows = np.stack(list(map(self._view.encode, separate)))
            invalid = arguments.invalid_outputs(masks, policy.actions, len(rows))
        self._warn_if_unmasked(rows, masks)
        if columns := self.spaces.mask_columns:
            logits = invalid[:, : policy.actions.options]
            logits[...] = policy.actions.invalid_under(rows[:, columns], logits)
        self._check_user_modules()
        if self._previous:
            outputs = self.actor().along_episode(rows, invalid)
        else:
            states = np.zeros((len(rows), self._state_size), np.float32)
            outputs = policy.network.forward(policy.inputs_of(rows, states, [0], invalid))
        _, parameters = policy.split(to_numpy(outputs))
        return torch_distribution(torch.tensor(parameters), policy.actions)

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write an agent file, replacing any file at that path in one step.

        Args:
            path: The file, such as "agent.zip".
            replay: Whether to keep any replay buffer too, so that learning goes on with no warm-up.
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
        compute_reward: GoalReward | None = None,
    ) -> "Agent":
        """Read an agent file, or a run folder's latest agent.

        No code that the file names is run, so any code of your own must be passed again.

        Args:
            path: The agent file or the run folder.
            network: The function that builds your own network, if the agent has one.
            algo: The class of your own algorithm, if the agent has one. An object such as
                `TRPO(max_kl=0.001)` also assigns its settings to the agent's `algorithm`.
            device: Where the learner runs: "cpu", "cuda", "cuda:N", "mps" or "auto".
            compute_reward: A goal environment's function, if the agent is to go on learning with
                hindsight.
        """
        path = saving.agent_file(path)
        archive = Archive.read(path)
        with damaged_if_unusable(path):
            try:
                agent = cls.from_archive(archive, network, algo, device)
            except MissingReplayFile as error:  # a checkpoint that was copied alone
                log.warning(f"{path} is loaded without its replay buffer. {error}")
                agent = cls.from_archive(archive, network, algo, device, replay=False)
        if isinstance(algo, Algorithm):
            agent.algorithm = algo
        agent.relabel_goals_by(compute_reward)
        return agent

    # The rest is for surestep's own training loops.

    def relabel_goals_by(self, compute_reward: GoalReward | None) -> None:
        """Give a learner with hindsight the function that it needs, if one is given."""
        if compute_reward is None:
            return
        if not callable(compute_reward):
            raise InputError(f"compute_reward must be a function; got {brief(compute_reward)}.")
        if isinstance(self.algorithm, SoftSettings) and self.algorithm.hindsight:
            cast(Any, self.learner).hindsight.compute_reward = compute_reward
        else:
            log.warning(
                "compute_reward has no effect: it needs soft-trpo or sac with hindsight, and an "
                "observation with achieved_goal and desired_goal."
            )

    def learn(
        self, batch: Batch | None = None, context: UpdateContext | None = None, **others: Any
    ) -> Metrics | None:
        """Run one update, and return its metrics if a row is due."""
        if others or not isinstance(batch, Batch):
            raise InputError(
                "learn takes one batch of surestep's own. To train an agent for n more steps: "
                "ss.resume(agent, env, steps=agent.steps + n)."
            )
        batch = self.as_the_learner_sees(batch)
        with self.learning(), self.learner.in_loop_context(context or UpdateContext()):
            metrics = self.learner.learn(batch)
        self.steps += len(batch)
        latest = batch.episode_returns[-RECENT_EPISODES:].tolist()
        self.recent_returns = [*self.recent_returns, *latest][-RECENT_EPISODES:]
        return metrics

    def as_the_learner_sees(self, batch: Batch) -> Batch:
        """Return a batch with the observations of `see_previous`, and note if it had masks."""
        if self.spaces.actions.options and not self.was_masked:
            logits = batch.behaviour[:, : self.spaces.actions.options]
            self.was_masked = bool((logits <= MASKED).any())
        if not self._previous:
            return batch
        rows, states = self._widened(batch.observations, batch.states)
        last_rows, last_states = self._widened(batch.last_observations, batch.last_states)
        batch = replace(batch, observations=rows, states=states)
        return replace(batch, last_observations=last_rows, last_states=last_states)

    def learn_while_collecting(self) -> None:
        """Do now what the next `learn` would do before it looks at its batch."""
        with self.learning():
            self.learner.learn_while_collecting()

    def actor(self, on_cpu: bool = False) -> Actor:
        """Return a frozen copy of the policy. With `on_cpu`, it can be sent to another machine."""
        if on_cpu:
            return self._completed(self.learner.policy.actor(on_cpu))
        if self._actor is None:
            self._actor = self._completed(self.learner.policy.actor())
        return self._actor

    def actor_for_collecting(self, on_cpu: bool = False) -> Actor:
        """Return the next batch's actor, which `learn_while_collecting` does not change."""
        return self._completed(self.learner.actor_for_collecting(on_cpu))

    def obstacle_to_device(self) -> str | None:
        """Return what keeps a batched simulator's steps from staying on the device, if anything."""
        policy, observations = self.learner.policy, self.spaces.observations
        action = policy.actions.leaves.get(())
        is_gaussian = type(policy.distribution) is Gaussian and not getattr(action, "rounds", True)
        obstacles = {
            self.algorithm.name: not self.learner.takes_batches_on_device,
            "see_previous": self._previous,
            "limits": limits_of(self.algorithm),
            "reuse": getattr(self.algorithm, "reuse", 0),
            "partly_squashed": self.algorithm.distribution == "partly_squashed",
            "a mask within the observation": self.spaces.mask_columns,
            "the linear critic": getattr(self.algorithm, "critic", None) == "linear",
            "observations that are not Boxes of numbers": (
                observations.has_images or not observations.continuous.all()
            ),
            "actions other than one Discrete, or one Box with a Gaussian": not (
                is_gaussian or isinstance(self.action_space, gym.spaces.Discrete)
            ),
        }
        return next((name for name, applies in obstacles.items() if applies), None)

    def to_archive(self, replay: bool = False) -> Archive:
        """Return the contents of an agent file. The keys are part of the file format."""
        metadata = {
            "algo": saving.algorithm_name(self.algorithm),
            "settings": written_settings(dict(self.algorithm)),
            "network": self.network_name,
            "seed": self.seed,
            "fast": self.fast,
            "steps": self.steps,
            "episodes": self.episodes,
            "curriculum_level": self.curriculum_level,
            "updates": self.learner.updates,
            "environment": written_settings(dict(self.env_settings)),
            "env_record": self.env_record._asdict(),
            "was_masked": self.was_masked,
            "recent_returns": self.recent_returns,
        }
        archive = Archive(metadata, {})
        saving.add_spaces(archive, self.observation_space, self.action_space)
        for name, module in self.learner.stateful_modules().items():
            archive.add(name, module.state_dict())
        if replay:
            self.learner.save_replay_to(archive)
        return archive

    @classmethod
    def from_archive(
        cls, archive: Archive, network: Any, algo: Any, device: str, replay: bool = True
    ) -> "Agent":
        """Rebuild an agent from what `to_archive` returned. See `load`."""
        metadata = archive.metadata
        algorithm, spaces = saving.stored_algorithm(archive, algo), saving.stored_spaces(archive)
        saving.check_network(archive, network, algorithm, Spaces.of(*spaces))
        agent = cls.__new__(cls)
        agent._set_up(algorithm, spaces, metadata["seed"], network, metadata["fast"], device, True)
        agent._load_learner(archive, replay)
        agent.steps, agent.was_masked = int(metadata["steps"]), bool(metadata.get("was_masked"))
        agent.env_record = EnvRecord.from_json(metadata.get("env_record", {}))
        agent.recent_returns = list(map(float, metadata.get("recent_returns", ())))
        agent.episodes = int(metadata.get("episodes", 0))
        level = metadata.get("curriculum_level")
        agent.curriculum_level = None if level is None else int(level)
        agent.env_settings, agent.env_is_trusted = EnvSettings(**metadata["environment"]), False
        return agent

    def _load_learner(self, archive: Archive, replay: bool) -> None:
        saving.load_modules(self.learner.stateful_modules(), archive, bool(self._user_modules))
        if replay:
            self.learner.load_replay_from(archive)
        self.learner.updates = int(archive.metadata["updates"])

    def _take_on(self, algorithm: Algorithm) -> None:
        """Build the learner anew for other settings, with all that the present one has learned."""
        if dict(algorithm) == dict(self.algorithm):
            return
        hindsight = getattr(self.learner, "hindsight", None)
        with tempfile.TemporaryDirectory(prefix="surestep-") as folder:
            path = Path(folder, "agent.zip")  # a replay buffer can only be read from a file
            self.save(path, replay=True)
            self._algorithm, self._actor = algorithm.resolved(task_of(self.spaces, True)), None
            self._build_learner()
            self._load_learner(Archive.read(path), replay=True)
        self.relabel_goals_by(getattr(hindsight, "compute_reward", None))

    def _looks_up_ids(self) -> bool:
        """Return whether the user's network seems to need whole numbers as they are."""
        algorithm = self.algorithm
        is_open = algorithm.normalize_integers is None and algorithm.normalize_observations
        has_ids = is_open and self._user_modules and self.spaces.observations.integers.any()
        return bool(has_ids) and has_embedding(self._user_modules[0])

    def _warn_if_unmasked(self, rows: np.ndarray, mask: Any) -> None:
        if not self.was_masked or mask is not None or self._has_warned_of_masks:
            return
        if not (self.spaces.mask_columns and rows[..., self.spaces.mask_columns].any()):
            self._has_warned_of_masks = True
            log.warning(
                "The agent was trained with action masks, and got none. So it may choose an "
                "illegal action: pass mask."
            )

    def _set_up(
        self,
        algorithm: Algorithm,
        given_spaces: tuple[gym.Space, gym.Space],
        seed: int,
        network: Any,
        fast: bool,
        device: str,
        has_goal_reward: bool,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm must be settings such as TRPO(); got {brief(algorithm)}.")
        checked = Experiment(seed=seed, fast=fast, network=network)
        self.seed, self.fast = checked.seed, checked.fast
        self.device = present_device(Operation(device=device).device)
        self.observation_space, self.action_space = given_spaces
        self.spaces = Spaces.of(*given_spaces)
        self._algorithm = algorithm.resolved(
            task_of(self.spaces, has_goal_reward, network is not None)
        )
        self.network_name = None if network is None else written(checked.network)
        refuse_if_too_large(self.algorithm, self.spaces, batch_size=0)
        self._view = View(self.spaces.observations, self.algorithm.critic_only)
        self._previous = PreviousStep(self.spaces) if self.algorithm.see_previous else None
        self._make_module = arguments.network_maker(network)
        self._build_learner()

        self.steps = self.episodes = 0
        self.recent_returns = []
        self.curriculum_level: int | None = None
        # Where it was trained. If a file says so, the code that it names is not ours to run.
        self.env_settings, self.env_is_trusted = EnvSettings(), True
        self.env_record, self.was_masked, self._has_warned_of_masks = EnvRecord(), False, False
        self._actor = None
        self._streams, self._statistics = Streams(), EpisodeStatistics()
        self._prediction_rng = rng_for(self.seed, Purpose.PREDICTION)
        self._exploration_rng = None
        self._started = 0.0
        self._fields = fields_by_key(self.algorithm)
        # What its last run in this process had, and whether that run is under way.
        self.experiment: Experiment | None = None
        self.env_attributes: Attributes = {}
        self.is_training = False

    def _build_learner(self) -> None:
        """Choose the back end, and build the learner. `see_previous` only widens its spaces."""
        settings, spaces, kind = self.algorithm, self.spaces, learner_class(self.algorithm)
        if self._previous:
            settings = settings.replace(critic_only=in_both_observations(settings.critic_only))
            spaces = self._previous.spaces
        has_modules = bool(
            spaces.observations.has_images or self._make_module or settings.memory != "none"
        )
        backend = Backend.choose(kind.network_workload(), self.fast, self.device, has_modules)
        factory = NetworkFactory(self.seed, backend, self._make_module)
        with one_thread(), with_autograd():
            self.learner = kind(settings, spaces, factory)
        record_size = self._previous.record_size if self._previous else 0
        self._state_size = self.learner.policy.state_size + record_size
        self._user_modules = factory.user_modules
        self._trainable = self._trainable_now()

    def _completed(self, actor: Actor) -> Actor:
        """Add `see_previous`, and any mask within the observation, to a learner's actor."""
        actor = replace(actor, state_size=self._state_size, previous=self._previous)
        return replace(actor, mask_columns=self.spaces.mask_columns)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Mark a block in which surestep's own code changes the learner."""
        self._check_user_modules()
        self._actor = None
        # A step rejects whatever is not finite.
        with np.errstate(all="ignore"), with_autograd(), ExitStack() as stack:
            if self.device.startswith("cuda"):  # the backward passes read the switch too
                from surestep.nets.torch.network import without_tf32

                stack.enter_context(without_tf32())
            yield

    def _widened(self, rows: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._previous.widened(rows, states) if self._previous else (rows, states)

    def _trainable_now(self) -> list[bool]:
        return [x.requires_grad for module in self._user_modules for x in module.parameters()]

    def _check_user_modules(self) -> None:
        """Undo or refuse what the user, who holds these modules too, may have done to them."""
        for module in self._user_modules:
            module.eval()
        if self._trainable_now() != self._trainable:
            raise InputError(
                "A parameter of the network was frozen, unfrozen or added. Which ones learn is "
                "fixed when an agent is made: make another, with init= to keep the weights."
            )

    def _encode(
        self, observation: Any, mask: Any, stream: Hashable, encode: Callable[[Any], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Check a call's arguments, and return the flat observation and the invalid options."""
        arguments.check_stream(stream)
        with arguments.checked():
            row = encode(observation)
            return row, None if mask is None else invalid_actions(self.spaces.actions, mask)[None]


Agents = dict[str, Agent]  # by the name of their policy


def agent_of(row: MetricsRow, agents: Agents) -> Agent:
    """Return the agent that a metrics row is about."""
    return agents[row.get("policy", SHARED_POLICY) if len(agents) > 1 else next(iter(agents))]
