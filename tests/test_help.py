"""What `help`, an editor and a notebook show of the public interface."""

import inspect
import pydoc
import re
from pathlib import Path

import pytest

import surestep as ss
from surestep import maths, registry
from surestep.checking.findings import Checkup
from surestep.reporting.notebook import ReportPath
from tests.helpers import ROOT, train
from tests.worlds import Steady

REFERENCE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
ENTRIES = re.findall(
    r"^::: surestep\.(\S+)(?:\n +.*)*?(?:\n +members: \[(.*)\])?\n(?! )", REFERENCE, re.M
)
ALGORITHMS = [registry.load(path) for path, _ in registry.BUILT_IN.values()]


def documented_functions():
    for path, members in ENTRIES:
        found = registry.load(path)
        if not inspect.isclass(found):
            yield pytest.param(found, id=path)
        for name in filter(None, members.split(", ")):
            yield pytest.param(getattr(found, name), id=f"{path}.{name}")


def test_the_reference_has_every_public_name():
    listed = {path.rpartition(".")[2] for path, _ in ENTRIES}
    listed |= set(re.findall(r"`ss\.(\w+)`", REFERENCE))
    assert {*ss.__all__, *maths.__all__} - listed == set()


@pytest.mark.parametrize("function", list(documented_functions()))
def test_a_public_docstring_names_each_argument(function):
    names = [] if isinstance(function, property) else inspect.signature(function).parameters
    described = re.findall(r"^ {4}\**(\w+): ", text := inspect.getdoc(function), re.MULTILINE)
    assert text
    assert set(names) - {"self"} <= set(described)


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda each: each.name)
def test_help_explains_each_setting_and_hides_pydantic(algorithm):
    text = pydoc.render_doc(algorithm, renderer=pydoc.plaintext)
    words = " ".join(text.replace("\n |", " ").split())
    for name, field in algorithm.model_fields.items():
        assert " ".join(f"{name}: {field.description}".split()) in words
    assert inspect.signature(algorithm).parameters.keys() == algorithm.model_fields.keys()
    assert not re.search("model_dump|Validator|__pydantic", text)


def test_the_defaults_in_a_signature_change_nothing_when_they_are_passed():
    defaults = {x.name: x.default for x in inspect.signature(ss.TRPO).parameters.values()}
    spaces = Steady().observation_space, Steady().action_space
    assert (
        ss.Agent(ss.TRPO(**defaults), *spaces).algorithm == ss.Agent(ss.TRPO(), *spaces).algorithm
    )


@pytest.mark.parametrize("function", [ss.train, ss.evaluate, ss.serve, ss.check])
def test_a_function_reads_every_keyword_of_its_signature(function):
    body = inspect.getsource(function).rpartition('"""')[2]
    unread = [x for x in inspect.signature(function).parameters if not re.search(rf"\b{x}\b", body)]
    assert unread == []


def test_a_report_is_still_a_path_and_only_the_report_shows_itself():
    train(Steady, steps=32, batch_size=16, envs=1, out="run")
    path = ss.report("run", "charts.png")
    assert isinstance(path, Path)
    assert path == Path("charts.png")
    assert path._repr_mimebundle_() == {"image/png": Path("charts.png").read_bytes()}
    assert ReportPath("run")._repr_mimebundle_() == {}


def test_a_printed_check_gives_its_advice_as_keywords():
    checkup = Checkup(step_seconds=1, envs=4, workers=2, algo="soft-trpo", preset="large")
    assert str(checkup).endswith(
        "envs=4 workers=2\nRecommended: algo='soft-trpo' preset='large'\nPassed."
    )
