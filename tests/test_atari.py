import itertools
import sys
import tomllib

import ale_py
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import surestep as ss
from tests.helpers import rows_in, run, stop_at, train, train_with_rows, weights

gym.register_envs(ale_py)
SHORT = {"preset": "atari", "envs": 2, "batch_size": 300, "steps": 900}


@pytest.mark.parametrize(("game", "size"), [("Breakout", 84), ("SpaceInvaders", 42)])
def test_frames_and_rewards_equal_those_of_gymnasiums_own_preprocessing(game, size):
    name, plain = f"ALE/{game}-v5", {"repeat_action_probability": 0.0}
    ours = ss.make_env(name, env_args=plain, frame_size=size, noop_max=0, auto_fire=False)
    theirs = AtariPreprocessing(gym.make(name, frameskip=1, **plain), 0, screen_size=size)
    theirs = FrameStackObservation(theirs, 4)
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    for action in np.random.default_rng(0).integers(4, size=100):
        (frames, *outcome, _), (expected, *wanted, _) = ours.step(action), theirs.step(action)
        np.testing.assert_array_equal(frames, expected)
        assert outcome == wanted


def test_actions_stick_for_a_quarter_of_the_frames():
    env, taken = ss.make_env("ALE/Pong-v5", frame_skip=1), []
    env.reset(seed=0)
    for _ in range(2000):
        wanted = 2 if taken[-1:] == ["LEFT"] else 3
        env.step(wanted)
        taken.append(env.env.get_state()[2])
    assert np.mean([a == b for a, b in itertools.pairwise(taken)]) == pytest.approx(0.25, abs=0.03)


class Scorekeeper(gym.Wrapper):
    """Reads Space Invaders' score off the game's own memory, where it is in decimal digits."""

    def step(self, action):
        *outcome, info = self.env.step(action)
        memory = self.unwrapped.ale.getRAM()
        self.score = int(f"{memory[0xE6 - 128]:x}{memory[0xE8 - 128]:02x}")
        return *outcome, {**info, "score": self.score}


@pytest.mark.slow
def test_reported_returns_are_whole_unclipped_games():
    settings = {**SHORT, "steps": 2400, "batch_size": 1200, "log_info": ["score", "lives"]}
    agent, rows = train_with_rows("ALE/SpaceInvaders-v5", wrappers=[Scorekeeper], **settings)
    ended = [row for row in rows if row["episode_return"] is not None]
    assert ended
    for row in ended:
        assert row["episode_return"] == row["info/score"] >= 5
        assert row["episode_length"] > 250  # a life lasts about half of that
    game = Scorekeeper(ss.make_env("ALE/SpaceInvaders-v5", frame_size=42))
    assert 0 < ss.evaluate(agent, game, episodes=1, stochastic=True).mean == game.score


@pytest.mark.parametrize("life_loss", [True, False])
def test_a_lost_life_is_told_and_the_next_ball_is_served(life_loss):
    env, told = ss.make_env("ALE/Breakout-v5", life_loss=life_loss), []
    env.reset(seed=0)
    for _ in range(1000):
        _, _, terminated, _, info = env.step(0)  # it never fires by itself
        told += [info["lives"]] * info.get("life_lost", False)
        if terminated:
            break
    assert terminated
    assert told == [4, 3, 2, 1] * life_loss


@pytest.mark.slow
def test_workers_and_resuming_change_no_bit_and_the_video_plays(caplog):
    whole = train("ALE/Breakout-v5", **SHORT)
    train("ALE/Breakout-v5", out="run", callback=stop_at(300), workers=2, **SHORT)
    assert weights(ss.resume("run", quiet=True, workers=1)) == weights(whole)
    assert len(rows_in("run")) == 3
    assert not caplog.text

    result = ss.evaluate("run/agent.zip", episodes=1, video="game.mp4")
    with imageio.get_reader("game.mp4") as film:
        frames = list(film.iter_data())
        assert film.get_meta_data()["fps"] == 15
    assert np.shape(frames) == (result.lengths[0], 210, 160, 3)
    assert (frames[0] != frames[-1]).any()


@pytest.mark.slow
def test_the_settings_record_the_preprocessing():
    result = run("train", "ALE/Breakout-v5", "--dry-run")
    standard = {"frame_size": 84, "frame_stack": 4, "frame_skip": 4, "noop_max": 30}
    assert standard.items() <= tomllib.loads(result.stdout).items()
    assert not result.stderr


def test_the_papers_network_has_its_size():
    agent = train("ALE/Breakout-v5", cnn="small", hidden=20, envs=1, steps=4)
    layers = 16 * (4 * 16 + 1), 16 * (16 * 16 + 1), 20 * (16 * 19 * 19 + 1), 4 * 21
    assert len(agent.learner.policy.network.get_weights()) == sum(layers)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"atari_preprocessing": False}, (210, 160, 3)),
        ({"env_args": {"obs_type": "ram"}}, (128,)),
        ({"frame_stack": 2, "frame_size": 50}, (2, 50, 50)),
    ],
)
def test_other_views_of_a_game(settings, shape):
    assert ss.make_env("ale_py:ALE/Pong-v5", **settings).reset()[0].shape == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ALE/Brekout-v5"], "Did you mean ALE/Breakout-v5?"),
        (["Pong-v5"], "Did you mean ALE/Pong-v5?"),
        (["CartPole-v1", "--frame-size", 42], "frame_size is for Atari games"),
        (["ALE/Pong-v5", "--env-arg", "frameskip=2"], "Use --frame-skip"),
        (["ALE/Pong-v5", "--no-atari-preprocessing", "--frame-size", 42], "runs as it is"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, message):
    status, _, error = cli("train", *arguments)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error


def test_a_missing_rom_or_extra_is_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ALE_ROMS_DIR", str(tmp_path))
    result = run("train", "ALE/Pong-v5")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "The ROM of ALE/Pong-v5 is missing" in result.stderr
    monkeypatch.delenv("ALE_ROMS_DIR")
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert cli("train", "ALE/Pong-v5", "--workers", 1)[2].endswith('"surestep[atari]"\n')


def test_a_missing_encoder_is_one_line(monkeypatch):
    train("CartPole-v1", steps=16, out="run")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "absent")
    result = run("eval", "run", "--video", "a.mp4")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "needs the encoder ffmpeg" in result.stderr


def test_fine_tuning_keeps_the_preprocessing():
    first = train("ALE/Pong-v5", frame_size=20, frame_skip=2, envs=1, steps=4)
    settings = train("ALE/Pong-v5", init=first, noop_max=5, envs=1, steps=4).env_settings
    assert (settings.frame_size, settings.frame_skip, settings.noop_max) == (20, 2, 5)
