"""Two batched torch simulators with rsl_rl's interface. Neither gives its last observations."""

import math

import gymnasium as gym
import torch


class BatchedTask:
    """Resets finished environments within the step. A subclass gives the physics."""

    num_actions: int
    max_episode_length: int
    default_envs: int
    state_size: int

    def __init__(self, num_envs: int | None = None, device: str = "cpu") -> None:
        num_envs = num_envs or self.default_envs
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.generator = torch.Generator(device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.state = torch.zeros(num_envs, self.state_size, device=device)
        self.reset(seed=0)

    def reset(self, seed: int | None = None) -> tuple[torch.Tensor, dict]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self.first_states()
        self.episode_length_buf.zero_()
        return self.get_observations(), {}

    def step(self, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, dict]:
        rewards = self.move(actions)
        self.episode_length_buf += 1
        time_outs = self.episode_length_buf >= self.max_episode_length
        self.state = torch.where(time_outs[:, None], self.first_states(), self.state)
        self.episode_length_buf *= ~time_outs
        return self.get_observations(), rewards, time_outs, {"time_outs": time_outs}

    def first_states(self) -> torch.Tensor:
        """Return uniform numbers from -1 to 1."""
        return 2 * torch.rand(self.state.shape, generator=self.generator, device=self.device) - 1

    def move(self, actions: torch.Tensor) -> torch.Tensor:
        """Advance `state`, and return the rewards."""
        raise NotImplementedError

    def get_observations(self) -> torch.Tensor:
        return self.state


class Pendulum(BatchedTask):
    """Gymnasium's Pendulum-v1, with the same equations, starts and rewards."""

    num_actions, max_episode_length, default_envs, state_size = 1, 200, 4096, 2
    action_space = gym.spaces.Box(-2, 2, (1,))

    def first_states(self) -> torch.Tensor:
        angle, speed = super().first_states().unbind(1)
        return torch.stack([math.pi * angle, speed], 1)

    def move(self, actions: torch.Tensor) -> torch.Tensor:
        (angle, speed), torque = self.state.unbind(1), actions[:, 0].clamp(-2, 2)
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        rewards = -(from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state = torch.stack([angle + 0.05 * speed, speed], 1)
        return rewards

    def get_observations(self) -> torch.Tensor:
        angle, speed = self.state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), speed], 1)


class Reach(BatchedTask):
    """Move a point in the plane to a goal, by up to 0.1 a step along each axis.

    Each step costs the distance that is left. Keeping still gets -52, and the fastest run -5.
    """

    num_actions, max_episode_length, default_envs, state_size = 2, 50, 8192, 4
    action_space = gym.spaces.Box(-1, 1, (2,))

    def move(self, actions: torch.Tensor) -> torch.Tensor:
        point, goal = self.state.split(2, 1)
        point = point + 0.1 * actions.clamp(-1, 1)
        self.state = torch.cat([point, goal], 1)
        return -(point - goal).norm(dim=1)
