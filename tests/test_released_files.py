"""Folders that surestep 0.1.0 wrote go on opening and resuming as they did in that release.

Every expected figure was computed by 0.1.0 itself. fixtures/README.md describes the folders.
"""

import json
import re
import runpy
import shutil
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Discrete

import surestep as ss
from tests.fixtures import user_code
from tests.helpers import ROOT, rows_in, run

RELEASE = ROOT / "tests" / "fixtures" / "0.1.0"
FOLDERS = sorted(path.stem for path in RELEASE.glob("*.json"))
RUNS = [name for name in FOLDERS if name != "sweep"]
# Another CPU model rounds differently, and an update magnifies the difference.
AS_STORED = {"rel": 1e-4, "abs": 1e-5}
AFTER_LEARNING = {"rel": 2e-3, "abs": 2e-4}


def expected_of(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def load(name, file):
    return ss.Agent.load(file, algo=user_code.Reinforce if name == "own-learner" else None)


def flattened(value, path=""):
    """Return the leaves of nested dicts and lists, each under its path."""
    if not (isinstance(value, dict | list) and value):
        return {path: None if value in ({}, []) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flattened(item, f"{path}/{key}").items()}


def assert_matches(actual, expected, tolerance):
    """Check every expected figure. Further figures, such as new metrics, are allowed."""
    found = flattened(actual)
    for path, value in flattened(expected).items():
        wanted = pytest.approx(value, **tolerance) if isinstance(value, float) else value
        assert found[path] == wanted, path


def outputs_of(agent, observations):
    """Return what the agent makes of the observations, taken as one episode."""
    observations = np.array(observations, agent.observation_space.dtype)
    distribution = agent.distribution(observations)
    is_discrete = isinstance(agent.action_space, Discrete)
    outputs = {
        "steps": agent.steps,
        "episodes": agent.episodes,
        "spread": (distribution.probs if is_discrete else distribution.stddev).tolist(),
        "values": [],
        "actions": [],
    }
    for observation in observations:
        outputs["values"].append(float(agent.value(observation)))
        outputs["actions"].append(np.asarray(agent.predict(observation)).tolist())
    return outputs


def outputs_in(name, folder, observations):
    """Return the outputs of each agent file in the folder, by its path there."""
    files = sorted(file for file in folder.rglob("*.zip") if file.name != "checkpoint.zip")
    return {
        file.relative_to(folder).as_posix(): outputs_of(load(name, file), observations)
        for file in files
    }


def resume_served(folder, **options):
    assert run("client", "python").returncode == 0
    client = runpy.run_path("surestep_client.py")

    def simulate(address):
        with client["connect"](address) as server:
            user_code.simulator(server)

    # The path of a test's own folder may be too long for a socket.
    with tempfile.TemporaryDirectory() as short, ThreadPoolExecutor() as pool:
        address = f"unix:{short}/socket"
        simulation = pool.submit(simulate, address)
        ss.resume(folder, listen=address, max_time=60, **options)
        simulation.result()


def resumed(name, **options):
    """Run a copy of the stored folder to its end, and return the copy."""
    folder = Path(shutil.copytree(RELEASE / name, "resumed"))
    resume = resume_served if name == "served" else ss.resume
    resume(folder, quiet=True, **options)
    return folder


def new_rows(name, folder):
    return rows_in(folder, without=["seconds"])[len(rows_in(RELEASE / name)) :]


def arrays_in(file):
    with zipfile.ZipFile(file) as archive:
        arrays = safetensors.numpy.load(archive.read("arrays.safetensors"))
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def keys_in(file):
    """Return the names in a stored file: its members, its arrays and the paths of its keys."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as archive:
            names = [*archive.namelist(), *arrays_in(file)]
            content = json.loads(archive.read("agent.json"))
        # Format 2 keeps these arrays as columns of the files in replay/.
        for prefix, files in content.get("replay_files", {}).items():
            names += [f"bulk/{prefix}{column}" for column in files["columns"]]
    else:
        parse = tomllib.loads if file.suffix == ".toml" else json.loads
        names, content = [], parse(file.read_text())
        content.pop("versions", None)  # These depend on which extras are installed.
    for path in flattened(content):
        parts = re.sub(r"/\d+(?=/|$)", "/N", path).split("/")
        names += ["/".join(parts[:end]) for end in range(2, len(parts) + 1)]
    return set(names)


def assert_no_key_is_lost(name, folder):
    for stored in (RELEASE / name).rglob("*"):
        if stored.suffix in (".zip", ".toml", ".json"):
            place = stored.relative_to(RELEASE / name)
            assert keys_in(stored) - keys_in(folder / place) == set(), place


@pytest.mark.parametrize("name", FOLDERS)
def test_stored_agents_predict_what_the_release_predicted(name):
    expected = expected_of(name)
    outputs = outputs_in(name, RELEASE / name, expected["observations"])
    assert_matches(outputs, expected["stored"], AS_STORED)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_agent_that_is_saved_again_keeps_every_array(name):
    load(name, RELEASE / name).save("again.zip")
    stored, again = arrays_in(RELEASE / name / "agent.zip"), arrays_in("again.zip")
    assert [key for key in stored if again.get(key) != stored[key]] == []


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_result_that_the_release_reached(name):
    expected, folder = expected_of(name), resumed(name)
    before, rows = rows_in(RELEASE / name), new_rows(name, folder)
    assert rows_in(folder)[: len(before)] == before
    assert len(rows) == len(expected["rows"])
    assert_matches(rows, expected["rows"], AFTER_LEARNING)
    outputs = outputs_in(name, folder, expected["observations"])
    assert_matches(outputs, expected["resumed"], AFTER_LEARNING)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_writes_every_key_that_the_release_wrote(name):
    # Some keys exist only in the middle of a run, so the last checkpoint before the end is read.
    def keep_checkpoint(row, agent):
        shutil.copy("resumed/checkpoint.zip", "unfinished.zip")

    folder = resumed(name, checkpoint_steps=1, callback=keep_checkpoint)
    checkpoint = Path("unfinished.zip").replace(folder / "checkpoint.zip")
    assert checkpoint.read_bytes() != (RELEASE / name / "checkpoint.zip").read_bytes()
    assert_no_key_is_lost(name, folder)


def test_a_stored_sweep_continues_to_the_ranking_that_the_release_reached():
    expected = expected_of("sweep")
    folder = Path(shutil.copytree(RELEASE / "sweep", "resumed"))
    result = ss.sweep(**expected["arguments"], out=folder, quiet=True)

    ranking = [[trial.name, trial.state, trial.score] for trial in result.ranking]
    assert len(ranking) == len(expected["ranking"])
    assert_matches(ranking, expected["ranking"], AFTER_LEARNING)
    outputs = outputs_in("sweep", folder, expected["observations"])
    assert_matches(outputs, expected["resumed"], AFTER_LEARNING)
    assert_no_key_is_lost("sweep", folder)
    # A run that began anew would reach the same result, but its rows would have other times.
    for metrics in (RELEASE / "sweep").rglob("metrics.jsonl"):
        continued = folder / metrics.relative_to(RELEASE / "sweep")
        assert continued.read_text().startswith(metrics.read_text())
