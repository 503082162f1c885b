"""Continuous batching: which responses run next, and which wait when the KV cache is full."""

from collections import deque
from collections.abc import Iterable

from tersely.inference.builtin.block_manager import BlockManager, Running
from tersely.inference.sampler import Completion


class Scheduler:
    """Decides which responses run. They start in their order, and at most `max_running` run at once.

    A response starts only if the KV cache has room for `expected` tokens of it, or for the mean length of the
    finished responses if that is more. The cache must be large enough for any single response.
    """

    def __init__(
        self, completions: Iterable[Completion], blocks: BlockManager, max_running: int, expected: int = 512
    ) -> None:
        self.waiting = deque(completions)
        self.running: list[Running] = []
        self.preemptions = 0
        self._blocks = blocks
        self._max_running = max_running
        self._expected = expected
        self._ended = self._ended_tokens = 0
        self._pinned: list[int] = []

    @property
    def finished(self) -> bool:
        return not (self.waiting or self.running)

    def admit(self) -> list[Running]:
        """Start waiting responses and return them, if enough rows are free to make a prefill worthwhile."""
        blocks, places = self._blocks, self._max_running - len(self.running)
        if not self.waiting or places < min(self._max_running / 4, len(self.waiting)):
            return []
        # A preempted response has to be prefilled again, so each is promised room for the usual length.
        expected = max(self._expected, self._ended_tokens // max(1, self._ended))

        def ahead(completion: Completion) -> int:
            return max(2 * blocks.block_size, expected - len(completion.token_ids))

        spare = blocks.free - sum(blocks.lacking(one, ahead(one.completion)) for one in self.running)
        admitted: list[Running] = []
        while self.waiting and len(admitted) < places:
            first = self.waiting[0]
            spare -= blocks.for_prompt(first.request.prompt_ids) + blocks.for_response(first, ahead(first))
            if spare < 0 and (self.running or admitted):
                break
            admitted.append(blocks.allocate(self.waiting.popleft()))
        self.running += admitted
        blocks.unpin(self._pinned)
        self._pinned = []
        return admitted

    def grow(self, tokens: int) -> list[Running]:
        """Make room for `tokens` more tokens of each running response, and return those that go on.

        When blocks run out, the newest responses are preempted. They keep their tokens, and are prefilled
        again later.
        """
        blocks = self._blocks
        lacking = sum(blocks.lacking(sequence, tokens) for sequence in self.running)
        while lacking > blocks.free and len(self.running) > 1:
            newest = self.running.pop()
            lacking -= blocks.lacking(newest, tokens)
            blocks.release(newest)
            self.waiting.appendleft(newest.completion)
            self.preemptions += 1
        for sequence in self.running:
            blocks.grow(sequence, tokens)
        return self.running

    def retire(self) -> list[Completion]:
        """Take the finished responses out of the batch, and return them."""
        done = [sequence for sequence in self.running if sequence.completion.done]
        if done:
            self.running = [sequence for sequence in self.running if not sequence.completion.done]
        if done and self.waiting and not self.running:  # or the next batch would compute a common start again
            self._pinned = self._blocks.pin(self.waiting[0].request.prompt_ids)
        for sequence in done:
            self._blocks.release(sequence)
            self._ended += 1
            self._ended_tokens += len(sequence.completion.token_ids)
        return [sequence.completion for sequence in done]
