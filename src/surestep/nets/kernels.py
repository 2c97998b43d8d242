"""What lies between an MLP's matrix products, each as one compiled pass."""

import numpy as np

from surestep.compiler import compiled

TANH, SOFTSIGN, RELU = range(3)
ACTIVATIONS = {"tanh": TANH, "softsign": SOFTSIGN, "relu": RELU}
# A bare literal would make the arithmetic float64, and half as wide.
f32 = np.float32


@compiled
def _tanh(x: np.float32) -> np.float32:
    """Within 3e-7: Lambert's continued fraction p / q for x / 2, then the doubling formula."""
    half = min(max(f32(0.5) * x, f32(-4.6)), f32(4.6))
    square = half * half
    p = half * (f32(135135) + square * (f32(17325) + square * (f32(378) + square)))
    q = f32(135135) + square * (f32(62370) + square * (f32(3150) + square * f32(28)))
    return (p + p) * q / (p * p + q * q)


@compiled
def standardized(
    rows: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    result = np.empty(rows.shape, np.float32)
    for row in range(len(rows)):
        for column in range(len(mean)):
            value = (rows[row, column] - mean[column]) * inverse_std[column]
            result[row, column] = min(max(value, low[column]), high[column])
    return result


@compiled
def joined_outputs(
    products: np.ndarray, bias: np.ndarray, free: np.ndarray, first: int
) -> np.ndarray:
    """The last layer's outputs from column `first` on, and then the free ones."""
    outputs = np.empty((len(products), first + len(bias) + len(free)), np.float32)
    for column in range(len(bias)):
        for row in range(len(products)):
            outputs[row, first + column] = products[row, column] + bias[column]
    for column in range(len(free)):
        outputs[:, first + len(bias) + column] = free[column]
    return outputs


@compiled
def activate(values: np.ndarray, bias: np.ndarray, activation: int) -> None:
    for row in range(len(values)):
        line = values[row]
        if activation == TANH:
            for unit in range(len(line)):
                line[unit] = _tanh(line[unit] + bias[unit])
        elif activation == SOFTSIGN:
            for unit in range(len(line)):
                x = line[unit] + bias[unit]
                line[unit] = x / (f32(1) + abs(x))
        else:
            for unit in range(len(line)):
                line[unit] = max(line[unit] + bias[unit], f32(0))


@compiled
def _pulled(cotangent: np.float32, output: np.float32, activation: int) -> np.float32:
    if activation == TANH:
        return cotangent * (f32(1) - output * output)
    if activation == SOFTSIGN:
        return cotangent * ((f32(1) - abs(output)) * (f32(1) - abs(output)))
    return cotangent * f32(output > 0)  # a branch would become a masked store, which is slow


@compiled
def pull_back(
    cotangent: np.ndarray, outputs: np.ndarray, activation: int, total: np.ndarray
) -> None:
    """Multiply by the activation's slopes. `total` gets the sum over rows: the bias's gradient."""
    total[:] = 0
    for row in range(len(cotangent)):
        line, own = cotangent[row], outputs[row]
        for unit in range(len(line)):
            line[unit] = value = _pulled(line[unit], own[unit], activation)
            total[unit] += value


@compiled
def pull_back_one(
    cotangent: np.ndarray,
    weights: np.ndarray,
    outputs: np.ndarray,
    activation: int,
    total: np.ndarray,
) -> np.ndarray:
    """The same from a layer with one unit, whose product is not worth a pass of its own."""
    result = np.empty(outputs.shape, np.float32)
    total[:] = 0
    for row in range(len(cotangent)):
        line, own, above = result[row], outputs[row], cotangent[row, 0]
        for unit in range(len(line)):
            line[unit] = value = _pulled(above * weights[0, unit], own[unit], activation)
            total[unit] += value
    return result


@compiled
def split_cotangent(
    cotangent: np.ndarray, first: int, bias: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The reverse of `joined_outputs`. `bias` and `free` get their gradients."""
    pulled = np.empty((len(cotangent), len(bias)), np.float32)
    bias[:], free[:] = 0, 0
    for row in range(len(cotangent)):
        for column in range(len(bias)):
            pulled[row, column] = cotangent[row, first + column]
            bias[column] += pulled[row, column]
        for column in range(len(free)):
            free[column] += cotangent[row, first + len(bias) + column]
    return pulled


@compiled
def adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rate: float,
    epsilon: float,
) -> None:
    for index in range(len(weights)):
        slope = gradient[index]
        mean = means[index] + f32(0.1) * (slope - means[index])
        square = squares[index] + f32(0.001) * (slope * slope - squares[index])
        # A dead unit's moments would decay to subnormal numbers, on which CPUs are slow.
        means[index] = mean = mean if abs(mean) > f32(1e-30) else f32(0)
        squares[index] = square = square if square > f32(1e-32) else f32(0)
        weights[index] -= f32(rate) * mean / (np.sqrt(square) + f32(epsilon))


@compiled
def blend(weights: np.ndarray, others: np.ndarray, share: float) -> None:
    for index in range(len(weights)):
        weights[index] += f32(share) * (others[index] - weights[index])
