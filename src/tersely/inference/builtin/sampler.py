"""The built-in sampler's loop, which is the same on every path."""

import heapq
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tersely.errors import InputError
from tersely.hardware.device import upload
from tersely.hardware.memory import is_out_of_memory, release_memory, room_for_cache
from tersely.hardware.meter import Count, metered
from tersely.hardware.settings import GB
from tersely.inference.builtin.block_manager import BlockManager, Running
from tersely.inference.builtin.runner import ModelRunner, Writes
from tersely.inference.builtin.scheduler import Scheduler
from tersely.inference.sampler import Completion, OnDone, Request, watch
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.prefix_tree import pack

log = logging.getLogger(__name__)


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
        self.runner.load_weights(weights)

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        groups = [Completion.start(request) for request in requests]
        ended = watch(groups, on_done)
        with metered("Sampling", sum(map(len, groups))) as count:
            while unfinished := [own for group in groups for own in group if not own.done]:
                blocks = self._cache_blocks(unfinished)
                try:
                    self._run(unfinished, blocks, sampling, ended, count)
                    continue
                except RuntimeError as error:
                    if not (is_out_of_memory(error) and self._shrink(unfinished, blocks)):
                        raise
                release_memory(self._device)  # only here, where the error no longer holds the failed pass
        return groups

    def _run(
        self,
        completions: list[Completion],
        blocks: int,
        sampling: Sampling,
        ended: Callable[[Completion], None],
        count: Count,
    ) -> None:
        runner = self.runner
        scheduler = Scheduler(completions, BlockManager(blocks, runner.block_size), self._settings.rows)
        with runner.kv_cache(blocks):
            while not scheduler.finished:
                if sequences := scheduler.admit():
                    drawn = runner.draw(self._prefill(sequences), sequences, sampling)
                else:
                    sequences = scheduler.grow(runner.decode_steps)
                    drawn = runner.decode(sequences, sampling)
                for sequence, (tokens, log_probs) in zip(sequences, drawn, strict=True):
                    sequence.completion.extend(tokens, log_probs, self._stop_ids)
                    if sequence.completion.done:
                        ended(sequence.completion)
                count(len(scheduler.retire()), sum(len(tokens) for tokens, _ in drawn))
        self.preemptions += scheduler.preemptions

    def _prefill(self, sequences: Sequence[Running]) -> Tensor:
        """Cache new prompts and the tokens of preempted responses. Returns each one's last hidden state."""
        prompts = list(dict.fromkeys(s.prompt for s in sequences if s.prompt.hidden is None))
        resumed = [sequence for sequence in sequences if sequence.completion.token_ids]
        spans = [(prompt.ids, 0, prompt.blocks) for prompt in prompts]
        spans += [((*s.prompt.ids, *s.completion.token_ids), len(s.prompt.ids), s.blocks) for s in resumed]
        last: dict[int, Tensor] = {}
        for members in pack([ids for ids, _, _ in spans], self.runner.prefill_tokens):
            last.update(zip(members, self._prefill_pack([spans[i] for i in members]), strict=True))
        for index, prompt in enumerate(prompts):
            prompt.hidden = last[index]
        own = {sequence: last[index] for index, sequence in enumerate(resumed, len(prompts))}
        return torch.stack([own.get(sequence, sequence.prompt.hidden) for sequence in sequences])  # type: ignore[misc]

    def _prefill_pack(self, spans: Sequence[tuple[tuple[int, ...], int, list[int]]]) -> Tensor:
        """Prefill spans. Each is a sequence's ids, the first of them to cache, and their blocks."""
        tree, writes = self.runner.tree([ids for ids, _, _ in spans]), []
        for path, (ids, start, blocks) in zip(tree.paths, spans, strict=True):
            index, offsets = np.divmod(np.arange(len(ids) - start), self.runner.block_size)
            writes.append([path[start:], np.array(blocks)[index], offsets])
        hidden = self.runner.prefill(tree, Writes(*upload(np.concatenate(writes, axis=1), self._device)))
        return hidden[upload([path[-1] for path in tree.paths], self._device)]

    def _cache_blocks(self, completions: Sequence[Completion]) -> int:
        """Size the KV cache to what the memory and the settings allow, and no more than could be used."""
        allowed = int(room_for_cache(self._device, self._settings.cache_gb) // self.runner.block_bytes)
        if allowed < (least := self._most_blocks(completions, 1)):
            need, room = (blocks * self.runner.block_bytes / GB for blocks in (least, allowed))
            raise InputError(
                f"One response at this token limit needs {need:.3g} GB of KV cache, and sampler.cache_gb or "
                f"the free memory allows {room:.3g}. Raise it with --set, or lower --max-tokens."
            )
        return min(allowed, self._most_blocks(completions, self._settings.rows))

    def _most_blocks(self, completions: Sequence[Completion], running: int) -> int:
        """Bound the blocks that so many responses can fill at once."""
        size, requests = self.runner.block_size, [completion.request for completion in completions]
        own = [math.ceil((request.max_tokens - 1) / size) for request in requests]
        prompts = [math.ceil(len(request.prompt_ids) / size) for request in requests]
        if running == 1:
            return max(map(sum, zip(own, prompts, strict=True)))
        distinct = dict(zip((request.prompt_ids for request in requests), prompts, strict=True))
        return sum(heapq.nlargest(running, own)) + sum(heapq.nlargest(running, distinct.values()))

    def _shrink(self, completions: Sequence[Completion], blocks: int) -> bool:
        """Lower the KV cache and the batch after running out of memory, unless both are at their least."""
        running = min(self._settings.rows, len(completions))
        least = self._most_blocks(completions, 1)
        if blocks == least and running == 1:
            return False
        fewer = max(1, running * 3 // 4)
        cache_gb = (max(least, blocks * 3 // 4) + 0.5) * self.runner.block_bytes / GB
        self._settings = self._settings.model_copy(update={"rows": fewer, "cache_gb": cache_gb})
        self.runner.prefill_tokens = max(1, self.runner.prefill_tokens // 2)
        log.warning(
            f"Sampling ran out of memory. It goes on with {fewer} responses at once, in {cache_gb:.3g} GB of "
            "KV cache."
        )
        return True
