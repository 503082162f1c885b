"""The sampler for families that are not on the fast path. It runs transformers' own model and cache."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.memory import is_out_of_memory, metered, release_memory
from tersely.inference.drawing import draw_tokens
from tersely.inference.sampler import Completion, OnDone, Request, watch
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.precision import rounding_once, set_up_matmuls

log = logging.getLogger(__name__)

_SHORT_PROBE, _LONG_PROBE, _PROBE_STEPS = 3, 24, 3  # tokens
_PROBE_KL = {torch.float32: 1e-5, torch.bfloat16: 2e-2}  # in bf16, rounding may send a token to other experts
# A batch that has shrunk by this factor is stopped, and its unfinished responses join a later batch.
_THIN_BATCH = 8

Draw = Callable[[Sequence[Completion], Tensor], None]  # extends each response by a token from its logits


class TransformersSampler:
    """Samples from any causal language model, in left-padded batches where the model allows that.

    With `own_copy`, the model is a copy of the learner's, which `load_weights` has to keep up to date.
    """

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
                self._run_batch(waiting, draw)
        return completions

    @cached_property
    def _padded(self) -> bool:
        if not (padded := takes_padding(self._model, self._chat.vocab_size, self._hardware)):
            log.warning(
                f"A {self._model.config.model_type} model cannot be padded, so only prompts of equal length "
                "are sampled together. For speed, use --set sampler.engine=vllm."
            )
        return padded

    def _run_batch(self, waiting: Sequence[Completion], draw: Draw) -> None:
        """Run one batch of the waiting sequences. If memory runs out, halve the size of later batches."""
        batch = waiting[: self._max_sequences]
        try:
            if self._padded:
                self._decode(batch, draw, len(batch) // _THIN_BATCH if len(waiting) > len(batch) else 0)
            else:
                self._generate([one for one in batch if len(one.all_ids) == len(batch[0].all_ids)], draw)
            return
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(batch) == 1:
                raise
        release_memory(self._hardware.device)  # outside `except`, since the error holds the batch's tensors
        self._max_sequences = len(batch) // 2
        log.warning(f"Sampling ran out of memory. It goes on with {self._max_sequences} responses at once.")

    def _decode(self, sequences: Sequence[Completion], draw: Draw, leave: int) -> None:
        """Decode until no more than `leave` sequences are unfinished."""
        batch = PaddedBatch(self._model, [sequence.all_ids for sequence in sequences], self._hardware)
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
            index = logits.new_tensor(chosen, dtype=torch.long)
            return torch.full_like(logits, -torch.inf).scatter_(1, index, 0)

        prompts = torch.tensor([sequence.all_ids for sequence in sequences], device=self._hardware.device)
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


class PaddedBatch:
    """A batch of left-padded texts that is being decoded. `logits` predicts each row's next token.

    Unlike transformers' `generate`, it reads a text that several rows share only once, and can drop a row
    that has ended.
    """

    logits: Tensor

    def __init__(self, model: Any, texts: Sequence[tuple[int, ...]], hardware: Hardware) -> None:
        self._model, self._hardware = model, hardware
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"  # models differ
        self._cache: Any = None
        self._attends = hasattr(model.config.get_text_config(), "num_attention_heads")
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        rows = [torch.tensor(text) for text in places]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        self._mask = (tokens >= 0).long().to(hardware.device)
        self._run(tokens.clamp(min=0).to(hardware.device))
        self.keep([places[text] for text in texts])

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order. A row that is named twice is copied."""
        if list(rows) != list(range(len(self._mask))):
            index = torch.tensor(rows, device=self._hardware.device)
            self._cache.reorder_cache(index)
            self._mask, self.logits = self._mask[index], self.logits[index]

    def advance(self, tokens: Sequence[int]) -> None:
        """Append one token to each row, and compute the next logits."""
        column = torch.tensor(tokens, device=self._hardware.device)[:, None]
        self._mask = torch.cat([self._mask, torch.ones_like(column)], 1)
        self._run(column)

    def _run(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        with self._hardware.autocast():
            output = self._model(
                input_ids=tokens,
                # A purely recurrent model masks its input, and has no past to mask.
                attention_mask=self._mask if self._attends else self._mask[:, -tokens.shape[1] :],
                use_cache=True,
                **{self._cache_name: self._cache},
                **{name: value for name, value in optional.items() if name in self._accepted},
            )
        self._cache, self.logits = output[self._cache_name], output.logits[:, -1]


@torch.no_grad()
def takes_padding(model: Any, vocab_size: int, hardware: Hardware) -> bool:
    """Tell whether a `PaddedBatch` gives the logits that each text has alone.

    Padding leaks into the state of some recurrent models, and some keep a cache of a kind of their own.
    """
    generator = torch.Generator().manual_seed(0)
    short = torch.randint(vocab_size, (_SHORT_PROBE + _PROBE_STEPS,), generator=generator)
    long = torch.randint(vocab_size, (_LONG_PROBE + _PROBE_STEPS,), generator=generator)
    with hardware.autocast():
        alone = model(input_ids=short[None].to(hardware.device), use_cache=False).logits[0, -_PROBE_STEPS:]
    try:
        texts = [tuple(text[:-_PROBE_STEPS].tolist()) for text in (long, short, short)]
        batch, found = PaddedBatch(model, texts, hardware), []
        batch.keep([2])
        for token in short[-_PROBE_STEPS:].tolist():
            batch.advance([token])
            found.append(batch.logits[0])
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        log.debug("The model cannot run in a padded batch.", exc_info=True)
        return False
    expected, padded = (logits.float().log_softmax(-1) for logits in (alone, torch.stack(found)))
    return bool((expected.exp() * (expected - padded)).sum(-1).mean() < _PROBE_KL[hardware.dtype])
