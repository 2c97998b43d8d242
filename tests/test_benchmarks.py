"""The benchmarks use internals, and run too seldom for anyone to notice a break."""

import importlib
import json
import pkgutil
import sys

import numpy as np
import pytest
from scipy import stats

import benchmarks
from benchmarks import velocity
from benchmarks.measure import measure
from benchmarks.suite import summary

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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_the_lagrangian_baseline_takes_the_place_of_the_constrained_step():
    own, baseline = (velocity.train("Hopper-v4", x, 0, 8192) for x in ("trpo", "lagrangian"))
    assert min(own["return"], baseline["return"]) > 0  # Hopper is paid for each step that it stands
    assert own != baseline


def test_the_suites_summary_is_scipys_trimmed_mean_with_seeds_drawn_within_each_task():
    scores = np.random.default_rng(0).normal(size=(8, 5))
    mean, low, high = summary(scores)
    assert mean == pytest.approx(stats.trim_mean(scores, 0.25, None))
    assert low < mean < high
    assert summary(np.arange(8.0)[:, None].repeat(5, 1)) == (3.5, 3.5, 3.5)
