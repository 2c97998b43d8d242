import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import surestep as ss
from tests.helpers import ROOT, random_rows, rows_in, run_python, train, weights

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "agent.zip"
    train("Pendulum-v1", steps=256, hidden=4).save(path)
    return path.read_bytes()


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as file:
        return {name: file.read(name) for name in file.namelist()}


def zipped(files, compression=zipfile.ZIP_STORED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as file:
        for name, data in files.items():
            file.writestr(name, data)
    return content.getvalue()


def with_facts(content, **changes):
    files = members(content)
    metadata = {**json.loads(files["agent.json"]), **changes}
    return zipped({**files, "agent.json": json.dumps(metadata)})


def with_array(content, name, array):
    files = members(content)
    arrays = {**safetensors.numpy.load(files["arrays.safetensors"]), name: array}
    return zipped({**files, "arrays.safetensors": safetensors.numpy.save(arrays)})


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_a_new_process_gives_the_same_actions_and_values(fast):
    agent, observations = train("Pendulum-v1", steps=4096, fast=fast), 3 * random_rows(20, 3)
    agent.save("agent.zip")
    output = run_python(
        "import surestep as ss; agent = ss.Agent.load('agent.zip'); "
        f"print([[agent.predict(o).item(), agent.value(o)] for o in {observations.tolist()}])"
    )
    assert json.loads(output) == [[agent.predict(o).item(), agent.value(o)] for o in observations]


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


def padded(content, name):
    return zipped({**members(content), name: bytes(10**8)}, zipfile.ZIP_DEFLATED)


DAMAGE = {
    "cut short": (lambda good: good[: len(good) // 2], "is truncated"),
    "empty": (lambda _: b"", "is truncated"),
    "a pickle": (lambda _: pickle.dumps(Trap()), "not a surestep agent"),
    "another zip": (lambda _: zipped({"data.pkl": pickle.dumps(Trap())}), "not a surestep agent"),
    "another format": (lambda good: with_facts(good, format="other"), "not a surestep agent"),
    "newer": (lambda good: with_facts(good, format_version=99), "newer format 99.*Upgrade"),
    "huge arrays": (lambda good: padded(good, "arrays.safetensors"), "would unpack to 100 MB"),
    "huge facts": (lambda good: padded(good, "agent.json"), "would unpack to 100 MB"),
    "huge network": (lambda good: with_facts(good, settings={"hidden": [4096] * 8}), "do not fit"),
    "code as algorithm": (lambda good: with_facts(good, algo="os:abort"), "no algorithm"),
    "nan": (lambda good: with_array(good, "policy/free", np.float32([np.nan])), "not finite"),
    "wrong shape": (lambda good: with_array(good, "normalizer/mean", np.zeros(1)), "wrong shape"),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_an_unusable_file_gets_a_message_that_says_which_way(saved, damage, words):
    Path("bad.zip").write_bytes(damage(saved))
    with pytest.raises(ss.InputError, match=f"bad.zip.*{words}"):
        ss.Agent.load("bad.zip")
    assert not Path("ran").exists()


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(1, 255))
def test_a_flipped_byte_is_refused_or_harmless(saved, place, flip):
    damaged = bytearray(saved)
    damaged[int(place * len(saved))] ^= flip
    Path("good.zip").write_bytes(saved)
    Path("bad.zip").write_bytes(damaged)
    try:
        loaded = ss.Agent.load("bad.zip")
    except ss.InputError:
        return
    assert weights(loaded) == weights(ss.Agent.load("good.zip"))


def test_a_missing_file_or_unwritable_place_is_named(saved):
    for path, words in (("nothing.zip", "Cannot read nothing.zip"), (".", "has no agent.zip")):
        with pytest.raises(ss.InputError, match=words):
            ss.Agent.load(path)
    Path("agent.zip").write_bytes(saved)
    with pytest.raises(ss.StorageError, match="Cannot write"):
        ss.Agent.load("agent.zip").save("agent.zip/inside.zip")


def test_a_format_1_agent_acts_as_its_documented_arrays_say():
    path = FIXTURES / "format-1" / "agent.zip"
    arrays = safetensors.numpy.load(members(path.read_bytes())["arrays.safetensors"])
    for observation in random_rows(10, 3):
        row = (observation - arrays["normalizer/mean"]) / np.sqrt(arrays["normalizer/variance"])
        row = np.tanh(arrays["policy/layers.0.weight"] @ row + arrays["policy/layers.0.bias"])
        mean = arrays["policy/layers.1.weight"] @ row + arrays["policy/layers.1.bias"]
        assert ss.Agent.load(path).predict(observation) == pytest.approx(2 * mean, abs=1e-5)


def test_a_format_1_run_resumes():
    shutil.copytree(FIXTURES / "format-1", "run")
    assert ss.resume("run", quiet=True).steps == 1024
    assert [row["steps"] for row in rows_in("run")] == [256, 512, 768, 1024]
