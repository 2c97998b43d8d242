"""The files that `surestep client` writes out: a client library and an example."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from surestep.storage.atomic import write_atomically, writing

# For each language: its files, and the command that compiles its example.
CLIENTS = {
    "python": (("surestep_client.py", "cartpole.py"), ""),
    "c": (("surestep.h", "cartpole.c"), "cc -O2 cartpole.c -o cartpole -lm"),
    "fortran": (
        ("surestep.h", "surestep.c", "surestep.f90", "cartpole.f90"),
        "gfortran -O2 surestep.c surestep.f90 cartpole.f90 -o cartpole",
    ),
}


def write_client(language: str, folder: Path) -> Iterator[tuple[Path, bool]]:
    """Write a language's files to a folder. Yield each path, and whether it has our content.

    An existing file that differs is the user's, and is kept.
    """
    for name in CLIENTS[language][0]:
        content = (resources.files(__package__) / "clients" / name).read_bytes()
        path = folder / name
        with writing(path):
            if not path.exists():
                write_atomically(path, content)
            yield path, path.read_bytes() == content
