"""The built-in sampler's loop, which is the same on every path."""

import heapq
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tersely.core.errors import InputError
from tersely.hardware.device import upload
from tersely.hardware.memory import Count, is_out_of_memory, metered, release_memory, room_for_cache
from tersely.hardware.settings import CPU_CACHE_GB, GB
from tersely.inference.builtin.block_manager import BlockManager, CachedPrompt, Running
from tersely.inference.builtin.runner import ModelRunner, Slots
from tersely.inference.builtin.scheduler import Scheduler
from tersely.inference.sampler import Completion, OnDone, Request, watch
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.lora import PlainWeights
from tersely.models.prefix_tree import Ids, pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Span:
    """The tokens that a prefill runs: a prompt, followed by its `response` if that was preempted."""

    prompt: CachedPrompt
    response: Running | None = None

    @property
    def ids(self) -> Ids:
        return self.response.completion.all_ids if self.response else self.prompt.ids

    def places(self, block_size: int) -> NDArray[np.int64]:
        """Give each token's block and its offset there, as two rows."""
        table = self.response.block_table if self.response else self.prompt.blocks
        places = np.arange(len(self.ids))
        # A response starts in a new block, so its tokens skip the unused end of the prompt's last block.
        places[len(self.prompt.ids) :] += -len(self.prompt.ids) % block_size
        return np.stack([np.array(table)[places // block_size], places % block_size])


class BuiltinSampler:
    """Samples with continuous batching over a paged KV cache, which exists only during `generate`."""

    def __init__(
        self, runner: ModelRunner, stop_ids: Collection[int], settings: SamplerSettings, device: torch.device
    ) -> None:
        self.runner = runner
        self.preemptions = 0
        self._stop_ids = frozenset(stop_ids)
        self._settings = settings
        self._device = device

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        assert isinstance(weights, PlainWeights), "it reads adapters and frozen weights apart"
        self.runner.weights.load(weights)

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        groups = [Completion.start(request) for request in requests]
        ended = watch(groups, on_done)
        with metered("Sampling", sum(map(len, groups))) as count:
            while unfinished := [own for group in groups for own in group if not own.done]:
                budget = self._cache_budget(unfinished)
                try:
                    self._run(unfinished, budget, sampling, ended, count)
                    continue
                except RuntimeError as error:
                    if not (is_out_of_memory(error) and self._shrink(unfinished, budget)):
                        raise
                release_memory(self._device)  # outside `except`, since the error holds the failed pass
        return groups

    def _run(
        self,
        completions: list[Completion],
        budget: int,
        sampling: Sampling,
        ended: Callable[[Completion], None],
        count: Count,
    ) -> None:
        """Sample until all completions have ended, with a KV cache of `budget` blocks."""
        runner, size = self.runner, max(budget, self._most_blocks(completions, 1))
        blocks = BlockManager(size, runner.block_size, budget)
        scheduler = Scheduler(completions, blocks, self._settings.rows)
        with runner.kv_cache(size):
            while not scheduler.finished:
                if sequences := scheduler.admit():
                    drawn = runner.draw(self._prefill(sequences, blocks), sequences, sampling)
                else:
                    sequences = scheduler.grow(runner.decode_steps)
                    drawn = runner.decode(sequences, sampling)
                for sequence, (tokens, log_probs) in zip(sequences, drawn, strict=True):
                    sequence.completion.extend(tokens, log_probs, self._stop_ids)
                    if sequence.completion.done:
                        ended(sequence.completion)
                count(len(scheduler.retire()), sum(len(tokens) for tokens, _ in drawn))
        self.preemptions += scheduler.preemptions

    def _prefill(self, sequences: Sequence[Running], blocks: BlockManager) -> Tensor:
        """Cache new prompts and preempted responses, and return each sequence's last hidden state."""
        prompts = dict.fromkeys(s.prompt for s in sequences if s.prompt.hidden is None)
        for span, hidden in self._run_spans([_Span(prompt) for prompt in prompts], blocks):
            span.prompt.hidden = hidden
        resumed = [_Span(s.prompt, s) for s in sequences if s.completion.token_ids]
        own = {span.response: hidden for span, hidden in self._run_spans(resumed, blocks)}
        return torch.stack([own.get(sequence, sequence.prompt.hidden) for sequence in sequences])  # type: ignore[misc]

    def _run_spans(self, spans: list[_Span], blocks: BlockManager) -> Iterator[tuple[_Span, Tensor]]:
        """Prefill spans pack by pack, and yield each span with its last hidden state.

        A pack reads from the cache what earlier packs have written, so each is chosen only after those have
        run.
        """
        while spans:
            cached = [blocks.cached_tokens(span.prompt) for span in spans]
            members = next(pack([span.ids for span in spans], self.runner.prefill_tokens, cached=cached))
            chosen = [spans[member] for member in members]
            yield from zip(chosen, self._run_pack(chosen, [cached[i] for i in members]), strict=True)
            for span in chosen:
                blocks.mark_filled(span.prompt)
            spans = [span for index, span in enumerate(spans) if index not in members]

    def _run_pack(self, spans: Sequence[_Span], cached: Sequence[int]) -> Tensor:
        """Prefill spans as one prefix tree. The first `cached[i]` tokens of span i are in the cache."""
        tree = self.runner.tree_type([span.ids for span in spans], self._device, cached)
        reads, writes = [], []
        for path, span, known in zip(tree.paths, spans, cached, strict=True):
            slots = np.stack([path, *span.places(self.runner.block_size)])
            reads.append(slots[:, :known][:, path[:known] >= len(tree.tokens)])
            writes.append(slots[:, len(span.prompt.ids) if span.response else known :])
        # Prompts that begin alike name the same nodes and places, and each is taken once.
        read, written = np.concatenate(reads, axis=1), np.unique(np.concatenate(writes, axis=1), axis=1)
        read = read[:, np.unique(read[0], return_index=True)[1]]
        hidden = self.runner.prefill(tree, *(Slots(*upload(own, self._device)) for own in (read, written)))
        return hidden[upload([path[-1] for path in tree.paths], self._device)]

    def _cache_budget(self, completions: Sequence[Completion]) -> int:
        """Count the blocks that the memory and the settings allow, and no more than could be used."""
        room, block_bytes = room_for_cache(self._device), self.runner.block_bytes
        if room < (need := self._most_blocks(completions, 1) * block_bytes):
            raise InputError(
                f"One response at this token limit needs {need / GB:.3g} GB of KV cache, and the free memory "
                f"allows {room / GB:.3g}. Lower --max-tokens, or in training eval.max_tokens."
            )
        usual = CPU_CACHE_GB * GB if self._device.type == "cpu" else room
        allowed = min(room, self._settings.cache_gb * GB if self._settings.cache_gb else usual)
        return max(1, min(int(allowed // block_bytes), self._most_blocks(completions, self._settings.rows)))

    def _most_blocks(self, completions: Sequence[Completion], running: int) -> int:
        """Return the most blocks that any `running` of these responses could fill at once."""
        size, requests = self.runner.block_size, [completion.request for completion in completions]
        own = [math.ceil((request.max_tokens - 1) / size) for request in requests]
        prompts = [math.ceil(len(request.prompt_ids) / size) for request in requests]
        if running == 1:
            return max(map(sum, zip(own, prompts, strict=True)))
        distinct = dict(zip((request.prompt_ids for request in requests), prompts, strict=True))
        return sum(heapq.nlargest(running, own)) + sum(heapq.nlargest(running, distinct.values()))

    def _shrink(self, completions: Sequence[Completion], blocks: int) -> bool:
        """Shrink the KV cache and the batch after memory ran out. Return False if neither can shrink."""
        running = min(self._settings.rows, len(completions))
        least = self._most_blocks(completions, 1)
        if blocks <= least and running == 1:
            return False
        fewer = max(1, running * 3 // 4)
        cache_gb = (max(1, blocks * 3 // 4) + 0.5) * self.runner.block_bytes / GB
        self._settings = self._settings.model_copy(update={"rows": fewer, "cache_gb": cache_gb})
        self.runner.prefill_tokens = max(1, self.runner.prefill_tokens // 2)
        log.warning(
            f"Sampling ran out of memory. It goes on with {fewer} responses at once, in {cache_gb:.3g} GB of "
            "KV cache."
        )
        return True
