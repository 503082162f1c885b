"""Validated settings, and the messages for settings that are wrong."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from tersely.core.errors import InputError, suggest


class Options(BaseModel):
    """A frozen set of settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known:
                    raise ValueError(f"unknown key '{key}'. {suggest(key, known)}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's values; a fault becomes one `InputError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(_describe(error.errors()[0])) from None


def split_names(value: Any) -> Any:
    """Read a list as it is typed after --set, such as a,b or [a, b]."""
    return [name.strip() for name in value.strip("[]").split(",")] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]


def switch(value: Any) -> Any:
    """Read an optional table, which `true` turns on with its defaults and `false` turns off."""
    return {} if value is True else None if value is False else value


def _describe(fault: Mapping[str, Any]) -> str:
    where = _dotted(fault["loc"])
    subject = f"Bad setting '{where}'" if where else "Bad config"
    if fault["type"] == "value_error":
        return f"{subject}: {fault['ctx']['error']}"
    if fault["type"] == "missing":
        return f"The setting '{where}' is missing. Give it a value."
    return f"{subject}: {fault['msg'][0].lower()}{fault['msg'][1:]}, but it is {fault['input']!r}."


def _dotted(location: Iterable[int | str]) -> str:
    return ".".join(map(str, location))
