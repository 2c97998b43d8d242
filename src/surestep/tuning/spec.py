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

from surestep.config import RUN_GROUPS, RunConfig, gather, merge, pick, setting_names
from surestep.envs.contract import spaces_of
from surestep.envs.factory import EnvFactory
from surestep.errors import InputError, brief, log, missing_extra
from surestep.settings.algorithms import (
    algorithm_class,
    listed_algorithms,
)
from surestep.settings.record import lost_object, written, written_settings
from surestep.settings.run import INCIDENTAL, Experiment, Operation
from surestep.settings.sweeping import ENV_ARG, MAX_RUNS, Range, SweepSettings, layer_of, space_of
from surestep.storage.run_folder import file_stem
from surestep.storage.sweep_state import SweepState, Trial

if TYPE_CHECKING:
    from surestep.tuning.tuner import Tuner

ATTEMPTS_AT_A_NEW_TRIAL = 200
Choice = dict[str, Any]


class SweepSpec:
    """Whatever is wrong with the settings is refused here, before any run starts."""

    def __init__(self, given: dict[str, Any], options: SweepSettings) -> None:
        self._given, self._options = given, options
        self._plans: dict[str, RunConfig] = {}
        self.common = common = gather(given)
        algorithms = *listed_algorithms().values(), algorithm_class(common.get("algo", "trpo"))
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
            self.config(choice)

    @property
    def seeds(self) -> list[str]:
        return [str(self.first_seed + number) for number in range(self._options.seeds)]

    def config(self, choice: Choice) -> RunConfig:
        key = repr(choice)
        if key not in self._plans:
            values = gather(merge(self._given, layer_of(choice))) if choice else dict(self.common)
            values.pop("out", None)
            config = RunConfig.from_values(values)
            env_factory = EnvFactory.of(config.env)
            if env_factory.is_instance:
                raise InputError("A sweep needs many environments. Pass a function that makes one.")
            self._plans[key] = replace(config, env=env_factory.settings)
        return self._plans[key]

    def choice_of(self, trial: Trial) -> Choice:
        """With the Python objects that a stored trial could only name."""
        choice = dict(trial.choice)
        for name, values in self.space.items():
            if isinstance(values, list) and choice.get(name) in written(values):
                choice[name] = values[written(values).index(choice[name])]
        return choice

    def settings(self, choice: Choice) -> dict[str, Any]:
        values = written_settings(self.config(choice).values())
        return {k: v for k, v in values.items() if k not in INCIDENTAL}

    def default_folder(self) -> Path:
        """The same for the same command, so that it continues; unless that cannot be told."""
        settings = self.settings(self._first[0])
        fixed = {name: settings[name] for name in settings.keys() & self.common.keys()}
        fixed |= {ENV_ARG + key: value for key, value in fixed.pop("env_args", {}).items()}
        fixed = {name: value for name, value in fixed.items() if name not in self.space}
        metadata = json.dumps([fixed, sorted(self.space), bool(self.tuner)], sort_keys=True)
        label = file_stem(EnvFactory.of(self.config(self._first[0]).env).label)
        if lost_object(settings):  # two functions of one name may differ
            metadata = uuid.uuid4().hex
        return Path("runs", f"{label}-sweep-{hashlib.sha256(metadata.encode()).hexdigest()[:6]}")

    def refuse_if_changed(self, sweep_state: SweepState) -> None:
        for trial in sweep_state.trials:
            if lost_object(choice := self.choice_of(trial)):  # it is no longer among the values
                continue
            was, now = trial.settings, self.settings(choice)
            for name in (name for name in was if was[name] != now.get(name)):
                raise _changed(sweep_state, name, was[name], now.get(name))
            for name in (now.keys() - was.keys()) & (self.common.keys() | {"env_args"}):
                raise _changed(sweep_state, name, None, now[name])

    def trials(self, sweep_state: SweepState) -> Iterator[Trial]:
        if self.tuner is None:
            trials = (self._trial(sweep_state, choice) for choice in self._first)
            yield from {trial.name: trial for trial in trials}.values()
            return
        yield from list(sweep_state.trials)
        while len(sweep_state.trials) < (self._options.tune or 0):
            suggestions = (
                self.tuner.suggestion(sweep_state.trials, attempt) if sweep_state.trials else {}
                for attempt in range(ATTEMPTS_AT_A_NEW_TRIAL)
            )
            choice = next((x for x in suggestions if not sweep_state.find(self.settings(x))), None)
            if choice is None:
                log.warning(
                    f"There are no further settings to try after {len(sweep_state.trials)}."
                )
                return
            yield self._trial(sweep_state, choice)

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

    def _trial(self, sweep_state: SweepState, choice: Choice) -> Trial:
        settings = self.settings(choice)
        known = next((x for x in sweep_state.trials if x.choice == written(choice)), None)
        return known or sweep_state.find(settings) or sweep_state.add(written(choice), settings)

    def _typed(self, name: str, values: list[Any] | Range) -> list[Any] | Range:
        """A range is of whole numbers if its setting is."""
        if not isinstance(values, Range) or name.startswith(ENV_ARG):
            return values
        others = {k: x[0] for k, x in self.space.items() if isinstance(x, list)}
        ends = [
            self.config(others | {name: x}).values().get(name) for x in (values.low, values.high)
        ]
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
        from surestep.tuning.tuner import Tuner, usual_space

        if not self.space:
            config = self.config({})
            env = (env_factory := EnvFactory.of(config.env)).make()
            try:
                has_std = bool(spaces_of(env, env_factory.label).actions.continuous_size)
            finally:
                env_factory.release(env)
            usual = usual_space(set(type(config.algorithm).model_fields), has_std)
            chosen = gather({**self._given, "preset": None})
            self.space = {name: values for name, values in usual.items() if name not in chosen}
        if not self.space:
            raise InputError("Every setting that --tune knows is given. Name others with --vary.")
        return Tuner(self.space, self.first_seed)


def _changed(sweep_state: SweepState, name: str, was: Any, now: Any) -> InputError:
    return InputError(
        f"{sweep_state.path} holds a sweep with {name} = {brief(was)}, not {brief(now)}. "
        "Choose another --out for new settings."
    )
