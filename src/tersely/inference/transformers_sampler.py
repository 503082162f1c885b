"""Sampling from any causal model: transformers runs the model, and we choose the tokens."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.memory import is_out_of_memory, release_memory
from tersely.hardware.meter import Count, metered
from tersely.inference.drawing import draw_tokens
from tersely.inference.sampler import Completion, OnDone, Request, watch
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.precision import dither_matmuls, rounding_once

log = logging.getLogger(__name__)


class TransformersSampler:
    """Samples through transformers' `generate`, for architectures that the built-in sampler lacks."""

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
        self._max_sequences = settings.rows
        self._hardware = hardware
        dither_matmuls(model, hardware.dtype, hardware.device)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy the weights, unless this sampler runs the very model that the learner updates."""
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
                self._max_sequences = len(batch) // 2
                log.warning(
                    f"Sampling ran out of memory. It goes on with {self._max_sequences} responses at once."
                )
        return completions

    def _next_batch(self, completions: Sequence[Sequence[Completion]]) -> list[Completion]:
        """Choose sequences of one length, since padding corrupts the state of recurrent models."""
        waiting = [sequence for sequences in completions for sequence in sequences if not sequence.done]
        lengths = [len(sequence.request.prompt_ids) + len(sequence.token_ids) for sequence in waiting]
        alike = [sequence for sequence, length in zip(waiting, lengths, strict=True) if length == lengths[0]]
        return alike[: self._max_sequences]

    def _complete(
        self,
        sequences: Sequence[Completion],
        sampling: Sampling,
        ended: Callable[[Completion], None],
        count: Count,
    ) -> None:
        stop_id = self._chat.stop_ids[0]

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = [sequence.uniforms(1)[0] for sequence in sequences]
            tokens, log_probs = draw_tokens(logits[:, : self._chat.vocab_size].float(), uniforms, sampling)
            for sequence, token, log_prob in zip(sequences, tokens.tolist(), log_probs.tolist(), strict=True):
                if not sequence.done:
                    sequence.extend([token], [log_prob], self._chat.stop_ids)
                    count(sequence.done, 1)
                    if sequence.done:
                        ended(sequence)
            chosen = tokens.new_tensor(
                [[stop_id if sequence.done else sequence.token_ids[-1]] for sequence in sequences]
            )
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        texts = [
            [*sequence.request.prompt_ids, *sequence.token_ids] for sequence in sequences
        ]  # a retry goes on where it was
        prompts = torch.tensor(texts, device=self._hardware.device)
        own_config = self._model.generation_config
        # Transformers fills every unset option from the model's config, so that has to step aside.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=max(sequence.room for sequence in sequences),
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
