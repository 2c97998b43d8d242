"""`--ray`. No test here starts Ray outside a namespace of its own."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import surestep as ss
from surestep.util import user_code
from surestep.util.user_code import CodeBundle
from tests import worlds
from tests.helpers import train
from tests.ray_nodes import in_a_namespace


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_on_a_cluster_of_two_nodes():
    files = "tests/test_sampler_contract.py", "tests/test_on_a_cluster.py"
    command = in_a_namespace(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files)
    if command is None:
        pytest.skip("`unshare` cannot make a network namespace here")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


def test_an_address_where_nothing_answers_is_refused_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ss.InputError, match=f"No Ray cluster answers at {address}"):
            train("CartPole-v1", ray=address)
    with pytest.raises(ss.InputError, match="HOST:PORT, auto, local or off"):
        train("CartPole-v1", ray="yes")
    with pytest.raises(ss.InputError, match="ray needs further instances"):
        train(worlds.Drift(), ray=address)
    assert train("CartPole-v1", ray="off", steps=16).steps == 16


def test_a_shipment_holds_what_can_be_imported_and_no_data(monkeypatch):
    monkeypatch.setattr(user_code, "_loaded_files", {})
    names = "sim/env.py", "sim/near.py", "sim/lib/__init__.py", "sim/lib/deep/x.py"
    for name in (*names, "sim/mesh.vtk", "sim/.venv/lib/big.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"# {name}")
    folders = CodeBundle.of(["sim/env.py:make", "Hopper-v5", len]).folders
    assert folders[Path("sim").resolve()] == {name[4:]: f"# {name}".encode() for name in names}
