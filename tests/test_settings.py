"""What people type."""

import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from tests.helpers import SMALL, SMALL_FLAGS, WORLDS, train, weights

TOML = "gamma = 0.99\nsteps = 1000000\nmax_kl = 0.02\nhidden = [32, 16]\nfast = true\n"
JSON = '{"gamma": 0.99, "steps": 1000000, "max_kl": 0.02, "hidden": [32, 16], "fast": true}'
MEANT = {"gamma": 0.99, "steps": 1_000_000, "max_kl": 0.02, "hidden": [32, 16], "fast": True}
SPELLINGS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without BOM": lambda text: text.encode("utf-16-be"),
    "capitals": lambda text: text.replace("gamma", "GAMMA").replace("max_kl", "maxKL").encode(),
    "dashes": lambda text: text.replace("max_kl", "max-kl").encode(),
    "quotes": lambda text: text.replace("0.99", '"0.99"').replace("true", '"True"').encode(),
    "1e6": lambda text: text.replace("1000000", "1e6").encode(),
    "1M": lambda text: text.replace("1000000", '"1M"').encode(),
    "32x16": lambda text: text.replace("[32, 16]", '"32x16"').encode(),
    "trailing comma": lambda text: text.replace("16]", "16,]").replace("}", ",}").encode(),
    "comment": lambda text: (("// é\n" if "{" in text else "# é\n") + text).encode("cp1252"),
}


@pytest.fixture
def resolved(cli):
    def dry_run(*arguments):
        status, output, errors = cli("train", *arguments, "--dry-run")
        assert status == 0, errors
        return tomllib.loads(output)

    return dry_run


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.json", JSON), ("a.txt", JSON)])
@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_settings_file_means_the_same_however_it_was_saved(resolved, name, text, spell):
    Path(name).write_bytes(spell(text))
    settings = resolved("CartPole-v1", "--config", name)
    assert {key: settings[key] for key in MEANT} == MEANT


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "gama = 0.9", "Did you mean gamma?"),
        ("a.toml", "gamma = 1.5", "gamma must be at least 0 and at most 1; got 1.5"),
        ("a.toml", 'gamma = "0,99"', "gamma must be a finite number"),
        ("a.toml", "gamma = true", "gamma must be a finite number"),
        ("a.toml", "max_kl = nan", "max_kl must be a finite number"),
        ("a.toml", "steps = 2.5", "steps must be a whole number"),
        ("a.toml", "gamma = 0.9\nGamma = 0.8", "gamma twice"),
        ("a.toml", "gamma: 0.9", "not valid TOML"),
        ("a.toml", "[trpo]\ngamma = 0.9", "top level"),
        ("a.toml", "#" * 300_000, "over 256 KiB"),
        ("a.toml", "hidden = " + "[" * 5000 + "]" * 5000, "more than 16 levels"),
        ("a.json", '{"env_args": ' + '{"a": ' * 20 + "1" + "}" * 21, "more than 16 levels"),
        ("a.json", '{"gamma": 0.9, "gamma": 0.8}', "given twice"),
        ("a.json", '{"gamma": 0.9, "gamma": 0.8,}', "given twice"),
        ("a.json", "[1]", "must hold names"),
        ("a.json", '{"gamma": ', "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_settings_file_names_the_cause(cli, name, text, words):
    Path(name).write_text(text)
    status, _, errors = cli("train", "CartPole-v1", "--config", name)
    assert (status, words in errors) == (2, True), errors


@pytest.mark.parametrize("text", ["1e6", "1M", "1m", "1000k", "1_000_000", "1,000,000", "0.001G"])
def test_a_million_has_many_spellings(resolved, text):
    assert resolved("CartPole-v1", "--eval-every", text)["eval_every"] == 1_000_000


@pytest.mark.parametrize(
    "text", ["5400", "90m", "1.5h", "1h30m", "1h 30min", "01:30:00", "0-1:30:00"]
)
def test_a_time_has_many_spellings(resolved, text):
    assert resolved("CartPole-v1", "--checkpoint_every", text)["checkpoint_every"] == 5400


@pytest.mark.parametrize("words", [["32,16"], ["32x16"], ["[32, 16]"], ["32", "16"]])
def test_layer_widths_have_many_spellings(resolved, words):
    assert resolved("--hidden", *words, "CartPole-v1")["hidden"] == [32, 16]


def test_environment_arguments_are_toml_values_or_else_text(resolved):
    Path("any.py").write_text("import gymnasium\nmake = lambda **_: gymnasium.make('CartPole-v1')")
    typed = ["a=1", "b=.5", "c=False", "d=[1, 2]", "e=plain text", 'f="7"', "g=x=y", "h=1\nz=2"]
    flags = [word for pair in typed for word in ("--env-arg", pair)]
    expected = {"a": 1, "b": 0.5, "c": False, "d": [1, 2], "e": "plain text", "f": "7", "g": "x=y"}
    assert resolved("any.py:make", *flags)["env_args"] == {**expected, "h": "1\nz=2"}


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults(resolved):
    Path("a.toml").write_text("gamma = 0.9\nbatch_size = 500\nnormalize_rewards = false")
    flags = ["--preset", "tianshou", "--config", "a.toml", "--gamma", 0.995, "--normalize-rewards"]
    settings = resolved("CartPole-v1", *flags)
    names = "gamma", "normalize_rewards", "batch_size", "critic_epochs", "backtrack_ratio"
    assert [settings[name] for name in names] == [0.995, True, 500, 20, 0.8]
    assert [path.name for path in Path().iterdir()] == ["a.toml"]


def test_python_has_the_same_precedence():
    Path("a.toml").write_text("gamma = 0.9\ndamping = 0.5\ncg_iterations = 3")
    chosen = ss.TRPO(damping=0.2, cg_iterations=4)
    used = train("CartPole-v1", chosen, config="a.toml", cg_iterations=5, steps=64).algorithm
    assert (used.gamma, used.damping, used.cg_iterations) == (0.9, 0.2, 5)


def test_a_runs_settings_repeat_the_run(cli):
    env = [f"{WORLDS}:Drift", "--env-arg", "offset=2", "--wrapper", f"{WORLDS}:stacked"]
    assert cli("train", *env, "--steps", 512, "--seed", 5, *SMALL_FLAGS, "--out", "first")[0] == 0
    assert cli("train", "--config", "first/settings.toml", "--out", "second")[0] == 0
    python = {"env_args": {"offset": 2}, "wrappers": [f"{WORLDS}:stacked"], **SMALL}
    twin = train(env[0], steps=512, seed=5, **python)
    assert weights(ss.Agent.load("first")) == weights(ss.Agent.load("second")) == weights(twin)


@pytest.mark.parametrize(
    ("given", "current"),
    [("Reacher-v1", "Reacher-v5"), ("Humanoid-v2", "Humanoid-v5"), ("Pendulum", "Pendulum-v1")],
)
def test_a_retired_id_runs_the_current_version_with_a_notice(resolved, caplog, given, current):
    assert resolved(given)["env"] == current
    assert f"using {current}" in caplog.text


def test_an_environment_may_be_named_through_a_module_or_a_file(resolved):
    Path("my_tasks.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Own-v0', 'gymnasium.envs.classic_control:PendulumEnv')\n"
        "def make(): return gym.make('Own-v0', disable_env_checker=True)\n"
    )
    for name in ("my_tasks:Own-v0", "my_tasks:make"):
        assert resolved(name)["env"] == name
        assert train(name, steps=64, workers=2).action_space.high == 2


def test_settings_are_frozen_and_take_numpy_numbers():
    settings = ss.TRPO(gamma=np.float32(0.99), batch_size=np.int64(64), hidden=np.array([8, 4]))
    assert (settings.gamma, settings.batch_size, settings.hidden) == (0.99, 64, (8, 4))
    with pytest.raises(ValueError, match="frozen"):
        settings.gamma = 0.5
    with pytest.raises(ss.SurestepError, match=r"Did you mean max_kl\?"):
        ss.TRPO(maxkl=1)


@pytest.mark.parametrize(("size", "std"), [(1, 1), (3, 1), (4, 0.67), (8, 0.3), (17, 0.3)])
def test_the_first_std_is_wider_for_fewer_dimensions(size, std):
    box = gym.spaces.Box(-1, 1, (size,))
    stds = ss.Agent(ss.PPO(), box, box).distribution([[0] * size]).stddev
    assert stds[0].tolist() == pytest.approx([std] * size)


@pytest.mark.parametrize(
    ("size", "bound", "given", "max_kl", "damping"),
    [
        (2, 1, {}, 0.01, 0.1),
        (3, 1, {}, 0.02, 0.2),
        (4, 1, {}, 0.03, 0.3),
        (6, 1, {}, 0.05, 0.5),
        (17, 1, {}, 0.085, 0.5),
        (6, np.inf, {}, 0.05, 0.5),
        (6, 1, {"max_kl": 0.01, "damping": 0}, 0.01, 0),
    ],
)
def test_many_action_dimensions_get_a_wider_and_more_damped_step(
    size, bound, given, max_kl, damping
):
    space = gym.spaces.Box(-bound, bound, (size,))
    used = ss.Agent(ss.TRPO(**given), space, space).algorithm
    assert (used.max_kl, used.damping) == (max_kl, damping)


def test_discrete_parts_of_an_action_are_no_action_dimensions():
    box = gym.spaces.Box(-1, 1, (2,))
    used = ss.Agent(ss.TRPO(), box, gym.spaces.Tuple([box, gym.spaces.MultiBinary(4)])).algorithm
    assert (used.initial_std, used.max_kl, used.damping) == (1, 0.03, 0.1)
