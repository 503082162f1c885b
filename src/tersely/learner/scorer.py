"""The learner's forward pass: the log-probs of responses under a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tersely.core.values import Example, TokenScores
from tersely.hardware.device import Hardware, upload
from tersely.learner.divergence import Predictions, reverse_kl
from tersely.learner.layers import run_layer
from tersely.learner.log_probs import chunked_log_probs
from tersely.models.families import has_fast_path, layer_kinds, rotation_at
from tersely.models.precision import rounded_weight, set_up_matmuls
from tersely.models.prefix_tree import Ids, PrefixTree, pack

Indices = NDArray[np.int64]

_FEWEST_TOKENS = 64  # a shorter common start is not worth a pass of its own
_START_SHARE = 4  # a common start is checkpointed if it is longer than a micro-batch divided by this


@dataclass
class MicroBatching:
    """How much one forward pass takes. A learner's scorers share one of these.

    Attributes:
        tokens: The most tokens in a pass. The learner lowers it when memory runs out.
        checkpointing: Whether to compute activations again in the backward pass, to save memory.
    """

    tokens: int
    checkpointing: bool


class Scorer:
    """Computes the log-probs of responses under a model, at `temperature`.

    A model on the fast path runs over prefix trees, and any other over padded rows. Logits from `vocab_size`
    on are padding, and are left out of the softmax.
    """

    _tree: type[PrefixTree] = PrefixTree
    _compiled = False

    def __init__(
        self,
        model: PreTrainedModel,
        vocab_size: int,
        temperature: float,
        micro_batching: MicroBatching,
        hardware: Hardware,
    ) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._temperature = temperature
        self._micro_batching = micro_batching
        self._hardware = hardware
        self._fast = has_fast_path(model.config)
        self._checkpointing = False
        self._start: CommonStart | None = None
        set_up_matmuls(model, hardware)
        # Transformers checkpoints only in training mode, which would also switch dropout on.
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_layer, layer.forward)

    @cached_property
    def _chunked(self) -> bool:
        """Whether log-probs can be taken in chunks. A sharded model can tell only within its first pass."""
        return self._fast or _has_plain_head(self._model, self._vocab_size, self._hardware)

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Divide examples into micro-batches, and yield the indices of each."""
        inputs = _model_inputs(examples)
        return pack(inputs, self._micro_batching.tokens, shared=self._fast, cached=self._cached(inputs))

    @contextmanager
    def sharing_the_start(self, examples: Sequence[Example]) -> Iterator[None]:
        """Within the context, micro-batches share one pass over the tokens that all prompts begin with."""
        # A prompt's last token predicts its response's first, so each micro-batch runs that itself.
        prompts = [example.prompt_ids[:-1] for example in examples]
        start = CommonStart(tuple(commonprefix(prompts)))  # noqa: RUF071 - these are no paths
        if not self._fast or len(start.ids) < _FEWEST_TOKENS or len(list(self.micro_batches(examples))) < 2:
            yield
            return
        # Its activations stay beside those of each micro-batch, so a long one keeps only a part of them.
        long = len(start.ids) > self._micro_batching.tokens // _START_SHARE
        self._checkpointing = self._micro_batching.checkpointing or long
        with self._hardware.current():
            self._run_layers(self._tree([start.ids], self._hardware.device), start.record)
        self._start = start
        try:
            yield
        finally:
            self._start = None
        with self._hardware.current():
            start.backward()

    def _cached(self, inputs: Sequence[Ids]) -> list[int]:
        """Count the tokens of each input that the common start has already computed."""
        return [len(self._start.ids) if self._start else 0] * len(inputs)

    def score(
        self, examples: Sequence[Example], *, entropy: bool = False, teacher: Predictions | None = None
    ) -> list[TokenScores]:
        """Return the scores of each example's response tokens, for one micro-batch.

        The scores have entropies if `entropy` is set. If `teacher` holds a teacher's predictions of the same
        tokens, they also have the KL divergence from those.
        """
        inputs = _model_inputs(examples)
        oversized = max(map(len, inputs)) - self._cached(inputs)[0] > self._micro_batching.tokens
        self._checkpointing = self._micro_batching.checkpointing or oversized
        with self._hardware.current():
            outputs, nodes = self._forward(examples)
            scores = self._token_scores(outputs, nodes, examples, entropy)
            if teacher is None:
                return scores
            student = self._for_divergence(self._predictions(outputs, nodes))
            weight = self._model.get_output_embeddings().weight
            divergence = reverse_kl(student, weight, teacher, self._vocab_size, self._temperature)
        pieces = divergence.split([len(example.token_ids) for example in examples])
        return [replace(own, teacher_kl=piece) for own, piece in zip(scores, pieces, strict=True)]

    def predict(self, examples: Sequence[Example]) -> Predictions:
        """Give what the model expects at each response token of one micro-batch."""
        with self._hardware.current():
            return self._for_divergence(self._predictions(*self._forward(examples)))

    def _forward(self, examples: Sequence[Example]) -> tuple[Tensor, Indices]:
        """Run the model, and return its outputs and the row that predicts each response token."""
        inputs = _model_inputs(examples)
        outputs, paths = self._run_tree(inputs) if self._fast else self._run_padded(inputs)
        rows = [path[len(example.prompt_ids) - 1 :] for path, example in zip(paths, examples, strict=True)]
        return outputs, np.concatenate(rows)

    def _predictions(self, outputs: Tensor, nodes: Indices) -> Predictions:
        head = rounded_weight(self._model.get_output_embeddings()).detach() if self._chunked else None
        rows = upload(nodes, self._hardware.device)
        # A shared node's gradients must add up in a fixed order. On a CPU only `index_select` does that, and
        # on a GPU only indexing does.
        return Predictions(outputs.index_select(0, rows) if outputs.is_cpu else outputs[rows], head)

    def _for_divergence(self, predictions: Predictions) -> Predictions:
        """Give hidden states the dtype of the matmuls, which a frozen head need not have."""
        states, head = predictions
        return predictions if head is None else Predictions(states.to(self._hardware.dtype), head)

    def _token_scores(
        self, outputs: Tensor, nodes: Indices, examples: Sequence[Example], entropy: bool
    ) -> list[TokenScores]:
        # Responses that start alike ask for the same token after the same node; that is computed once.
        wanted = np.stack([nodes, np.concatenate([example.token_ids for example in examples])])
        distinct, inverse = torch.from_numpy(wanted).unique(dim=1, return_inverse=True)
        sources, targets = distinct.to(self._hardware.device)
        tempered = outputs.index_select(0, sources).float() / self._temperature
        log_probs, entropies = self._log_probs(tempered, targets, entropy)
        return [
            TokenScores(log_probs[own], None if entropies is None else entropies[own])
            for own in inverse.to(self._hardware.device).split([len(e.token_ids) for e in examples])
        ]

    def _run_tree(self, inputs: Sequence[Ids]) -> tuple[Tensor, Sequence[Any]]:
        tree = self._tree(inputs, self._hardware.device, self._cached(inputs))
        attend = self._start.attend if self._start else lambda tree, _layer, *heads: tree.attend(*heads)
        model: Any = self._model.base_model
        return model.norm(self._run_layers(tree, attend)), tree.paths

    def _run_layers(self, tree: PrefixTree, attend: Callable[..., Tensor]) -> Tensor:
        """Run the fast path's layers, each within its own module, so that FSDP gathers its weights."""
        model: Any = self._model.base_model
        stream: Tensor = model.embed_tokens(tree.tokens).float()
        rotation = rotation_at(model.rotary_emb, stream, tree.positions)
        for index, kind in enumerate(layer_kinds(self._model.config)):
            layer, own = model.layers[index], partial(attend, tree, index)
            run = partial(run_layer, layer, kind, own, rotation, self._hardware.dtype, self._compiled)
            stream = layer(stream, instead=run)
        return stream

    def _run_padded(self, inputs: Sequence[Ids]) -> tuple[Tensor, Sequence[Any]]:
        """Run right-padded rows. A causal model cannot see that padding, so no mask hides anything."""
        rows = pad_sequence([torch.tensor(ids) for ids in inputs], batch_first=True).to(self._hardware.device)
        run = self._model.base_model if self._chunked else self._model
        with self._hardware.autocast():
            outputs = run(input_ids=rows, attention_mask=torch.ones_like(rows), use_cache=False)[0]
        paths = [row * rows.shape[1] + np.arange(len(ids)) for row, ids in enumerate(inputs)]
        return outputs.flatten(0, 1), paths

    def _log_probs(self, outputs: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor | None]:
        """Take log-probs from hidden states, or from the logits where the head is more than a matmul."""
        if self._chunked:
            layer, size = self._model.get_output_embeddings(), self._vocab_size
            head = layer.weight if len(layer.weight) == size else layer.weight[:size]
            rounded = rounded_weight(layer).detach()[:size]
            hidden = outputs.to(self._hardware.dtype)
            return chunked_log_probs(hidden, head, rounded, targets, entropy=entropy)
        log_probs = outputs[:, : self._vocab_size].log_softmax(-1)
        entropies = -(log_probs.exp() * log_probs).sum(-1) if entropy else None
        return log_probs.gather(1, targets[:, None])[:, 0], entropies

    def _run_layer(
        self,
        forward: Callable[..., Any],
        *args: Any,
        instead: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run a layer's own `forward`, or `instead` if given, with gradient checkpointing if it is on."""
        run = partial(instead or forward, **kwargs)
        if self._checkpointing and torch.is_grad_enabled():
            return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)  # dropout is off
        return run(*args)


class CommonStart:
    """The tokens that all prompts of an update begin with, such as a system message, computed once.

    A prefix tree shares them only within one micro-batch, so here they get a pass of their own. Each
    micro-batch then attends over their keys and values, and adds to their gradient, which goes back through
    that pass last.
    """

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self._computed: dict[int, Tensor] = {}
        self._shared: dict[int, Tensor] = {}

    def record(self, tree: PrefixTree, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend within the common tokens, and keep their keys and values."""
        if layer not in self._computed:  # gradient checkpointing runs a layer again
            both = self._computed[layer] = torch.stack([keys, values])
            self._shared[layer] = both.detach().float().requires_grad_(both.requires_grad)
        return tree.attend(queries, keys, values)

    def attend(self, tree: PrefixTree, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend over a tree whose cached nodes are the common tokens."""
        common_keys, common_values = self._shared[layer].to(keys.dtype)
        return tree.attend(queries, torch.cat([keys, common_keys]), torch.cat([values, common_values]))

    def backward(self) -> None:
        """Pass on the gradient that the micro-batches have left, if they have left any."""
        grads = {layer: own.grad for layer, own in self._shared.items() if own.grad is not None}
        if grads:
            computed = [self._computed[layer] for layer in grads]
            torch.autograd.backward(computed, [grad.to(computed[0].dtype) for grad in grads.values()])


def _model_inputs(examples: Sequence[Example]) -> list[Ids]:
    """Join each prompt and response. The last token predicts nothing, so it is left out."""
    return [example.prompt_ids + example.token_ids[:-1] for example in examples]


@torch.no_grad()
def _has_plain_head(model: PreTrainedModel, vocab_size: int, hardware: Hardware) -> bool:
    """Tell whether the logits are exactly hidden @ head.T, with no bias, scale or soft cap."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None or model.base_model is model:
        return False
    probe = torch.arange(min(8, vocab_size), device=model.device)[None]
    with hardware.autocast():
        hidden = model.base_model(input_ids=probe, use_cache=False)[0]
        logits = model(input_ids=probe, use_cache=False).logits
        return hidden.shape[-1] == head.in_features and torch.equal(head(hidden).float(), logits.float())
