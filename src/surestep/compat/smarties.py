"""The settings files of smarties (github.com/cselab/smarties), under surestep's names."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from surestep.errors import InputError, brief, log, nearest
from surestep.settings.algorithms import (
    Algorithm,
    built_in_algorithm,
)
from surestep.settings.off_policy import (
    DDPG,
    RACER,
    VRACER,
    DeterministicSettings,
    OffPolicyAlgorithm,
)
from surestep.settings.on_policy import PPO
from surestep.settings.values import letters, parse_count, parse_number, parse_widths

# None stands for a default that depends on the spaces, or that only PPO has a use for.
DEFAULTS: dict[str, Any] = {
    "learner": "VRACER",
    "returnsEstimator": "default",
    "ERoldSeqFilter": "oldest",
    "dataSamplingAlgo": "uniform",
    "gamma": 0.995,
    "lambda": 1,
    "explNoise": math.sqrt(0.2),
    "clipImpWeight": None,
    "penalTol": 0.1,
    "epsAnneal": 5e-7,
    "klDivConstraint": 0.01,
    "targetDelay": 0,
    "obsPerStep": 1,
    "maxTotObsNum": None,
    "minTotObsNum": 0,
    "batchSize": 256,
    "learnrate": 1e-4,
    "nnLambda": 0,
    "encoderLayerSizes": [0],
    "nnLayerSizes": [128, 128],
    "nnFunc": "Tanh",
    "nnOutputFunc": "Linear",
    "outWeightsPrefac": 1e-3,
    "nnType": "FFNN",
    "nnBPTTseq": 16,
    "ESpopSize": 1,
    "saveFreq": 50_000,
}
_KEYS = {letters(key): key for key in DEFAULTS}
_ALSO_OURS = "gamma", "lambda", "batchSize"
_LEARNERS = {"VRACER": "vracer", "RACER": "racer", "DPG": "ddpg", "DDPG": "ddpg", "NAF": "naf"}
_CHOICES: dict[str, dict[str, Any]] = {
    "learner": {**_LEARNERS, "PPO": "ppo", "default": "vracer"},
    "returnsEstimator": {"default": None, "retrace": "retrace", "GAE": "gae", "none": "one_step"},
    "ERoldSeqFilter": {"oldest": None, "default": None},
    "dataSamplingAlgo": {"uniform": None},
    "nnFunc": {"Tanh": "tanh", "SoftSign": "softsign", "Relu": "relu"},
    "nnOutputFunc": {"Linear": None},
    "nnType": {"FFNN": "none", "LSTM": "lstm", "GRU": "gru"},
}
_SHARED = {"gamma": "gamma", "explNoise": "initial_std", "learnrate": "learning_rate"}
_OF_REPLAY = {
    "lambda": "trace_lambda",
    "clipImpWeight": "ratio_clip",
    "penalTol": "far_tolerance",
    "epsAnneal": "anneal_rate",
    "maxTotObsNum": "replay_size",
    "batchSize": "batch_size",
    "nnLambda": "weight_decay",
    "outWeightsPrefac": "output_gain",
}
_OF_PPO = {
    "lambda": "gae_lambda",
    "clipImpWeight": "clip_range",
    "klDivConstraint": "target_kl",
    "maxTotObsNum": "batch_size",
    "batchSize": "minibatch",
}


def is_smarties_file(table: dict[str, Any]) -> bool:
    """A slip such as learn_rate, or a lambda alone, must not change the algorithm."""
    telling = _KEYS.keys() - map(letters, _ALSO_OURS)
    return any(key.strip().lower() in telling for key in table)


def split_off(table: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """smarties' keys, as it spells them, and the others."""
    theirs, rest = {}, {}
    for key, value in table.items():
        if letters(key) not in _KEYS or re.fullmatch("batch[_-]size", key.lower()):
            rest[key] = value
        elif _KEYS[letters(key)] in theirs:
            raise InputError(f"{_KEYS[letters(key)]} is given twice.")
        else:
            theirs[_KEYS[letters(key)]] = value
    return theirs, rest


def translated(given: dict[str, Any], kind: type[Algorithm] | None) -> dict[str, Any]:
    """With smarties' defaults for what is left out. `kind` takes the place of `learner`."""
    file = _File(given)
    named = file.choice("learner")
    if kind is None and "learner" not in file.given:
        log.warning(
            f"With {', '.join(given)}, it is read as a smarties file: the learner is VRACER."
        )
    kind = kind or built_in_algorithm(named)
    if not issubclass(kind, OffPolicyAlgorithm | PPO):
        raise InputError(
            f"{', '.join(given)}: these are smarties' settings, and it has no {kind.name}."
        )
    for key in ("ERoldSeqFilter", "dataSamplingAlgo", "nnOutputFunc"):
        file.choice(key)
    if file.read("ESpopSize", parse_count) != 1:
        raise _not_implemented("ESpopSize", given["ESpopSize"], "It takes 1.")
    steps_per_update = file.read("obsPerStep", _positive)
    values = {"algo": kind.name, **_network(file, kind), **file.renamed(_SHARED, kind)}
    values |= (_ppo if issubclass(kind, PPO) else _replay)(file, kind, steps_per_update)
    values["checkpoint_steps"] = math.ceil(file.read("saveFreq", _positive) * steps_per_update)
    if idle := [key for key in given if key not in file.used]:
        log.warning(f"{kind.name} has no use for {', '.join(idle)}, in smarties or here.")
    return values


class _File:
    def __init__(self, given: dict[str, Any]) -> None:
        self.given = {key: value for key, value in given.items() if value is not None}
        self.used: set[str] = set()

    def read(self, key: str, parse: Any) -> Any:
        self.used.add(key)
        value = self.given.get(key, DEFAULTS[key])
        try:
            return None if value is None else parse(value)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{key} must be {error}; got {brief(value)}.") from None

    def choice(self, key: str) -> Any:
        value, choices = self.read(key, str), _CHOICES[key]
        for name, meaning in choices.items():
            if letters(name) == letters(value):
                return meaning
        hint = nearest(value, choices) if key != "learner" else ""
        raise _not_implemented(key, value, f"It takes {', '.join(choices)}.{hint}")

    def renamed(self, names: dict[str, str], kind: type[Algorithm]) -> dict[str, Any]:
        values = {}
        for key, name in names.items():
            if (value := self.read(key, lambda same: same)) is not None:
                with _named(key, name):
                    values[name] = getattr(kind(**{name: value}), name)
        return values


def _network(file: _File, kind: type[Algorithm]) -> dict[str, Any]:
    encoder, own = (file.read(key, _layers) for key in ("encoderLayerSizes", "nnLayerSizes"))
    values = {"activation": file.choice("nnFunc"), "memory": file.choice("nnType")}
    if values["memory"] != "none":
        if issubclass(kind, DeterministicSettings):
            raise _not_implemented("nnType", file.given["nnType"], f"{kind.name} takes FFNN.")
        if not encoder + own:
            raise InputError("A recurrent nnType needs a layer in nnLayerSizes.")
        *layers, values["memory_size"] = encoder + own
        if layers:
            log.warning("nnType makes only the last layer recurrent here; in smarties, all are.")
        return {**values, "hidden": layers}
    if issubclass(kind, DDPG):
        return {**values, "encoder": encoder, "hidden": own}
    return {**values, "hidden": encoder + own}


def _replay(file: _File, kind: Any, steps_per_update: float) -> dict[str, Any]:
    values: dict[str, Any] = {
        "sizing": "smarties",
        "kl_direction": "reverse",
        "statistics_rate": 10.0,
    }
    values["replay_share"] = 1.0
    values |= file.renamed(_OF_REPLAY, kind)
    is_racer = issubclass(kind, VRACER | RACER)
    values["returns"] = file.choice("returnsEstimator") or ("retrace" if is_racer else "one_step")
    if file.choice("nnType") != "none":
        values |= file.renamed({"nnBPTTseq": "unroll"}, kind)
    if not is_racer and values["returns"] == "one_step":
        values |= file.renamed({"targetDelay": "target_delay"}, kind)
    values["updates_per_step"] = 1 / steps_per_update
    if warmup := file.read("minTotObsNum", _not_negative):
        values["warmup_steps"] = min(warmup, values.get("replay_size", warmup))
    return values


def _ppo(file: _File, kind: Any, steps_per_update: float) -> dict[str, Any]:
    for key in ("epsAnneal", "nnLambda"):
        if file.read(key, parse_number) and key in file.given:
            raise _not_implemented(key, file.given[key], "ppo takes 0.")
    for key in file.given.keys() & {"outWeightsPrefac", "nnBPTTseq"}:
        raise _not_implemented(key, file.given[key], "Leave it out for ppo.")
    if file.choice("returnsEstimator") not in (None, "gae"):
        raise _not_implemented("returnsEstimator", file.given["returnsEstimator"], "ppo takes GAE.")
    values = file.renamed(_OF_PPO, kind)
    epochs = max(1, round(values["minibatch"] / steps_per_update))
    log.warning(
        "PPO here has two networks, and ends its passes at klDivConstraint where smarties adapts a "
        "penalty. maxTotObsNum and clipImpWeight default to 2,048 and 0.2."
    )
    critic = {"critic_epochs": epochs, "critic_minibatch": values["minibatch"]}
    plain = {"final_learning_rate_fraction": 1.0, "mute_sparse": 0.0}
    return {**values, **critic, **plain, "epochs": epochs}


def _layers(value: Any) -> tuple[int, ...]:
    """A width of 0 is no layer."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return parse_widths(re.sub(r"(?<![\w.+-])0+(\.0*)?(?![\w.])", "", text))


def _positive(value: Any) -> float:
    if not 1e-3 <= (number := parse_number(value)) <= 1e15:
        raise ValueError("at least 0.001 and at most 1e15")
    return number


def _not_negative(value: Any) -> int:
    if (count := parse_count(value)) < 0:
        raise ValueError("at least 0")
    return count


def _not_implemented(key: str, value: Any, hint: str) -> InputError:
    return InputError(f"surestep does not implement {key} = {brief(value)}. {hint}")


@contextmanager
def _named(key: str, name: str) -> Iterator[None]:
    """An error names the key that the user wrote."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(name, key, 1)) from None
