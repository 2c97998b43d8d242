"""Tuning with Optuna, which suggests a sweep's settings and says which trials to prune."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from surestep.settings.files import written
from surestep.settings.sweeping import Range, SearchSpace
from surestep.storage.sweep_state import Trial

RANDOM_TRIALS, TRIALS_BEFORE_PRUNING = 8, 4
_GAMMAS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
# What --tune varies by default. An entry applies to the algorithms that have its key as a setting.
_SPACES: dict[str, SearchSpace] = {
    "gamma": {"gamma": _GAMMAS},
    "gae_lambda": {
        "gae_lambda": Range(0.6, 1.0),
        "batch_size": [512, 1024, 2048, 4096, 8192],
        "learning_rate": Range(2e-4, 5e-3),
    },
    "max_kl": {"max_kl": Range(0.003, 0.1)},
    "clip_range": {"clip_range": Range(0.1, 0.4)},
    "ratio_clip": {"learning_rate": Range(3e-5, 3e-3), "ratio_clip": [1, 2, 4, 8]},
}
_SOFT_SPACE: SearchSpace = {
    "gamma": _GAMMAS,
    "learning_rate": Range(2e-4, 3e-3),
    "n_step": [1, 3],
}


class Tuner:
    """Optuna's TPE sampler and median pruner, applied to a sweep's trials.

    The tuner keeps no history. Each call builds a new study from the trials that it is given, so
    the sweep's state is all that a resumed sweep needs.
    """

    def __init__(self, space: SearchSpace, seed: int) -> None:
        self._space, self._seed = space, seed
        self._distributions = {name: _distribution(values) for name, values in space.items()}

    def suggestion(self, trials: list[Trial], attempt: int) -> dict[str, Any]:
        """Return the values for a new trial, given the trials so far.

        `attempt` counts the suggestions that repeated a trial. After three, they are random.
        """
        seed = (self._seed + 1000 * len(trials) + attempt) % 2**32
        with _quiet_optuna():
            sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
            if attempt < 3:
                sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
            params = self._build_study(trials, sampler).ask(self._distributions).params
        return {name: self._from_optuna(name, params[name]) for name in self._space}

    def should_prune(self, trial: Trial, trials: list[Trial]) -> bool:
        """Return whether a trial's best score is below the finished trials' median at that step."""
        with _quiet_optuna():
            study = self._build_study([other for other in trials if other is not trial])
            candidate = study.ask()
            for steps, score in trial.interim_scores.items():
                candidate.report(score, int(steps))
            return candidate.should_prune()

    def _build_study(self, trials: list[Trial], sampler: Any = None) -> optuna.Study:
        """Return a study that holds the finished, pruned and failed trials."""
        pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        for trial in trials:
            scores = {int(steps): score for steps, score in trial.interim_scores.items()}
            is_complete = trial.steps in scores and not trial.failures
            # A failed trial counts as pruned with no score, so similar settings are avoided.
            if is_complete or trial.is_pruned or trial.failures:
                params = self._to_optuna(trial.choice)
                study.add_trial(
                    optuna.trial.create_trial(
                        state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
                        value=scores[trial.steps] if is_complete else None,
                        params=params,
                        distributions={name: self._distributions[name] for name in params},
                        intermediate_values={} if trial.failures else scores,
                    )
                )
        return study

    def _from_optuna(self, name: str, param: Any) -> Any:
        """Return a setting's value for Optuna's parameter, which is an index or a number."""
        values = self._space[name]
        if not isinstance(values, Range):
            return values[param]
        if isinstance(param, int):
            return param
        # Round the value so that it is easy to read, but still resolve a hundredth of the range.
        unit = param if values.is_logarithmic else values.high - values.low
        return min(max(round(param, 2 - math.floor(math.log10(unit))), values.low), values.high)

    def _to_optuna(self, choice: dict[str, Any]) -> dict[str, Any]:
        """Return Optuna's parameters for a choice, without values outside the present space.

        A sweep may be continued with another space than it had before.
        """
        params: dict[str, Any] = {}
        for name in choice.keys() & self._space.keys():
            value, values = choice[name], self._space[name]
            if not isinstance(values, Range):
                if value in written(values):
                    params[name] = written(values).index(value)
                continue
            is_number = isinstance(value, type(values.low + values.high) | int)
            if is_number and values.low <= value <= values.high:
                params[name] = value
        return params


def default_space(settings: set[str], has_std: bool) -> SearchSpace:
    """Return the space to tune for an algorithm with these settings.

    `has_std` says whether the policy has continuous actions, and so a standard deviation.
    """
    if "target_entropy" in settings:  # the temperature sets a soft learner's std
        return _SOFT_SPACE | ({"target_entropy": [-2.0, -1.0, -0.5, 0.0]} if has_std else {})
    space = {k: v for key, part in _SPACES.items() if key in settings for k, v in part.items()}
    return space | ({"initial_std": Range(0.15, 1.5)} if has_std else {})


def _distribution(values: list[Any] | Range) -> BaseDistribution:
    """Return Optuna's distribution for a list or a range of values."""
    if not isinstance(values, Range):
        return CategoricalDistribution(list(range(len(values))))  # indices: a value may be a list
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.is_logarithmic)
    return FloatDistribution(values.low, values.high, log=values.is_logarithmic)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    """Hide Optuna's informational log, and its warnings about experimental features."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)
