import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surestep.maths import trust_region
from surestep.maths.trust_region import (
    Rejection,
    TrustRegion,
    conjugate_gradient,
    trust_region_step,
)

KINDS = pytest.mark.parametrize("kind", [np.array, torch.tensor], ids=["numpy", "torch"])


def definite_matrix(size, seed):
    root = np.random.default_rng(seed).normal(size=(size, size))
    return root @ root.T / size + 0.5 * np.eye(size)


class Quadratic:
    """A linear surrogate around 0, whose true KL is `steeper` times its quadratic model."""

    def __init__(self, gradient, fisher, steeper=1.0, gain=1.0):
        self.g, self.fisher, self.steeper, self.gain = gradient, fisher, steeper, gain

    def gradient(self):
        return self.g

    def fisher_product(self, vector):
        return self.fisher @ vector

    def measure(self, x):
        return self.gain * float(self.g @ x), self.steeper * float(x @ self.fisher @ x) / 2


@KINDS
@given(size=st.integers(1, 12), seed=st.integers(0, 1000))
def test_conjugate_gradient_equals_a_dense_solve(kind, size, seed):
    matrix, target = definite_matrix(size, seed), np.random.default_rng(seed).normal(size=size)
    solution = conjugate_gradient(lambda v: kind(matrix) @ v, kind(target), 3 * size)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, target), rtol=1e-6, atol=1e-9)


@KINDS
@pytest.mark.parametrize(("scale", "target"), [(2, [2, 4]), (2, [0, 0]), (0, [2, 4])])
def test_conjugate_gradient_stays_put_when_there_is_nothing_left_to_do(kind, scale, target):
    solution = conjugate_gradient(lambda v: scale * v, kind(np.float32(target)), 100)
    assert solution.tolist() == ([value / 2 for value in target] if scale else [0, 0])


@KINDS
@pytest.mark.parametrize("length", [1e-12, 1.0, 1e12])
def test_the_full_step_is_the_natural_gradient_scaled_to_the_limit(kind, length):
    fisher, gradient = definite_matrix(5, 0), length * np.arange(1.0, 6.0)
    region = TrustRegion(max_kl=0.02, damping=0.1)
    step = trust_region_step(Quadratic(kind(gradient), kind(fisher)), kind(np.zeros(5)), region)
    natural = np.linalg.solve(fisher + 0.1 * np.eye(5), gradient)
    expected = natural * np.sqrt(0.04 / (gradient @ natural))
    np.testing.assert_allclose(step.parameters, expected, rtol=1e-6)
    assert (step.accepted, step.backtracks) == (True, 0)


def test_the_step_that_the_search_finds_is_the_one_returned():
    # The true KL is 10 times the model's, and 10 * 0.8 ** (2 * 6) is the first below 1.
    problem = Quadratic(np.ones(1), np.eye(1), steeper=10)
    step = trust_region_step(problem, np.zeros(1), TrustRegion(max_kl=0.5, damping=0))
    assert step.backtracks == 6
    assert step.parameters[0] == pytest.approx(0.8**6)
    assert (step.kl, step.improvement) == pytest.approx((5 * 0.8**12, 0.8**6))


@KINDS
@pytest.mark.parametrize(
    ("gradient", "fisher", "changes", "reason"),
    [
        (0.0, 1.0, {}, Rejection.NO_GRADIENT),
        (np.nan, 1.0, {}, Rejection.NOT_FINITE),
        (1.0, 0.0, {}, Rejection.NO_CURVATURE),
        (1.0, -1.0, {}, Rejection.NO_CURVATURE),
        (1.0, np.nan, {}, Rejection.NO_CURVATURE),
        (1.0, 1.0, {"steeper": 1e9}, Rejection.KL_TOO_LARGE),
        (1.0, 1.0, {"steeper": np.nan}, Rejection.NOT_FINITE),
        (1.0, 1.0, {"gain": -1}, Rejection.NO_IMPROVEMENT),
        (1.0, 1.0, {"gain": 0.09}, Rejection.NO_IMPROVEMENT),
    ],
)
def test_a_step_that_cannot_be_found_is_rejected_with_its_reason(
    kind, gradient, fisher, changes, reason
):
    problem = Quadratic(kind(np.array([gradient])), kind(np.array([[fisher]])), **changes)
    start = kind(np.zeros(1))
    step = trust_region_step(problem, start, TrustRegion(damping=0, accept_ratio=0.1))
    assert (step.rejection, step.kl, step.accepted) == (reason, 0, False)
    assert step.parameters is start
    assert start.tolist() == [0]


def test_the_file_imports_only_torch_and_the_standard_library():
    tree = ast.parse(Path(trust_region.__file__).read_text(), feature_version=(3, 9))
    nodes = list(ast.walk(tree))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}


# A vector of one number, since that Python has no torch here.
ON_OLD_PYTHON = """
import sys
from trust_region import TrustRegion, trust_region_step

class Number(float):
    def __matmul__(self, other):
        return Number(float(self) * other)

for name in "add radd sub mul rmul truediv".split():
    def operation(self, other, plain=getattr(float, "__%s__" % name)):
        return Number(plain(self, other))
    setattr(Number, "__%s__" % name, operation)

class Truth(int):
    __and__ = lambda self, other: Truth(self and other)
    __invert__ = lambda self: Truth(not self)

Number.__gt__ = lambda self, other: Truth(float(self) > float(other))

class Problem:
    gradient = lambda self: Number(3)
    fisher_product = lambda self, vector: vector * 4
    measure = lambda self, x: (3 * float(x), 1.9 * float(x) ** 2)

step = trust_region_step(Problem(), Number(0), TrustRegion(max_kl=0.5, damping=0))
print(sys.version_info[1], float(step.parameters))
"""


def test_the_file_runs_alone_on_python_3_9():
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = [*pyenv.glob("versions/3.9*/bin/python"), shutil.which("python3.9")]
    if not found[0] or subprocess.run([found[0], "-V"], capture_output=True).returncode:
        pytest.skip("Python 3.9 is not installed")
    shutil.copy(trust_region.__file__, "trust_region.py")
    result = subprocess.run([found[0], "-c", ON_OLD_PYTHON], capture_output=True, text=True)
    assert result.stdout == "9 0.5\n", result.stderr  # 4 x^2 / 2 = 0.5
