"""Continuous batching: which responses run next, and which wait when the KV cache is full."""

from collections import deque
from collections.abc import Iterable

from tersely.inference.builtin.block_manager import BlockManager, Running
from tersely.inference.sampler import Completion


class Scheduler:
    """Runs responses in their order, at most `max_running` at once. The KV cache must hold any one."""

    def __init__(self, completions: Iterable[Completion], blocks: BlockManager, max_running: int) -> None:
        self.waiting = deque(completions)
        self.running: list[Running] = []
        self.preemptions = 0
        self._blocks = blocks
        self._max_running = max_running

    @property
    def finished(self) -> bool:
        return not (self.waiting or self.running)

    def admit(self) -> list[Running]:
        """Start waiting responses, once enough places are free to be worth a prefill."""
        blocks, places = self._blocks, self._max_running - len(self.running)
        if not self.waiting or places < min(self._max_running / 4, len(self.waiting)):
            return []
        # Without room for everyone to grow a while, a response would be preempted right after its prefill.
        ahead = 2 * blocks.block_size
        spare = blocks.free - sum(blocks.lacking(sequence, ahead) for sequence in self.running)
        admitted: list[Running] = []
        while self.waiting and len(admitted) < places:
            first = self.waiting[0]
            spare -= blocks.for_prompt(first.request.prompt_ids) + blocks.for_response(first, ahead)
            if spare < 0:
                break
            admitted.append(blocks.allocate(self.waiting.popleft()))
        self.running += admitted
        return admitted

    def grow(self, tokens: int) -> list[Running]:
        """Make room for so many more tokens of each running response, and return those that go on.

        When blocks run out, the newest responses are preempted. They keep their tokens, and are prefilled
        again later.
        """
        blocks = self._blocks
        lacking = sum(blocks.lacking(sequence, tokens) for sequence in self.running)
        while lacking > blocks.free:
            newest = self.running.pop()
            lacking -= blocks.lacking(newest, tokens)
            blocks.release(newest)
            self.waiting.appendleft(newest.completion)
            self.preemptions += 1
        for sequence in self.running:
            blocks.grow(sequence, tokens)
        return self.running

    def retire(self) -> list[Completion]:
        """Take the finished responses out of the batch."""
        done = [sequence for sequence in self.running if sequence.completion.done]
        if done:
            self.running = [sequence for sequence in self.running if not sequence.completion.done]
        for sequence in done:
            self._blocks.release(sequence)
        return [sequence.completion for sequence in done]
