"""The container of agent files and checkpoints: a zip of JSON metadata and safetensors arrays."""

import itertools
import json
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from surestep import __version__
from surestep.errors import InputError, brief, summary
from surestep.storage.atomic import replacing
from surestep.storage.replay_files import FOLDER, Listing, Ring, append_new_rows, read_rows

FORMAT = "surestep"
# Version 2 keeps replay buffers in files beside it. A file without any is still version 1.
FORMAT_VERSION = 2
METADATA, ARRAYS = "agent.json", "arrays.safetensors"
NESTED, LISTINGS = "policies", "replay_files"
MAX_METADATA_BYTES = 16 * 2**20
# surestep does not compress, but a user may have zipped a file anew.
MAX_GROWTH, ALWAYS_ALLOWED_BYTES = 20, 32 * 2**20
PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Archive:
    """The contents of one file: JSON metadata, and arrays under names such as "policy/free"."""

    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]
    # Arrays too large to copy. Each is a member of raw bytes, written and read in pieces.
    bulk: dict[str, np.ndarray] = field(default_factory=dict)
    path: Path | None = None  # where it was read from
    prefix: str = ""  # of its bulk members there
    # Replay buffers' arrays, by their members' prefix. `write` treats them as `bulk`, unless
    # `move_rings_out` has given them `listings` in their place.
    rings: dict[str, Ring] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)

    def add(self, prefix: str, arrays: dict[str, np.ndarray]) -> None:
        """Store each array as "prefix/name"."""
        self.arrays.update({f"{prefix}/{name}": array for name, array in arrays.items()})

    def under(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays that were added with this prefix, by their own names."""
        return {
            name.removeprefix(f"{prefix}/"): array
            for name, array in self.arrays.items()
            if name.startswith(f"{prefix}/")
        }

    def nest(self, name: str, other: "Archive") -> None:
        """Store a named policy's archive within this one."""
        self.metadata.setdefault(NESTED, {})[name] = other.metadata
        self.add(f"{NESTED}/{name}", other.arrays)
        self.bulk.update({f"{NESTED}/{name}/{key}": array for key, array in other.bulk.items()})
        self.rings.update({f"{NESTED}/{name}/{key}": ring for key, ring in other.rings.items()})

    def nested(self) -> dict[str, "Archive"]:
        """Return the archives that `nest` stored, by name."""
        return {
            name: replace(
                self,
                metadata=metadata,
                arrays=self.under(f"{NESTED}/{name}"),
                prefix=f"{NESTED}/{name}/",
            )
            for name, metadata in self.metadata.get(NESTED, {}).items()
        }

    def move_rings_out(self, folder: Path, before: dict[str, Listing]) -> None:
        """Bring the replay files in a folder up to date, from what they held `before`."""
        numbers = itertools.count(1 + max((each["number"] for each in before.values()), default=-1))
        while self.rings:
            prefix, ring = self.rings.popitem()
            number = before[prefix]["number"] if prefix in before else next(numbers)
            listing = append_new_rows(folder, ring, before.get(prefix), number)
            self.listings[prefix] = listing | {"number": number}

    def write(self, path: Path) -> None:
        """Write the file, replacing any other at that path in one step."""
        header: dict[str, Any] = {"format": FORMAT, "format_version": 1, "written_by": __version__}
        if self.listings:
            header |= {"format_version": FORMAT_VERSION, LISTINGS: self.listings}
        rings = self.rings.items()
        bulk = {key + name: x for key, ring in rings for name, x in ring.arrays.items()} | self.bulk
        metadata = json.dumps(
            {**header, **self.metadata}, indent=1, default=lambda array: array.tolist()
        )
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        with replacing(path) as content, zipfile.ZipFile(content, "w") as file:
            # A ZipInfo carries no date, so equal agents make equal files.
            file.writestr(zipfile.ZipInfo(METADATA), metadata)
            file.writestr(zipfile.ZipInfo(ARRAYS), safetensors.numpy.save(arrays))
            for name, array in bulk.items():
                with file.open(zipfile.ZipInfo(f"bulk/{name}"), "w", force_zip64=True) as member:
                    for piece in _pieces(array):
                        member.write(piece)

    def fill_ring(self, ring: Ring, optional: Collection[str], prefix: str = "") -> int:
        """Read a ring's arrays, from wherever they are kept. Returns the rows that it ever took."""
        assert self.path is not None
        if (listing := self.listings.get(self.prefix + prefix)) is None:
            self.fill(ring.arrays, optional, prefix)
            return ring.end
        end = int(listing["end"])
        if end % ring.size != ring.end % ring.size or ring.arrays.keys() - {
            *listing["columns"],
            *optional,
        }:
            raise ValueError("its replay files do not fit its buffer")
        read_rows(self.path.parent / FOLDER, listing, ring._replace(end=end))
        return end

    def fill(
        self, arrays: dict[str, np.ndarray], optional: Collection[str] = (), prefix: str = ""
    ) -> None:
        """Read bulk members into arrays of their shapes. An `optional` one may be missing."""
        assert self.path is not None
        with zipfile.ZipFile(self.path) as file:
            for name, array in arrays.items():
                member_name = f"bulk/{self.prefix}{prefix}{name}"
                if name in optional and member_name not in file.namelist():
                    continue
                if file.getinfo(member_name).file_size != array.nbytes:
                    raise ValueError(f"{name} has the wrong size")
                with _opened(file, member_name) as member:
                    for piece in _pieces(array):
                        piece[:] = member.read(len(piece))

    @classmethod
    def read(cls, path: Path) -> "Archive":
        """Read all but the bulk members. A truncated, foreign or newer file is refused."""
        try:
            source = path.open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        with source, damaged_if_unusable(path):
            if not zipfile.is_zipfile(source):
                source.seek(0)
                if b"PK\x03\x04".startswith(source.read(4)):
                    raise InputError(f"{path} is truncated: the end of the file is missing.")
                raise _foreign(path)
            with zipfile.ZipFile(source) as file:
                _check_contents(file, path)
                metadata = json.loads(_member(file, METADATA))
                _check_format(metadata, path)
                arrays = safetensors.numpy.load(_member(file, ARRAYS))
                return cls(metadata, arrays, path=path, listings=metadata.pop(LISTINGS, {}))


@contextmanager
def damaged_if_unusable(path: Path) -> Iterator[None]:
    """Report whatever goes wrong while a file's contents are taken apart as the file's fault."""
    try:
        yield
    except InputError as error:
        if str(path) not in str(error):
            error.args = (f"{path}: {error}",)
        raise
    except Exception as error:
        raise InputError(f"{path} is damaged ({summary(error)[:200]}).") from error


def _foreign(path: Path) -> InputError:
    return InputError(f"{path} is not a surestep agent file.")


def _check_contents(file: zipfile.ZipFile, path: Path) -> None:
    """Refuse a zip that is no agent file, or that would unpack to far more than its size."""
    sizes = {member.filename: member.file_size for member in file.infolist()}
    if METADATA not in sizes:
        raise _foreign(path)
    unpacked = sum(sizes.values())
    allowed = max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * path.stat().st_size)
    if unpacked > allowed or sizes[METADATA] > MAX_METADATA_BYTES:
        raise InputError(
            f"{path} would unpack to {unpacked / 1e6:,.0f} MB: too large to be an agent."
        )


def _check_format(metadata: Any, path: Path) -> None:
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise _foreign(path)
    if metadata["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format {brief(metadata['format_version'])}; "
            f"surestep {__version__} reads up to {FORMAT_VERSION}. Upgrade surestep."
        )


def _member(file: zipfile.ZipFile, name: str) -> bytes:
    with _opened(file, name) as stream:
        return stream.read(file.getinfo(name).file_size)  # bounded even if that size is a lie


def _opened(file: zipfile.ZipFile, name: str) -> IO[bytes]:
    if file.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("unsupported compression")  # zipfile cannot bound what the others unpack
    return file.open(name)


def _pieces(array: np.ndarray) -> Iterator[memoryview]:
    content = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(content), PIECE_BYTES):
        yield content[start : start + PIECE_BYTES]
