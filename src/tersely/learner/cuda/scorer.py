"""The learner's forward pass on the CUDA path. Nothing in it waits for the device."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tersely.core.values import Example, TokenScores
from tersely.hardware.device import upload
from tersely.learner.cuda.fused_log_probs import Softmax, fused_log_probs
from tersely.learner.scorer import Indices, Scorer
from tersely.learner.settings import logit_rows
from tersely.models.flash_tree import FlashTree


class CudaScorer(Scorer):
    """Scores on the CUDA path: with flash attention, compiled layers and fused log-probs."""

    _tree, _compiled = FlashTree, True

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
