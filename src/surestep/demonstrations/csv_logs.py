"""Reading a controller's log: a table with a line for each step, and a name over each column."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from surestep.data.recording import refuse_if_too_large
from surestep.data.trajectory import Trajectory, mapped
from surestep.errors import InputError, brief, nearest
from surestep.settings.base import normalized_name
from surestep.settings.files import decoded
from surestep.spaces import Spaces
from surestep.spaces.tree import assemble, leaves_of, name_of

BYTES_IN_MEMORY = 30  # for each byte of the file, while its cells are Python's strings
_PREFIXES = {"observation": ("observation", "obs", "state"), "action": ("action", "act")}
_OPTIONAL = {
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "termination", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncation", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
    "episode": ("episode", "episodes", "episode_id", "episode_index", "episode_number"),
}
_FLAGS = {"true": "1", "false": "0"}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")


def read_csv_log(
    path: Path, spaces: Spaces, observation_columns: Sequence[str], action_columns: Sequence[str]
) -> list[Trajectory]:
    """Return a log's episodes. Without the names of the columns, the usual ones are looked for."""
    refuse_if_too_large(path.stat().st_size, path, BYTES_IN_MEMORY)
    table = _Table.read(path)
    seen = _columns_for(table, "observation", spaces.observations.space, observation_columns)
    taken = _columns_for(table, "action", spaces.actions.space, action_columns)
    optional = {role: name for role in _OPTIONAL if (name := table.first_of(_OPTIONAL[role]))}
    episode_column = optional.pop("episode", None)
    numbers = table.numbers([*seen, *taken, *optional.values()])
    extras = {role: numbers[name] for role, name in optional.items()}
    observations = _in_the_space(numbers, seen, spaces.observations.space, "observation")
    actions = _in_the_space(numbers, taken, spaces.actions.space, "action")
    values = spaces.actions.values_of(actions, len(table.rows))
    for row in np.flatnonzero(spaces.actions.outside(values).any(1))[:1]:
        action = ", ".join(f"{name} = {numbers[name][row]:g}" for name in taken)
        raise table.error(row, f"the action {action} is outside {brief(spaces.actions.space)}")

    never = np.zeros(len(table.rows))
    terminated = extras.get("terminated", never) != 0
    ends = terminated | (extras.get("truncated", never) != 0) | (extras.get("done", never) != 0)
    if episode_column:
        ends[:-1] |= _changes_in(table, episode_column)
    last_rows = np.flatnonzero(np.r_[ends[:-1], True])
    return [
        Trajectory(
            mapped(itemgetter(steps), observations),
            mapped(itemgetter(steps), actions),
            extras["reward"][steps] if "reward" in extras else None,
            terminated=bool(terminated[steps.stop - 1]),
        )
        for steps in map(slice, np.r_[0, last_rows[:-1] + 1], last_rows + 1)
    ]


def _changes_in(table: "_Table", column: str) -> np.ndarray:
    """Return [rows - 1], True where the next row names another episode."""
    names = np.array(table.cells(column))
    changes = (names[1:] != names[:-1]) & (names[1:] != "")
    if changes.sum() >= max(len(set(names)), len(names) / 2):
        raise InputError(f"The episodes in {table.path} take turns. Sort its lines by {column}.")
    return changes


class _Table(NamedTuple):
    """The cells of a file as text. `lines` has the number of the line on which each row ends."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str

    @classmethod
    def read(cls, path: Path) -> "_Table":
        try:
            text = decoded(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        text = re.sub(r"\Asep=.", "", text)  # Excel's hint, on a line of its own
        first_line = re.sub(r'"[^"]*"', "", text.lstrip()[: 2**20]).splitlines()[:1]
        delimiter = next((x for x in "\t;" if x in "".join(first_line)), ",")
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            cells = (([x.strip() for x in row], reader.line_num) for row in reader)
            filled = [(row, line) for row, line in cells if any(row)]
        except csv.Error as error:
            problem = f"{error}. Look for a quotation mark that is not closed"
            raise InputError(f"{path}, line {reader.line_num} or before: {problem}.") from None
        if len(filled) < 2:
            raise InputError(f"{path} must have a line of names, and then a line for each step.")
        (header, *rows), (_, *lines) = zip(*filled, strict=True)
        table = cls(path, header, rows, lines, delimiter)
        for index, row in enumerate(rows):
            if any(row[len(header) :]):
                raise table.error(index, f"it has {len(row)} cells, for {len(header)} names")
        return table

    def has(self, name: str) -> bool:
        return bool(self._indices(name))

    def first_of(self, names: Sequence[str]) -> str | None:
        return next(filter(self.has, names), None)

    def cells(self, name: str) -> list[str]:
        """Return a column. Its name's case and spaces do not count, unless two differ only so."""
        indices = self._indices(name)
        if not indices:
            hint = nearest(name, self.header) or f" It has {brief(self.header, 300)}."
            raise InputError(f"{self.path} has no column {brief(name)}.{hint}")
        if len(indices) > 1:
            raise InputError(f"{self.path} has {len(indices)} columns named {brief(name)}.")
        return [row[indices[0]] if indices[0] < len(row) else "" for row in self.rows]

    def numbers(self, names: list[str]) -> dict[str, np.ndarray]:
        """Return columns as finite numbers, which may all have a decimal comma."""
        columns = {name: self.cells(name) for name in names}
        commas = [cell for cells in columns.values() for cell in cells if "," in cell]
        has_points = any("." in cell for cells in columns.values() for cell in cells)
        has_decimal_comma = not has_points and (
            self.delimiter == ";" or not all(map(_THOUSANDS.fullmatch, commas))
        )
        return {x: np.array([*self._parsed(x, columns[x], has_decimal_comma)]) for x in columns}

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]:,}: {problem}.")

    def _indices(self, name: str) -> list[int]:
        exact = [index for index, each in enumerate(self.header) if each == name]
        loose = [normalized_name(each) == normalized_name(name) for each in self.header]
        return exact or np.flatnonzero(loose).tolist()

    def _parsed(self, name: str, cells: list[str], has_decimal_comma: bool) -> Iterator[float]:
        for row, cell in enumerate(cells):
            if "," in cell and not has_decimal_comma:
                problem = (
                    "whose decimal mark is unclear. Save the file without thousands separators"
                )
                raise self.error(row, f"{name} is {brief(cell)}, {problem}")
            try:
                text = _FLAGS.get(cell.lower(), cell).replace("\N{MINUS SIGN}", "-")
                number = float(text.replace(",", "."))
            except ValueError:
                number = math.nan
            if not abs(number) < 3e38:
                raise self.error(row, f"{name} is {brief(cell) if cell else 'empty'}, not a number")
            yield number


def _columns_for(table: _Table, role: str, space: gym.Space, given: Sequence[str]) -> list[str]:
    """Return the names of the columns that hold an observation or an action, in its flat order."""
    leaves = leaves_of(space, role)
    size = sum(math.prod(leaf.shape or ()) for leaf in leaves.values())
    names = [x.strip() for text in given for x in ([text] if table.has(text) else text.split(","))]
    if names and len(names) != size:
        raise InputError(f"{role}_columns names {len(names)}, and an {role} has {size} numbers.")
    for path, leaf in () if names else leaves.items():
        stems = [name_of((prefix, *path)) for prefix in _PREFIXES[role]]
        stems += [name_of(path)] * bool(path)
        names += _numbered_columns(table, stems, math.prod(leaf.shape or ()))
    return names


def _numbered_columns(table: _Table, stems: list[str], count: int) -> list[str]:
    """Return the columns that a stem and a number name, as in obs_0 or obs[1], by that number."""
    for stem in stems:
        pattern = rf"{re.escape(normalized_name(stem))}s?(?:[.\[(]?(\d+)[\])]?)?"
        matches = {x: re.fullmatch(pattern, normalized_name(x)) for x in table.header}
        numbers = {name: int(found[1] or 0) for name, found in matches.items() if found}
        if not numbers:
            continue
        first = min(*numbers.values(), 1)
        if sorted(numbers.values()) == list(range(first, first + count)):
            return sorted(numbers, key=numbers.__getitem__)
        missing = sorted(set(range(first, first + count)) - set(numbers.values()))
        problem = f"has no column {stem}_{missing[0]}" if missing else f"has too many for {stem}"
        raise InputError(f"{table.path} {problem}. It needs {count}, and has {', '.join(numbers)}.")
    flag = "--action-columns" if stems[0].startswith("action") else "--observation-columns"
    raise InputError(
        f"{table.path} has no column {stems[0]}{'_0' * (count > 1)}. It has "
        f"{brief(table.header, 300)}. Name the right ones, in order, by {flag}."
    )


def _in_the_space(numbers: dict[str, Any], names: list[str], space: gym.Space, role: str) -> Any:
    """Return columns in the form of a space, with a leading axis for the steps."""
    flat, parts, first = np.stack([numbers[name] for name in names], 1), {}, 0
    for path, leaf in leaves_of(space, role).items():
        size = math.prod(shape := leaf.shape or ())
        parts[path], first = flat[:, first : first + size].reshape(-1, *shape), first + size
    return assemble(space, parts)
