"""A report as one HTML page, with no script and no other file; or as one picture."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources

import jinja2
import matplotlib.style
from markupsafe import Markup, escape
from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user
from matplotlib.lines import Line2D

from surestep import __version__
from surestep.diagnostics.rules import Diagnosis
from surestep.reporting.charts import COLOURS, MEASURES, Chart, charts_of, drawn_groups
from surestep.reporting.comparison import Contest, Seed
from surestep.util.formatting import clock, figure

WIDTH, HEIGHT = 4.2, 2.7  # inches: narrow enough that a phone shows the text at a readable size
PICTURE_COLUMNS = 3
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 10}


def as_html(contests: list[Contest], failures: list[str]) -> bytes:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "figure": _figure,
        "clock": _clock,
        "svg": _svg,
        "with_flags": _with_flags,
    }
    template = environment.from_string((resources.files(__package__) / "page.html").read_text())
    with _own_style():
        page = template.render(
            contests=contests,
            failures=failures,
            charts_of=charts_of,
            by_rule=_by_rule,
            colours=COLOURS,
            measures=MEASURES,
            version=__version__,
        )
    return page.encode(errors="replace")


def as_png(contests: list[Contest]) -> bytes:
    charts = [charts_of(contest) for contest in contests]
    rows = [max(1, math.ceil(len(each) / PICTURE_COLUMNS)) for each in charts]
    heights = [
        HEIGHT * count + 0.5 + 0.22 * len(drawn_groups(contest))
        for count, contest in zip(rows, contests, strict=True)
    ]
    with _own_style():
        whole = Figure((WIDTH * PICTURE_COLUMNS, sum(heights)), layout="constrained")
        parts = whole.subfigures(len(contests), squeeze=False, height_ratios=heights)[:, 0]
        for part, contest, each, count in zip(parts, contests, charts, rows, strict=True):
            part.suptitle(contest.env[:100], fontweight="bold")
            for place, chart in enumerate(each, 1):
                chart.draw(part.add_subplot(count, PICTURE_COLUMNS, place))
                part.axes[-1].set_title(chart.title, pad=16 if part.axes[-1].get_legend() else 6)
            groups = drawn_groups(contest)
            names = [
                f"#{n} {x.name[:100]}: {_figure(x.score.mean)}" for n, x in enumerate(groups, 1)
            ]
            lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(groups)]]
            part.legend(lines, names, loc="outside lower center", frameon=False)
        image = io.BytesIO()
        whole.savefig(image, format="png", dpi=100)
    return image.getvalue()


@contextmanager
def _own_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        yield


def _svg(chart: Chart) -> str:
    """It holds numbers and our own words only, so it needs no escaping."""
    drawing, text = Figure((WIDTH, HEIGHT)), io.StringIO()
    drawing.subplots_adjust(left=0.16, right=0.95, bottom=0.17, top=0.91)
    chart.draw(drawing.subplots())
    drawing.savefig(text, format="svg")
    body = text.getvalue().partition("</metadata>")[2].replace("xlink:href", "href")
    body = re.sub(r' id="\w+_\d+"', "", body)  # they would repeat from chart to chart
    return f'<svg viewBox="0 0 {WIDTH * 72:g} {HEIGHT * 72:g}" role="img">{body}'


def _by_rule(contest: Contest) -> dict[str, list[tuple[Seed, Diagnosis]]]:
    found: dict[str, list[tuple[Seed, Diagnosis]]] = {}
    for seed in contest.seeds:
        for diagnosis in seed.diagnoses:
            found.setdefault(diagnosis.title, []).append((seed, diagnosis))
    return found


def _with_flags(advice: str) -> Markup:
    return Markup(re.sub(r"--[\w-]+", r"<code>\g<0></code>", escape(advice)))


def _figure(value: float) -> str:
    return "-" if math.isnan(value) else figure(value)


def _clock(seconds: float) -> str:
    return "-" if math.isnan(seconds) else clock(seconds)
