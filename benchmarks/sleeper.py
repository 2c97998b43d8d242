"""A simulator that sleeps 10 ms a step: an environment, and as a script, a client of `serve`."""

import time

import gymnasium as gym

from surestep.serving.clients import surestep_client

STEP_SECONDS = 0.01


def make() -> gym.Env:
    def slowly(action: int) -> int:
        time.sleep(STEP_SECONDS)
        return action

    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformAction(env, slowly, env.action_space)


def main() -> None:
    env = make()
    with surestep_client.connect() as server:
        policy = server.declare({"box": 4}, {"discrete": 2})
        while True:
            observation, ends = env.reset()[0], [False, False]
            while not any(ends):
                observation, _, *ends, _ = env.step(policy.act(observation, 1))
            policy.end(observation, 1, truncated=not ends[0])


if __name__ == "__main__":
    main()
