"""A policy with memory, on a task that cannot be solved without."""

from typing import Any

import gymnasium as gym

import surestep as ss


class Corridor(gym.Env):
    """A sign at the start says which way to turn, ten steps later."""

    observation_space = gym.spaces.Discrete(4)  # sign left, sign right, corridor, junction
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.sign, self.walked = int(self.np_random.integers(2)), 0
        return self.sign, {}

    def step(self, turn: int) -> tuple[int, float, bool, bool, dict]:
        self.walked += 1
        has_turned = self.walked > 10
        reward = float(has_turned and turn == self.sign)
        return 2 if self.walked < 10 else 3, reward, has_turned, False, {}


if __name__ == "__main__":
    agent = ss.train(Corridor, ss.TRPO(memory="gru"), steps=40_000, workers=1)
    for sign in (0, 1):
        agent.reset()  # predict remembers, so say when an episode starts
        turns = [agent.predict(observation) for observation in (sign, *[2] * 9, 3)]
        print(f"After sign {sign}, it turns {turns[-1]}.")
    print("Mean return:", ss.evaluate(agent, episodes=50).mean)
