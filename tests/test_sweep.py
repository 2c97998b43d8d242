import json
import re
import signal
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import surestep as ss
from surestep.settings.sweeping import Range, search_space
from surestep.tuning.segments import SegmentResult
from tests.helpers import (
    SMALL,
    SMALL_FLAGS,
    rows_in,
    start,
    train,
    wait_for_rows,
    wait_until,
    weights,
)
from tests.worlds import Drift

SIMULATOR = """
import os, gymnasium as gym
def make(kind="sound"):
    if kind == "raises":
        raise RuntimeError("no licence")
    if kind == "crashes" and not os.path.exists("mended"):
        os.kill(os.getpid(), 9)
    return gym.make("CartPole-v1")
"""


def stored_trials(folder="sweep"):
    return {
        each["name"]: each for each in json.loads(Path(folder, "sweep.json").read_text())["trials"]
    }


@pytest.mark.slow
def test_a_grid_is_ranked_and_its_best_settings_repeat_the_run(cli):
    flags = "CartPole-v1", "--steps", 4096, "--seed", 5, "--vary", "maxKL=1e-9,0.05", *SMALL_FLAGS
    status, out, _ = cli("sweep", *flags, "--seeds", 2)
    (folder,) = Path("runs").iterdir()
    assert status == 0
    assert out.index("max_kl=0.05") < out.index("max_kl=1e-09")
    assert "max_kl = 0.05" in (folder / "report.html").read_text()
    again = ss.train(config=folder / "best.toml", seed=6, workers=1, quiet=True)
    assert weights(again) == weights(ss.Agent.load(folder / "max_kl=0.05/seed-6"))
    assert "workers" not in tomllib.loads((folder / "best.toml").read_text())

    logs = {path: path.read_text() for path in folder.glob("*/*.log")}
    assert cli("sweep", *flags, "--seeds", 2)[:2] == (0, out)
    assert {path: path.read_text() for path in folder.glob("*/*.log")} == logs
    status, _, errors = cli("sweep", *flags, "--gamma", 0.5, "--out", folder)
    assert status == 2
    assert "holds a sweep with gamma" in errors


@pytest.mark.slow
def test_failures_are_recorded_and_tried_again_while_the_rest_go_on():
    Path("sim.py").write_text(SIMULATOR)
    settings = {"seeds": 1, "steps": 256, "out": "sweep", "quiet": True, **SMALL}
    result = ss.sweep(
        "sim.py:make", vary={"env_args.kind": ["raises", "crashes", "sound"]}, **settings
    )
    assert [each.state for each in result.ranking] == ["finished", "failed", "failed"]
    assert "no licence" in result.ranking[1].failures[0]
    assert "SIGKILL" in stored_trials()["env_args.kind=crashes"]["failures"]["0"]
    assert "no licence" in result.report.read_text()
    assert "Traceback" in Path("sweep/env_args.kind=raises/seed-0.log").read_text()
    Path("mended").touch()
    result = ss.sweep("sim.py:make", vary="env-arg.kind=crashes", **settings)
    assert [each.state for each in result.ranking] == ["finished", "finished", "failed"]
    with pytest.raises(ss.EnvError, match=r"No run .* finished.*no licence"):
        ss.sweep("sim.py:make", env_args={"kind": "raises"}, **settings | {"out": "other"})


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_continues_exactly(stop, cli):
    flags = "sweep", "CartPole-v1", "--seeds", 1, "--steps", "30k", "--out", "sweep", *SMALL_FLAGS
    with start(*flags) as process:
        wait_for_rows("sweep/as-given/seed-0", 2)
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(stop)
        process.communicate()
    assert process.returncode == (130 if stop == signal.SIGINT else -9)
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert 0 < ss.Agent.load("sweep/as-given/seed-0").steps < 30_000
    assert cli(*flags)[0] == 0
    undisturbed = train("CartPole-v1", steps=30_000, **SMALL)
    assert weights(ss.Agent.load("sweep/as-given/seed-0")) == weights(undisturbed)


@pytest.fixture
def pretend(monkeypatch):
    """Segments that write a known return in place of training: highest at a gamma of 0.3."""
    import pickle

    def run_segment(segment, folder, stop):
        values = pickle.loads(segment.training).args[0]
        gamma, steps = values.get("gamma", 1), min(segment.until_steps, values["steps"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "checkpoint.zip").touch()
        (folder / "settings.toml").write_text(f"gamma = {gamma}\nsteps = 1000")
        with (folder / "metrics.jsonl").open("a") as file:
            row = {"steps": steps, "episode_return": -abs(gamma - 0.3)}
            if steps == values.get("eval_every"):
                row["eval_return"] = gamma
            print(json.dumps(row), file=file)
        return SegmentResult(steps, steps == values["steps"])

    monkeypatch.setattr("surestep.tuning.sweep.run_segment", run_segment)
    return lambda **more: ss.sweep("CartPole-v1", steps=1000, out="sweep", quiet=True, **more)


def test_tuning_finds_the_optimum_prunes_and_continues(pretend):
    pretend(tune=10, vary="gamma=0..1", seeds=2, jobs=1)
    first = stored_trials()
    result = pretend(tune=30, vary="gamma=0.0..1.0", seeds=2, jobs=1)
    assert len(result.ranking) == len({each.choice.get("gamma") for each in result.ranking}) == 30
    assert first.items() <= stored_trials().items()
    assert tomllib.loads(result.best.read_text())["gamma"] == pytest.approx(0.3, abs=0.02)
    pruned = [each for each in result.ranking if each.state == "pruned"]
    assert len(pruned) > 5
    assert all(rows_in(run)[-1]["steps"] <= 500 for each in pruned for run in each.runs)


def test_finished_trials_rank_by_their_evaluation_though_pruned_ones_have_none(pretend):
    result = pretend(tune=12, vary="gamma=0..1", seeds=1, jobs=1, eval_every=1000)
    assert (result.measure, result.ranking[-1].state) == ("eval_return", "pruned")
    assert result.ranking[0].score == 1
    assert "1 pruned" in result.report.read_text()


def test_the_default_folder_stays_when_a_value_is_put_first(cli):
    def folder(vary):
        return cli("sweep", "Pendulum-v1", "--vary", vary, "--dry-run")[1].splitlines()[-1]

    assert folder("algo=trpo,ppo") == folder("algo=vracer,trpo,ppo") != folder("gamma=0.5")
    assert folder("env-arg.g=2,3") == folder("env-arg.g=1,2,3")


def test_tuning_ends_when_it_has_tried_every_value(pretend, caplog):
    result = pretend(tune=9, vary={"gamma": [0.1, 0.3], "hidden": [[8], [8, 8]]}, seeds=1)
    assert len(result.ranking) == 1 + 4
    assert "no further settings" in caplog.text


@pytest.mark.slow
def test_a_tuned_run_is_the_one_that_train_makes():
    def make():
        return gym.make("Pendulum-v1")

    settings = {"steps": 2048, "batch_size": 256}
    result = ss.sweep(make, tune=2, seeds=1, out="sweep", quiet=True, **settings)
    (tuned,) = (each for each in result.ranking if each.choice)
    assert {"gamma", "max_kl", "initial_std"} <= tuned.choice.keys()
    assert "batch_size" not in tuned.choice
    assert weights(ss.Agent.load(tuned.runs[0])) == weights(train(make, **settings, **tuned.choice))


def test_an_id_that_the_script_registered_reaches_the_runs(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", Drift))
    assert ss.sweep("Mine-v0", seeds=1, steps=16, quiet=True).ranking[0].state == "finished"


def test_python_objects_of_one_name_are_not_taken_for_each_other(capsys):
    makers = [partial(gym.make, "Pendulum-v1", g=g) for g in (1, 2)]
    for make in makers:
        ss.sweep(make, dry_run=True)
    assert len(set(re.findall("Folder: .*", capsys.readouterr().out))) == 2
    with pytest.raises(ss.InputError, match="Name them apart"):
        ss.sweep(makers[0], vary={"env": makers})


def test_values_are_read_as_they_are_typed():
    texts = ["hidden=[64,64], 32x32", "Batch-Size=64..4k", "env-arg.g=1.5,False,a", "gamma=.9..1"]
    assert search_space(texts, ["hidden", "batch_size", "gamma"]) == {
        "hidden": [[64, 64], "32x32"],
        "batch_size": Range(64, 4000),
        "env_args.g": [1.5, False, "a"],
        "gamma": Range(0.9, 1),
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "gama=0.9"], "Did you mean gamma?"),
        (["--vary", "gamma=0.9,2"], "gamma must be at least 0 and at most 1"),
        (["--vary", "gamma"], "KEY=A,B"),
        (["--vary", "gamma=0.9,"], "empty value"),
        (["--vary", "seed=1,2"], "Use --seeds"),
        (["--vary", "gamma=0.5..0.9"], "needs --tune"),
        (["--vary", "gamma=0.9..0.5", "--tune", 2], "from low to high"),
        (["--vary", "gamma=0.9..1.5", "--tune", 2], "gamma must be"),
        (["--vary", "gamma=0.9", "--vary", "gamma=1"], "varied twice"),
        (["--vary", "algo=trpo,ppo", "--max-kl", 0.1], "not of ppo"),
        (["--vary", "gamma=0.9,1", "--gamma", 0.5], "both given and varied"),
        (["--vary", "hidden=8..64", "--tune", 2], "has no range"),
        (["--seeds", 0], "seeds must be at least 1"),
    ],
)
def test_bad_input_is_refused_before_any_run(cli, flags, words):
    status, _, errors = cli("sweep", "CartPole-v1", *flags)
    assert (status, list(Path().iterdir())) == (2, [])
    assert words in errors


def test_a_folder_with_other_work_is_left_alone():
    train("CartPole-v1", steps=16, out="run")
    Path("report.html").write_text("mine")
    for out, words in (("run", "holds a run"), (".", "would overwrite")):
        with pytest.raises(ss.InputError, match=words):
            ss.sweep("CartPole-v1", out=out)
    assert Path("report.html").read_text() == "mine"
