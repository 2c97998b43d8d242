"""`act` and `observe` on one environment. It takes and prints what a peer's script does."""

import argparse
import json

import gymnasium as gym

import surestep as ss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    env = gym.make(args.task)
    agent = ss.Agent(ss.TRPO(), env.observation_space, env.action_space, args.seed)
    observation, _ = env.reset(seed=args.seed)
    for _ in range(args.steps):
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
        agent.observe(reward, observation, terminated, truncated)
        if terminated or truncated:
            observation, _ = env.reset()
    print("trained", flush=True)
    print(json.dumps({"mean": ss.evaluate(agent, env, episodes=10, seed=1000).mean}))


if __name__ == "__main__":
    main()
