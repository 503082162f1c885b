"""Replies from an OpenAI-compatible server, which may refuse settings and count tokens in its own way."""

import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any

from tersely.chat import Endpoint, Question, Reply
from tersely.errors import InputError
from tersely.inference.http import JsonClient, RequestError
from tersely.inference.settings import Sampling
from tersely.prompting import PromptSettings, reply_text
from tersely.thinking import THINK, format_in
from tersely.types import Message

log = logging.getLogger(__name__)

# vLLM, SGLang and llama.cpp fill these from defaults of their own or the model's, so "off" has to be said.
_OFF = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_SAMPLING = (*_OFF, "seed", "top_p", "temperature")
_BAD_REQUEST = (400, 422)
_FINISHED = {"", "stop", "stop_sequence", "end_turn", "eos", "eos_token", "tool_calls", "function_call"}
_ENDED_EARLY = {"length", "max_tokens", "model_length", "content_filter", "repetition"}


class ServerBackend:
    """Produces replies through chat completions. `refused` names the sampling settings that it dropped."""

    def __init__(self, model: str, settings: Endpoint, prompt: PromptSettings | None = None) -> None:
        self.refused: set[str] = set()
        self._model = model
        self._settings = settings
        self._prompt = prompt or PromptSettings()
        self._client = JsonClient(settings)
        self._omitted: set[str] = {"max_completion_tokens"}
        self._turn = threading.Lock()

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
        """Ask, and again without what the server refuses. Only an omission that helped is remembered."""
        body, omitted = self._body(question, max_tokens, sampling), self._omitted
        while True:
            sent = {name: value for name, value in body.items() if name not in omitted}
            try:
                answer = self._client.post(f"{self._settings.url}/chat/completions", sent, parse=_completed)
            except RequestError as error:
                if error.status in _BAD_REQUEST and (changes := _remedy(error, sent)):
                    omitted = omitted ^ changes
                    continue
                self._refuse_bad_settings(error)
                return Reply(fault="failed", cause=str(error))
            self._remember(omitted, body)
            return self._read(answer)

    def _body(self, question: Question, max_tokens: int, sampling: Sampling) -> dict[str, Any]:
        variables = self._prompt.template_kwargs
        return {
            "model": self._model,
            "messages": [_for_the_wire(message) for message in question.messages],
            **({"tools": list(question.tools)} if question.tools else {}),
            # vLLM reads them all from one field. OpenAI knows only `reasoning_effort`, as a field of its own.
            **({"chat_template_kwargs": variables} if variables else {}),
            **{name: value for name, value in variables.items() if name == "reasoning_effort"},
            "seed": question.seed % 2**31,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **{name: getattr(sampling, name, None) or off for name, off in _OFF.items()},
            "max_tokens": max_tokens,
            "max_completion_tokens": max_tokens,
        }

    def _remember(self, omitted: set[str], body: Mapping[str, Any]) -> None:
        off = _OFF | {"top_p": 1.0}
        with self._turn:
            if omitted - self._omitted:
                self._omitted = omitted
            for name in _SAMPLING:
                if name in omitted - self.refused and body[name] != off.get(name):
                    self.refused.add(name)
                    log.warning(f"The server refuses `{name}`, so it samples with its own default for that.")

    def _read(self, answer: Any) -> Reply:
        try:
            choice = answer["choices"][0]
            message, form = choice["message"], self._prompt.thinking or THINK
            text = reply_text(message)
            if thoughts := message.get("reasoning_content") or message.get("reasoning"):
                text = form.begin + thoughts.strip() + form.end + text
            tokens, thinking = _count_tokens(answer.get("usage") or {})
            text = self._client.redact(text.encode(errors="replace").decode())
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            return Reply(fault="failed", cause="its answer is not a chat completion")
        if tokens < 0 or thinking < 0:
            return Reply(fault="failed", cause="it reports a negative number of tokens")
        uncounted = not thinking and format_in(text, form).reply(text) != text
        finished = _finish_reason(choice) not in _ENDED_EARLY
        return Reply(text, tokens, finished, thinking_tokens=None if uncounted else thinking)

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


def _completed(content: bytes) -> Any:
    """Parse an answer, and refuse one that the server itself says it gave up on."""
    answer = json.loads(content)
    with suppress(LookupError, TypeError, AttributeError):  # what is no completion is named later
        if (reason := _finish_reason(answer["choices"][0])) not in _FINISHED | _ENDED_EARLY:
            raise ValueError(f"its finish_reason is {reason!r}")
    return answer


def _finish_reason(choice: Mapping[str, Any]) -> str:
    return str(choice.get("finish_reason") or "").lower()


def _remedy(error: RequestError, sent: Mapping[str, Any]) -> set[str]:
    """Name the fields to switch, on or off, after a refusal. What changes the sampling comes last."""
    words = set(re.findall(r"\w+", error.answer.lower()))
    off = {name for name, value in _OFF.items() if sent.get(name) == value}
    if "max_completion_tokens" in words and "max_tokens" in sent:
        return {"max_tokens", "max_completion_tokens"}
    if named := words & off:
        return named
    if "chat_template_kwargs" in words & sent.keys():
        if {*sent["chat_template_kwargs"]} != {"reasoning_effort"}:
            raise InputError(f"The server refuses prompt.template_kwargs ({error}). Remove them.") from None
        return {"chat_template_kwargs"}
    return next(({name} for name in _SAMPLING if name in words & sent.keys()), off)  # some name no field


def _count_tokens(usage: Mapping[str, Any]) -> tuple[int, int]:
    """Count all generated tokens, and the thinking among them.

    xAI and Gemini leave the thinking out of `completion_tokens`, and then only the total has it.
    """
    completion = int(usage.get("completion_tokens") or 0)
    details = usage.get("completion_tokens_details") or {}
    thinking = int(details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0)
    if completion < 0:
        return completion, thinking
    if usage.get("total_tokens") and usage.get("prompt_tokens") is not None:
        outside = max(0, int(usage["total_tokens"]) - int(usage["prompt_tokens"]) - completion)
    else:
        outside = 0
    if thinking > completion + outside:  # it cannot be a part of them
        outside = thinking
    return completion + outside, thinking or outside


def _for_the_wire(message: Message) -> Mapping[str, Any]:
    """Write each tool call's arguments as JSON text, which is how the chat API carries them."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
