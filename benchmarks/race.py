"""The race: how soon TRPO reaches a return in surestep, and in each peer at its fastest layout.

Run it by `make race`, on a machine that does nothing else. The programs take turns, and each has
the whole machine. Each result is added to race.jsonl at once, so it continues after a stop.
"""

import argparse
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.contests import TRPO_PEERS, peer_command
from benchmarks.measure import ROOT, measure, print_table
from benchmarks.scoreboard import Result, cpu_name, fingerprint, matching, read_results, run_missing
from surestep.reporting.charts import COLOURS, own_style
from surestep.util.formatting import figure

RESULTS, PICTURE = Path(__file__).with_name("race.jsonl"), ROOT / "docs" / "race.png"
STEPS, SEEDS, OURS = 400_000, 3, "surestep"
PROGRAMS = OURS, *TRPO_PEERS
TASKS = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"
GOALS = 1000, 2000, 3000


class Entry(NamedTuple):
    task: str
    program: str
    seed: int

    def key(self, steps: int) -> Result:
        settings = fingerprint(self.task, None) if self.program == OURS else self.program
        return self._asdict() | {"steps": steps, "settings": settings}

    def run(self, steps: int, peers: Path) -> Result:
        command = [sys.executable, "-m", "benchmarks.race_run", self.task]
        if self.program != OURS:
            command = peer_command(peers, self.program, self.task)
        flags = "--steps", steps, "--seed", self.seed, "--started", time.time()
        curve = json.loads(measure(*command, *flags).lines[-1])["curve"]
        layout = {} if self.program == OURS else json.loads(command[-1])
        return {"return": curve[-1][2], "cpu": cpu_name(), "layout": layout, "curve": curve}


def first_seconds(goal: float, run: Result) -> float:
    """Return when the run first reached the goal, or infinity."""
    return next((seconds for _, seconds, mean in run["curve"] if mean >= goal), math.inf)


def rows_of(task: str, runs: dict[str, list[Result]]) -> list[list[str]]:
    """Return a row for each goal, with each seed's time, and the ratio of the median times."""
    rows = []
    for goal in GOALS:
        times = {name: [first_seconds(goal, run) for run in runs[name]] for name in PROGRAMS}
        cells = ["; ".join(f"{x:.0f}".replace("inf", "never") for x in y) for y in times.values()]
        ours, *theirs = map(statistics.median, times.values())
        ratio = min(theirs) / ours
        rows.append([task, figure(goal), *cells, f"{ratio:.1f}x" if 0 < ratio < math.inf else ""])
    return rows


def draw(task: str, runs: dict[str, list[Result]], path: Path) -> None:
    """Draw return against steps and against wall time: each seed, and their mean in bold."""
    import numpy as np
    from matplotlib.figure import Figure

    with own_style():
        whole = Figure((8.4, 3.3), layout="constrained")
        panels = whole.subplots(1, 2, sharey=True)
        for (name, own), colour in zip(runs.items(), COLOURS, strict=False):
            curves = np.array([run["curve"] for run in own]) / (1000, 1, 1)  # [seeds, points, 3]
            for column, axes in enumerate(panels):
                axes.plot(*curves.T[[column, 2]], color=colour, linewidth=0.7, alpha=0.35)
                axes.plot(*curves.mean(0).T[[column, 2]], color=colour, linewidth=2.2, label=name)
        panels[0].set(xlabel="Environment steps, in thousands", ylabel="Return", xlim=0)
        panels[1].set(xlabel="Seconds of wall time, on two cores", xlim=0)
        lines = panels[0].get_legend_handles_labels()
        whole.legend(*lines, frameon=False, loc="outside lower center", ncols=len(runs))
        whole.suptitle(f"TRPO on {task}: {len(runs[OURS])} seeds and their mean")
        whole.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS[:1])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--picture", type=Path, default=PICTURE, help="of the first task")
    parser.set_defaults(jobs=1)
    args = parser.parse_args()
    rows = []
    for task in args.tasks:
        wanted = [Entry(task, name, seed) for seed in range(SEEDS) for name in PROGRAMS]
        run_missing(wanted, args, cpu=cpu_name())  # times from two processors make no ratio
        stored, runs = read_results(args.results), {name: [] for name in PROGRAMS}
        for entry in wanted:
            runs[entry.program] += matching(stored, entry.key(args.steps) | {"cpu": cpu_name()})
        rows += rows_of(task, runs)
        if task == args.tasks[0]:
            draw(task, runs, args.picture)
    print_table(["Task", "Return", *PROGRAMS, "Sooner than the faster peer"], rows)


if __name__ == "__main__":
    main()
