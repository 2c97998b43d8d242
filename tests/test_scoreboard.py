import math

import pytest

from benchmarks.scoreboard import cell, race, tables


def test_a_cell_has_the_mean_and_students_interval():
    results = [{"return": x, "seconds": 90} for x in (1000, 2000, 3000, 4000, 5000)]
    assert cell(results) == "3,000 ± 2,000 in 1:30"  # 2.776 * 1581 / sqrt(5) = 1963


@pytest.mark.parametrize(("cpu", "is_raced"), [("fast", True), ("slow", False)])
def test_only_runs_on_one_processor_race(cpu, is_raced):
    run = {"task": "Hopper-v5", "return": 50, "seconds": 300, "curve": [(20, 60)]}
    ours = run | {"program": "defaults", "cpu": "fast"}
    assert ("15.0x" in tables([ours, run | {"program": "sb3-contrib", "cpu": cpu}])) == is_raced


@pytest.mark.parametrize(("goal", "seconds"), [(40, 15), (60, 30), (101, math.inf)])
def test_one_lucky_seed_does_not_win_the_race(goal, seconds):
    ours = [{"curve": [(10, 90), (20, 100)]}, {"curve": [(20, 0), (40, 100)]}]
    assert race(ours, [{"return": goal, "seconds": 300}]) == (goal, 300, seconds)
