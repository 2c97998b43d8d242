"""Both ways as a user runs them, on the real simulator."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

HOME = Path(__file__).parent.parent
ROOT = HOME.parent.parent
SURESTEP = shutil.which("surestep") or ROOT / ".venv/bin/surestep"
BIN = Path(sys.executable).parent
CLIENT = f"{shlex.quote(str(BIN / 'surestep-maro'))} client"


def call(*command, status=0, **variables):
    environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **variables}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def evaluate(*flags, **options):
    return call("surestep-maro", "evaluate", "--surestep", SURESTEP, *flags, **options)


def test_maros_entry_point_runs_the_example_and_it_learns():
    shutil.copytree(HOME / "examples", ".", dirs_exist_ok=True)
    call("python", "run.py", "cim.yml", "--seed", 0)
    with open("runs/cim_trpo/log/metrics_full.csv") as file:
        shortages = [float(row["shortage"]) for row in csv.DictReader(file)]
    assert len(shortages) == 30
    assert sum(shortages[-5:]) / 5 < 200_000
    assert len(os.listdir("runs/cim_trpo/checkpoints/30")) == 8


def test_through_serve_the_shortage_falls_below_a_hundredth():
    flags = "--config", HOME / "examples/cim.toml", "--copies", 2, "--out", "run"
    call(SURESTEP, "serve", "--launch", CLIENT, *flags)
    shortages = json.loads(evaluate("run", "--episodes", 2, "--json"))
    assert shortages["No action"] == [1_070_000] * 2
    assert all(650_000 < each < 850_000 for each in shortages["Random actions"])
    assert max(shortages["The policy"]) < 10_700


def test_each_port_is_an_agent_whose_return_is_the_shortage_and_the_run_resumes():
    launch = f"{CLIENT} --topology toy.5p_ssddd_l0.0 --duration 100"
    call(SURESTEP, "serve", "--launch", launch, "--algo", "vracer", "--steps", 200, "--out", "run")
    call(SURESTEP, "resume", "run", "--steps", 300)
    acting = "--launch", f"{launch} --play 7", "--policy", "run", "--episodes", 5, "--json"
    result = json.loads(call(SURESTEP, "serve", *acting))
    (shortage,) = set(result["reports"]["shortage"])
    assert result["returns"] == pytest.approx([-shortage / 100_000] * 5, abs=0.1)
    text = evaluate("run/agent.zip", "--seed", 7, "--episodes", 1)
    assert text.startswith("toy.5p_ssddd_l0.0, 100 ticks, seeds 7 to 7")
    assert f"{shortage:,.0f}" in text.splitlines()[-1]
    assert "other spaces" in evaluate("run", "--topology", "toy.4p_ssdd_l0.0", status=1)
    assert "Pass --topology" in evaluate(shutil.copy("run/agent.zip", "."), status=2)


def test_a_seed_decides_a_noisy_episode():
    flags = "--topology", "toy.4p_ssdd_l0.4", "--duration", 100, "--json"
    first, second = (json.loads(evaluate(*flags, "--episodes", 2, "--seed", x)) for x in (0, 1))
    assert first["No action"][0] != first["No action"][1] == second["No action"][0]


def test_an_unknown_topology_lists_the_known_ones():
    error = call("surestep-maro", "client", "--topology", "toy.4p_ssdd", status=2)
    assert all(x in error for x in ("Did you mean toy.4p_ssdd_l0", "global_trade.22p_l0.8"))


def test_a_wrong_python_is_named_as_the_cause():
    newer, source = ROOT / ".venv/bin/python", str(HOME / "src")
    for code, status in (
        (["-m", "surestep_maro", "client"], 2),
        (["-c", "from surestep_maro import TRPOParams"], 1),
    ):
        assert "needs Python 3.9" in call(newer, *code, status=status, PYTHONPATH=source)


def test_with_no_way_to_get_python_it_says_what_to_install():
    empty = os.getcwd()
    error = call(
        "/bin/sh",
        HOME / "make_environment.sh",
        "env",
        status=1,
        PATH=empty,
        PYENV_ROOT=empty,
        PYTHON39="",
    )
    assert all(word in error for word in ("Python 3.9", "micromamba"))


def test_the_distribution_ships_suresteps_own_files():
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", HOME)
    (wheel,), (source,) = Path("dist").glob("*.whl"), Path("dist").glob("*.tar.gz")
    for name in ("maths/trust_region.py", "serving/clients/surestep_client.py"):
        original = ROOT / "src/surestep" / name
        assert (HOME / "src/surestep_maro" / original.name).samefile(original)
        assert (
            zipfile.ZipFile(wheel).read(f"surestep_maro/{original.name}") == original.read_bytes()
        )
    with tarfile.open(source) as archive:
        assert not any(member.issym() for member in archive)
