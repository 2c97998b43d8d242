"""A saved policy's shortage, beside that of no action and of random actions."""

from __future__ import annotations

import random
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from maro.simulator import Env

from surestep_maro import scenario

Shortages = dict[str, list[int]]


class ServeFailed(Exception):
    pass


def scenario_of(run: str) -> tuple[str, int] | None:
    """The topology and duration that a run's first simulator logged last."""
    log = (Path(run) if Path(run).is_dir() else Path(run).parent) / "simulators/0/log.txt"
    text = log.read_text(errors="replace") if log.is_file() else ""
    found = re.findall(r"^topology (.+), duration (\d+)$", text, re.MULTILINE)
    return (found[-1][0], int(found[-1][1])) if found else None


def baselines(env: Env, seeds: Sequence[int]) -> Shortages:
    def at_random(seed: int) -> int:
        rng = random.Random(seed)
        return scenario.play(env, seed, lambda _: rng.randrange(scenario.CHOICES))

    return {
        "No action": [scenario.play(env, seed, lambda _: scenario.NO_ACTION) for seed in seeds],
        "Random actions": list(map(at_random, seeds)),
    }


def served(surestep: str, serve_flags: list[str], client_flags: list[str]) -> list[int]:
    """The shortages of a client, with surestep acting for it from its own Python."""
    if not shutil.which(surestep):
        raise ServeFailed(f"The command {surestep} was not found. Pass --surestep PATH.")
    client = shlex.join([sys.executable, "-m", "surestep_maro", "client", *client_flags])
    with tempfile.TemporaryDirectory() as folder:
        flags = "--launch", client, "--out", folder, "--on-env-error", "stop"
        if subprocess.call([surestep, "serve", *serve_flags, *flags]):
            raise ServeFailed("The policy could not be played. The reason is above.")
        log = Path(folder, "simulators/0/log.txt").read_text()
    return [int(each) for each in re.findall(r"^seed \d+: shortage (\d+)$", log, re.MULTILINE)]


def table(shortages: Shortages) -> str:
    idle = statistics.fmean(shortages["No action"])
    lines = [f"{'':16}{'Mean shortage':>15}{'Least':>12}{'Most':>12}{'Of no action':>14}"]
    for name, each in shortages.items():
        mean = statistics.fmean(each)
        share = f"{mean / idle:.2%}" if idle else "-"
        lines.append(f"{name:16}{mean:15,.0f}{min(each):12,}{max(each):12,}{share:>14}")
    return "\n".join(lines)
