"""What a run prints on stderr: its progress, a line for each update, and diagnoses."""

import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from surestep.agent import Agent, Agents, agent_of
from surestep.diagnostics.history import Histories
from surestep.diagnostics.metrics import METRICS
from surestep.diagnostics.rules import Diagnosis, diagnose
from surestep.errors import log
from surestep.reporting import Observer
from surestep.reporting.notebook import NotebookBar, is_in_notebook
from surestep.settings.limits import COST, LIMIT
from surestep.storage.run_folder import MetricsRow
from surestep.util.formatting import as_text, clock, figure

BAR_SECONDS = 0.25
# Lines come often at first, to show that the run is alive, and thin out to keep a log short.
FIRST_LINE_SECONDS, LONGEST_LINE_SECONDS = 2.0, 60.0
RECENT_EPISODES, POLICIES_SHOWN = 20, 3
# The rules run again once the history has grown by this factor, so they cost a long run no time.
GROWTH_BETWEEN_CHECKS = 1.1


class Progress:
    """The progress display: a bar in a terminal or a notebook, and plain lines anywhere else.

    A background thread polls `steps()` and does not wait for rows of metrics, so a run with a slow
    simulator does not look dead.
    """

    def __init__(
        self,
        label: str,
        total: int,
        steps: Callable[[], int],
        recent: "RecentReturn",
        warmup: int = 0,
    ) -> None:
        self._warmup = warmup
        self._label, self._total, self._steps, self._recent = label, total, steps, recent
        self._first_steps = self._most_steps = steps()
        self._started = time.monotonic()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Show the progress for as long as the context lasts."""
        if is_in_notebook():
            bar = NotebookBar(self._label, self._total)
            display = self._ticking(lambda: bar.draw(*self._status()), lambda: BAR_SECONDS)
        elif sys.stderr is not None and sys.stderr.isatty():
            display = self._bar()
        else:
            display = self._ticking(self._print_line, self._line_interval)
        with display:
            yield

    def _status(self) -> tuple[int, str]:
        """Return the steps so far, and the display's text: steps, return, speed and time left."""
        # Between a batch's end and its update its steps are counted nowhere, so the count dips.
        steps = self._most_steps = min(max(self._most_steps, self._steps()), self._total)
        speed = (steps - self._first_steps) / max(time.monotonic() - self._started, 1e-9)
        left = clock((self._total - steps) / speed) if speed else "-:--"
        rate = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        recent = self._recent.text + self._recent.metrics_text
        state = "warming up" if steps < self._warmup else recent
        return steps, f"{steps:,}/{self._total:,}  {state}  {rate} steps/s  {left} left"

    def _print_line(self) -> None:
        with suppress(OSError):  # a closed pipe must not end the run
            print(f"{self._label}  {self._status()[1]}", file=sys.stderr, flush=True)

    def _line_interval(self) -> float:
        """Return the seconds to wait before the next plain line."""
        elapsed = time.monotonic() - self._started
        return min(max(elapsed / 4, FIRST_LINE_SECONDS), LONGEST_LINE_SECONDS)

    @contextmanager
    def _bar(self) -> Iterator[None]:
        """Show a progress bar for as long as the context lasts."""
        from rich import console, progress, table

        unwrapped = table.Column(no_wrap=True)
        bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False, table_column=unwrapped),
            console=console.Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        task = bar.add_task("", total=self._total)

        def draw() -> None:
            steps, status = self._status()
            with suppress(OSError):  # a closed terminal must not end the run
                bar.update(task, completed=steps, description=status, refresh=True)

        print(f"Training {self._label}", file=sys.stderr)
        bar.start()
        try:
            with self._ticking(draw, lambda: BAR_SECONDS):
                yield
        finally:
            with suppress(OSError):
                bar.stop()

    @contextmanager
    def _ticking(self, show: Callable[[], None], interval: Callable[[], float]) -> Iterator[None]:
        """Call `show` on a thread every `interval()` seconds, and once more as the context ends."""
        done = threading.Event()

        def tick() -> None:
            while not done.wait(interval()):
                show()

        thread = threading.Thread(target=tick, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            show()


class RecentReturn(Observer):
    """An observer that keeps the latest results as text, for the progress display.

    `text` has each policy's mean return, over the last rows that together hold enough episodes.
    `metrics_text` has the other metrics that the display shows.
    """

    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._episodes = {agent: agent.episodes for agent in agents.values()}
        self._recent: dict[Agent, deque[tuple[int, float]]] = defaultdict(deque)
        self._texts: dict[str, str] = {}
        self._costs: dict[str, str] = {}
        self.text, self.metrics_text = "return -", ""

    def on_row(self, row: MetricsRow) -> None:
        self.metrics_text = _progress_metrics(row) or self.metrics_text
        agent = agent_of(row, self._agents)
        recent = self._recent[agent]  # pairs of a row's episode count and mean return
        name = next(name for name, other in self._agents.items() if other is agent)
        if row.get("episode_return") is not None:
            # At least 1, since a resumed run may begin with a row that it has already counted.
            ended = max(1, agent.episodes - self._episodes.get(agent, 0))
            recent.append((ended, row["episode_return"]))
            self._episodes[agent] = agent.episodes
            while sum(count for count, _ in recent) - recent[0][0] >= RECENT_EPISODES:
                recent.popleft()
            total = sum(count * mean for count, mean in recent)
            self._texts[name] = f"return {figure(total / sum(count for count, _ in recent))}"
            if "level" in row:
                self._texts[name] += f" at level {row['level']}"
        elif not recent:
            self._texts[name] = f"reward/step {figure(row['reward_per_step'])}"
        if costs := _costs_text(row):
            self._costs[name] = "".join(f", {each}" for each in costs)
        texts = [
            f"{key} {self._texts[key]}{self._costs.get(key, '')}".strip()
            for key in sorted(self._texts)
        ]
        if len(texts) > POLICIES_SHOWN:
            texts[POLICIES_SHOWN:] = ["..."]
        self.text = ", ".join(texts)


def _costs_text(row: MetricsRow) -> list[str]:
    """Return each cost that a row has, beside its limit."""
    keys = [key.removeprefix(LIMIT) for key in row if key.startswith(LIMIT)]
    return [
        f"{as_text(key)} {figure(row[COST + key])} (limit {figure(row[LIMIT + key])})"
        for key in keys
        if row.get(COST + key) is not None
    ]


def _progress_metrics(row: MetricsRow) -> str:
    """Return the text for the row's metrics that the progress display shows beside the return."""
    has_refer = "far_fraction" in row
    return "".join(
        f"  {metric.label} {row[key]:.2f}"
        for key, metric in METRICS.items()
        if metric.in_progress and row.get(key) is not None and (has_refer or not metric.refer_only)
    )


class UpdateLines(Observer):
    """An observer that prints a line of metrics every `interval` updates, for `--verbose`."""

    def __init__(self, agents: Agents, interval: int) -> None:
        self._agents, self._interval = agents, interval

    def on_row(self, row: MetricsRow) -> None:
        number = agent_of(row, self._agents).learner.updates
        if number % self._interval == 0:
            with suppress(OSError):  # a closed pipe must not end the run
                print(update_line(number, row), file=sys.stderr, flush=True)


def update_line(number: int, row: MetricsRow) -> str:
    """Return the line that `--verbose` prints for the update with this number."""
    cells = [f"update {number}", f"steps {row['steps']:,}"]
    if "policy" in row:
        cells.insert(0, f"policy {row['policy']}")
    for key, metric in METRICS.items():
        if metric.label and key in row:
            value = figure(row[key]) if isinstance(row[key], int | float) else "-"
            cells.append(f"{metric.label} {value}")
    cells += _costs_text(row)
    if row.get("rejection"):
        cells.append(f"rejected: {row['rejection']}")
    return "  ".join(cells)


class DiagnosticsMonitor(Observer):
    """An observer that applies the diagnostic rules in training, and warns once of each fault."""

    def __init__(self, histories: Histories, quiet: bool) -> None:
        self._histories, self._quiet = histories, quiet
        self._checked_at: dict[str, int] = {}
        self._reported: set[tuple[str, str]] = set()

    def on_row(self, row: MetricsRow) -> None:
        history = self._histories.add(row)
        is_due = len(history) >= self._checked_at.get(history.policy, 0) * GROWTH_BETWEEN_CHECKS
        if self._quiet or not is_due:
            return
        self._checked_at[history.policy] = len(history)
        for diagnosis in diagnose(history):
            if (diagnosis.policy, diagnosis.name) not in self._reported:
                self._reported.add((diagnosis.policy, diagnosis.name))
                log.warning(f"At step {history.steps:,}: {diagnosis}")

    def diagnoses(self) -> list[Diagnosis]:
        """Return the diagnoses that hold now."""
        return [found for history in self._histories.values() for found in diagnose(history)]
