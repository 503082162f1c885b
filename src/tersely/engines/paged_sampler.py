"""The built-in sampler: one prefill a problem, and a batch that rows join and leave as they go."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tersely.engines.attention_kernel import KernelAttention, load_kernel
from tersely.engines.decoder import Attend, Decoder
from tersely.engines.draw import draw_tokens
from tersely.engines.hardware import Hardware
from tersely.engines.pages import PAGE, Pages
from tersely.engines.plain_attention import PlainAttention
from tersely.engines.prefix_tree import PrefixTree, pack
from tersely.engines.sampler import Completion, OnDone, Request, watch
from tersely.engines.settings import SamplerSettings, Sampling
from tersely.errors import InputError

_PREFILL_TOKENS = 2048

_Attention = Callable[[Pages, Pages, Sequence[Request], Sequence[Completion]], Attend]


class PagedSampler:
    def __init__(
        self, decoder: Decoder, stop_ids: Collection[int], settings: SamplerSettings, hardware: Hardware
    ) -> None:
        self._decoder = decoder
        self._stop_ids = frozenset(stop_ids)
        self._settings = settings
        self._device = hardware.device
        compiles = settings.compiled_attention and hardware.device.type == "cpu"
        kernel = load_kernel(decoder, hardware.dtype) if compiles else None
        self._attention: _Attention = (
            partial(KernelAttention, kernel) if kernel else partial(PlainAttention, heads=decoder.heads)
        )
        # The plain path's products would round their scores too, so its pages stay fp32.
        self._page_dtype = hardware.dtype if kernel else torch.float32

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._decoder.load(weights)

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        completions = [Completion.start(request) for request in requests]
        if not requests:
            return completions
        batch, ended = self._new_batch(requests), watch(completions, on_done)
        batch.waiting.extend(row for rows in completions for row in rows)
        while batch.waiting or batch.running:
            if rows := batch.admit():
                logits = batch.prefill(rows)
            else:
                rows, logits = batch.running, batch.decode()
            tokens, log_probs = draw_tokens(logits, [row.generator.random() for row in rows], sampling)
            for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
                row.add(token, log_prob, self._stop_ids)
                if row.done:
                    ended(row)
            batch.retire()
        return completions

    def _new_batch(self, requests: Sequence[Request]) -> "_Batch":
        decoder, dtype = self._decoder, self._page_dtype
        page_gb = 2 * decoder.layer_count * decoder.kv_heads * decoder.head_size * PAGE * dtype.itemsize / 1e9
        capacity = _Capacity.plan(requests, page_gb, self._settings)
        prompts = Pages(decoder, capacity.prompts * capacity.pages_per_prompt, self._device, dtype)
        responses = Pages(decoder, capacity.rows * capacity.pages_per_row, self._device, dtype)
        return _Batch(decoder, capacity, prompts, responses, self._attention)


@dataclass(frozen=True)
class _Capacity:
    """How many rows and prompts can run to their limits at once, so that none is ever evicted."""

    rows: int
    prompts: int
    pages_per_row: int
    pages_per_prompt: int

    @classmethod
    def plan(cls, requests: Sequence[Request], page_gb: float, settings: SamplerSettings) -> "_Capacity":
        per_row = math.ceil(max(request.max_tokens for request in requests) / PAGE)
        per_prompt = math.ceil(max(len(request.prompt_ids) for request in requests) / PAGE)
        group_size = min(request.samples for request in requests)
        for rows in range(min(settings.rows, sum(request.samples for request in requests)), 0, -1):
            # Groups thin out as they finish, so more prompts are live than whole groups would need.
            prompts = min(rows, len(requests), math.ceil(4 * rows / group_size))
            needed = (rows * per_row + prompts * per_prompt) * page_gb
            if needed <= (settings.cache_gb or 4):
                return cls(rows, prompts, per_row, per_prompt)
        raise InputError(
            f"One response at this token limit needs {needed:.3g} GB of cache, and sampler.cache_gb is "
            f"{settings.cache_gb:g}. Raise it with --set, or lower --max-tokens."
        )


class _Batch:
    """The rows of one `generate` call, and their cache."""

    def __init__(
        self, decoder: Decoder, capacity: _Capacity, prompts: Pages, responses: Pages, attention: _Attention
    ) -> None:
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []
        self._decoder = decoder
        self._capacity = capacity
        self._device = prompts.memory.device
        self._prompts, self._responses = prompts, responses
        self._attention = attention
        self._prompt_ends: dict[Request, Tensor] = {}
        self._texts: dict[Completion, int] = {}  # rows that were equal at the last decode share a number

    def admit(self) -> list[Completion]:
        """Start waiting rows, once enough places are free to be worth a prefill."""
        free = self._capacity.rows - len(self.running)
        if free < min(self._capacity.rows / 4, len(self.waiting)):
            return []
        live = set(self._prompt_ends)
        rows: list[Completion] = []
        while self.waiting and len(rows) < free:
            live.add(self.waiting[0].request)
            if len(live) > self._capacity.prompts:
                break
            rows.append(self.waiting.popleft())
        self.running += rows
        return rows

    def prefill(self, rows: Sequence[Completion]) -> Tensor:
        """The logits at the end of each row's prompt."""
        new = list(dict.fromkeys(row.request for row in rows if row.request not in self._prompt_ends))
        for members in pack([request.prompt_ids for request in new], _PREFILL_TOKENS):
            self._store_prompts([new[member] for member in members])
        return self._decoder.logits(torch.stack([self._prompt_ends[row.request] for row in rows]))

    def decode(self) -> Tensor:
        """The logits after each running row's latest token. Equal rows share every product."""
        rows = self.running
        attention = self._attention(self._prompts, self._responses, [row.request for row in rows], rows)
        distinct = self._number_texts()
        if len(distinct) == len(rows):
            return self._logits(rows, attention)
        spread = torch.tensor([self._texts[row] for row in rows], device=self._device)
        gather = torch.tensor(distinct, device=self._device)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # Each row keeps its own pages, for when it parts from its equals.
            return attention(layer, queries[spread], keys[spread], values[spread])[gather]

        return self._logits([rows[index] for index in distinct], attend)[spread]

    def retire(self) -> None:
        for row in self.running:
            if row.done:
                self._responses.release(row)
        self.running = [row for row in self.running if not row.done]
        needed = {row.request for row in self.running}
        if self.waiting:
            needed.add(self.waiting[0].request)
        for request in [request for request in self._prompt_ends if request not in needed]:
            self._prompts.release(request)
            del self._prompt_ends[request]

    def _number_texts(self) -> list[int]:
        """Number the distinct texts of the running rows, and return the index of each one's first row."""
        numbers: dict[Hashable, int] = {}
        before, self._texts = self._texts, {}
        firsts = []
        for index, row in enumerate(self.running):
            text = before.get(row, row.request), row.token_ids[-1]
            if text not in numbers:
                firsts.append(index)
            self._texts[row] = numbers.setdefault(text, len(numbers))
        return firsts

    def _logits(self, rows: Sequence[Completion], attend: Attend) -> Tensor:
        latest = [(row.token_ids[-1], len(row.request.prompt_ids) + len(row.token_ids) - 1) for row in rows]
        tokens, positions = torch.tensor(latest, device=self._device).T
        return self._decoder.logits(self._decoder.hidden(tokens, positions, attend))

    def _store_prompts(self, requests: Sequence[Request]) -> None:
        tree = PrefixTree([request.prompt_ids for request in requests], self._device)
        slots = self._prompts.extend([request for request in requests for _ in request.prompt_ids])
        nodes = torch.from_numpy(np.concatenate(tree.paths)).to(self._device)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            self._prompts.write(layer, slots, keys[nodes], values[nodes])
            return tree.attend(queries, keys, values)

        hidden = self._decoder.hidden(tree.tokens, tree.positions, attend)
        self._prompt_ends.update(zip(requests, hidden[[path[-1] for path in tree.paths]], strict=True))
