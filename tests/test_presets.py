import re
import tomllib
from pathlib import Path

import pytest

import surestep as ss
from tests import worlds
from tests.helpers import WORLDS, rows_in, train, train_with_rows
from tests.test_own_algorithm import algorithm_with


def resolved(cli, command):
    status, output, error = cli("train", *command.split(), "--dry-run")
    assert status == 0, error
    return tomllib.loads(output)


def test_pytorch_trpos_command_line_works(cli):
    flags = "--env-name Reacher-v1 --gamma 0.9 --tau 0.5 --l2-reg 0.1 --max-kl 0.02 --damping 0.2"
    settings = resolved(cli, f"--preset pytorch-trpo {flags} --batch-size 500 --log-interval 3")
    given = {"env": "Reacher-v5", "gae_lambda": 0.5, "critic_l2": 0.1, "log_interval": 3}
    own = {"seed": 543, "critic": "lbfgs", "observation_clip": 5, "backtrack_ratio": 0.5}
    assert (given | own).items() <= settings.items()


def test_parallel_trpos_command_line_works(cli):
    flags = "--task Hopper-v1 --timesteps_per_batch 1000 --n_steps 5000 --cg_damping 0.01"
    rule = "--decay_method adaptive-margin --timestep_adapt 200 --kl_adapt 0.001 --num_threads 2"
    settings = resolved(cli, f"--preset parallel-trpo {flags} {rule}")
    given = {"env": "Hopper-v5", "batch_size": 1000, "steps": 5000, "damping": 0.01, "workers": 2}
    adapting = {"step_rule": "adaptive_margin", "batch_increment": 200, "kl_increment": 0.001}
    assert (given | adapting | {"critic": "linear", "max_kl": 0.001}).items() <= settings.items()


def test_aliases_work_in_files_and_in_python_and_yield_to_flags(cli):
    Path("old.json").write_text('{"env-name": "CartPole-v1", "tau": 0.5, "cg_damping": 0.3}')
    settings = resolved(cli, "--config old.json --gae-lambda 0.7")
    assert (settings["gae_lambda"], settings["damping"]) == (0.7, 0.3)
    assert train(None, task="CartPole-v1", tau=0.25, steps=16).algorithm.gae_lambda == 0.25


def test_an_algorithms_own_setting_wins_over_an_alias():
    class Soft(type(algorithm_with(update=lambda *_: None))):
        tau: float = 0.005

    assert train(worlds.Steady, Soft, tau=0.5, steps=16).algorithm.tau == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tau 0.9 --gae-lambda 0.9", "tau and gae_lambda are the same setting"),
        ("--task Pendulum-v1", "are the same setting"),
        ("--n-steps 2048", "Write steps or steps_per_env"),
    ],
)
def test_an_ambiguous_alias_is_refused(cli, flags, message):
    status, _, error = cli("train", "CartPole-v1", *flags.split())
    assert status == 2
    assert message in error


@pytest.mark.slow
def test_parallel_trpo_fills_its_limit_and_improves_on_reacher():
    flags = {"timesteps_per_batch": 20_000, "max_kl": 0.001, "decay_method": "none"}
    _, rows = train_with_rows(
        None, preset="parallel-trpo", task="Reacher-v1", n_steps=140_000, **flags
    )
    assert len(rows) == 7
    assert all(0.0005 < row["kl"] <= 0.001 for row in rows)
    returns = [row["episode_return"] for row in rows]
    assert returns[0] + 1 < returns[3] < returns[6] - 1


def test_verbose_prints_each_updates_figures(cli):
    flags = "CartPole-v1", "--steps", 1024, "--batch-size", 256, "--workers", 1
    lines = re.findall("^update .*", cli("train", *flags, "--verbose", "--out", "a")[2], re.M)
    titles = {"return": "episode_return", "KL": "kl", "entropy": "entropy"}
    titles |= {"surrogate": "improvement", "explained variance": "explained_variance"}
    for line, row in zip(lines, rows_in("a"), strict=True):
        for title, key in titles.items():
            assert float(re.search(f"{title} (\\S+)", line)[1]) == pytest.approx(row[key], 1e-3)
    thinned = cli("train", *flags, "--log-interval", 2)[2]
    assert re.findall(r"^update (\d)", thinned, re.M) == ["2", "4"]


def test_render_shows_an_episode_after_each_update(cli):
    flags = "--steps", 64, "--batch-size", 32, "--workers", 1, "--render"
    assert cli("train", f"{WORLDS}:Drawn", *flags)[2].count("tick 10\n") == 2
    with pytest.raises(ss.InputError, match="must have render_mode human or ansi"):
        train(worlds.Steady, render=True, out="never")
    assert not Path("never").exists()


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--l2-reg 0.5", "critic_l2 has no effect unless critic is lbfgs"),
        ("--step-rule noise --kl_adapt 0.1", "kl_increment has no effect"),
        ("--preset tape --algo ppo", "ppo has no use for the preset's final_kl_fraction"),
        ("--preset pytorch-trpo --l2-reg 0.5", ""),
        ("--fit-horizon --gamma 0.9", "fit_horizon has no effect unless gamma"),
        ("--fit-horizon --preset tianshou", "fit_horizon has no effect unless gamma"),
        ("--fit-horizon", ""),
    ],
)
def test_a_setting_without_effect_gets_a_notice(cli, caplog, flags, notice):
    resolved(cli, f"CartPole-v1 {flags}")
    assert notice in caplog.text
    assert bool(notice) == bool(caplog.text)


@pytest.mark.parametrize(("spelling", "is_idle"), [("1", False), ('"Yes"', False), ("0", True)])
def test_the_notice_reads_a_switch_as_the_settings_do(cli, caplog, spelling, is_idle):
    Path("a.toml").write_text(f"normalize_observations = {spelling}")
    resolved(cli, "Pendulum-v1 --config a.toml --mute-sparse 1")
    assert ("mute_sparse has no effect" in caplog.text) == is_idle


def test_a_runs_short_remainder_gets_its_share_of_the_limit():
    _, rows = train_with_rows(None, preset="parallel-trpo", batch_size=1000, steps=1020)
    assert [row["max_kl"] for row in rows] == pytest.approx([0.001, 0.00002])
