import errno
import os
import resource
import signal
import time
from datetime import date
from functools import partial
from pathlib import Path

import pytest

import surestep as ss
from tests import worlds
from tests.helpers import (
    SMALL,
    SMALL_FLAGS,
    WORLDS,
    contents,
    rows_in,
    run,
    start,
    stop_at,
    train,
    wait_for_rows,
    wait_until,
    weights,
)

DRIFT = f"{WORLDS}:Drift"
resume = partial(ss.resume, quiet=True)


def assert_same_run(folder, other):
    assert weights(ss.Agent.load(folder)) == weights(ss.Agent.load(other))
    assert rows_in(folder, without=["seconds"]) == rows_in(other, without=["seconds"])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"eval_every": 512, "eval_episodes": 2}),
        ("Pendulum-v1", {"max_episode_steps": 64}),  # episodes end right at a batch's edge
        ("Taxi-v4", {}),
        ("Hopper-v5", {}),
        ("HalfCheetah-v5", {}),
        (DRIFT, {"fast": False}),
        (f"{WORLDS}:Ageing", {"max_episode_steps": 30}),
        (f"{WORLDS}:Ageing", {"wrappers": [f"{WORLDS}:stacked"]}),
    ],
)
def test_a_stopped_and_resumed_run_is_the_uninterrupted_one(env, settings, caplog):
    settings = {"steps": 2000, **SMALL, **settings}
    train(env, out="whole", **settings)
    assert train(env, out="pieces", callback=stop_at(512), **settings).steps == 512
    resume("pieces", workers=2, callback=stop_at(1280))
    resume("pieces", workers=1)
    assert_same_run("pieces", "whole")
    assert contents("pieces").get("best.zip") == contents("whole").get("best.zip")
    assert all(each.startswith("At the end: A reward is almost") for each in caplog.messages)


@pytest.mark.parametrize(
    ("env", "limits", "words"),
    [
        (worlds.Unrepeatable, {}, "did not reach the saved observation"),
        (
            partial(worlds.Steady, truncates=False),
            {"sampler.MAX_ACTION_LOG_BYTES": 40},
            "too long",
        ),
        (worlds.Drift, {"collector.MAX_REPLAY_SECONDS": 1}, "would take over a minute"),
    ],
)
def test_an_episode_that_cannot_be_restored_starts_afresh_with_a_notice(
    env, limits, words, caplog, monkeypatch
):
    for name, value in limits.items():
        monkeypatch.setattr(f"surestep.rollout.{name}", value)
    train(env, out="run", steps=13, envs=1, batch_size=12, callback=stop_at(12))
    slower = partial(worlds.Drift, pause=0.3) if env is worlds.Drift else env
    assert resume("run", slower).steps == 13
    assert words in caplog.text
    assert "count as truncated" in caplog.text


def test_a_larger_total_stretches_the_schedule_from_there_on():
    train(DRIFT, out="run", steps=512, max_kl=0.04, **SMALL)
    resume("run", steps=1024, callback=stop_at(768))
    resume("run")  # remembers the new total
    assert [row["max_kl"] for row in rows_in("run")] == pytest.approx([0.04, 0.022, 0.022, 0.013])


def test_a_python_environment_has_to_be_passed_again():
    train(worlds.Drift, out="run", steps=512, callback=stop_at(256), **SMALL)
    with pytest.raises(ss.InputError, match=r"came from Python \(Drift\).*Pass env again"):
        resume("run")
    with pytest.raises(ss.InputError, match=r"does not fit CartPole-v1, whose observation space"):
        resume("run", "CartPole-v1")
    assert resume("run", worlds.Drift).steps == 512


def test_a_python_object_that_stands_in_for_a_name_gets_the_runs_arguments():
    settings = {"steps": 768, "env_args": {"offset": 3}, **SMALL}
    train(DRIFT, out="whole", **settings)
    train(DRIFT, out="run", callback=stop_at(256), **settings)
    resume("run", worlds.Drift, callback=stop_at(512))
    resume("run", lambda: worlds.Drift(offset=3))
    assert_same_run("run", "whole")


def test_environment_arguments_come_back_as_they_were_given():
    Path("picky.py").write_text(
        "import gymnasium\n"
        "def make(**given):\n"
        "    open('seen', 'w').write(repr(sorted(given.items())))\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    given = {"a": None, "b": (2, [3]), "c": Path("x"), "d": {1: b"y"}, "e": date(2026, 1, 2)}
    train("picky.py:make", out="run", steps=512, env_args=given, callback=stop_at(256), **SMALL)
    for reopen in (partial(resume, "run"), partial(ss.evaluate, "run/agent.zip", "picky.py:make")):
        Path("seen").unlink()
        reopen()
        assert Path("seen").read_text() == repr(sorted(given.items()))


def test_resume_never_changes_the_environment_silently(caplog):
    train(DRIFT, out="run", steps=512, callback=stop_at(256), **SMALL)
    with pytest.raises(ss.InputError, match="max_episode_steps = None, not 5"):
        resume("run", max_episode_steps=5)
    resume("run", env_args={"pause": 1e-9})
    assert "goes on with env_args = {'pause': 1e-09}, in place of {}" in caplog.text


def test_a_set_state_of_another_meaning_is_not_used(caplog):
    class WithPose(worlds.Drift):
        def get_state(self):
            return self.point

        def set_state(self, position, velocity):
            pytest.fail("this is not for surestep")

    whole = train(WithPose, steps=512, **SMALL)
    train(WithPose, out="run", steps=512, callback=stop_at(256), **SMALL)
    assert weights(resume("run", WithPose)) == weights(whole)
    assert not caplog.text


@pytest.mark.parametrize("evaluations_before", [0, 1])
def test_an_evaluation_cut_short_is_done_on_resuming(evaluations_before):
    made = []

    class Interrupting(worlds.Steady):
        def reset(self, *, seed=None, options=None):
            made.extend([self] if seed is not None else [])  # four copies, then each evaluation
            if len(made) == 5 + evaluations_before:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(5)
            return super().reset(seed=seed)

    settings = {"steps": 512, "eval_every": 256, "eval_episodes": 1, **SMALL}
    train(worlds.Steady, out="whole", **settings)
    with pytest.raises(ss.Interrupted):
        train(Interrupting, out="run", **settings)
    resume("run", worlds.Steady)
    assert_same_run("run", "whole")
    assert ss.Agent.load("run/best.zip").steps == 256


def test_a_resubmitted_job_keeps_a_total_that_was_raised_since():
    job = partial(train, DRIFT, out="run", steps=256, resume=True, **SMALL)
    job()
    resume("run", steps=768, callback=stop_at(512))
    assert job().steps == 768


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_users_own_settings_file_is_not_overwritten(cli, flags):
    Path("settings.toml").write_text("env = 'CartPole-v1'  # mine")
    status, _, errors = cli("train", "--config", "settings.toml", "--out", ".", *flags)
    assert (status, "would overwrite" in errors) == (2, True)
    assert contents(".") == {"settings.toml": b"env = 'CartPole-v1'  # mine"}


def test_sigterm_ends_a_start_that_the_time_limit_is_waiting_for():
    Path("slow.py").write_text("import time\ndef make(): open('began', 'w'); time.sleep(600)")
    with start("train", "slow.py:make", "--workers", 2, "--max-time", "0.1") as process:
        wait_until(Path("began").exists)
        process.terminate()
        assert process.wait(30) == 130


def test_a_run_resumes_from_another_working_folder(monkeypatch):
    Path("mine.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    train("mine.py:make", out="run", steps=512, callback=stop_at(256), **SMALL)
    monkeypatch.chdir("run")
    assert resume(".").steps == 512


def test_an_earlier_run_is_never_overwritten(cli):
    command = ["train", DRIFT, "--steps", 512, *SMALL_FLAGS, "--workers", 1, "--out", "run"]
    assert cli(*command)[0] == 0
    before = contents("run")
    for arguments, words in [
        (command, "already holds a run"),
        ([*command, "--resume", "--gamma", 0.9], "gamma = 0.995, not 0.9"),
        ([*command, "--resume", "--env-arg", "offset=1"], "env_args"),
        (["train", "CartPole-v1", "--out", "run", "--resume"], "not 'CartPole-v1'"),
        (["resume", "run", "--steps", 100], "has taken 512 steps"),
    ]:
        status, _, errors = cli(*arguments)
        assert (status, words in errors) == (2, True), errors
    status, output, _ = cli(*command, "--resume")
    assert (status, "already finished" in output) == (0, True)
    assert contents("run") == before


def test_edited_settings_and_a_lost_checkpoint_are_refused():
    train(DRIFT, out="run", steps=512, callback=stop_at(256), **SMALL)
    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace("gamma = 0.995", "gamma = 0.9"))
    with pytest.raises(ss.InputError, match=r"gamma = 0.9, but the run was made with 0.995"):
        resume("run")
    Path("run/checkpoint.zip").unlink()
    with pytest.raises(ss.InputError, match=r"checkpoint.zip is missing"):
        resume("run")


LONG = ["train", DRIFT, "--steps", 30_720, *SMALL_FLAGS]
PACED = [*LONG, "--env-arg", "pause=0.0001", "--out", "run", "--resume"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    train(DRIFT, out=folder, steps=30_720, **SMALL)
    return folder


@pytest.mark.slow
def test_signals_save_and_a_resubmitted_job_continues(undisturbed):
    done = 0
    for number, workers in ((signal.SIGINT, 1), (signal.SIGTERM, 2), (signal.SIGINT, 2)):
        with start(*PACED, "--workers", workers) as process:
            wait_for_rows("run", done + 3)
            process.send_signal(number)
            output, errors = process.communicate(timeout=60)
        assert (process.returncode, "surestep resume run" in output) == (130, True), errors
        done = len(rows_in("run"))
        assert ss.Agent.load("run").steps == 256 * done < 30_720
    assert run(*PACED).returncode == 0
    assert_same_run("run", undisturbed)


@pytest.mark.slow
def test_kill_9_loses_nothing_and_a_live_run_has_one_writer(undisturbed):
    for rows in (5, 20, 40):
        with start(*PACED, "--checkpoint-every", "0.05") as process:
            wait_for_rows("run", rows)
            process.send_signal(signal.SIGSTOP)  # alive, and certain not to finish meanwhile
            with pytest.raises(ss.InputError, match="already training"):
                resume("run")
            assert ss.Agent.load("run").steps <= 256 * (rows + 40)
            process.kill()
        with open("run/metrics.jsonl", "a") as metrics:
            metrics.write('{"steps": 99')
    assert ss.Agent.load("run").steps > 0
    assert run("resume", "run", "--checkpoint-every", "1m").returncode == 0
    assert_same_run("run", undisturbed)
    assert not list(Path("run").glob(".*partial"))


@pytest.mark.parametrize("failing_sync", range(1, 4))
def test_a_full_disk_during_a_save_leaves_the_previous_checkpoint(failing_sync, monkeypatch):
    settings = {"steps": 1024, **SMALL}
    train(DRIFT, out="whole", **settings)
    syncs = []

    def sync(_):
        syncs.append(None)
        if len(syncs) >= failing_sync:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(ss.StorageError, match="No space left"):
        train(
            DRIFT,
            out="run",
            checkpoint_every=1e-9,
            callback=lambda row, _: (
                (row["steps"] == 512 and patch.setattr(os, "fsync", sync)) or None
            ),
            **settings,
        )
    assert ss.Agent.load("run").steps == 256
    resume("run", checkpoint_every=60)
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_metrics_file_that_cannot_grow_is_left_whole(undisturbed):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (25_000, 25_000))
    result = run(*LONG, "--out", "run", "--workers", 1, preexec_fn=limit)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "File too large" in result.stderr
    assert len(rows_in("run")) > 10
    resume("run")
    assert_same_run("run", undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_max_time_does_not_wait_for_a_slow_step(workers):
    hanging = [f"{WORLDS}:Faulty", "--env-arg", "fault=hang", "--env-arg", "at=100"]
    flags = [*SMALL_FLAGS, "--workers", workers, "--out", "run", "--max-time", "6s"]
    result = run("train", *hanging, *flags)  # the step would take ten minutes
    assert (result.returncode, "time limit" in result.stdout) == (130, True), result.stderr
    assert "max_time" not in Path("run/settings.toml").read_text()
    assert ss.Agent.load("run").steps == 256 * len(rows_in("run"))


def test_the_time_limit_in_python_returns_the_agent_and_says_so(said):
    agent = train("CartPole-v1", steps=10**9, max_time=0.2, **SMALL)
    assert f"Stopped by the time limit at step {agent.steps:,}." in said()


@pytest.mark.parametrize("steps", [256, 100_000], ids=["last update", "first of many"])
def test_ctrl_c_in_python_finishes_the_update_and_hands_over_the_agent(steps):
    def interrupt(row, _):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.01)
        row["finished"] = True

    handler = signal.getsignal(signal.SIGINT)  # a shell's background job starts with SIG_IGN
    with pytest.raises(KeyboardInterrupt) as caught:
        train(DRIFT, out="run", steps=steps, callback=interrupt, **SMALL)
    assert weights(caught.value.agent) == weights(ss.Agent.load("run"))
    assert [(row["steps"], row["finished"]) for row in rows_in("run")] == [(256, True)]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_progress_moves_with_the_steps_before_the_first_row():
    with open("errors", "w") as errors:
        slow = ["--env-arg", "pause=0.05", "--out", "run", "--workers", 2]
        with start("train", DRIFT, *slow, stderr=errors) as process:
            wait_until(lambda: Path("errors").read_text().count("left\n") >= 2)
            process.terminate()
    first, second = Path("errors").read_text().splitlines()[2:4]  # after what was chosen
    counts = [int(line.split()[1].split("/")[0]) for line in (first, second)]
    assert 0 < counts[0] < counts[1]
    assert rows_in("run") == []
