"""Values as distributions over fixed atoms (Bellemare, Dabney and Munos 2017, arXiv 1707.06887).

A critic gives one logit for each of `ATOMS` evenly spaced values z, from -`LAST_ATOM` to
`LAST_ATOM`, and Q is the distribution's mean. The critic learns by cross-entropy, whose gradient is
bounded however wrong the critic is.

Each function is written in torch for tensors. NumPy arrays go to a compiled twin.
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
        probabilities = _softmax(logits.reshape(-1, ATOMS))
        return probabilities.reshape(logits.shape), (probabilities @ SUPPORT).reshape(
            logits.shape[:-1]
        )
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


def _softmax(logits: np.ndarray) -> np.ndarray:
    shifted = _less_the_largest(logits)
    return _divide_by_sum(np.exp(shifted, out=shifted))


@vectorized
def _less_the_largest(logits: np.ndarray) -> np.ndarray:
    """Return logits - max(logits), but at least -30: subnormal probabilities would be slow."""
    result = np.empty(logits.shape, np.float32)
    for row in range(len(logits)):
        sample, shifted, largest = logits[row], result[row], logits[row, 0]
        for atom in range(ATOMS):
            largest = sample[atom] if sample[atom] > largest else largest
        for atom in range(ATOMS):
            difference = sample[atom] - largest
            shifted[atom] = f32(-30) if difference < f32(-30) else difference
    return result


@vectorized
def _divide_by_sum(values: np.ndarray) -> np.ndarray:
    for row in range(len(values)):
        sample, total = values[row], f32(0)
        for atom in range(ATOMS):
            total += sample[atom]
        factor = f32(1) / total
        for atom in range(ATOMS):
            sample[atom] *= factor
    return values
