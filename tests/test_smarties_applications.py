"""Applications that are written for smarties, and the options of `serve` that they need."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from surestep.serving.client_files import write_client
from tests.helpers import ROOT, TINY, rows_in
from tests.serving import clients, private_address, serve_to, steady

SOURCES = ROOT / "tests" / "applications"
STRICT = "-std=c++14", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I."
QUICK = {"gamma": 0, "batch_size": 512, "max_kl": 0.1, "quiet": True, "out": "run"}


@pytest.fixture(autouse=True)
def files():
    return [path.name for path, _ in write_client("smarties", Path())]


def build(*command):
    if not (shutil.which(command[0]) or os.environ.get("CI")):
        pytest.skip(f"{command[0]} is not installed")
    subprocess.run(command, check=True)


def evaluated(launch, episodes=50):
    return ss.serve(launch=launch, policy="run", episodes=episodes, quiet=True)


def python_application(body):
    lines = "\n".join(f"    {line}" for line in body.strip().splitlines())
    start = (
        "engine = smarties.Engine(sys.argv)\nif engine.parse():\n    sys.exit(1)\nengine.run(play)"
    )
    Path("app.py").write_text(f"import sys, smarties\ndef play(comm):\n{lines}\n{start}\n")
    return [sys.executable, "app.py"]


@pytest.mark.slow
def test_a_cpp_application_with_many_agents_learns():
    build("g++", *STRICT, SOURCES / "swarm.cpp", "-o", "app")
    ss.serve(launch="./app 64", steps=20_000, **QUICK)
    assert evaluated("./app 64").mean > -3  # doing nothing gets -15
    refused = subprocess.run(["./app", "1", "--nTrainSteps", "5"], capture_output=True, text=True)
    assert (refused.returncode, "use --steps" in refused.stderr) == (1, True)


@pytest.mark.slow
def test_the_ranks_of_an_mpi_application_all_get_the_action(monkeypatch):
    build("mpic++", "-std=c++14", "-I.", "-DWITH_MPI", SOURCES / "swarm.cpp", "-o", "app")
    for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(f"OMPI_{name}", "1")
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")
    ss.serve(launch="mpirun -n 2 ./app 64", steps=20_000, **QUICK)
    assert evaluated("mpirun -n 2 ./app 64").mean > -3
    assert rows_in("run")[-1]["parallel_episodes"] == 64


@pytest.mark.slow
def test_a_fortran_application_learns():
    build("gfortran", "-std=f2018", "-c", "smarties.f90", SOURCES / "guess.f90")
    build("g++", *STRICT, SOURCES / "guess.cpp", "guess.o", "-lgfortran", "-o", "app")
    ss.serve(launch="./app", steps=5000, **QUICK)
    assert evaluated("./app").mean > 0.9


@pytest.mark.slow
def test_cma_solves_a_python_applications_problem_with_no_state():
    launch = python_application("""
comm.setStateActionDims(0, 10)
comm.setActionScales([2] * 10, [0] * 10, areBounds=False)
while not comm.terminateTraining():
    x = comm.getOptimizationParameters()
    comm.setOptimizationEvaluation(-sum((each - i / 2) ** 2 for i, each in enumerate(x)))
""")
    ss.serve("cma", launch=launch, steps=3000, quiet=True, out="run")
    assert evaluated(launch, 1).mean > -1e-3  # it starts at -36, and 4.5 is far beyond the scale


@pytest.mark.slow
def test_each_agent_gets_the_settings_file_of_its_number_and_resumes_with_it():
    launch = python_application("""
comm.setNumAgents(3)
comm.setStateActionDims(2, 1)
comm.agentsDefineDifferentMDP()
comm.setActionOptions(3, 1)
comm.setIsPartiallyObservable(2)
while True:
    for agent in range(3):
        comm.sendInitState([0, comm.isTraining()], agent)
        comm.sendState([1, 1], 0, agent)  # without asking for the first action
    assert comm.recvDiscreteAction(1) in range(3)
    for agent in range(3):
        comm.sendTermState([0, 0], 1, agent)
""")
    small = {"nnLayerSizes": [8], "minTotObsNum": 50, "maxTotObsNum": 500, "batchSize": 8}
    Path("settings.json").write_text(json.dumps(small | {"learner": "VRACER"}))
    Path("settings_01.json").write_text(json.dumps(small | {"learner": "DQN", "gamma": 0.5}))
    ss.serve(
        launch=launch, config="settings.json", steps=600, chunk_steps=20, quiet=True, out="run"
    )
    Path("settings_01.json").unlink()
    agents = ss.resume("run", steps=900, quiet=True)
    assert agents["01"].algorithm.chunk_steps == 20
    assert {
        x: (y.algorithm.name, y.algorithm.gamma, y.algorithm.memory) for x, y in agents.items()
    } == {
        "00": ("vracer", 0.995, "none"),
        "01": ("dqn", 0.5, "none"),
        "02": ("vracer", 0.995, "gru"),
    }


def test_a_policys_own_settings_add_to_the_runs(caplog):
    own = {"a": {"max_kl": 0.2}, "absent": ss.PPO()}
    run = {"steps": 200, "batch_size": 50, "policy_config": own}
    agents, _ = serve_to(steady(name="a"), steady(name="b"), **run)
    used = [(agents[name].algorithm.max_kl, agents[name].algorithm.batch_size) for name in "ab"]
    assert used == [(0.2, 50), (0.01, 50)]
    assert "No client named the policy absent" in caplog.text
    with pytest.raises(ss.InputError, match="no setting 'max_lk'"):
        ss.serve(policy_config={"a": {"max_lk": 1}}, listen=private_address())


def test_a_policy_with_another_algorithm_takes_the_runs_flags_and_limits():
    own = {"b": {"algo": "ppo", "gamma": 0.5}}
    run = {"steps": 200, "batch_size": 50, "gamma": 0.9, "policy_config": own}
    used = serve_to(steady(name="a"), steady(name="b"), **run)[0]["b"].algorithm
    assert (used.name, used.gamma, used.batch_size) == ("ppo", 0.5, 50)
    with pytest.raises(ss.InputError, match="limits"):
        ss.serve(limits={"c": 1}, policy_config={"b": {"algo": "dqn"}}, listen=private_address())


@pytest.mark.slow
def test_an_application_that_exits_after_each_episode_loses_no_step_and_repeats_no_draw():
    launch = python_application("""
comm.setNumAgents(2)
comm.setStateActionDims(1, 1)
comm.agentsDefineDifferentMDP()
comm.disableDataTrackingForAgents(1, 2)
for agent in (0, 1):
    comm.sendInitState([0], agent)
    comm.recvAction(agent)
for agent in (0, 1):
    comm.sendTermState([0], comm.getUniformRandom(), agent)
sys.exit()
""")
    spaces = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Box(-np.inf, np.inf, (1,))
    run = {"policy": ss.Agent(ss.TRPO(), *spaces), "episodes": 3, "max_time": 30, "quiet": True}
    result = ss.serve(launch=[*launch, "--randSeed", 3], **run)
    assert list(result.policies) == ["00"]
    assert len(set(result.returns)) == 3


@pytest.mark.slow
def test_an_application_sees_the_runs_end_after_a_send():
    launch = python_application(f"""
comm.setStateActionDims(1, 1)
comm.sendInitState([0])
while not comm.terminateTraining():
    comm.recvAction()
    comm.sendState([0], 1)
open({str(Path("ended").resolve())!r}, "w")
""")
    ss.serve(launch=launch, steps=100, **QUICK)
    assert Path("ended").exists()


def test_shared_noise_is_renewed_with_each_episode():
    actions = []

    def behave(server):
        policy = server.declare({"box": 1}, {"box": 1, "shared_noise": True})
        while True:
            actions.append(policy.act([0])[0])
            policy.end([0], 0)

    serve_to(behave, steps=20)
    assert len(set(actions[:20])) == 20


def test_a_stack_has_the_last_observations_and_untracked_agents_teach_nothing(monkeypatch):
    batches, learn = [], ss.Agent.learn
    monkeypatch.setattr(ss.Agent, "learn", lambda *x: batches.append(x[1]) or learn(*x))

    def behave(server):
        seen, action = {"box": 1, "stack": 3}, {"discrete": 2}
        policy, bystander = (server.declare(seen, action | {"learn": x}) for x in (True, False))
        while True:
            for step in (1, 2, 3, 4):
                policy.act([step])
                bystander.act([-step])
            policy.end([5], 0)

    serve_to(behave, steps=4, batch_size=4)
    assert batches[0].observations.tolist() == [[1, 1, 1], [2, 1, 1], [3, 2, 1], [4, 3, 2]]
    assert batches[0].last_observations.tolist() == [[5, 4, 3]]


def test_many_agents_in_one_round_trip_share_their_noise_and_have_scales_without_bounds():
    rounds = []

    def behave(server):
        action = {"box": 2, "low": 10, "high": 12, "bounded": [True, False], "shared_noise": True}
        policy = server.declare({"box": 1}, action)
        while True:
            rounds.append(list(policy.act_all({agent: [0] for agent in range(40)}).values()))

    serve_to(behave, steps=2000, initial_std=2)
    assert np.ptp(rounds, axis=1).max() < 1e-5
    bounded, free = np.array(rounds)[:50, 0].T
    assert 10 < bounded.min() < 10.2 < 11.8 < bounded.max() < 12
    assert (free.mean(), free.std()) == pytest.approx((11, 2), abs=0.7)


def test_thousands_of_agents_get_a_batch_of_several_steps_each():
    def behave(server):
        policy = server.declare({"box": 1}, {"discrete": 2})
        while True:
            policy.act_all({agent: [agent] for agent in range(1024)})

    agent, rows = serve_to(behave, steps=17_408, out="run")
    assert agent.algorithm.batch_size == 16 * 1024 <= rows[0]["steps"]


@pytest.mark.parametrize(
    ("observation", "action", "words"),
    [
        ({"discrete": 3, "stack": 2}, {"box": 1}, "stack, which needs a box"),
        ({"box": 1, "stack": 0}, {"box": 1}, "stack of 0"),
        ({"box": 1, "memory": "yes"}, {"box": 1}, "memory is 'yes'"),
        ({"box": 1}, {"box": 1, "bounded": False}, "with a low and a high"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(observation, action, words):
    address = private_address()
    with clients(address, lambda server: server.declare(observation, action)) as errors:
        ss.serve(listen=address, quiet=True, max_time=0.5)
    assert words in str(errors[0])


@pytest.mark.slow
def test_a_replay_learner_answers_during_its_gradient_steps(monkeypatch):
    from surestep.algorithms.off_policy.learner import OffPolicyLearner
    from tests.helpers import wait_until

    answers, take_steps = [], OffPolicyLearner.take_steps

    def only_once_a_client_was_answered(self, count):
        before = len(answers)
        if not self.strategy.gradient_steps:
            wait_until(lambda: len(answers) > before + 5, 20)
        take_steps(self, count)

    def behave(server):
        policy = server.declare({"box": 1}, {"discrete": 2})
        while True:
            answers.append(policy.act([0], 1))

    monkeypatch.setattr(OffPolicyLearner, "take_steps", only_once_a_client_was_answered)
    assert serve_to(behave, algo="vracer", steps=800, **TINY)[1][-1]["gradient_steps"] == 600
