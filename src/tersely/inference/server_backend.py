"""Replies from an OpenAI-compatible server, which may refuse settings and count tokens in its own way."""

import copy
import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tersely.chat import Endpoint, Question, Reply
from tersely.errors import InputError
from tersely.inference.http import JsonClient, RequestError
from tersely.inference.served_context import listed_bound, named_bound, ollamas_context, refuses_the_length
from tersely.inference.settings import Sampling
from tersely.prompting import PromptSettings, reply_text, thinking_text
from tersely.thinking import THINK, format_in
from tersely.types import Message

log = logging.getLogger(__name__)

# vLLM, SGLang and llama.cpp fill these from defaults of their own or the model's, so "off" has to be said.
_OFF = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_SAMPLING = (*_OFF, "seed", "top_p", "temperature")
_LIMITS = ("max_tokens", "max_completion_tokens")
_NO_THINKING: dict[str, Any] = {"enable_thinking": False, "thinking": False}
_OLLAMAS_LEAST_CONTEXT = 2048  # its default before it began to report one
_BAD_REQUEST = (400, 422)
_FINISHED = {"", "stop", "stop_sequence", "end_turn", "eos", "eos_token", "tool_calls", "function_call"}
_ENDED_EARLY = {"length", "max_tokens", "model_length", "content_filter", "repetition"}


class ServerBackend:
    """Produces replies through chat completions. `refused` names the sampling settings that it dropped.

    After `fit_the_context`, a token limit shrinks to what the server allows. `bound` is then the most that it
    is known to allow, with or without the prompt.
    """

    def __init__(self, model: str, settings: Endpoint, prompt: PromptSettings | None = None) -> None:
        self.refused: set[str] = set()
        self._model = model
        self._settings = settings
        self._prompt = prompt or PromptSettings()
        self._client = JsonClient(settings)
        self._omitted: set[str] = {"max_completion_tokens"}
        self._turn = threading.Lock()
        self.bound: int | None = None
        self._shifting_context: int | None = None
        self._fits_the_context = self._thinking_off = False
        self._prompt_tokens: dict[str, int] = {}

    def fit_the_context(self) -> None:
        self._fits_the_context, self.bound = True, listed_bound(self._settings, self._model)

    def without_thinking(self) -> "ServerBackend":
        other = copy.copy(self)
        other._thinking_off = True
        return other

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
        omitted, limit = self._omitted, min(max_tokens, self.bound or max_tokens)
        while True:
            body = self._body(question, limit, sampling)
            sent = {name: value for name, value in body.items() if name not in omitted}
            try:
                answer = self._client.post(f"{self._settings.url}/chat/completions", sent, parse=_completed)
            except RequestError as error:
                refused = error.status in _BAD_REQUEST
                if refused and self._fits_the_context and refuses_the_length(error.answer):
                    if (limit := self._lower_limit(sent, limit, named_bound(error.answer))) > 0:
                        continue
                elif refused and (changes := self._remedy(error, sent)):
                    omitted = omitted ^ changes
                    continue
                self._refuse_bad_settings(error)
                return Reply(fault="failed", cause=str(error))
            self._remember(omitted, body)
            reply = self._read(answer)
            # Some servers say "stop" whatever ended a response.
            if self._fits_the_context and not reply.fault and self._ran_out(answer, reply.tokens, limit):
                return replace(reply, finished=False)
            return reply

    def _ran_out(self, answer: Mapping[str, Any], tokens: int, limit: int) -> bool:
        """Tell whether a response reached its limit, or the end of a context that Ollama then shifts.

        Ollama refuses nothing. It drops the start of the context, and with that the question.
        """
        if tokens >= limit or answer.get("system_fingerprint") != "fp_ollama":
            return tokens >= limit
        self._shifting_context = self._shifting_context or ollamas_context(self._settings, self._model)
        context = self._shifting_context or _OLLAMAS_LEAST_CONTEXT
        return tokens + int((answer.get("usage") or {}).get("prompt_tokens") or 0) >= context

    def _lower_limit(self, sent: Mapping[str, Any], refused: int, bound: int | None) -> int:
        """Choose the limit to try after a refusal that names this bound, or none. 0 is to give up."""
        if bound is None:
            self.bound = refused // 2 or self.bound
            return refused // 2
        self.bound = min(bound, self.bound or bound)
        if bound < refused:
            return bound
        room = bound - self._count_prompt(sent)  # so the bound is on the prompt and the response together
        return room if room < refused else refused // 2

    def _count_prompt(self, sent: Mapping[str, Any]) -> int:
        """Have the server count a prompt, by asking for one token. If it will not, its bytes are a bound."""
        prompt = json.dumps([sent["messages"], sent.get("tools")], ensure_ascii=False)
        if prompt not in self._prompt_tokens:
            count = len(prompt.encode(errors="replace"))
            short = {name: 1 if name in _LIMITS else value for name, value in sent.items()}
            with suppress(RequestError, LookupError, TypeError, ValueError):
                count = int(
                    self._client.post(f"{self._settings.url}/chat/completions", short)["usage"][
                        "prompt_tokens"
                    ]
                )
            self._prompt_tokens[prompt] = count
        return self._prompt_tokens[prompt]

    def _remedy(self, error: RequestError, sent: Mapping[str, Any]) -> set[str]:
        """Name the fields to switch, on or off, after a refusal. What changes the sampling comes last."""
        words = set(re.findall(r"\w+", error.answer.lower()))
        off = {name for name, value in _OFF.items() if sent.get(name) == value}
        if "max_completion_tokens" in words and "max_tokens" in sent:
            return {*_LIMITS}
        if named := words & off:
            return named
        if "chat_template_kwargs" in words & sent.keys():
            if self._prompt.template_kwargs.keys() - {"reasoning_effort"}:
                raise InputError(
                    f"The server refuses prompt.template_kwargs ({error}). Remove them."
                ) from None
            return {"chat_template_kwargs"}
        # Thinking is turned off in two ways at once, and one is enough. A template may refuse in any words.
        switches = {"reasoning_effort"} & sent.keys() if self._thinking_off else set()
        named = next(({name} for name in (*switches, *_SAMPLING) if name in words & sent.keys()), set())
        return named or off or switches  # some name no field

    def _body(self, question: Question, max_tokens: int, sampling: Sampling) -> dict[str, Any]:
        variables = self._prompt.template_kwargs
        effort = {name: value for name, value in variables.items() if name == "reasoning_effort"}
        if self._thinking_off:  # vLLM, SGLang and llama.cpp read the variables, and Ollama the effort
            variables = {name: value for name, value in variables.items() if name not in effort}
            variables, effort = variables | _NO_THINKING, {"reasoning_effort": "none"}
        return {
            "model": self._model,
            "messages": [_for_the_wire(message) for message in question.messages],
            **({"tools": list(question.tools)} if question.tools else {}),
            # vLLM reads them all from one field. OpenAI knows only `reasoning_effort`, as a field of its own.
            **({"chat_template_kwargs": variables} if variables else {}),
            **effort,
            "seed": question.seed % 2**31,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **{name: getattr(sampling, name, None) or off for name, off in _OFF.items()},
            **dict.fromkeys(_LIMITS, max_tokens),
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
            if thoughts := thinking_text(message):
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
