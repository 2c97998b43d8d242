"""Small environments whose right answers are known in advance."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Steady(gym.Env):
    """The same reward every step. With `counter`, the observation is the step, one-hot."""

    action_space = Discrete(2)

    def __init__(self, length=10, terminates=False, truncates=True, counter=False, reward=1.0):
        self.length, self.counter, self.reward = length, counter, reward
        self.terminates, self.truncates = terminates, truncates
        self.observation_space = Discrete(length + 1) if counter else Box(0, 1, (1,))

    def look(self):
        return self.time if self.counter else np.ones(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        flags = over and self.terminates, over and self.truncates
        return self.look(), self.reward, *flags, {"time": self.time}


class Drift(gym.Env):
    """A noisy point to steer to 0, in episodes of random length."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(-1, 1, (3,))

    def __init__(self, reuses_buffer=False, offset=0.0, pause=0.0):
        self.reuses_buffer, self.offset, self.pause = reuses_buffer, offset, pause
        self.buffer = np.zeros(3, np.float32)

    def look(self):
        self.buffer[:] = self.point + self.offset
        return self.buffer if self.reuses_buffer else self.buffer.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.time = self.np_random.normal(size=3), 0
        return self.look(), {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.time += 1
        self.point = self.point + 0.3 * action + 0.05 * self.np_random.normal(size=3)
        reward = -float(self.point @ self.point)
        return self.look(), reward, self.np_random.random() < 0.02, self.time >= 40, {}


class Unrepeatable(Drift):
    """Its episodes depend on more than `np_random`, so a replay cannot restore them."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point += np.random.default_rng().normal(size=3)
        return self.look(), {}


class Ageing(Drift):
    """Carries state across episodes, and can save it."""

    age = 0

    def step(self, action):
        self.age += 1
        self.point = self.point + 1e-4 * self.age
        return super().step(action)

    def get_state(self):
        return self.age, self.point, self.time

    def set_state(self, state):
        self.age, self.point, self.time = state


class Bandit(gym.Env):
    """One step. Refuses any action outside its space, and keeps the others."""

    def __init__(self, action_space, pay, observation_space=None, look=None):
        self.action_space, self.pay, self.actions = action_space, pay, []
        self.observation_space = observation_space or Box(-1, 1, (2,))
        self.look = look or self.observation_space.sample

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.look()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return self.look(), self.pay(self.observation, action), True, False, {}


class Faulty(Steady):
    """Episodes of 10 steps and return 10, with a fault on the `at`-th step of a copy's life.

    With `once`, a path, only the first copy to get there fails.
    """

    def __init__(self, fault, at=25, once=None):
        super().__init__()
        self.fault, self.at, self.once, self.lived = fault, at, once, 0

    def is_due(self):
        self.lived += 1
        if self.lived != self.at:
            return False
        try:
            if self.once:
                Path(self.once).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        if self.fault == "old_reset":
            return observation
        return observation * (np.nan if self.fault == "nan_reset" and self.lived else 1), info

    def step(self, action):
        observation, reward, *rest = super().step(action)
        fault = self.fault if self.is_due() else None
        if fault == "raise":
            raise RuntimeError("the mesh is tangled")
        if fault == "exit":
            sys.exit()
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        if fault == "hang_with_gil":
            Path(self.once).write_text("hanging")
            sum(range(10**13))
        if fault == "old_step":
            return observation, reward, False, {}
        observations = {
            "nan_observation": observation * np.nan,
            "inf_observation": observation * np.inf,
            "wide_observation": np.ones(2),
            "scalar_observation": 1.0,
            "no_observation": None,
        }
        rewards = {"nan_reward": np.nan, "inf_reward": -np.inf, "two_rewards": np.ones(2)}
        return observations.get(fault, observation), rewards.get(fault, reward), *rest


class WithChild(Faulty):
    """Starts a process of its own, as many simulators do."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])


class Lottery(Steady):
    """Episodes last 1 step or 50, by a fair coin."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = 1 if self.np_random.random() < 0.5 else 50
        return result


class Drawn(Steady):
    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 10}

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        if self.render_mode == "ansi":
            return f"tick {self.time}"
        return np.full((32, 48, 3), 20 * self.time, np.uint8)


class Chatty(Steady):
    def reset(self, **arguments):
        print("from Python")
        ctypes.CDLL(None).printf(b"from C\n")
        return super().reset(**arguments)


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def stacked(env):
    return gym.wrappers.FrameStackObservation(env, 3)


class Cue(gym.Env):
    """Shows -1 or 1 once. `delay` steps later, naming it earns 1."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def __init__(self, delay=10):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time > self.delay
        reward = float(over and action == self.cue)
        return np.float32([0, self.time == self.delay]), reward, over, False, {}


class Doors(gym.Env):
    """Door n pays n, but only some are open, and the observation does not say which."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(5)

    def __init__(self, by="info"):
        self.open = np.zeros(5, np.int8)  # reused, as simulators do
        if by == "method":
            self.action_masks = lambda: self.open.astype(bool).tolist()
        self.by = by

    def look(self, over=False):
        self.open[:] = 0
        if not over:
            self.open[self.np_random.choice(5, 2, replace=False)] = 1
        return np.float32([self.time / 7]), {"action_mask": self.open} if self.by == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.open[action], "a closed door"
        self.time += 1
        reward, over = float(action == np.flatnonzero(self.open)[-1]), self.time == 7
        observation, info = self.look(over)
        return observation, reward, over, False, info


class SavedDoors(Doors):
    def get_state(self):
        return self.open.copy(), self.time

    def set_state(self, state):
        self.open[:], self.time = state


class Forking(Faulty):
    """Its forked child holds its pipes open for a while after it has died."""

    def is_due(self):
        due = super().is_due()
        if due and not os.fork():
            time.sleep(3)
            os._exit(0)
        return due


class Goal(gym.Env):
    """A point to steer to within 0.1 of a goal in a cube, which random play hardly ever does."""

    action_space = Box(-1, 1, (3,))
    observation_space = gym.spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box(-9, 9, (3,)))
    )

    def look(self):
        point, goal = np.float32(self.point), np.float32(self.goal)
        return {"observation": point, "achieved_goal": point.copy(), "desired_goal": goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal, self.time = np.zeros(3), self.np_random.uniform(-1, 1, 3), 0
        return self.look(), {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.1)

    def step(self, action):
        self.point, self.time = self.point + 0.2 * action, self.time + 1
        reward = self.compute_reward(self.point, self.goal, {})
        return self.look(), reward, False, self.time == 15, {"is_success": reward == 0}


class FaultyRamp(Faulty):
    """`Faulty`, with rewards that differ from step to step."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.time, *rest


class Numbered(Steady):
    """Earns its number, and notes it in a file. Number `dies` takes its process with it, once."""

    def __init__(self, folder, env_index, dies=None):
        super().__init__(reward=float(env_index))
        self.marker = Path(folder, "died") if env_index == dies else None
        with Path(folder, "made").open("a") as made:
            made.write(f"{env_index}\n")

    def step(self, action):
        if self.marker and not self.marker.exists():
            self.marker.touch()
            os._exit(3)
        return super().step(action)


class Uneven(Steady):
    """Has episodes of three steps, whose durations are in their info."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, durations=(0.5, 3.0, 2.0)):
        super().__init__(length=3, terminates=True, counter=True)
        self.durations = durations

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"dt": self.durations[self.time - 1]}


class Furnace(gym.Env):
    """Ten steps, in which two burners earn their setting and cost its square, one in a large unit.

    Under the limits {"heat": 10, "fuel": 2.5e4}, the best settings, 1 and 0.5, earn 15.
    """

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-2, 2, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward, info = self.outcome(action)
        return np.float32([self.time / 10]), reward, self.time == 10, False, info

    def outcome(self, action):
        first, second = map(float, action)
        info = {"heat": first**2, "fuel": 1e4 * second**2, "alarm": first > 1}
        return first + second, info


class Menu(Furnace):
    """Four options earn 0 to 3. The last three each have a cost of their own.

    Under the limits {"heat": 3, "fuel": 2e4, "alarm": 0}, the best return is 3 + 2 * 2.
    """

    action_space = gym.spaces.Discrete(4)

    def outcome(self, action):
        return float(action), {
            "heat": action == 1,
            "fuel": 1e4 * (action == 2),
            "alarm": action == 3,
        }
