"""Naming what is missing, before an import fails for a reason that is hard to read."""

import platform
import sys
from importlib.util import find_spec


class BadInput(ValueError):
    """A mistake of the user's, which the command reports without a traceback."""


def require(*trainer_modules: str) -> None:
    if not find_spec("maro"):
        if sys.version_info[:2] != (3, 9):
            raise ImportError(
                "surestep-maro needs Python 3.9, the last that MARO has wheels for. This is "
                f"Python {platform.python_version()}. Give it an environment of its own."
            )
        raise ImportError("MARO is not installed: pip install pymaro==0.3.2a4")
    if missing := [name for name in trainer_modules if not find_spec(name)]:
        raise ImportError(
            f"MARO's RL toolkit needs {', '.join(missing)}: install surestep-maro[trainer]."
        )
