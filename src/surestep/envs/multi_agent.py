"""PettingZoo's parallel environments, whose agents share one policy."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from surestep.envs import contract
from surestep.errors import InputError, brief
from surestep.spaces import Spaces
from surestep.spaces.tree import BadValue


def is_parallel(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise InputError(
            f"{type(env.unwrapped).__name__}'s agents take turns. surestep takes PettingZoo's "
            "parallel environments: name parallel_env, or convert it by aec_to_parallel."
        )
    return bool(pettingzoo and isinstance(env, pettingzoo.ParallelEnv))


def registered(name: str) -> Callable[..., Any] | None:
    """What makes the parallel environment of that id, if PettingZoo is loaded and knows it."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and name in getattr(pettingzoo, "parallel_registry", ()):
        return partial(pettingzoo.make, "parallel", name)
    return None


def agent_count(env: gym.Env) -> int | None:
    return len(env.unwrapped.members) if isinstance(env.unwrapped, MultiAgentEnv) else None


def core_of(env: Any) -> Any:
    """What two copies must not share."""
    core = env.unwrapped
    return core.parallel if isinstance(core, MultiAgentEnv) else core


class AgentStep(NamedTuple):
    """What one member sees. The reward and the flags are for its last action, if it took one."""

    observation: Any
    mask: Any
    info: Any
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def as_one_agent(
    spaces: Spaces, mask_method: Any, observation: Any, info: Any, reward: Any, *ends: Any
) -> dict[int, AgentStep]:
    """What a lone agent's reset or step returned."""
    has_mask = spaces.actions.options and not any(ends)
    mask = contract.mask_of(info, mask_method) if has_mask else None
    return {0: AgentStep(observation, mask, info, contract.as_reward(reward), *ends)}


class MultiAgentEnv(gym.Env):
    """It has one member's spaces. Members are numbered as in `possible_agents`.

    Its observation is a dict of Outcomes: of the members that acted, and of any that have just
    appeared. Its action is a dict too. It has terminated once no member is left.
    """

    def __init__(self, parallel: Any, label: str, max_steps: int | None) -> None:
        self.parallel, self._max_steps, self._steps = parallel, max_steps, 0
        self.members = list(getattr(parallel, "possible_agents", None) or ())
        if not self.members:
            raise InputError(f"{label} has no possible_agents.")
        self._numbers = {name: number for number, name in enumerate(self.members)}
        pairs = [(parallel.observation_space(x), parallel.action_space(x)) for x in self.members]
        self.observation_space, self.action_space = pairs[0]
        for name, pair in zip(self.members, pairs, strict=True):
            if pair != pairs[0] and (mismatch := Spaces.of(*pairs[0]).mismatch(Spaces.of(*pair))):
                raise InputError(
                    f"The agents of {label} share one policy, so they need the same spaces, but "
                    f"{name}'s {mismatch}. SuperSuit's wrappers can pad them; with `surestep "
                    "serve`, each can name a policy of its own."
                )
        self.metadata = getattr(parallel, "metadata", {})
        self.render_mode = getattr(parallel, "render_mode", None)
        self.has_step_limit = max_steps is not None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = contract.reset(self.parallel, seed)
        if not self.parallel.agents:
            raise BadValue("no agents")
        self._steps = 0
        return self._appeared(observations, infos, {}), {}

    def step(self, action: Any) -> Any:
        named = {self.members[number]: each for number, each in action.items()}
        observations, rewards, terminations, truncations, infos = self.parallel.step(named)
        self._steps += 1
        is_cut, present, outcomes = self._steps == self._max_steps, set(self.parallel.agents), {}
        for name in named:
            reward = contract.as_reward(_own(rewards, name, "reward"))
            terminated = bool(_own(terminations, name, "termination"))
            truncated = _own(truncations, name, "truncation") or is_cut or name not in present
            seen = _seen(observations, infos, name)
            outcomes[self._numbers[name]] = AgentStep(*seen, reward, terminated, bool(truncated))
        if not is_cut:
            outcomes |= self._appeared(observations, infos, named)
        is_over = all(each.terminated or each.truncated for each in outcomes.values())
        return outcomes, 0.0, is_over, False, {}

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def _appeared(self, observations: Any, infos: Any, known: Any) -> dict[int, AgentStep]:
        names = [name for name in self.parallel.agents if name not in known]
        for name in names:
            if name not in self._numbers:
                raise BadValue(f"the agent {brief(name)}, which is not in possible_agents,")
        return {self._numbers[name]: AgentStep(*_seen(observations, infos, name)) for name in names}


def _seen(observations: Any, infos: Any, name: Any) -> tuple[Any, Any, Any]:
    """PettingZoo puts a mask in the observation or in the info."""
    observation = _own(observations, name, "observation")
    info = infos.get(name) or {} if isinstance(infos, Mapping) else {}
    mask = contract.mask_of(observation, None) if isinstance(observation, Mapping) else None
    return observation, contract.mask_of(info, None) if mask is None else mask, info


def _own(values: Any, name: Any, what: str) -> Any:
    if not (isinstance(values, Mapping) and name in values):
        raise BadValue(f"no {what} for the agent {brief(name)}")
    return values[name]
