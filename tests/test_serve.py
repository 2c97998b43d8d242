"""Runs whose simulators call us."""

import json
import os
import shlex
import signal
import threading
import tomllib
from functools import partial
from pathlib import Path

import psutil
import pytest

import surestep as ss
from surestep.serving.clients.surestep_client import ServerError
from surestep.settings.serving import Serving
from tests.helpers import (
    OFF_POLICY,
    ON_POLICY,
    ROOT,
    TINY,
    rows_in,
    start,
    wait_for_rows,
    wait_until,
)
from tests.serving import QUICK, clients, private_address, script, serve_to, steady

BOX = {"box": 1, "low": -1, "high": 1}
EPISODES = "while True:\n    policy.act([0]); policy.act([1], 1); policy.end([2], 1)"
QUICK_FLAGS = ["--batch-size", 64, "--hidden", 8, "--critic-epochs", 1]


def chooser(best, name=None, agents=1):
    """One-step episodes, in which only the action `best` earns 1."""

    def behave(server):
        policy = server.declare({"box": 1}, {"discrete": 2}, name)
        while True:
            for agent, action in policy.act_all(dict.fromkeys(range(agents), (0,))).items():
                policy.end([0], action == best, agent=agent, report={"action": action})

    return behave


@pytest.mark.parametrize("algo", [*ON_POLICY, *OFF_POLICY])
def test_every_algorithm_trains_to_its_total_and_resumes(algo):
    settings, total = (TINY, 301) if algo in OFF_POLICY else (QUICK, 201)
    two = [steady(action=BOX)] * 2
    agent, _ = serve_to(*two, algo=algo, steps=total, out="run", **settings)
    assert agent.steps == total
    agent, _ = serve_to(*two, call=partial(ss.resume, "run"), steps=total + 100)
    rows = rows_in("run")
    assert agent.steps == ss.Agent.load("run").steps == rows[-1]["steps"] == total + 100
    assert {row["episode_return"] for row in rows} - {None} == {5}
    assert "policy" not in rows[0]
    assert not Path("run/address.txt").exists()
    if algo in OFF_POLICY:
        assert [row["gradient_steps"] for row in rows] == [101, 201]


def test_a_users_algorithm_and_network_are_served():
    own = {"algo": f"{ROOT}/examples/own_algorithm.py:Reinforce", "batch_size": 32}
    network = f"{ROOT}/examples/own_network.py:torso"
    for number, settings in enumerate([own, {**QUICK, "network": network}]):
        assert serve_to(steady(), steps=64, out=f"{number}", **settings)[0].steps == 64
        assert serve_to(steady(), policy=f"{number}", episodes=2)[0].returns == [5, 5]


@pytest.mark.draws
def test_named_policies_learn_apart_and_are_saved_resumed_evaluated_and_fine_tuned():
    team = chooser(0, "left", agents=3), chooser(1, "_right", agents=2), chooser(1)
    settings = {**QUICK, "max_kl": 0.2}
    agents, rows = serve_to(*team, steps=1500, out="run", **settings)
    assert sum(agent.steps for agent in agents.values()) == 1500
    assert {row.get("policy") for row in rows} == {"left", "_right", None}
    assert sorted(os.listdir("run/policies")) == ["_right.zip", "left.zip"]
    assert Path("run/curve.png").read_bytes().startswith(b"\x89PNG")
    for row in rows:
        share = row["info/action"]
        assert row["episode_return"] == pytest.approx(
            1 - share if row.get("policy") == "left" else share
        )

    later, _ = serve_to(team[0], call=partial(ss.resume, "run"), steps=1600)
    assert {name: later[name].steps - agents[name].steps for name in later} == {
        "": 0,
        "left": 100,
        "_right": 0,
    }
    for name, best in (("left", 0), ("_right", 1)):
        result, _ = serve_to(chooser(best, name), policy="run", episodes=4)
        assert result.policies[name].reports == {"action": [best] * 4}
        tuned, _ = serve_to(chooser(best, name), init="run", steps=1, max_kl=1e-9)
        assert tuned[name].predict([0]) == best


def test_each_named_policy_inherits_the_defaults_of_its_own_spaces():
    joints = {"box": 8, "low": -1, "high": 1}
    team = steady(name="gear"), steady(name="legs", action=joints)
    serve_to(*team, steps=400, batch_size=50, out="run")
    tuned, _ = serve_to(*team, init="run", steps=400, batch_size=50)
    settings = [tuned[name].algorithm for name in ("gear", "legs")]
    assert [(x.mute_sparse, x.initial_std) for x in settings] == [(0.5, 1), (0.5, 0.3)]


def test_each_named_policy_keeps_its_own_replay_memory():
    def both(server):
        policies = [server.declare({"box": 1}, BOX, name) for name in "ab"]
        while True:
            for number, policy in enumerate(policies):
                policy.act([number])
                policy.end([number], 1)

    serve_to(both, algo="vracer", steps=500, out="run", **TINY)
    for number, name in enumerate("ab"):
        memory = ss.resume("run")[name].learner.replay
        assert set(memory.observations[memory.newest(memory.used), 0]) == {number}
    with pytest.raises(ss.InputError, match=r"has the policies a, b: name one"):
        ss.Agent.load("run")


def test_an_evaluation_counts_the_first_episodes_to_begin_so_short_ones_are_not_favoured():
    agent, _ = serve_to(steady(), steps=1)

    def behave(server):
        policy = server.declare({"box": 1}, {"discrete": 2})
        policy.act_all({"long": [0], "lost": [0]})
        policy.leave("lost")
        for _ in range(10):
            policy.act([0], 1, "long")
            policy.act([0], agent="short")
            policy.end([0], 1, agent="short")
        policy.end([0], 1, agent="long")

    result, _ = serve_to(behave, policy=agent, episodes=3)
    assert (result.returns, result.lengths, result.capped) == ([11, 1, 1], [11, 1, 1], 0)
    result, _ = serve_to(steady(10**9), policy=agent, episodes=1, max_episode_steps=7)
    assert (result.returns, result.capped) == ([7], 1)

    def reports_late(server):
        policy = server.declare({"box": 1}, {"discrete": 2})
        for _ in range(2):
            policy.act([0]), policy.act([0]), policy.act([0])
            policy.end([0], 0, report={"late": 1})

    assert not serve_to(reports_late, policy=agent, episodes=2, max_episode_steps=1)[0].reports


def test_a_policy_from_train_acts_as_predict_does():
    agent = ss.train("Pendulum-v1", steps=64, workers=1, quiet=True)
    actions = []

    def behave(server):
        policy = server.declare({"box": 3}, {"box": 1, "low": -2, "high": 2})
        actions.extend(policy.act([1, 0, speed]) for speed in range(3))
        policy.end([0, 0, 0], 0)

    serve_to(behave, policy=agent, episodes=1)
    assert actions == [agent.predict([1, 0, speed]).tolist() for speed in range(3)]


def test_a_client_that_the_algorithm_cannot_serve_is_told_so_and_the_run_goes_on():
    address, refused = private_address(), threading.Event()

    def discrete(server):
        try:
            steady()(server)
        finally:
            refused.set()

    with clients(address, discrete, lambda x: refused.wait() and steady(action=BOX)(x)) as errors:
        assert ss.serve("ddpg", listen=address, steps=250, quiet=True, **TINY).steps == 250
    assert [type(error) for error in errors] == [ServerError]
    assert "ddpg needs Box actions" in str(errors[0])


def test_launched_copies_have_folders_logs_and_variables_and_the_token_is_not_kept(monkeypatch):
    monkeypatch.setenv("SURESTEP_TOKEN", "open-sesame-123")
    tell = "print(os.getcwd(), os.environ['SURESTEP_COPY'], *sys.argv[1:], flush=True)\n"
    wait = "open('../ready' + sys.argv[1], 'w')\nwhile len(os.listdir('..')) < 4: pass\n"
    command = script(tell + wait + EPISODES, "my sim.py").replace("my sim.py", "'my sim.py'")
    launch = f"{command} $SURESTEP_COPY $SURESTEP_SEED 'a;b'"
    ss.serve(launch=launch, copies=2, steps=128, out="run", quiet=True, **QUICK)
    logs = [Path(f"run/simulators/{copy}/log.txt").read_text().split() for copy in (0, 1)]
    for copy, (folder, *numbers, _, text) in enumerate(logs):
        assert (Path(folder), text) == (Path(f"run/simulators/{copy}").resolve(), "a;b")
        assert numbers == [str(copy)] * 2
    assert logs[0][3] != logs[1][3]
    assert not psutil.Process().children()
    for path in filter(Path.is_file, Path("run").rglob("*")):
        assert b"sesame" not in path.read_bytes()

    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    assert ss.resume("../run", steps=200, quiet=True).steps == 200
    assert ss.serve(config="../run/settings.toml", steps=10, quiet=True).steps == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "settings", "starts", "cause"),
    [
        ("sys.exit(0)", {"max_env_restarts": 0}, 5, None),
        ("os.abort()", {}, 5, None),
        ("time.sleep(100)", {"step_timeout": 0.5, "steps": 4}, 2, None),
        (
            "raise OSError('no licence')",
            {"max_env_restarts": 2},
            3,
            r"(?s)status 1.*\(2\).*no licence",
        ),
        ("policy.act([float('nan')])", {"on_env_error": "stop"}, 1, "sent an observation with nan"),
    ],
)
def test_a_copy_is_restarted_a_bounded_number_of_times(ending, settings, starts, cause):
    launch = script(f"print('start', flush=True)\nfor _ in range(3): policy.act([0])\n{ending}")
    run = partial(ss.serve, launch=launch, out="run", quiet=True, **{"steps": 10, **settings})
    if cause:
        with pytest.raises(ss.EnvError, match=cause):
            run()
    else:
        run()
    assert Path("run/simulators/0/log.txt").read_text().split().count("start") == starts
    assert not psutil.Process().children()


def test_a_copy_that_never_steps_ends_the_run_with_its_output(cli, monkeypatch):
    monkeypatch.setattr("surestep.serving.launcher.FIRST_PAUSE_SECONDS", 0)
    line = "serve", "--launch", "sh -c 'echo no mesh'", "--out", "run", "--steps", 6, "--resume"
    status, _, error = cli(*line)
    assert (status, "6 times in a row" in error, "    no mesh" in error) == (1, True, True)
    assert cli(*line, "--launch", script(EPISODES))[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_killing_a_client_or_the_server_loses_no_checkpoint_and_leaves_no_process(stop, cli):
    hang = "if os.environ['SURESTEP_COPY'] == '1': time.sleep(100)\n"
    launch = script(f"subprocess.Popen(['sleep', '100'])\n{hang}{EPISODES}")
    flags = "--launch", launch, "--copies", 2, "--out", "run", "--checkpoint-steps", 64
    with start("serve", *flags, *QUICK_FLAGS, "--quiet") as server:
        parent = psutil.Process(server.pid)
        wait_for_rows("run", 2)
        wait_until(lambda: len(parent.children(recursive=True)) == 5)  # with the watchdog
        family = parent.children(recursive=True)
        next(x for x in parent.children() if x.environ().get("SURESTEP_COPY") == "0").kill()
        wait_for_rows("run", len(Path("run/metrics.jsonl").read_text().splitlines()) + 3)
        family += parent.children(recursive=True)
        saved = ss.Agent.load("run").steps
        server.send_signal(stop)
        assert "Simulator 0 of simulator.py was killed by SIGKILL" in server.communicate()[1]
    assert server.returncode == (130 if stop == signal.SIGTERM else -stop)
    wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in family), 15)
    total = ss.Agent.load("run/checkpoint.zip").steps + 64
    assert total > saved
    assert cli("resume", "run", "--steps", total, "--copies", 1)[0] == 0
    assert [row["steps"] for row in rows_in("run")] == list(range(64, total + 1, 64))


def test_a_run_that_is_killed_before_its_first_timed_checkpoint_resumes(cli):
    with start("serve", "--launch", script(EPISODES), "--out", "run", *QUICK_FLAGS) as server:
        wait_for_rows("run", 1)
        server.kill()
    address = private_address()
    with clients(address, steady()):
        assert cli("resume", "run", "--steps", 64, "--launch", "off", "--listen", address)[0] == 0
    assert [row["episode_return"] for row in rows_in("run")] == [5]


def test_an_evaluation_waits_for_late_copies_and_not_for_episodes_that_never_end(cli, monkeypatch):
    monkeypatch.setattr("surestep.serving.launcher.FIRST_PAUSE_SECONDS", 0)
    agent, _ = serve_to(steady(), steps=1)
    late = "if os.environ['SURESTEP_COPY'] == '1':\n    time.sleep(1)\n"
    late += "    policy = server.declare({'box': 1}, {'discrete': 2}, 'late')\n"
    result = ss.serve(launch=script(late + EPISODES), copies=2, policy=agent, episodes=3)
    assert result.policies["late"].returns == [2] * 3
    with pytest.raises(ss.EnvError, match="before its first episode's end"):
        ss.serve(launch=script("policy.act([0]); policy.act([0])"), policy=agent, episodes=1)
    with pytest.raises(ss.Interrupted, match="waiting for a client"):
        ss.serve(listen=0, policy=agent, episodes=1, max_time=0.1)


def test_the_files_in_a_command_are_found_from_any_folder():
    Path("sim").touch()
    sim = Path("sim").resolve()
    for typed, meant in [
        ("sim --mesh=sim new.txt", [f"{sim}", f"--mesh={sim}", "new.txt"]),
        ("python -m sim", ["python", "-m", "sim"]),
        ("sh -c 'A=1 ./sim sim > ./new'", ["sh", "-c", f"A=1 {sim} sim > ./new"]),
    ]:
        assert shlex.split(Serving(launch=typed).launch) == meant


def test_the_command_evaluates_and_without_episodes_acts_until_its_copies_end(cli):
    launch = script("policy.act([0]); policy.end([0], 3, report={'fuel': 2})")
    assert cli("serve", "--launch", launch, "--steps", 1, "--out", "run")[0] == 0
    acting = "serve", "--launch", launch, "--policy", "run"
    result = json.loads(cli(*acting, "--episodes", 2, "--json")[1])
    assert (result["returns"], result["reports"]) == ([3, 3], {"fuel": [2, 2]})
    assert cli(*acting, "--episodes", 1)[1].endswith("Mean fuel 2.\n")
    assert cli(*acting, "--copies", 2) == (0, "", "")
    assert "serve --policy" in cli("eval", "run")[2]
    assert "holds a run of `serve`" in cli("train", "CartPole-v1", "--out", "run", "--resume")[2]
    assert "served run" in cli("train", "--config", "run/settings.toml")[2]


def test_a_run_stops_in_time_with_no_client_and_can_be_resumed(cli):
    status, _, error = cli("serve", "--listen", 0, "--max-time", 0.4, "--out", "run", "--steps", 5)
    assert (status, "Listening at 127.0.0.1:" in error) == (130, True)
    assert serve_to(steady(), call=partial(ss.resume, "run"))[0].steps == 5


def test_a_dry_run_gives_the_settings_and_no_token(cli, caplog):
    Path("shared.toml").write_text('env = "Hopper-v5"\ngamma = 0.5')
    Path("token").write_text("open-sesame-123\n")
    text = cli("serve", "--config", "shared.toml", "--token-file", "token", "--dry-run")[1]
    assert (tomllib.loads(text)["gamma"], "sesame" in text, "Hopper" in text) == (0.5, False, False)
    assert "serve has no use for env" in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--launch", "no-such-simulator"], "was not found"),
        (["--launch", "./plain.txt"], "is not executable"),
        (["--launch", "sh > out"], "sh -c"),
        (["--launch", "A=1 sh"], "sh -c"),
        (["--launch", "sh 'open"], "quotes closed"),
        (["--launch", "sh open-sesame-123", "--token-file", "plain.txt"], "holds the token"),
        (["--launch", "sh", "--copies", 3, "--max-clients", 2], "more than the 2 clients"),
        (["--copies", 2], "Pass --launch too"),
        (["--listen", "nowhere"], "HOST:PORT"),
        (["--listen", "70000"], "HOST:PORT"),
        (["--token", "x"], "--token-file"),
        (["--token-file", "missing"], "Cannot read"),
        (["--token-file", "/dev/null"], "8 to 256"),
        (["--eval-every", 10], "serve --policy RUN"),
        (["--max-episode-steps", 10], "own their loop"),
        (["--episodes", 3], "needs a saved policy"),
        (["--policy", "plain.txt", "--gamma", 0.5], "takes no gamma"),
        (["--policy", "."], "has no agent.zip"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(flags, cause, cli):
    Path("plain.txt").write_text("open-sesame-123")
    status, _, error = cli("serve", *flags)
    assert (status, cause in error, os.listdir()) == (2, True, ["plain.txt"]), error
