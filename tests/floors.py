"""Print a pip constraint for the lowest declared version of each dependency and extra.

The extra `onnx` needs a newer torch than the rest. So with the argument "base", it is left out.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version


def floors(skipped=()):
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())[
        "project"
    ]
    extras = project["optional-dependencies"]
    lines = project["dependencies"] + [
        x for name in extras.keys() - {"dev", *skipped} for x in extras[name]
    ]
    lowest = {}
    for requirement in map(Requirement, lines):
        for bound in (each for each in requirement.specifier if each.operator == ">="):
            version = Version(bound.version)
            lowest[requirement.name] = max(version, lowest.get(requirement.name, version))
    return lowest


if __name__ == "__main__":
    for name, version in sorted(floors(["onnx"] if sys.argv[1:] == ["base"] else []).items()):
        print(f"{name}=={version}")
