"""The files that `surestep client` writes out: a client library and an example."""

import re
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
    "smarties": (("smarties.h", "smarties.f90", "smarties.py"), ""),
}
# Each of these begins with the plain client that it builds on, so that it needs no other file.
_BUILT_ON = {"smarties.h": "surestep.h", "smarties.py": "surestep_client.py"}


def write_client(language: str, folder: Path) -> Iterator[tuple[Path, bool]]:
    """Write a language's files to a folder. Yield each path, and whether it has our content.

    An existing file that differs is the user's, and is kept.
    """
    for name in CLIENTS[language][0]:
        content = _content_of(name)
        path = folder / name
        with writing(path):
            if not path.exists():
                write_atomically(path, content)
            yield path, path.read_bytes() == content


def _content_of(name: str) -> bytes:
    content = (resources.files(__package__) / "clients" / name).read_bytes()
    if name not in _BUILT_ON:
        return content
    # The line that would import the plain client is left out.
    own = re.sub(rb'(?m)^(#include "surestep.h"|from surestep_client import .*)\n', b"", content)
    return _content_of(_BUILT_ON[name]) + b"\n\n" + own
