"""Batched simulators, in each manner, on the host and on a device."""

from dataclasses import fields
from functools import partial
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch

import surestep as ss
from benchmarks.batched_tasks import Pendulum, Reach
from surestep.data.batch import Ending
from surestep.data.rollout_buffer import RolloutBuffer
from surestep.maths.arrays import to_numpy
from surestep.rollout.collector import RolloutRequest
from surestep.util.machine import in_a_thread
from tests.batched import InJax, InNumpy, IsaacLab, LeggedGym, ManiSkill, RslRl, spoiled
from tests.helpers import ROOT, agent_for, collect, sampler_for, train, train_with_rows, weights
from tests.test_devices import GPU, OnMeta

WITH_CRITIC = [RslRl, LeggedGym, IsaacLab]
MANNERS = [*WITH_CRITIC, ManiSkill, InNumpy, InJax]
CRITICS = {"observations": {"critic": np.ones((4, 1))}}
QUICK = {"steps": 96, "steps_per_env": 12, "hidden": 4, "critic_epochs": 1}


@pytest.mark.parametrize("simulator", MANNERS)
def test_each_manner_gives_the_true_steps(simulator, caplog):
    with sampler_for(simulator(2)) as sampler:
        agent = agent_for(sampler)
        batch, later = (collect(sampler, agent, 5).batch for _ in range(2))
    by_first_step = [(0, (0, 1, 2)), (1, (0, 1, 2, 3)), (0, (0, 1)), (1, (0,))]
    expected = [[env, time] for env, times in by_first_step for time in times]
    assert batch.observations[:, -2:].tolist() == expected
    assert batch.endings.tolist() == [Ending.TERMINATED, Ending.TRUNCATED, Ending.CUT, Ending.CUT]
    assert sorted(later.episode_returns) == [3, 3, 4]
    is_known = simulator is ManiSkill
    assert batch.last_observations[1, -2:].tolist() == [1, 4 if is_known else 3]
    assert caplog.text.count("own observation stands in") == (not is_known)


@pytest.mark.parametrize("simulator", WITH_CRITIC)
def test_only_the_critic_sees_its_own_observations(simulator):
    agent = train(simulator, **QUICK)
    one, other = ({"policy": np.float32([1, 2]), "critic": np.float32([x])} for x in (0, -3))
    assert agent.predict(one) == agent.predict(other) == agent.predict([1, 2])
    assert agent.value(one) != agent.value(other)


@pytest.mark.parametrize(
    ("simulator", "chosen", "library"),
    [
        (RslRl, None, "torch"),
        (InNumpy, None, "numpy"),
        (InJax, None, "jax"),
        (ManiSkill, None, "numpy"),
        (ManiSkill, "torch", "torch"),
        (InNumpy, "jax", "jax"),
        (IsaacLab, "numpy", "numpy"),
    ],
)
def test_actions_come_in_the_wanted_arrays(simulator, chosen, library):
    env = simulator()
    train(env, action_type=chosen, **QUICK)
    assert len(env.got) == 24
    assert all(type(x).__module__.startswith(library) and x.shape == (4, 1) for x in env.got)


@pytest.mark.parametrize("simulator", MANNERS)
def test_evaluation_and_check_take_each_manner(simulator):
    agent, rows = train_with_rows(simulator, eval_every=48, eval_episodes=4, **QUICK)
    assert [row["eval_return"] for row in rows] == [3.5, 3.5]
    assert list(ss.evaluate(agent, simulator(2), episodes=5).returns) == [3, 4, 3, 4, 3]
    checkup = ss.check(simulator, steps=12)
    assert (checkup.envs, checkup.steps, checkup.episodes) == (4, 48, 14)


def test_a_simulator_without_reset_first_ends_the_episodes_that_it_is_in():
    env = RslRl(2)
    agent = train(env, **QUICK | {"steps": 10})
    assert env.time.tolist() == [2, 1]
    assert list(ss.evaluate(agent, env, episodes=2).returns) == [3, 4]


def test_the_commands_take_a_batched_class(cli):
    name = f"{ROOT}/tests/batched.py:IsaacLab"
    flags = "--env-arg", "num_envs=6", "--steps-per-env", 8, "--steps", 96, "--out", "run"
    assert cli("train", name, *flags)[0] == cli("resume", "run", "--steps", 144)[0] == 0
    assert ss.Agent.load("run").steps == 144
    assert "3.5" in cli("eval", "run", "--episodes", 6)[1]


def test_logged_info_is_that_of_each_episodes_end():
    _, rows = train_with_rows(ManiSkill(2), log_info=["hours"], **QUICK)
    assert rows[0]["info/hours"] == pytest.approx((4 * 6 + 3 * 8) / 7)


def test_an_off_policy_learner_takes_a_batched_simulator():
    agent = train(IsaacLab, "vracer", steps=400, warmup_steps=100, hidden=4, batch_size=8)
    assert (agent.steps, agent.episodes) == (400, 2 * (100 // 3 + 100 // 4))


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_the_sizes_follow_the_number_of_environments(algo):
    usual, few, many, most = (
        train(env, algo, dry_run=True).algorithm
        for env in ("Pendulum-v1", RslRl(64), RslRl(4096), RslRl(131_072))
    )
    for name in ("batch_size", "critic_minibatch", "minibatch" if algo == "ppo" else "batch_size"):
        assert (
            getattr(usual, name) == getattr(few, name) < getattr(many, name) < getattr(most, name)
        )
    assert many.batch_size % 4096 == most.batch_size % 131_072 == 0
    if algo == "trpo":
        assert usual.fisher_fraction > many.fisher_fraction > most.fisher_fraction
    chosen = train(RslRl(4096), algo, dry_run=True, batch_size=8192, critic_minibatch=7).algorithm
    assert (chosen.batch_size, chosen.critic_minibatch) == (8192, 7)
    assert (usual.center_rewards, few.center_rewards, many.center_rewards) == (True, True, False)
    assert not train(RslRl(4096), algo, dry_run=True, batch_size=2048).algorithm.center_rewards


class Phases(gym.Env):
    """Shows 1 for 100 steps. Then it shows 0.5, and rewards large actions."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-9, 9, (1,))

    def reset(self, **_):
        self.time = 0
        return np.float32([1]), {}

    def step(self, action):
        self.time += 1
        is_first = self.time < 100
        return (
            np.float32([1 if is_first else 0.5]),
            0.0 if is_first else action[0],
            False,
            False,
            {},
        )


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_a_second_core_fits_the_critic_and_changes_no_bit(algo, monkeypatch):
    def run(cores):
        monkeypatch.setattr("surestep.rollout.sampler.usable_cores", lambda: cores)
        return weights(train(Reach(1024), algo, steps=4096, steps_per_env=2))

    threads = Mock(wraps=in_a_thread)
    monkeypatch.setattr("surestep.rollout.sampler.in_a_thread", threads)
    assert run(cores=1) == run(cores=2)
    assert threads.call_count == 2


def test_the_fisher_history_spares_the_states_of_an_earlier_batch():
    def moves(**settings):
        means = []
        run = {"steps": 800, "batch_size": 400, "envs": 4, "gamma": 0, "damping": 1e-4}
        run |= {"normalize_observations": False, "final_kl_fraction": 1, "reuse": 0}
        train(Phases, callback=lambda _, x: means.append(x.predict([[1], [0.5]])), **run | settings)
        return abs(means[1] - means[0])[:, 0]

    (first, second), (spared, moved) = moves(), moves(fisher_history=0.5)
    assert first > second / 2
    assert spared < moved / 5


def test_a_run_with_a_fisher_history_resumes_exactly():
    run = {"steps": 600, "batch_size": 100, "envs": 2, "fisher_history": 0.5}
    train("Taxi-v4", out="run", callback=lambda row, _: row["steps"] < 300, **run)
    assert weights(ss.resume("run", quiet=True)) == weights(train("Taxi-v4", **run))


def at(index, change):
    return lambda result: [change(x) if place == index else x for place, x in enumerate(result)]


def with_nan(values):
    values = values.clone()
    values[2] = np.nan
    return values


class WantsTensors(ManiSkill):
    def step(self, actions):
        return super().step(torch.clamp(actions, -1, 1))


class Elsewhere(InNumpy):
    def step(self, actions):
        raise RuntimeError("Expected all tensors to be on the same device")


@pytest.mark.parametrize(
    ("simulator", "settings", "message"),
    [
        (spoiled(ManiSkill, at(0, lambda x: x.T)), {}, r"\(2, 4\).*\(4, 2\)"),
        (spoiled(ManiSkill, at(1, lambda x: x[:3])), {}, r"\(3,\), where 4 .* give \(4,\)"),
        (spoiled(ManiSkill, at(0, with_nan)), {}, "Environment 2 .*(NaN|nan)"),
        (spoiled(ManiSkill, at(1, with_nan)), {}, "Environment 2 .*reward"),
        (spoiled(RslRl, lambda x: x[:3]), {}, r"not \(observations, rewards, terminated"),
        (spoiled(RslRl, at(3, lambda _: [{}] * 4)), {}, "not one dict of arrays"),
        (spoiled(RslRl, at(3, lambda _: {"time_outs": True})), {}, "not an array of 4 flags"),
        (spoiled(RslRl, at(2, lambda _: False)), {}, "dones that are not an array of 4 flags"),
        (spoiled(RslRl, lambda x: [x[0], x[2], x[1] / 4, x[3]]), {}, "flag of 0.25 .the rewards"),
        (spoiled(ManiSkill, at(3, lambda x: x / 4)), {}, "flag of 0.25 .the rewards"),
        (spoiled(ManiSkill, at(4, lambda _: {"final_obs": torch.ones(3, 2)})), {}, "its final_obs"),
        (spoiled(InNumpy, at(4, lambda _: CRITICS)), {}, "which its reset must give too"),
        (InNumpy, {"reset_options": {"a": 1}}, r"need a reset\(options"),
        (WantsTensors, {}, "numpy arrays, and action_type chooses"),
        (Elsewhere, {"action_type": "torch"}, "were on cpu. They go to its attribute `device`"),
    ],
)
def test_a_wrong_value_is_named_with_its_cure(simulator, settings, message):
    with pytest.raises(ss.EnvError, match=message):
        train(simulator, **QUICK, **settings)


def test_a_simulator_that_does_not_reset_itself_is_refused():
    class Stays(ManiSkill):
        def tick(self, actions):
            self.time = self.time + 1
            return self.look(), self.time, self.time < 0, self.time >= 3

    with pytest.raises(ss.EnvError, match="does not reset itself"):
        train(Stays, **QUICK)


def test_dones_without_time_outs_are_terminations_and_it_says_so(caplog):
    def forget(extras):
        return {"observations": extras["observations"]}

    with sampler_for(spoiled(RslRl, at(3, forget))(2)) as sampler:
        batch = collect(sampler, agent_for(sampler), 12).batch
    assert set(batch.endings) == {Ending.TERMINATED}
    assert caplog.text.count("gives no extras['time_outs']") == 1


@pytest.mark.parametrize(
    ("simulator", "message"),
    [
        (spoiled(RslRl, at(2, lambda x: x * 0)), "dones must include the time-outs"),
        (spoiled(RslRl, at(3, lambda x: x | {"final_obs": torch.ones(4, 2)})), "it is not used"),
        (spoiled(ManiSkill, lambda x: [*x[:4], {"final_obs": x[0]}]), "has overwritten it"),
    ],
)
def test_a_likely_mistake_is_told_once(simulator, message, caplog):
    train(simulator, **QUICK)
    assert caplog.text.count(message) == 1


def test_ordinary_variants_of_the_results_give_the_same_run(caplog):
    def varied(results):
        observations, rewards, dones, extras = results
        if not dones.any():
            del extras["time_outs"]
        return observations.bfloat16(), rewards, dones.tolist(), extras

    assert weights(train(spoiled(RslRl, varied), **QUICK)) == weights(train(RslRl, **QUICK))
    assert "time_outs" not in caplog.text


@pytest.mark.parametrize("key", ["policy", "joints"])
def test_the_critics_observations_may_come_beside_a_dict(key):
    class Keyed(RslRl):
        def look(self):
            return {key: super().look()}

    agent = train(Keyed, **QUICK)
    assert (agent.algorithm.critic_only, agent.spaces.observations.size) == (("critic",), 3)


def test_the_training_simulator_is_never_used_to_evaluate():
    env = RslRl()
    with pytest.raises(ss.InputError, match="same environment every time"):
        train(lambda: env, eval_every=48, **QUICK)


def test_an_agent_that_goes_on_with_many_more_environments_is_told_of_its_batch(caplog):
    agent = train(RslRl, **QUICK)
    ss.resume(agent, env_args={"num_envs": 48}, steps=192, quiet=True)
    assert "batch_size of 48, which is few steps for each of 48 env" in caplog.text


def test_too_many_environments_are_refused_before_any_step(monkeypatch):
    with pytest.raises(ss.InputError, match=r"has 131,073 environments. .* up to 131,072"):
        train(RslRl(131_073))
    monkeypatch.setattr("surestep.agent.sizes.usable_memory", lambda: 10**9)
    env = RslRl(131_072)
    with pytest.raises(
        ss.InputError, match=r"131,072 environments need about \d\.\d GB, .* 1\.0 GB"
    ):
        train(env, steps="10M")
    assert not env.got


def test_the_torch_pendulum_is_gymnasiums():
    ours, theirs = Pendulum(1), gym.make("Pendulum-v1")
    theirs.reset(seed=0)
    ours.state = torch.tensor(theirs.unwrapped.state[None])
    for torque in np.random.default_rng(0).uniform(-3, 3, (30, 1)):
        (seen, reward, *_), expected = ours.step(torch.tensor(torque[None])), theirs.step(torque)
        assert [*seen[0], reward[0]] == pytest.approx([*expected[0], expected[1]], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_4096_pendulums_are_learned_with_the_defaults(algo):
    agent = train(Pendulum, algo, steps="8M")
    assert ss.evaluate(agent, Pendulum(1000), episodes=1000).mean > -200


@pytest.mark.slow
def test_reaching_is_learned_on_8192_environments():
    agent = train(Reach, steps="4M")
    assert ss.evaluate(agent, Reach(1000), episodes=1000).mean > -6


# Steps that stay on a device.


def on_device(sampler, agent):
    sampler.keep_beside(agent.learner.policy.network.array(np.zeros(0, np.float32)))
    return agent.learner.policy.actor_on_device()


@pytest.mark.parametrize(
    "settings", [{}, {"memory": "gru", "fisher_history": 0.5}], ids=["mlp", "gru"]
)
@pytest.mark.parametrize("simulator", [RslRl, IsaacLab, ManiSkill])
def test_the_devices_path_gives_the_hosts_batch_and_update(simulator, settings):
    results = []
    for actor_of in (lambda _, agent: agent.actor(), on_device):
        with sampler_for(simulator()) as sampler:
            agent = agent_for(sampler, fast=False, hidden=4, **settings)
            batch = sampler.collect(RolloutRequest(actor_of(sampler, agent), 0, 40)).batch
        arrays = {each.name: to_numpy(getattr(batch, each.name)) for each in fields(batch)}
        results.append((arrays, agent.learn(batch), isinstance(batch.observations, torch.Tensor)))
    (expected, expected_row, _), (arrays, row, has_tensors) = results
    assert has_tensors
    for name in expected:
        np.testing.assert_allclose(arrays[name], expected[name], atol=1e-5, err_msg=name)
    for key in ("kl", "entropy", "explained_variance"):
        assert row[key] == pytest.approx(expected_row[key], rel=0.02)


@pytest.mark.parametrize("simulator", [RslRl, IsaacLab, ManiSkill])
def test_no_step_reads_from_the_device(simulator, monkeypatch):
    """Reading from `meta` raises. The first read is the check that follows the batch."""

    class Reached(Exception):
        pass

    def examine(_, buffer, on_failure):
        raise Reached([buffer[name].device.type for name in ("observations", "actions", "rewards")])

    monkeypatch.setattr("surestep.agent.present_device", lambda _: "meta")
    monkeypatch.setattr("surestep.envs.on_device.DeviceVecEnv.examine", examine)
    monkeypatch.setattr("surestep.envs.batched.BatchedEnv.episodes_under_way", None)
    env = simulator(device="meta")
    with sampler_for(env) as sampler:
        with OnMeta():
            actor = on_device(sampler, agent_for(sampler, hidden=4))
        with pytest.raises(Reached, match="'meta', 'meta', 'meta'"):
            sampler.collect(RolloutRequest(actor, 0, 40))
    assert [each.is_meta for each in env.got] == [True] * 10


def test_gae_reads_nothing_from_the_device():
    numbers, flags = (
        torch.empty(50, 4, device="meta"),
        torch.empty(50, 4, dtype=bool, device="meta"),
    )
    advantages = ss.maths.gae(numbers, numbers, numbers, flags, flags, 0.9, 0.8, numbers)
    assert (advantages.shape, advantages.is_meta) == ((50, 4), True)


@pytest.mark.parametrize("index", [0, 1])
def test_nan_on_the_device_is_found_once_the_batch_is_full(index):
    env = spoiled(ManiSkill, at(index, with_nan))()
    with pytest.raises(ss.EnvError, match="Environment 2 "):
        collect_on_device(env)
    assert len(env.got) == 10


def collect_on_device(env):
    with sampler_for(env) as sampler:
        actor = on_device(sampler, agent_for(sampler, fast=False))
        return sampler.collect(RolloutRequest(actor, 0, 40))


@pytest.mark.parametrize("flag", [0.25, -3])
def test_a_reward_in_place_of_a_flag_is_found_on_the_device(flag):
    with pytest.raises(ss.EnvError, match=f"flag of {flag} .the rewards"):
        collect_on_device(spoiled(ManiSkill, at(3, lambda x: x * float(flag)))())


def test_an_overwritten_final_obs_is_found_on_the_device(caplog):
    collect_on_device(spoiled(ManiSkill, at(3, lambda x: x.float()))())
    assert "has overwritten it" not in caplog.text
    collect_on_device(spoiled(ManiSkill, lambda x: [*x[:4], {"final_obs": x[0]}])())
    assert caplog.text.count("has overwritten it") == 1


def with_made_up_endings(buffer, on_host=RolloutBuffer.with_scalars_on_host):
    buffer = on_host(buffer)
    buffer.endings[:, [2, -1]] = Ending.TRUNCATED, Ending.CUT
    return buffer


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_a_whole_run_never_mixes_the_device_with_the_host(algo, monkeypatch):
    monkeypatch.setattr("surestep.agent.present_device", lambda _: "meta")
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: x.detach().cpu().numpy().tolist())
    monkeypatch.setattr(RolloutBuffer, "with_scalars_on_host", with_made_up_endings)
    env = IsaacLab(device="meta")
    short = {"cg_iterations": 1, "max_backtracks": 0, "fisher_history": 0.5}
    with OnMeta():
        agent = train(env, algo, **QUICK, **(short if algo == "trpo" else {}))
    assert agent.steps == 96
    assert all(each.is_meta for each in env.got)


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_a_gpu_learns_from_a_simulator_on_it(algo, caplog):
    agent = train(partial(Reach, device=GPU), algo, steps="4M", device=GPU)
    assert ss.evaluate(agent, Reach(1000, GPU), episodes=1000).mean > -6
    assert "copied to the host" not in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(GPU != "cuda", reason="needs CUDA")
def test_cuda_itself_sees_no_sync_between_steps():
    class Watched(IsaacLab):
        def step(self, actions):
            torch.cuda.set_sync_debug_mode("error" if len(self.got) < 11 else "default")
            return super().step(actions)

    try:
        assert train(Watched(device=GPU), device=GPU, **QUICK).steps == 96
    finally:
        torch.cuda.set_sync_debug_mode("default")
