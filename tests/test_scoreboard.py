from types import SimpleNamespace

from benchmarks import curve, race
from benchmarks.scoreboard import cell, returns_table, with_result


def test_a_cell_has_the_mean_and_students_interval():
    results = [{"return": x, "seconds": 90} for x in (1000, 2000, 3000, 4000, 5000)]
    assert cell(results) == "3,000 ± 2,000 in 1:30"  # 2.776 * 1581 / sqrt(5) = 1963


def test_the_peers_results_from_two_processors_are_both_kept():
    run = {"task": "Hopper-v5", "seed": 0, "steps": 9, "program": "sb3-contrib"}
    elsewhere = run | {"return": 90, "seconds": 900, "cpu": "slow"}
    here = run | {"return": 50, "seconds": 300, "cpu": "fast"}
    printed = "".join(returns_table(with_result([elsewhere], here)))
    assert "| 90 in 15:00 (A)<br>50 in 5:00 (B) |" in printed


def test_the_race_compares_median_first_times_with_the_faster_peer():
    def runs(*times):  # each reaches 1,000 at its time, and loses it again
        return [{"curve": [(1, 1, 0), (2, time, 1000), (3, 999, 0)]} for time in times]

    never = [{"curve": [(1, 1, 999)]}]
    programs = {"surestep": runs(2, 10, 11), "sb3-contrib": runs(40, 50) + never}
    first, second, _ = race.rows_of("Task", programs | {"Tianshou": runs(5, 80, 90)})
    assert first == ["Task", "1,000", "2; 10; 11", "40; 50; never", "5; 80; 90", "5.0x"]
    assert second[2:] == ["never; never; never"] * 3 + [""]


def test_a_curve_leaves_its_own_evaluations_off_the_clock(monkeypatch):
    clock = [100]
    monkeypatch.setattr(curve, "time", SimpleNamespace(time=lambda: clock[0]))
    monkeypatch.setattr(curve, "mean_return", lambda *_: clock.append(clock.pop() + 50) or 7)
    watched = curve.Curve("Task", 40, started=98)
    for steps in range(1, 45):  # a step takes a second
        clock[0] += 1
        watched.watch(steps, None)
    assert watched.points == [(steps, steps + 2, 7) for steps in range(2, 41, 2)]


def test_our_new_result_replaces_the_old_one_from_any_processor():
    old = {"task": "Ant-v5", "seed": 0, "steps": 9, "program": "defaults", "cpu": "slow"}
    other_seed, new = old | {"seed": 1}, old | {"cpu": "fast"}
    assert with_result([old, other_seed], new) == [other_seed, new]
