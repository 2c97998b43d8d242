"""The charts of a report. Each draws on matplotlib axes, for the HTML page and the PNG alike."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from surestep.diagnostics.history import INFO, Baselines, training_measure_for
from surestep.diagnostics.metrics import METRICS
from surestep.reporting.comparison import Comparison, SeedGroup, align_curves, estimate
from surestep.storage.run_folder import ACTIVITIES
from surestep.util.formatting import as_text

# Paul Tol's "muted" scheme, which colour-blind readers can tell apart.
COLOURS = "#332288 #CC6677 #117733 #DDAA33 #44AA99 #AA4499 #88CCEE #882255 #999933".split()  # noqa: SIM905
ACTIVITY_COLOURS = dict(zip(ACTIVITIES, ("#4477AA", "#EE7733", "#228833", "#BBBBBB"), strict=True))
MEASURES = {key: metric.title for key, metric in METRICS.items() if metric.title}
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 10}


@dataclass(frozen=True)
class Chart:
    """A chart's title, its caption, and the function that draws it on given axes."""

    title: str
    note: str
    draw: Callable[[Any], None]


def charts_of(comparison: Comparison) -> list[Chart]:
    """Return the charts for which the compared runs have data, in the report's order."""
    groups = drawn_groups(comparison)
    histories = [history for group in groups for history in group.histories]
    logged = {key for key in METRICS if any(history.has(key) for history in histories)}

    measure, is_pooled = training_measure_for(histories), len(histories) > len(groups)
    note = "Interquartile mean of the seeds, with a 95% bootstrap interval." if is_pooled else ""
    charts = [
        Chart(f"{METRICS[y].title} by {x_name}", note, partial(_draw_returns, groups, x, y))
        for y, x, x_name in (
            (measure, "steps", "steps"),
            (measure, "seconds", "wall time"),
            ("eval_return", "steps", "steps"),
        )
        if y in logged
    ]
    for key in dict.fromkeys(key for history in histories for key in history.info_keys):
        title = f"{key.removeprefix(INFO)} by steps"
        note = "From info." if key.startswith(INFO) else "The sum over an episode, and its limit."
        charts.append(Chart(title, note, partial(_draw_returns, groups, "steps", key)))
    if "max_kl" in logged:
        note = "The largest measured KL. Under TRPO it is never above the limit (dashed)."
        charts.append(Chart("KL against its limit", note, partial(_draw_kl_and_limit, groups)))
    if any(history.has("kl") and not history.has("max_kl") for history in histories):
        unlimited = [group if not group.histories[0].has("max_kl") else None for group in groups]
        note = "From the policy that acted. Under ReF-ER it levels off."
        charts.append(Chart(METRICS["kl"].title, note, partial(_draw_metric, unlimited, "kl")))
    charts += [
        Chart(metric.title, metric.chart, partial(_draw_metric, groups, key))
        for key, metric in METRICS.items()
        if metric.chart and key in logged
    ]
    if any(history.spent for history in histories):
        note = "Mean per run, as of its last checkpoint."
        charts.append(Chart("Where the time went", note, partial(_draw_time_spent, groups)))
    return charts


def drawn_groups(comparison: Comparison) -> list[SeedGroup]:
    """Return the best groups, as many as there are colours."""
    return comparison.groups[: len(COLOURS)]


def _draw_returns(groups: list[SeedGroup], x_key: str, y_key: str, axes: Any) -> None:
    """Draw each group's interquartile mean of a return, with its interval as a band."""
    longest = max(np.nanmax(run[x_key], initial=0) for group in groups for run in group.histories)
    unit, x_label = _time_unit(longest) if x_key == "seconds" else (1, x_key)
    for group, colour in zip(groups, COLOURS, strict=False):
        x, seeds = align_curves([(run[x_key] / unit, run[y_key]) for run in group.histories])
        mean, low, high = np.reshape([estimate(row) for row in seeds], (-1, 3)).T
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        _draw_line(axes, x, mean, colour)
    histories = (history for group in groups for history in group.histories)
    draw_baselines(axes, [history.baselines for history in histories], y_key)
    _style_axes(axes, x_label)


def draw_baselines(axes: Any, of_runs: list[Baselines], key: str) -> None:
    """Draw a dashed line with its name for each baseline's value of a metric, as the runs' mean."""
    key = "episode_return" if key == "eval_return" else key
    for name in dict.fromkeys(name for baselines in of_runs for name in baselines):
        if values := [x[name][key] for x in of_runs if key in x.get(name, ())]:
            axes.axhline(level := np.mean(values), color="#555555", ls="--", lw=1)
            place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
            style = {"ha": "right", "color": "#555555", "parse_math": False, "usetex": False}
            axes.annotate(as_text(name)[:30], (1, level), (-2, 3), **place, **style)


@contextmanager
def own_style() -> Iterator[None]:
    """Draw in surestep's own matplotlib style, whatever style the user has set."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        yield


def _draw_kl_and_limit(groups: list[SeedGroup], axes: Any) -> None:
    """Draw the largest KL of each group's seeds, and their KL limit as a dashed line."""
    for group, colour in zip(groups, COLOURS, strict=False):
        if limited := [run for run in group.histories if run.has("max_kl")]:
            for key, style in (("kl", "-"), ("max_kl", "--")):
                x, seeds = align_curves([(run["steps"], run[key]) for run in limited], largest=True)
                _draw_line(axes, x, np.fmax.reduce(seeds, 1, initial=np.nan), colour, style)
    axes.set_ylim(bottom=0)
    _style_axes(axes, "steps")


def _draw_metric(groups: Sequence[SeedGroup | None], key: str, axes: Any) -> None:
    """Draw each group's interquartile mean of a metric. None skips a group and its colour."""
    for group, colour in zip(groups, COLOURS, strict=False):
        runs = group.histories if group else []
        x, seeds = align_curves([(run["steps"], run[key]) for run in runs])
        _draw_line(axes, x, [estimate(row, with_interval=False).mean for row in seeds], colour)
        if key == "far_fraction" and len(x) and runs[0].has("c_max"):
            axes.axhline(runs[0].setting("far_tolerance"), color="grey", ls="--")
    axes.set_ylim(*METRICS[key].limits)
    _style_axes(axes, "steps")


def _draw_time_spent(groups: list[SeedGroup], axes: Any) -> None:
    """Draw a bar for each group, with its mean time in each activity."""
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
            axes.barh(
                ranks, widths, 0.6, end - widths, color=ACTIVITY_COLOURS[activity], label=activity
            )
    axes.set_yticks(ranks, [f"#{rank}" for rank in ranks])
    axes.set_ylim(max(len(groups), 2) + 0.5, 0.5)
    options = {"frameon": False, "handlelength": 0.8, "columnspacing": 0.8, "handletextpad": 0.3}
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 0.96), ncols=4, **options)
    axes.set_xlabel(name)
    axes.spines[["top", "right"]].set_visible(False)


def _time_unit(seconds: float) -> tuple[int, str]:
    """Return the seconds in a unit that suits this duration, and the unit's name."""
    if seconds > 7200:
        return 3600, "hours"
    return (60, "minutes") if seconds > 300 else (1, "seconds")


def _draw_line(axes: Any, x: np.ndarray, y: Any, colour: str, style: str = "-") -> None:
    """Draw a line, with markers if it has few points."""
    marker = "." if len(x) < 15 else ""
    axes.plot(x, y, color=colour, linestyle=style, marker=marker, linewidth=1.3)


def _style_axes(axes: Any, x_label: str) -> None:
    """Give the axes the ticks, labels and grid lines that all line charts share."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_xlim(left=0)
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if x_label == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.ticklabel_format(axis="y", scilimits=(-4, 5), useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
