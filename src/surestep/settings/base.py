"""What all settings classes share: they are frozen, and their errors read as sentences."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from surestep.errors import InputError, brief, nearest


def setting(default: Any, description: str, placeholder: str = "X") -> Any:
    """A field. `placeholder` stands for its value in `--help`."""
    return Field(default, description=description, title=placeholder)


def redefault(owner: type["Settings"], name: str, default: Any) -> Any:
    """An inherited field with another default."""
    field = owner.model_fields[name]
    return setting(default, (field.description or "").partition(" Default: ")[0], field.title or "")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        for name in values.keys() - type(self).model_fields:
            raise unknown_setting(name, list(type(self).model_fields))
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
        chosen = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**chosen, **changes})


def unknown_setting(name: str, known: list[str]) -> InputError:
    hint = nearest(name, known) or " `surestep train --help` lists the settings."
    return InputError(f"There is no setting {brief(name)}.{hint}")
