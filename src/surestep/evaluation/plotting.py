"""The picture of evaluated episodes: observations, actions, rewards and `info` values over time."""

import io
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from surestep.data.trajectory import Trajectory, arrays_of
from surestep.envs.info_totals import split
from surestep.errors import InputError
from surestep.evaluation.results import Evaluation
from surestep.reporting.charts import COLOURS, own_style
from surestep.storage.atomic import write_atomically
from surestep.util.formatting import as_text, figure

FORMATS = ".png", ".svg", ".pdf"
MOST_PANELS = {"observation": 16, "action": 8, "info": 8}
MOST_EPISODES, MOST_NUMBERS = 10, 4096  # a part with more numbers is an image
PANEL_WIDTH, PANEL_HEIGHT = 3.4, 1.9  # in inches
Lines = dict[str, np.ndarray]  # one episode's values over time, by the title of their panel


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"A plot's name must end in {', '.join(FORMATS)}; got {path}.")


def plot(result: Evaluation, label: str, path: Path) -> None:
    """Draw a policy and its baselines on the same axes, with each one's first episode in bold."""
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user
    from matplotlib.lines import Line2D

    results = [result, *result.baselines.values()]
    episodes = [list(map(_lines_of, x.trajectories[:MOST_EPISODES])) for x in results]
    titles, omissions = _panels(episodes, [f"info {split(entry)[0]}" for entry in result.infos])
    columns = min(len(titles), 3 if len(titles) <= 12 else 4)
    rows = math.ceil(len(titles) / columns)
    with own_style():
        drawing = Figure((PANEL_WIDTH * columns, PANEL_HEIGHT * rows + 1.1), layout="constrained")
        for index, title in enumerate(titles):
            axes = drawing.add_subplot(rows, columns, index + 1)
            _draw_panel(axes, title, episodes)
            axes.set_xlabel("step" if index >= len(titles) - columns else "")
        count = len(episodes[0])
        shown = f"{count} episodes of each policy, with the first in bold" if count > 1 else ""
        heading = f"{as_text(label)[:60]}: {shown or 'one episode'}"
        drawing.suptitle("\n".join([heading, *omissions]), fontsize=10)
        names = [f"{as_text(x.name)[:40]}: return {figure(x.mean)}" for x in results]
        keys = [Line2D([], [], color=_colour(number)) for number in range(len(results))]
        drawing.legend(keys, names, loc="outside lower center", ncols=columns, frameon=False)
        image = io.BytesIO()
        drawing.savefig(image, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, image.getvalue())


def _lines_of(trajectory: Trajectory) -> Lines:
    lines = dict(_numbered("observation", trajectory.observations))
    lines |= _numbered("action", trajectory.actions)
    lines |= {"reward": np.asarray(trajectory.rewards)}
    return lines | {f"info {key}": values for key, values in trajectory.infos.items()}


def _numbered(kind: str, nested: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each number of an observation or an action, over time. An image gives its mean."""
    for name, array in arrays_of(nested).items():
        title, columns = f"{kind} {name}".strip(), array.reshape(len(array), -1).T
        if len(columns) > MOST_NUMBERS or (array.dtype == np.uint8 and array.ndim > 2):
            yield f"{title} (mean)", columns.mean(0)
        elif len(columns) == 1:
            yield title, columns[0]
        else:
            yield from ((f"{title}[{index}]", each) for index, each in enumerate(columns))


def _panels(episodes: list[list[Lines]], wanted: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the titles to draw, and sentences on those that there is no room for.

    The `wanted` ones come before others of their kind, and constants come last.
    """
    every = [lines for policy in episodes for lines in policy]
    titles, omissions = list(dict.fromkeys(title for lines in every for title in lines)), []

    def rank(title: str) -> tuple[bool, bool]:
        values = np.concatenate([lines[title] for lines in every if title in lines])
        return title not in wanted, len(np.unique(values[~np.isnan(values)])) < 2

    for kind, most in MOST_PANELS.items():
        own = [title for title in titles if title.startswith(kind)]
        if left_out := set(sorted(own, key=rank)[most:]):
            titles = [title for title in titles if title not in left_out]
            omissions.append(f"The first {most} {kind} values that vary are shown, of {len(own)}.")
    return titles, omissions


def _draw_panel(axes: Any, title: str, episodes: list[list[Lines]]) -> None:
    for number, policy in enumerate(episodes):
        for index, values in enumerate(lines.get(title, ()) for lines in policy):
            axes.plot(
                np.asarray(values, float),
                color=_colour(number),
                linewidth=0.7 if index else 1.5,
                alpha=0.2 if index else 1,
                zorder=2 + (not index) - number / len(episodes),
                marker="." if len(values) < 2 else "",
                drawstyle="steps-post" if title.startswith("action") else "default",
            )
    axes.set_title(as_text(title)[:40], fontsize=10)
    axes.ticklabel_format(axis="y", scilimits=(-4, 5), useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]
