"""What RACER adds to V-RACER: an advantage of continuous actions, in closed form.

The learner and its loss are in `vracer.py`. With m for the policy's mean, the advantage is a
Gaussian bump around m, less the bump's mean under the policy:

    f(a) = exp(-sum((a - m)^2 / p) / 2)
    A(s, a) = K (f(a) - E[f])

The network gives the height K, and for each dimension one width p above the mean and one below it.
"""

import numpy as np

from surestep.errors import InputError
from surestep.maths.arrays import Array, namespace, softplus
from surestep.maths.distributions import Gaussian
from surestep.spaces.actions import ActionCodec

LEAST_WIDTH = 1e-6  # softplus reaches 0 in float32


def initial_outputs(actions: ActionCodec) -> np.ndarray:
    """Return the advantage head's first outputs, [1 + 2 * size]."""
    if type(actions.continuous) is not Gaussian:
        raise InputError(
            "racer's advantage needs a Gaussian over Box actions, clipped or squashed. "
            "vracer takes any distribution."
        )
    return np.r_[-1, np.ones(2 * actions.continuous_size)]


def gaussian_advantage(outputs: Array, deviations: Array, variances: Array) -> tuple[Array, Array]:
    """Return A(s, a) [batch], and its gradient in the outputs [batch, 1 + 2 * size].

    For a policy with the variances v, E[f] is the product over dimensions of
    (sqrt(p_above / (p_above + v)) + sqrt(p_below / (p_below + v))) / 2.

    Args:
        outputs: [batch, 1 + 2 * size]: K, each p above and each p below, all before softplus.
        deviations: [batch, size], a - m.
        variances: [batch, size], v.
    """
    xp, size = namespace(outputs), deviations.shape[1]
    positive, slopes = softplus(outputs)
    height, widths = positive[:, 0], positive[:, 1:] + LEAST_WIDTH
    sides = xp.hstack([deviations.clip(0, None), deviations.clip(None, 0)])
    exponents = sides**2 / (2 * widths)
    bump = xp.exp(-exponents.sum(1))

    shares = widths / (widths + xp.hstack([variances, variances]))
    roots = xp.sqrt(shares)
    sums = roots[:, :size] + roots[:, size:]
    mean = (sums / 2).prod(1)

    in_mean = mean[:, None] * roots * (1 - shares) / (2 * xp.hstack([sums, sums]))
    in_widths = height[:, None] * (bump[:, None] * exponents - in_mean) / widths
    return height * (bump - mean), xp.hstack([(bump - mean)[:, None], in_widths]) * slopes
