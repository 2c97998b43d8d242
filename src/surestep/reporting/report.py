"""The public functions `report` and `diagnose`, and the rendering of a report as HTML or PNG.

matplotlib and Jinja are slow to import, so only the functions that need them import them.
"""

import io
import math
import os
import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from surestep import __version__
from surestep.diagnostics import rules
from surestep.diagnostics.history import Histories
from surestep.errors import InputError, as_path
from surestep.reporting.charts import COLOURS, MEASURES, Chart, charts_of, drawn_groups, own_style
from surestep.reporting.comparison import Comparison, PolicyRun, compare, run_folders
from surestep.reporting.notebook import ReportPath
from surestep.reporting.trackers import TensorBoardWriter, require_tracker
from surestep.storage.atomic import write_atomically
from surestep.storage.sweep_state import sweeps_of
from surestep.util.formatting import clock, figure

AnyPath = str | os.PathLike[str]
WIDTH, HEIGHT = 4.2, 2.7  # of a chart, in inches: narrow enough for a phone to show readable text
PNG_COLUMNS = 3


def report(
    runs: AnyPath | Iterable[AnyPath], out: AnyPath | None = None, *, tensorboard: bool = False
) -> Path:
    """Write a report that ranks runs, and shows their curves and diagnoses.

    Runs that differ only in their seed are pooled. A run may still be in progress.

    Args:
        runs: One or more run folders. Any other folder stands for all the runs within it.
        out: The file to write: an HTML page, or the charts alone if the name ends in .png. The
            default is report.html, in `runs` if that is one folder, and else in the working folder.
        tensorboard: Whether to also write each run's metrics to its tensorboard/ folder.

    Returns:
        The path of the report. In a notebook, it shows the report below the cell.
    """
    is_many = isinstance(runs, Iterable) and not isinstance(runs, str)
    paths = [as_path(run, "A run") for run in (runs if is_many else [runs])]  # type: ignore[union-attr]
    folders = run_folders(paths)
    default_folder = paths[0] if len(paths) == 1 else Path()
    path = default_folder / "report.html" if out is None else as_path(out, "out")
    if path.suffix.lower() not in (".html", ".htm", ".png"):
        raise InputError(f"A report's name must end in .html or .png; got {path}.")
    if tensorboard:
        require_tracker(TensorBoardWriter.name)
    sweeps = sweeps_of(folders)
    states = {run: state for sweep in sweeps for run, state in sweep.states().items()}
    comparisons = compare(folders, states)
    failures = [failure for sweep in sweeps for failure in sweep.failures()]
    is_png = path.suffix.lower() == ".png"
    write_atomically(path, _as_png(comparisons) if is_png else _as_html(comparisons, failures))
    for folder in folders:
        # A run that was started with tensorboard writes its own events.
        if tensorboard and not Histories.settings_of(folder).get("tensorboard"):
            TensorBoardWriter(folder).close()
    return ReportPath(path)


def diagnose(run: AnyPath) -> list[rules.Diagnosis]:
    """Find the faults that a run's metrics show, such as constant rewards or a collapsed return.

    Args:
        run: A run folder. Any other folder stands for all the runs within it.

    Returns:
        A diagnosis for each fault, with its evidence and advice. The list is empty if no rule
        finds a fault.
    """
    histories = [x for folder in run_folders([run]) for x in Histories.read(folder).values()]
    return [found for history in histories for found in rules.diagnose(history)]


def _as_html(comparisons: list[Comparison], failures: list[str]) -> bytes:
    """Return the report as one HTML page, which needs no script and no other file."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "figure": _figure_or_dash,
        "clock": _clock_or_dash,
        "svg": _as_svg,
        "with_flags": _with_flags_as_code,
    }
    template = environment.from_string((resources.files(__package__) / "page.html").read_text())
    with own_style():
        page = template.render(
            comparisons=comparisons,
            failures=failures,
            charts_of=charts_of,
            by_rule=_diagnoses_by_rule,
            colours=COLOURS,
            measures=MEASURES,
            version=__version__,
        )
    return page.encode(errors="replace")


def _as_png(comparisons: list[Comparison]) -> bytes:
    """Return the report's charts as one image, with a section for each environment."""
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user
    from matplotlib.lines import Line2D

    all_charts = [charts_of(comparison) for comparison in comparisons]
    all_rows = [max(1, math.ceil(len(charts) / PNG_COLUMNS)) for charts in all_charts]
    heights = [
        HEIGHT * rows + 0.5 + 0.22 * len(drawn_groups(comparison))
        for rows, comparison in zip(all_rows, comparisons, strict=True)
    ]
    with own_style():
        whole = Figure((WIDTH * PNG_COLUMNS, sum(heights)), layout="constrained")
        parts = whole.subfigures(len(comparisons), squeeze=False, height_ratios=heights)[:, 0]
        sections = zip(parts, comparisons, all_charts, all_rows, strict=True)
        for part, comparison, charts, rows in sections:
            part.suptitle(comparison.env[:100], fontweight="bold")
            for index, chart in enumerate(charts, 1):
                chart.draw(axes := part.add_subplot(rows, PNG_COLUMNS, index))
                axes.set_title(chart.title, pad=16 if axes.get_legend() else 6)
            names = [
                f"#{rank} {group.name[:100]}: {_figure_or_dash(group.score.mean)}"
                for rank, group in enumerate(drawn_groups(comparison), 1)
            ]
            lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(names)]]
            part.legend(lines, names, loc="outside lower center", frameon=False)
        image = io.BytesIO()
        whole.savefig(image, format="png", dpi=100)
    return image.getvalue()


def _as_svg(chart: Chart) -> str:
    """Return a chart as inline SVG. matplotlib escapes the text in it."""
    from matplotlib.figure import Figure

    drawing, text = Figure((WIDTH, HEIGHT)), io.StringIO()
    drawing.subplots_adjust(left=0.16, right=0.95, bottom=0.17, top=0.91)
    chart.draw(drawing.subplots())
    drawing.savefig(text, format="svg")
    body = text.getvalue().partition("</metadata>")[2].replace("xlink:href", "href")
    body = re.sub(r' id="\w+_\d+"', "", body)  # the ids would repeat from chart to chart
    return f'<svg viewBox="0 0 {WIDTH * 72:g} {HEIGHT * 72:g}" role="img">{body}'


def _diagnoses_by_rule(
    comparison: Comparison,
) -> dict[str, list[tuple[PolicyRun, rules.Diagnosis]]]:
    """Return every diagnosis with its run, under the title of its rule."""
    found: dict[str, list[tuple[PolicyRun, rules.Diagnosis]]] = {}
    for seed in comparison.seeds:
        for diagnosis in seed.diagnoses:
            found.setdefault(diagnosis.title, []).append((seed, diagnosis))
    return found


def _with_flags_as_code(advice: str) -> str:
    """Return the advice as escaped HTML, with each --flag in a <code> element."""
    from markupsafe import Markup, escape

    return Markup(re.sub(r"--[\w-]+", r"<code>\g<0></code>", escape(advice)))


def _figure_or_dash(value: float) -> str:
    return "-" if math.isnan(value) else figure(value)


def _clock_or_dash(seconds: float) -> str:
    return "-" if math.isnan(seconds) else clock(seconds)
