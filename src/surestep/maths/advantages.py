"""The closed-form values and advantages of RACER and NAF.

Each function also returns the result's gradient in the network's outputs, row by row.
"""

from surestep.maths.arrays import Array, namespace

_LEAST_WIDTH = 1e-6  # softplus reaches 0 in float32


def stretched_value(outputs: Array) -> tuple[Array, Array]:
    """sign(x) (100 (|x| + 51) - 100 sqrt(2601 + 100 |x|)), as in smarties.

    Its slope grows from 2 to 100, so that values reach the hundreds from a small first output.
    """
    size = abs(outputs)
    root = (2601 + 100 * size) ** 0.5
    # The difference as written would cancel to three digits.
    return 100 * outputs * (size + 2) / (size + 51 + root), 100 - 5000 / root


def bump_advantage(outputs: Array, deviations: Array, variances: Array) -> tuple[Array, Array]:
    """RACER's K (exp(-sum((a - m)^2 / p) / 2) - its mean under the policy).

    `outputs` are K, then each p above the mean, then each p below it, all before softplus.
    """
    xp, size = namespace(outputs), deviations.shape[1]
    positive, slopes = _softplus(outputs)
    height, widths = positive[:, 0], positive[:, 1:] + _LEAST_WIDTH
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


def quadratic_advantage(
    outputs: Array, deviations: Array, places: Array
) -> tuple[Array, Array, Array]:
    """NAF's -(a - m)' L L' (a - m) / 2, and its gradients in `outputs` and in m.

    `outputs` are the diagonal of L before softplus, then what lies below it. `places` holds the
    index of each in the flattened L.
    """
    xp, (rows, size) = namespace(outputs), deviations.shape
    diagonal, slopes = _softplus(outputs[:, :size])
    factor = xp.zeros((rows, size * size), dtype=outputs.dtype, device=outputs.device)
    factor[:, places] = xp.hstack([diagonal, outputs[:, size:]])
    factor = factor.reshape(rows, size, size)
    image = xp.einsum("ri,rij->rj", deviations, factor)
    in_outputs = -deviations[:, places // size] * image[:, places % size]
    in_outputs[:, :size] *= slopes
    return -0.5 * (image**2).sum(1), in_outputs, xp.einsum("rij,rj->ri", factor, image)


def _softplus(values: Array) -> tuple[Array, Array]:
    xp = namespace(values)
    result = values.clip(0, None) + xp.log1p(xp.exp(-abs(values)))
    return result, xp.exp(values - result)
