import os
import pty
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

import surestep as ss
from tests.helpers import WORLDS, run, start


@pytest.mark.parametrize("command", [[], ["train"], ["resume"], ["eval"]])
def test_help_imports_neither_torch_nor_gymnasium(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "surestep", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, result.stdout[:15]) == (0, "usage: surestep")
    assert "surestep.cli" in imported
    assert not imported & {"torch", "gymnasium", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian", "Did you mean train?"),
        ("train", "No environment was named"),
        ("train cartpole-v1", "Did you mean CartPole-v1?"),
        ("train HalfCheeta-v5", "Did you mean HalfCheetah-v5?"),
        ("train CartPole-v9", "Did you mean CartPole-v1?"),
        ("train missing.py:make", "There is no file"),
        ("train missing.py", "Write file.py:name"),
        ("train no_such_module:make", "There is no module no_such_module"),
        (f"train {WORLDS}:Drfit", "Did you mean Drift?"),
        (
            "train builtins:dict",
            "must be a gymnasium.Env or VectorEnv, a PettingZoo ParallelEnv, or a batched",
        ),
        ("train math:pi", "must be a function or a class"),
        ("train Pendulum-v1 --env-arg gg=1", "has no argument gg. Did you mean g?"),
        ("train Pendulum-v1 --env-arg g", "KEY=VALUE"),
        ("train CartPole-v1 --wrapper builtins:str", "wrapper 'builtins:str' must be"),
        ("train CartPole-v1 --gama 1", "Did you mean --gamma?"),
        ("train CartPole-v1 --max-kl -1e-3", "max_kl must be above 0; got '-1e-3'"),
        ("train CartPole-v1 --backtrack-ratio 1", "above 0 and below 1"),
        ("train CartPole-v1 --steps lots", "steps must be a whole number"),
        ("train CartPole-v1 --steps 1e999999999", "steps must be a whole number"),
        ("train CartPole-v1 --steps 3", "steps must be at least envs"),
        ("train CartPole-v1 --seed -1", "seed must be at least 0"),
        ("train CartPole-v1 --hidden 99999", "from 1 to 4096"),
        ("train CartPole-v1 --steps 1e12 --batch-size 1e12", "Lower batch_size"),
        ("train CartPole-v1 --max-time soon", "max_time must be a time"),
        ("train CartPole-v1 --on-env-error ignore", "'stop' or 'restart'"),
        ("train CartPole-v1 --algo trop", "Did you mean trpo?"),
        ("train CartPole-v1 --preset best", "no preset 'best'"),
        ("train CartPole-v1 --config missing.toml", "Cannot read the settings file"),
        ("train CartPole-v1 --resume", "--resume needs --out"),
        (f"train CartPole-v1 --out {WORLDS}", "It is a file"),
        ("resume nowhere", "holds no run"),
        ("resume nowhere --gamma 1", "A run keeps its settings"),
        ("eval nowhere", "Cannot read nowhere"),
        ("eval nowhere --episodes 0", "episodes must be at least 1"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(cli, arguments, words):
    status, output, errors = cli(*shlex.split(arguments))
    assert (status, output) == (2, "")
    assert words in errors
    assert len(errors.splitlines()) <= 2
    assert not list(Path().iterdir())


def test_debug_shows_the_traceback(cli):
    status, _, errors = cli("train", "Nothing-v0", "--debug")
    assert (status, "Traceback" in errors) == (2, True)


def test_an_exception_while_importing_the_users_file_shows_where(cli):
    Path("broken.py").write_text("import a_package_that_is_missing")
    status, _, errors = cli("train", "broken.py:make")
    assert (status, 'broken.py", line 1' in errors) == (1, True)


@pytest.mark.slow
def test_results_go_to_stdout_and_plain_progress_to_stderr_without_a_flood():
    result = run("train", "HalfCheetah-v5", "--steps", 2048)
    assert "Curve: runs/HalfCheetah-v5/curve.png" in result.stdout
    start, choices, horizon, *progress = result.stderr.splitlines()
    assert (start.split()[0], choices.split()[0]) == ("trpo", "Policy:")
    assert horizon.startswith("Chosen from the first batch: gamma 0.98")
    assert all("steps/s" in line for line in progress)
    assert "2,048/2,048  reward/step" in result.stderr
    assert "\x1b" not in result.stderr
    assert os.listdir() == ["runs"]


def test_each_run_without_out_gets_a_new_folder(cli):
    for seed in (1, 2):
        cli("train", "CartPole-v1", "--steps", 64, "--workers", 1, "--seed", seed)
    assert [ss.Agent.load(f"runs/CartPole-v1{end}").seed for end in ("", "-2")] == [1, 2]


ODD_NAME = "=<b>[red]'a\" $x^{$ 名"


@pytest.mark.draws
@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_an_odd_name_stays_text():
    Path(f"{ODD_NAME}.py").write_text("import gymnasium\nf = lambda: gymnasium.make('CartPole-v1')")
    ours, theirs = pty.openpty()
    arguments = f"{ODD_NAME}.py:f", "--steps", 4096, "--out", ODD_NAME
    terminal = {"stderr": theirs, "env": {**os.environ, "TERM": "xterm", "COLUMNS": "80"}}
    with start("train", *arguments, **terminal) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux tells that a terminal's other end has closed
            while chunk := os.read(ours, 4096):
                screen += chunk
        os.close(ours)
    assert process.returncode == 0
    for words in (f"{ODD_NAME}.py:f", "━", "4,096/4,096  return ", "steps/s  0:00 left"):
        assert words in screen.decode()
    assert "Warning" not in screen.decode()
    recorded = tomllib.loads(Path(ODD_NAME, "settings.toml").read_text())["env"]
    assert recorded == f"{Path(ODD_NAME).absolute()}.py:f"
    assert Path(ODD_NAME, "curve.png").exists()
