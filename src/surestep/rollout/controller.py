"""Actors for what is no agent: a user's own controller, another library's model, or chance."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from surestep.errors import USER_ERRORS, InputError, SurestepError, brief, summary
from surestep.nets.actor import Actor, ActorOutput
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec, OneHot
from surestep.spaces.tree import BadValue
from surestep.util.notices import notify
from surestep.util.user_code import parameter_names

_UNIFORM_BETA = -30.0  # log(a - 1) and log(b - 1), which makes Beta(1, 1)


def is_controller(thing: Any) -> bool:
    """Return whether something is a function, or an object or a class with `predict`."""
    return callable(thing) or hasattr(thing, "predict")


def random_actor(spaces: Spaces, is_uniform: bool = True) -> Actor:
    """Return an actor that ignores all but the action masks.

    Bounded actions are uniform, or else a Gaussian that is clipped, and so often at a bound.
    """
    codec, leaves = spaces.actions, spaces.actions.continuous_leaves.values()
    parameters = np.float32(codec.initial_parameters(1.0))
    if is_uniform and leaves and all(leaf.has_bounds for leaf in leaves):
        codec = ActionCodec(codec.space, "beta")
        parameters[codec.options :] = _UNIFORM_BETA  # type: ignore[index]
    return Actor(
        lambda _, x, __: (np.tile(parameters, (len(x), 1)), x),
        codec,
        mask_columns=spaces.mask_columns,
    )


def controller_actor(controller: Any, name: str, spaces: Spaces) -> Actor:
    """Return the actor that asks a controller for each action."""
    codec = ActionCodec(spaces.actions.space, "raw")
    parts = {"controller": controller, "name": name, "observations": spaces.observations}
    return ControllerActor(_no_network, codec, 1, mask_columns=spaces.mask_columns, **parts)


def _no_network(*_: Any) -> Any:
    raise NotImplementedError("A controller has no distribution.")


@dataclass(frozen=True)
class ControllerActor(Actor):
    """Calls the user's controller, row by row. Its state is 0 until a row's episode has begun.

    Its samples are the actions themselves, and its behaviour is 0.
    """

    controller: Any = None
    name: str = ""
    observations: ObservationCodec | None = None
    _episodes: dict[int, "_Episode"] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        _copy_of(self.controller, cloudpickle.dumps)  # or the error would not say whose it is
        return vars(self) | {"_episodes": {}}

    def act(
        self,
        observations: np.ndarray,
        states: np.ndarray,
        invalid: np.ndarray | None,
        noise: np.ndarray | None,
        first_row: int | None = None,
    ) -> ActorOutput:
        assert self.observations is not None
        if self.mask_columns:
            invalid = self.codec.invalid_under(observations[:, self.mask_columns], invalid)
        samples = np.zeros((len(observations), self.codec.distribution.action_size))
        for row, flat in enumerate(observations):
            if not flat.any() and not self._may_be_all_zero:  # an absent agent's row
                continue
            try:
                if not states[row, 0]:
                    self._episodes[row] = _Episode(self.controller, row > 0, noise is None)
                mask = None if invalid is None else ~invalid[row]
                action = self._episodes[row].act(self.observations.decode(flat), mask)
            except SurestepError:
                raise
            except USER_ERRORS as error:
                failure = InputError(f"The controller {self.name} raised {summary(error)}")
                raise failure.caused_by(error) from error
            samples[row] = self._checked(action)
        decode = self.codec.decode_batch if self.is_batched else self.codec.decode
        behaviour = np.zeros((len(samples), self.codec.distribution.parameter_size), np.float32)
        return ActorOutput(decode(samples), samples, behaviour, np.ones_like(states))

    @property
    def _may_be_all_zero(self) -> bool:
        """Whether a flat observation may be all zeros, which one with a one-hot code is not."""
        assert self.observations is not None
        return not any(isinstance(leaf, OneHot) for leaf in self.observations.leaves)

    def _checked(self, action: Any) -> np.ndarray:
        """Return an action as a sample. One beyond its bounds is clipped, as an agent's is."""
        try:
            values = self.codec.values_of(action)
            outside = self.codec.outside(values)
            if outside[:, : -self.codec.continuous_size or None].any():
                raise BadValue(f"an action of {brief(action)}, outside {brief(self.codec.space)}")
        except BadValue as error:
            raise InputError(f"The controller {self.name} returned {error}.") from None
        if outside.any():
            notify("controller", f"Actions of {self.name} beyond their bounds are clipped.")
        return self.codec.encode(values)[0]


class _Episode:
    """A controller for the length of one episode, with whatever state it keeps.

    Args:
        controller: A function, an object with `predict`, or a class of either.
        has_company: Whether other episodes run beside this one, so that it needs its own copy.
        is_deterministic: What a model of Stable-Baselines3 is asked for.
    """

    def __init__(self, controller: Any, has_company: bool, is_deterministic: bool) -> None:
        if isinstance(controller, type):
            controller = controller()
        elif hasattr(_owner_of(controller), "reset"):
            controller = _copy_of(controller, copy.deepcopy) if has_company else controller
            _owner_of(controller).reset()
        self._predict: Callable[..., Any] = getattr(controller, "predict", controller)
        self._takes = set(parameter_names(self._predict))
        self._keywords = (
            {"deterministic": is_deterministic} if "deterministic" in self._takes else {}
        )
        self._normalizer = getattr(_owner_of(controller), "get_vec_normalize_env", lambda: None)()

    def act(self, observation: Any, mask: np.ndarray | None) -> Any:
        keywords: dict[str, Any] = dict(self._keywords)
        if mask is not None:
            keywords |= dict.fromkeys(self._takes & {"mask", "action_masks"}, mask)
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        action = self._predict(observation, **keywords)
        if isinstance(action, tuple) and len(action) == 2:  # Stable-Baselines3 adds a state
            if "episode_start" in self._takes:
                action, self._keywords["state"] = action
            elif action[1] is None:
                action = action[0]
        return action


def _owner_of(controller: Any) -> Any:
    """Return the object that a method such as `pid.update` belongs to, or else the controller."""
    return getattr(controller, "__self__", controller)


def _copy_of(controller: Any, make_copy: Callable[[Any], Any]) -> Any:
    try:
        return make_copy(controller)
    except Exception as error:
        raise InputError(
            f"The controller cannot be copied ({summary(error)}). Pass its class, so that each "
            "episode makes its own, or use --workers 1 and a single environment."
        ) from None
