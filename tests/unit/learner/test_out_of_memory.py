import itertools

import pytest
import torch
from support import BOS, gradients, load_learner, load_sampler, tokens_of, uneven_examples

from tersely import InputError
from tersely.algorithms.losses import Clipped
from tersely.inference import transformers_sampler
from tersely.inference.builtin.cpu import runner
from tersely.inference.sampler import Request
from tersely.inference.settings import Sampling

REQUESTS = [Request((BOS, 6 + seed), 6, 40, seed) for seed in range(2)]


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def run_out_above(learner, tokens):
    """In the backward pass, when the later layer has its gradient already."""

    def watch(_module, _inputs, output):
        if output.shape[-2] > tokens:
            output.register_hook(run_out)

    learner.model.model.layers[0].register_forward_hook(watch)


def test_the_learner_retries_smaller_and_counts_no_gradient_twice(tiny, caplog):
    tight, roomy = load_learner(tiny()), load_learner(tiny())
    run_out_above(tight, 14)
    losses = [learner.backward(uneven_examples(), Clipped())[0] for learner in (tight, roomy)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(gradients(tight.model), gradients(roomy.model))
    assert caplog.text.count("ran out of memory") == 1
    tight.backward(uneven_examples(), Clipped())
    assert caplog.text.count("ran out of memory") == 1


def test_a_response_that_never_fits_names_the_remedies_and_changes_no_weight(tiny):
    learner = load_learner(tiny())
    before = learner.log_probs(uneven_examples())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="lora_rank"):  # noqa: PT012
        patch.setattr(Clipped, "token_losses", run_out)
        learner.update(uneven_examples(), Clipped(), lr=0.1)
    torch.testing.assert_close(learner.log_probs(uneven_examples()), before, atol=0, rtol=0)


@pytest.mark.parametrize(("architecture", "module"), [("llama", runner), ("gpt2", transformers_sampler)])
def test_a_sampler_retries_smaller_and_gives_the_same_responses(
    tiny, monkeypatch, caplog, architecture, module
):
    expected = tokens_of(load_sampler(tiny(architecture)).generate(REQUESTS, Sampling()))
    draw, calls, ready = module.draw_tokens, itertools.count(), []

    def draw_few(logits, *rest):
        return run_out() if next(calls) > 2 and len(logits) > 3 else draw(logits, *rest)

    monkeypatch.setattr(module, "draw_tokens", draw_few)
    assert (
        tokens_of(load_sampler(tiny(architecture)).generate(REQUESTS, Sampling(), ready.append)) == expected
    )
    assert len(ready) == len(REQUESTS)
    assert "Sampling ran out of memory" in caplog.text


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("another fault")]
)
def test_a_sampler_gives_up_where_retrying_cannot_help(tiny, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(runner, "draw_tokens", fail)
    with pytest.raises(type(error)):
        load_sampler(tiny()).generate(REQUESTS, Sampling())
