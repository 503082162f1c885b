"""The trainable model and its optimiser."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.engines.chat_format import ChatFormat
from tersely.engines.export import export_model
from tersely.engines.hardware import Hardware, keep_freed_memory
from tersely.engines.scorer import Scorer
from tersely.engines.settings import LearnerSettings
from tersely.engines.training_state import restore_state, save_state
from tersely.engines.weights import (
    PlainWeights,
    adapter_tensors,
    add_adapters,
    narrow_frozen_weights,
    whole,
    without_adapters,
)
from tersely.types import Example, TokenScores


class Objective(Protocol):
    @property
    def needs_entropy(self) -> bool: ...

    def token_losses(self, example: Example, scores: TokenScores) -> Tensor: ...


@dataclass(frozen=True)
class Update:
    """`log_probs` are those from before the update. `applied` is false if the gradient was not finite."""

    loss: float
    grad_norm: float
    applied: bool
    log_probs: list[Tensor]
    rank_tokens: tuple[int, ...] = ()


class Trainable(Protocol):
    """A learner in this process, or spread over ranks. Examples and log-probs are on the CPU."""

    hardware: Hardware
    model: PreTrainedModel
    updates: int
    ranks: int

    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]: ...

    def update(self, examples: Sequence[Example], objective: Objective, lr: float) -> Update: ...

    def weights(self) -> Mapping[str, Tensor]: ...

    def adapters(self) -> dict[str, Tensor]: ...

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None: ...


class Learner:
    """Takes an fp32 model over. With `reference`, it also keeps the model as it was at the start."""

    rank, ranks = 0, 1

    def __init__(
        self,
        model: PreTrainedModel,
        chat: ChatFormat,
        settings: LearnerSettings,
        hardware: Hardware,
        *,
        temperature: float = 1.0,
        reference: bool = False,
        seed: int = 0,
    ) -> None:
        keep_freed_memory(hardware)
        self.model = model
        self.hardware = hardware
        self.updates = 0
        self._chat = chat
        self._settings = settings
        self._temperature = temperature
        self._seed = seed
        self._frozen = None
        if settings.lora_rank:  # the reference is then the model without its adapters
            add_adapters(model, settings.lora_rank, settings.lora_alpha, seed)
        elif reference:
            self._frozen = self._prepare(copy.deepcopy(model).requires_grad_(False))
        self._scorer = self._prepare(model)
        self._trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trainable.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    @torch.no_grad()
    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
        scorer = self._frozen if reference and self._frozen else self._scorer
        found: dict[int, Tensor] = {}
        with without_adapters(self.model) if reference else nullcontext():
            for members, scores in self._score(scorer, examples, entropy=False):
                found.update(zip(members, (score.log_probs.cpu() for score in scores), strict=True))
        return [found[index] for index in range(len(examples))]

    def backward(self, examples: Sequence[Example], objective: Objective) -> tuple[float, list[Tensor]]:
        """Accumulate the gradient of the weighted token losses. Returns the loss and the log-probs."""
        total = torch.zeros((), device=self.hardware.device)
        found: dict[int, Tensor] = {}
        for members, scores in self._score(self._scorer, examples, entropy=objective.needs_entropy):
            batch = [_moved(examples[member], self.hardware.device) for member in members]
            losses = [
                example.weight * objective.token_losses(example, score).sum()
                for example, score in zip(batch, scores, strict=True)
            ]
            loss = torch.stack(losses).sum()
            (loss * self.ranks).backward()  # FSDP averages the ranks' gradients, and they should add up
            total += loss.detach()
            found.update(zip(members, (score.log_probs.detach().cpu() for score in scores), strict=True))
        return self._sum_over_ranks(total), [found[index] for index in range(len(examples))]

    def update(self, examples: Sequence[Example], objective: Objective, lr: float) -> Update:
        """One optimiser step."""
        loss, log_probs = self.backward(examples, objective)
        norm = whole(
            torch.nn.utils.clip_grad_norm_(self._trainable.values(), self._settings.max_grad_norm)
        ).item()
        applied = math.isfinite(norm) and math.isfinite(loss)
        if applied:
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
            self.updates += 1
        self._optimizer.zero_grad()
        return Update(loss, norm, applied, log_probs)

    def weights(self) -> PlainWeights:
        return PlainWeights(self.model)

    def adapters(self) -> dict[str, Tensor]:
        return adapter_tensors(self.model)

    def save(self, folder: Path) -> None:
        save_state(self._trainable, self._optimizer, folder, self.rank)

    def restore(self, folder: Path) -> None:
        restore_state(self._trainable, self._optimizer, folder)

    def export(self, folder: Path) -> None:
        export_model(self.model, self.weights(), self._chat, folder)

    def _prepare(self, model: PreTrainedModel) -> Scorer:
        narrow_frozen_weights(model, self.hardware.dtype)
        torch.nn.Module.to(model, self.hardware.device)
        return Scorer(model, self._chat.vocab_size, self._temperature, self._settings, self.hardware)

    def _score(
        self, scorer: Scorer, examples: Sequence[Example], *, entropy: bool
    ) -> Iterator[tuple[list[int], list[TokenScores]]]:
        for members in scorer.micro_batches(examples):
            yield members, scorer.score([examples[member] for member in members], entropy=entropy)

    def _sum_over_ranks(self, value: Tensor) -> float:
        return value.item()


def _moved(example: Example, device: torch.device) -> Example:
    values = {field.name: getattr(example, field.name) for field in fields(example)}
    tensors: dict[str, Any] = {
        name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)
    }
    return replace(example, **tensors)
