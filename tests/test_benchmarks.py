"""The benchmarks use internals, and run too seldom for anyone to notice a break."""

import importlib
import json
import pkgutil
import sys

import pytest

import benchmarks
from benchmarks.measure import measure

MODULES = [each.name for each in pkgutil.iter_modules(benchmarks.__path__) if not each.ispkg]


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


@pytest.mark.slow
def test_the_simulator_benchmark_measures_both_sides():
    told = measure(sys.executable, "-m", "benchmarks.simulator", "CartPole-v1", "--steps", 1)
    rates = json.loads(told.lines[-1])
    assert rates.keys() == {"bare", "rollouts"}
    assert min(rates.values()) > 0
