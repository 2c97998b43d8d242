"""Optuna chooses the settings, and says which trials to stop. The ledger is its only memory."""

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

from surestep.settings.record import written
from surestep.settings.sweeping import Range, Space
from surestep.storage.sweep_state import Trial

RANDOM_TRIALS, TRIALS_BEFORE_PRUNING = 8, 4
_GAMMAS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
# Each applies to the algorithms that have the settings in its key.
_USUAL: dict[str, Space] = {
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


def usual_space(settings: set[str], has_std: bool) -> Space:
    space = {k: v for key, part in _USUAL.items() if key in settings for k, v in part.items()}
    return space | ({"initial_std": Range(0.15, 1.5)} if has_std else {})


class Tuner:
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._seed = space, seed
        self._distributions = {name: _distribution(each) for name, each in space.items()}

    def suggestion(self, trials: list[Trial], attempt: int) -> dict[str, Any]:
        """Later attempts are random, for when the first ones repeat a trial."""
        seed = (self._seed + 1000 * len(trials) + attempt) % 2**32
        with _quietly():
            sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
            if attempt < 3:
                sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
            params = self._study(trials, sampler).ask(self._distributions).params
        return {name: self._value(name, params[name]) for name in self._space}

    def should_prune(self, trial: Trial, trials: list[Trial]) -> bool:
        """Whether its best score so far is below the median of finished trials at that point."""
        with _quietly():
            study = self._study([each for each in trials if each is not trial])
            judged = study.ask()
            for steps, score in trial.interim_scores.items():
                judged.report(score, int(steps))
            return judged.should_prune()

    def _study(self, trials: list[Trial], sampler: Any = None) -> optuna.Study:
        pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        for trial in trials:
            scores = {int(steps): score for steps, score in trial.interim_scores.items()}
            is_complete = trial.steps in scores and not trial.failures
            # A failure counts as pruned with no score, the worst there is: its like is shunned.
            if is_complete or trial.is_pruned or trial.failures:
                params = self._params(trial.choice)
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

    def _value(self, name: str, param: Any) -> Any:
        values = self._space[name]
        if not isinstance(values, Range):
            return values[param]
        if isinstance(param, int):
            return param
        # Short enough to read, and still a hundredth of the range.
        unit = param if values.is_logarithmic else values.high - values.low
        return min(max(round(param, 2 - math.floor(math.log10(unit))), values.low), values.high)

    def _params(self, choice: dict[str, Any]) -> dict[str, Any]:
        """Without what lies outside the present space: an earlier one may have differed."""
        params: dict[str, Any] = {}
        for name in choice.keys() & self._space.keys():
            value, values = choice[name], self._space[name]
            if not isinstance(values, Range):
                params |= {name: written(values).index(value)} if value in written(values) else {}
            elif isinstance(value, type(values.low + values.high) | int):
                params |= {name: value} if values.low <= value <= values.high else {}
        return params


def _distribution(values: list[Any] | Range) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(list(range(len(values))))  # Optuna holds no lists
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.is_logarithmic)
    return FloatDistribution(values.low, values.high, log=values.is_logarithmic)


@contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)
