"""A checkpoint writes only the new rows of a replay buffer."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box

import surestep as ss
from tests import worlds
from tests.helpers import ROOT, TINY, contents, rows_in, stop_at, train
from tests.test_resume import DRIFT, assert_same_run, resume


class Bulky(worlds.Steady):
    """An observation takes 4 kB."""

    observation_space = Box(0, 1, (1000,))

    def __init__(self):
        super().__init__(length=50)
        self.observation_space = Bulky.observation_space

    def look(self):
        return self.np_random.random(1000, np.float32)


def assert_same_buffer(one, other):
    rows = one.newest(one.used)
    assert (rows == other.newest(other.used)).all()
    for name in ("observations", "numbers", "marks"):
        assert (one.arrays[name][rows] == other.arrays[name][rows]).all()
    assert (one.flags == other.flags).all()


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="it counts written bytes")
@pytest.mark.parametrize("algo", ["vracer", "sac"])
@pytest.mark.slow
def test_thirty_checkpoints_write_each_row_once_and_keep_no_more_than_the_buffer(algo):
    sizes = {"hidden": 1, "replay_size": 2000, "replay_share": 1, "updates_per_step": 0.01}
    sizes |= {"critic_hidden": 1} if algo == "sac" else {}
    train(Bulky, algo, steps=400, **TINY | sizes)  # compiling writes files too
    before = psutil.Process().io_counters().write_chars
    agent = train(Bulky, algo, steps=3000, out="run", checkpoint_steps=100, **TINY | sizes)
    written = psutil.Process().io_counters().write_chars - before
    open_episodes_and_weights = 31 * 300_000
    assert written < 3060 * 4100 + open_episodes_and_weights  # whole buffers would be 170 MB
    kept = sum(path.stat().st_size for path in Path("run/replay").iterdir())
    assert 1900 * 4000 < kept < 2000 * 4100 * 9 / 8
    assert_same_buffer(ss.Agent.load("run/checkpoint.zip").learner.replay, agent.learner.replay)


@pytest.mark.parametrize("fails_at", range(2, 6))
@pytest.mark.slow
def test_a_full_disk_at_any_file_of_a_save_leaves_a_run_that_resumes(fails_at, monkeypatch):
    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) >= 4 + fails_at:  # the first save, of no new row, takes four
            os.write(descriptor, b"torn" * (os.fstat(descriptor).st_ino not in metrics))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings, calls = {**TINY, "steps": 1500, "batch_size": 4, "replay_share": 1}, []
    train(DRIFT, "vracer", out="whole", **settings)
    train(DRIFT, "vracer", out="run", callback=stop_at(0), **settings)
    metrics = [Path("run/metrics.jsonl").stat().st_ino]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(ss.StorageError, match="No space left"):
            resume("run", workers=1)
    resume("run", workers=1)
    assert_same_run("run", "whole")
    assert_same_buffer(
        *(ss.Agent.load(f"{x}/checkpoint.zip").learner.replay for x in ("run", "whole"))
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, r"replay/0-0.rows is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "0-0.rows is too short"),
        (lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]), "0-0.rows has a bad CRC"),
    ],
)
def test_a_damaged_replay_file_is_named_and_nothing_is_changed(damage, cause):
    train(DRIFT, "vracer", out="run", steps=200, **TINY)
    damage(Path("run/replay/0-0.rows"))
    before = contents("run")
    with pytest.raises(ss.InputError, match=cause):
        resume("run", steps=400)
    assert contents("run") == before


def test_a_checkpoint_that_was_copied_alone_still_gives_its_agent(caplog):
    agent = train(DRIFT, "vracer", out="run", steps=300, **TINY)
    loaded = ss.Agent.load(shutil.copy("run/checkpoint.zip", "alone.zip"))
    assert np.array_equal(loaded.predict([1, 2, 3]), agent.predict([1, 2, 3]))
    assert "without its replay buffer" in caplog.text


def test_a_stored_run_of_format_2_resumes_with_its_buffer():
    shutil.copytree(ROOT / "tests/fixtures/format-2-replay", "run")
    assert len(ss.Agent.load("run/checkpoint.zip").learner.replay) == 200
    resume("run", steps=400, workers=1)
    assert [row["gradient_steps"] for row in rows_in("run")] == [100, 300]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_a_replay_file_that_is_lost_during_the_run_is_written_again(damage):
    def spoil(row, _):
        if row["gradient_steps"] == 2000:
            damage(next(Path("run/replay").iterdir()))

    settings = {**TINY, "steps": 2400, "batch_size": 4, "checkpoint_steps": 300}
    agent = train(DRIFT, "vracer", out="run", callback=spoil, **settings)
    assert_same_buffer(ss.Agent.load("run/checkpoint.zip").learner.replay, agent.learner.replay)
