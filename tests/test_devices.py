"""The tests marked `gpu` skip without one. The others stand in for it on the CPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import surestep as ss
from surestep.algorithms.on_policy.trpo import PolicySurrogate
from surestep.maths.trust_region import conjugate_gradient
from surestep.nets.factory import present_device
from surestep.rollout.collector import RolloutRequest
from surestep.rollout.evaluation import EvaluationRequest
from tests import networks, worlds
from tests.helpers import (
    SMALL,
    agent_for,
    collect,
    sampler_for,
    stop_at,
    train,
    train_with_rows,
    weights,
)
from tests.test_every_space import MIXED
from tests.test_own_algorithm import Hoarding
from tests.test_own_networks import aim, whole

GPU = present_device("auto")


def pictures():
    seen = Dict(eye=Box(0, 255, (12, 12, 3), np.uint8), arm=Box(-1, 1, (2,)))
    return worlds.Bandit(MIXED, lambda _, action: action["steer"].sum(), seen)


SETUPS = {
    "mlp": (worlds.Drift, {}),
    "ppo with masks": (worlds.Doors, {"algo": ss.PPO}),
    "beta": (worlds.Drift, {"distribution": "beta"}),
    "gru": (worlds.Drift, {"memory": "gru"}),
    "lstm": (worlds.Drift, {"memory": "lstm"}),
    "pictures": (pictures, {}),
    "own lstm and attention": (worlds.Drift, {"network": networks.Sequences}),
}


def test_an_absent_device_is_a_clear_error_and_leaves_nothing(cli, tmp_path):
    status, _, error = cli("train", "CartPole-v1", "--device", "cuda:99", "--out", "run")
    assert (status, "There is no device cuda:99 here: PyTorch" in error) == (2, True)
    assert (
        "device must be cpu, cuda, cuda:N, mps or auto"
        in cli("train", "CartPole-v1", "--device", "gpu")[2]
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cuda", "mps", "found"), [(2, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_auto_takes_a_gpu_if_there_is_one(cuda, mps, found, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert present_device("auto") == found


class HostReads(TorchDispatchMode):
    """Counts the operations for which the host has to wait for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        waits = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
        self.count += operation.overloadpacket.__name__ in waits
        return operation(*arguments, **(keywords or {}))


def surrogate_on(device, env, settings):
    settings = {name: value for name, value in settings.items() if name != "algo"}
    network = settings.pop("network", None)
    with sampler_for(env) as sampler:
        spaces = sampler.spaces.observations.space, sampler.spaces.actions.space
        agent = ss.Agent(ss.TRPO(**settings), *spaces, 0, network, fast=False, device=device)
        batch, policy = collect(sampler, agent, 16).batch, agent.learner.policy
    return PolicySurrogate(policy, policy.inputs(batch), batch, np.arange(64.0))


@pytest.mark.parametrize(("env", "settings"), SETUPS.values(), ids=SETUPS)
def test_conjugate_gradient_reads_nothing_back(env, settings, monkeypatch):
    surrogate = surrogate_on("cpu", env, settings)
    gradient = surrogate.gradient()
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    with HostReads() as reads:
        solution = conjugate_gradient(surrogate.fisher_product, gradient, 3)
        assert reads.count == 0
        assert float(solution @ gradient) > 0
        assert reads.count == 1


class OnMeta(TorchDispatchMode):
    """Makes torch's device without data usable, by making up what is read from it."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, keywords = operation.overloadpacket.__name__, keywords or {}
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if name == "_local_scalar_dense" and tensors[0].is_meta:
            return True if tensors[0].dtype == torch.bool else 1e-3
        if name == "_to_copy" and tensors[0].is_meta and str(keywords.get("device")) == "cpu":
            return torch.full(tensors[0].shape, 0.01, dtype=tensors[0].dtype)
        if name == "copy_" and tensors[1].is_meta:
            return tensors[0]
        if name not in ("copy_", "index"):  # CUDA takes these, and scalars, from the host
            assert len({each.device for each in tensors if each.ndim}) <= 1, operation
        return operation(*arguments, **keywords)


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize(
    ("env", "settings"),
    [*SETUPS.values(), (worlds.Drift, {"algo": Hoarding}), (aim, whole("actions"))],
    ids=[*SETUPS, "own algorithm", "own policy"],
)
def test_no_operation_mixes_the_device_with_the_host(env, settings, monkeypatch):
    monkeypatch.setattr("surestep.agent.present_device", lambda _: "meta")
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda tensor: tensor.detach().cpu().numpy().tolist()
    )
    short = {} if "algo" in settings else {"cg_iterations": 1, "max_backtracks": 0}
    with OnMeta():
        agent = train(env, steps=4, envs=2, hidden=4, **short, **settings)
        assert agent.actor().is_central == (env is pictures)
        assert agent.learner.policy.network.get_weights().is_meta
        assert agent.action_space.contains(agent.predict(agent.observation_space.sample()))
        assert agent.to_archive().under("policy")


def test_a_central_actor_gets_all_the_workers_rows_in_one_pass():
    def think(observations, states, first):
        sizes.append(len(observations))
        return local.policy_function(observations, states, first)

    sizes, results = [], []
    for is_central in (False, True):
        with sampler_for(worlds.Drift, envs=5, workers=2) as sampler:
            local = agent_for(sampler).actor()
            actor = replace(local, policy_function=think, is_central=True) if is_central else local
            actions = sampler.collect(RolloutRequest(actor, 0, 35)).batch.actions
            results.append((actions.tolist(), sampler.play(EvaluationRequest(actor, range(3), 0))))
    assert sizes[:8] == [5] * 7 + [2]
    assert results[0] == results[1]


def test_a_worker_that_dies_under_a_central_actor_is_replaced(tmp_path):
    env = partial(worlds.Faulty, "die", at=4, once=tmp_path / "once")
    with sampler_for(env, envs=2, workers=2) as sampler:
        actor = replace(agent_for(sampler).actor(), is_central=True)
        rollout = sampler.collect(RolloutRequest(actor, 0, 20, restarts_left=1))
    assert (len(rollout.batch), len(rollout.failures)) == (16, 1)


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_a_checkpoint_of_the_torch_path_opens_on_the_tuned_one(algo):
    """A device has the torch path, and the CPU by default the tuned one."""
    agent = train(worlds.Drift, algo, steps=512, fast=False, **SMALL)
    archive = agent.to_archive()
    agent.learner.load_replay_from(archive)  # which has no steps to reuse
    archive.metadata["fast"] = True
    tuned = ss.Agent.from_archive(archive, None, None, "cpu")
    assert weights(tuned) == weights(agent)
    with sampler_for(worlds.Drift) as sampler:
        batch = collect(sampler, agent, 64).batch
    assert tuned.learn(batch)["kl"] == pytest.approx(agent.learn(batch)["kl"], rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("env", "settings"), SETUPS.values(), ids=SETUPS)
def test_a_gpu_learns_as_the_cpu_does(env, settings):
    (agent, rows), (_, expected) = (
        train_with_rows(env, steps=256, device=device, workers=2, **SMALL, **settings)
        for device in (GPU, "cpu")
    )
    assert agent.learner.policy.network.get_weights().device.type == GPU
    assert agent.actor().is_central == (env is pictures)
    for key in ("kl", "entropy", "reward_per_step"):
        assert rows[0][key] == pytest.approx(expected[0][key], rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [(GPU, "cpu"), ("cpu", GPU)])
def test_a_run_moves_between_devices(first, second):
    agent = train(
        worlds.Drift, "ppo", steps=1024, out="run", callback=stop_at(512), device=first, **SMALL
    )
    assert weights(ss.Agent.load("run", device=second)) == weights(agent)
    assert ss.resume("run", worlds.Drift, device=second, quiet=True).steps == 1024


@pytest.mark.gpu
@pytest.mark.skipif(GPU != "cuda", reason="needs CUDA")
@pytest.mark.parametrize(("env", "settings"), SETUPS.values(), ids=SETUPS)
def test_cuda_itself_sees_no_sync_in_conjugate_gradient(env, settings):
    surrogate = surrogate_on(GPU, env, settings)
    gradient = surrogate.gradient()
    torch.cuda.set_sync_debug_mode("error")
    try:
        solution = conjugate_gradient(surrogate.fisher_product, gradient, 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert solution @ gradient > 0
