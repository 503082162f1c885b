"""The start-up check: the CUDA path against plain transformers, on the first layers of the user's model.

Every layer runs the same kernels, so the first few try them all, in little memory and time. How far bf16 may
stray depends on the model. The check therefore measures how far transformers' own bf16 strays from its fp32,
and allows the CUDA path a few times that.
"""

import copy
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.core.seeds import derive_seed
from tersely.core.values import Example, TokenScores
from tersely.hardware.device import Hardware
from tersely.inference.build import build_sampler
from tersely.inference.sampler import Completion, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.learner.learner import Learner
from tersely.learner.settings import LearnerSettings
from tersely.models.chat_format import ChatFormat
from tersely.models.families import layer_kinds
from tersely.models.loading import load_config, load_first_layers
from tersely.models.lora import add_adapters

_FEWEST_LAYERS = 2
_NOISE_ALLOWED, _ERROR_ALLOWED = 4, 1e-3
_TOP_P = 0.5


class MismatchError(Exception):
    """The CUDA path computes something else than transformers does."""


class _Objective:
    """A loss that weighs the tokens unequally, so that a gradient that reaches the wrong token is noticed."""

    needs_entropy = True

    def __call__(self, example: Example, scores: TokenScores) -> Tensor:
        assert scores.entropy is not None
        weights = torch.arange(len(example.token_ids), device=scores.log_probs.device) % 3 - 0.5
        return weights * scores.log_probs + scores.entropy


class StartupCheck:
    """Compares the CUDA path's sampler or learner with plain transformers on a few tokens.

    In its methods, `found` comes from the CUDA path, `exact` from transformers in fp32, and `noisy` from
    transformers in the run's precision.
    """

    def __init__(self, model: str, chat: ChatFormat, hardware: Hardware, lora_rank: int) -> None:
        self._hardware, self._settings = hardware, LearnerSettings(lora_rank=lora_rank)
        many_stops = tuple(range(63, chat.vocab_size, 64))  # so that some responses stop
        self._chat = replace(chat, stop_ids=many_stops)
        kinds = layer_kinds(load_config(model))
        self._original = load_first_layers(model, max(_FEWEST_LAYERS, 1 + max(map(kinds.index, kinds))))
        # The long prompt fills a block of the KV cache. So does a response, unless it is being interpreted.
        self._samples, self._tokens = (4, 70) if hardware.device.type == "cuda" else (2, 3)
        self._prompts = [self._random_ids("prompt", length) for length in (67, 5)]

    def run(self, part: str) -> None:
        """Raise `MismatchError` if the CUDA path's sampler or learner is wrong."""
        try:
            {"sampler": self._check_sampler, "learner": self._check_learner}[part]()
        except FloatingPointError:
            raise MismatchError("its logits are not finite") from None

    @torch.no_grad()
    def _check_sampler(self) -> None:
        sampling = Sampling(temperature=self._temperature, top_p=_TOP_P)
        # Under LoRA, the sampler reads the learner's own frozen weights.
        model = self._learner(cuda_path=False).model if self._settings.lora_rank else self._plain
        sampler = build_sampler(model, self._chat, SamplerSettings(rows=8), self._hardware, cuda_path=True)
        requests = [Request(ids, self._samples, self._tokens, seed) for seed, ids in enumerate(self._prompts)]
        completions = [completion for group in sampler.generate(requests, sampling) for completion in group]
        # Fresh completions with the same seeds give the random numbers that the sampler has used.
        unused = [completion for request in requests for completion in Completion.start(request)]
        found, exact, noisy = [], [], []
        for completion, twin in zip(completions, unused, strict=True):
            example = Example(completion.request.prompt_ids, tuple(completion.token_ids))
            if set(example.token_ids[:-1]) & set(self._chat.stop_ids):
                raise MismatchError("a response went on after a stop token")
            log_probs, rounded = (self._log_softmax(example, exact=own) for own in (True, False))
            noise = (rounded - log_probs).square().mean(1, keepdim=True).sqrt()
            slack = _NOISE_ALLOWED * noise + _ERROR_ALLOWED
            _check_draws(log_probs, slack, example.token_ids, twin.uniforms(len(log_probs)))
            found.append(log_probs.new_tensor(completion.log_probs))
            exact.append(_scores(log_probs, example).log_probs)
            noisy.append(_scores(rounded, example).log_probs)
        _compare("log-probs", *map(torch.cat, (found, exact, noisy)))

    def _check_learner(self) -> None:
        start = self._random_ids("start", 2)  # so that the prefix tree branches within a response too
        examples = [
            Example(prompt, start + self._random_ids(index, self._tokens + index))
            for prompt in self._prompts
            for index in range(2)
        ]
        exact, exact_gradients = self._plain_pass(examples, exact=True)
        noisy, noisy_gradients = self._plain_pass(examples, exact=False)
        learner = self._learner(cuda_path=True)
        # Passes with and without a gradient are compiled separately, so both are checked.
        _compare("log-probs", torch.cat(learner.log_probs(examples)).to(exact), exact, noisy)
        _compare("log-probs", torch.cat(learner.backward(examples, _Objective())[1]), exact, noisy)
        for name, found in _take_gradients(learner.model).items():
            scale = exact_gradients[name].square().mean().sqrt()
            gradients = found, exact_gradients[name], noisy_gradients[name]
            _compare(f"the gradients of {name}", *(gradient / scale for gradient in gradients))

    def _plain_pass(self, examples: Sequence[Example], exact: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the log-probs and the gradients that plain transformers gives for the examples."""
        log_probs = []
        for example in examples:
            scores = _scores(self._log_softmax(example, exact=exact), example)
            _Objective()(example, scores).sum().backward()
            log_probs.append(scores.log_probs.detach())
        return torch.cat(log_probs), _take_gradients(self._plain)

    def _learner(self, *, cuda_path: bool) -> Learner:
        model = copy.deepcopy(self._original)
        arguments = model, self._chat, self._settings, self._hardware
        learner = Learner(*arguments, temperature=self._temperature, cuda_path=cuda_path)
        _randomise_adapters(model)
        return learner

    @cached_property
    def _plain(self) -> Any:
        model = copy.deepcopy(self._original)
        if self._settings.lora_rank:
            add_adapters(model, self._settings.lora_rank, self._settings.lora_alpha, seed=0)
            _randomise_adapters(model)
        return torch.nn.Module.to(model, self._hardware.device)

    @cached_property
    def _temperature(self) -> float:
        """A temperature that makes the distribution neither flat nor all on one token.

        It is measured, since a model that is cut off after a few layers can have logits of any scale.
        """
        with torch.no_grad():
            return float(self._logits(self._prompts[1], exact=True).std(-1).mean())

    def _log_softmax(self, example: Example, *, exact: bool) -> Tensor:
        logits = self._logits(example.prompt_ids + example.token_ids[:-1], exact=exact)
        return (logits[-len(example.token_ids) :] / self._temperature).log_softmax(-1)

    def _logits(self, ids: Sequence[int], *, exact: bool) -> Tensor:
        hardware = replace(self._hardware, dtype=torch.float32) if exact else self._hardware
        with hardware.autocast():
            hidden = self._plain.model(torch.tensor([ids], device=hardware.device), use_cache=False)[0][0]
        logits: Tensor = self._plain.lm_head(hidden.to(hardware.dtype).float())
        return logits[:, : self._chat.vocab_size]

    def _random_ids(self, seed: int | str, count: int) -> tuple[int, ...]:
        return tuple(random.Random(derive_seed(seed, count)).choices(range(self._chat.vocab_size), k=count))


@torch.no_grad()
def _randomise_adapters(model: PreTrainedModel) -> None:
    """Fill the adapters with random values. New ones add nothing, so a fault in them would not show."""
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            generator = torch.Generator().manual_seed(derive_seed(name))
            weight.copy_(torch.randn(weight.shape, generator=generator) * math.sqrt(weight.shape[1]) / 100)


def _scores(log_probs: Tensor, example: Example) -> TokenScores:
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return TokenScores(log_probs[range(len(log_probs)), list(example.token_ids)], entropy)


def _take_gradients(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the model's gradients by name, and clear them.

    Each matrix is projected on a few random directions. That saves memory and keeps the size of any error.
    """
    gradients = {}
    for name, weight in model.named_parameters():
        if (gradient := weight.grad) is not None:
            directions = torch.randn(gradient.shape[-1], 16, generator=torch.Generator().manual_seed(0))
            gradients[name] = gradient @ directions.to(gradient) if gradient.ndim == 2 else gradient
    model.zero_grad()
    return gradients


def _compare(what: str, found: Tensor, exact: Tensor, noisy: Tensor) -> None:
    """Raise `MismatchError` if `found` lies much further from `exact` than rounding alone puts `noisy`."""
    error, noise = (float((values - exact).square().mean().sqrt()) for values in (found, noisy))
    if not error <= (allowed := _NOISE_ALLOWED * noise + _ERROR_ALLOWED):
        raise MismatchError(f"{what} are off by {error:.2g}, where rounding explains {allowed:.2g}")


def _check_draws(log_probs: Tensor, slack: Tensor, tokens: Sequence[int], uniforms: Sequence[float]) -> None:
    """Check that each token is in the top-p set, and where its random number points in the running sum.

    Rounding may move each log-prob by a row's `slack`. That moves tokens into or out of the set, and in a
    large vocabulary many lie near its edge. So a draw only has to suit some set between the tokens that are
    surely in it and those that may be.
    """
    probs, growth, drawn = log_probs.double().exp(), slack.double().exp(), (range(len(tokens)), list(tokens))
    ranked = probs.sort(descending=True).values

    def edge(top_p: Tensor) -> Tensor:
        return ranked.gather(1, torch.searchsorted(ranked.cumsum(1), top_p).clamp(max=ranked.shape[1] - 1))

    surely = probs * (probs >= edge(_TOP_P / growth) * growth**2) / growth
    maybe = probs * (probs >= edge(_TOP_P * growth) / growth**2) * growth
    least_before, most_up_to = surely.cumsum(1)[drawn] - surely[drawn], maybe.cumsum(1)[drawn]
    most_from, least_after = maybe.sum(1) - most_up_to + maybe[drawn], surely.sum(1) - surely.cumsum(1)[drawn]
    points = 1 - probs.new_tensor(uniforms)
    low, high = least_before / (least_before + most_from), most_up_to / (most_up_to + least_after)
    if not ((maybe[drawn] > 0) & (low - _ERROR_ALLOWED <= points) & (points <= high + _ERROR_ALLOWED)).all():
        raise MismatchError("it draws other tokens than their probabilities ask for")
