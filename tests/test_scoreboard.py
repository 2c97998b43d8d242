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


@pytest.mark.parametrize(
    ("last_return", "longer_return", "row"),
    [
        (60, 70, "| 0:20 | 15.0x |"),
        (40, 70, "| 1:00, in runs of 3,000 steps | 5.0x |"),
        (40, 45, "| never, in runs of 3,000 steps |  |"),
    ],
)
def test_longer_runs_race_only_where_the_defaults_end_behind(last_return, longer_return, row):
    run = {"task": "Hopper-v5", "return": 50, "seconds": 300, "cpu": "fast"}
    results = [
        run | {"program": "sb3-contrib"},
        run | {"program": "defaults", "curve": [(20, last_return)]},
        run | {"program": "longer", "curve": [(60, longer_return)], "steps": 3000},
    ]
    assert tables(results).endswith(row)  # and no geometric mean of one task
