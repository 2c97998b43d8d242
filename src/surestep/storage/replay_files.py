"""The files in a run's replay/ folder, which let a checkpoint write only a buffer's new rows.

Rows are numbered from the first that a buffer ever took. A file holds consecutive rows as raw
records, and only ever grows. The checkpoint says how many rows of each file it counts, with their
CRC-32. So a save that is cut short leaves the previous checkpoint whole. A file is deleted once the
buffer has evicted all of its rows, and a checkpoint that no longer lists it is in place.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surestep.errors import InputError
from surestep.storage.atomic import writing

FOLDER = "replay"
FILES_PER_BUFFER = 8  # the folder is at most one file larger than the buffer
PIECE_BYTES = 2**22
_FILE_NAME = re.compile(r"\d+-\d+\.rows")

# What a checkpoint records of one buffer: "columns", the arrays' names in a record's order; "end",
# the rows ever taken; and "files", each with its "name", "first" row, count of "rows" and "crc".
Listing = dict[str, Any]


class MissingReplayFile(InputError):
    """A checkpoint lists a file that is not beside it."""


class Ring(NamedTuple):
    """Arrays whose rows never change once they are written. Row number n is at n % size.

    Attributes:
        arrays: By name. They may leave out rows that were never used.
        size: The buffer's capacity.
        end: The number of rows ever taken.
        used: How many of the newest rows are in use.
    """

    arrays: dict[str, np.ndarray]
    size: int
    end: int
    used: int


def append_new_rows(folder: Path, ring: Ring, before: Listing | None, number: int) -> Listing:
    """Write the rows that the listing `before` lacks, and return the new listing.

    `number` tells this buffer's files from those of the run's other buffers.
    """
    oldest, record = ring.end - ring.used, _record_type(ring.arrays)
    files = before["files"] if before and before["columns"] == list(ring.arrays) else []
    files = [dict(each) for each in files if each["first"] + each["rows"] > oldest]
    if any(_size_of(folder / x["name"]) < x["rows"] * record.itemsize for x in files):
        files = []  # one was deleted or cut while the run went on, and memory still has it all
    start = files[-1]["first"] + files[-1]["rows"] if files else oldest
    longest = -(-ring.size // FILES_PER_BUFFER)
    while start < ring.end:
        if not files or files[-1]["rows"] >= longest:
            files.append({"name": f"{number}-{start}.rows", "first": start, "rows": 0, "crc": 0})
        last, path = files[-1], folder / files[-1]["name"]
        stop = min(ring.end, last["first"] + longest)
        with writing(path):
            folder.mkdir(exist_ok=True)
            with path.open("r+b" if last["rows"] else "wb") as file:
                file.seek(last["rows"] * record.itemsize)
                for numbers in _pieces(start, stop, record):
                    records = np.empty(len(numbers), record)
                    for name, array in ring.arrays.items():
                        records[name] = array[numbers % ring.size]
                    file.write(records.view(np.uint8).data)
                    last["crc"] = zlib.crc32(records.view(np.uint8).data, last["crc"])
                file.truncate()
                file.flush()
                os.fsync(file.fileno())
        last["rows"], start = stop - last["first"], stop
    return {"columns": list(ring.arrays), "end": ring.end, "files": files}


def read_rows(folder: Path, listing: Listing, ring: Ring) -> None:
    """Fill the rows that a ring has in use, in the arrays that the listing names."""
    arrays = {name: ring.arrays[name] for name in listing["columns"]}
    record, filled = _record_type(arrays), 0
    for entry in listing["files"]:
        if not _FILE_NAME.fullmatch(entry["name"]):
            raise ValueError("it names a replay file that is none")
        path, crc = folder / entry["name"], 0
        try:
            file = path.open("rb")
        except FileNotFoundError:
            raise MissingReplayFile(
                f"Its replay buffer is kept in the folder {FOLDER}/ beside it, and {path} is "
                "missing. Copy a run folder whole. If the file is lost, --init starts a new run "
                "from the weights."
            ) from None
        with file:
            for numbers in _pieces(entry["first"], entry["first"] + entry["rows"], record):
                content = file.read(len(numbers) * record.itemsize)
                if len(content) < len(numbers) * record.itemsize:
                    raise ValueError(f"{FOLDER}/{path.name} is too short")
                crc, in_use = zlib.crc32(content, crc), numbers >= ring.end - ring.used
                records, filled = np.frombuffer(content, record)[in_use], filled + in_use.sum()
                for name, array in arrays.items():
                    array[numbers[in_use] % ring.size] = records[name]
        if crc != entry["crc"]:
            raise ValueError(f"{FOLDER}/{path.name} has a bad CRC-32")
    if filled != ring.used:
        raise ValueError("its replay files do not hold its whole buffer")


def delete_unlisted(folder: Path, listings: Iterable[Listing]) -> None:
    """Delete the replay files that no listing names."""
    listed = {entry["name"] for listing in listings for entry in listing["files"]}
    for path in files_in(folder):
        if path.name not in listed:
            with suppress(OSError):  # a reader may hold it, and the next save tries again
                path.unlink()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.rows") if _FILE_NAME.fullmatch(path.name))


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _record_type(arrays: dict[str, np.ndarray]) -> np.dtype:
    return np.dtype([(name, array.dtype, array.shape[1:]) for name, array in arrays.items()])


def _pieces(start: int, stop: int, record: np.dtype) -> Iterator[np.ndarray]:
    """Yield the rows' numbers in pieces, which bounds the memory that a copy takes."""
    step = max(1, PIECE_BYTES // record.itemsize)
    return (np.arange(first, min(first + step, stop)) for first in range(start, stop, step))
