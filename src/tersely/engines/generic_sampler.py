"""Sampling from any causal model: transformers runs the model, and we choose the tokens."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tersely.engines.chat_format import ChatFormat
from tersely.engines.draw import draw_tokens
from tersely.engines.hardware import Hardware
from tersely.engines.sampler import Completion, OnDone, Request, watch
from tersely.engines.settings import SamplerSettings, Sampling
from tersely.models.device_memory import is_out_of_memory, release_memory
from tersely.models.meter import Count, metered
from tersely.models.precision import dither_matmuls, rounding_once

log = logging.getLogger(__name__)


class GenericSampler:
    def __init__(
        self,
        model: PreTrainedModel,
        chat: ChatFormat,
        settings: SamplerSettings,
        hardware: Hardware,
        own_copy: bool,
    ) -> None:
        self._model: Any = model
        self._own_copy = own_copy
        self._chat = chat
        self._rows = settings.rows
        self._hardware = hardware
        dither_matmuls(model, hardware.dtype, hardware.device)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Where this sampler runs the very model that the learner updates, there is nothing to copy."""
        for name, own in self._model.state_dict().items() if self._own_copy else ():
            own.copy_(weights[name])

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        completions = [Completion.start(request) for request in requests]
        ended = watch(completions, on_done)
        with rounding_once(self._model), metered("Sampling", sum(map(len, completions))) as count:
            while batch := self._next_batch(completions):
                try:
                    self._complete(batch, sampling, ended, count)
                    continue
                except RuntimeError as error:
                    if not is_out_of_memory(error) or len(batch) == 1:
                        raise
                release_memory(self._hardware.device)  # only here, where the error no longer holds the batch
                self._rows = len(batch) // 2
                log.warning(f"Sampling ran out of memory. It goes on with {self._rows} responses at once.")
        return completions

    def _next_batch(self, completions: Sequence[Sequence[Completion]]) -> list[Completion]:
        """Padding corrupts the state of recurrent models, so only sequences of one length share a batch."""
        waiting = [row for rows in completions for row in rows if not row.done]
        lengths = [len(row.request.prompt_ids) + len(row.token_ids) for row in waiting]
        alike = [row for row, length in zip(waiting, lengths, strict=True) if length == lengths[0]]
        return alike[: self._rows]

    def _complete(
        self,
        rows: Sequence[Completion],
        sampling: Sampling,
        ended: Callable[[Completion], None],
        count: Count,
    ) -> None:
        stop_id = self._chat.stop_ids[0]

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = [row.uniforms(1)[0] for row in rows]
            tokens, log_probs = draw_tokens(logits[:, : self._chat.vocab_size].float(), uniforms, sampling)
            for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
                if not row.done:
                    row.extend([token], [log_prob], self._chat.stop_ids)
                    count(row.done, 1)
                    if row.done:
                        ended(row)
            chosen = tokens.new_tensor([[stop_id if row.done else row.token_ids[-1]] for row in rows])
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        texts = [[*row.request.prompt_ids, *row.token_ids] for row in rows]  # a retry goes on where it was
        prompts = torch.tensor(texts, device=self._hardware.device)
        own_config = self._model.generation_config
        # Transformers fills every unset option from the model's config, so that has to step aside.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=max(row.room for row in rows),
            eos_token_id=stop_id,
            pad_token_id=stop_id,
        )
        try:
            with self._hardware.autocast():
                self._model.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    logits_processor=LogitsProcessorList([force_our_choice]),
                )
        finally:
            self._model.generation_config = own_config
