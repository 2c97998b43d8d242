"""curve.png: the learning curve."""

import io
import warnings

import numpy as np

from surestep.agent import Agent
from surestep.envs.recipe import label_of
from surestep.storage.atomic import write_atomically
from surestep.storage.metrics import read_rows
from surestep.storage.run_folder import RunFolder
from surestep.training.loop import Observer

_KEYS = ("episode_return", "reward_per_step", "eval_return")


class Curve(Observer):
    def __init__(self, folder: RunFolder, agent: Agent) -> None:
        self._folder = folder
        name = label_of(agent.env_settings.env)
        self._title = f"{name}, {agent.algorithm.name.upper()}, seed {agent.seed}"

    def on_save(self) -> None:
        points: dict[str, list[tuple[int, float]]] = {key: [] for key in _KEYS}
        for row in read_rows(self._folder.metrics):
            for key in _KEYS:
                if row.get(key) is not None:
                    points[key].append((row["steps"], row[key]))
        if points["reward_per_step"]:
            write_atomically(self._folder.curve, _draw(points, self._title))


def _draw(points: dict[str, list[tuple[int, float]]], title: str) -> bytes:
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user
    from matplotlib.ticker import EngFormatter

    episodes_end = bool(points["episode_return"])
    steps, values = np.array(points["episode_return" if episodes_end else "reward_per_step"]).T
    figure = Figure(figsize=(8, 4.5), dpi=110)
    figure.subplots_adjust(left=0.13, right=0.97, top=0.92, bottom=0.2)
    axes = figure.subplots()
    axes.plot(
        steps, values, ".", color="C0", alpha=0.35, markersize=4, label="training, per update"
    )
    axes.plot(steps, _moving_average(values), color="C0", label="training, smoothed")
    if episodes_end and points["eval_return"]:
        axes.plot(*np.array(points["eval_return"]).T, "o-", color="C1", ms=4, label="evaluation")
    axes.set_title(title, parse_math=False, usetex=False)
    axes.set(xlabel="steps", ylabel="episode return" if episodes_end else "reward per step")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))  # keeps the labels within the margin
    figure.legend(loc="lower center", ncols=3, frameon=False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a title in a script that the font lacks
        figure.savefig(picture, format="png")
    return picture.getvalue()


def _moving_average(values: np.ndarray) -> np.ndarray:
    """Centred, over a twentieth of the points, and narrower at the ends."""
    index = np.arange(len(values))
    reach = np.minimum(max(1, len(values) // 40), np.minimum(index, index[::-1]))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)
