"""Asking a chat model: which one, what is asked, and what comes back. Critics and labellers share this."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tersely.options import Options
from tersely.types import Message


def checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it is not an address. Write it as http://HOST:PORT/v1.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("it would be stored with the run. Put a key in the environment, not in the address.")
    return url.rstrip("/")


class Endpoint(Options):
    """How to call an OpenAI-compatible server. The environment variable `key_variable` holds the key."""

    url: str | None = None
    key_variable: str = "OPENAI_API_KEY"
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 300.0
    retries: NonNegativeInt = 4

    # These messages never quote the value, which may be a key given in the wrong place.
    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        return url and checked_url(url).removesuffix("/chat/completions")

    @field_validator("key_variable")
    @classmethod
    def _check_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(
                "give the name of the environment variable, in capitals, and not the key itself."
            )
        return name


class ChatModelSettings(Endpoint):
    """The policy itself; or `model`, run locally; or `model` as served at `url`.

    A reply that its asker refuses is asked for again, up to `attempts` in all. Accepted replies are kept in
    the folder `cache`, except the policy's. After `max_failures` failures in a row, the run stops.
    """

    model: str | None = None
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat = 0.6
    attempts: PositiveInt = 3
    max_failures: PositiveInt = 32
    cache: bool | str = True

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.url and not self.model:
            raise ValueError(
                "it has a url but no model. Add the name under which the server knows the model."
            )
        return self

    def __str__(self) -> str:
        return f"'{self.model}' at {self.url}" if self.url else f"'{self.model or 'the policy'}'"


def _model_by_name(value: Any) -> Any:
    """A name alone stands for the table. Layers of settings file such a name under `kind`."""
    if isinstance(value, dict) and "kind" in value:
        return {"model": value["kind"]} | {key: inner for key, inner in value.items() if key != "kind"}
    return {"model": value} if isinstance(value, str) else value


NamedChatModel = Annotated[ChatModelSettings, BeforeValidator(_model_by_name)]


@dataclass(frozen=True)
class Question:
    messages: Sequence[Message]
    seed: int = 0
    accept: Callable[[str], bool] = lambda _: True


@dataclass(frozen=True)
class Reply:
    """`tokens` counts what was generated for it, in all attempts. `finished` is false at the token limit.

    `fault` says why there is no text: the call `failed` or was empty, the asker `refused` every reply, or
    the question was `too_long` for the model's context.
    """

    text: str = ""
    tokens: int = 0
    finished: bool = True
    fault: Literal["failed", "refused", "too_long"] | None = None
    cause: str = ""
