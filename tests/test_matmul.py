"""The compiled matrix product, against NumPy's in float64."""

import itertools

import numpy as np
import pytest

from surestep.nets.numpy import matmul as module
from tests.helpers import random_rows


def matmul(a, b, out=None):
    out = np.empty((len(a), b.shape[1]), np.float32) if out is None else out
    module.matmul(a, b, out)
    return out


def test_every_shape_and_layout_gives_numpys_product():
    for rows, depth, columns in itertools.product((0, 1, 5, 6, 13), (0, 1, 19), (1, 16, 32, 51)):
        a, b = random_rows(rows, depth), random_rows(depth, 2 * columns)[:, columns:]
        expected = a.astype(np.float64) @ b
        for operands in ((a, b), (a, np.asfortranarray(b)), (np.asfortranarray(a), b.copy())):
            assert matmul(*operands) == pytest.approx(expected, abs=1e-5)


def test_it_writes_nothing_outside_its_result():
    memory = np.full(20 * 51, 7, np.float32)
    matmul(random_rows(7, 9), random_rows(9, 51), out=memory[51 : 8 * 51].reshape(7, 51))
    assert (np.delete(memory, slice(51, 8 * 51)) == 7).all()


def test_a_rows_result_does_not_depend_on_its_batch():
    a, b = random_rows(20, 40), random_rows(40, 51)
    assert np.array_equal(matmul(a, b)[7:10], matmul(a[7:10], b))


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        matmul(random_rows(2, 3), random_rows(4, 5))
