import errno
import os
import shutil
import signal
import zipfile
from functools import partial
from pathlib import Path

import pytest

import surestep as ss
from tests import worlds
from tests.helpers import (
    ROOT,
    TINY,
    WORLDS,
    rows_in,
    start,
    stop_at,
    train,
    wait_for_rows,
    weights,
)
from tests.test_resume import DRIFT, assert_same_run, resume


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("vracer", "Hopper-v5", {"envs": 3}),
        ("racer", "CartPole-v1", {"eval_every": 1000, "eval_episodes": 1, "envs": 2}),
        ("racer", DRIFT, {"memory": "gru", "unroll": 2, "updates_per_step": 0.05}),
        ("ddpg", "Pendulum-v1", {"ratio_clip": 0, "encoder": 8}),
        ("naf", DRIFT, {"returns": "retrace", "see_previous": True}),
    ],
)
def test_a_stopped_extended_and_resumed_run_is_the_uninterrupted_one(algo, env, settings, caplog):
    settings = {**TINY, "chunk_steps": 60, **settings}
    whole = train(env, algo, steps=2700, **settings)
    train(env, algo, steps=1500, out="run", callback=stop_at(0), **settings)
    resume("run", workers=2)
    extended = resume("run", steps=2700, workers=1)
    assert weights(extended).keys() == weights(whole).keys()
    for name, bits in weights(whole).items():
        assert name.startswith("gauges") or weights(extended)[name] == bits, name
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("at", [150, 1250])
def test_a_run_that_failed_while_the_learner_learned_while_collecting_goes_on_bit_for_bit(
    workers, at
):
    settings = {**TINY, "steps": 1600, "env_args": {"fault": "raise", "at": at, "once": "failed"}}
    with pytest.raises(ss.EnvError, match="tangled"):
        train(f"{WORLDS}:Faulty", "racer", out="run", workers=workers, **settings)
    resume("run", workers=1)
    train(f"{WORLDS}:Faulty", "racer", out="whole", **settings)
    assert_same_run("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_at_any_moment_loses_nothing_that_resume_cannot_redo(how):
    flags = [f"--{name}={value[0] if name == 'hidden' else value}" for name, value in TINY.items()]
    flags += ["--algo=ddpg", "--steps=4500", "--workers=2", "--checkpoint-steps=1300", "--out=run"]
    with start("train", DRIFT, *flags) as process:
        wait_for_rows("run", 2)
        with pytest.raises(ss.InputError, match="Another process"):
            resume("run")
        process.send_signal(how)
    assert 1300 <= ss.Agent.load("run").steps < 4500
    resume("run", workers=1)
    train(DRIFT, "ddpg", out="whole", steps=4500, **TINY)
    assert_same_run("run", "whole")


def test_a_full_disk_in_the_midst_of_the_buffer_leaves_the_previous_checkpoint(monkeypatch):
    def full(member, content):
        if isinstance(content, memoryview):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(member, content)

    write = zipfile._ZipWriteFile.write
    train(DRIFT, "vracer", out="whole", steps=2500, **TINY)
    train(DRIFT, "vracer", out="run", steps=2500, callback=stop_at(0), **TINY)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile._ZipWriteFile, "write", full)
        with pytest.raises(ss.StorageError, match="No space left"):
            resume("run", workers=1)
    resume("run", workers=1)
    assert_same_run("run", "whole")


def test_a_damaged_memory_is_refused():
    agent = train(worlds.Drift, "vracer", steps=300, **TINY)
    agent.save("a.zip", replay=True)
    content = bytearray(Path("a.zip").read_bytes())
    content[zipfile.ZipFile("a.zip").getinfo("bulk/actions").header_offset + 200] ^= 1
    Path("flipped.zip").write_bytes(content)
    archive = agent.to_archive(replay=True)
    archive.arrays["replay/counts"][0] = 10**6
    archive.write(Path("outside.zip"))
    for name, cause in (("flipped.zip", "CRC"), ("outside.zip", "does not fit its settings")):
        with pytest.raises(ss.InputError, match=f"is damaged .*{cause}"):
            ss.Agent.load(name)


def test_an_agent_file_opens_on_a_machine_too_small_for_its_buffer(monkeypatch):
    agent = train(DRIFT, "naf", steps=300, out="run", **TINY)
    monkeypatch.setattr("surestep.data.replay_buffer.usable_memory", lambda: 1000)
    assert (ss.Agent.load("run").predict([1, 2, 3]) == agent.predict([1, 2, 3])).all()
    with pytest.raises(ss.InputError, match="A replay buffer of 1,000 steps needs"):
        resume("run", steps=400)


def test_fine_tuning_inherits_the_learner_and_refuses_another():
    origin = train(worlds.Drift, "ddpg", steps=300, encoder=4, **TINY)
    tune = partial(train, worlds.Drift, init=origin, steps=100)
    assert (tune().predict([1, 2, 3]) == origin.predict([1, 2, 3])).all()
    with pytest.raises(ss.InputError, match="trained by 'ddpg', so it cannot start a run of trpo"):
        tune(algo="trpo")


def test_a_stored_replay_run_of_format_1_resumes_with_its_buffer():
    shutil.copytree(ROOT / "tests/fixtures/format-1-replay", "run")
    assert ss.Agent.load("run").learner.strategy.gradient_steps == 150
    resume("run", steps=400, workers=1)
    assert [row["gradient_steps"] for row in rows_in("run")] == [150, 300]
