"""The charts of a report, drawn on matplotlib's axes for the page and the picture alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from surestep.diagnostics.history import training_measure_for
from surestep.reporting.comparison import Contest, Group, estimate, on_one_grid
from surestep.storage.metrics import ACTIVITIES

# Paul Tol's "muted" scheme, which colour-blind readers can tell apart.
COLOURS = "#332288 #CC6677 #117733 #DDAA33 #44AA99 #AA4499 #88CCEE #882255 #999933".split()  # noqa: SIM905
SHADES = dict(zip(ACTIVITIES, ("#4477AA", "#EE7733", "#228833", "#BBBBBB"), strict=True))
MEASURES = {
    "episode_return": "Return",
    "reward_per_step": "Reward per step",
    "eval_return": "Evaluation return",
}
# The title, and what a healthy run shows.
_GAUGES = {
    "beta": ("Beta", "Rises from 0, then wanders between about 0.1 and 1."),
    "far_fraction": ("Far fraction", "Stays near its target (dashed), or below once solved."),
    "c_max": ("c_max", "Falls slowly."),
    "action_std": ("Std of actions", "In half-ranges. Falls as the return rises, not before."),
    "certainty": ("Certainty", "Of the likeliest option. Rises with the return, not before."),
    "explained_variance": ("Explained variance", "By the critic. Well above 0 until solved."),
}
_RANGES = {"beta": (0, 1.03), "certainty": (0, 1.03), "explained_variance": (-0.5, 1.03)}


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    draw: Callable[[Any], None]


def drawn_groups(contest: Contest) -> list[Group]:
    """The best, as far as there are colours."""
    return contest.groups[: len(COLOURS)]


def charts_of(contest: Contest) -> list[Chart]:
    groups = drawn_groups(contest)
    histories = [history for group in groups for history in group.histories]

    def some_have(key: str, *, and_not: str = "") -> bool:
        return any(x.has(key) and not (and_not and x.has(and_not)) for x in histories)

    key, is_pooled = training_measure_for(histories), len(histories) > len(groups)
    pooled = "Interquartile mean of the seeds, with a 95% bootstrap interval." * is_pooled
    charts = [
        Chart(f"{MEASURES[y]} by {name}", pooled, partial(_returns, groups, x, y))
        for y, x, name in (
            (key, "steps", "steps"),
            (key, "seconds", "wall time"),
            ("eval_return", "steps", "steps"),
        )
        if some_have(y)
    ]
    if some_have("max_kl"):
        note = "The largest measured KL. Under TRPO it is never above the limit (dashed)."
        charts.append(Chart("KL against its limit", note, partial(_kl_and_limit, groups)))
    if some_have("kl", and_not="max_kl"):
        unlimited = [group if not group.histories[0].has("max_kl") else None for group in groups]
        note = "From the policy that acted. Under ReF-ER it levels off."
        charts.append(Chart("KL", note, partial(_gauge, unlimited, "kl")))
    charts += [
        Chart(*words, partial(_gauge, groups, name))
        for name, words in _GAUGES.items()
        if some_have(name)
    ]
    if any(history.spent for history in histories):
        note = "Mean per run, as of its last checkpoint."
        charts.append(Chart("Where the time went", note, partial(_time_spent, groups)))
    return charts


def _returns(groups: list[Group], x: str, y: str, axes: Any) -> None:
    longest = max(np.nanmax(each[x], initial=0) for group in groups for each in group.histories)
    unit, name = _time_unit(longest) if x == "seconds" else (1, x)
    for group, colour in zip(groups, COLOURS, strict=False):
        grid, seeds = on_one_grid([(each[x] / unit, each[y]) for each in group.histories])
        mean, low, high = np.reshape([estimate(row) for row in seeds], (-1, 3)).T
        axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
        _line(axes, grid, mean, colour)
    _dress(axes, name)


def _kl_and_limit(groups: list[Group], axes: Any) -> None:
    for group, colour in zip(groups, COLOURS, strict=False):
        limited = [each for each in group.histories if each.has("max_kl")]
        for key, style in (("kl", "-"), ("max_kl", "--")) if limited else ():
            grid, seeds = on_one_grid([(x["steps"], x[key]) for x in limited], largest=True)
            _line(axes, grid, np.fmax.reduce(seeds, 1, initial=np.nan), colour, style)
    axes.set_ylim(bottom=0)
    _dress(axes, "steps")


def _gauge(groups: Any, key: str, axes: Any) -> None:
    for group, colour in zip(groups, COLOURS, strict=False):
        grid, seeds = on_one_grid([(x["steps"], x[key]) for x in group.histories] if group else [])
        _line(axes, grid, [estimate(row, with_interval=False).mean for row in seeds], colour)
        if key == "far_fraction" and len(grid) and group.histories[0].has("c_max"):
            axes.axhline(group.histories[0].setting("far_tolerance"), color="grey", ls="--")
    axes.set_ylim(*_RANGES.get(key, (0, None)))
    _dress(axes, "steps")


def _time_spent(groups: list[Group], axes: Any) -> None:
    spent = np.array(
        [
            np.mean([[x.spent.get(name, 0) for name in ACTIVITIES] for x in group.histories], 0)
            for group in groups
        ]
    )
    unit, name = _time_unit(spent.sum(1).max())
    ranks, ends = np.arange(1, len(groups) + 1), spent.cumsum(1) / unit
    for activity, widths, end in zip(ACTIVITIES, spent.T / unit, ends.T, strict=True):
        if widths.any():
            axes.barh(ranks, widths, 0.6, end - widths, color=SHADES[activity], label=activity)
    axes.set_yticks(ranks, [f"#{rank}" for rank in ranks])
    axes.set_ylim(max(len(groups), 2) + 0.5, 0.5)
    options = {"frameon": False, "handlelength": 0.8, "columnspacing": 0.8, "handletextpad": 0.3}
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 0.96), ncols=4, **options)
    axes.set_xlabel(name)
    axes.spines[["top", "right"]].set_visible(False)


def _time_unit(seconds: float) -> tuple[int, str]:
    return (
        (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 300 else (1, "seconds")
    )


def _line(axes: Any, x: np.ndarray, y: Any, colour: str, style: str = "-") -> None:
    marker = "." if len(x) < 15 else ""
    axes.plot(x, y, color=colour, linestyle=style, marker=marker, linewidth=1.3)


def _dress(axes: Any, x_name: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_xlim(left=0)
    axes.set_xlabel(x_name)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if x_name == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.ticklabel_format(axis="y", scilimits=(-4, 5), useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
