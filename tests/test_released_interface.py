"""A program that was written against surestep 0.1.0 finds every name that it may have used.

fixtures/interface-0.1.0.json lists that release's documented interface. Later code may add
optional parameters and change the defaults of settings. Annotations are not compared.
"""

import importlib
import inspect
import json
import re
import shutil
import signal
import sys
from operator import attrgetter

import numpy as np
import pytest

import surestep as ss
from surestep import maths
from tests.helpers import ROOT, run, train
from tests.worlds import Faulty, Steady

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = json.loads((FIXTURES / "interface-0.1.0.json").read_text())
Parameter = inspect.Parameter
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def public(name):
    """Return the object with a dotted name such as "maths.ReFER.loss"."""
    return attrgetter(name)(ss)


def parsed(signature):
    """Return the `inspect.Signature` for a text such as "(a, b=1, *, c=None)"."""
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None", {}))


def incompatibilities(released, today):
    """Return the reasons why a call that fits one signature may not mean the same to the other."""
    old, new = released.parameters, today.parameters
    problems = []
    for place, (name, before) in enumerate(old.items()):
        now = new.get(name)
        if before.kind in VARIADIC:
            if all(each.kind != before.kind for each in new.values()):
                problems.append(f"{before} is gone")
        elif now is None:
            problems.append(f"{name} is gone")
        elif now.kind != before.kind:
            problems.append(f"{name} is now {now.kind.description}")
        elif before.kind in POSITIONAL and list(new).index(name) != place:
            problems.append(f"{name} has moved")
        elif before.default is not Parameter.empty and now.default != before.default:
            problems.append(f"{name} has another default")
    for name, now in new.items():
        if name not in old and now.kind not in VARIADIC and now.default is Parameter.empty:
            problems.append(f"{name} is new and required")
    return problems


def flags_in(help_text):
    """Return each flag that a `--help` page lists, with whether it takes a value."""
    flags = {}
    for heading in re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE):
        for flag, value in re.findall(r"(?:^|, )(--?[\w-]+)( [^ ])?", heading):
            flags[flag] = bool(value)
    return flags


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """One object of each listed kind, obtained as a user's program would obtain it."""
    folder, found = tmp_path_factory.mktemp("interface"), {}

    class Spy(ss.Learner):
        def update(self, batch):
            step = self.trust_region_step(batch, np.arange(len(batch), dtype=np.float32))
            found.update({"Learner": self, "Learner.policy": self.policy})
            found.update({"Batch": batch, "maths.Step": step})

    class Spying(ss.Algorithm):
        learner = Spy

    def interrupt(row, agent):
        signal.raise_signal(signal.SIGTERM)

    small = {"envs": 1, "batch_size": 16, "hidden": (4,)}
    train(Steady, Spying, steps=16, **small)
    with pytest.raises(ss.EnvError) as failure:
        train(lambda: Faulty("raise"), steps=64, **small)
    with pytest.raises(ss.Interrupted) as interruption:
        train(Steady, steps=64, callback=interrupt, **small)
    agent = train(Steady, steps=16, **small)
    checkup = ss.check(lambda: Faulty("nan_reward"), steps=50)

    sweep_arguments = json.loads((FIXTURES / "0.1.0" / "sweep.json").read_text())["arguments"]
    shutil.copytree(FIXTURES / "0.1.0" / "sweep", folder / "sweep")
    sweep = ss.sweep(**sweep_arguments, out=folder / "sweep", quiet=True)

    assert run("client", "python", "--out", folder).returncode == 0
    simulator = [sys.executable, folder / "cartpole.py"]
    pole = train("CartPole-v1", steps=16, **small)
    return found | {
        "Agent": agent,
        "EnvError": failure.value,
        "Evaluation": ss.evaluate(agent, Steady, episodes=1),
        "Interrupted": interruption.value,
        "check()": checkup,
        "check().findings[0]": checkup.findings[0],
        "diagnose()[0]": ss.diagnose(FIXTURES / "0.1.0" / "trpo-adaptive")[0],
        "maths.FarCount": maths.FarCount(4),
        "maths.ReFER": maths.ReFER(2, 4),
        "maths.TrustRegion": maths.TrustRegion(),
        "serve(episodes=1)": ss.serve(launch=simulator, policy=pole, episodes=1, quiet=True),
        "sweep()": sweep,
        "sweep().ranking[0]": sweep.ranking[0],
    }


@pytest.mark.parametrize("module", RELEASED["names"])
def test_every_released_name_is_still_exported(module):
    exporter = importlib.import_module(module)
    names = RELEASED["names"][module]
    assert [x for x in names if x not in exporter.__all__ or not hasattr(exporter, x)] == []


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_function_or_constructor_takes_the_same_calls(name):
    released = parsed(RELEASED["signatures"][name])
    assert incompatibilities(released, inspect.signature(public(name))) == []


@pytest.mark.parametrize("kind", RELEASED["members"])
def test_an_object_keeps_its_documented_attributes_and_methods(kind, instances):
    instance, members = instances[kind], RELEASED["members"][kind]
    assert [name for name in members["attributes"] if not hasattr(instance, name)] == []
    for name, signature in members.get("methods", {}).items():
        today = inspect.signature(getattr(instance, name))
        assert incompatibilities(parsed(signature), today) == [], name


@pytest.mark.parametrize("name", RELEASED["bases"])
def test_a_class_keeps_the_bases_that_a_program_may_catch_or_test_for(name):
    bases = {base.__name__ for base in public(name).__mro__}
    assert set(RELEASED["bases"][name]) - bases == set()


def test_the_reasons_for_a_rejected_step_keep_their_values():
    reasons = {reason.name: reason.value for reason in maths.Rejection}
    assert RELEASED["rejections"].items() <= reasons.items()


@pytest.mark.parametrize("name", RELEASED["settings"])
def test_a_settings_class_keeps_its_fields_and_requires_none(name):
    fields = public(name).model_fields
    assert set(RELEASED["settings"][name]) - fields.keys() == set()
    assert [key for key, field in fields.items() if field.is_required()] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command, cli):
    status, help_text, _ = cli(*command.split()[1:], "--help")
    released = RELEASED["flags"][command]
    expected = dict.fromkeys(released["switches"], False) | dict.fromkeys(released["options"], True)
    assert status == 0
    assert expected.items() - flags_in(help_text).items() == set()


@pytest.mark.parametrize(
    ("today", "problems"),
    [
        ("(a, b=1, *, c=2, **more)", []),
        ("(a=0, b=1, new=0, *, newer=0, c=2, **renamed)", []),
        ("(x, b=1, *, c=2, **more)", ["a is gone", "x is new and required"]),
        ("(a, new=0, b=1, *, c=2, **more)", ["b has moved"]),
        ("(a, *, b=1, c=2, **more)", ["b is now keyword-only"]),
        ("(a, b, *, c=3, **more)", ["b has another default", "c has another default"]),
        ("(a, b=1, *, c=2)", ["**more is gone"]),
    ],
)
def test_the_comparison_of_signatures_allows_only_optional_additions(today, problems):
    assert incompatibilities(parsed("(a, b=1, *, c=2, **more)"), parsed(today)) == problems
