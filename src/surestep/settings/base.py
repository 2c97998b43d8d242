"""The base class of all settings, and the functions that declare their fields."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from surestep.errors import InputError, brief, nearest


class Settings(BaseModel):
    """A frozen group of settings. A bad name or value raises a one-sentence `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        if unknown := [name for name in values if name not in type(self).model_fields]:
            raise unknown_setting(unknown[0], list(type(self).model_fields))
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
        """Return a validated copy with these changes. Fields that were never set stay unset."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **changes})


def setting(default: Any, description: str, placeholder: str = "X") -> Any:
    """Declare a setting, with its description for `--help` and the docs.

    `placeholder` stands for the value in `--help`. The parser appends the default to the
    description. A default of None is not appended, so the description should then end in " Default:
    ..." and say what None resolves to.
    """
    return Field(default, description=description, title=placeholder)


def redefault(owner: type[Settings], name: str, default: Any) -> Any:
    """Declare a setting of `owner` again, with the same description and another default."""
    field = owner.model_fields[name]
    return setting(default, (field.description or "").partition(" Default: ")[0], field.title or "")


def unknown_setting(name: str, known: list[str]) -> InputError:
    """Return the error for an unknown setting, which suggests the nearest known name."""
    hint = nearest(name, known) or " `surestep train --help` lists the settings."
    return InputError(f"There is no setting {brief(name)}.{hint}")
