"""A cooled chemical reactor and its cautious PI controller, which TRPO then improves on.

The model is the usual stirred tank with one exothermic reaction (Henson and Seborg 1997). The
operator asks for another temperature now and then, and the feed's temperature drifts. If the tank
gets too hot the reaction runs away, and the plant trips.
"""

import gymnasium as gym
import numpy as np

import surestep as ss

MINUTES_PER_STEP, STEPS, SUBSTEPS = 0.1, 100, 5
HOT_KELVIN, TRIP_KELVIN, TRIP_COST = 330.0, 350.0, 200.0


class Reactor(gym.Env):
    """A tank whose action is the coolant's temperature, in kelvin.

    The observation is the temperature's error, its integral, the temperature and the concentration.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(280, 320, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.time, self.error_sum, self.feed = 0, 0.0, 350.0
        self.concentration, self.temperature = 0.88, self.np_random.uniform(321, 327)
        self.target = self.np_random.uniform(318, 332)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        coolant, dt = float(action[0]), MINUTES_PER_STEP / SUBSTEPS
        for _ in range(SUBSTEPS):
            rate = 7.2e10 * np.exp(-8750 / min(self.temperature, 400)) * self.concentration
            cooling = 2.09 * (self.temperature - coolant)
            self.concentration += dt * (1 - self.concentration - rate)
            self.temperature += dt * (self.feed - self.temperature + 209 * rate - cooling)
        self.feed += 0.1 * (350 - self.feed) + self.np_random.normal(0, 0.3)
        error, tripped = self.temperature - self.target, self.temperature > TRIP_KELVIN
        self.time, self.error_sum = self.time + 1, self.error_sum + error * MINUTES_PER_STEP
        if self.time % 25 == 0:
            self.target = self.np_random.uniform(318, 332)
        is_hot = self.temperature > HOT_KELVIN
        info = {"temperature": self.temperature, "tripped": tripped, "too_hot": is_hot}
        reward = -0.1 * abs(error) - TRIP_COST * tripped
        return self.observe(), reward, tripped, self.time == STEPS, info

    def observe(self) -> np.ndarray:
        error = self.temperature - self.target
        return np.float32([error, self.error_sum, self.temperature, self.concentration])


def pid(observation: np.ndarray) -> np.ndarray:
    """Return the coolant's temperature, with gains that are low enough to be safe."""
    error, error_sum = observation[:2]
    return np.clip([300 - 0.6 * error - 0.5 * error_sum], 280, 320)


if __name__ == "__main__":
    agent = ss.train(Reactor, demonstrations=pid, steps=30_000)
    result = ss.evaluate(agent, episodes=50, baseline=pid, log_info="tripped")
    print(result.table())
    print("Mean return:", result.mean)
