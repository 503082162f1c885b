"""The trainable model and its optimiser."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from tersely.engines.chat_format import ChatFormat
from tersely.engines.hardware import Hardware, keep_freed_memory
from tersely.engines.models import without_progress_bars
from tersely.engines.scorer import Scorer
from tersely.engines.settings import LearnerSettings
from tersely.engines.weights import PlainWeights, add_adapters, narrow_frozen_weights, without_adapters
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


class Learner:
    """Takes an fp32 model over. With `reference`, it also keeps the model as it was at the start."""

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
        def prepare(model: PreTrainedModel) -> Scorer:
            narrow_frozen_weights(model, hardware.dtype)
            torch.nn.Module.to(model, hardware.device)
            return Scorer(model, chat.vocab_size, temperature, settings, hardware)

        keep_freed_memory(hardware)
        self.model = model
        self.updates = 0
        self._chat = chat
        self._settings = settings
        self.hardware = hardware
        self._frozen = None
        if settings.lora_rank:  # the reference is then the model without its adapters
            add_adapters(model, settings.lora_rank, settings.lora_alpha, seed)
        elif reference:
            self._frozen = prepare(copy.deepcopy(model).requires_grad_(False))
        self._scorer = prepare(model)
        self._trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trainable.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    @torch.no_grad()
    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
        scorer = self._frozen if reference and self._frozen else self._scorer
        found: dict[int, Tensor] = {}
        with without_adapters(self.model) if reference else nullcontext():
            for members in scorer.micro_batches(examples):
                scores = scorer.score([examples[member] for member in members])
                found.update(zip(members, (score.log_probs for score in scores), strict=True))
        return [found[index] for index in range(len(examples))]

    def backward(self, examples: Sequence[Example], objective: Objective) -> tuple[float, list[Tensor]]:
        """Accumulate the gradient of the weighted token losses. Returns the loss and the log-probs."""
        total = torch.zeros((), device=self.hardware.device)
        found: dict[int, Tensor] = {}
        for members in self._scorer.micro_batches(examples):
            batch = [examples[member] for member in members]
            scores = self._scorer.score(batch, entropy=objective.needs_entropy)
            losses = [
                example.weight * objective.token_losses(example, score).sum()
                for example, score in zip(batch, scores, strict=True)
            ]
            loss = torch.stack(losses).sum()
            loss.backward()
            total += loss.detach()
            found.update(zip(members, (score.log_probs.detach() for score in scores), strict=True))
        return total.item(), [found[index] for index in range(len(examples))]

    def update(self, examples: Sequence[Example], objective: Objective, lr: float) -> Update:
        """One optimiser step."""
        loss, log_probs = self.backward(examples, objective)
        norm = torch.nn.utils.clip_grad_norm_(self._trainable.values(), self._settings.max_grad_norm).item()
        applied = math.isfinite(norm) and math.isfinite(loss)
        if applied:
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
            self.updates += 1
        self._optimizer.zero_grad()
        return Update(loss, norm, applied, log_probs)

    def weights(self) -> PlainWeights:
        return PlainWeights(self.model)

    def save(self, folder: Path) -> None:
        """Write all that `restore` needs, without pickle."""
        moments = {
            f"{name}/{key}": value
            for name, weight in self._trainable.items()
            for key, value in self._optimizer.state.get(weight, {}).items()
        }
        weights = {name: weight.detach().contiguous() for name, weight in self._trainable.items()}
        save_file(weights, folder / "weights.safetensors")
        save_file(moments, folder / "optimizer.safetensors")

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        for name, saved in load_file(folder / "weights.safetensors").items():
            self._trainable[name].copy_(saved)
        for entry, saved in load_file(folder / "optimizer.safetensors").items():
            name, key = entry.rsplit("/", 1)
            self._optimizer.state[self._trainable[name]][key] = saved.to(self.hardware.device, copy=True)

    def export(self, folder: Path) -> None:
        """Write a plain Hugging Face model. It is fp32, because small updates vanish in bf16."""
        every_name = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        tied = every_name - {name for name, _ in self.model.named_parameters()}
        tensors = {
            name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in self.weights().items()
            if name not in tied
        }
        save_model(self.model, tensors, self._chat, folder)


def save_model(model: PreTrainedModel, tensors: dict[str, Tensor], chat: ChatFormat, folder: Path) -> None:
    """The saved model declares every stop token, so other engines end a response where training did."""
    generation = model.generation_config
    stop_ids = list(chat.stop_ids)
    generation.eos_token_id = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    # Transformers loads sampling options without `do_sample`, but refuses to save them.
    model.generation_config = type(generation)()
    try:
        with without_progress_bars():
            model.save_pretrained(folder, state_dict=tensors)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    chat.tokenizer.save_pretrained(folder)
