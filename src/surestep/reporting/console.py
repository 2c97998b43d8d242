"""Progress on stderr: a bar in a terminal, plain lines elsewhere.

A line on stderr for each update.

Diagnostics while a run trains.
"""

import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from surestep.agent import Agent, Agents, agent_of
from surestep.diagnostics.history import Histories
from surestep.diagnostics.rules import Diagnosis, diagnose
from surestep.errors import log
from surestep.reporting import Observer
from surestep.storage.metrics import Row
from surestep.util.formatting import clock, figure

BAR_SECONDS = 0.25
# Lines start often, to show that the run lives, and thin out so that a log stays short.
FIRST_LINE_SECONDS, LONGEST_LINE_SECONDS = 2.0, 60.0
RECENT_EPISODES, POLICIES_SHOWN = 20, 3
_GAUGES = {"beta": "beta", "far_fraction": "far", "c_max": "c_max", "kl": "KL"}


class RecentReturn(Observer):
    """Each policy's mean return, in the last rows that together hold enough episodes."""

    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._episodes = {agent: agent.episodes for agent in agents.values()}
        self._recent: dict[Agent, deque[tuple[int, float]]] = defaultdict(deque)
        self._texts: dict[str, str] = {}
        self.text, self.gauges = "return -", ""

    def on_row(self, row: Row) -> None:
        if "far_fraction" in row:
            shown = [(title, row[key]) for key, title in _GAUGES.items() if row[key] is not None]
            self.gauges = "".join(f"  {title} {value:.2f}" for title, value in shown)
        agent = agent_of(row, self._agents)
        recent, name = (
            self._recent[agent],
            next(k for k in self._agents if self._agents[k] is agent),
        )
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
        texts = [f"{key} {self._texts[key]}".strip() for key in sorted(self._texts)]
        self.text = ", ".join(texts[:POLICIES_SHOWN] + ["..."] * (len(texts) > POLICIES_SHOWN))


class Progress:
    """Follows the steps and not the rows, so a slow simulator does not look dead."""

    def __init__(
        self,
        label: str,
        total: int,
        steps: Callable[[], int],
        recent: RecentReturn,
        warmup: int = 0,
    ) -> None:
        self._warmup = warmup
        self._label, self._total, self._steps, self._recent = label, total, steps, recent
        self._first_steps = self._most_steps = steps()
        self._started = time.monotonic()

    @contextmanager
    def shown(self) -> Iterator[None]:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        with self._bar() if is_terminal else self._ticking(self._print_line, self._line_interval):
            yield

    def _status(self) -> tuple[int, str]:
        # Between a batch's end and its update, its steps are counted nowhere.
        steps = self._most_steps = min(max(self._most_steps, self._steps()), self._total)
        speed = (steps - self._first_steps) / max(time.monotonic() - self._started, 1e-9)
        left = clock((self._total - steps) / speed) if speed else "-:--"
        rate = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        state = "warming up" if steps < self._warmup else self._recent.text + self._recent.gauges
        return steps, f"{steps:,}/{self._total:,}  {state}  {rate} steps/s  {left} left"

    def _print_line(self) -> None:
        with suppress(OSError):  # a closed pipe must not end the run
            print(f"{self._label}  {self._status()[1]}", file=sys.stderr, flush=True)

    def _line_interval(self) -> float:
        return min(
            max((time.monotonic() - self._started) / 4, FIRST_LINE_SECONDS), LONGEST_LINE_SECONDS
        )

    @contextmanager
    def _bar(self) -> Iterator[None]:
        from rich import console, progress, table

        whole = table.Column(no_wrap=True)
        bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False, table_column=whole),
            console=console.Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        task = bar.add_task("", total=self._total)

        def draw() -> None:
            steps, status = self._status()
            bar.update(task, completed=steps, description=status, refresh=True)

        print(f"Training {self._label}", file=sys.stderr)
        with bar, self._ticking(draw, lambda: BAR_SECONDS):
            yield

    @contextmanager
    def _ticking(self, show: Callable[[], None], interval: Callable[[], float]) -> Iterator[None]:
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


_SHOWN = {
    "episode_return": "return",
    "episode_length": "length",
    "level": "level",
    "beta": "beta",
    "far_fraction": "far",
    "c_max": "c_max",
    "kl": "KL",
    "ratio_min": "least ratio",
    "ratio_max": "largest ratio",
    "max_kl": "limit",
    "backtracks": "backtracks",
    "entropy": "entropy",
    "improvement": "surrogate",
    "explained_variance": "explained variance",
    "batch_size": "batch",
}


def update_line(number: int, row: Row) -> str:
    cells = [f"update {number}", f"steps {row['steps']:,}"]
    if "policy" in row:
        cells.insert(0, f"policy {row['policy']}")
    for key, title in _SHOWN.items():
        if key in row:
            cells.append(
                f"{title} {figure(row[key]) if isinstance(row[key], int | float) else '-'}"
            )
    if row.get("rejection"):
        cells.append(f"rejected: {row['rejection']}")
    return "  ".join(cells)


class UpdateLines(Observer):
    def __init__(self, agents: Agents, interval: int) -> None:
        self._agents, self._interval = agents, interval

    def on_row(self, row: Row) -> None:
        number = agent_of(row, self._agents).learner.updates
        if number % self._interval == 0:
            with suppress(OSError):  # a closed pipe must not end the run
                print(update_line(number, row), file=sys.stderr, flush=True)


GROWTH_BETWEEN_LOOKS = 1.1  # so that a long run spends no time on them


class Watch(Observer):
    """Says each diagnosis once, when it first holds."""

    def __init__(self, histories: Histories, quiet: bool) -> None:
        self._histories, self._quiet = histories, quiet
        self._looked_at: dict[str, int] = {}
        self._said: set[tuple[str, str]] = set()

    def on_row(self, row: Row) -> None:
        history = self._histories.add(row)
        is_due = len(history) >= self._looked_at.get(history.policy, 0) * GROWTH_BETWEEN_LOOKS
        if self._quiet or not is_due:
            return
        self._looked_at[history.policy] = len(history)
        for found in diagnose(history):
            if (found.policy, found.name) not in self._said:
                self._said.add((found.policy, found.name))
                log.warning(f"At step {history.steps:,}: {found}")

    def diagnoses(self) -> list[Diagnosis]:
        """Those that hold now."""
        return [found for history in self._histories.values() for found in diagnose(history)]
