"""The interface that every sampler implements, with its requests and completions."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from tersely.core.seeds import derive_seed
from tersely.inference.settings import Sampling


@dataclass(frozen=True, eq=False)
class Request:
    """A request asks a sampler for `samples` completions of one prompt."""

    prompt_ids: tuple[int, ...]
    samples: int
    max_tokens: int
    seed: int


@dataclass(eq=False)
class Completion:
    """One response, which a sampler extends token by token.

    Attributes:
        request: The request that it answers.
        generator: Its own source of random numbers, which makes it independent of the rest of the batch.
        token_ids: The tokens so far, including any stop token.
        log_probs: The log-prob of each token under the sampler.
        stopped: Whether it ended on a stop token, and not at the token limit.
    """

    request: Request
    generator: random.Random
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False
    _unused: list[float] = field(default_factory=list, repr=False)

    @classmethod
    def start(cls, request: Request) -> list["Completion"]:
        """Make a request's empty completions, each with a seed of its own."""
        return [cls(request, random.Random(derive_seed(request.seed, i))) for i in range(request.samples)]

    @property
    def all_ids(self) -> tuple[int, ...]:
        """The prompt's tokens, followed by the response's tokens so far."""
        return (*self.request.prompt_ids, *self.token_ids)

    @property
    def done(self) -> bool:
        return self.stopped or len(self.token_ids) == self.request.max_tokens

    @property
    def room(self) -> int:
        """How many more tokens the limit allows."""
        return self.request.max_tokens - len(self.token_ids)

    def uniforms(self, count: int) -> list[float]:
        """Return the random numbers from [0, 1) that will draw the next `count` tokens.

        A number is used up only when its token is added, so neither looking ahead nor a retry changes a
        response.
        """
        self._unused += [self.generator.random() for _ in range(count - len(self._unused))]
        return self._unused[:count]

    def extend(self, tokens: Sequence[int], log_probs: Sequence[float], stop_ids: Collection[int]) -> None:
        self.token_ids += tokens
        self.log_probs += log_probs
        self.stopped = tokens[-1] in stop_ids
        del self._unused[: len(tokens)]


OnDone = Callable[[list[Completion]], object]


def watch(completions: Sequence[list[Completion]], on_done: OnDone) -> Callable[[Completion], None]:
    """Return a function for a sampler to call whenever a completion ends.

    That function calls `on_done` with a request's completions as soon as all of them have ended.
    """
    siblings = {sequences[0].request: sequences for sequences in completions}

    def ended(sequence: Completion) -> None:
        if all(other.done for other in siblings[sequence.request]):
            on_done(siblings[sequence.request])

    return ended


class Sampler(Protocol):
    """A sampler completes prompts, token ids in and token ids and log-probs out."""

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = ...
    ) -> list[list[Completion]]:
        """Return exactly `samples` finished completions for each request, in the order of the requests.

        `on_done` is called with each request's completions as soon as they are ready, so that grading can
        begin while sampling goes on.
        """

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Sample from these weights from now on."""
