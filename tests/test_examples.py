import json
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

EXAMPLES = ROOT / "examples"
# Near the best that each task allows.
RETURNS = {
    "gpu": [0.9],
    "masks": [15],
    "memory": [1],
    "own_algorithm": [400],
    "own_loop": [475],
    "own_network": [475, 475],
    "own_world": [8],
    "reactor": [-9],  # its controller gets -13
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
@pytest.mark.slow
def test_an_example_runs_and_learns(name):
    result = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    returns = re.findall("Mean return: (.*)", result.stdout)
    assert all(float(got) >= mark for got, mark in zip(returns, RETURNS[name], strict=True)), (
        returns
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own_algorithm", "own_network", "own_world"])
def test_the_command_in_an_example_trains_resumes_and_evaluates(name, cli):
    command = re.search("^surestep (.*)", (EXAMPLES / f"{name}.py").read_text(), re.MULTILINE)[1]
    words = [word.replace("examples/", f"{EXAMPLES}/") for word in command.split()]
    assert cli(*words, "--steps", 256, "--out", "run", "--workers", 1)[0] == 0
    assert "Trained 512 steps" in cli("resume", "run", "--steps", 512, "--workers", 2)[1]
    assert len(json.loads(cli("eval", "run", "--json")[1])["returns"]) == 10
