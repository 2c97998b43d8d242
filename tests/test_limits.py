"""Limits on costs: the constrained step against SciPy, and the three learners on known optima."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import minimize

import surestep as ss
from surestep.algorithms.costs import EpisodeCosts
from surestep.maths import Rejection, TrustRegion, constrained_step
from tests.helpers import (
    SMALL,
    TINY,
    WORLDS,
    agent_for,
    collect,
    rows_in,
    stop_at,
    train,
    train_with_rows,
    weights,
)
from tests.serving import serve_to
from tests.worlds import Furnace, Menu

LIMITS = {"heat": 10, "fuel": 2.5e4}
QUICK = {"trpo": SMALL, "ppo": SMALL, "soft-trpo": TINY | {"critic_hidden": 16}}


class Quadratic:
    """Linear surrogates, and a KL that is a little under its model, so that no search is needed."""

    def __init__(self, rng, limits):
        size = limits + rng.integers(0, 5)
        root = rng.normal(size=(size, size))
        self.fisher, self.g = root @ root.T + np.eye(size), rng.normal(size=size)
        self.b = rng.normal(size=(limits, size)) * 10.0 ** rng.integers(-2, 3, (limits, 1))
        self.reach = np.sqrt(np.diag(self.b @ np.linalg.solve(self.fisher, self.b.T)))
        self.excess = self.reach * rng.normal(size=limits) * 0.8

    def gradient(self):
        return self.g

    def cost_gradients(self):
        return list(self.b)

    def fisher_product(self, vector):
        return self.fisher @ vector

    def measure(self, x):
        return self.g @ x, 0.499 * x @ self.fisher @ x

    def measure_costs(self, x):
        return self.b @ x

    def step(self, **options):
        region = TrustRegion(0.5, damping=0, cg_iterations=30)
        return constrained_step(self, 0 * self.g, region, self.excess, **options)

    def violations(self, x):
        return (self.excess + self.b @ x) / self.reach


def scipys(objective, start, *constraints):
    kept = [{"type": "ineq", "fun": each} for each in constraints]
    return minimize(objective, start, constraints=kept, method="SLSQP", tol=1e-11).x


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_step_is_scipys_optimum(count):
    recoveries = 0
    for seed in range(count):
        problem = Quadratic(np.random.default_rng(seed), 1 + seed % 4)
        step, origin = problem.step(), 0 * problem.g

        def room(x, problem=problem):
            return 1 - x @ problem.fisher @ x

        *start, worst = scipys(
            lambda z: z[-1],
            np.r_[origin, 5],
            lambda z: room(z[:-1]),
            lambda z, problem=problem: z[-1] - problem.violations(z[:-1]),
        )
        assert step.is_recovery == (worst > 0), seed
        assert room(step.parameters) > -1e-6
        recoveries += step.is_recovery
        if step.is_recovery:
            assert problem.violations(step.parameters).max() == pytest.approx(worst, abs=1e-4), seed
            continue
        gain, keeps = problem.g.__matmul__, lambda x, problem=problem: -problem.violations(x)
        best = scipys(lambda x, gain=gain: -gain(x), start, room, keeps)
        assert problem.violations(step.parameters).max() < 1e-5, seed
        assert gain(step.parameters) == pytest.approx(gain(best), abs=1e-4), seed
    assert count / 10 < recoveries < count * 0.9


def test_effort_and_margins_are_shares_of_the_reach():
    problem = Quadratic(np.random.default_rng(4), 1)
    problem.g, problem.excess = problem.g + 9 * problem.b[0] / problem.reach, 5 * problem.reach
    assert problem.b @ problem.step(efforts=[0.7]).parameters == pytest.approx(-0.7 * problem.reach)
    problem.excess = 0.1 * problem.reach
    assert problem.b @ problem.step(margins=[0.2]).parameters == pytest.approx(-0.3 * problem.reach)


def test_a_step_whose_measured_cost_rises_is_rejected():
    problem = Quadratic(np.random.default_rng(0), 1)
    problem.measure_costs = lambda _: 2 * abs(problem.excess)
    assert problem.step().rejection is Rejection.COST_ROSE


class Late(Furnace):
    """Its episodes of 100 steps cost 7 in their last step, and nothing before."""

    def step(self, action):
        self.time += 1
        return (
            np.zeros(1, np.float32),
            0.0,
            False,
            self.time == 100,
            {"heat": 7 * (self.time == 100)},
        )


def test_the_estimate_covers_every_phase_of_episodes_that_span_batches():
    from surestep.data.batch import fields_by_key
    from surestep.envs.contract import InfoKeys
    from surestep.envs.factory import EnvFactory
    from surestep.envs.instances import EnvConfig
    from surestep.rollout.sampler import LocalSampler
    from surestep.settings.run import EnvSettings

    keys = InfoKeys(fields=fields_by_key(ss.TRPO(limits="heat=1")))
    with LocalSampler(EnvConfig(EnvFactory.of(EnvSettings(env=Late)), 4, 0, keys)) as sampler:
        agent, costs, estimates = agent_for(sampler), EpisodeCosts({"heat": 1}), []
        for _ in range(12):
            costs.take_in(collect(sampler, agent, 25).batch)
            estimates.append(costs.estimate[0])
    assert estimates[3:] == pytest.approx([7] * 9)
    assert costs.report() == {"cost/heat": 7, "limit/heat": 1}


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["trpo", "ppo"])
@pytest.mark.parametrize(
    ("env", "limits", "best"),
    [(Furnace, LIMITS, 15), (Menu, {"heat": 3, "fuel": 2e4, "alarm": 0}, 7)],
    ids=["continuous", "discrete"],
)
def test_the_defaults_find_a_known_optimum(algo, env, limits, best):
    agent, rows = train_with_rows(env, algo, limits=limits, steps=200_000)
    result = ss.evaluate(agent, episodes=1000, stochastic=True)
    assert result.mean == pytest.approx(best, rel=0.05)
    for key, limit in limits.items():
        assert result.costs[key] <= 1.05 * limit + 0.01
    assert all(row["kl"] <= row.get("max_kl", np.inf) for row in rows)


@pytest.mark.slow
def test_soft_trpo_keeps_two_limits():
    sizes = {"hidden": (32,), "critic_hidden": (64, 64), "target_entropy": -2}
    agent, rows = train_with_rows(Furnace, "soft-trpo", limits=LIMITS, steps=12_000, **sizes)
    assert ss.evaluate(agent).mean == pytest.approx(15, rel=0.05)
    for key, limit in LIMITS.items():
        assert np.mean([row[f"cost/{key}"] for row in rows[-3:]]) <= 1.05 * limit


@pytest.mark.slow
def test_from_its_pid_the_reactor_gains_and_keeps_a_limit_that_it_would_break():
    from examples.reactor import Reactor, pid

    def trained(**settings):
        run = {"demonstrations": pid, "steps": 120_000, "log_info": "too_hot:sum", **settings}
        agent, rows = train_with_rows(Reactor, **run)
        sums = [row["info/too_hot:sum"] for row in rows]  # None where no episode ended
        return agent, np.mean([each for each in sums if each is not None][-25:])

    (_, free), (agent, limited) = trained(), trained(limits={"too_hot": 5})
    assert limited < 6 < 9 < free  # these 500 episodes give each mean to about 0.5
    assert ss.evaluate(agent, episodes=50, baseline=pid).differences["pid"].low > 0


@pytest.mark.parametrize("algo", ["trpo", "ppo", pytest.param("soft-trpo", marks=pytest.mark.slow)])
def test_a_resumed_run_with_workers_is_the_uninterrupted_one(algo):
    run = {"limits": LIMITS, "steps": 1536, "env": f"{WORLDS}:Furnace", "algo": algo, **QUICK[algo]}
    run["envs"] = 4
    whole = train(out="whole", **run)
    train(out="run", callback=stop_at(512), **run)
    assert weights(ss.resume("run", workers=2, quiet=True)) == weights(whole)
    assert rows_in("run", ["seconds"]) == rows_in("whole", ["seconds"])


class Six(Menu):
    def step(self, action):
        observation, reward, *ends, info = super().step(action)
        return observation, reward, 0.5, *ends, info


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Six},
        {"env": Six, "max_episode_steps": 10},
        {"env": Six, "memory": "gru"},
        {"env": Six, "fast": False},
        {"env": partial(gym.vector.SyncVectorEnv, [partial(ss.make_env, Six)] * 4)},
    ],
)
def test_the_third_of_six_values_is_the_cost(settings):
    rows = train_with_rows(limits={"cost": 9}, steps=512, **SMALL, **settings)[1]
    assert [(row["cost/cost"], row["limit/cost"]) for row in rows] == [(5, 9)] * 2


def test_a_users_instance_gets_its_six_values_back():
    env = Six()
    train(env, limits={"cost": 9}, steps=32)
    assert len(env.step(0)) == 6


def test_costs_come_from_your_own_loop():
    env, rows = Menu(), []
    spaces = env.observation_space, env.action_space
    agent = ss.Agent(ss.TRPO(batch_size=20), *spaces, limits={"b": 1, "a": 2})
    for step in range(20):
        agent.act([0])
        rows.append(agent.observe(0, [0], step % 10 == 9, False, info={"a": step, "b": True}))
    assert (rows[-1]["cost/a"], rows[-1]["cost/b"]) == (95, 10)
    agent.act([0])
    with pytest.raises(ss.InputError, match=r"no info\['b'\], which limits names"):
        agent.observe(0, [0], False, False, info={"a": 0})


def test_costs_come_from_a_clients_reports():
    def behave(server):
        policy = server.declare({"box": 1}, {"discrete": 2})
        while True:
            policy.act(0)
            policy.act(0, 1, report={"heat": 2})
            policy.end(0, 1, report={"heat": 3})

    rows = serve_to(behave, steps=100, batch_size=50, limits={"heat": 9})[1]
    assert [row["cost/heat"] for row in rows] == [5, 5]


class Spoiled(Menu):
    def outcome(self, action):
        return 0.0, {"heat": np.nan if self.time == 3 else 0.0}


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(
    ("key", "message"), [("heat", r"\['heat'\] of nan.* step 9"), ("cold", r"no info\['cold'\]")]
)
def test_a_bad_cost_is_named_with_its_environment_and_step(key, message, is_vector):
    env = gym.vector.SyncVectorEnv([Spoiled] * 4) if is_vector else Spoiled
    with pytest.raises(ss.EnvError, match=f"Environment 0 of .*{message}"):
        train(env, limits={key: 1}, envs=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "vracer"}, "trpo, ppo and soft-trpo, and not of vracer"),
        ({"limits": "heat"}, "a limit for each key"),
        ({"limits": {"heat": "hot"}}, "a finite number"),
        ({"limits": ["heat=1", "heat=2"]}, "once for each key"),
        ({"duration_key": "heat"}, "is a step's duration"),
    ],
)
def test_limits_that_cannot_be_kept_are_refused(settings, message):
    with pytest.raises(ss.InputError, match=message):
        train(Menu, **{"limits": LIMITS} | settings)


def test_costs_stand_beside_their_limits_wherever_a_run_is_shown(cli):
    flags = "--limit", "heat=-1", "--limit", "fuel=1e6", "--batch-size", 256, "--workers", 1
    out = cli("train", f"{WORLDS}:Menu", *flags, "--steps", 1024, "--out", "run")[1]
    assert "(limit -1)" in out
    assert "A limit is never met. The mean sum of heat" in out
    assert "heat:sum (limit -1)" in cli("eval", "run")[1]
    assert json.loads(cli("eval", "run", "--json")[1])["limits"] == {"heat": -1, "fuel": 1e6}
    page = ss.report("run").read_text()
    assert "breaks a limit" in page
    assert "cost/fuel by steps" in page


def test_the_best_agent_is_the_best_that_keeps_the_limits():
    def play(row, agent):  # so that the evaluations take options 2, 3 and 0
        network = agent.learner.policy.network
        state = network.state_dict()
        state["layers.1.bias"] = (
            50 * np.eye(4, dtype=np.float32)[[2, 3, 0, 0][row["steps"] // 256 - 1]]
        )
        network.load_state_dict(state)

    run = {"steps": 1024, "eval_every": 256, "callback": play, "out": "run", **SMALL}
    train(f"{WORLDS}:Menu", limits={"alarm": 0}, **run)
    assert [row["eval_cost/alarm"] for row in rows_in("run")][1:] == [0, 10, 0]
    assert ss.evaluate(Path("run/best.zip"), Menu).mean == 20


@pytest.mark.slow
def test_a_sweep_ranks_a_trial_that_keeps_the_limit_first():
    vary = {"max_kl": [1e-6, 0.1]}
    run = {"limits": {"alarm": 1}, "steps": 8192, "quiet": True, "seeds": 1, **SMALL}
    best, other = ss.sweep(f"{WORLDS}:Menu", vary=vary, out="sweep", gamma=0, **run).ranking
    assert (best.keeps_limits, other.keeps_limits) == (True, False)
