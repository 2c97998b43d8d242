"""The learning curve, curve.png: the return, and below it panels such as the state of ReF-ER."""

import io
import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from surestep.config import RunConfig
from surestep.diagnostics.history import INFO, MOST_INFO_KEYS, Baselines, Histories, History
from surestep.diagnostics.metrics import METRICS
from surestep.envs.factory import label_of
from surestep.reporting import Observer
from surestep.reporting.charts import draw_baselines
from surestep.settings.limits import COST, limits_of
from surestep.settings.off_policy import ReFERSettings
from surestep.settings.soft import SAC
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import SHARED_POLICY, RunFolder, policy_of, read_rows
from surestep.util.formatting import as_text

_RETURNS = ("episode_return", "reward_per_step", "eval_return")
REFER_TITLES = {key: metric.panel for key, metric in METRICS.items() if metric.refer_only}
MOST_IN_LEGEND = 8
Points = dict[str, list[tuple[int, float]]]  # one policy's (steps, value) pairs, by metric


class Curve(Observer):
    """An observer that draws curve.png again from metrics.jsonl at each checkpoint."""

    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        self._folder, algorithm = folder, config.algorithm
        name = config.serving.label if config.serving else label_of(config.env.env)
        title = algorithm.name.upper().replace("SOFT-", "Soft ")
        self._title = f"{name}, {title}, seed {config.experiment.seed}"
        self._infos = [INFO + key for key in config.experiment.log_info[:MOST_INFO_KEYS]]
        self._infos += [COST + key for key in limits_of(algorithm)][:MOST_INFO_KEYS]
        self._baselines = History(Histories.settings_of(folder), {}).baselines
        self._far_tolerance = None  # None unless the algorithm uses ReF-ER
        is_plain_sac = isinstance(algorithm, SAC) and not algorithm.ratio_clip
        if isinstance(algorithm, ReFERSettings) and algorithm.learner is None and not is_plain_sac:
            self._far_tolerance = algorithm.far_tolerance

    def on_save(self) -> None:
        policies: dict[str, Points] = defaultdict(lambda: defaultdict(list))
        keys = [*_RETURNS, *(key for key, metric in METRICS.items() if metric.panel), *self._infos]
        names_policies = self._folder.policies.is_dir()
        for row in read_rows(self._folder.metrics):
            points = policies[policy_of(row, names_policies)]
            for key in keys:
                if row.get(key) is not None:
                    points[key].append((row["steps"], row[key]))
        if policies:
            picture = _draw(policies, self._title, self._far_tolerance, self._baselines)
            write_atomically(self._folder.curve, picture)


def _draw(
    policies: dict[str, Points], title: str, far_tolerance: float | None, baselines: Baselines
) -> bytes:
    """Return the curve as a PNG. `far_tolerance` is None unless the algorithm uses ReF-ER."""
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user
    from matplotlib.ticker import EngFormatter

    keys = _panel_keys(policies, has_refer=far_tolerance is not None)
    if not keys:
        figure = Figure(figsize=(8, 4.5), dpi=110)
        figure.subplots_adjust(left=0.13, right=0.97, top=0.92, bottom=0.2)
        main = figure.subplots()
        main.set_xlabel("steps")
    else:
        # There are two panels in a row. An odd one at the end takes the whole row.
        rows: Any = [(keys[first : first + 2] * 2)[:2] for first in range(0, len(keys), 2)]
        height = 4 + 2 * len(rows)  # in inches, like the margins
        figure = Figure(figsize=(8, height), dpi=110)
        figure.subplots_adjust(0.13, 0.96 / height, 0.97, 1 - 0.4 / height, wspace=0.3, hspace=0.2)
        ratios = [2] + [1] * len(rows)
        panels = figure.subplot_mosaic([["return"] * 2, *rows], height_ratios=ratios, sharex=True)
        main = panels["return"]
        main.tick_params(labelbottom=True)
        for key in keys:
            _draw_panel(panels[key], key, policies, is_lowest=key in rows[-1])
            draw_baselines(panels[key], [baselines], key)
        if far_tolerance is not None:
            _annotate_refer(panels, next(iter(policies.values())), far_tolerance)
    draw_baselines(main, [baselines], _draw_returns(main, policies))
    main.set_title(title, parse_math=False, usetex=False)
    for axes in figure.axes:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    lines = [line for axes in figure.axes for line in axes.lines if line.get_gid()]
    if len(lines) <= MOST_IN_LEGEND:
        names = [str(line.get_gid()) for line in lines]
        figure.legend(lines, names, loc="lower center", ncols=4, frameon=False)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a title in a script that the font lacks
        figure.savefig(image, format="png")
    return image.getvalue()


def _panel_keys(policies: dict[str, Points], has_refer: bool) -> list[str]:
    """Return the metrics that get a panel. ReF-ER's get theirs even before they are logged."""
    logged = dict.fromkeys(key for points in policies.values() for key in points)
    return [key for key in logged if key.startswith((INFO, COST))] + [
        key
        for key, metric in METRICS.items()
        if metric.panel and (has_refer if metric.refer_only else key in logged)
    ]


def _draw_returns(axes: Any, policies: dict[str, Points]) -> str:
    """Draw each policy's return, raw and smoothed, and its evaluations. Return the metric's key.

    A line's name in the legend is its gid, because matplotlib hides a label that starts with "_".
    """
    episodes_end = any(points["episode_return"] for points in policies.values())
    key, is_alone = (
        "episode_return" if episodes_end else "reward_per_step",
        [*policies] == [SHARED_POLICY],
    )
    for number, (policy, points) in enumerate(policies.items()):
        steps, values = np.array(points[key]).reshape(-1, 2).T
        names = (
            ("training, per row", "training, smoothed") if is_alone else ("", policy or "shared")
        )
        axes.plot(steps, values, ".", color=f"C{number}", alpha=0.35, ms=4, gid=names[0])
        axes.plot(steps, _moving_average(values), color=f"C{number}", gid=names[1])
        if episodes_end and points["eval_return"]:
            style = {"color": "C1" if is_alone else "black", "ms": 4, "gid": "evaluation"}
            axes.plot(*np.array(points["eval_return"]).T, "o-", **style)
    axes.set_ylabel("episode return" if episodes_end else "reward per step")
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))  # keeps the labels within the margin
    return key


def _draw_panel(axes: Any, key: str, policies: dict[str, Points], is_lowest: bool) -> None:
    """Draw one metric of every policy. Only the lowest panels name the x axis."""
    # A lone policy takes the third colour, since its returns and evaluations have the first two.
    for number, points in enumerate(policies.values(), 0 if len(policies) > 1 else 2):
        style = {"color": f"C{number}", "marker": "." if len(points[key]) < 30 else ""}
        axes.plot(*np.array(points[key]).reshape(-1, 2).T, **style)
    name = METRICS[key].panel if key in METRICS else as_text(key.removeprefix(INFO))[:24]
    axes.set_ylabel(name, parse_math=False, usetex=False)
    axes.set_xlabel("steps" if is_lowest else "")
    axes.ticklabel_format(axis="y", useOffset=False)


def _annotate_refer(panels: dict[str, Any], points: Points, far_tolerance: float) -> None:
    """Mark the far fraction's target, or say that ReF-ER is off, and set the panels' ranges."""
    if points["c_max"]:
        panels["far_fraction"].axhline(far_tolerance, color="grey", ls="--", gid="far_tolerance")
    else:
        middle = {"ha": "center", "transform": panels["c_max"].transAxes}
        panels["c_max"].text(0.5, 0.5, "ReF-ER is off", **middle)
        panels["c_max"].set_yticks([])
    panels["beta"].set_ylim(0, 1.05)
    for key in ("far_fraction", "kl"):
        panels[key].set_ylim(bottom=0)


def _moving_average(values: np.ndarray) -> np.ndarray:
    """Return a centred moving average over a twentieth of the points, narrower at the ends."""
    index = np.arange(len(values))
    reach = np.minimum(max(1, len(values) // 40), np.minimum(index, index[::-1]))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)
