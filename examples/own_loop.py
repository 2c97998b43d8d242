"""Keep your own loop. The agent learns inside `observe`, whenever a batch is full."""

import gymnasium as gym

import surestep as ss

env = gym.make("CartPole-v1")
agent = ss.Agent(ss.TRPO(), env.observation_space, env.action_space)
observation, _ = env.reset(seed=0)
for _ in range(60_000):
    observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
    if update := agent.observe(reward, observation, terminated, truncated):
        print(update["steps"], update["episode_return"])
    if terminated or truncated:
        observation, _ = env.reset()

print("Mean return:", ss.evaluate(agent, env).mean)
