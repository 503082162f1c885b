"""Validated settings, and the messages for settings that are wrong."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tersely.errors import InputError, suggest


class Options(BaseModel):
    """A frozen set of settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's values; a fault becomes one `InputError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(_describe(error.errors()[0])) from None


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
