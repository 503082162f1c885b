"""Where replies come from."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Protocol

from tersely.chat import Endpoint, Question, Reply
from tersely.errors import InputError
from tersely.inference.http import JsonClient, RequestError
from tersely.inference.sampler import Request, Sampler
from tersely.inference.settings import Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.thinking import CLOSE, OPEN
from tersely.prompting import reply_text
from tersely.types import Message

_LOCAL_ROUND = 256


class Backend(Protocol):
    """A backend produces chat replies, from a local model or from a server."""

    def complete(
        self, questions: Sequence[Question], max_tokens: int, sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each question's index and reply, as they come.

        A reply's thinking is in its text, with its tags.
        """

    def fits(self, messages: Sequence[Message], max_tokens: int) -> bool: ...


class LocalBackend:
    """Produces replies with a sampler in this process."""

    def __init__(self, chat: ChatFormat, sampler: Sampler) -> None:
        self._chat = chat
        self._sampler = sampler

    def fits(self, messages: Sequence[Message], max_tokens: int) -> bool:
        return self._chat.room_after(messages) >= max_tokens

    def complete(
        self, questions: Sequence[Question], max_tokens: int, sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        fitting = {
            i: q for i, q in enumerate(questions) if self._chat.room_after(q.messages, q.tools) >= max_tokens
        }
        too_long = Reply(
            fault="too_long", cause=f"its context has no room for the prompt and {max_tokens} tokens"
        )
        yield from ((index, too_long) for index in range(len(questions)) if index not in fitting)
        for start in range(0, len(fitting), _LOCAL_ROUND):
            prompts = {
                i: self._chat.prompt(fitting[i].messages, fitting[i].tools)
                for i in list(fitting)[start:][:_LOCAL_ROUND]
            }
            requests = [
                Request(prompt.token_ids, 1, max_tokens, fitting[i].seed) for i, prompt in prompts.items()
            ]
            for index, (completion,) in zip(prompts, self._sampler.generate(requests, sampling), strict=True):
                text = (f"{OPEN}\n" if prompts[index].opens_thinking else "") + self._chat.decode(
                    completion.token_ids
                )
                yield index, Reply(text, len(completion.token_ids), completion.stopped)


class ServerBackend:
    """Produces replies through an OpenAI-compatible server's chat completions."""

    def __init__(
        self, model: str, settings: Endpoint, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._model = model
        self._settings = settings
        self._client = JsonClient(settings)
        self._limit_field = "max_tokens"
        # vLLM reads them all from one field. OpenAI knows only `reasoning_effort`, as a field of its own.
        self._variables: dict[str, Any] = {"chat_template_kwargs": template_kwargs} if template_kwargs else {}
        self._variables |= {
            name: v for name, v in (template_kwargs or {}).items() if name == "reasoning_effort"
        }

    def fits(self, messages: Sequence[Message], max_tokens: int) -> bool:
        """Assume that the messages fit, since only the server knows. It refuses those that do not."""
        return True

    def complete(
        self, questions: Sequence[Question], max_tokens: int, sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            calls = {pool.submit(self._ask, q, max_tokens, sampling): i for i, q in enumerate(questions)}
            yield from ((calls[call], call.result()) for call in as_completed(calls))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, question: Question, max_tokens: int, sampling: Sampling) -> Reply:
        limit_field = self._limit_field
        body: dict[str, Any] = {
            "model": self._model,
            "messages": [_for_the_wire(message) for message in question.messages],
            **({"tools": list(question.tools)} if question.tools else {}),
            **self._variables,
            "seed": question.seed % 2**31,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            limit_field: max_tokens,
            # Not every server knows these two, so they are sent only when they are used.
            **{name: value for name in ("top_k", "min_p") if (value := getattr(sampling, name))},
        }
        try:
            return self._read(self._client.post(f"{self._settings.url}/chat/completions", body))
        except RequestError as error:
            if error.status == 400 and limit_field == "max_tokens" and "max_completion_tokens" in str(error):
                self._limit_field = "max_completion_tokens"
                return self._ask(question, max_tokens, sampling)
            if (
                error.status == 400
                and "chat_template_kwargs" in str(error)
                and "chat_template_kwargs" in body
            ):
                if {*body["chat_template_kwargs"]} != {"reasoning_effort"}:
                    raise InputError(
                        f"The server refuses prompt.template_kwargs ({error}). Remove them."
                    ) from None
                self._variables = dict(body["chat_template_kwargs"])
                return self._ask(question, max_tokens, sampling)
            self._refuse_bad_settings(error)
            return Reply(fault="failed", cause=str(error))

    def _read(self, answer: Any) -> Reply:
        try:
            choice = answer["choices"][0]
            message = choice["message"]
            text = reply_text(message)
            if thoughts := message.get("reasoning_content") or message.get("reasoning"):
                text = f"{OPEN}\n{thoughts.strip()}\n{CLOSE}\n\n" + text
            tokens = int((answer.get("usage") or {}).get("completion_tokens") or 0)
            text = self._client.redact(text.encode(errors="replace").decode())
        except (LookupError, TypeError, AttributeError, ValueError):
            return Reply(fault="failed", cause="its answer is not a chat completion")
        return Reply(text, tokens, choice.get("finish_reason") != "length")

    def _refuse_bad_settings(self, error: RequestError) -> None:
        """Raise `InputError` for a wrong key or model name, where no later request would fare better."""
        settings = self._settings
        if error.status in (401, 403):  # the server's own words may hold part of the key
            raise InputError(
                f"The server at {settings.url} refuses the key (HTTP {error.status}). "
                f"Put a valid one in the environment variable {settings.key_variable}."
            ) from None
        if error.status == 404:
            raise InputError(
                f"The server at {settings.url} has no chat model '{self._model}' ({error}). "
                "Check the name, and that the address ends as in http://HOST:PORT/v1."
            ) from None


def _for_the_wire(message: Message) -> Mapping[str, Any]:
    """Write each tool call's arguments as JSON text, which is how the chat API carries them."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
