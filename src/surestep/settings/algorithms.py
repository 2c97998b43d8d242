"""The settings that every algorithm has."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from surestep.errors import InputError, brief, nearest
from surestep.registry import BUILT_IN, load
from surestep.settings.base import Settings, setting
from surestep.settings.record import refuse_if_lost
from surestep.settings.values import (
    MAX_LAYER_WIDTH,
    AnyCase,
    Count,
    Fraction,
    Number,
    OneOrMany,
    PositiveCount,
    PositiveNumber,
    Widths,
    within,
)
from surestep.util.user_code import load_callable

Activation = Annotated[Literal["tanh", "softsign", "relu"], AnyCase]
Distribution = Annotated[Literal["gaussian", "squashed", "beta"], AnyCase]
Std = Annotated[Literal["learned", "state_dependent", "fixed"], AnyCase]
Spread = Annotated[Number, within(1e-6, 100)]
# What saved weights mean depends on these.
NETWORK_SETTINGS = (
    "hidden",
    "activation",
    "cnn",
    "memory",
    "memory_size",
    "see_previous",
    "distribution",
    "std",
    "network_output",
    "critic_only",
    "normalize_observations",
    "observation_clip",
    "mute_sparse",
    "normalize_pixels",
)
# An agent or a run whose record lacks one of these was trained so, whatever the default is.
IF_NOT_STORED = {"mute_sparse": 0.0}


class Task(NamedTuple):
    """What some defaults depend on."""

    observation_size: int = 1
    action_size: int = 1
    has_bounds: bool = False  # whether there are Box actions, and all have two finite bounds
    action_dimensions: int = 1  # the action's Box dimensions


class Algorithm(Settings):
    """The settings that every algorithm has. A subclass of your own names its `learner`."""

    name: ClassVar[str]
    learner: ClassVar[Any] = None
    default_envs: ClassVar[int] = 16

    gamma: Fraction = setting(0.995, "Discount per step.")
    batch_size: PositiveCount = setting(
        2048, "Steps per update, rounded down to a multiple of envs and at least envs.", "N"
    )
    learning_rate: Fraction = setting(
        1e-3, "Adam's rate at the start of the run. TRPO and NPG use it for the critic alone."
    )
    hidden: Widths = setting((64, 64), "Widths of the networks' hidden layers.", "N,N")
    activation: Activation = setting("tanh", "Of those layers.", "tanh|softsign|relu")
    cnn: Annotated[Literal["auto", "small", "large"], AnyCase] = setting(
        "auto",
        "The convolutions for images: the TRPO paper's, DQN's, or by the image's size.",
        "auto|small|large",
    )
    memory: Annotated[Literal["none", "gru", "lstm"], AnyCase] = setting(
        "none", "A recurrent layer, so that the policy remembers its episode.", "none|gru|lstm"
    )
    memory_size: Annotated[Count, within(1, MAX_LAYER_WIDTH)] = setting(
        64, "The width of that layer.", "N"
    )
    see_previous: bool = setting(
        False, "The networks also see the previous observation and the previous action."
    )
    distribution: Distribution = setting(
        "gaussian",
        "Of Box actions: a clipped Gaussian, one squashed by tanh, or a Beta.",
        "gaussian|squashed|beta",
    )
    std: Std = setting(
        "learned",
        "A Gaussian's std: one parameter per dimension, an output of the network, or constant.",
        "learned|state_dependent|fixed",
    )
    initial_std: Spread | None = setting(
        None,
        "A continuous action's first std, as a share of half its range. Default: for gaussian, "
        "1 up to three dimensions, falling to 0.3 at eight; otherwise 0.5.",
    )
    network_output: Annotated[Literal["features", "actions"], AnyCase] = setting(
        "features",
        "What your own network returns, unless that is a distribution.",
        "features|actions",
    )
    critic_only: Annotated[tuple[str, ...], OneOrMany] = setting(
        (), "A key of a Dict observation that the policy does not see. Repeatable.", "KEY"
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations by their running mean and std."
    )
    observation_clip: PositiveNumber = setting(10.0, "Clip standardised observations here.")
    mute_sparse: Annotated[Number, within(0, 10)] | None = setting(
        None,
        "Scale down observed numbers that are often exactly 0, such as contact forces: by the "
        "share of steps in which they are not, to this power. Default: 0.5 for TRPO, NPG and PPO "
        "with bounded Box actions, else 0.",
    )
    normalize_pixels: bool = setting(
        False, "Standardise each pixel of uint8 images too, so that what moves stands out."
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "learner" in vars(cls) and "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    @property
    def policy_layers(self) -> tuple[int, ...]:
        return self.hidden

    def resolved(self, task: Task) -> Self:
        """These settings, with the defaults that depend on the spaces filled in."""
        # Wide noise gets few joints out of a local optimum, and only makes many of them flail.
        std = round(min(max((3 / max(task.action_dimensions, 1)) ** 1.4, 0.3), 1.0), 2)
        std = self.initial_std or (std if self.distribution == "gaussian" else 0.5)
        return self.replace(initial_std=std, mute_sparse=self.mute_sparse or 0.0)


def algorithm_class(algo: Any) -> type[Algorithm]:
    """Of a built-in name, of file.py:Class (which runs that file), of a class or its instance."""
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
        hint = nearest(key, BUILT_IN) or f" Choose from: {', '.join(BUILT_IN)}."
        raise InputError(f"There is no algorithm {brief(name)}.{hint}")
    return load(BUILT_IN[key][0])


def is_built_in(algorithm: type[Algorithm]) -> bool:
    """Return whether a settings class is registered itself. A user's subclass of one is not."""
    name = getattr(algorithm, "name", None)
    return name in BUILT_IN and built_in_algorithm(name) is algorithm


def listed_algorithms() -> dict[str, type[Algorithm]]:
    """Return the built-in algorithms whose settings can be imported without NumPy, by name."""
    return {
        name: load(path) for name, (path, _) in BUILT_IN.items() if path.startswith("settings.")
    }
