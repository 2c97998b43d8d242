"""Tianshou's TRPO at its published MuJoCo settings. It publishes none for discrete actions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import TRPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv, VectorEnvNormObs
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step
from torch import distributions, nn

from benchmarks.curve import Curve, Predictor
from benchmarks.peers.common import Layout, main

BATCH = 1024


def gaussian(mean_and_std: tuple[torch.Tensor, torch.Tensor]) -> distributions.Distribution:
    return distributions.Independent(distributions.Normal(*mean_and_std), 1)


def networks(env: gym.Env) -> tuple[ProbabilisticActorPolicy, nn.Module]:
    torso = partial(
        Net, state_shape=env.observation_space.shape, hidden_sizes=[64, 64], activation=nn.Tanh
    )
    space = env.action_space
    is_box = isinstance(space, gym.spaces.Box)
    critic = continuous.ContinuousCritic(preprocess_net=torso())
    if is_box:
        actor = continuous.ContinuousActorProbabilistic(
            preprocess_net=torso(), action_shape=space.shape, unbounded=True
        )
        actor.sigma_param.data.fill_(-0.5)
    else:
        actor = discrete.DiscreteActor(preprocess_net=torso(), action_shape=int(space.n))
    for network in (critic, actor):
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, gain=2**0.5)
            nn.init.zeros_(layer.bias)
    layers[-1].weight.data.mul_(0.01)  # the actor's last
    policy = ProbabilisticActorPolicy(
        actor=actor,
        dist_fn=gaussian if is_box else distributions.Categorical,
        deterministic_eval=True,
        action_space=space,
        action_scaling=is_box,
        action_bound_method="clip" if is_box else None,
    )
    return policy, critic


def set_up(
    task: str, steps: int, seed: int, layout: Layout, curve: Curve | None = None
) -> Callable[[], Predictor]:
    np.random.seed(seed)
    torch.manual_seed(seed)
    vector_env = SubprocVectorEnv if layout.subprocesses else DummyVectorEnv
    envs = VectorEnvNormObs(vector_env([partial(gym.make, task)] * layout.envs))
    envs.seed(seed)
    policy, critic = networks(gym.make(task))
    length = {"max_epochs": 1, "epoch_num_steps": steps, "collection_step_num_env_steps": BATCH}
    optimizer = AdamOptimizerFactory(lr=1e-3)
    optimizer.with_lr_scheduler_factory(LRSchedulerFactoryLinear(**length))
    algorithm = TRPO(
        policy=policy, critic=critic, optim=optimizer, optim_critic_iters=20, return_scaling=True
    )
    trainer = OnPolicyTrainerParams(
        training_collector=Collector(algorithm, envs, VectorReplayBuffer(4096, layout.envs)),
        training_fn=(lambda _, done: curve.watch(done, predict)) if curve else None,
        batch_size=None,
        verbose=False,
        show_progress=False,
        **length,
    )

    def predict(observation: np.ndarray) -> Any:
        with policy_within_training_step(policy, enabled=False):  # so that it does not sample
            return policy.compute_action(envs.get_obs_rms().norm(observation))

    def train() -> Predictor:
        algorithm.run_training(trainer)
        envs.close()
        return predict

    return train


if __name__ == "__main__":
    main(set_up)
