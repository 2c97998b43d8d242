"""PettingZoo's parallel environments, whose agents share a policy if their spaces are equal."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from surestep.data.rollout_buffer import ABSENT, FAILED, RUNNING
from surestep.envs import contract
from surestep.envs.contract import InfoKeys
from surestep.envs.groups import Groups
from surestep.envs.vec_env import OnFailure, SeparateEnvs, VecStep
from surestep.errors import USER_ERRORS, InputError, brief
from surestep.spaces import Spaces
from surestep.spaces.actions import Actions, invalid_actions
from surestep.spaces.observations import OWN_KEY, STATE_KEY
from surestep.spaces.tree import BadValue, without_text
from surestep.util.notices import notify


class AgentStep(NamedTuple):
    """What one agent sees. The reward and the flags are for its last action, if it took one."""

    observation: Any
    mask: Any
    info: Any
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class MultiAgentEnv(gym.Env):
    """A parallel environment as a Gymnasium one, with the spaces of its first agent.

    Agents are numbered as in `possible_agents`. An action is a dict by those numbers. An
    observation is a dict of `AgentStep`s, for the agents that acted and any that have just
    appeared. The episode terminates once no agent is left.

    With `central_critic`, each agent's observation is a dict of its own and of the `state()`.
    """

    def __init__(
        self, parallel: Any, label: str, max_steps: int | None, central_critic: bool = False
    ) -> None:
        self.parallel, self._max_steps, self._steps = parallel, max_steps, 0
        self.names = list(getattr(parallel, "possible_agents", None) or ())
        if not self.names:
            raise InputError(f"{label} has no possible_agents.")
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._state_space = self._space_of_state(label) if central_critic else None
        self._state: Any = None
        self._lingering: set[Any] = set()  # agents that have ended, and are still listed
        spaces = {name: self._spaces_of(name) for name in self.names}
        self.groups, first = Groups.of_agents(spaces), spaces[self.names[0]]
        self.observation_space, self.action_space = first.observations.space, first.actions.space
        self.metadata = getattr(parallel, "metadata", {})
        self.render_mode = getattr(parallel, "render_mode", None)
        self.has_step_limit = max_steps is not None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = contract.reset(self.parallel, seed, options)
        if not self.parallel.agents:
            raise BadValue("no agents")
        self._steps, self._lingering = 0, set()
        self._read_state()
        return self._new_agents(observations, infos, {}), {}

    def step(self, action: Any) -> Any:
        named = {self.names[number]: own for number, own in action.items()}
        observations, rewards, terminations, truncations, infos = self.parallel.step(named)
        self._steps += 1
        self._read_state()
        is_at_limit, alive, steps = self._steps == self._max_steps, set(self.parallel.agents), {}
        for name in named:
            reward = contract.as_reward(_entry(rewards, name, "reward"))
            terminated = bool(_entry(terminations, name, "termination"))
            truncated = _entry(truncations, name, "truncation") or is_at_limit or name not in alive
            seen = self._seen_by(name, observations, infos)
            steps[self._numbers[name]] = AgentStep(*seen, reward, terminated, bool(truncated))
        self._note_lingering(steps, alive, terminations, truncations)
        if not is_at_limit:
            steps |= self._new_agents(observations, infos, {*named, *self._lingering})
        is_over = all(step.terminated or step.truncated for step in steps.values())
        return steps, 0.0, is_over, False, {}

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def _note_lingering(self, steps: dict[int, AgentStep], listed: set[Any], *ends: Any) -> None:
        """Keep an ended agent out until it leaves `agents`, or is reported as going on."""
        self._lingering &= listed
        for name in list(self._lingering):
            if all(name in flags and not flags[name] for flags in ends):
                self._lingering.discard(name)
                notify(
                    "listed agents",
                    "An agent ended, stayed in `agents`, and was then reported as going on. That "
                    "counts as a new episode of it. If it is over, remove it from `agents`.",
                )
        ended = (self.names[x] for x, step in steps.items() if step.terminated or step.truncated)
        self._lingering |= listed.intersection(ended)

    def _new_agents(self, observations: Any, infos: Any, known: Any) -> dict[int, AgentStep]:
        names = [name for name in self.parallel.agents if name not in known]
        for name in names:
            if name not in self._numbers:
                raise BadValue(f"the agent {brief(name)}, which is not in possible_agents,")
        return {self._numbers[x]: AgentStep(*self._seen_by(x, observations, infos)) for x in names}

    def _seen_by(self, name: Any, observations: Any, infos: Any) -> tuple[Any, Any, Any]:
        """Return an agent's observation, action mask and info. The mask may be in either."""
        observation = _entry(observations, name, "observation")
        info = infos.get(name) or {} if isinstance(infos, Mapping) else {}
        mask = contract.mask_of(observation, None) if isinstance(observation, Mapping) else None
        if self._state_space is not None:
            observation = {OWN_KEY: observation, STATE_KEY: self._state}
        return observation, contract.mask_of(info, None) if mask is None else mask, info

    def _read_state(self) -> None:
        if self._state_space is not None:
            self._state = self.parallel.state()

    def _spaces_of(self, name: Any) -> Spaces:
        space = without_text(self.parallel.observation_space(name))
        if self._state_space is not None:
            space = gym.spaces.Dict({OWN_KEY: space, STATE_KEY: self._state_space})
        return Spaces.of(space, self.parallel.action_space(name))

    def _space_of_state(self, label: str) -> gym.Space:
        """Return the declared `state_space`, or else a Box like a first state."""
        space = getattr(self.parallel, "state_space", None)
        if isinstance(space, gym.Space):
            return space
        try:
            self.parallel.reset()
            return gym.spaces.Box(-np.inf, np.inf, np.shape(self.parallel.state()))
        except NotImplementedError:
            raise InputError(f"central_critic needs state(), which {label} lacks.") from None


class MultiAgentVecEnv(SeparateEnvs):
    """The `VecEnv` adapter for `MultiAgentEnv`s, with a row for each possible agent of each."""

    def __init__(
        self, envs: Sequence[gym.Env], groups: Groups, info_keys: InfoKeys, autoreset: bool
    ) -> None:
        super().__init__(envs, groups, info_keys, autoreset)
        self._spaces = {agent: each.spaces for each in groups.values() for agent in each.agents}
        self._names = envs[0].get_wrapper_attr("names")
        self._is_alive = np.zeros(len(self.observations), bool)
        self._is_over = np.zeros(len(envs), bool)

    def step(self, actions: Actions, on_failure: OnFailure, progress: Any) -> VecStep:
        step = self._step
        step.clear()
        step.rewards[:] = 0
        step.mark(~self._is_alive, ABSENT)
        for index in range(self.num_envs):
            rows, in_reset = self.rows_of(index), False
            try:
                self._step_env(index, actions)
                if self._is_over[index] and self._autoreset:
                    self.has_ended_an_episode[index] = in_reset = True
                    self.reset_env(index, None)
            except USER_ERRORS as error:
                step.endings[rows][step.endings[rows] == RUNNING] = FAILED
                self.observations[rows] = 0  # a row that is not finite must not linger
                on_failure(index, error, in_reset)
            np.asarray(progress)[rows] += 1
        return step

    def reset_env(self, index: int, seed: int | None) -> None:
        rows = self.rows_of(index)
        self._is_alive[rows] = False
        for agent, agent_step in contract.reset(self.envs[index], seed)[0].items():
            self._observe(rows.start + agent, agent_step)
            if not agent:
                mask = agent_step.mask
                self.reset_info = agent_step.info if mask is None else {"action_mask": mask}

    def finished(self, step: VecStep) -> np.ndarray:
        return self._is_over

    def _step_env(self, index: int, actions: Actions) -> None:
        rows = self.rows_of(index)
        alive = np.flatnonzero(self._is_alive[rows]).tolist()
        action = {agent: actions[rows.start + agent] for agent in alive}
        agent_steps, _, self._is_over[index], _, _ = self.envs[index].step(action)
        for agent, agent_step in agent_steps.items():
            row, info = rows.start + agent, agent_step.info
            self._observe(row, agent_step)
            if agent in action:
                self._step.rewards[row] = agent_step.reward
                self._step.read_fields(row, info)
                if self._step.watches:
                    self._step.watch(row, info)
                if not self._is_alive[row]:
                    self._step.end_episode(row, agent_step.terminated, self.observations[row], info)

    def _observe(self, row: int, agent_step: AgentStep) -> None:
        spaces, mask = self._spaces[row % self.rows_per_env], agent_step.mask
        try:
            own = spaces.observations.encode(agent_step.observation)
        except BadValue as error:
            name = self._names[row % self.rows_per_env]
            raise BadValue(f"{str(error).rstrip(',')}, for the agent {brief(name)},") from None
        self.observations[row, : len(own)] = own
        is_alive = not (agent_step.terminated or agent_step.truncated)
        if spaces.actions.options:
            has_mask = is_alive and mask is not None
            self._set_invalid(row, invalid_actions(spaces.actions, mask) if has_mask else None)
        self._is_alive[row] = is_alive


def is_parallel(env: object) -> bool:
    """Return whether this is a PettingZoo ParallelEnv. Refuses one whose agents take turns."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise InputError(
            f"{type(env.unwrapped).__name__}'s agents take turns. surestep takes PettingZoo's "
            "parallel environments: name parallel_env, or convert it by aec_to_parallel."
        )
    return bool(pettingzoo and isinstance(env, pettingzoo.ParallelEnv))


def registered(name: str) -> Callable[..., Any] | None:
    """Return what makes the parallel environment of an id, if PettingZoo is loaded and knows it."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and name in getattr(pettingzoo, "parallel_registry", ()):
        return partial(pettingzoo.make, "parallel", name)
    return None


def groups_of(env: Any, label: str) -> Groups:
    """Return the policies that any kind of environment needs, with their spaces."""
    if isinstance(env.unwrapped, MultiAgentEnv):
        return env.unwrapped.groups
    return Groups.of_one_agent(contract.spaces_of(env, label))


def _entry(values: Any, name: Any, what: str) -> Any:
    if not (isinstance(values, Mapping) and name in values):
        raise BadValue(f"no {what} for the agent {brief(name)}")
    return values[name]
