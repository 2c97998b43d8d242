"""Which device a name means on this machine, and the mode that torch learns in."""

import sys
from contextlib import AbstractContextManager, nullcontext

from surestep.errors import InputError


def with_autograd() -> AbstractContextManager[object]:
    """A user's loop may run under torch.inference_mode()."""
    torch = sys.modules.get("torch")
    is_off = torch is not None and torch.is_inference_mode_enabled()
    return sys.modules["torch"].inference_mode(False) if is_off else nullcontext()


def present_device(name: str) -> str:
    """The name itself, or what `auto` finds. The CPU needs no torch."""
    if name == "cpu":
        return name
    import torch

    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        return next(filter(counts.get, counts), "cpu")
    kind, _, index = name.partition(":")
    if int(index or 0) < counts[kind]:
        return name
    if getattr(torch.backends, kind).is_built():
        cause = f"PyTorch finds {counts[kind] or 'no'} {kind} device{'s' * (counts[kind] != 1)}"
    else:
        cause = f"PyTorch {torch.__version__} was built without {kind.upper()}"
    raise InputError(f"There is no device {name} here: {cause}. Pass --device cpu, or auto.")
