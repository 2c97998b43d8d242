"""The natural policy gradient (Kakade 2001), with its step scaled to a KL limit.

    w' = w + sqrt(2 max_kl / (g' F^-1 g)) F^-1 g

This is TRPO's full step. No line search follows it, so the measured KL may pass `max_kl`.
"""

from surestep.algorithms.on_policy.trpo import TRPOLearner


class NPGLearner(TRPOLearner):
    """TRPO without the line search."""

    uses_line_search = False
