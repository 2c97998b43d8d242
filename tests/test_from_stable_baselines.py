"""Settings files in YAML, the names of Stable-Baselines3 and its Zoo, and their trackers."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import surestep as ss
from surestep.config import read_config
from tests.helpers import rows_in, stop_at, train

CLEAN = {
    "steps": 1_000_000,
    "gamma": 0.99,
    "learning_rate": 1e-3,
    "hidden": (32, 32),
    "fast": False,
}


def resolved(**given):
    agent = ss.train(dry_run=True, **given)
    return dict(agent.algorithm) | dict(agent.experiment) | dict(agent.env_settings)


def from_file(name, text, encoding="utf-8", **given):
    Path(name).write_bytes(text.encode(encoding))
    return resolved(config=name, **given)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "steps: 1M\ngamma: 0.99\nlearning_rate: 1e-3\nhidden: [32, 32]\nfast: no\n"),
        (
            "a.YML",
            "---\r\n# é\r\nsteps: !!float 1e6\r\nGamma: '0.99'\r\nlearning-rate: .001\r\n"
            "hidden:\r\n  - 32\r\n  - 32\r\nfast: Off\r\nseed: ~\r\n",
        ),
        (
            "a.toml",
            "steps = 1M # all\ngamma = .99\nlearning_rate = 1e-3\nhidden = 32x32\nfast = False",
        ),
    ],
)
def test_a_file_as_people_type_it_means_what_the_keywords_do(name, text, encoding):
    assert from_file(name, text, encoding, env="CartPole-v1") == resolved(
        env="CartPole-v1", **CLEAN
    )


def test_the_environments_arguments_keep_their_types_in_yaml():
    Path("a.yaml").write_text("env_args: {a: 1e-3, b: 'no', c: null, d: 010, e: 12:30, f: 2.000}")
    expected = {"a": 0.001, "b": "no", "c": None, "d": 10, "e": "12:30", "f": 2.0}
    assert read_config("a.yaml")["env_args"] == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "env_args:\n  gravity: no", "gravity is no, which may be text or not"),
        ("a.yaml", "env_args:\n  mesh: [None]", "mesh is None, which may be text"),
        ("a.yaml", "env_args:\n  size: (2, 3)", "a list in square brackets"),
        ("a.yaml", 'env_kwargs: "dict(g=3.0)"', "Write it as a table"),
        ("a.yaml", "gamma: 0.9\ngamma: 0.8", "'gamma' is given twice"),
        ("a.yaml", "gamma: 0.9\n---\ngamma: 0.8", "more than one document"),
        ("a.yaml", "steps: 500.000", "written as 500 or as 500000"),
        ("a.yaml", "gamma: 0,99", "gamma must be a finite number"),
        ("a.yaml", "gamma:0.9", "must hold names and their values"),
        ("a.yaml", "seed: 1\n\tgamma: 0.9", "line 2"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", "line 1.*python/object"),
        ("a.yaml", "1: 2", "no setting '1'"),
        ("a.yaml", "env_args: &a {b: *a}", "nests more than"),
        (
            "a.yaml",
            "a0: &0 [1]\n" + "".join(f"a{n + 1}: &{n + 1} [{f'*{n},' * 9}]\n" for n in range(9)),
            "references expand",
        ),
        ("a.toml", "gamma: 0.9", r"end its name in \.yaml"),
        ("a.toml", "gamma =\xa0'0.9'", "no-break space"),
        ("a.toml", "gamma = 0,99", "gamma must be a finite number"),
        ("a.toml", "out = None", "leave its line out"),
        ("a.toml", "[env_args]\ng = 9,81", "Put text in quotes"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(name, text, cause):
    with pytest.raises(ss.InputError, match=cause):
        from_file(name, text, env="CartPole-v1")


def test_an_empty_file_is_named(said):
    from_file("a.yaml", "# nothing", env="CartPole-v1")
    assert "a.yaml holds no settings" in said()


ZOO = """
Acrobot-v1: &shared
  normalize: false
  n_envs: 4
  n_timesteps: !!float 1e5
  policy: 'MlpPolicy'
  n_steps: 32
  batch_size: 16
  n_epochs: 20
  ent_coef: 0.01
  learning_rate: lin_0.002
  max_grad_norm: 0.7

CartPole-v1:
  <<: *shared
  n_envs: 8

Pendulum-v1:
  vf_coef: 0.5
  clip_range: lin_0.2
  policy_kwargs: "dict(net_arch=[64])"
"""


def test_a_file_of_the_zoo_gives_the_section_of_the_environment(said):
    ours = {"steps": 100_000, "envs": 8, "steps_per_env": 32, "entropy_bonus": 0.01}
    ours |= {"minibatch": 16, "critic_minibatch": 16, "epochs": 20, "critic_epochs": 20}
    ours |= {"normalize_observations": False, "normalize_rewards": False, "max_gradient_norm": 0.7}
    ours |= {"learning_rate": 0.002, "final_learning_rate_fraction": 0}
    given = {"env": "CartPole-v1", "algo": "ppo"}
    assert from_file("ppo.yml", ZOO, **given) == resolved(**given, **ours)
    assert not said()
    with pytest.raises(ss.InputError, match=r"(?s)vf_coef: .*clip_range: .*policy_kwargs: Use hid"):
        resolved(env="Pendulum-v1", algo="ppo", config="ppo.yml")
    with pytest.raises(ss.InputError, match="None is 'Hopper-v5'"):
        resolved(env="Hopper-v5", algo="ppo", config="ppo.yml")


def test_their_names_work_as_keywords_flags_and_fields(cli):
    assert ss.PPO(ent_coef=0.02) == ss.PPO(entropy_bonus=0.02)
    theirs = {"buffer_size": 5000, "learning_starts": 300, "tau": 0.02, "ent_coef": "auto"}
    ours = {"replay_size": 5000, "warmup_steps": 300, "target_delay": 0.02}
    assert ss.SAC(**theirs) == ss.SAC(**ours)
    same = cli("train", "CartPole-v1", "--dry-run", "--n-envs", 3, "--total_timesteps", 99)
    assert same == cli("train", "CartPole-v1", "--dry-run", "--envs", 3, "--steps", 99)
    assert resolved(env="CartPole-v1", tau=0.9)["gae_lambda"] == 0.9  # as in pytorch-trpo


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ({"algo": "sac", "ent_coef": 0.1}, "temperature is always tuned"),
        ({"algo": "sac", "train_freq": 4}, "updates_per_step"),
        ({"target_kl": 0.01}, "max_kl"),
        ({"buffer_size": 100}, "replay_size"),
        ({"n_envs": 2, "envs": 3}, "are the same setting"),
        ({"n_steps": 2048}, "steps_per_env"),
    ],
)
def test_a_name_that_means_something_else_gets_its_hint(given, hint):
    with pytest.raises(ss.InputError, match=hint):
        resolved(env="Pendulum-v1", **given)


def test_sacs_settings_of_another_meaning_get_a_notice(said):
    ss.SAC(buffer_size=5000, learning_rate=3e-4, target_entropy=-3)
    assert re.search("(?s)policy_learning_rate.*each action dimension", said())
    assert ss.SAC(target_entropy="auto") == ss.SAC()


def test_every_command_answers_their_names(cli):
    with pytest.raises(ss.InputError, match="It is entropy_bonus here"):
        ss.sweep("CartPole-v1", vary="ent_coef=0,0.1", out="sweep")
    with pytest.raises(ss.InputError, match="It is envs here"):
        ss.check("CartPole-v1", n_envs=2)
    with pytest.raises(ss.InputError, match="keyword of train"):
        ss.PPO(seed=1)
    assert cli("train", "--normalize", "CartPole-v1", "--dry-run")[0] == 0


def test_check_takes_the_environment_from_the_file_that_train_reads():
    Path("a.yaml").write_text("env: Pendulum-v1\ngamma: 0.9\nworkers: 1\nenv_kwargs: {g: .nan}")
    assert [x.name for x in ss.check(config="a.yaml", steps=10).findings] == ["not finite"]


def in_python(code):
    subprocess.run([sys.executable, "-c", f"import surestep as ss\n{code}"], check=True)


SHORT = {"steps": 128, "envs": 2, "batch_size": 32, "out": "run"}


@pytest.mark.slow
def test_mlflow_gets_each_row_once_in_one_run_across_a_resume(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    train("CartPole-v1", mlflow="poles", callback=stop_at(64), **SHORT)
    ss.resume("run", quiet=True)
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("poles").experiment_id])
    logged = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, "kl"))
    assert logged == [(row["steps"], row["kl"]) for row in rows_in("run")]
    assert (run.data.params["batch_size"], run.info.status) == ("32", "FINISHED")
    with pytest.raises(KeyboardInterrupt):
        ss.resume("run", steps=999, callback=lambda *_: signal.raise_signal(signal.SIGTERM))
    run = client.get_run(run.info.run_id)
    assert (run.data.tags["resumed_to_steps"], run.info.status) == ("999", "KILLED")


@pytest.mark.slow
def test_wandb_gets_every_row_offline_under_one_id(monkeypatch, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    in_python(
        f"ss.train('CartPole-v1', wandb='poles', workers=1, **{SHORT})\n"
        "import time; time.sleep(1); ss.resume('run', steps=160)"
    )
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    # A small file is a 7-byte header, and then records with 7 bytes before each.
    data, records = files[-1].read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7:end]))
        data = data[end:]
    items = [item for record in records for item in record.history.item]
    logged = [json.loads(x.value_json) for x in items if "kl" in (x.key, *x.nested_key)]
    assert logged == [row["kl"] for row in rows_in("run")]
    assert "poles" in [record.run.project for record in records]


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_tracker_names_its_extra_and_needs_a_folder(name, monkeypatch):
    with pytest.raises(ss.InputError, match=f"{name} needs out"):
        train("CartPole-v1", **{name: "x"})
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ss.InputError, match=rf"surestep\[{name}\]"):
        train("CartPole-v1", out="run", **{name: "x"})
