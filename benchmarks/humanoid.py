"""DDPG on Humanoid with the ReF-ER author's settings, with the rules on and off.

It trains both runs into a folder, or continues them, and draws docs/humanoid.png.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import surestep as ss
from benchmarks.measure import ROOT, print_table
from surestep.reporting.curve import REFER_TITLES
from surestep.storage.run_folder import read_rows

RUNS = {"on": {}, "off": {"ratio_clip": 0}}
PANELS = {"episode_return": "episode return", **REFER_TITLES}
SMOOTHING = np.full(20, 1 / 20)


def train(folder: Path, name: str) -> list[dict]:
    config = ROOT / "examples/smarties/ddpg-humanoid.json"
    run = {"steps": "1M", "workers": 1, "out": folder / name, "resume": True}
    ss.train("Humanoid-v5", config=config, **run, **RUNS[name])
    return list(read_rows(folder / name / "metrics.jsonl"))


def column(rows: list[dict], key: str) -> np.ndarray:
    return np.array([(row["steps"], row[key]) for row in rows if row[key] is not None]).T


def draw(runs: dict[str, list[dict]]) -> None:
    figure = Figure(figsize=(9, 5.5), dpi=100, layout="constrained")
    layout = [["episode_return", "beta"], ["far_fraction", "kl"]]
    for key, axes in figure.subplot_mosaic(layout, sharex=True).items():
        for name, rows in runs.items():
            steps, values = column(rows, key)
            if key == "episode_return":
                steps, values = (np.convolve(x, SMOOTHING, "valid") for x in (steps, values))
            axes.plot(steps, values, label=f"ReF-ER {name}" if key == "beta" else None)
        axes.set(ylabel=PANELS[key], yscale="log" if key == "kl" else "linear")
        axes.set_ylim(bottom=1e-3 if key == "kl" else None)
        axes.set_xlabel("steps" if key in layout[1] else "")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/humanoid.png")


def summary(name: str, rows: list[dict]) -> list[str]:
    returns, late = column(rows, "episode_return")[1], rows[len(rows) // 2 :]
    far, beta, kl = (column(late, key)[1] for key in ("far_fraction", "beta", "kl"))
    ends = f"{returns[0]:,.0f}", f"{returns[-50:].mean():,.0f}"
    return [
        name,
        *ends,
        f"{far.min():.3f} to {far.max():.3f}",
        f"{beta.mean():.2f}",
        f"{kl.mean():.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with ProcessPoolExecutor(2) as pool:
        runs = dict(zip(RUNS, pool.map(train, [folder] * 2, RUNS), strict=True))
    draw(runs)
    header = [
        "ReF-ER",
        "Return in the warm-up",
        "In the last 50k steps",
        "Far fraction",
        "Beta",
        "KL",
    ]
    print_table(header, [summary(*each) for each in runs.items()])


if __name__ == "__main__":
    main()
