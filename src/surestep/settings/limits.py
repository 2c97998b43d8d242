"""The setting `limits`, and what it means for a policy to keep them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from surestep.settings.base import Settings, parse_number, setting

COST, LIMIT, EVAL_COST = "cost/", "limit/", "eval_cost/"  # how their metrics' names begin
# Training holds a mean at its limit, so a measurement of it is as often above as below.
TOLERANCE = 0.05


def _parse_limits(value: Any) -> dict[str, float] | None:
    """Return limits in the order of their keys, from a dict, or from one or more KEY=VALUE."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = value if isinstance(value, list | tuple) else [value]
        pairs = [str(text).rpartition("=")[::2] for text in texts]
        pairs = [(key.strip(), limit) for key, limit in pairs]
    if not all(isinstance(key, str) and key for key, _ in pairs):
        raise ValueError("a limit for each key of info, as in too_hot=0.5")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("given once for each key")
    try:
        return {key: parse_number(limit) for key, limit in sorted(pairs)} or None
    except ValueError:
        raise ValueError("a finite number for each key, as in too_hot=0.5") from None


class LimitSettings(Settings):
    """The setting of the algorithms that can keep limits on costs."""

    limits: Annotated[dict[str, float] | None, BeforeValidator(_parse_limits)] = setting(
        None,
        "Keep the mean over episodes of the sum of info[KEY] at or under VALUE. Every step must "
        "have that key. Repeatable. Default: no limits.",
        "KEY=VALUE",
    )


def limits_of(algorithm: object) -> dict[str, float]:
    """Return an algorithm's limits. A user's own algorithm may mean anything by that name."""
    return (algorithm.limits or {}) if isinstance(algorithm, LimitSettings) else {}


def overshoot(costs: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """Return 0 if the costs keep their limits, or else the largest excess as a share of its limit.

    For a limit of 0, the excess itself counts. A cost that is unknown counts as kept.
    """
    excesses = [(costs.get(key, math.nan) - limit, abs(limit)) for key, limit in limits.items()]
    return max((x / (size or 1) for x, size in excesses if x > TOLERANCE * size), default=0.0)
