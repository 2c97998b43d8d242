"""What `help`, editors and `--help` show of a settings class: each setting, with its meaning."""

import inspect
import textwrap
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Model = TypeVar("Model", bound=type[BaseModel])
# The settings that most users change come first.
MAIN_SETTINGS = (
    "max_kl",
    "clip_range",
    "gamma",
    "gae_lambda",
    "learning_rate",
    "batch_size",
    "hidden",
    "initial_std",
    "updates_per_step",
    "replay_size",
    "warmup_steps",
    "ratio_clip",
    "limits",
)

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class Auto:
    """Marks a default that the task may replace. Passing it on is the same as passing nothing."""


class SettingsType(ModelMetaclass):
    """The type of a settings class. It keeps pydantic's machinery out of `help`."""

    def __dir__(cls) -> list[str]:
        users_own = (x for x in cls.__mro__ if not x.__module__.startswith(_LIBRARIES))
        public = {name for name in ("name", "learner", "replace") if hasattr(cls, name)}
        return sorted(public.union(*map(vars, users_own)))

    @property
    def __signature__(cls) -> inspect.Signature:
        """Each setting as a keyword with its default, and without the validators of its type."""
        return inspect.Signature([_parameter(*each) for each in main_first(cls).items()])

    @__signature__.setter
    def __signature__(cls, _: object) -> None:
        """Pydantic assigns its own signature, which is not wanted."""


_LIBRARIES = "surestep.", "pydantic.", "builtins"


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    default = ... if field.default_factory else field.default
    default = inspect.Parameter.empty if field.is_required() else default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)


def main_first(settings: Any) -> dict[str, FieldInfo]:
    """Return the fields of a settings class, with the main settings first."""
    fields = settings.model_fields
    return {name: fields[name] for name in MAIN_SETTINGS if name in fields} | fields


def described(field: FieldInfo) -> str:
    """Return a setting's help text, followed by its default if it has one."""
    default = field.default
    if field.is_required() or default is None or default in ((), {}) or isinstance(default, Auto):
        return field.description or ""
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, tuple):
        default = ",".join(map(str, default))
    return f"{field.description or ''} Default: {default}.".strip()


def documented(settings: Model) -> Model:
    """Add every setting of a class, with its meaning and its default, to the class's docstring."""
    entries = [_entry(name, described(field)) for name, field in main_first(settings).items()]
    settings.__doc__ = "\n".join([inspect.cleandoc(settings.__doc__ or ""), "", "Args:", *entries])
    return settings


@cache  # the algorithms share most settings, and every command pays for this at its start
def _entry(name: str, text: str) -> str:
    return textwrap.fill(
        f"    {name}: {text}", 92, subsequent_indent=" " * 8, break_on_hyphens=False
    )
