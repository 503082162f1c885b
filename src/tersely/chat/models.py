"""Asking a chat model: which one, what is asked, and what comes back. Critics and labellers share this."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tersely.core.options import Options
from tersely.core.values import Message


def checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it is not an address. Write it as http://HOST:PORT/v1.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("it would be stored with the run. Put a key in the environment, not in the address.")
    return url.rstrip("/")


class Endpoint(Options):
    """These settings say how to call an OpenAI-compatible server.

    Attributes:
        url: The server's address, as in http://HOST:PORT/v1. There is no default address.
        key_variable: The environment variable that holds the key. Unless you name one, only OpenAI's own host
            gets a key, from OPENAI_API_KEY. The key is never stored or logged.
        concurrency: The number of requests in flight at once.
        timeout: The seconds to wait for a reply. With `eval --url` it is an hour unless you set it.
        retries: The number of further tries after a failure. They back off, and honour a Retry-After of up to
            300 s. A rate limit is waited out for 75 s times this number.
    """

    url: str | None = None
    key_variable: str | None = None
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 300.0
    retries: NonNegativeInt = 4

    @property
    def key_source(self) -> str | None:
        """The variable whose key this server gets, if it gets any."""
        address = urlsplit(self.url or "")
        is_openai = address.scheme == "https" and f".{address.hostname}".endswith(".api.openai.com")
        return self.key_variable or ("OPENAI_API_KEY" if is_openai else None)

    # These messages never quote the value, which may be a key given in the wrong place.
    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        return url and checked_url(url).removesuffix("/chat/completions")

    @field_validator("key_variable")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(
                "give the name of the environment variable, in capitals, and not the key itself."
            )
        return name


class ChatModelSettings(Endpoint):
    """These settings name a chat model, such as a critic or a labeller, and say how it is asked.

    Attributes:
        model: A Hugging Face name or folder to run locally, or a name on the server at `url`. Without one,
            the policy itself is asked.
        max_tokens: The token limit of a reply. For a teacher it is 4,096 unless you set it.
        temperature: The sampling temperature.
        thinking: `false` turns off the thinking of a model that has a switch for it, which makes its
            replies far shorter.
        attempts: The number of tries for a reply that its asker accepts.
        max_failures: So many failed or empty replies in a row stop the job. Fewer cost only those replies.
        cache: Keep accepted replies in ~/.cache/tersely/replies, or under XDG_CACHE_HOME. It may name another
            folder. The policy's replies are never kept.
    """

    model: str | None = None
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat = 0.6
    # Only `false` is stored, so that a judge's record stays that of the evaluations that it has graded.
    thinking: bool = Field(default=True, exclude_if=bool)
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
    """Expand a model's bare name into its table. Layers of settings file such a name under `kind`."""
    if isinstance(value, dict) and "kind" in value:
        return {"model": value["kind"]} | {key: inner for key, inner in value.items() if key != "kind"}
    return {"model": value} if isinstance(value, str) else value


NamedChatModel = Annotated[ChatModelSettings, BeforeValidator(_model_by_name)]


@dataclass(frozen=True)
class Question:
    """One request to a chat model.

    Attributes:
        messages: The conversation.
        seed: The seed of the reply.
        accept: Says whether a reply is valid. One that is not is asked for again.
        tools: The functions that the model may call, in OpenAI's form.
        fields: Further fields of the request to a server, such as `response_format`.
    """

    messages: Sequence[Message]
    seed: int = 0
    accept: Callable[[str], bool] = lambda _: True
    tools: Sequence[dict[str, Any]] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """A chat model's answer to one question.

    Attributes:
        text: The reply, with any thinking in its tags.
        tokens: The tokens that were generated for it, in all attempts.
        finished: False if the token limit cut it off.
        fault: Why there is no text: the call `failed` or was empty, the asker `refused` every reply, or the
            question was `too_long` for the model's context.
        cause: The fault in words.
        thinking_tokens: The number of `tokens` that were thinking, if a server has said.
        transient: Whether the call failed in a way that more retries or more time may mend.
        prompt_tokens: The tokens of the question, if a server has said.
        seconds: The time that a server took, with any retries.
    """

    text: str = ""
    tokens: int = 0
    finished: bool = True
    fault: Literal["failed", "refused", "too_long"] | None = None
    cause: str = ""
    thinking_tokens: int | None = None
    transient: bool = False
    prompt_tokens: int | None = None
    seconds: float | None = field(default=None, compare=False)
