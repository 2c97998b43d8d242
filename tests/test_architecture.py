"""What docs/architecture.md promises to someone who reads or extends the code."""

import ast
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import surestep as ss
from tests import worlds
from tests.helpers import ROOT, TINY, agent_for, collect, sampler_for, train

SOURCE = Path(ss.__file__).parent
FILES = [path for path in SOURCE.rglob("*.py") if "clients" not in path.parts]


def calls_within(work):
    """The (file, function) of each call into the package."""
    seen = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(SOURCE)):
            seen.add(
                (str(Path(frame.f_code.co_filename).relative_to(SOURCE)), frame.f_code.co_name)
            )

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return seen


TEXTBOOK = {"reuse": 0, "bound_penalty": 0, "seek_novelty": False, "center_rewards": False}
TEXTBOOK |= {"hold_when_solved": False}


@pytest.mark.parametrize(("settings", "most_files"), [(TEXTBOOK, 22), ({}, 27)])
def test_a_trpo_update_runs_the_public_maths_in_few_files(settings, most_files):
    with sampler_for("HalfCheetah-v5") as sampler:
        agent = agent_for(sampler, **settings)
        batch = collect(sampler, agent, 256).batch
    calls = calls_within(lambda: agent.learn(batch))
    for name in ("gae", "fisher_product", "trust_region_step", "conjugate_gradient"):
        code = getattr(ss.maths, name).__code__
        assert (str(Path(code.co_filename).relative_to(SOURCE)), name) in calls
    assert len({file for file, _ in calls}) <= most_files


def test_vracers_stored_targets_are_the_public_retrace():
    settings = {**TINY, "steps": 200, "normalize_rewards": False, "output_gain": 1}
    replay = train(worlds.Drift, "vracer", **settings).learner.replay
    tail = int(np.argmax(replay.is_tail(np.arange(replay.used))))
    rewards, values, _, ratios, targets = replay.numbers[tail - 40 : tail].T  # its time limit
    expected = ss.maths.retrace(rewards, values, ratios, replay.numbers[tail, 1], gamma=0.995)
    assert targets == pytest.approx(expected, rel=1e-4)


def test_the_off_policy_base_knows_nothing_of_refer():
    for name in ("learner", "schedule", "networks"):
        text = (SOURCE / "algorithms" / "off_policy" / f"{name}.py").read_text()
        assert not re.search(r"(?i)\bref-?er|retrace", text), name
    assert not re.search(r"(?i)\bref-?er", (SOURCE / "data" / "replay_buffer.py").read_text())


def test_every_class_has_a_docstring_and_few_ancestors():
    def depth(kind):
        # Settings only configures pydantic's BaseModel, and has no fields.
        own = [
            x
            for x in kind.__bases__
            if x.__module__.startswith("surestep.") and x.__name__ != "Settings"
        ]
        return 1 + max(map(depth, own), default=0)

    for path in FILES:
        classes = [x for x in ast.parse(path.read_text()).body if isinstance(x, ast.ClassDef)]
        parts = path.relative_to(SOURCE.parent).with_suffix("").parts
        for node in classes:
            assert ast.get_docstring(node), f"{path.name}: {node.name}"
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            assert depth(getattr(module, node.name)) <= 3, node.name


def test_no_two_modules_import_each_other():
    """Also under TYPE_CHECKING or within a function, where Python would not notice."""
    import grimp

    graph = grimp.build_graph("surestep", cache_dir=None)
    # The two public packages import their contents for type checkers, and load them lazily.
    for package in ("surestep", "surestep.maths"):
        for imported in graph.find_modules_directly_imported_by(package):
            graph.remove_import(importer=package, imported=imported)
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module):
            assert not graph.chain_exists(importer=imported, imported=module), (module, imported)


@pytest.fixture
def edited(tmp_path):
    """Runs Python on a copy of the source, which the test may edit."""
    package = shutil.copytree(SOURCE, tmp_path / "source" / "surestep")

    def run(*arguments):
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(package.parent), str(ROOT)]),
        }
        result = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return package, run


def add_line(path, after, line):
    text = path.read_text()
    assert text.count(after) == 1
    path.write_text(text.replace(after, f"{after}{line}\n"))


def block_of_the_docs(holding):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.S)
    (block,) = (each for each in blocks if holding in each)
    return block


COSTS = """
import json
import gymnasium as gym
import numpy as np
import surestep as ss
from tests import worlds
from tests.helpers import TINY, agent_for, collect, sampler_for, train
from tests.multi_agent import Relay

class Costly(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": result[0] + 0.5} if result[0] % 2 else {}

class CostlyRelay(Relay):
    def step(self, actions):
        *result, infos = super().step(actions)
        return *result, {name: infos.get(name, {}) | {"cost": 7} for name in {*infos, *actions}}

def make():
    return Costly(worlds.Steady(length=3, counter=True))

found = {}
for name, env, workers in [
    ("local", make, 1),
    ("workers", make, 2),
    ("vector", gym.vector.SyncVectorEnv([make] * 2), 1),
    ("same step", gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep"), 1),
    ("agents", CostlyRelay, 1),
]:
    with sampler_for(env, envs=2, workers=workers) as sampler:
        batch = collect(sampler, agent_for(sampler), 3).batch
    found[name] = batch[:3].cost.tolist()

agent = ss.Agent(ss.TRPO(batch_size=1), make().observation_space, make().action_space)
agent.learn = lambda batch: found.update(own_loop=batch.cost.tolist())
agent.act(0)
agent.observe(1, 1, False, False)

train(make, "racer", steps=200, out="run", **TINY)
sample = ss.resume("run", make).learner.replay.sample(50, np.random.default_rng(0))
found["replay"] = sorted({*zip(sample.observations.argmax(1).tolist(), sample.cost.tolist())})
found["in a loss"] = ss.resume("run", make).learner.replay.read(np.arange(3)).info["cost"].tolist()
found["older run"] = float(ss.resume("older", quiet=True).learner.replay.arrays["cost"].max())
print(json.dumps(found))
"""


@pytest.mark.slow
def test_one_line_adds_a_per_step_field(edited):
    package, run = edited
    line = block_of_the_docs("PerStep").rstrip()
    add_line(package / "data" / "batch.py", "    episode_returns: np.ndarray\n", f"    {line}")
    train(f"{ROOT}/tests/worlds.py:Drift", "vracer", steps=230, out="older", **TINY)
    Path("costs.py").write_text(COSTS)
    assert json.loads(run("costs.py")) == {
        **{name: [1.5, 0, 3.5] for name in ("local", "workers", "vector", "same step")},
        "agents": [7, 7, 7],
        "own_loop": [0],
        "replay": [[0, 1.5], [1, 0], [2, 3.5]],
        "in a loss": [1.5, 0, 3.5],
        "older run": 0,
    }


@pytest.mark.slow
def test_one_file_and_one_line_add_an_algorithm(edited):
    package, run = edited
    (package / "algorithms" / "off_policy" / "awr.py").write_text(block_of_the_docs("class AWR("))
    add_line(
        package / "registry.py", "BUILT_IN = {\n", "    " + block_of_the_docs('"awr": ').strip()
    )
    command = "-m", "surestep"
    assert "--temperature" in run(*command, "train", "--algo", "awr", "--help")
    flags = "--algo", "awr", "--temperature", "0.5", "--warmup-steps", "500", "--batch-size", "64"
    run(*command, "train", "CartPole-v1", *flags, "--steps", "600", "--out", "run")
    run(*command, "resume", "run", "--steps", "6000")
    assert json.loads(run(*command, "eval", "run", "--json"))["mean"] > 100  # random play gets 22
    check = "import surestep as ss; print(ss.Agent.load('run').algorithm.temperature, ss.AWR.name)"
    assert run("-c", check).split() == ["0.5", "awr"]
    default = "import sys, surestep as ss; ss.train('CartPole-v1', steps=64); print(*sys.modules)"
    assert not {"torch", "numba"} & set(run("-c", default).split())
