"""The table of metrics: their keys in metrics.jsonl, their titles, and where each is shown.

To show a metric that a learner logs, add one line to `METRICS`. It then becomes a column of
`History`, which the diagnostic rules read, and appears wherever that line says. A key that is not
in the table is still written to metrics.jsonl and to TensorBoard.
"""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Metric:
    """How one metric is shown. An empty text leaves the metric out of that place.

    Attributes:
        label: Its name in the lines that `--verbose` prints.
        in_progress: Whether the progress display shows it too, under the same label.
        panel: The y label of its panel in curve.png.
        refer_only: Whether the progress display and curve.png show it only under ReF-ER.
        title: Its name in a report.
        chart: The caption of its chart in a report, which says what a healthy run shows.
        limits: The range of that chart's y axis. None leaves an end to the data.
    """

    label: str = ""
    in_progress: bool = False
    panel: str = ""
    refer_only: bool = False
    title: str = ""
    chart: str = ""
    limits: tuple[float | None, float | None] = (None, None)


_refer_metric = partial(Metric, in_progress=True, refer_only=True, limits=(0, None))

# Every display keeps this order. The returns, and the KL with its limit, have no `chart`, because
# the report draws them in ways of their own.
METRICS = {
    "steps": Metric(),
    "seconds": Metric(),
    "episodes": Metric(),
    "parallel_episodes": Metric(),
    "reward_per_step": Metric(title="Reward per step"),
    "episode_return": Metric("return", title="Return"),
    "eval_return": Metric(title="Evaluation return"),
    "episode_length": Metric("length"),
    "level": Metric("level"),
    "beta": _refer_metric(
        "beta",
        panel="beta",
        title="Beta",
        chart="Rises from 0, then wanders between about 0.1 and 1.",
        limits=(0, 1.03),
    ),
    "far_fraction": _refer_metric(
        "far",
        panel="far fraction",
        title="Far fraction",
        chart="Stays near its target (dashed), or below once solved.",
    ),
    "c_max": _refer_metric("c_max", panel="c_max", title="c_max", chart="Falls slowly."),
    "kl": _refer_metric("KL", panel="KL", title="KL"),
    "ratio_min": Metric("least ratio"),
    "ratio_max": Metric("largest ratio"),
    "max_kl": Metric("limit"),
    "accepted": Metric(),
    "backtracks": Metric("backtracks"),
    "entropy": Metric("entropy"),
    "temperature": Metric(
        "temperature",
        title="Temperature",
        chart="The entropy's weight. Settles once the entropy is at its target.",
        limits=(0, None),
    ),
    "gradient_steps": Metric(),
    "improvement": Metric("surrogate"),
    "at_bounds": Metric(),
    "rewarded_share": Metric(),
    "top_reward": Metric(),
    "gamma": Metric(),
    "action_std": Metric(
        title="Std of actions",
        chart="In half-ranges. Falls as the return rises, not before.",
        limits=(0, None),
    ),
    "certainty": Metric(
        title="Certainty",
        chart="Of the likeliest option. Rises with the return, not before.",
        limits=(0, 1.03),
    ),
    "explained_variance": Metric(
        "explained variance",
        title="Explained variance",
        chart="By the critic. Well above 0 until solved.",
        limits=(-0.5, 1.03),
    ),
    "batch_size": Metric("batch"),
}
