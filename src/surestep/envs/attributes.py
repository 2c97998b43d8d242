"""The attributes that a callback sets on a run's environments, by `Agent.set_env_attr`.

Values are kept as text, which can go to a worker and into a checkpoint as it is.
"""

import base64
import pickle
from typing import Any

import gymnasium as gym

from surestep.envs import contract
from surestep.errors import InputError, brief, nearest, summary
from surestep.util.user_code import pickled

# For each name: how often it has been set, a colon, and the pickled value in base 64. The count
# makes an equal value a change too, since the environment may have changed the attribute meanwhile.
Attributes = dict[str, str]


def record(attributes: Attributes, name: str, value: Any) -> None:
    """Note a new value, to be set before the next batch."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise InputError(f"set_env_attr takes an attribute's name first; got {brief(name)}.")
    try:
        content = base64.b64encode(pickled(value)).decode()
    except Exception as error:
        raise InputError(f"The value for {name} cannot be pickled ({summary(error)}).") from None
    count = int(attributes.pop(name, "0").partition(":")[0])
    attributes[name] = f"{count + 1}:{content}"


def apply(env: Any, attributes: Attributes, applied: Attributes) -> None:
    """Set those of the attributes that differ from the ones that were `applied` before."""
    for name, text in attributes.items():
        if applied.get(name) != text:
            _set(env, name, pickle.loads(base64.b64decode(text.partition(":")[2])))


def _set(env: Any, name: str, value: Any) -> None:
    """Set the attribute on the outermost layer that has it."""
    layer = env
    while not hasattr(layer, name) or (_inner(layer) and not _owns(layer, name)):
        if isinstance(layer, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) and all(
            layer.call("has_wrapper_attr", name)
        ):
            return layer.set_attr(name, [value] * layer.num_envs)
        if _inner(layer) is None:
            public = [known for known in dir(layer) if not known.startswith("_")]
            raise InputError(
                f"set_env_attr cannot set {name}: {type(layer).__name__} has no such attribute."
                + nearest(name, public)
            )
        layer = _inner(layer)
    with contract.reporting_errors(type(layer).__name__, f"when its {name} was set"):
        setattr(layer, name, value)


def _inner(layer: Any) -> Any:
    """Return the environment that a wrapper holds, or None. PettingZoo's may hold an AEC one."""
    for name in ("simulator", "parallel") if type(layer).__module__.startswith("surestep.") else ():
        if name in vars(layer):
            return vars(layer)[name]
    held = (getattr(layer, "__dict__", {}).get(name) for name in ("env", "aec_env", "_env"))
    return next((each for each in held if hasattr(each, "step")), None)


def _owns(layer: Any, name: str) -> bool:
    """Return whether a wrapper has the attribute itself, and does not only pass reads on."""
    return name in vars(layer) or hasattr(type(layer), name)
