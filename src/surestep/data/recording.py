"""A recording: trajectories in one .npz file, which holds only arrays of numbers.

The episodes' steps are joined, and `lengths` says where each ends. The parts of a Dict or a Tuple
have dotted names, such as `observations.position`.
"""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.data.trajectory import Trajectory, arrays_of
from surestep.errors import InputError, summary
from surestep.spaces import Spaces
from surestep.spaces.tree import assemble, leaves_of, name_of
from surestep.storage.atomic import write_atomically
from surestep.util.machine import usable_memory

SUFFIX = ".npz"
COPIES = 6  # of the steps that learning from them holds in memory


def check_recording_path(path: Path) -> None:
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"A recording's name must end in {SUFFIX}; got {path}.")


def write_recording(trajectories: Sequence[Trajectory], path: Path) -> None:
    """Write episodes that an evaluation has played."""
    tables = list(map(_arrays_of_episode, trajectories))
    arrays = {"lengths": np.array(list(map(len, trajectories)))}
    for name, example in {name: x for table in tables for name, x in table.items()}.items():
        filler = True if name == "masks" else np.nan  # for an episode that lacks a key or masks
        parts = [
            table[name] if name in table else np.full((length, *example.shape[1:]), filler)
            for table, length in zip(tables, arrays["lengths"], strict=True)
        ]
        arrays[name] = np.concatenate(parts)
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)  # type: ignore[arg-type]
    write_atomically(path, content.getvalue())


def _arrays_of_episode(episode: Trajectory) -> dict[str, np.ndarray]:
    steps = {"observations": episode.observations, "actions": episode.actions}
    steps |= {"rewards": episode.rewards, "infos": episode.infos}
    steps |= {} if episode.masks is None else {"masks": episode.masks}
    ends = {"terminated": episode.terminated, "final_observations": episode.final_observation}
    return arrays_of(steps) | {name: x[None] for name, x in arrays_of(ends).items()}


def refuse_if_too_large(size: int, what: object, copies: int = COPIES) -> None:
    """Raise unless data of that many bytes can be learned from in this machine's memory."""
    if size * copies > (room := usable_memory()):
        raise InputError(
            f"{what} holds {size / 1e9:,.2f} GB, and learning from it needs about "
            f"{size * copies / 1e9:,.1f} GB. This machine has {room / 1e9:,.1f} GB of memory."
        )


def read_recording(path: Path, spaces: Spaces) -> list[Trajectory]:
    """Read episodes of these spaces. Only `observations` and `actions` must be there."""
    arrays = _read_arrays(path)

    def part(name: str, count: int) -> np.ndarray:
        if name not in arrays:
            raise InputError(f"{path} has no array {name}. It has {', '.join(arrays) or 'none'}.")
        if arrays[name].shape[:1] != (count,):
            shape = arrays[name].shape
            raise InputError(f"{path} has {name} of shape {shape}, and needs {count:,} entries.")
        return arrays[name]

    def nested(name: str, space: gym.Space, count: int, rows: Any) -> Any:
        paths = leaves_of(space, name.removesuffix("s"))
        return assemble(space, {x: part(name_of((name, *x)), count)[rows] for x in paths})

    first = next((x.shape[:1] for name, x in arrays.items() if name.startswith("actions")), [0])
    lengths = np.ravel(arrays.get("lengths", first))
    if "lengths" in arrays and not (lengths.dtype.kind in "iu" and (lengths > 0).all()):
        raise InputError(f"{path} has lengths that are not whole numbers above 0.")
    total, count, seen = int(lengths.sum()), len(lengths), spaces.observations.space
    has_finals = any(name.startswith("final_observations") for name in arrays)
    episodes = []
    for index, end in enumerate(np.cumsum(lengths)):
        steps = slice(end - lengths[index], end)
        episodes.append(
            Trajectory(
                actions=nested("actions", spaces.actions.space, total, steps),
                observations=nested("observations", seen, total, steps),
                rewards=part("rewards", total)[steps] if "rewards" in arrays else None,
                infos={
                    name.removeprefix("infos."): part(name, total)[steps]
                    for name in arrays
                    if name.startswith("infos.")
                },
                terminated="terminated" in arrays and bool(part("terminated", count)[index].all()),
                final_observation=(
                    nested("final_observations", seen, count, index) if has_finals else None
                ),
                masks=part("masks", total)[steps] != 0 if "masks" in arrays else None,
            )
        )
    return episodes


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as file:
            refuse_if_too_large(sum(each.file_size for each in file.infolist()), path)
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own
        raise InputError(f"{path} is no recording of plain arrays ({summary(error)}).") from None
