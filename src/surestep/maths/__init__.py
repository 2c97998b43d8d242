"""The parts of TRPO and ReF-ER, for training code of your own. The learners run these too.

What is in `__all__` is public. The modules behind it are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surestep.maths.constrained import ConstrainedStep, ConstrainedSurrogate, constrained_step
    from surestep.maths.fisher import fisher_product
    from surestep.maths.refer import FarCount, ReFER
    from surestep.maths.returns import gae, retrace
    from surestep.maths.torch_policy import trpo_update
    from surestep.maths.trust_region import (
        Rejection,
        Step,
        Surrogate,
        TrustRegion,
        conjugate_gradient,
        trust_region_step,
    )

__all__ = [
    "ConstrainedStep",
    "ConstrainedSurrogate",
    "FarCount",
    "ReFER",
    "Rejection",
    "Step",
    "Surrogate",
    "TrustRegion",
    "conjugate_gradient",
    "constrained_step",
    "fisher_product",
    "gae",
    "retrace",
    "trpo_update",
    "trust_region_step",
]

# Names load on first use, so that workers, which use this package too, import no torch.
_HOMES = {
    "ConstrainedStep": "constrained",
    "ConstrainedSurrogate": "constrained",
    "constrained_step": "constrained",
    "FarCount": "refer",
    "ReFER": "refer",
    "gae": "returns",
    "retrace": "returns",
    "fisher_product": "fisher",
    "trpo_update": "torch_policy",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'surestep.maths' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'trust_region')}"), name)


def __dir__() -> list[str]:
    return __all__
