"""Translation of the settings files of smarties (github.com/cselab/smarties) to surestep's."""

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
from surestep.settings.base import normalized_name, parse_count, parse_number, parse_widths
from surestep.settings.evolution import CMA
from surestep.settings.off_policy import (
    ACER,
    DDPG,
    DQN,
    RACER,
    VRACER,
    DeterministicSettings,
    OffPolicyAlgorithm,
)
from surestep.settings.on_policy import PPO

# smarties' own defaults. None stands for one that depends on the spaces, or that only PPO uses.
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
_KEYS = {normalized_name(key): key for key in DEFAULTS}
_AMBIGUOUS_KEYS = "gamma", "lambda", "batchSize"  # a surestep file may have these too
_LEARNERS = {"VRACER": "vracer", "RACER": "racer", "DPG": "ddpg", "DDPG": "ddpg", "NAF": "naf"}
# For each key that names a choice: the values that surestep implements, and its word for each.
_CHOICES: dict[str, dict[str, Any]] = {
    "learner": {
        **_LEARNERS,
        "PPO": "ppo",
        "DQN": "dqn",
        "ACER": "acer",
        "CMA": "cma",
        "default": "vracer",
    },
    "returnsEstimator": {"default": None, "retrace": "retrace", "GAE": "gae", "none": "one_step"},
    "ERoldSeqFilter": {"oldest": None, "default": None},
    "dataSamplingAlgo": {"uniform": None},
    "nnFunc": {"Tanh": "tanh", "SoftSign": "softsign", "Relu": "relu"},
    "nnOutputFunc": {"Linear": None},
    "nnType": {"FFNN": "none", "LSTM": "lstm", "GRU": "gru"},
}
# Keys that need only a new name: for every algorithm, for off-policy ones, and for PPO.
_COMMON_NAMES = {"gamma": "gamma", "explNoise": "initial_std", "learnrate": "learning_rate"}
_OFF_POLICY_NAMES = {
    "lambda": "trace_lambda",
    "clipImpWeight": "ratio_clip",
    "penalTol": "far_tolerance",
    "epsAnneal": "anneal_rate",
    "maxTotObsNum": "replay_size",
    "batchSize": "batch_size",
    "nnLambda": "weight_decay",
    "outWeightsPrefac": "output_gain",
}
_CMA_NAMES = {"ESpopSize": "population", "batchSize": "batch_size", "learnrate": "step_size"}
_PPO_NAMES = {
    "lambda": "gae_lambda",
    "clipImpWeight": "clip_range",
    "klDivConstraint": "target_kl",
    "maxTotObsNum": "batch_size",
    "batchSize": "minibatch",
}


def is_smarties_file(table: dict[str, Any]) -> bool:
    """Return whether the table has a key that only smarties uses, spelled as smarties spells it.

    The test is strict because a smarties file changes the default algorithm. A slip such as
    learn_rate, or a lambda alone, must not do that.
    """
    distinctive = _KEYS.keys() - map(normalized_name, _AMBIGUOUS_KEYS)
    return any(key.strip().lower() in distinctive for key in table)


def split_off(table: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a table into smarties' settings, under smarties' spelling, and all the others."""
    smarties_values, rest = {}, {}
    for key, value in table.items():
        if normalized_name(key) not in _KEYS or re.fullmatch("batch[_-]size", key.lower()):
            rest[key] = value
        elif _KEYS[normalized_name(key)] in smarties_values:
            raise InputError(f"{_KEYS[normalized_name(key)]} is given twice.")
        else:
            smarties_values[_KEYS[normalized_name(key)]] = value
    return smarties_values, rest


def translated(given: dict[str, Any], algo: type[Algorithm] | None) -> dict[str, Any]:
    """Return surestep's settings for smarties' ones, with smarties' defaults for any left out.

    `algorithm`, if given, takes the place of the file's `learner`. A value that surestep does not
    implement raises an InputError, and a key that the algorithm ignores logs a warning.
    """
    file = _SmartiesFile(given)
    named = file.choice("learner")
    if algo is None and "learner" not in file.given:
        log.warning(
            f"With {', '.join(given)}, it is read as a smarties file: the learner is VRACER."
        )
    algo = algo or built_in_algorithm(named)
    if not issubclass(algo, OffPolicyAlgorithm | PPO | CMA):
        raise InputError(
            f"{', '.join(given)}: these are smarties' settings, and it has no {algo.name}."
        )
    for key in ("ERoldSeqFilter", "dataSamplingAlgo", "nnOutputFunc"):
        file.choice(key)
    values = {"algo": algo.name, "skip_connections": True, **_network_settings(file, algo)}
    if issubclass(algo, CMA):
        if "ESpopSize" not in given:
            raise InputError("The learner CMA needs an ESpopSize, which is its population.")
        values |= file.renamed(_CMA_NAMES, algo)
    elif file.read("ESpopSize", parse_count) != 1:
        raise _not_implemented("ESpopSize", given["ESpopSize"], "Only the learner CMA takes more.")
    else:
        steps_per_update = file.read("obsPerStep", _positive)
        values |= file.renamed(_COMMON_NAMES, algo)
        own_settings = _ppo_settings if issubclass(algo, PPO) else _off_policy_settings
        values |= own_settings(file, algo, steps_per_update)
        values["checkpoint_steps"] = math.ceil(file.read("saveFreq", _positive) * steps_per_update)
    if unused := [key for key in given if key not in file.used]:
        log.warning(f"{algo.name} has no use for {', '.join(unused)}, in smarties or here.")
    return values


class _SmartiesFile:
    """The values of a smarties file. `used` collects the keys that have been read."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = {key: value for key, value in given.items() if value is not None}
        self.used: set[str] = set()

    def read(self, key: str, parse: Any) -> Any:
        """Return a key's parsed value, or its parsed default if the file leaves the key out."""
        self.used.add(key)
        value = self.given.get(key, DEFAULTS[key])
        try:
            return None if value is None else parse(value)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{key} must be {error}; got {brief(value)}.") from None

    def choice(self, key: str) -> Any:
        """Return surestep's word for the value of a key in `_CHOICES`."""
        value, choices = self.read(key, str), _CHOICES[key]
        for name, meaning in choices.items():
            if normalized_name(name) == normalized_name(value):
                return meaning
        hint = nearest(value, choices) if key != "learner" else ""
        raise _not_implemented(key, value, f"It takes {', '.join(choices)}.{hint}")

    def renamed(self, names: dict[str, str], algo: type[Algorithm]) -> dict[str, Any]:
        """Return the values of the keys in `names` under their new names, validated."""
        values = {}
        for key, name in names.items():
            if (value := self.read(key, lambda same: same)) is not None:
                with _errors_naming(key, name):
                    values[name] = getattr(algo(**{name: value}), name)
        return values


def _network_settings(file: _SmartiesFile, algo: type[Algorithm]) -> dict[str, Any]:
    """Translate the layer sizes, the activation function and the type of recurrence."""
    encoder, hidden = (file.read(key, _widths) for key in ("encoderLayerSizes", "nnLayerSizes"))
    values = {"activation": file.choice("nnFunc"), "memory": file.choice("nnType")}
    if values["memory"] != "none":
        if issubclass(algo, DeterministicSettings | ACER | CMA):
            raise _not_implemented("nnType", file.given["nnType"], f"{algo.name} takes FFNN.")
        if not encoder + hidden:
            raise InputError("A recurrent nnType needs a layer in nnLayerSizes.")
        *layers, values["memory_size"] = encoder + hidden
        if layers:
            log.warning("nnType makes only the last layer recurrent here; in smarties, all are.")
        return {**values, "hidden": layers}
    if issubclass(algo, DDPG):
        return {**values, "encoder": encoder, "hidden": hidden}
    return {**values, "hidden": encoder + hidden}


def _off_policy_settings(file: _SmartiesFile, algo: Any, steps_per_update: float) -> dict[str, Any]:
    """Translate the settings of the replay buffer, of ReF-ER and of the update schedule."""
    values: dict[str, Any] = {
        "sizing": "smarties",
        "kl_direction": "reverse",
        "statistics_rate": 10.0,
        "replay_share": 1.0,
    }
    values |= {"smarties_rules": True} if "smarties_rules" in algo.model_fields else {}
    names = _OFF_POLICY_NAMES
    if issubclass(algo, ACER):
        del values["kl_direction"]  # it is ReF-ER's
        names = names | {"clipImpWeight": "truncation", "klDivConstraint": "max_kl"}
        if file.read("targetDelay", parse_number):
            names["targetDelay"] = "target_delay"
    elif issubclass(algo, DQN) and "clipImpWeight" not in file.given:
        values["ratio_clip"] = math.sqrt(1 / 2)  # as for the others, with one action dimension
    values |= file.renamed(names, algo)
    is_racer = issubclass(algo, VRACER | RACER | ACER)
    values["returns"] = file.choice("returnsEstimator") or ("retrace" if is_racer else "one_step")
    if file.choice("nnType") != "none":
        values |= file.renamed({"nnBPTTseq": "unroll"}, algo)
    if not is_racer and values["returns"] == "one_step":
        values |= file.renamed({"targetDelay": "target_delay"}, algo)
    values["updates_per_step"] = 1 / steps_per_update
    if warmup := file.read("minTotObsNum", _not_negative):
        values["warmup_steps"] = min(warmup, values.get("replay_size", warmup))
    return values


def _ppo_settings(file: _SmartiesFile, algo: Any, steps_per_update: float) -> dict[str, Any]:
    """Translate PPO's settings, and warn of where surestep's PPO differs from smarties'."""
    for key in ("epsAnneal", "nnLambda"):
        if file.read(key, parse_number) and key in file.given:
            raise _not_implemented(key, file.given[key], "ppo takes 0.")
    if key := min(file.given.keys() & {"outWeightsPrefac", "nnBPTTseq"}, default=""):
        raise _not_implemented(key, file.given[key], "Leave it out for ppo.")
    if file.choice("returnsEstimator") not in (None, "gae"):
        raise _not_implemented("returnsEstimator", file.given["returnsEstimator"], "ppo takes GAE.")
    values = file.renamed(_PPO_NAMES, algo)
    epochs = max(1, round(values["minibatch"] / steps_per_update))
    log.warning(
        "PPO here has two networks, and ends its passes at klDivConstraint where smarties adapts a "
        "penalty. maxTotObsNum and clipImpWeight default to 2,048 and 0.2."
    )
    critic = {"critic_epochs": epochs, "critic_minibatch": values["minibatch"]}
    disabled = {"final_learning_rate_fraction": 1.0, "mute_sparse": 0.0, "bound_penalty": 0.0}
    disabled |= {"center_rewards": False, "critic_layer_norm": False, "seek_novelty": False}
    disabled |= {"hold_when_solved": False}
    return {**values, **critic, **disabled, "epochs": epochs}


def _widths(value: Any) -> tuple[int, ...]:
    """Parse a list of layer widths, in which a width of 0 means no layer."""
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
def _errors_naming(key: str, name: str) -> Iterator[None]:
    """Make an InputError about the setting `name` speak of `key`, which the user wrote."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(name, key, 1)) from None
