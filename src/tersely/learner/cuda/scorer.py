"""The learner's forward pass on the CUDA path. Nothing in it waits for the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tersely.hardware.device import upload
from tersely.learner.cuda.compiled_layers import run_layer
from tersely.learner.cuda.fused_log_probs import Softmax, fused_log_probs
from tersely.learner.scorer import Indices, Scorer, model_inputs, predicting_nodes
from tersely.learner.settings import logit_rows
from tersely.models.flash_tree import FlashTree
from tersely.types import Example, TokenScores


class CudaScorer(Scorer):
    """Scores on the CUDA path. It calls the model's own modules, so that FSDP gathers their weights."""

    def _forward(self, examples: Sequence[Example]) -> tuple[Tensor, Indices]:
        model: Any = self._model
        tree = FlashTree(model_inputs(examples), self._hardware.device)
        stream = model.model.embed_tokens(tree.tokens)
        cos, sin = (part[0, :, None].clone() for part in model.model.rotary_emb(stream, tree.positions[None]))
        for layer in model.model.layers:
            stream = layer(stream, instead=partial(run_layer, layer, tree, (cos, sin), self._hardware.dtype))
        return model.model.norm(stream), predicting_nodes(tree.paths, examples)

    def _token_scores(
        self, outputs: Tensor, nodes: Indices, examples: Sequence[Example], entropy: bool
    ) -> list[TokenScores]:
        (states, head), weight = self._predictions(outputs, nodes), self._model.get_output_embeddings().weight
        assert head is not None
        targets = upload(np.concatenate([example.token_ids for example in examples]), states.device)
        softmax = Softmax(self._vocab_size, self._temperature, logit_rows(self._micro_batching.tokens))
        log_probs, entropies = fused_log_probs(states, weight, head, targets, softmax)
        lengths = [len(example.token_ids) for example in examples]
        pairs = zip(log_probs.split(lengths), entropies.split(lengths), strict=True)
        return [TokenScores(own, spread if entropy else None) for own, spread in pairs]
