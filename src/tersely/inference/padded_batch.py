"""Decoding sequences of any lengths together, left-padded, with transformers' own model and cache."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tersely.hardware.device import Hardware

log = logging.getLogger(__name__)

_PROBE_LENGTHS, _PROBE_STEPS = (3, 24), 3
_PROBE_KL = {torch.float32: 1e-5, torch.bfloat16: 2e-2}  # in bf16, rounding may send a token to other experts


class PaddedBatch:
    """Holds the `logits` of each row's next token.

    Unlike `generate`, it reads a text that several rows share only once, and drops a row when it ends.
    """

    logits: Tensor

    def __init__(self, model: Any, texts: Sequence[tuple[int, ...]], hardware: Hardware) -> None:
        self._model, self._hardware = model, hardware
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"  # by its release
        self._cache: Any = None
        self._attends = hasattr(model.config.get_text_config(), "num_attention_heads")
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        rows = [torch.tensor(text) for text in places]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        self._mask = (tokens >= 0).long().to(hardware.device)
        self._run(tokens.clamp(min=0).to(hardware.device))
        self.keep([places[text] for text in texts])

    def keep(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._mask))):
            index = torch.tensor(rows, device=self._hardware.device)
            self._cache.reorder_cache(index)
            self._mask, self.logits = self._mask[index], self.logits[index]

    def advance(self, tokens: Sequence[int]) -> None:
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
    short, long = (
        torch.randint(vocab_size, (n + _PROBE_STEPS,), generator=generator) for n in _PROBE_LENGTHS
    )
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
