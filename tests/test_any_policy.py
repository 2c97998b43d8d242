"""Evaluating controllers and baselines, statistics of `info`, trajectories and their pictures."""

import json
import re
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import surestep as ss
from tests.helpers import WORLDS, rows_in, stop_at, train, train_with_rows
from tests.test_env_pitfalls import Pair
from tests.test_given_settings import Shelf
from tests.worlds import Bandit, Drift, Faulty, Steady

TIMES = ["time", "time:sum", "time:mean", "time:max", "time:min"]
OF_ONE_TO_TEN = [10, 55, 5.5, 10, 1]


def towards_zero(observation):
    return np.clip(-observation, -1, 1)


def vector_of(make, mode):
    return lambda: gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)


KINDS = [Steady, *(vector_of(Steady, mode) for mode in gym.vector.AutoresetMode)]


@pytest.mark.parametrize("env", KINDS)
def test_each_statistic_of_info_has_its_closed_form(env):
    result = ss.evaluate("random", env, 4, log_info=TIMES, record=True)
    assert result.infos == {key: [x] * 4 for key, x in zip(TIMES, OF_ONE_TO_TEN, strict=True)}
    assert [x.infos["time"].tolist() for x in result.trajectories] == [[*range(1, 11)]] * 4
    _, rows = train_with_rows(env, steps=192, batch_size=48, log_info=TIMES)
    assert [rows[-1][f"info/{key}"] for key in TIMES] == OF_ONE_TO_TEN


def test_a_sum_spans_batches_and_a_resume_and_forgets_a_failed_episode(placed):
    settings = {"steps": 56, "envs": 2, "batch_size": 14, "log_info": "time:sum", **placed}
    train(f"{WORLDS}:Steady", out="run", callback=stop_at(28), **settings)
    ss.resume("run", quiet=True)
    assert [row["info/time:sum"] for row in rows_in("run")] == [None, 55, 55, None]


def test_a_failed_episode_does_not_count_towards_the_next_ones_sum():
    failing = {"env_args": {"fault": "raise", "at": 13}, "on_env_error": "restart"}
    _, rows = train_with_rows(Faulty, steps=48, envs=1, log_info="time:sum", **failing)
    assert rows[0]["info/time:sum"] == 55


def test_a_trajectory_is_what_the_environment_saw_and_gave():
    class Logged(Drift):
        steps = []

        def step(self, action):
            before, result = self.look(), super().step(action)
            self.steps.append((before, action, *result[:3]))
            return result

    (episode,) = ss.evaluate(towards_zero, Logged, 1, record=True).trajectories
    seen, actions, following, rewards, ends = map(np.array, zip(*Logged.steps, strict=True))
    assert np.array_equal(episode.observations, seen)
    assert np.array_equal(episode.actions, actions)
    assert np.array_equal(actions, towards_zero(seen))
    assert np.array_equal(episode.rewards, rewards)
    assert np.array_equal(episode.final_observation, following[-1])
    assert (len(episode), episode.terminated) == (len(rewards), ends[-1])


@pytest.mark.parametrize("workers", [1, 2])
def test_baselines_play_the_same_episodes_and_the_interval_is_students(workers):
    how = {"baseline": ["random", towards_zero], "workers": workers, "record": True}
    result = ss.evaluate(towards_zero, Drift, 8, **how)
    random, twin = result.baselines["random"], result.baselines["towards_zero (2)"]
    assert twin.returns == result.returns
    for ours, theirs in zip(result.trajectories, random.trajectories, strict=True):
        assert np.array_equal(ours.observations[0], theirs.observations[0])
    expected = stats.ttest_rel(result.returns, random.returns).confidence_interval()
    assert result.differences["random"] == pytest.approx((result.mean - random.mean, *expected))


def test_random_play_is_uniform_and_obeys_masks():
    result = ss.evaluate("random", "Pendulum-v1", 3, record=True)
    actions = np.concatenate([each.actions for each in result.trajectories]).ravel()
    assert stats.kstest(actions, stats.uniform(-2, 4).cdf).pvalue > 0.01
    assert ss.evaluate("random", lambda: Shelf(where="info")).mean == 4
    assert ss.evaluate(lambda _, mask: mask.argmax(), lambda: Shelf(where="info")).mean == 4
    assert ss.evaluate(lambda _: 0, Pair).mean == (2 + 5) / 2


class Counting:
    def __init__(self):
        self.reset()

    def reset(self):
        self.count = 0

    def predict(self, _):
        self.count += 1
        return int(self.count > 3)


@pytest.mark.parametrize("env", KINDS[:2])
@pytest.mark.parametrize("controller", [Counting, Counting(), Counting().predict])
def test_a_controller_with_a_state_starts_each_episode_afresh(controller, env):
    episodes = ss.evaluate(controller, env, 4, record=True).trajectories
    assert [each.actions.tolist() for each in episodes] == [[0] * 3 + [1] * 7] * 4


@pytest.mark.parametrize(
    ("controller", "env", "cause"),
    [
        (lambda _: [0, 0], Drift, r"returned an action of \[0, 0\]"),
        (lambda _: [np.nan] * 3, Drift, "not finite"),
        (lambda _: 2, Steady, r"outside Discrete\(2\)"),
        (lambda _: None, Steady, "returned an action of None"),
        (lambda _: 1 / 0, Steady, "raised ZeroDivisionError"),
        (3, Steady, "A policy must be"),
        ("random", None, "Name one with"),
    ],
)
def test_a_policy_that_cannot_act_is_named(controller, env, cause):
    with pytest.raises(ss.InputError, match=cause):
        ss.evaluate(controller, env)


def test_an_action_beyond_its_bounds_is_clipped_with_a_notice(said):
    result = ss.evaluate(lambda _: [5, 0, -5], Drift, 1, record=True, log_info="lost")
    assert result.trajectories[0].actions[0].tolist() == [1, 0, -1]
    assert re.search("(?s)are clipped.*a number for 'lost'", said())


def test_the_success_rate_is_that_of_the_last_steps():
    class Goal(Steady):
        episodes = 0

        def step(self, action):
            *result, _ = super().step(action)
            self.episodes += self.time == 1
            return *result, {"is_success": self.time < 10 or self.episodes % 4 == 0}

    assert ss.evaluate("random", Goal, 8).success_rate == 0.25
    assert ss.evaluate("random", Steady).success_rate is None


def test_sampled_actions_that_do_clearly_better_are_named(said):
    def away_from_the_middle():
        return Bandit(gym.spaces.Box(-1, 1, (1,)), lambda _, action: abs(action[0]))

    train(away_from_the_middle, steps=64, max_kl=1e-6).save("a.zip")
    assert ss.evaluate("a.zip", away_from_the_middle).mean < 0.1
    assert "Sampled actions do clearly better" in said()
    ss.evaluate(train(Drift, steps=2048))
    assert not said()


def test_the_command_prints_a_table_draws_and_records(cli):
    Path("mine.py").write_text(
        "class Still:\n    def predict(self, x):\n        return 0\nit = Still()"
    )
    flags = "--env", f"{WORLDS}:Steady", "--baseline", "random", "--log-info", "time:sum"
    status, table, _ = cli("eval", "mine.py:it", *flags, "--plot", "a.svg", "--record", "a.npz")
    assert status == 0
    assert table.splitlines()[2].split() == ["random", "10", "0", "10", "55", "0", "(0", "to", "0)"]
    assert all(x in Path("a.svg").read_text() for x in ("info time", "it: return 10", "random"))
    with np.load("a.npz") as file:
        assert (file["lengths"].tolist(), file["rewards"].sum()) == ([10] * 10, 100)
    data = json.loads(cli("eval", "mine.py:it", *flags, "--json")[1])
    assert data["baselines"]["random"]["infos"] == {"time:sum": [55] * 10}
    assert cli("eval", "mine.py:it", *flags, "--plot", "a.txt")[0] == 2


def test_a_runs_baseline_and_info_stand_in_its_report_after_a_resume():
    def script(_):
        return 0

    script.__name__ = "<b>rule"
    settings = {"steps": 128, "envs": 2, "batch_size": 32, "log_info": "time:sum"}
    plain = train(Drift, **settings)
    assert train(Drift, baseline="random", **settings).predict([1, 1, 1]).tolist() == pytest.approx(
        plain.predict([1, 1, 1]).tolist()
    )
    train(Steady, out="run", baseline=script, callback=stop_at(64), **settings)
    ss.resume("run", Steady, quiet=True)
    page = ss.report("run").read_text()
    assert "time:sum by steps" in page
    assert (page.count("&lt;b&gt;rule"), page.count("<b>rule")) == (3, 0)


def test_a_report_lists_only_the_differences_that_were_chosen():
    train("CartPole-v1", out="runs/a", steps=64, gamma=0.9)
    train("CartPole-v1", "ppo", out="runs/b", steps=64)
    table = ss.report("runs").read_text().partition("Settings that differ")[2].partition("</table>")
    assert re.findall("<tr><th>(\\w+)</th>", table[0]) in (["algo", "gamma"], ["gamma", "algo"])


def test_a_baseline_agent_leaves_the_environment_as_named_and_misses_its_wrappers(said):
    other = train(
        Steady, env_args={"reward": 2}, wrappers=gym.wrappers.FlattenObservation, steps=16
    )
    assert ss.evaluate("random", Steady, baseline=other).mean == 10
    assert "'agent' was trained behind the wrappers FlattenObservation" in said()
    train(Steady, demonstrations=other, steps=16)
    assert "behind the wrappers FlattenObservation" in said()


def test_a_controller_that_cannot_be_copied_is_named_with_its_cure():
    stuck = Counting()
    stuck.lock = threading.Lock()
    with pytest.raises(ss.InputError, match="Pass its class"):
        ss.evaluate(stuck, KINDS[1])
    with pytest.raises(ss.InputError, match="Pass its class"):
        train(Steady, baseline=stuck, workers=2, steps=16)
