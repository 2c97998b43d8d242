import os
import sys

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from surestep.cli import main
from surestep.nets.factory import present_device

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# On a busy machine, two threads make small products many times slower.
torch.set_num_threads(1)
threadpool_limits(1)
IN_NAMESPACE = "SURESTEP_TEST_NAMESPACE" in os.environ
collect_ignore = [] if IN_NAMESPACE else ["test_on_a_cluster.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and present_device("auto") == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(autouse=True)
def without_drawing(request, monkeypatch):
    """A curve takes longer than most tests. Commands in other processes still draw theirs."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("surestep.reporting.curve._draw", lambda *_: b"")


@pytest.fixture(params=["ray"] if IN_NAMESPACE else [1, 2])
def placed(request):
    """The settings that say where the environments run."""
    if request.param == "ray":
        return {"workers": 2, "ray": request.getfixturevalue("cluster").address}
    return {"workers": request.param}


@pytest.fixture(scope="session")
def cluster():
    from tests.ray_nodes import two_nodes

    with two_nodes() as nodes:
        yield nodes


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Gives its status, stdout and stderr."""

    def call(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def said(caplog):
    """Gives surestep's warnings since the last call, as one text."""

    def take():
        messages = [each.getMessage() for each in caplog.records if each.name == "surestep"]
        caplog.clear()
        return "\n".join(messages)

    return take
