"""Sampling from any causal model: transformers runs the model, and we choose the tokens."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.memory import is_out_of_memory, release_memory
from tersely.hardware.meter import metered
from tersely.inference.drawing import draw_tokens
from tersely.inference.padded_batch import PaddedBatch, takes_padding
from tersely.inference.sampler import Completion, OnDone, Request, watch
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.precision import rounding_once, set_up_matmuls

log = logging.getLogger(__name__)

Draw = Callable[[Sequence[Completion], Tensor], None]

_THIN_BATCH = 8  # a batch that has shrunk by this factor makes way, and its rest joins a later one


class TransformersSampler:
    """Samples from the architectures that the built-in sampler lacks."""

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
        # Transformers' RWKV mixes up the states of a batch's rows.
        self._max_sequences = 1 if model.config.model_type == "rwkv" else settings.rows
        self._hardware = hardware
        set_up_matmuls(model, hardware)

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

        def draw(sequences: Sequence[Completion], logits: Tensor) -> None:
            uniforms = [sequence.uniforms(1)[0] for sequence in sequences]
            tokens, log_probs = draw_tokens(logits[:, : self._chat.vocab_size].float(), uniforms, sampling)
            for sequence, token, log_prob in zip(sequences, tokens.tolist(), log_probs.tolist(), strict=True):
                if not sequence.done:
                    sequence.extend([token], [log_prob], self._chat.stop_ids)
                    count(sequence.done, 1)
                    if sequence.done:
                        ended(sequence)

        with rounding_once(self._model), metered("Sampling", sum(map(len, completions))) as count:
            while waiting := [one for sequences in completions for one in sequences if not one.done]:
                waiting.sort(key=lambda one: len(one.request.prompt_ids) + len(one.token_ids))
                self._within_memory(waiting, draw)
        return completions

    @cached_property
    def _padded(self) -> bool:
        if not (padded := takes_padding(self._model, self._chat.vocab_size, self._hardware)):
            log.warning(
                f"A {self._model.config.model_type} model cannot be padded, so only prompts of equal length "
                "are sampled together. For speed, use --set sampler.engine=vllm."
            )
        return padded

    def _within_memory(self, waiting: Sequence[Completion], draw: Draw) -> None:
        """Work on the first of the waiting sequences, or else halve the batch for the next attempt."""
        batch = waiting[: self._max_sequences]
        try:
            if self._padded:
                self._decode(batch, draw, len(batch) // _THIN_BATCH if len(waiting) > len(batch) else 0)
            else:
                self._generate([one for one in batch if len(_text(one)) == len(_text(batch[0]))], draw)
            return
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(batch) == 1:
                raise
        release_memory(self._hardware.device)  # only here, where the error no longer holds the batch
        self._max_sequences = len(batch) // 2
        log.warning(f"Sampling ran out of memory. It goes on with {self._max_sequences} responses at once.")

    def _decode(self, sequences: Sequence[Completion], draw: Draw, leave: int) -> None:
        """Decode until no more than `leave` sequences are unfinished."""
        batch = PaddedBatch(self._model, [_text(sequence) for sequence in sequences], self._hardware)
        while True:
            draw(sequences, batch.logits)
            rows = [row for row, sequence in enumerate(sequences) if not sequence.done]
            if len(rows) <= leave:
                return
            sequences = [sequences[row] for row in rows]
            batch.keep(rows)
            batch.advance([sequence.token_ids[-1] for sequence in sequences])

    def _generate(self, sequences: Sequence[Completion], draw: Draw) -> None:
        """Complete sequences of one length through `generate`, which knows every model's cache."""
        stop_id = self._chat.stop_ids[0]

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            draw(sequences, logits)
            chosen = [[stop_id if sequence.done else sequence.token_ids[-1]] for sequence in sequences]
            return torch.full_like(logits, -torch.inf).scatter_(
                1, logits.new_tensor(chosen, dtype=torch.long), 0
            )

        prompts = torch.tensor([_text(sequence) for sequence in sequences], device=self._hardware.device)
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


def _text(sequence: Completion) -> tuple[int, ...]:
    """Give the prompt with the response so far, so that a sequence goes on where it was."""
    return (*sequence.request.prompt_ids, *sequence.token_ids)
