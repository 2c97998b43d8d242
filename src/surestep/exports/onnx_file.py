"""ONNX, by torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch

from surestep.agent import Agent
from surestep.errors import InputError, log, summary
from surestep.exports.onnx_graph import WholePolicy

OPSET = 18


def onnx_content(agent: Agent, takes_mask: bool) -> bytes:
    policy = WholePolicy(agent, takes_mask).eval().requires_grad_(False)
    try:
        model = _exported(policy, any_batch=True)
    except torch.onnx.OnnxExporterError:
        model = None
    if model is None or not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        try:
            model = _exported(policy, any_batch=False)
        except torch.onnx.OnnxExporterError as error:
            reason = summary(error.__cause__ or error).splitlines()[0][:300]
            raise InputError(f"The onnx format cannot hold this network ({reason}).") from None
        log.warning(
            "The network fixes its batch size, so the model takes one observation at a time. "
            "Write x.shape[0], and not len(x), to lift that."
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model.SerializeToString()


def _exported(policy: WholePolicy, any_batch: bool) -> Any:
    rows, batch = 3 if any_batch else 1, {0: torch.export.Dim("batch")}
    trial = tuple(
        torch.zeros(rows, *shape, dtype=kind) for shape, kind in policy.input_kinds.values()
    )
    with torch.no_grad(), _hushed():
        program: Any = torch.onnx.export(
            policy,
            trial,
            input_names=list(policy.input_kinds),
            output_names=policy.output_names,
            dynamic_shapes=((batch,) * len(trial),) if any_batch else None,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    return program.model_proto


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter talks about its own insides."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
