import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import surestep as ss
from tests import worlds
from tests.helpers import rows_in, run_python, stop_at, train, weights

LEFT, RIGHT, UP, DOWN = range(4)


def copy(base):
    seen = yield
    while True:
        seen = yield RIGHT, 1, seen


def duplicated_input(base):
    seen = yield
    while True:
        yield RIGHT, 1, seen
        seen = yield RIGHT, 0, 0


def reverse(base):
    seen = yield
    while seen != base:
        seen = yield RIGHT, 0, 0
    seen = yield LEFT, 0, 0
    while True:
        seen = yield LEFT, 1, seen


def repeat_copy(base):
    seen = yield
    for way, back in ((RIGHT, LEFT), (LEFT, RIGHT), (RIGHT, LEFT)):
        while seen != base:
            seen = yield way, 1, seen
        seen = yield back, 0, 0


def addition(base):
    seen, carry, way = (yield), 0, DOWN
    while seen != base:
        carry, digit = divmod(seen + (yield way, 0, 0) + carry, base)
        seen, way = (yield RIGHT, 1, digit), UP + DOWN - way
    yield RIGHT, 1, carry


# The player, the base, the first level, the window, and the target's lengths for a size n.
SOLVABLE = {
    "Copy-v0": (copy, 5, 2, 10, lambda n: {n}),
    "RepeatCopy-v0": (repeat_copy, 5, 2, 50, lambda n: {3 * n}),
    "DuplicatedInput-v0": (duplicated_input, 5, 2, 10, lambda n: {max(n, 2) // 2}),
    "Reverse-v0": (reverse, 2, 1, 50, lambda n: {n}),
    "ReversedAddition-v0": (addition, 3, 2, 10, lambda n: {n, n + 1}),
}


def make(task, **arguments):
    env = gym.make(f"surestep/{task}", **arguments)
    env.reset(seed=0)
    return env


def play(env, player):
    """The episode's level and rewards."""
    next(player)
    (seen, info), rewards, ended = env.reset(), [], False
    while not ended:
        seen, reward, ended, truncated, _ = env.step(player.send(seen))
        rewards.append(reward)
        assert not truncated
    return info["level"], rewards


def idle():
    while True:
        yield LEFT, 0, 0


def wrong():
    yield RIGHT, 1, ((yield) + 1) % 5


@pytest.mark.parametrize("task", [*SOLVABLE, "ReversedAddition3-v0"])
@pytest.mark.filterwarnings("error")
def test_gymnasium_accepts_it(task):
    check_env(gym.make(f"surestep/{task}", render_mode="ansi").unwrapped)


@pytest.mark.parametrize("task", SOLVABLE)
def test_a_perfect_player_earns_the_targets_length_and_climbs_to_the_top(task):
    player, base, first, window, lengths = SOLVABLE[task]
    env, top_returns = make(task, render_mode="ansi"), []
    for episode in range(window * 33):
        level, rewards = play(env, player(base))
        (target,) = [line.split()[1:] for line in env.render().splitlines() if "Target" in line]
        assert level == min(first + episode // window, 30)
        assert min(rewards) >= 0
        assert sum(rewards) == len(target)
        top_returns += [len(target)] * (level == 30)
    assert set(top_returns) == lengths(30) | lengths(31) | lengths(32)
    assert min(top_returns) >= env.spec.reward_threshold


def test_three_rows_are_added_in_base_three():
    env = make("ReversedAddition3-v0", render_mode="ansi")
    for _ in range(20):
        env.reset()
        *rows, _, target = env.render().splitlines()[1:]
        numbers = [int("".join(filter(str.isdigit, row))[::-1], 3) for row in (*rows, target)]
        assert len(rows) == 3
        assert sum(numbers[:3]) == numbers[3]


@pytest.mark.parametrize(
    ("task", "limits"),
    [
        ("Copy-v0", {2 * n + 4 for n in (4, 5, 6)}),
        ("RepeatCopy-v0", {4 * n + 4 for n in (4, 5, 6)}),
        ("DuplicatedInput-v0", {4 + 2 + 4, 6 + 3 + 4}),
        ("ReversedAddition3-v0", {2 * n + 4 for n in (4, 5, 6)}),
    ],
)
def test_the_step_past_the_limit_earns_minus_one(task, limits):
    env = make(task, level=4)
    seen = {tuple(play(env, idle())[1]) for _ in range(30)}
    assert seen == {(0,) * limit + (-1,) for limit in limits}


def test_a_wrong_write_ends_the_episode_and_the_streak():
    env = make("Copy-v0")
    levels = [play(env, copy(5))[0] for _ in range(9)]
    assert play(env, wrong()) == (2, [-0.5])
    levels += [play(env, copy(5))[0] for _ in range(11)]
    assert levels == [2] * 19 + [3]


def test_a_fixed_level_stays():
    env = make("Copy-v0", level=7)
    assert {play(env, copy(5))[0] for _ in range(25)} == {7}


@pytest.mark.parametrize("level", [0, "3", 2.5, True])
def test_a_bad_level_is_named(level):
    with pytest.raises(ss.InputError, match="level must be a whole number"):
        train("Copy-v0", env_args={"level": level})


@pytest.mark.parametrize("order", ["surestep, gymnasium", "gymnasium, surestep"])
def test_importing_registers_the_ids_in_either_order(order):
    assert run_python(f"import {order}; print(gymnasium.make('surestep/Reverse-v0').spec.name)")


@pytest.mark.slow
def test_the_defaults_solve_environment_and_evaluation_keeps_the_level(cli):
    train("Copy-v0", steps=500_000, out="run", callback=stop_at(250_000))
    assert rows_in("run")[-1]["level"] == 30
    for run in (["run"], ["run/agent.zip", "--workers", 2]):
        result = json.loads(cli("eval", *run, "--json")[1])
        assert result["level"] == 30
        assert set(result["returns"]) <= {30, 31, 32}
    assert ", at level 3." in cli("eval", "run", "--env-arg", "level=3")[1]
    assert ss.evaluate("run", gym.make_vec("surestep/Copy-v0", 2)).mean >= 30

    frames = cli("eval", "run", "--render", "--episodes", 1)[2].splitlines()
    heads = [line.index("[") for line in frames if line.startswith("Input")]
    assert len(heads) > 30
    assert set(np.diff(heads)) == {3}


@pytest.mark.slow
def test_resuming_keeps_the_level_and_every_bit():
    settings = {"preset": "tape", "steps": 40_000, "envs": 2}
    whole = train("Copy-v0", **settings)
    stopped = train("Copy-v0", out="run", callback=stop_at(35_000), **settings)
    assert stopped.curriculum_level > 2
    resumed = ss.resume("run", quiet=True, workers=2)
    assert weights(resumed) == weights(whole)
    assert resumed.curriculum_level == whole.curriculum_level


def test_a_level_that_is_fixed_on_resuming_wins():
    train("Copy-v0", steps=64, out="run")
    assert ss.resume("run", steps=128, env_args={"level": 9}, workers=1).curriculum_level == 9


@pytest.mark.parametrize(("attribute", "level"), [(0.7, None), (property(lambda _: 4), 4)])
def test_a_level_that_is_no_whole_number_or_is_read_only_is_left_alone(attribute, level):
    env = type("Own", (worlds.Steady,), {"curriculum_level": attribute})()
    assert ss.evaluate(train(env, steps=16)).level == level
    assert env.curriculum_level == (level or 0.7)
