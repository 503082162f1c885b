"""What a source of chat replies offers, and the source that runs in this process."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from tersely.chat.models import Question, Reply
from tersely.core.values import Message
from tersely.inference.sampler import Request, Sampler
from tersely.inference.settings import Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.template import without_thinking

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

    def without_thinking(self) -> "LocalBackend":
        off = without_thinking(self._chat, [Message(role="user", content="?")])
        return LocalBackend(off or self._chat, self._sampler)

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
                form, text = self._chat.thinking, self._chat.decode(completion.token_ids)
                text = form.in_think_tags(form.begin * prompts[index].opens_thinking + text)
                yield index, Reply(text, len(completion.token_ids), completion.stopped)
