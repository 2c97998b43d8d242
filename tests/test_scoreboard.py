import math

import pytest

from benchmarks.scoreboard import cell, seconds_to, tables, with_result


def test_a_cell_has_the_mean_and_students_interval():
    results = [{"return": x, "seconds": 90} for x in (1000, 2000, 3000, 4000, 5000)]
    assert cell(results) == "3,000 ± 2,000 in 1:30"  # 2.776 * 1581 / sqrt(5) = 1963


@pytest.mark.parametrize(("cpu", "is_raced"), [("fast", True), ("slow", False)])
def test_only_runs_on_one_processor_race(cpu, is_raced):
    run = {"task": "Hopper-v5", "seed": 0, "return": 50, "seconds": 300, "curve": [(20, 60)]}
    ours = run | {"program": "defaults", "cpu": "fast"}
    assert ("15.0x" in tables([ours, run | {"program": "sb3-contrib", "cpu": cpu}])) == is_raced


@pytest.mark.parametrize(("goal", "seconds"), [(40, 15), (60, 30), (101, math.inf)])
def test_one_lucky_seed_does_not_win_the_race(goal, seconds):
    ours = [{"curve": [(10, 90), (20, 100)]}, {"curve": [(20, 0), (40, 100)]}]
    assert seconds_to(goal, ours) == seconds


@pytest.mark.parametrize(
    ("last_return", "longer_return", "row"),
    [
        (60, 70, "| 0:20 | 15.0x |"),
        (40, 70, "| 1:00, in runs of 3,000 steps | 5.0x |"),
        (40, 45, "| never, in runs of 3,000 steps |  |"),
    ],
)
def test_longer_runs_race_only_where_the_defaults_end_behind(last_return, longer_return, row):
    run = {"task": "Hopper-v5", "seed": 0, "return": 50, "seconds": 300, "cpu": "fast"}
    results = [
        run | {"program": "sb3-contrib"},
        run | {"program": "defaults", "curve": [(20, last_return)]},
        run | {"program": "longer", "curve": [(60, longer_return)], "steps": 3000},
    ]
    assert tables(results).endswith(row)  # and no geometric mean of one task


def test_the_peers_returns_on_any_processor_set_the_goal_but_not_the_time():
    run = {"task": "Hopper-v5", "seed": 0, "steps": 9, "program": "sb3-contrib"}
    elsewhere = run | {"return": 90, "seconds": 900, "cpu": "slow"}
    here = run | {"return": 50, "seconds": 300, "cpu": "fast"}
    ours = here | {"program": "defaults", "curve": [(20, 60), (30, 70)]}
    printed = tables(with_result([ours, elsewhere], here))
    assert "| 90 in 15:00 (B)<br>50 in 5:00 (A) |" in printed
    assert printed.endswith("| Hopper-v5 | 70 | 5:00 | 0:30 | 10.0x |")


def test_a_run_repeated_on_another_processor_counts_once_in_the_goal():
    run = {"task": "Hopper-v5", "program": "sb3-contrib", "seconds": 300}
    runs = [(0, 30, "a"), (0, 30, "b"), (0, 90, "c")]
    results = [run | {"seed": seed, "return": value, "cpu": cpu} for seed, value, cpu in runs]
    assert "| Hopper-v5 | 60 | |" in tables(results)


def test_our_new_result_replaces_the_old_one_from_any_processor():
    old = {"task": "Ant-v5", "seed": 0, "steps": 9, "program": "defaults", "cpu": "slow"}
    other_seed, new = old | {"seed": 1}, old | {"cpu": "fast"}
    assert with_result([old, other_seed], new) == [other_seed, new]
