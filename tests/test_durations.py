"""Steps of unequal length are discounted by gamma to the power of their duration."""

import numpy as np
import pytest

import surestep as ss
from tests import worlds
from tests.batched import ManiSkill
from tests.helpers import train
from tests.serving import POLE, clients, private_address, serve_to
from tests.worlds import Uneven

GAMMA, DURATIONS = 0.8, Uneven().durations
# Three steps earn 1 each. With every duration 1, the first value would be 2.44.
VALUES = [1 + GAMMA**0.5 * (1 + GAMMA**3), 1 + GAMMA**3, 1]
SETTINGS = {"gamma": GAMMA, "duration_key": "dt", "hidden": 16}
ON_POLICY = SETTINGS | {"batch_size": 30, "critic": "lbfgs", "critic_l2": 0}


def values_of(agent):
    return [agent.value(time) for time in range(3)]


def test_gae_with_durations_is_its_sum_written_out():
    rewards, values, next_values, durations = np.random.default_rng(0).uniform(0, 3, (4, 6))
    deltas, never = rewards + 0.9**durations * next_values - values, np.zeros(6, bool)
    expected = [
        sum(0.7 ** (k - t) * 0.9 ** durations[t:k].sum() * deltas[k] for k in range(t, 6))
        for t in range(6)
    ]
    found = ss.maths.gae(rewards, values, next_values, never, never, 0.9, 0.7, durations)
    assert found == pytest.approx(expected)


def test_an_on_policy_value_matches_its_closed_form(placed):
    agent = train(Uneven, steps=600, envs=2, **ON_POLICY, **placed)
    assert values_of(agent) == pytest.approx(VALUES, abs=0.01)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [("vracer", {}), ("ddpg", {"target_delay": 0.1}), ("sac", {"n_step": 2, "critic_hidden": 16})],
)
def test_an_off_policy_value_matches_its_closed_form(algo, settings):
    sizes = {"warmup_steps": 100, "batch_size": 16, "learning_rate": 0.01}
    agent = train(Uneven, algo, steps=1000, **SETTINGS, **sizes, **settings)
    assert values_of(agent) == pytest.approx(VALUES, abs=0.1)


def test_your_own_loop_passes_durations_in_info():
    env = Uneven()
    agent = ss.Agent(ss.TRPO(**ON_POLICY), env.observation_space, env.action_space)
    for _ in range(200):
        observation, terminated = env.reset()[0], False
        while not terminated:
            observation, reward, terminated, _, info = env.step(agent.act(observation))
            agent.observe(reward, observation, terminated, False, info=info)
    assert values_of(agent) == pytest.approx(VALUES, abs=0.01)


def test_a_client_reports_durations():
    def behave(server):
        policy = server.declare({"discrete": 4}, POLE[1])
        while True:
            policy.act(0)
            policy.act(1, 1, report={"dt": DURATIONS[0]})
            policy.act(2, 1, report={"dt": DURATIONS[1]})
            policy.end(3, 1, report={"dt": DURATIONS[2]})

    agent, _ = serve_to(behave, steps=600, **ON_POLICY)
    assert values_of(agent) == pytest.approx(VALUES, abs=0.01)


def test_a_client_that_reports_none_is_told():
    def forgets(server):
        policy = server.declare({"discrete": 4}, POLE[1])
        policy.act(0)
        policy.act(1, 1)

    address = private_address()
    with clients(address, forgets) as errors:
        ss.serve(listen=address, quiet=True, max_time=1, **ON_POLICY)
    assert "without first reporting 'dt'" in str(errors[0])


def test_a_batched_simulator_gives_durations():
    settings = ON_POLICY | {"duration_key": "hours", "batch_size": 12}
    agent = train(ManiSkill(1), steps=600, **settings)
    assert agent.value([0, 0]) == pytest.approx(1 + GAMMA**2 * (1 + GAMMA**4), abs=0.01)


@pytest.mark.parametrize("duration", [-1.0, np.nan, "long"])
def test_a_bad_duration_is_named(duration):
    with pytest.raises(ss.EnvError, match="'dt'"):
        train(Uneven([duration] * 3), **ON_POLICY)


def test_a_missing_duration_is_named():
    with pytest.raises(ss.EnvError, match=r"'dt'.*duration_key"):
        train(worlds.Steady, **ON_POLICY)
