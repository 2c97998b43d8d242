"""Which trials a sweep is made of, and the settings of each."""

import hashlib
import importlib.util
import itertools
import json
import math
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from surestep.envs.contract import spaces_of
from surestep.envs.recipe import EnvRecipe
from surestep.errors import InputError, brief, log, missing_extra
from surestep.settings.catalogue import ALGORITHMS, algorithm_class
from surestep.settings.objects import lost_object, written
from surestep.settings.plan import RUN_GROUPS, Plan, gather, merge, pick, setting_names
from surestep.settings.record import written_settings
from surestep.settings.run import INCIDENTAL, Experiment, Operation
from surestep.settings.sweeping import ENV_ARG, MAX_RUNS, Range, SweepSettings, layer_of, space_of
from surestep.storage.run_folder import file_stem
from surestep.sweeping.ledger import Ledger, Trial

if TYPE_CHECKING:
    from surestep.sweeping.tuner import Tuner

ATTEMPTS_AT_A_NEW_TRIAL = 200
Choice = dict[str, Any]


class Design:
    """Whatever is wrong with the settings is refused here, before any run starts."""

    def __init__(self, given: dict[str, Any], options: SweepSettings) -> None:
        self._given, self._options = given, options
        self._plans: dict[str, Plan] = {}
        self.common = common = gather(given)
        algorithms = *ALGORITHMS.values(), algorithm_class(common.get("algo", "trpo"))
        self.space = space_of(
            options.vary, ["algo", "preset", *setting_names(*RUN_GROUPS, *algorithms)]
        )
        self.operation, self.first_seed = pick(Operation, common), pick(Experiment, common).seed
        for name in self.space.keys() & given.keys() - {"env"}:
            raise InputError(f"{name} is both given and varied. Put that value among the others.")
        self.space = {name: self._typed(name, values) for name, values in self.space.items()}
        self.tuner = self._tuner() if options.tune else None
        self._first = self._tuned_checks() if options.tune else self._grid()
        for choice in self._first:
            self.plan(choice)

    @property
    def seeds(self) -> list[str]:
        return [str(self.first_seed + number) for number in range(self._options.seeds)]

    def plan(self, choice: Choice) -> Plan:
        key = repr(choice)
        if key not in self._plans:
            values = gather(merge(self._given, layer_of(choice))) if choice else dict(self.common)
            values.pop("out", None)
            plan = Plan.from_values(values)
            recipe = EnvRecipe.of(plan.env)
            if recipe.is_instance:
                raise InputError("A sweep needs many environments. Pass a function that makes one.")
            self._plans[key] = replace(plan, env=recipe.settings)
        return self._plans[key]

    def choice_of(self, trial: Trial) -> Choice:
        """With the Python objects that a stored trial could only name."""
        choice = dict(trial.choice)
        for name, values in self.space.items():
            if isinstance(values, list) and choice.get(name) in written(values):
                choice[name] = values[written(values).index(choice[name])]
        return choice

    def settings(self, choice: Choice) -> dict[str, Any]:
        values = written_settings(self.plan(choice).values())
        return {k: v for k, v in values.items() if k not in INCIDENTAL}

    def default_folder(self) -> Path:
        """The same for the same command, so that it continues; unless that cannot be told."""
        settings = self.settings(self._first[0])
        fixed = {name: settings[name] for name in settings.keys() & self.common.keys()}
        fixed |= {ENV_ARG + key: value for key, value in fixed.pop("env_args", {}).items()}
        fixed = {name: value for name, value in fixed.items() if name not in self.space}
        facts = json.dumps([fixed, sorted(self.space), bool(self.tuner)], sort_keys=True)
        label = file_stem(EnvRecipe.of(self.plan(self._first[0]).env).label)
        if lost_object(settings):  # two functions of one name may differ
            facts = uuid.uuid4().hex
        return Path("runs", f"{label}-sweep-{hashlib.sha256(facts.encode()).hexdigest()[:6]}")

    def refuse_if_changed(self, ledger: Ledger) -> None:
        for trial in ledger.trials:
            if lost_object(choice := self.choice_of(trial)):  # it is no longer among the values
                continue
            was, now = trial.settings, self.settings(choice)
            for name in (name for name in was if was[name] != now.get(name)):
                raise _changed(ledger, name, was[name], now.get(name))
            for name in (now.keys() - was.keys()) & (self.common.keys() | {"env_args"}):
                raise _changed(ledger, name, None, now[name])

    def trials(self, ledger: Ledger) -> Iterator[Trial]:
        if self.tuner is None:
            trials = (self._trial(ledger, choice) for choice in self._first)
            yield from {trial.name: trial for trial in trials}.values()
            return
        yield from list(ledger.trials)
        while len(ledger.trials) < (self._options.tune or 0):
            suggestions = (
                self.tuner.suggestion(ledger.trials, attempt) if ledger.trials else {}
                for attempt in range(ATTEMPTS_AT_A_NEW_TRIAL)
            )
            choice = next((x for x in suggestions if not ledger.find(self.settings(x))), None)
            if choice is None:
                log.warning(f"There are no further settings to try after {len(ledger.trials)}.")
                return
            yield self._trial(ledger, choice)

    def names_of_code(self) -> list[Any]:
        plans = self._plans.values()
        return [
            y for x in plans for y in (x.env.env, *x.env.wrappers, x.experiment.network, x.algo)
        ]

    def described(self) -> str:
        lines = [
            f"{name}: "
            + (f"{x.low}..{x.high}" if isinstance(x, Range) else ", ".join(map(str, written(x))))
            for name, x in self.space.items()
        ]
        count = self._options.tune or len(self._first)
        return "\n".join([*lines, f"Trials: {count}. Seeds of each: {', '.join(self.seeds)}."])

    def _trial(self, ledger: Ledger, choice: Choice) -> Trial:
        settings = self.settings(choice)
        known = next((x for x in ledger.trials if x.choice == written(choice)), None)
        return known or ledger.find(settings) or ledger.add(written(choice), settings)

    def _typed(self, name: str, values: list[Any] | Range) -> list[Any] | Range:
        """A range is of whole numbers if its setting is."""
        if not isinstance(values, Range) or name.startswith(ENV_ARG):
            return values
        others = {k: x[0] for k, x in self.space.items() if isinstance(x, list)}
        ends = [self.plan(others | {name: x}).values().get(name) for x in (values.low, values.high)]
        if not all(type(end) in (int, float) for end in ends):
            raise InputError(f"{name} is no single number, so it has no range. List its values.")
        return Range(*cast(list[float], ends))

    def _grid(self) -> list[Choice]:
        lists = {name: x for name, x in self.space.items() if isinstance(x, list)}
        for name in self.space.keys() - lists.keys():
            raise InputError(f"A range of {name} needs --tune. For a grid, list its values.")
        if (runs := self._options.seeds * math.prod(map(len, lists.values()))) > MAX_RUNS:
            raise InputError(f"That is {runs:,} runs, and the limit is {MAX_RUNS:,}. Try --tune.")
        return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]

    def _tuned_checks(self) -> list[Choice]:
        """The settings as given, and then every value and every end of a range once."""
        ends = {k: [x.low, x.high] if isinstance(x, Range) else x for k, x in self.space.items()}
        first = {name: values[0] for name, values in ends.items()}
        return [{}, *(first | {name: value} for name in ends for value in ends[name])]

    def _tuner(self) -> "Tuner":
        if not importlib.util.find_spec("optuna"):
            raise missing_extra("--tune", "tune")
        from surestep.sweeping.tuner import Tuner, usual_space

        if not self.space:
            plan = self.plan({})
            env = (recipe := EnvRecipe.of(plan.env)).make()
            try:
                has_std = bool(spaces_of(env, recipe.label).actions.box_size)
            finally:
                recipe.release(env)
            usual = usual_space(set(type(plan.algorithm).model_fields), has_std)
            chosen = gather({**self._given, "preset": None})
            self.space = {name: values for name, values in usual.items() if name not in chosen}
        if not self.space:
            raise InputError("Every setting that --tune knows is given. Name others with --vary.")
        return Tuner(self.space, self.first_seed)


def _changed(ledger: Ledger, name: str, was: Any, now: Any) -> InputError:
    return InputError(
        f"{ledger.path} holds a sweep with {name} = {brief(was)}, not {brief(now)}. "
        "Choose another --out for new settings."
    )
