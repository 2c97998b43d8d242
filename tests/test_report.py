import json
import math
import os
import re
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.image import imread
from scipy import stats
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import surestep as ss
from surestep.diagnostics.history import Histories
from surestep.diagnostics.metrics import METRICS, Metric
from surestep.reporting.comparison import align_curves, compare, estimate, run_folders
from surestep.storage.run_folder import SHARED_POLICY, RunFolder
from tests.browser import chromium, show
from tests.helpers import (
    SMALL,
    SMALL_FLAGS,
    TINY,
    WORLDS,
    rows_in,
    start,
    stop_at,
    train,
    wait_for_rows,
)
from tests.worlds import Steady

HOSTILE = "<script>alert(1)<script> \"'&amp; {{7*7}} $x^$ =1+1"


def written_run(name, returns, settings="", **more):
    Path(name).mkdir(parents=True, exist_ok=True)
    Path(name, "settings.toml").write_text(f'env = "Toy-v0"\n{settings}')
    rows = (
        {"steps": 100 * n, "seconds": n, "episodes": n, "episode_return": value, **more}
        for n, value in enumerate(returns, 1)
    )
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def window():
    with chromium() as window:
        yield window


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    for seed in range(3):
        train("Pendulum-v1", steps=2048, seed=seed, out=runs / f"trpo-{seed}", **SMALL)
    train("Pendulum-v1", "vracer", steps=2500, out=runs / HOSTILE, **TINY)
    train("MountainCar-v0", steps=4096, seek_novelty=False, out=runs / ("long" * 40), **SMALL)
    with (runs / HOSTILE / "settings.toml").open("a") as file:
        file.write("[more]\n'<img src=//a.invalid/x>' = '</table><b>'\n")
    return ss.report(runs)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_is_quiet_offline_and_readable(window, page, width):
    window.get_log("performance")
    show(window, page, width)
    assert window.get_log("browser") == []
    events = [json.loads(each["message"])["message"] for each in window.get_log("performance")]
    sent = [x["params"]["request"]["url"] for x in events if x["method"].endswith("WillBeSent")]
    assert [url for url in sent if not url.startswith("data:")] == [page.as_uri()]
    assert window.execute_script("return document.documentElement.scrollWidth") <= width
    ranking = window.find_element("class name", "ranking").rect
    assert ranking["x"] + ranking["width"] <= width - 15
    heights = window.execute_script(
        "return [...document.querySelectorAll('text')].map(x => x.getBoundingClientRect().height)"
    )
    assert min(heights) >= 11
    titles = {each.text for each in window.find_elements("tag name", "figcaption")}
    assert titles >= {"Return by steps", "Return by wall time", "KL against its limit"}
    assert titles >= {"Beta", "Far fraction", "c_max", "KL", "Where the time went"}


def test_users_text_stays_text(window, page):
    show(window, page, 1280)
    assert window.find_elements("css selector", "script, img") == []
    text = window.find_element("tag name", "body").text
    assert HOSTILE in text
    assert "</table><b>" in text
    assert "Rewards are constant" in text


@pytest.mark.slow
def test_a_png_is_made_by_its_suffix(page, cli):
    assert cli("report", page.parent, "--out", "a.PNG")[:2] == (0, "Wrote a.PNG\n")
    assert imread("a.PNG", "png").std() > 0.05


def test_seeds_of_one_setting_are_pooled_and_ranked():
    for seed, value in enumerate([0, 10, 20, 1000]):
        written_run(f"a{seed}", [0, value], f"gamma = 0.9\nseed = {seed}\nworkers = {seed + 1}")
    written_run("b", [500] * 9 + [16], "gamma = 0.8")
    (comparison,) = compare(run_folders(["."]))
    ranking = [(each.name, len(each.seeds), each.score.mean) for each in comparison.groups]
    assert ranking == [("b", 1, 16), ("gamma = 0.9", 4, 15)]
    assert comparison.differing == ["gamma"]


def test_the_estimate_is_scipys():
    values = np.random.default_rng(1).exponential(size=22)
    theirs = stats.bootstrap(
        [values],
        lambda x, axis: stats.trim_mean(x, 0.25, axis),
        method="percentile",
        random_state=0,
    ).confidence_interval
    mean, *interval = estimate(np.append(values, np.nan))
    assert mean == pytest.approx(stats.trim_mean(values, 0.25))
    assert interval == pytest.approx(list(theirs), rel=0.06)


def test_a_short_run_is_not_drawn_past_its_end_and_no_peak_is_averaged_away():
    x = np.arange(3000.0)
    grid, columns = align_curves([(x, 1.0 * (x == 1234)), (x[:1000], x[:1000])], largest=True)
    assert columns[:, 0].max() == 1
    assert np.isnan(columns[grid > 1020, 1]).all()
    assert not np.isnan(columns[grid < 990, 1]).any()


@pytest.mark.slow
def test_100_000_rows_make_a_small_page():
    returns = np.random.default_rng(0).normal(size=100_000).tolist()
    written_run("run", returns, kl=0.005, max_kl=0.01)
    assert ss.report("run").stat().st_size < 200_000


def test_a_run_in_progress_is_reported_and_goes_on():
    with start("train", "CartPole-v1", "--out", "run", "--workers", 1, *SMALL_FLAGS) as process:
        wait_for_rows("run", 3)
        text = ss.report("run").read_text()
        assert process.poll() is None
        process.kill()
    assert "1 unfinished" in text
    assert "Return by steps" in text


class Costly(ss.Learner):
    def update(self, batch):
        return {"cost": -0.25}


class CostlyAlgorithm(ss.Algorithm):
    learner = Costly


@pytest.mark.draws
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_metric_is_shown_everywhere_once_the_table_declares_it(is_declared, monkeypatch, capsys):
    if is_declared:
        cost = Metric("price", in_progress=True, panel="mean cost", title="Cost", chart="Falls.")
        monkeypatch.setitem(METRICS, "cost", cost)
    figures, savefig = [], Figure.savefig

    def keep_and_save(figure, *arguments, **options):
        figures.append(figure)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", keep_and_save)
    small = {"steps": 512, "batch_size": 256, "envs": 4, "workers": 1}
    ss.train("CartPole-v1", CostlyAlgorithm, out="run", verbose=True, **small)
    lines = [line for line in capsys.readouterr().err.splitlines() if "price -0.25" in line]
    panels = {axes.get_ylabel(): axes for axes in figures[-1].axes}
    shown = {
        "verbose": any(line.startswith("update 2") for line in lines),
        "progress": any("steps/s" in line for line in lines),
        "curve": "mean cost" in panels,
        "report": "<figcaption>Cost</figcaption>" in ss.report("run").read_text(),
    }
    assert shown == dict.fromkeys(shown, is_declared)
    if is_declared:
        assert panels["mean cost"].lines[0].get_xydata().tolist() == [[256, -0.25], [512, -0.25]]
        assert Histories.read(RunFolder(Path("run")))[SHARED_POLICY]["cost"].tolist() == [
            -0.25,
            -0.25,
        ]


JUNK = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3)


@pytest.mark.filterwarnings("error")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.dictionaries(st.sampled_from([*METRICS]), JUNK), max_size=30), st.integers(0, 2))
def test_odd_or_torn_rows_do_not_stop_a_report(rows, stride):
    written_run("run", [], 'algo = "gone.py:Mine"\nsteps = "many"')
    lines = [json.dumps({"steps": n * stride} | row) for n, row in enumerate(rows)]
    Path("run/metrics.jsonl").write_text("\n".join([*lines, "[1]", '{"steps": 1']))
    assert not re.search(r"\bnan\b", ss.report("run").read_text())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["empty"], "empty holds no run"),
        (["run/settings.toml"], "is a file"),
        (["run", "--out", "run/metrics.jsonl"], "must end in .html or .png"),
    ],
)
def test_bad_input_is_named(cli, arguments, words):
    written_run("run", [1])
    Path("empty").mkdir()
    status, _, errors = cli("report", *arguments)
    assert status == 2
    assert words in errors


def test_the_time_spent_adds_up_to_the_runs():
    train("CartPole-v1", steps=8192, eval_every=4096, out="run", **SMALL)
    spent = json.loads(Path("run/timing.json").read_text())
    assert set(spent) == {"collecting", "learning", "evaluating", "saving"}
    before_last_evaluation = rows_in("run")[-1]["seconds"]
    assert sum(spent.values()) - spent["evaluating"] <= before_last_evaluation
    assert min(spent.values()) > 0


def scalars(folder, tag):
    events = EventAccumulator(f"{folder}/tensorboard").Reload()
    return [(x.step, x.tensor_proto.float_val[0]) for x in events.Tensors(tag)]


def test_tensorboard_gets_each_row_once_across_a_resume():
    def callback(row, agent):
        row["mine"] = math.sqrt(row["steps"])
        return stop_at(512)(row, agent)

    train("CartPole-v1", steps=1024, out="run", tensorboard=True, callback=callback, **SMALL)
    ss.resume("run", quiet=True)
    expected = [(row["steps"], pytest.approx(row["kl"])) for row in rows_in("run")]
    assert scalars("run", "kl") == expected
    assert scalars("run", "mine")[0] == (256, 16)
    written_run("old", [3, None, 5])
    ss.report("old", tensorboard=True)
    assert scalars("old", "episode_return") == [(100, 3), (300, 5)]
    with pytest.raises(ss.InputError, match="tensorboard needs out"):
        train("CartPole-v1", tensorboard=True)


def test_runs_are_pooled_by_their_code_however_it_was_passed():
    def pools():
        groups = (x for each in compare(run_folders(["runs"])) for x in each.groups)
        return sorted([seed.name.rpartition("/")[2] for seed in x.seeds] for x in groups)

    def closure(length):
        return lambda: Steady(length)

    def from_flags(length, seed=0):
        flags = Namespace(length=length, seed=seed)
        return lambda: Steady(flags.length)

    envs = {"a0": Steady, "a1": f"{WORLDS}:Steady", "a2": "tests.worlds:Steady"}
    envs |= {"b0": lambda: Steady(3), "b1": lambda: Steady(3), "c0": lambda: Steady(4)}
    envs |= {"d0": closure(3), "d1": closure(3), "e0": closure(4)}
    envs |= {"f0": Steady(3), "f1": Steady(3), "g0": Steady(4)}
    envs |= {"h0": from_flags(3), "h1": from_flags(3, seed=1), "i0": from_flags(4)}
    for name, env in envs.items():
        train(env, seed=int(name[1]), steps=8, envs=1, out=f"runs/{name}")
    assert pools() == [[x for x in envs if x[0] == letter] for letter in "abcdefghi"]


@pytest.mark.parametrize("fate", ["renamed", "deleted"])
def test_tensorboard_follows_a_run_folder_that_goes(fate):
    def remove(row, _):
        if row["steps"] == 64:
            os.rename("run", "moved") if fate == "renamed" else shutil.rmtree("run")

    settings = {"steps": 128, "envs": 2, "batch_size": 32, "callback": remove}
    train("CartPole-v1", out="run", tensorboard=True, **settings)
    logged = scalars("moved" if fate == "renamed" else "run", "kl")
    assert [steps for steps, _ in logged] == [32, 64, 96, 128]
