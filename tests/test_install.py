"""The package as users get it: outside the checkout, with the base dependencies alone."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT


def call(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def succeed(*command):
    result = call(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def link_base_dependencies(name, site, extras=()):
    """Offer what `name` requires with these extras, and nothing else, with no download."""
    for requirement in map(Requirement, metadata.requires(name) or ()):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        installed = metadata.distribution(requirement.name)
        tops = {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
        if new := [top for top in tops if not (site / top).exists()]:
            for top in new:
                (site / top).symlink_to(installed.locate_file(top))
            link_base_dependencies(requirement.name, site, requirement.extras)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_base_install_trains_and_names_the_extra_for_mujoco(source, tmp_path):
    project, prefix = tmp_path / "project", tmp_path / "venv"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--no-isolation", project)
    else:
        git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add"]):
            succeed(*git, *step)
        build = "wheel", "--no-build-isolation", "--no-deps", "-w", project / "dist"
        succeed(sys.executable, "-m", "pip", *build, f"git+{project.as_uri()}")

    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    link_base_dependencies("surestep", site)
    pip = sys.executable, "-m", "pip", "--python", prefix / "bin" / "python"
    succeed(*pip, "install", "--no-index", *(project / "dist").glob("*.whl"))
    shutil.rmtree(project)

    surestep = prefix / "bin" / "surestep"
    assert (site / "surestep" / "py.typed").exists()
    assert "Trained 4,096 steps" in succeed(surestep, "train", "CartPole-v1", "--steps", 4096)
    refused = call(surestep, "train", "Hopper-v5")
    message = 'surestep: Hopper-v5 needs the mujoco extra: pip install "surestep[mujoco]"\n'
    assert (refused.returncode, refused.stderr) == (2, message)
    refused = call(surestep, "train", "ALE/Pong-v5")
    assert refused.stderr == message.replace("Hopper", "ALE/Pong").replace("mujoco", "atari")
    for command in ("train", "sweep"):
        refused = call(surestep, command, "CartPole-v1", "--ray", "local")
        assert refused.stderr.endswith('--ray needs the ray extra: pip install "surestep[ray]"\n')
