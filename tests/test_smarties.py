import json
import tomllib
from pathlib import Path

import pytest

from tests.helpers import ROOT, rows_in, train_with_rows

FILES = ROOT / "examples" / "smarties"


@pytest.fixture
def read(cli):
    def call(content, *flags, env="HalfCheetah-v5"):
        if not isinstance(content, Path):
            Path("s.json").write_text(content if isinstance(content, str) else json.dumps(content))
        path = content if isinstance(content, Path) else "s.json"
        status, output, error = cli("train", env, "--config", path, "--dry-run", *flags)
        assert status in (0, 2)
        return error if status else tomllib.loads(output)

    return call


def assert_holds(settings, **expected):
    assert {name: settings[name] for name in expected} == expected


def test_the_authors_ddpg_file(read):
    assert_holds(
        read(FILES / "ddpg-humanoid.json", env="Humanoid-v5"),
        **{"algo": "ddpg", "batch_size": 128, "ratio_clip": 4, "encoder": [128], "hidden": [128]},
        **{"initial_std": 0.2, "learning_rate": 1e-5, "target_delay": 0.001, "activation": "tanh"},
        **{"replay_size": 262144, "warmup_steps": 131072, "returns": "one_step", "gamma": 0.995},
    )


def test_what_is_left_out_takes_smarties_defaults(read):
    assert_holds(
        read({"learner": "RACER"}),
        **{"algo": "racer", "replay_size": 78574, "warmup_steps": 78574, "ratio_clip": 3**0.5},
        **{"learning_rate": 1e-4, "gamma": 0.995, "initial_std": 0.2**0.5, "returns": "retrace"},
        **{"hidden": [128, 128], "kl_direction": "reverse", "checkpoint_steps": 50_000},
    )
    assert_holds(read({"learner": "NAF"}), target_delay=0, initial_std=0.2**0.5)


def test_the_other_keys(read):
    given = {"obsPerStep": 4, "nnFunc": "SoftSign", "encoderLayerSizes": [32, 0], "lambda": 0.9}
    given |= {"nnType": "GRU", "nnLayerSizes": [10], "nnBPTTseq": 8, "returnsEstimator": "GAE"}
    given |= {"maxTotObsNum": 500, "minTotObsNum": 900, "nnLambda": 1e-6, "penalTol": 0.2}
    assert_holds(
        read(given | {"seed": 3, "saveFreq": 10}),
        **{"algo": "vracer", "updates_per_step": 0.25, "activation": "softsign", "hidden": [32]},
        **{"memory": "gru", "memory_size": 10, "unroll": 8, "returns": "gae", "trace_lambda": 0.9},
        **{"warmup_steps": 500, "weight_decay": 1e-6, "far_tolerance": 0.2, "seed": 3},
        checkpoint_steps=40,
    )


def test_flags_win_and_the_way_a_file_is_typed_does_not_count(read):
    messy = '\ufeff{// mine\r\n"LEARNER": " vracer", "NNLayerSizes": "128 128", "batchsize": "256",'
    messy += '"clipImpWeight": 4.0, "minTotObsNum": 8.192e3, "max_tot_obs_num": 262144,}'
    assert read(messy) == read(FILES / "vracer.json")
    flags = "--algo", "naf", "--clipImpWeight", 0
    assert_holds(read(FILES / "vracer.json", *flags), algo="naf", ratio_clip=0, returns="one_step")


def test_ppo_runs_with_the_kl_target(read):
    given = {"learner": "PPO", "batchSize": 64, "obsPerStep": 6.4, "maxTotObsNum": 512}
    assert_holds(read(given), algo="ppo", epochs=10, minibatch=64, batch_size=512, target_kl=0.01)
    run = {"config": "s.json", "steps": 512, "learning_rate": 1e-4}
    limited, free = (train_with_rows("Pendulum-v1", target_kl=kl, **run)[1] for kl in (1e-5, 9))
    assert limited[0]["kl"] < 0.5 * free[0]["kl"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *(
            ({key: value}, f"does not implement {key} = {value!r}")
            for key, value in [
                ("learner", "MixedPG"),
                ("ERoldSeqFilter", "maxkldiv"),
                ("dataSamplingAlgo", "PERrank"),
                ("returnsEstimator", "retraceExplore"),
                ("nnType", "MGU"),
                ("nnFunc", "PRelu"),
                ("nnOutputFunc", "Tanh"),
                ("ESpopSize", 8),
            ]
        ),
        ({"learner": "DPG", "nnType": "LSTM"}, "does not implement nnType = 'LSTM'"),
        ({"learner": "PPO", "nnLambda": 0.1}, "does not implement nnLambda"),
        ({"learnrate": 7}, "s.json: learnrate must be at least 0 and at most 1; got 7"),
        ({"minTotObsNum": -5}, "minTotObsNum must be at least 0"),
        ({"obsPerStep": 0}, "obsPerStep must be at least 0.001"),
        ({"nnLayerSizes": [-1]}, "nnLayerSizes must be at most 8 layer widths"),
        ({"learner": "NAF", "penalTool": 1}, "Did you mean penalTol?"),
        ({"learner": "NAF", "Learner": "DPG"}, "learner is given twice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, given, words):
    assert words in read(given)


def test_a_stray_key_does_not_make_a_file_smarties(read, caplog):
    assert "Did you mean learning_rate?" in read({"learn_rate": 0.1})
    assert "There is no setting 'lambda'" in read({"lambda": 0.9})
    assert_holds(read({"algo": "ddpg", "clipImpWeight": 0}), ratio_clip=0, sizing="surestep")
    assert_holds(read({"learner": "PPO", "batch_size": 4096}), batch_size=4096, minibatch=256)
    read({"learnrate": 0.1})
    assert "With learnrate, it is read as a smarties file" in caplog.text


def test_a_key_without_effect_gets_a_notice(read, caplog):
    read({"learner": "VRACER", "targetDelay": 0.1})
    assert "vracer has no use for targetDelay" in caplog.text


def test_a_resubmitted_job_and_the_runs_own_record_agree_with_the_file(cli):
    Path("s.json").write_text('{"learner": "DPG", "maxTotObsNum": 100, "nnLayerSizes": [4]}')
    job = "train", "Pendulum-v1", "--config", "s.json", "--out", "run", "--resume", "--workers", 1
    assert cli(*job, "--steps", 200)[0] == cli(*job, "--steps", 300)[0] == 0
    assert [row["gradient_steps"] for row in rows_in("run")] == [100, 200]
    recorded = Path("run/settings.toml").read_text()
    assert cli("train", "--config", "run/settings.toml", "--dry-run")[1] == recorded
