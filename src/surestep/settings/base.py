"""The base class of all settings, and the types of their fields.

The types accept what people type: 1M, 1e6, "0.99", 23h, 64x64.

A validator raises a ValueError whose text completes the sentence "NAME must be ...".
"""

import math
import os
import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from surestep.errors import InputError, brief, nearest
from surestep.settings import stable_baselines
from surestep.settings.help import Auto, SettingsType
from surestep.util.notices import notify


class Settings(BaseModel, metaclass=SettingsType):
    """A frozen group of settings. A bad name or value raises a one-sentence `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, /, *unnamed: Any, **values: Any) -> None:
        fields = type(self).model_fields
        if unnamed:
            raise InputError(
                f"{type(self).__name__}(...) holds only settings, as keywords. To train with them: "
                f"ss.train(env, ss.{type(self).__name__}(...), steps=...)."
            )
        values = stable_baselines.translated(values, fields)
        if unknown := [name for name in values if name not in fields]:
            raise unknown_setting(unknown[0], list(fields))
        try:
            super().__init__(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0]) if problem["loc"] else ""
            if name not in values:  # a user's own class may require a value, or check several
                raise InputError(f"{name or type(self).__name__}: {problem['msg']}.") from None
            wanted = problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
            raise InputError(f"{name} must be {wanted}; got {brief(values[name])}.") from None

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some settings changed.

        Args:
            **changes: The new values, by their settings' names. Settings that were never given stay
                at their defaults.
        """
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **changes})


def setting(default: Any, description: str, placeholder: str = "X") -> Any:
    """Declare a setting, with its description for `--help` and the docs.

    `placeholder` stands for the value in `--help`. The parser appends the default to the
    description. A default of None is not appended, so the description should then end in " Default:
    ..." and say what None resolves to.
    """
    return Field(default, description=description, title=placeholder)


class AutoFloat(Auto, float):
    """A float that is such a default."""


class AutoInt(Auto, int):
    """An int that is such a default."""


def auto(usual: float, description: str, rule: str, placeholder: str = "X") -> Any:
    """Declare a setting that is `usual`, except where `rule` says otherwise."""
    default = AutoInt(usual) if isinstance(usual, int) else AutoFloat(usual)
    return setting(default, f"{description} Default: auto, which is {usual}; {rule}.", placeholder)


def redefault(owner: type[Settings], name: str, default: Any) -> Any:
    """Declare a setting of `owner` again, with the same description and another default."""
    field = owner.model_fields[name]
    return setting(default, (field.description or "").partition(" Default: ")[0], field.title or "")


def unknown_setting(name: str, known: list[str]) -> InputError:
    """Return the error for an unknown setting, which suggests the nearest known name."""
    hint = stable_baselines.hint_for(name, known) or nearest(name, known).strip()
    hint = hint or "`surestep train --help` lists the settings."
    return InputError(f"There is no setting {brief(name)}. {hint}")


MAX_LAYER_WIDTH = 4096
MAX_LAYERS = 8
AMBIGUOUS_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # in much of the world, 12.000 is 12000
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|sec|min|s|m|h|d)\s*"


def normalized_name(name: str) -> str:
    """Return a name without case or separators, so that maxKL and max-kl match max_kl."""
    return re.sub(r"[\s_-]", "", name).lower()


def parse_count(value: Any) -> int:
    """Return the whole number that is written as 2048, 1,000, 500k, 1M or 1e6."""
    text = str(value).strip().lower()
    if AMBIGUOUS_THOUSANDS.fullmatch(text):
        raise ValueError(f"written as {text[:-4]} or as {text.replace('.', '')}")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    multiple = _MULTIPLES.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if multiple > 1 else text)
        if number.is_finite() and number.adjusted() < 20 and (number * multiple) % 1 == 0:
            return int(number * multiple)
    except InvalidOperation:
        pass
    raise ValueError("a whole number of at most 20 digits, such as 2048, 500k, 1M or 1e6")


def parse_number(value: Any) -> float:
    """Return a finite float, from a number or its text."""
    try:
        # Through text, so that True is refused and float32(0.99) is 0.99.
        number = float(str(value))
    except ValueError:
        number = float("nan")
    if not math.isfinite(number):
        raise ValueError("a finite number, such as 0.99 or 1e-3")
    return number


def parse_duration(value: Any) -> float:
    """Return the seconds in a time that is written as 90, 30s, 1h30m or 23:00:00."""
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # as SLURM writes it
        text = "{}d{}h{}m{}s".format(*clock.groups("0"))
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    try:
        return parse_number(text)
    except ValueError:
        raise ValueError("a time, such as 90 (seconds), 30s, 10m, 1h30m or 23:00:00") from None


def parse_widths(value: Any) -> tuple[int, ...]:
    """Return the layer widths that are written as 64,64, 64x64 or [64, 64]."""
    words = re.findall(r"[^\s,x\[\]()'\"]+", _comma_separated(value))
    try:
        # A leading 0 is refused, so that 1,024 is not read as two layers.
        widths = tuple(0 if word.startswith("0") else parse_count(word) for word in words)
    except ValueError:
        widths = (0,)
    if len(widths) > MAX_LAYERS or not all(1 <= width <= MAX_LAYER_WIDTH for width in widths):
        raise ValueError(
            f"at most {MAX_LAYERS} layer widths from 1 to {MAX_LAYER_WIDTH}, such as 64,64"
        )
    if "x" in str(value) and len(widths) == 2 and min(widths) <= MAX_LAYERS < max(widths):
        meant = ",".join([str(max(widths))] * min(widths))
        notify("setting", f"{value} is a layer of {widths[0]} and one of {widths[1]}, not {meant}.")
    return widths


def _comma_separated(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _parse_text(value: Any) -> str:
    """Return a string, integer or path as stripped text, which must not be empty."""
    is_text = isinstance(value, str | int | os.PathLike) and not isinstance(value, bool)
    if not (is_text and str(value).strip()) or "\0" in str(value):
        raise ValueError("some text")
    return str(value).strip()


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _normalize_option(value: Any) -> Any:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def within(low: float, high: float | None = None, *, exclusive: str = "") -> AfterValidator:
    """Return a validator for a range, whose error states the whole range.

    `exclusive` names the ends that the range leaves out: "low", "high" or "low high".
    """
    open_low, open_high = "low" in exclusive, "high" in exclusive
    wanted = f"{'above' if open_low else 'at least'} {low:,}"
    if high is not None:
        wanted += f" and {'below' if open_high else 'at most'} {high:,}"

    def check(value: float) -> float:
        too_low = value <= low if open_low else value < low
        too_high = high is not None and (value >= high if open_high else value > high)
        if too_low or too_high:
            raise ValueError(wanted)
        return value

    return AfterValidator(check)


Count = Annotated[int, BeforeValidator(parse_count)]
PositiveCount = Annotated[Count, within(1)]
Seed = Annotated[Count, within(0, 2**63 - 1)]
Number = Annotated[float, BeforeValidator(parse_number)]
PositiveNumber = Annotated[Number, within(0, exclusive="low")]
Fraction = Annotated[Number, within(0, 1)]
PositiveFraction = Annotated[Number, within(0, 1, exclusive="low")]
Duration = Annotated[float, BeforeValidator(parse_duration), within(0, exclusive="low")]
Widths = Annotated[tuple[int, ...], BeforeValidator(parse_widths)]
Text = Annotated[str, BeforeValidator(_parse_text)]
OneOrMany = BeforeValidator(_as_list)
AnyCase = BeforeValidator(_normalize_option)
