"""The specification of a sweep: which trials it is made of, and the settings of each."""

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

from surestep.config import (
    RUN_GROUPS,
    RunConfig,
    gather,
    gather_with_chosen,
    merge,
    pick,
    setting_names,
)
from surestep.envs.contract import spaces_of
from surestep.envs.factory import EnvFactory
from surestep.errors import InputError, brief, log, missing_extra
from surestep.settings.algorithms import algorithm_class, listed_algorithms
from surestep.settings.files import lost_object, written, written_settings
from surestep.settings.run import INCIDENTAL, Experiment, Operation
from surestep.settings.sweeping import (
    ENV_ARG,
    MAX_RUNS,
    Range,
    SweepSettings,
    search_space,
    settings_at,
)
from surestep.settings.unused import notify_of_unused
from surestep.storage.run_folder import file_stem
from surestep.storage.sweep_state import SweepState, Trial
from surestep.util.notices import said_once

if TYPE_CHECKING:
    from surestep.tuning.tuner import Tuner

ATTEMPTS_AT_A_NEW_TRIAL = 200
Choice = dict[str, Any]  # one value for each setting that is varied


class SweepSpec:
    """The settings that a sweep varies, and those that it holds fixed.

    The constructor validates the settings, so that a mistake is refused before any run starts.

    Attributes:
        common: The settings that all trials share, merged with the settings file and preset.
        space: The list or range of values of each varied setting.
        tuner: What suggests and prunes trials with --tune. Without it, every combination is run.
    """

    def __init__(self, given: dict[str, Any], options: SweepSettings) -> None:
        self._given, self._options = given, options
        self._configs: dict[str, RunConfig] = {}
        self.common, self._chosen = gather_with_chosen(given)
        common = self.common
        algorithms = *listed_algorithms().values(), algorithm_class(common.get("algo", "trpo"))
        names = ["algo", "preset", *setting_names(*RUN_GROUPS, *algorithms)]
        self.space = search_space(options.vary, names)
        self.operation, self.first_seed = pick(Operation, common), pick(Experiment, common).seed
        if name := min(self.space.keys() & given.keys() - {"env"}, default=None):
            raise InputError(f"{name} is both given and varied. Put that value among the others.")
        self.space = {name: self._typed_range(name, values) for name, values in self.space.items()}
        self.tuner = self._new_tuner() if options.tune else None
        self._choices = self._choices_to_validate() if options.tune else self._all_combinations()
        with said_once():
            for choice in self._choices:
                config = self.config(choice)
                notify_of_unused([config.experiment, config.algorithm], {*self._chosen, *choice})

    @property
    def seeds(self) -> list[str]:
        """The seeds that each trial is trained with, as text, which is how `Trial` keys them."""
        return [str(self.first_seed + number) for number in range(self._options.seeds)]

    def config(self, choice: Choice) -> RunConfig:
        """Return the validated configuration of the runs that have this choice of values."""
        key = repr(choice)
        if key not in self._configs:
            values = (
                gather(merge(self._given, settings_at(choice))) if choice else dict(self.common)
            )
            values.pop("out", None)
            config = RunConfig.from_values(values)
            env_factory = EnvFactory.of(config.env)
            if env_factory.is_instance:
                raise InputError("A sweep needs many environments. Pass a function that makes one.")
            self._configs[key] = replace(config, env=env_factory.settings)
        return self._configs[key]

    def choice_of(self, trial: Trial) -> Choice:
        """Return a trial's choice, with the Python objects that sweep.json could only name."""
        choice = dict(trial.choice)
        for name, values in self.space.items():
            if isinstance(values, list) and choice.get(name) in written(values):
                choice[name] = values[written(values).index(choice[name])]
        return choice

    def settings(self, choice: Choice) -> dict[str, Any]:
        """Return the settings that decide a choice's result, in the form that is stored."""
        values = written_settings(self.config(choice).values())
        return {k: v for k, v in values.items() if k not in INCIDENTAL}

    def default_folder(self) -> Path:
        """Return a folder named by a hash of the settings, so that the same command continues.

        If the settings hold a Python object, sameness cannot be told, and the folder is a new one.
        """
        settings = self.settings(self._choices[0])
        fixed = {name: settings[name] for name in settings.keys() & self.common.keys()}
        fixed |= {ENV_ARG + key: value for key, value in fixed.pop("env_args", {}).items()}
        fixed = {name: value for name, value in fixed.items() if name not in self.space}
        identity = json.dumps([fixed, sorted(self.space), bool(self.tuner)], sort_keys=True)
        label = file_stem(EnvFactory.of(self.config(self._choices[0]).env).label)
        if lost_object(settings):  # two functions of one name may differ
            identity = uuid.uuid4().hex
        return Path("runs", f"{label}-sweep-{hashlib.sha256(identity.encode()).hexdigest()[:6]}")

    def refuse_if_changed(self, state: SweepState) -> None:
        """Raise an InputError if a stored trial would now be trained with other settings."""
        for trial in state.trials:
            if lost_object(choice := self.choice_of(trial)):  # its object is no longer varied
                continue
            stored, current = trial.settings, self.settings(choice)
            changed = [name for name in stored if stored[name] != current.get(name)]
            changed += (current.keys() - stored.keys()) & (self.common.keys() | {"env_args"})
            if changed:
                name = changed[0]
                raise InputError(
                    f"{state.path} holds a sweep with {name} = {brief(stored.get(name))}, "
                    f"not {brief(current.get(name))}. Choose another --out for new settings."
                )

    def trials(self, state: SweepState) -> Iterator[Trial]:
        """Yield the trials to run, and add each new one to `state`.

        With a tuner, the stored trials come first. The first trial of all has the settings as
        given, and each later one is suggested only when it is asked for.
        """
        if self.tuner is None:
            trials = (self._find_or_add_trial(state, choice) for choice in self._choices)
            yield from {trial.name: trial for trial in trials}.values()
            return
        yield from list(state.trials)
        while len(state.trials) < (self._options.tune or 0):
            suggestions = (
                self.tuner.suggestion(state.trials, attempt) if state.trials else {}
                for attempt in range(ATTEMPTS_AT_A_NEW_TRIAL)
            )
            choice = next((x for x in suggestions if not state.find(self.settings(x))), None)
            if choice is None:
                log.warning(f"There are no further settings to try after {len(state.trials)}.")
                return
            yield self._find_or_add_trial(state, choice)

    def code_names(self) -> list[Any]:
        """Return every setting that may name a user's code, which a cluster's nodes need."""
        names: list[Any] = []
        for config in self._configs.values():
            names += config.env.env, *config.env.wrappers, config.experiment.network, config.algo
        return names

    def describe(self) -> str:
        """Return the text of --dry-run: the varied settings, the trial count and the seeds."""
        lines = []
        for name, axis in self.space.items():
            shown = [f"{axis.low}..{axis.high}"] if isinstance(axis, Range) else written(axis)
            lines.append(f"{name}: {', '.join(map(str, shown))}")
        count = self._options.tune or len(self._choices)
        return "\n".join([*lines, f"Trials: {count}. Seeds of each: {', '.join(self.seeds)}."])

    def _find_or_add_trial(self, state: SweepState, choice: Choice) -> Trial:
        settings = self.settings(choice)
        known = next((x for x in state.trials if x.choice == written(choice)), None)
        return known or state.find(settings) or state.add(written(choice), settings)

    def _typed_range(self, name: str, values: list[Any] | Range) -> list[Any] | Range:
        """Convert a range's ends to the setting's type, so that a count gets whole numbers."""
        if not isinstance(values, Range) or name.startswith(ENV_ARG):
            return values
        others = {k: x[0] for k, x in self.space.items() if isinstance(x, list)}
        ends = [
            self.config(others | {name: x}).values().get(name) for x in (values.low, values.high)
        ]
        if not all(type(end) in (int, float) for end in ends):
            raise InputError(f"{name} is no single number, so it has no range. List its values.")
        return Range(*cast(list[float], ends))

    def _all_combinations(self) -> list[Choice]:
        """Return the choices of a grid search: every combination of the listed values."""
        lists = {name: values for name, values in self.space.items() if isinstance(values, list)}
        if name := min(self.space.keys() - lists.keys(), default=None):
            raise InputError(f"A range of {name} needs --tune. For a grid, list its values.")
        if (runs := self._options.seeds * math.prod(map(len, lists.values()))) > MAX_RUNS:
            raise InputError(f"That is {runs:,} runs, and the limit is {MAX_RUNS:,}. Try --tune.")
        combinations = itertools.product(*lists.values())
        return [dict(zip(lists, values, strict=True)) for values in combinations]

    def _choices_to_validate(self) -> list[Choice]:
        """Return the empty choice, then choices that cover each value and each end of a range."""
        ends = {k: [x.low, x.high] if isinstance(x, Range) else x for k, x in self.space.items()}
        first = {name: values[0] for name, values in ends.items()}
        return [{}, *(first | {name: value} for name in ends for value in ends[name])]

    def _new_tuner(self) -> "Tuner":
        """Create the tuner. If nothing is varied, set `space` to the algorithm's default one."""
        if not importlib.util.find_spec("optuna"):
            raise missing_extra("--tune", "tune")
        from surestep.tuning.tuner import Tuner, default_space

        if not self.space:
            config = self.config({})
            env_factory = EnvFactory.of(config.env)
            env = env_factory.make()
            try:
                has_std = bool(spaces_of(env, env_factory.label).actions.continuous_size)
            finally:
                env_factory.release(env)
            default = default_space(set(type(config.algorithm).model_fields), has_std)
            chosen = gather({**self._given, "preset": None})
            self.space = {name: values for name, values in default.items() if name not in chosen}
        if not self.space:
            raise InputError("Every setting that --tune knows is given. Name others with --vary.")
        return Tuner(self.space, self.first_seed)
