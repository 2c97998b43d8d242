"""The public function `export`, which writes a policy that runs without surestep."""

import importlib.util
import os
from contextlib import suppress
from typing import Any

from surestep.agent import Agent
from surestep.errors import InputError, as_path, brief, log, missing_extra
from surestep.evaluation.policies import opened_agent
from surestep.exporting.source_files import BANNER, MLPPolicy, c_source, caveats_of, numpy_source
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
    """Write an agent's policy alone, with its observation normaliser and action scaling.

    The exported policy takes a raw observation and returns the most likely action.

    Args:
        agent: An `Agent`, or the path of an agent file or a run folder.
        out: The file to write. Source code that is not an earlier export is never overwritten.
        format: "onnx", "numpy" or "c". The default follows the suffix of `out`: .onnx, .py or .c.
            Only ONNX can hold image observations, a recurrent layer, `see_previous`, or a network
            of your own.
        mask: Whether an ONNX model gets an input for an action mask. The other formats always
            take an optional mask.
        network: The function that builds your own network, if a saved agent was trained with one.
        algo: The class of your own algorithm, if a saved agent was trained with one.

    Raises:
        InputError: If the format cannot hold the policy, or `out` is not a suitable name.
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
        raise InputError(f"{brief(agent.action_space)} has no discrete actions to mask.")
    if agent.algorithm.distribution == "partly_squashed":
        raise InputError(
            "No format can hold a partly_squashed policy. serve --policy acts with it."
        )
    for caveat in caveats_of(agent):
        log.warning(caveat)
    if chosen != "onnx":
        policy = MLPPolicy.of(agent, chosen)
        source = c_source(policy) if chosen == "c" else numpy_source(policy)
        return write_atomically(path, source.encode())
    if not importlib.util.find_spec("onnxscript"):
        raise missing_extra("The onnx format", "onnx")
    from surestep.exporting.onnx_file import onnx_content  # it imports torch

    write_atomically(path, onnx_content(agent, mask))
