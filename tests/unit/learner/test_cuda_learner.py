import math
from dataclasses import replace

import pytest
import torch
from card import BF16, DEVICE, FAST, FP32, ON_CARD, TOLERANCE, without_waiting
from on_two_ranks import LOSSES, batches, take_gradients
from support import (
    CPU,
    gradients,
    load_learner,
    plain_gradients,
    plain_log_probs,
    taught_examples,
    uneven_examples,
)
from torch._dynamo.testing import CompileCounterWithBackend

from tersely.algorithms.losses import Clipped, Distill
from tersely.learner import layers
from tersely.learner.cuda import fused_log_probs
from tersely.models import flash_tree
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model
from tersely.models.lora import add_adapters

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def _compile_only_where_it_is_tested(monkeypatch):
    """A card would spend half a minute on each tiny model."""
    monkeypatch.setattr(layers, "compiles", lambda _: False)


def flat(found):
    return torch.cat([found[name].flatten() for name in sorted(found)])


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 12}, {"gradient_checkpointing": True}])
@pytest.mark.parametrize("architecture", FAST)
def test_log_probs_and_gradients_match_transformers(tiny, architecture, settings):
    folder, examples = tiny(architecture), uneven_examples()
    learner = load_learner(folder, FP32, temperature=0.6, **settings)
    learner.backward(examples, Clipped())
    expected = plain_gradients(folder, examples, temperature=0.6)
    torch.testing.assert_close(gradients(learner.model), expected, atol=TOLERANCE, rtol=0)
    model, size = load_model(folder, torch.float32), ChatFormat.load(folder).vocab_size
    expected = [plain_log_probs(model, e.prompt_ids, e.token_ids, size, 0.6) for e in examples]
    torch.testing.assert_close(learner.log_probs(examples), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("architecture", FAST)
def test_lora_gradients_match_pefts_and_the_reference_has_no_adapters(tiny, architecture):
    folder, examples = tiny(architecture), uneven_examples()
    learner = load_learner(folder, FP32, lora_rank=3, gradient_checkpointing=True)
    before = learner.log_probs(examples)
    learner.update(examples, Clipped(), lr=0.003)
    assert not torch.allclose(torch.cat(learner.log_probs(examples)), torch.cat(before), atol=1e-3)
    torch.testing.assert_close(learner.log_probs(examples, reference=True), before)
    model = load_model(folder, torch.float32)
    add_adapters(model, rank=3, alpha=32, seed=0)
    model.load_state_dict(learner.model.state_dict())
    learner.backward(examples, Clipped())
    expected = plain_gradients(folder, examples, model=model)
    torch.testing.assert_close(gradients(learner.model), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_gets_the_plain_paths_gradient(tiny, loss):
    found, expected = (
        take_gradients(load_learner(tiny("qwen3"), hardware), batches()["uneven"], LOSSES[loss])
        for hardware in (FP32, CPU)
    )
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("architecture", FAST)
def test_bf16_gives_nearly_the_fp32_gradient_and_the_same_one_twice(tiny, architecture, lora_rank):
    narrow, wide = (load_learner(tiny(architecture), own, lora_rank=lora_rank) for own in (BF16, CPU))
    found, again, expected = (
        flat(take_gradients(learner, uneven_examples(), LOSSES["entropy"])[1])
        for learner in (narrow, narrow, wide)
    )
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert torch.equal(found, again)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("hardware", [FP32, BF16], ids=["fp32", "bf16"])
def test_distillation_gets_the_plain_paths_gradient_and_never_waits(tiny, monkeypatch, hardware, lora_rank):
    fast, plain = (
        load_learner(tiny("qwen3"), own, teacher=True, lora_rank=lora_rank) for own in (hardware, CPU)
    )
    found, expected = (flat(take_gradients(own, taught_examples(), Distill())[1]) for own in (fast, plain))
    assert (found - expected).norm() < (1e-4 if hardware is FP32 else 0.05) * expected.norm()
    with without_waiting(monkeypatch):
        fast.backward(taught_examples(), Distill())


def test_a_layer_makes_one_attention_call_for_all_branches(tiny, monkeypatch):
    calls, attend = [], flash_tree.varlen_attn
    monkeypatch.setattr(flash_tree, "varlen_attn", lambda *a, **k: calls.append(len(a[3])) or attend(*a, **k))
    load_learner(tiny(), BF16).log_probs(uneven_examples())
    assert calls == [1 + 5] * 2


@pytest.mark.parametrize(
    "settings", [{"micro_batch_tokens": 12}, {"lora_rank": 2, "gradient_checkpointing": True}]
)
def test_an_update_waits_for_the_device_only_to_read_its_results(tiny, monkeypatch, settings):
    learner, examples = load_learner(tiny("qwen3"), BF16, **settings), batches()["uneven"]
    learner.update(examples, LOSSES["entropy"], lr=1e-3)
    with without_waiting(monkeypatch):
        for loss in LOSSES.values():
            learner.backward(examples, loss)
        learner._step(1e-3, skip=torch.zeros((), dtype=torch.bool, device=DEVICE))
    with (
        pytest.raises((AssertionError, RuntimeError), match=r"waits|synchroniz"),
        without_waiting(monkeypatch),
    ):
        learner.update(examples, Clipped(), lr=1e-3)


def test_a_gradient_that_is_not_finite_is_skipped_on_the_device(tiny):
    skipping, other, examples = load_learner(tiny(), FP32), load_learner(tiny(), FP32), uneven_examples()
    assert not skipping.update([replace(examples[0], advantage=math.nan)], Clipped(), lr=0.1).applied
    assert all(learner.update(examples, Clipped(), lr=0.1).applied for learner in (skipping, other))
    torch.testing.assert_close(
        skipping.log_probs(examples), other.log_probs(examples), atol=TOLERANCE, rtol=0
    )


@pytest.mark.parametrize(("architecture", "lora_rank"), [("qwen3", 0), ("qwen2", 2)])
def test_two_compiled_graphs_serve_every_layer_and_length(tiny, monkeypatch, architecture, lora_rank):
    settings = {"lora_rank": lora_rank, "micro_batch_tokens": 16, "gradient_checkpointing": bool(lora_rank)}
    learner = load_learner(tiny(architecture), BF16, **settings)
    expected = flat(take_gradients(learner, uneven_examples(), Clipped())[1])
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if ON_CARD else "aot_eager")
    halves = layers._halves(False)
    compiled = tuple(torch.compile(half, backend=counter, fullgraph=True) for half in halves)
    monkeypatch.setattr(layers, "_halves", lambda _: compiled)
    monkeypatch.setattr(layers, "compiles", lambda _: True)
    found = flat(take_gradients(learner, uneven_examples(), Clipped())[1])
    assert (found - expected).norm() < 0.03 * expected.norm()
    # Under LoRA, the first layer's input needs no gradient, so that layer has graphs of its own.
    assert counter.frame_count == (4 if lora_rank else 2)


def test_fused_log_probs_equal_dense_ones_and_hold_few_rows_of_logits(monkeypatch):
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 5, device=DEVICE, requires_grad=True) for rows in (11, 4224))
    targets, upstream = torch.randint(4200, (11,), device=DEVICE), torch.randn(2, 11, device=DEVICE)
    dense = torch.distributions.Categorical(logits=(hidden @ head.T)[:, :4200] / 0.7)
    expected = torch.stack([dense.log_prob(targets), dense.entropy()])
    shapes = []
    monkeypatch.setattr(
        fused_log_probs, "matmul_fp32", lambda a, b: shapes.append((len(a), b.shape[1])) or a @ b
    )
    softmax = fused_log_probs.Softmax(4200, 0.7, rows=4)
    fused = torch.stack(fused_log_probs.fused_log_probs(hidden, head, head.detach(), targets, softmax))
    torch.testing.assert_close(fused, expected, atol=TOLERANCE, rtol=1e-5)
    found, wanted = (torch.autograd.grad(out, (hidden, head), upstream) for out in (fused, expected))
    torch.testing.assert_close(found, wanted, atol=5 * TOLERANCE, rtol=1e-5)
    assert max(rows for rows, columns in shapes if columns == len(head)) == 4


def test_a_common_start_gives_transformers_gradients(tiny):
    start = tuple(6 + n * n % 9 for n in range(70))
    examples = [replace(example, prompt_ids=start + example.prompt_ids) for example in uneven_examples()]
    learner = load_learner(tiny("smollm3"), FP32, micro_batch_tokens=20)
    learner.backward(examples, Clipped())
    expected = plain_gradients(tiny("smollm3"), examples)
    torch.testing.assert_close(gradients(learner.model), expected, atol=10 * TOLERANCE, rtol=0)
