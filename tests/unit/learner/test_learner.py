import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ARCHITECTURES,
    BOS,
    CPU,
    EOS,
    export,
    gradients,
    load_learner,
    plain_gradients,
    plain_log_probs,
    uneven_examples,
)
from transformers import AutoModelForCausalLM

from tersely.algorithms.losses import Clipped
from tersely.core.values import Example
from tersely.hardware.device import Hardware
from tersely.learner import log_probs
from tersely.models import prefix_tree
from tersely.models.chat_format import ChatFormat
from tersely.models.prefix_tree import PrefixTree, pack


def our_gradients(learner, examples):
    learner.backward(examples, Clipped())
    return gradients(learner.model)


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 12}, {"gradient_checkpointing": True}])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_match_transformers_for_any_split(tiny, architecture, settings):
    learner = load_learner(tiny(architecture), temperature=0.6, **settings)
    expected = plain_gradients(tiny(architecture), uneven_examples(), temperature=0.6)
    torch.testing.assert_close(our_gradients(learner, uneven_examples()), expected, atol=1e-5, rtol=1e-4)


def test_the_maskless_path_for_long_branches_gives_the_same_gradients(tiny, monkeypatch):
    monkeypatch.setattr(prefix_tree, "_LARGEST_MASK", 0)
    expected = plain_gradients(tiny(), uneven_examples())
    torch.testing.assert_close(our_gradients(load_learner(tiny()), uneven_examples()), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_bf16_keeps_fp32_weights_and_nearly_the_same_gradient(tiny, architecture, device):
    hardware = Hardware(torch.device(device), torch.bfloat16)
    learner = load_learner(tiny(architecture), hardware, reference=True, gradient_checkpointing=True)
    examples = uneven_examples()
    assert {weight.dtype for weight in learner.model.parameters()} == {torch.float32}
    torch.testing.assert_close(learner.log_probs(examples, reference=True), learner.log_probs(examples))
    ours, plain = our_gradients(learner, examples), plain_gradients(tiny(architecture), examples)
    ours, plain = (torch.cat([found[name].flatten() for name in plain]) for found in (ours, plain))
    assert (ours - plain).norm() < 0.05 * plain.norm()


@pytest.mark.parametrize(
    ("settings", "passes"), [({}, 1), ({"gradient_checkpointing": True}, 2), ({"micro_batch_tokens": 4}, 2)]
)
def test_checkpointing_runs_layers_again_when_asked_or_when_a_response_is_oversized(
    tiny, settings, passes, monkeypatch
):
    learner, calls, attend = load_learner(tiny(), **settings), [], PrefixTree.attend
    monkeypatch.setattr(PrefixTree, "attend", lambda *given: calls.append(1) or attend(*given))
    learner.backward(uneven_examples()[:1], Clipped())
    assert len(calls) == passes * len(learner.model.model.layers)


def test_the_stop_token_gets_gradient_although_it_is_also_the_pad_token(tiny):
    learner, example = load_learner(tiny()), Example((BOS, 6), (EOS,))
    before = learner.log_probs([example])[0]
    learner.update([example], Clipped(), lr=1e-3)
    assert learner.log_probs([example])[0] > before


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("chunk_logits", [30, 10_000])
def test_chunked_log_probs_equal_dense_ones(monkeypatch, chunk_logits, entropy):
    monkeypatch.setattr(log_probs, "_CHUNK_LOGITS", chunk_logits)
    torch.manual_seed(0)
    hidden, head = torch.randn(11, 5, requires_grad=True), torch.randn(9, 5, requires_grad=True)
    targets, upstream = torch.randint(9, (11,)), torch.randn(2, 11)
    dense = torch.distributions.Categorical(logits=hidden @ head.T)
    expected = torch.stack([dense.log_prob(targets), dense.entropy()][: 1 + entropy])
    chunked = log_probs.chunked_log_probs(hidden, head, head.detach(), targets, entropy=entropy)
    chunked = torch.stack(chunked[: 1 + entropy])
    torch.testing.assert_close(chunked, expected)
    grads = (torch.autograd.grad(out, (hidden, head), upstream[: 1 + entropy]) for out in (chunked, expected))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
def test_the_reference_stays_put_and_the_export_keeps_tiny_updates(tiny, tmp_path, architecture, lora_rank):
    original = tmp_path / "bf16"
    AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.bfloat16).save_pretrained(original)
    ChatFormat.load(tiny(architecture)).tokenizer.save_pretrained(original)
    learner, examples = load_learner(str(original), reference=True, lora_rank=lora_rank), uneven_examples()
    before = torch.cat(learner.log_probs(examples))
    learner.update(examples, Clipped(), lr=1e-5)
    after = torch.cat(learner.log_probs(examples))
    assert (after - before).abs().max() > 1e-4
    torch.testing.assert_close(torch.cat(learner.log_probs(examples, reference=True)), before)

    export(learner, tmp_path / "export")
    model, found = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(found.values())
    size = ChatFormat.load(str(tmp_path / "export")).vocab_size
    exported = torch.cat([plain_log_probs(model, e.prompt_ids, e.token_ids, size) for e in examples])
    torch.testing.assert_close(exported, after, atol=1e-5, rtol=0)


def test_lora_trains_only_adapters_even_after_a_reference_pass(tiny):
    learner = load_learner(tiny(), Hardware(CPU.device, torch.bfloat16), lora_rank=2)
    learner.log_probs(uneven_examples(), reference=True)
    found = our_gradients(learner, uneven_examples())
    assert len(found) == 2 * 7 * len(learner.model.model.layers)  # two matrices for each linear layer
    assert all(".lora_" in name and gradient.dtype == torch.float32 for name, gradient in found.items())


def test_an_update_with_a_gradient_that_is_not_finite_is_skipped(tiny):
    learner, examples = load_learner(tiny()), uneven_examples()
    before = learner.log_probs(examples)
    assert not learner.update([replace(examples[0], advantage=math.inf)], Clipped(), lr=0.1).applied
    torch.testing.assert_close(learner.log_probs(examples), before, atol=0, rtol=0)
    assert learner.update(examples, Clipped(), lr=0.1).applied


sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=12)


@given(sequences)
def test_a_prefix_tree_holds_each_distinct_prefix_once(rows):
    tree = PrefixTree(rows, CPU.device)
    assert len(tree.tokens) == len({row[:end] for row in rows for end in range(1, len(row) + 1)})
    assert [tuple(tree.tokens[path].tolist()) for path in tree.paths] == rows
    assert all(tree.positions[path].tolist() == list(range(len(path))) for path in tree.paths)


@given(sequences, st.integers(1, 12))
def test_packs_cover_every_sequence_within_the_budget(rows, budget):
    packs = list(pack(rows, budget))
    assert sorted(index for members in packs for index in members) == list(range(len(rows)))
    for members in packs:
        assert len(members) == 1 or len(PrefixTree([rows[i] for i in members], CPU.device).tokens) <= budget


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("architecture", "tokens"), [("smollm3", 14), ("qwen3", 290)])
def test_a_common_start_is_computed_once_and_gives_transformers_gradients(
    tiny, monkeypatch, architecture, tokens, checkpointing
):
    start, computed, attend = tuple(6 + n * n % 9 for n in range(70)), [], PrefixTree.attend
    examples = [
        replace(
            e, prompt_ids=start + e.prompt_ids, token_ids=(8 + i % 7,) * 20 * (tokens // 100) + e.token_ids
        )
        for i, e in enumerate(uneven_examples() * 2)
    ]
    learner = load_learner(
        tiny(architecture), micro_batch_tokens=tokens, gradient_checkpointing=checkpointing
    )
    learner.backward(examples, Clipped())
    torch.testing.assert_close(
        gradients(learner.model), plain_gradients(tiny(architecture), examples), atol=1e-4, rtol=1e-4
    )
    monkeypatch.setattr(
        PrefixTree, "attend", lambda tree, *heads: computed.append(tree.positions) or attend(tree, *heads)
    )
    learner.log_probs(examples)
    layers = len(learner.model.model.layers)
    assert len(computed) > 2 * layers
    assert sum(0 in positions for positions in computed) == layers
