"""Sampling from any causal model: transformers runs the model, and we choose the tokens."""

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
        self._settings = settings
        self._hardware = hardware

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Where this sampler runs the very model that the learner updates, there is nothing to copy."""
        for name, own in self._model.state_dict().items() if self._own_copy else ():
            own.copy_(weights[name])

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        completions = [Completion.start(request) for request in requests]
        # Padding corrupts the state of recurrent models, so only prompts of one length share a batch.
        by_length: dict[int, list[Completion]] = {}
        for request, rows in zip(requests, completions, strict=True):
            by_length.setdefault(len(request.prompt_ids), []).extend(rows)
        ended = watch(completions, on_done)
        for rows in by_length.values():
            for start in range(0, len(rows), self._settings.rows):
                self._complete(rows[start : start + self._settings.rows], sampling, ended)
        return completions

    def _complete(
        self, rows: Sequence[Completion], sampling: Sampling, ended: Callable[[Completion], None]
    ) -> None:
        stop_id = self._chat.stop_ids[0]

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = [row.generator.random() for row in rows]
            tokens, log_probs = draw_tokens(logits[:, : self._chat.vocab_size].float(), uniforms, sampling)
            for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
                if not row.done:
                    row.add(token, log_prob, self._chat.stop_ids)
                    if row.done:
                        ended(row)
            chosen = tokens.new_tensor([[stop_id if row.done else row.token_ids[-1]] for row in rows])
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        prompts = torch.tensor([row.request.prompt_ids for row in rows], device=self._hardware.device)
        own_config = self._model.generation_config
        # Transformers fills every unset option from the model's config, so that has to step aside.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=max(row.request.max_tokens for row in rows),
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
