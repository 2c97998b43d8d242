import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from PIL import Image

import surestep as ss
from surestep.maths import ReFER
from surestep.workers.processes import ProcessSampler
from tests import networks, worlds
from tests.helpers import REPLAY, TINY, WORLDS, rows_in, train, train_with_rows, weights
from tests.test_devices import OnMeta
from tests.test_every_space import MIXED
from tests.test_own_networks import aim, whole

EACH = pytest.mark.parametrize("algo", REPLAY)
pytestmark = pytest.mark.filterwarnings("error:__array")  # NumPy mixed with torch
QUICK = {**TINY, "learning_rate": 3e-3}


class Wide(worlds.Drift):
    """17 action dimensions, and observations far from standard."""

    action_space = Box(-1, 1, (17,))

    def look(self):
        return (50 + 30 * self.point).astype(np.float32)

    def step(self, action):
        return super().step(action[:3])


class SteadyBox(worlds.Steady):
    action_space = Box(-1, 1, (1,))


def assert_on_policy(rows):
    assert rows[-1]["gradient_steps"] > 0
    for row in rows:
        assert [row["ratio_min"], row["ratio_max"]] == pytest.approx([1, 1], abs=1e-4)
        assert (row["kl"], row["far_fraction"]) == (pytest.approx(0, abs=1e-4), 0)


@pytest.mark.slow
@EACH
@pytest.mark.parametrize("fast", [True, False])
def test_without_learning_every_ratio_is_1_on_fresh_and_on_trained_weights(algo, fast):
    still = {**TINY, "learning_rate": 0, "fast": fast, "steps": 1500 if fast else 400}
    agent, rows = train_with_rows(Wide, algo, **still)
    assert_on_policy(rows)
    assert agent.learner.policy.normalizer.state_dict()["mean"].min() > 10
    trained, rows = train_with_rows(Wide, algo, steps=600, **QUICK)
    assert rows[-1]["kl"] > 0.002
    assert_on_policy(train_with_rows(Wide, algo, init=trained, seed=1, **still)[1])


def pictures():
    seen = Dict(eye=Box(0, 255, (12, 12, 3), np.uint8), arm=Box(-1, 1, (2,)))
    return worlds.Bandit(Box(-1, 1, (2,)), lambda seen, action: action @ seen["arm"], seen)


ANY_LEARNER = {
    "pictures": (pictures, {}),
    "critic only": (pictures, {"critic_only": "arm"}),
    "pictures for the critic only": (pictures, {"critic_only": "eye"}),
    "torso": (Wide, {"network": networks.noisy}),
    "own actions": (aim, whole("actions")),
    "previous step": (Wide, {"see_previous": True}),
    "previous step, no ReF-ER": (Wide, {"see_previous": True, "ratio_clip": 0}),
    "vector": (lambda: gym.vector.SyncVectorEnv([Wide] * 3), {}),
}
RACER_PAIR = {
    "gru": (Wide, {"memory": "gru", "memory_size": 4}),
    "lstm and masks": (worlds.Doors, {"memory": "lstm", "memory_size": 4}),
    "gru and critic only": (pictures, {"memory": "gru", "memory_size": 4, "critic_only": "eye"}),
    "own distribution": (aim, whole("scaled tanh")),
    "mixed": (lambda: worlds.Bandit(MIXED, lambda _, action: action["gear"]), {}),
}
SETUPS = [
    *(pytest.param(a, *s, id=f"{a}, {n}") for a in REPLAY for n, s in ANY_LEARNER.items()),
    *(pytest.param(a, *s, id=f"{a}, {n}") for a in REPLAY[:2] for n, s in RACER_PAIR.items()),
    pytest.param("vracer", aim, whole("multivariate"), id="vracer, any distribution"),
    pytest.param("ddpg", pictures, {"encoder": 4}, id="ddpg, encoder"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "env", "settings"), SETUPS)
def test_the_learner_sees_the_policy_that_acted(algo, env, settings):
    short = {**TINY, **settings, "warmup_steps": 24, "chunk_steps": 6, "steps": 36}
    agent = train(env, algo, **short | {"learning_rate": 1e-2})
    again, rows = train_with_rows(env, algo, init=agent, **short | {"learning_rate": 0})
    assert_on_policy(rows)
    assert_on_policy(train_with_rows(env, algo, **short | {"learning_rate": 0})[1])
    again.save("a.zip")
    loaded, seen = ss.Agent.load("a.zip", settings.get("network")), agent.observation_space.sample()
    assert loaded.value(seen) == agent.value(seen) != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, {}) for algo in REPLAY),
        ("ddpg", {"returns": "retrace"}),
        ("naf", {"returns": "gae"}),
    ],
)
def test_values_bootstrap_at_a_time_limit_and_not_at_a_termination(algo, settings):
    settings = {**TINY, "gamma": 0.9, "steps": 3000, "learning_rate": 1e-2, **settings}
    settings |= {} if "racer" in algo else {"target_delay": 0.1}
    settings |= {"critic_rate_factor": 1} if algo == "ddpg" else {}
    endless = train(partial(SteadyBox, reward=2.0), algo, **settings)
    assert endless.value([1]) == pytest.approx(20, rel=0.03)
    ending = train(partial(SteadyBox, terminates=True, counter=True), algo, **settings)
    assert ending.value(0) == pytest.approx(6.51, rel=0.03)


def test_an_episode_that_never_ends_is_learned_from():
    env = partial(worlds.Steady, truncates=False)
    agent = train(env, "racer", gamma=0.9, steps=2000, **QUICK)
    assert agent.value([1]) == pytest.approx(10, rel=0.02)


@pytest.mark.slow
@EACH
def test_it_finds_each_states_best_action(algo):
    def env():
        return worlds.Bandit(Box(0, 10, (2,)), lambda seen, a: -((a - 5 - 2 * seen) ** 2).sum())

    agent = train(env, algo, steps=4000, **TINY | {"learning_rate": 1e-3, "hidden": 32})
    assert agent.predict([0.5, -0.5]) == pytest.approx([6, 4], abs=0.4)


@pytest.mark.parametrize("algo", REPLAY[:2])
@pytest.mark.slow
def test_the_racer_pair_learns_choices_with_masks_and_offsets(algo):
    assert ss.evaluate(train(worlds.Doors, algo, steps=2000, gamma=0, **QUICK)).mean == 7
    space = MultiDiscrete([3, 2], start=[-1, 5])
    agent = train(lambda: worlds.Bandit(space, lambda _, a: a[1] - a[0]), algo, steps=1000, **QUICK)
    assert agent.predict([0, 0]).tolist() == [-1, 6]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["vracer", "ddpg"])
def test_rewards_that_dwarf_the_warmups_are_learned_from(algo):
    def pay(_, action):
        return (1 - (action[0] - 0.4) ** 2) * (1e-6 if len(env.actions) < 400 else 1)

    env = worlds.Bandit(Box(-1, 1, (1,)), pay)
    agent = train(env, algo, steps=5000, **TINY | {"learning_rate": 1e-3})
    assert [agent.predict([0, 0])[0], agent.value([0, 0])] == pytest.approx([0.4, 1], abs=0.15)


def test_an_overflow_is_skipped_with_a_notice(caplog):
    env = partial(worlds.Steady, reward=1e30)
    agent = train(env, "racer", steps=300, normalize_rewards=False, **TINY)
    assert (caplog.text.count("overflowed"), np.isfinite(agent.value([1]))) == (1, True)


@pytest.mark.slow
def test_many_updates_a_step_pass_over_no_row():
    settings = {**TINY, "updates_per_step": 25, "steps": 360}
    _, rows = train_with_rows(worlds.Steady, "racer", **settings)
    assert [row["gradient_steps"] for row in rows] == [1000, 2000, 3000, 4000]


def test_an_episode_that_reset_ends_at_a_chunks_edge_enters_the_buffer():
    agent = ss.Agent(ss.RACER(warmup_steps=9000), Box(0, 9, (1,)), Discrete(2))
    for step in range(700):
        agent.act([step % 200])
        agent.observe(1, [step % 200 + 1], False, False)
        if step % 200 == 199:
            agent.reset()
    assert agent.learner.replay.steps == 600


@pytest.mark.slow
def test_a_whole_policys_pending_actions_do_not_outlive_its_first_statistics():
    env, settings = aim(), {**TINY, "learning_rate": 0, "updates_per_step": 5}
    spaces = env.observation_space, env.action_space
    agent, rows = ss.Agent(ss.VRACER(**settings), *spaces, 0, whole("normal")["network"]), []
    while not rows:
        for stream in range(3):
            agent.act(50 + env.observation_space.sample(), stream=stream)
        rows = [agent.observe(1, [0, 0, 0], True, False, stream) for stream in range(3)]
        rows = list(filter(None, rows))
    assert_on_policy(rows)


def test_the_buffer_grows_by_its_share_of_the_run():
    settings = {**TINY, "updates_per_step": 0.01, "steps": 1200}
    for share, steps in ((0.25, 450), (1, 900)):  # 90 episodes of 10 steps and a tail fill it
        agent = train(worlds.Steady, "racer", replay_share=share, **settings)
        assert agent.learner.replay.steps == steps


@pytest.mark.slow
def test_memory_carries_a_cue():
    settings = {**QUICK, "memory": "gru", "memory_size": 8, "unroll": 8, "batch_size": 64}
    agent = train(partial(worlds.Cue, delay=2), "racer", steps=1500, **settings)
    assert ss.evaluate(agent, episodes=30).mean == 1


@pytest.mark.slow
def test_beta_holds_the_far_fraction_near_its_tolerance():
    settings = {**TINY, "replay_size": 4000, "batch_size": 64, "learning_rate": 1e-3}
    _, rows = train_with_rows(Wide, "vracer", steps=10_000, **settings)
    assert np.mean([row["far_fraction"] for row in rows[-5:]]) == pytest.approx(0.1, abs=0.02)
    assert 0.01 < rows[-1]["beta"] < 0.99


@pytest.mark.parametrize(("rate", "marks"), [(1, [1000, 2000, 2300]), (0.5, [1000, 1150])])
def test_a_row_comes_every_1000_gradient_steps_and_at_the_end(rate, marks):
    settings = {**TINY, "warmup_steps": 212, "updates_per_step": rate, "envs": 8}
    settings["chunk_steps"] = 100
    _, rows = train_with_rows(worlds.Steady, "racer", steps=2512, log_info="time", **settings)
    assert [row["gradient_steps"] for row in rows] == marks
    assert [row["c_max"] for row in rows] == pytest.approx([1 + 4 / (1 + 5e-7 * k) for k in marks])
    assert (rows[-1]["steps"], rows[-1]["episodes"]) == (2512, 248)
    assert {(row["episode_return"], row["info/time"]) for row in rows} == {(10, 10)}


@pytest.mark.parametrize(("clip", "correlation"), [(0, 0.85), (4, 0)])
def test_only_plain_replay_explores_with_correlated_noise(clip, correlation):
    agent = ss.Agent(ss.DDPG(ratio_clip=clip), Box(0, 1, (1,)), Box(-np.inf, np.inf, (20,)))
    actions = np.array([agent.predict([0], stochastic=True) for _ in range(1000)])
    found = np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1]
    assert found == pytest.approx(correlation, abs=0.03)
    assert not agent.predict([0]).any()


@pytest.mark.parametrize(("delay", "share"), [(0.25, 0.25), (2, 0), (1, 1)])
@pytest.mark.parametrize("fast", [True, False])
def test_target_networks_follow_by_their_delay(delay, share, fast):
    settings = {**TINY, "steps": 201, "target_delay": delay, "learning_rate": 0.01, "fast": fast}
    agent = train(worlds.Drift, "ddpg", **settings)
    first = ss.Agent(agent.algorithm, agent.observation_space, agent.action_space)
    before, after, target = (
        each.to_archive().arrays[f"{name}/layers.1.bias"]
        for each, name in ((first, "critic"), (agent, "critic"), (agent, "critic_target"))
    )
    assert abs(after - before) == pytest.approx(0.1, rel=1e-3)  # Adam's first step, ten times over
    assert target == pytest.approx(before + share * (after - before))


def test_slow_target_networks_follow_at_their_rate_though_in_groups():
    agent = train(worlds.Drift, "naf", steps=200, learning_rate=0, target_delay=0.002, **TINY)
    learner = agent.learner
    gap = 1 + 0 * learner.policy.network.get_weights()
    learner.targets["policy"].set_weights(learner.policy.network.get_weights() + gap)
    learner.schedule.pending, learner._collecting = 95, {}
    agent.learn_while_collecting()
    left = learner.targets["policy"].get_weights() - learner.policy.network.get_weights()
    assert left == pytest.approx(0.998**95 * gap, rel=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "space", "words"),
    [
        (ss.DDPG(), Discrete(2), r"ddpg needs Box actions, and the action space is Discrete\(2\)"),
        (ss.NAF(), MIXED, "naf needs Box actions, and the action space is Dict"),
        (ss.NAF(memory="gru"), Box(0, 1), "naf does not take memory = 'gru'"),
        (ss.DDPG(std="learned"), Box(0, 1), "ddpg does not take std = 'learned'"),
        (ss.RACER(distribution="beta"), Box(0, 1), "racer's advantage needs a Gaussian"),
        (ss.VRACER(replay_size=10**12), Box(0, 1), r"needs 42,000\.0 GB, at 42 bytes a step"),
    ],
)
def test_what_a_learner_cannot_do_is_refused_by_name(algorithm, space, words):
    with pytest.raises(ss.InputError, match=words):
        ss.Agent(algorithm, Box(0, 1), space)


def test_too_large_a_buffer_is_refused_before_anything_is_written(cli, tmp_path):
    status, _, error = cli("train", "Pendulum-v1", "--algo", "naf", "--replay-size", "1e12")
    assert (status, "50,000.0 GB" in error, list(tmp_path.iterdir())) == (2, True, [])


def test_a_checkpoint_does_not_copy_the_buffer():
    def env():
        row = np.zeros(2000, np.float32)
        return worlds.Bandit(Discrete(2), lambda *_: 1, Box(0, 1, (2000,)), lambda: row)

    agent = train(env, "racer", steps=4000, hidden=1, replay_size=4000, warmup_steps=3999)
    tracemalloc.start()
    agent.save("a.zip", replay=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * 4000 * 2000 * 4


def test_the_simulator_runs_on_another_core_while_the_learner_steps(monkeypatch):
    fill, taken = ProcessSampler._fill, []

    def counting(*arguments):
        before = len(steps)
        reports = fill(*arguments)
        taken.append(len(steps) - before)
        return reports

    steps, update = [], ReFER.update
    monkeypatch.setattr(ReFER, "update", lambda *arguments: steps.append(update(*arguments)))
    monkeypatch.setattr(ProcessSampler, "_fill", counting)
    agent = train(f"{WORLDS}:Drift", "vracer", steps=500, workers=2, **TINY)
    assert taken == [0, 0, 0, 100, 100]
    assert weights(agent) == weights(train(worlds.Drift, "vracer", steps=500, **TINY))


@EACH
def test_act_and_observe_learn_and_go_on_from_a_saved_buffer(algo):
    def play(agent, steps):
        rows = []
        for _ in range(steps):
            action = agent.act(env.reset()[0])
            rows.append(agent.observe(-abs(action[0] - 0.5), [0, 0], True, False))
        return list(filter(None, rows))

    env = worlds.Bandit(Box(-1, 1, (1,)), None, look=lambda: np.zeros(2))
    agent = ss.Agent(getattr(ss, algo.upper())(**QUICK), env.observation_space, env.action_space)
    assert [row["gradient_steps"] for row in play(agent, 1300)] == [1000]
    assert 0.1 < agent.predict([0, 0])[0] < 0.6  # from 0, as fast as the rules allow
    for replay, steps in ((True, 1200), (False, 1000)):
        agent.save("a.zip", replay=replay)
        play(loaded := ss.Agent.load("a.zip"), 200)
        assert loaded.learner.strategy.gradient_steps == steps


@pytest.mark.draws
def test_the_display_and_the_curve_show_the_state_of_the_rules(cli):
    flags = "--algo racer --steps 1500 --warmup-steps 200 --hidden 8 --workers 1 --verbose"
    status, _, progress = cli("train", "CartPole-v1", "--out", "run", *flags.split())
    last = rows_in("run")[-1]
    shown = f"beta {last['beta']:.2f}  far {last['far_fraction']:.2f}  c_max 5.00  KL "
    assert (status, shown in progress, "largest ratio" in progress) == (0, True, True)
    green = (np.asarray(Image.open("run/curve.png"))[..., :3] == (44, 160, 44)).all(2)
    quarters = [each for half in (green[400:600], green[600:790]) for each in np.hsplit(half, 2)]
    assert all(map(np.any, quarters))


def test_a_run_within_its_warmup_says_that_it_learns_nothing(caplog):
    _, rows = train_with_rows(worlds.Drift, "naf", steps=100, **TINY)
    assert "nothing will be learned" in caplog.text
    assert [(row["gradient_steps"], row["kl"]) for row in rows] == [(0, None)]


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize(
    ("algo", "settings"),
    [*((algo, {}) for algo in REPLAY), ("racer", {"memory": "gru"}), ("ddpg", {"encoder": 4})],
)
def test_no_operation_mixes_the_device_with_the_host(algo, settings, monkeypatch):
    monkeypatch.setattr("surestep.agent.present_device", lambda _: "meta")
    with OnMeta():
        agent = train(worlds.Drift, algo, **TINY | {"warmup_steps": 4, "steps": 6, **settings})
        assert agent.learner.policy.network.get_weights().is_meta
        assert agent.learner.strategy.gradient_steps == 2


@EACH
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_learns_what_the_cpu_does(algo):
    agents = [train(worlds.Drift, algo, steps=250, device=d, **TINY) for d in ("cpu", "cuda")]
    assert agents[1].value([1, 0, 0]) == pytest.approx(agents[0].value([1, 0, 0]), rel=0.02)
