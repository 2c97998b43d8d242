"""The settings that every algorithm has, and the look-up of an algorithm by its name."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

from surestep.errors import InputError, brief, nearest
from surestep.registry import BUILT_IN, load
from surestep.settings import task_defaults
from surestep.settings.base import (
    MAX_LAYER_WIDTH,
    AnyCase,
    Count,
    Fraction,
    Number,
    OneOrMany,
    PositiveCount,
    PositiveNumber,
    Settings,
    Text,
    Widths,
    setting,
    within,
)
from surestep.settings.files import refuse_if_lost
from surestep.settings.help import Auto, documented
from surestep.settings.task_defaults import Task
from surestep.util.user_code import load_callable

Activation = Annotated[Literal["tanh", "softsign", "relu"], AnyCase]
Distribution = Annotated[Literal["gaussian", "squashed", "partly_squashed", "beta"], AnyCase]
Std = Annotated[Literal["learned", "state_dependent", "fixed"], AnyCase]
InitialStd = Annotated[Number, within(1e-6, 100)]
# The meaning of saved weights depends on these settings.
NETWORK_SETTINGS = (
    "hidden",
    "activation",
    "skip_connections",
    "cnn",
    "memory",
    "memory_size",
    "see_previous",
    "distribution",
    "std",
    "network_output",
    "critic_only",
    "normalize_observations",
    "normalize_integers",
    "observation_clip",
    "mute_sparse",
    "normalize_pixels",
)


@documented
class Algorithm(Settings):
    """The settings that every algorithm has.

    To add an algorithm of your own, subclass this class and set `learner` to your `Learner` class.
    The algorithm's `name` is then the subclass's name in lower case, unless you set it.
    """

    name: ClassVar[str]
    learner: ClassVar[Any] = None
    default_envs: ClassVar[int] = 16

    gamma: Fraction = setting(0.995, "Discount factor per environment step.")
    duration_key: Text | None = setting(
        None,
        "For steps of unequal length: a step lasts info[KEY] units, and is discounted by gamma to "
        "that power. Default: every step lasts one unit.",
        "KEY",
    )
    batch_size: PositiveCount = setting(
        2048,
        "Environment steps collected for each update, rounded down to a multiple of envs and at "
        "least envs.",
        "N",
    )
    learning_rate: Fraction = setting(
        1e-3,
        "Adam's learning rate at the start of the run. TRPO and NPG use it only for the critic.",
    )
    hidden: Widths = setting((64, 64), "Widths of the networks' hidden layers.", "N,N")
    activation: Activation = setting(
        "tanh", "Activation function of the hidden layers.", "tanh|softsign|relu"
    )
    skip_connections: bool | None = setting(
        None,
        "Add its input to each hidden layer after the first, times learned weights that start at "
        "1. Layers with LayerNorm get none. Default: off, but on with a settings file of smarties.",
    )
    cnn: Annotated[Literal["auto", "small", "large"], AnyCase] = setting(
        "auto",
        "Convolutional network for image observations: small is the TRPO paper's, large is DQN's, "
        "and auto chooses by the image's size.",
        "auto|small|large",
    )
    memory: Annotated[Literal["none", "gru", "lstm"], AnyCase] = setting(
        "none",
        "Type of a recurrent layer, which lets the policy remember earlier steps of its episode.",
        "none|gru|lstm",
    )
    memory_size: Annotated[Count, within(1, MAX_LAYER_WIDTH)] = setting(
        64, "Width of the recurrent layer that memory adds.", "N"
    )
    see_previous: bool = setting(
        False, "Give the networks the previous observation and action as further inputs."
    )
    distribution: Distribution = setting(
        "gaussian",
        "Distribution of continuous actions: a Gaussian whose samples are clipped, a Gaussian "
        "squashed by tanh, one that is squashed only where it has bounds, or a Beta.",
        "gaussian|squashed|partly-squashed|beta",
    )
    std: Std = setting(
        "learned",
        "Standard deviation of a Gaussian policy: one learned parameter per action dimension, an "
        "output of the network, or a constant.",
        "learned|state_dependent|fixed",
    )
    initial_std: InitialStd | None = setting(
        None,
        "Initial standard deviation of continuous actions, as a fraction of half their range. "
        "Default: auto, which is 1 up to three action dimensions and falls to 0.3 at eight; 0.5 "
        "for a distribution other than gaussian.",
    )
    network_output: Annotated[Literal["features", "actions"], AnyCase] = setting(
        "features",
        "What your own network's outputs are: features for a built-in output layer, or the "
        "actions' means or logits. A network that returns a distribution needs neither.",
        "features|actions",
    )
    critic_only: Annotated[tuple[str, ...], OneOrMany] = setting(
        (),
        "A key of a Dict observation that the critic sees and the policy does not. Repeatable.",
        "KEY",
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations by their running mean and standard deviation."
    )
    normalize_integers: bool | None = setting(
        None,
        "Standardise Boxes of whole numbers too. Default: on, unless your own network has an "
        "nn.Embedding, which needs them as they are.",
    )
    observation_clip: PositiveNumber = setting(
        10.0, "Clip standardised observations to plus or minus this value."
    )
    mute_sparse: Annotated[Number, within(0, 10)] | None = setting(
        None,
        "Scale down observation entries that are often exactly 0, such as contact forces. Each "
        "standardised entry is multiplied by the fraction of steps in which it is not 0, raised "
        "to this power. Default: 0.5 for TRPO, NPG and PPO, else 0.",
    )
    normalize_pixels: bool = setting(
        False, "Also standardise each pixel of uint8 images, so that moving objects stand out."
    )

    def __init__(self, /, *unnamed: Any, **values: Any) -> None:
        fields = type(self).model_fields
        for name in values.keys() & fields:
            value, may_be_auto = values[name], "Default: auto" in (fields[name].description or "")
            says_auto = isinstance(value, str) and value.strip().lower() == "auto"
            if may_be_auto and (value is None or says_auto or isinstance(value, Auto)):
                del values[name]
        super().__init__(*unnamed, **values)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "learner" in vars(cls) and "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    @property
    def policy_layers(self) -> tuple[int, ...]:
        """The widths of all the hidden layers between the observation and the action."""
        return self.hidden

    def after_cloning(self) -> dict[str, Any]:
        """Return the defaults that differ for a policy that starts from demonstrations."""
        return {}

    def for_envs(self, envs: int, steps_per_env: int | None) -> Self:
        """Return these settings with the sizes that follow the number of environments filled in."""
        if steps_per_env is None:
            return self
        size = envs * steps_per_env
        if "batch_size" in self.model_fields_set and self.batch_size != size:
            raise InputError(
                f"steps_per_env = {steps_per_env} makes batches of {size:,} steps with {envs:,} "
                f"envs, but batch_size is {self.batch_size:,}. Give only one of them."
            )
        return self.replace(batch_size=size)

    def resolved(self, task: Task) -> Self:
        """Return these settings with the defaults that depend on the task filled in."""
        is_gaussian = self.distribution == "gaussian"
        std = self.initial_std or (task_defaults.initial_std(task) if is_gaussian else 0.5)
        return self.replace(initial_std=std, mute_sparse=self.mute_sparse or 0.0)


def if_not_stored(stored: Collection[str]) -> dict[str, Any]:
    """Return the values that a saved agent or run had, of settings that it is too old to name."""
    values: dict[str, Any] = {"mute_sparse": 0.0}
    if "value_target" in stored and "critic_minibatch" in stored:  # TRPO, NPG or PPO
        values |= {"bound_penalty": 0.0, "critic_layer_norm": False, "seek_novelty": False}
        values |= {"center_rewards": False, "hold_when_solved": False}
        values |= {"reuse": 0} if "fisher_fraction" in stored else {}
    return values


def algorithm_class(algo: Any) -> type[Algorithm]:
    """Return the settings class that `algo` names.

    `algo` is a built-in algorithm's name, a settings class, an instance of one, or "file.py:Class",
    in which case that file is run.
    """
    refuse_if_lost("algo", algo)
    if isinstance(algo, str) and ":" not in algo and not algo.endswith(".py"):
        return built_in_algorithm(algo)
    found = load_callable(algo) if isinstance(algo, str) else algo
    found = type(found) if isinstance(found, Algorithm) else found
    if not (isinstance(found, type) and issubclass(found, Algorithm) and hasattr(found, "name")):
        raise InputError(
            f"algo must be one of {', '.join(BUILT_IN)}, or a subclass of surestep.Algorithm "
            f"that names its `learner`; got {brief(algo)}."
        )
    return found


def built_in_algorithm(name: object) -> type[Algorithm]:
    """Return the settings class of the built-in algorithm with this name, in any case."""
    key = str(name).strip().lower()
    if key not in BUILT_IN:
        guess = nearest(key, BUILT_IN) if len(key) > 3 else ""  # a2c is no slip for sac
        hint = guess or f" Choose from: {', '.join(BUILT_IN)}."
        raise InputError(f"There is no algorithm {brief(name)}.{hint}")
    found = load(BUILT_IN[key][0])
    if found.name != key:  # its agent files would name an algorithm that cannot be found
        raise InputError(
            f"{found.__name__}.name is {found.name!r}, but it is registered as {key!r}."
        )
    return found


def is_built_in(algorithm: type[Algorithm]) -> bool:
    """Return whether a settings class is registered itself. A user's subclass of one is not."""
    name = getattr(algorithm, "name", None)
    return name in BUILT_IN and built_in_algorithm(name) is algorithm


def listed_algorithms() -> dict[str, type[Algorithm]]:
    """Return the built-in algorithms whose settings can be imported without NumPy, by name."""
    return {
        name: load(path) for name, (path, _) in BUILT_IN.items() if path.startswith("settings.")
    }
