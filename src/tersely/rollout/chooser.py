"""A local model that picks the likeliest of some given replies, so that none can fail to parse."""

from collections.abc import Iterator, Sequence

import torch

from tersely.chat import Question, Reply
from tersely.hardware.device import Hardware
from tersely.inference.settings import Sampling
from tersely.learner.scorer import MicroBatching, Scorer
from tersely.models.chat_format import ChatFormat
from tersely.models.precision import narrow_frozen_weights
from tersely.models.saved.frozen import load_frozen
from tersely.types import Example, Message

_TOKENS_A_PASS = 1024
_LONGEST_CHOICE = 64


class Chooser:
    """A backend for questions with `choices`. The scorer computes what their prompts share only once."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self._chat = ChatFormat.load(name)
        model = load_frozen(name)
        narrow_frozen_weights(model, hardware.dtype, keep_bf16=hardware.device.type == "cpu")
        batching = MicroBatching(_TOKENS_A_PASS, checkpointing=False)
        self._scorer = Scorer(model.to(hardware.device), self._chat.vocab_size, 1.0, batching, hardware)

    def fits(self, messages: Sequence[Message], max_tokens: int) -> bool:
        return self._chat.room_after(messages) >= min(max_tokens, _LONGEST_CHOICE)

    def complete(
        self, questions: Sequence[Question], max_tokens: int, sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        fitting = {i: q for i, q in enumerate(questions) if self.fits(q.messages, max_tokens)}
        too_long = Reply(fault="too_long", cause="its context has no room for the prompt")
        yield from ((index, too_long) for index in range(len(questions)) if index not in fitting)
        scores = iter(self._log_probs([e for question in fitting.values() for e in self._examples(question)]))
        for index, question in fitting.items():
            yield index, Reply(max((next(scores), choice) for choice in question.choices)[1])

    def _examples(self, question: Question) -> list[Example]:
        prompt, form = self._chat.prompt(question.messages), self._chat.thinking
        begun = prompt.token_ids + self._chat.encode(form.end if prompt.opens_thinking else form.direct)
        # With its stop token, a choice cannot win by being the start of another.
        return [Example(begun, self._chat.encode(one) + self._chat.stop_ids[:1]) for one in question.choices]

    @torch.no_grad()
    def _log_probs(self, examples: Sequence[Example]) -> list[float]:
        totals: dict[int, float] = {}
        for indices in self._scorer.micro_batches(examples):
            scores = self._scorer.score([examples[index] for index in indices])
            totals |= zip(indices, torch.stack([own.log_probs.sum() for own in scores]).tolist(), strict=True)
        return [totals[index] for index in range(len(examples))]
