"""The compiled loops of the replay memory. Rows form a ring, so every index wraps."""

import numpy as np

from surestep.util.compiler import compiled

# The bits of a row's mark.
FIRST = 1  # it starts an episode
LAST = 2  # it is an episode's last row
STOPS = 4  # the future counts for nothing after it
STEP = 8  # without it, a row is unused or holds a truncated episode's last observation
# The columns of a row's numbers, which share a cache line.
REWARD, VALUE, ADVANTAGE, RATIO, TARGET = range(5)


@compiled
def back_up(
    numbers: np.ndarray,
    marks: np.ndarray,
    row: int,
    scale: float,
    gamma: float,
    trace_lambda: float,
    uses_ratios: bool,
) -> float:
    """Renew a step's target from the row after it, by the formula of `maths.retrace`."""
    after = row + 1 if row + 1 < len(marks) else 0
    target = scale * numbers[row, REWARD]
    if not marks[row] & STOPS:
        future = numbers[after, VALUE]
        if marks[after] & STEP:
            error = numbers[after, TARGET] - future
            if uses_ratios:
                error = min(1.0, numbers[after, RATIO]) * (error - numbers[after, ADVANTAGE])
            future += trace_lambda * error
        target += gamma * future
    numbers[row, TARGET] = target
    return target


@compiled
def sweep(numbers: np.ndarray, marks: np.ndarray, end: int, count: int, rule: tuple) -> None:
    """Renew the targets of the `count` rows before `end`, from the last to the first."""
    row = end
    for _ in range(count):
        row = (row if row else len(marks)) - 1
        back_up(numbers, marks, row, *rule)


@compiled
def targets(numbers: np.ndarray, marks: np.ndarray, rows: np.ndarray, rule: tuple) -> np.ndarray:
    result = np.empty(len(rows), np.float32)
    for index in range(len(rows)):
        result[index] = back_up(numbers, marks, rows[index], *rule)
    return result


@compiled
def refresh(
    numbers: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    advantages: np.ndarray,
    ratios: np.ndarray,
) -> None:
    for index in range(len(rows)):
        line = numbers[rows[index]]
        line[VALUE], line[ADVANTAGE], line[RATIO] = values[index], advantages[index], ratios[index]


@compiled
def draw(
    rng: np.random.Generator, marks: np.ndarray, head: int, used: int, count: int, run: int
) -> np.ndarray:
    """That many steps, each as likely as any other, in runs of consecutive rows."""
    rows, filled = np.empty(count, np.int64), 0
    while filled < count:
        start = int(rng.random() * used)
        for place in range(start, start + run):
            row = head + (place if place < used else place % used)
            row = row if row < len(marks) else row - len(marks)
            if filled < count and marks[row] & STEP:
                rows[filled] = row
                filled += 1
    return rows


@compiled
def episode_rows(marks: np.ndarray, head: int, used: int, wanted: int) -> int:
    """The rows of the fewest oldest episodes that have `wanted` rows."""
    count = wanted
    while count < used and not marks[(head + count - 1) % len(marks)] & LAST:
        count += 1
    return count
