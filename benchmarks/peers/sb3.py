"""sb3-contrib's TRPO at the RL Baselines3 Zoo's settings (hyperparams/trpo.yml)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from benchmarks.curve import Curve, Predictor
from benchmarks.peers.common import Layout, main
from benchmarks.peers.pooled import register_if_pooled

MUJOCO = {"batch_size": 128, "cg_max_steps": 25, "cg_damping": 0.1, "n_critic_updates": 20}
CARTPOLE = {"batch_size": 512, "cg_damping": 1e-3, "gae_lambda": 0.98, "n_critic_updates": 20}
# Steps per update, whether to normalise, and the arguments that differ from the defaults.
Settings = tuple[int, bool, dict[str, Any]]
ZOO: dict[str, Settings] = {
    "CartPole-v1": (1024, False, CARTPOLE),
    "HalfCheetah-v5": (2048, True, {**MUJOCO, "target_kl": 0.04}),
}
USUAL: Settings = 2048, True, MUJOCO  # the Zoo's for MuJoCo, which any other task gets too


def set_up(
    task: str, steps: int, seed: int, layout: Layout, curve: Curve | None = None
) -> Callable[[], Predictor]:
    register_if_pooled(task)
    return set_up_with(TRPO, ZOO.get(task, USUAL), task, steps, seed, layout, curve)


def set_up_with(
    algorithm: type,
    settings: Settings,
    task: str,
    steps: int,
    seed: int,
    layout: Layout,
    curve: Curve | None = None,
) -> Callable[[], Predictor]:
    batch, normalize, arguments = settings
    envs = make_vec_env(
        task,
        layout.envs,
        seed=seed,
        vec_env_cls=SubprocVecEnv if layout.subprocesses else DummyVecEnv,
        vec_env_kwargs={"start_method": "fork"} if layout.subprocesses else None,
    )
    if normalize:
        envs = VecNormalize(envs, gamma=0.99)
    model = algorithm("MlpPolicy", envs, n_steps=batch // layout.envs, seed=seed, **arguments)

    def predict(observation: np.ndarray) -> Any:
        inputs = envs.normalize_obs(observation) if normalize else observation
        return model.predict(inputs, deterministic=True)[0]

    class Watch(BaseCallback):
        def _on_rollout_start(self) -> None:
            curve.watch(model.num_timesteps, predict)

        def _on_step(self) -> bool:
            return True

    def train() -> Predictor:
        model.learn(steps, Watch() if curve else None)
        envs.close()
        return predict

    return train


if __name__ == "__main__":
    main(set_up)
