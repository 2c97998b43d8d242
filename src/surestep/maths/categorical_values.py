"""Values as distributions over fixed atoms (Bellemare, Dabney and Munos 2017, arXiv 1707.06887).

A critic gives one logit for each of `ATOMS` evenly spaced values z, from -`LAST_ATOM` to
`LAST_ATOM`, and Q is the distribution's mean. The critic learns by cross-entropy, whose gradient is
bounded however wrong the critic is.

Tensors take the plain torch code. NumPy arrays go to a compiled twin.
"""

import numpy as np

from surestep.maths.arrays import Array, namespace
from surestep.util.compiler import compiled, vectorized

ATOMS, LAST_ATOM = 51, 5.0
SPACING = 2 * LAST_ATOM / (ATOMS - 1)
SUPPORT = np.linspace(-LAST_ATOM, LAST_ATOM, ATOMS, dtype=np.float32)
f32 = np.float32  # a bare literal would make a kernel's arithmetic float64


def support_like(array: Array) -> Array:
    """Return the atoms z, [ATOMS], as the same kind of array and on the same device."""
    if isinstance(array, np.ndarray):
        return SUPPORT
    return namespace(array).linspace(-LAST_ATOM, LAST_ATOM, ATOMS, device=array.device)


def probabilities_and_means(logits: Array) -> tuple[Array, Array]:
    """Return p = softmax(logits) [..., ATOMS], and the means p z [...]."""
    if isinstance(logits, np.ndarray):
        probabilities, means = _probabilities_and_means(logits.reshape(-1, ATOMS))
        return probabilities.reshape(logits.shape), means.reshape(logits.shape[:-1])
    probabilities = logits.softmax(-1)
    return probabilities, probabilities @ support_like(logits)


def project(probabilities: Array, rewards: Array, discounts: Array) -> Array:
    """Return the distribution of reward + discount * z on the atoms, [batch, ATOMS].

    Each atom is moved and clipped to the support. Its mass is then split between the two atoms
    beside it, in proportion to their nearness, which keeps the mean.

    Args:
        probabilities: The distribution of z, [batch, ATOMS].
        rewards: [batch].
        discounts: [batch].
    """
    if isinstance(probabilities, np.ndarray):
        return _project(probabilities, rewards, discounts)
    moved = rewards[:, None] + discounts[:, None] * support_like(probabilities)
    distances = moved.clamp(-LAST_ATOM, LAST_ATOM)[:, :, None] - support_like(probabilities)
    shares = (1 - distances.abs() / SPACING).clamp(min=0)  # [batch, from atom, to atom]
    return (probabilities[:, :, None] * shares).sum(1)


@compiled
def _project(probabilities: np.ndarray, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    result = np.zeros(probabilities.shape, np.float32)
    for row in range(len(result)):
        first = f32((rewards[row] + LAST_ATOM * (1 - discounts[row])) / SPACING)
        if not np.isfinite(first):  # it would make an index that is out of bounds
            result[row] = np.nan
            continue
        for atom in range(ATOMS):
            place = min(max(first + discounts[row] * f32(atom), f32(0)), f32(ATOMS - 1))
            below = min(int(place), ATOMS - 2)
            upper_mass = probabilities[row, atom] * (place - f32(below))
            result[row, below] += probabilities[row, atom] - upper_mass
            result[row, below + 1] += upper_mass
    return result


@vectorized
def _probabilities_and_means(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    result, means = np.empty(logits.shape, np.float32), np.empty(len(logits), np.float32)
    for row in range(len(logits)):
        sample, shifted, largest = logits[row], result[row], logits[row, 0]
        for atom in range(ATOMS):
            largest = sample[atom] if sample[atom] > largest else largest
        for atom in range(ATOMS):
            shifted[atom] = sample[atom] - largest
    _exp(result.ravel())
    for row in range(len(logits)):
        sample, total, moment = result[row], f32(0), f32(0)
        for atom in range(ATOMS):
            total += sample[atom]
            moment += sample[atom] * SUPPORT[atom]
        factor = f32(1) / total
        means[row] = moment * factor
        for atom in range(ATOMS):
            sample[atom] *= factor
    return result, means


@vectorized
def cross_entropy_gradient(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the gradient of mean(-sum(targets log softmax(logits))) in the logits [batch, ATOMS].

    That is (softmax(logits) sum(targets) - targets) / batch. A target may be all zeros.
    """
    result, share = _probabilities_and_means(logits)[0], f32(1 / len(logits))
    for row in range(len(logits)):
        sample, target, mass = result[row], targets[row], f32(0)
        for atom in range(ATOMS):
            mass += target[atom]
        for atom in range(ATOMS):
            sample[atom] = (sample[atom] * mass - target[atom]) * share
    return result


@compiled
def means_and_slopes(logits: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means Q [batch, heads], and the gradient of sum(weights Q) in the logits.

    `logits` is [batch, heads * ATOMS], and `weights` [batch, heads]. The gradient of one Q is
    p (z - Q).
    """
    slopes, means = _probabilities_and_means(logits.reshape(-1, ATOMS))
    for row, weight in enumerate(weights.ravel()):
        sample, mean = slopes[row], means[row]
        for atom in range(ATOMS):
            sample[atom] *= (SUPPORT[atom] - mean) * weight
    return means.reshape(weights.shape), slopes.reshape(logits.shape)


@compiled
def _exp(values: np.ndarray) -> None:
    """Replace each x <= 0 by exp(x), to within 1e-6, in a loop that vectorises.

    Padé's approximant gives exp(x / 8), which is then squared three times. An x below -30 counts
    as -30, since subnormal probabilities would be slow.
    """
    for index in range(len(values)):
        x = f32(0.125) * (f32(-30) if values[index] < f32(-30) else values[index])
        square = x * x
        even = f32(30240) + square * (f32(3360) + square * f32(30))
        odd = x * (f32(15120) + square * (f32(420) + square))
        power = (even + odd) / (even - odd)
        power *= power
        power *= power
        values[index] = power * power
