"""curve.png: the learning curve, and for a replay learner the state of ReF-ER."""

import io
import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from surestep.agent import Agent
from surestep.envs.recipe import label_of
from surestep.storage.atomic import write_atomically
from surestep.storage.metrics import read_rows
from surestep.storage.run_folder import RunFolder
from surestep.training.loop import Observer

_RETURNS = ("episode_return", "reward_per_step", "eval_return")
REFER_TITLES = {"beta": "beta", "far_fraction": "far fraction", "c_max": "c_max", "kl": "KL"}
Points = dict[str, list[tuple[int, float]]]


class Curve(Observer):
    def __init__(self, folder: RunFolder, agent: Agent) -> None:
        self._folder = folder
        name = label_of(agent.env_settings.env)
        self._title = f"{name}, {agent.algorithm.name.upper()}, seed {agent.seed}"
        self._tolerance = agent.replaying.settings.far_tolerance if agent.replaying else None

    def on_save(self) -> None:
        points: Points = defaultdict(list)
        for row in read_rows(self._folder.metrics):
            for key in (*_RETURNS, *REFER_TITLES):
                if row.get(key) is not None:
                    points[key].append((row["steps"], row[key]))
        if points["reward_per_step"]:
            write_atomically(self._folder.curve, _draw(points, self._title, self._tolerance))


def _draw(points: Points, title: str, far_tolerance: float | None) -> bytes:
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user
    from matplotlib.ticker import EngFormatter

    if far_tolerance is None:
        figure = Figure(figsize=(8, 4.5), dpi=110)
        figure.subplots_adjust(left=0.13, right=0.97, top=0.92, bottom=0.2)
        main = figure.subplots()
        main.set_xlabel("steps")
    else:
        figure = Figure(figsize=(8, 8), dpi=110)
        figure.subplots_adjust(0.13, 0.12, 0.97, 0.95, wspace=0.3, hspace=0.2)
        mosaic: Any = [["return"] * 2, ["beta", "far_fraction"], ["c_max", "kl"]]
        panels = figure.subplot_mosaic(mosaic, height_ratios=[2, 1, 1], sharex=True)
        main = panels["return"]
        main.tick_params(labelbottom=True)
        _draw_refer(panels, points, far_tolerance)
    _draw_returns(main, points)
    main.set_title(title, parse_math=False, usetex=False)
    for axes in figure.axes:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    figure.legend(loc="lower center", ncols=4, frameon=False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a title in a script that the font lacks
        figure.savefig(picture, format="png")
    return picture.getvalue()


def _draw_returns(axes: Any, points: Points) -> None:
    episodes_end = bool(points["episode_return"])
    steps, values = np.array(points["episode_return" if episodes_end else "reward_per_step"]).T
    axes.plot(steps, values, ".", color="C0", alpha=0.35, markersize=4, label="training, per row")
    axes.plot(steps, _moving_average(values), color="C0", label="training, smoothed")
    if episodes_end and points["eval_return"]:
        axes.plot(*np.array(points["eval_return"]).T, "o-", color="C1", ms=4, label="evaluation")
    axes.set_ylabel("episode return" if episodes_end else "reward per step")
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))  # keeps the labels within the margin


def _draw_refer(panels: dict[str, Any], points: Points, far_tolerance: float) -> None:
    for key, name in REFER_TITLES.items():
        marker = "." if len(points[key]) < 30 else ""
        panels[key].plot(*np.array(points[key]).reshape(-1, 2).T, color="C2", marker=marker)
        panels[key].set(ylabel=name, xlabel="steps" if key in ("c_max", "kl") else "")
        panels[key].ticklabel_format(axis="y", useOffset=False)
    if points["c_max"]:
        panels["far_fraction"].axhline(far_tolerance, color="grey", ls="--", label="far_tolerance")
    else:
        middle = {"ha": "center", "transform": panels["c_max"].transAxes}
        panels["c_max"].text(0.5, 0.5, "ReF-ER is off", **middle)
        panels["c_max"].set_yticks([])
    panels["beta"].set_ylim(0, 1.05)
    for key in ("far_fraction", "kl"):
        panels[key].set_ylim(bottom=0)


def _moving_average(values: np.ndarray) -> np.ndarray:
    """Centred, over a twentieth of the points, and narrower at the ends."""
    index = np.arange(len(values))
    reach = np.minimum(max(1, len(values) // 40), np.minimum(index, index[::-1]))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)
