"""Whatever a settings file or an agent file holds, it is read rightly or refused by name."""

import codecs
import json
import tomllib
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import surestep as ss
from surestep.compat.smarties import DEFAULTS as SMARTIES_KEYS
from surestep.config import RUN_GROUPS, RunConfig, gather, setting_names
from surestep.settings.algorithms import (
    listed_algorithms,
)
from surestep.settings.files import to_toml
from surestep.settings.serving import Serving
from tests import worlds
from tests.helpers import TINY, train
from tests.test_agent_files import members, zipped

many = settings(max_examples=300, suppress_health_check=list(HealthCheck))
NAMES = sorted(
    {*setting_names(*RUN_GROUPS, Serving, *listed_algorithms().values()), *SMARTIES_KEYS}
)
NAMES += ["algo", "preset", "out", "serve", "versions", "tau", "task"]
WORDS = st.sampled_from(
    ["", "-1", "1e400", "nan", "a.py:b", "\0.py:a", "vracer", "<path> x", "9" * 5000]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS
VALUES = st.recursive(
    LEAVES,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=3), x, max_size=2),
    max_leaves=4,
)


def plan_of(content, name):
    Path(name).write_bytes(content)
    return RunConfig.from_values(gather({"config": name}))


@many
@given(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3))
@pytest.mark.slow
def test_any_values_give_a_config_that_can_be_recorded_or_our_error(table):
    with suppress(ss.SurestepError):
        assert tomllib.loads(to_toml(plan_of(json.dumps(table).encode(), "a.json").values()))


CLEAN = {"gamma": 0.25, "steps": 12_000, "hidden": [8, 4], "fast": False, "env_args": {"g": "é"}}


@many
@given(
    st.sampled_from(["a.toml", "a.json"]),
    st.integers(0, 90),
    st.integers(0, 3),
    st.binary(max_size=4),
)
def test_any_damage_to_a_settings_file_gives_a_config_or_our_error(name, place, lost, inserted):
    content = (tomli_w.dumps if name == "a.toml" else json.dumps)(CLEAN).encode()
    with suppress(ss.SurestepError):
        assert plan_of(content[:place] + inserted + content[place + lost :], name).experiment.steps


@st.composite
def spelled_number(draw, value):
    """Also ways that the format forbids, or that other countries use."""
    plain, shift = f"{value:f}", draw(st.integers(-3, 6))
    bare = [plain, f"+{plain}", f"{value.scaleb(-shift):f}{draw(st.sampled_from('eE'))}{shift}"]
    bare += [plain.removeprefix("0"), f"0{plain}", f"{value:,f}", f"{value:,f}".replace(",", "_")]
    bare += [f"{value:,f}".replace(",", " "), f"{value:,f}".translate({44: ".", 46: ","})]
    text = draw(st.sampled_from([*bare, f"{value / 1000:f}k", f"{100 * value:f}%"]))
    return draw(st.sampled_from(["{}", '"{}"', "' {} '"])).format(text)


@many
@given(
    st.data(),
    st.sampled_from(["toml", "json"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([str.upper, str.title, lambda key: key.replace("_", "-"), str]),
)
def test_another_spelling_means_the_same_or_is_refused(data, kind, encoding, line_end, case):
    steps = data.draw(st.sampled_from([7, 2048, 12_000, 500_000, 1_000_000]))
    max_kl = data.draw(st.sampled_from(["0.015", "0.5", "1.25"]))
    table = {"log_info": '"größe"', "max_kl": max_kl, "steps": steps}
    name = data.draw(st.sampled_from(["max_kl", "steps"]))
    table[name] = data.draw(spelled_number(Decimal(table[name])))
    lines = [f"{case(key)} = {value} # é" for key, value in table.items()]
    if kind == "json":
        lines = ["{", *(f'"{case(key)}": {value}, // é' for key, value in table.items()), "}"]
    try:
        plan = plan_of(line_end.join(lines).encode(encoding), f"a.{kind}")
    except ss.InputError:
        assert table[name] not in (str(steps), max_kl), "only a number's spelling may be refused"
        return
    read = plan.experiment.log_info, plan.algorithm.max_kl, plan.experiment.steps
    assert read == (("größe",), float(max_kl), steps)


def test_a_thousands_separator_is_not_taken_for_another_mark():
    plan = plan_of(b"gamma = 1.000\nenv_args = {g = [2.000]}", "a.toml")
    assert (plan.algorithm.gamma, repr(plan.env.env_args)) == (1, "{'g': [2.0]}")
    for content in (b"steps = 500.000", b"hidden = '1,024'"):
        with pytest.raises(ss.InputError, match="must be"):
            plan_of(content, "a.toml")


def test_a_utf_16_file_that_is_cut_short_is_refused():
    with pytest.raises(ss.InputError):
        plan_of(codecs.BOM_UTF16_LE + "steps = 1000".encode("utf-16-le")[:-1], "a.toml")


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    path, saved = tmp_path_factory.mktemp("agents") / "agent.zip", []
    for agent in (
        train(worlds.Doors, steps=64, hidden=4),
        train("Pendulum-v1", steps=64, hidden=4, step_rule="adaptive", see_previous=True),
        train("Pendulum-v1", "vracer", steps=300, **TINY),
    ):
        agent.save(path, replay=True)
        saved.append(members(path.read_bytes()))
    return saved


def places_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places_in(child, (*path, key))


def loads_and_acts_or_is_refused(files):
    Path("a.zip").write_bytes(zipped(files))
    with suppress(ss.SurestepError):
        agent = ss.Agent.load("a.zip")
        agent.observation_space.seed(0)
        assert agent.predict(agent.observation_space.sample()) in agent.action_space
        agent.save("b.zip")


@many
@given(st.data(), VALUES | st.just(...))
@pytest.mark.slow
def test_any_metadata_of_an_agent_file_may_be_changed_or_lost(agents, data, value):
    files = data.draw(st.sampled_from(range(len(agents))).map(agents.__getitem__))
    metadata = json.loads(files["agent.json"])
    *path, key = data.draw(st.sampled_from(list(places_in(metadata))))
    holder = reduce(lambda each, step: each[step], path, metadata)
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    loads_and_acts_or_is_refused({**files, "agent.json": json.dumps(metadata)})


@pytest.mark.filterwarnings("ignore")
@many
@given(st.data(), st.sampled_from(["bool", "uint8", "int64", "float32", "float64"]))
@pytest.mark.slow
def test_any_array_of_an_agent_file_may_be_changed_or_lost(agents, data, dtype):
    files = data.draw(st.sampled_from(range(len(agents))).map(agents.__getitem__))
    stored = safetensors.numpy.load(files["arrays.safetensors"])
    name = data.draw(st.sampled_from(sorted(stored)))
    old = stored.pop(name)
    shape = data.draw(st.none() | st.just(old.shape) | arrays.array_shapes(min_dims=0, min_side=0))
    if shape is not None:
        value = data.draw(st.sampled_from([0, 1, -1, 1e9, -1e9, np.nan, np.inf]))
        stored[name] = np.full(shape, value).astype(dtype)
    loads_and_acts_or_is_refused({**files, "arrays.safetensors": safetensors.numpy.save(stored)})
