"""One batched simulator whose answers are known, behind each interface that people have."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

ACTIONS = Box(-1, 1, (1,))


class Clocks:
    """Environment i sees (i, its time), earns 1 a step, and ends after 3 + i % 2 steps.

    The even ones terminate and the odd ones time out. The critic alone sees minus the time.
    """

    def __init__(self, num_envs=4, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.numbers = torch.arange(num_envs, device=device)
        self.time, self.got = torch.zeros(num_envs, device=device), []

    def look(self):
        return torch.stack([self.numbers.float(), self.time], 1)

    def secret(self):
        return -self.time[:, None]

    def restart(self):
        self.time = torch.zeros_like(self.time)

    def tick(self, actions):
        """Gives the last observations, the rewards, terminated and truncated."""
        self.got.append(actions)
        self.time = self.time + 1
        last, is_odd = self.look(), self.numbers % 2 == 1
        over = self.time >= 3 + is_odd
        self.time = self.time * ~over
        return last, torch.ones_like(self.time), over & ~is_odd, over & is_odd


class RslRl(Clocks):
    """No spaces and no reset."""

    num_actions = 1

    @property
    def episode_length_buf(self):
        return self.time

    def get_observations(self):
        return self.look(), {"observations": {"critic": self.secret()}}

    def step(self, actions):
        _, rewards, terminated, truncated = self.tick(actions)
        observations, extras = self.get_observations()
        return (
            observations,
            rewards,
            (terminated | truncated).long(),
            extras | {"time_outs": truncated},
        )


class LeggedGym(RslRl):
    def get_observations(self):
        return self.look()

    def get_privileged_observations(self):
        return self.secret()

    def reset(self):
        self.restart()
        return self.look(), self.secret()

    def step(self, actions):
        _, rewards, terminated, truncated = self.tick(actions)
        return self.look(), self.secret(), rewards, terminated | truncated, {"time_outs": truncated}


class IsaacLab(Clocks, gym.Env):
    """A gym.Env whose spaces are the batch's."""

    is_vector_env = True

    def __init__(self, num_envs=4, device="cpu"):
        super().__init__(num_envs, device)
        seen = Dict(policy=Box(-np.inf, np.inf, (2,)), critic=Box(-np.inf, np.inf, (1,)))
        self.observation_space = batch_space(seen, num_envs)
        self.action_space = batch_space(ACTIONS, num_envs)

    def groups(self):
        return {"policy": self.look(), "critic": self.secret()}

    def reset(self, seed=None, options=None):
        self.restart()
        return self.groups(), {}

    def step(self, actions):
        _, *results = self.tick(actions)
        return self.groups(), *results, {"log": {"anything": 1.0}}


class ManiSkill(Clocks, gym.vector.VectorEnv):
    """A VectorEnv of tensors, which gives its last observations."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Box(-np.inf, np.inf, (2,)), ACTIONS

    def reset(self, seed=None, options=None):
        self.restart()
        return self.look(), {}

    def step(self, actions):
        last, *results = self.tick(actions)
        return self.look(), *results, {"final_observation": last, "hours": 2 * last[:, 1]}


class InNumpy(Clocks):
    single_action_space = ACTIONS

    def reset(self):
        self.restart()
        return self.look().numpy()

    def step(self, actions):
        _, *results = self.tick(actions)
        return self.look().numpy(), *(each.numpy() for each in results), {}


class InJax(InNumpy):
    def reset(self):
        import jax

        return jax.numpy.asarray(super().reset())

    def step(self, actions):
        import jax

        return jax.tree.map(jax.numpy.asarray, super().step(actions))


def spoiled(simulator, spoil):
    """The class, with a function applied to what `step` gives, as a list."""

    class Spoiled(simulator):
        def step(self, actions):
            return tuple(spoil(list(super().step(actions))))

    return Spoiled
