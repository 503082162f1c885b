"""The learner's forward pass on the CUDA path. Nothing in it waits for the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tersely.hardware.device import upload
from tersely.learner.cuda.compiled_layers import run_layer
from tersely.learner.cuda.fused_log_probs import Softmax, fused_log_probs
from tersely.learner.scorer import Scorer, model_inputs
from tersely.learner.settings import logit_rows
from tersely.models.flash_tree import FlashTree
from tersely.models.precision import rounded_weight
from tersely.types import Example, TokenScores


class CudaScorer(Scorer):
    """Scores on the CUDA path. It calls the model's own modules, so that FSDP gathers their weights."""

    def _score(self, examples: Sequence[Example], entropy: bool) -> list[TokenScores]:
        model: Any = self._model
        device, lengths = self._hardware.device, [len(example.token_ids) for example in examples]
        tree = FlashTree(model_inputs(examples), device)
        paths = zip(tree.paths, lengths, strict=True)
        nodes = upload(np.concatenate([path[len(path) - length :] for path, length in paths]), device)
        targets = upload(np.concatenate([example.token_ids for example in examples]), device)
        with self._hardware.current():
            stream = model.model.embed_tokens(tree.tokens)
            cos, sin = (
                part[0, :, None].clone() for part in model.model.rotary_emb(stream, tree.positions[None])
            )
            for layer in model.model.layers:
                stream = layer(
                    stream, instead=partial(run_layer, layer, tree, (cos, sin), self._hardware.dtype)
                )
            softmax = Softmax(self._vocab_size, self._temperature, logit_rows(self._micro_batching.tokens))
            head = model.lm_head.weight, rounded_weight(model.lm_head)
            log_probs, entropies = fused_log_probs(model.model.norm(stream[nodes]), *head, targets, softmax)
        pairs = zip(log_probs.split(lengths), entropies.split(lengths), strict=True)
        return [TokenScores(own, spread if entropy else None) for own, spread in pairs]
