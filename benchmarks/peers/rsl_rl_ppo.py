"""rsl_rl's PPO on a batched simulator, with surestep's networks and otherwise its own defaults."""

import math
from typing import Any

import torch

from benchmarks.batched_race import Race


def main() -> None:
    race = Race()
    from rsl_rl.runners import OnPolicyRunner  # within the time
    from tensordict import TensorDict

    def named(observations: torch.Tensor) -> TensorDict:
        return TensorDict({"policy": observations}, [len(observations)])

    class Simulator(race.simulator):
        def get_observations(self) -> TensorDict:
            return named(super().get_observations())

    torch.manual_seed(race.seed)
    torch.set_num_threads(race.settings["threads"])
    env, length = Simulator(), race.settings["steps_per_env"]
    env.reset(seed=race.seed)
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    network["obs_normalization"] = race.settings["normalize"]
    config = {
        "num_steps_per_env": length,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO"},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    runner, batch = OnPolicyRunner(env, config), length * env.num_envs

    def after_update(_: Any, iteration: int, *__: Any) -> None:
        policy = runner.get_inference_policy()
        race.after_update((iteration + 1) * batch, lambda seen: policy(named(seen)))
        runner.alg.train_mode()

    runner.iteration_callbacks.append(after_update)
    runner.learn(math.ceil(race.steps / batch), init_at_random_ep_len=True)


if __name__ == "__main__":
    main()
