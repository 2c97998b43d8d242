"""`export`."""

import importlib.util
import os
from contextlib import suppress
from typing import Any

from surestep.agent import Agent
from surestep.errors import InputError, as_path, brief, missing_extra
from surestep.evaluation.evaluate import opened_agent
from surestep.exporting.c_file import c_source
from surestep.exporting.numpy_file import numpy_source
from surestep.exporting.plain import BANNER, PlainPolicy
from surestep.settings.run import EvalSettings
from surestep.storage.atomic import write_atomically

SUFFIXES = {"onnx": ".onnx", "numpy": ".py", "c": ".c"}


def export(
    agent: Agent | str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str | None = None,
    *,
    mask: bool = False,
    network: Any = None,
    algo: Any = None,
) -> None:
    """Write the policy alone, with its normaliser and action scaling, as "onnx", "numpy" or "c".

    The format follows `out`'s suffix by default. With `mask`, an ONNX model takes an action mask.
    """
    path, formats = as_path(out, "out"), {suffix: name for name, suffix in SUFFIXES.items()}
    chosen = str(format).lower() if format else formats.get(path.suffix.lower())
    if chosen not in SUFFIXES:
        got = brief(format) if format else f"none, and {path.name} has no suffix of theirs"
        raise InputError(f"format must be onnx, numpy or c; got {got}.")
    if formats.get(path.suffix.lower(), chosen) != chosen:
        raise InputError(f"{path} is named like another format. End it in {SUFFIXES[chosen]}.")
    with suppress(OSError), path.open("rb") as file:
        if path.suffix.lower() in (".py", ".c", ".h") and BANNER.encode() not in file.read(4096):
            raise InputError(f"{path} is code that export did not write. Choose another --out.")
    if path.suffix.lower() in (".zip", ".toml", ".jsonl"):
        raise InputError(f"{path} is named like a run's own file. End it in {SUFFIXES[chosen]}.")
    agent = opened_agent(agent, EvalSettings(network=network, algo=algo))
    if mask and not agent.spaces.actions.options:
        raise InputError(f"{brief(agent.action_space)} has no choices to mask.")
    if chosen != "onnx":
        source = (c_source if chosen == "c" else numpy_source)(PlainPolicy.of(agent, chosen))
        return write_atomically(path, source.encode())
    if not importlib.util.find_spec("onnxscript"):
        raise missing_extra("The onnx format", "onnx")
    from surestep.exporting.onnx_file import onnx_content

    write_atomically(path, onnx_content(agent, mask))
