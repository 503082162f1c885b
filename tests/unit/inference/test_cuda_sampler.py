import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from card import BF16, DEVICE, FAST, FP32, TOLERANCE
from support import (
    BOS,
    assert_log_probs_match,
    build_model,
    export,
    load_learner,
    load_sampler,
    tokens_of,
    uneven_examples,
)

from tersely.algorithms.losses import Clipped
from tersely.core.values import Example
from tersely.inference.build import build_sampler
from tersely.inference.builtin.block_manager import CachedPrompt, Running
from tersely.inference.builtin.cuda import attention, drawing, kv_cache, layer_kernels
from tersely.inference.builtin.cuda.drawing import DeviceBatch, draw_and_advance
from tersely.inference.builtin.cuda.kv_cache import KVCache
from tersely.inference.builtin.cuda.runner import CudaRunner, padded_rows
from tersely.inference.builtin.scheduler import Scheduler
from tersely.inference.drawing import draw_tokens
from tersely.inference.sampler import Completion, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat

pytestmark = pytest.mark.kernels


def requests(samples=2, max_tokens=6, lengths=(1, 64, 70)):
    """The prompts end at a block's start, at its end and within it."""
    prompts = [(BOS, *(6 + (i * j + i) % 9 for j in range(length - 1))) for i, length in enumerate(lengths)]
    return [Request(prompt, samples, max_tokens - seed, seed) for seed, prompt in enumerate(prompts)]


@pytest.fixture(autouse=True)
def _garbage_in_the_cache(monkeypatch):
    assign = KVCache.__setattr__
    monkeypatch.setattr(
        KVCache,
        "__setattr__",
        lambda cache, k, v: assign(cache, k, v.fill_(math.nan) if k == "memory" else v),
    )


@pytest.mark.parametrize("architecture", FAST)
def test_it_draws_the_plain_paths_tokens_with_transformers_log_probs(tiny, architecture):
    folder, sampling, ready = tiny(architecture), Sampling(temperature=0.6), []
    groups = load_sampler(folder, FP32, rows=4).generate(requests(), sampling, ready.append)
    assert tokens_of(groups) == tokens_of(load_sampler(folder).generate(requests(), sampling))
    assert_log_probs_match(folder, groups, 0.6, TOLERANCE)
    assert sorted(map(id, ready)) == sorted(map(id, groups))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_preempted_responses_go_on_as_if_they_never_were(tiny, monkeypatch, architecture):
    """Two blocks a response are promised at its start, so one must outgrow them. Small ones save time."""
    for module in (attention, drawing, kv_cache, layer_kernels):
        monkeypatch.setattr(module, "BLOCK", 16)
    monkeypatch.setattr(CudaRunner, "block_size", 16)
    monkeypatch.setattr("tersely.inference.builtin.sampler.Scheduler", partial(Scheduler, expected=0))
    folder, asked = tiny(architecture), [Request((BOS, 6, 7), 2, 36, seed=0)]
    block_gb = load_sampler(folder, FP32).runner.block_bytes / 1e9
    sampler = load_sampler(folder, FP32, stops=False, cache_gb=5.5 * block_gb)
    groups = sampler.generate(asked, Sampling())
    assert sampler.preemptions == 1
    assert tokens_of(groups) == tokens_of(load_sampler(folder, stops=False).generate(asked, Sampling()))
    assert_log_probs_match(folder, groups, tolerance=TOLERANCE)


def test_a_prefill_reads_a_common_beginning_from_the_cache(tiny):
    start, sampler = requests(lengths=(140,))[0].prompt_ids, load_sampler(tiny("smollm3"), FP32, rows=2)
    sampler.runner.prefill_tokens, prefill, computed = 100, sampler.runner.prefill, []
    sampler.runner.prefill = lambda tree, *slots: computed.append(len(tree.tokens)) or prefill(tree, *slots)
    groups = sampler.generate([Request((*start, 6 + i), 1, 2 + i, i) for i in range(3)], Sampling())
    assert computed[0] == 141 > 2 * sum(computed[1:])
    assert_log_probs_match(tiny("smollm3"), groups, tolerance=TOLERANCE)


def test_odd_shapes_biases_and_scaled_rotation_match_beyond_the_models_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    shape = {"hidden_size": 36, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 1100}
    options = {"attention_bias": True, "mlp_bias": True, "max_position_embeddings": 64}
    folder = build_model(tmp_path, rope_parameters=rope, **shape, **options)
    groups = load_sampler(folder, FP32).generate(requests(lengths=(3, 260)), Sampling())
    assert_log_probs_match(folder, groups, tolerance=2 * TOLERANCE)


@pytest.mark.parametrize(
    ("architecture", "lora_rank"), [("llama", 0), ("llama", 2), ("qwen2", 2), ("qwen3", 2)]
)
def test_captured_graphs_read_new_weights_and_a_new_cache(tiny, tmp_path, architecture, lora_rank):
    learner = load_learner(tiny(architecture), FP32, lora_rank=lora_rank)
    chat, asked = ChatFormat.load(tiny(architecture)), requests(lengths=(5,))
    sampler = build_sampler(learner.model, chat, SamplerSettings(), FP32, cuda_path=True)
    sampler.generate(asked, Sampling())
    graphs = dict(sampler.runner._graphs)
    learner.update(uneven_examples(), Clipped(), lr=0.02)
    sampler.load_weights(learner.weights())
    groups = sampler.generate(asked, Sampling())
    assert sampler.runner._graphs == graphs != {}
    assert not hasattr(sampler.runner._cache, "memory")
    export(learner, tmp_path)
    assert_log_probs_match(str(tmp_path), groups, tolerance=TOLERANCE)


@pytest.mark.parametrize(("architecture", "lora_rank"), [("llama", 0), ("qwen2", 2), ("qwen3", 0)])
def test_in_bf16_the_sampler_agrees_with_the_learner_and_with_fp32(tiny, tmp_path, architecture, lora_rank):
    learner = load_learner(tiny(architecture), BF16, lora_rank=lora_rank)
    learner.update(uneven_examples(), Clipped(), lr=0.02)
    chat = ChatFormat.load(tiny(architecture))
    sampler = build_sampler(learner.model, chat, SamplerSettings(), BF16, cuda_path=True)
    groups = sampler.generate(requests(), Sampling())
    responses = [response for group in groups for response in group]
    scored = learner.log_probs([Example(r.request.prompt_ids, tuple(r.token_ids)) for r in responses])
    sampled = [log_prob for response in responses for log_prob in response.log_probs]
    assert sampled == pytest.approx(torch.cat(scored).tolist(), abs=0.03)
    export(learner, tmp_path)
    assert_log_probs_match(str(tmp_path), groups, tolerance=0.1)


@pytest.mark.parametrize("architecture", FAST)
def test_under_lora_the_frozen_weights_are_held_once_in_bf16(tiny, architecture):
    learner, chat = load_learner(tiny(architecture), BF16, lora_rank=2), ChatFormat.load(tiny(architecture))
    weights = build_sampler(learner.model, chat, SamplerSettings(), BF16, cuda_path=True).runner.weights
    linears = [getattr(one, name) for one in weights.layers for name in ("qkv", "output", "gate_up", "down")]
    matrices = [matmul.weight for linear in linears for matmul in linear.matmuls]
    sampled = [stacked.tensor for stacked in (weights.embedding, weights.head, *matrices)]
    frozen = [
        weight for weight in learner.model.parameters() if weight.ndim == 2 and not weight.requires_grad
    ]
    assert {weight.dtype for weight in frozen} == {torch.bfloat16}
    storages = ({tensor.untyped_storage().data_ptr() for tensor in own} for own in (sampled, frozen))
    assert next(storages) == next(storages)


def draw_on_the_device(logits, vocab_size, sampling, stop_ids=()):
    completions = Completion.start(Request((BOS,), len(logits), 4, seed=0))
    batch = DeviceBatch(padded_rows(len(logits)), 1, vocab_size, stop_ids, DEVICE)
    batch.load([Running(own, CachedPrompt((BOS,), [0])) for own in completions], 4, sampling)
    draw_and_advance(logits.to(DEVICE), vocab_size, batch, sampling)
    return batch, [own.uniforms(1)[0] for own in completions]


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=0),
        Sampling(temperature=1.7, top_k=40),
        Sampling(temperature=0.6, top_p=0.9),
        Sampling(temperature=1.3, min_p=0.02),
        Sampling(top_k=50, top_p=0.8, min_p=0.05),
        Sampling(top_k=10**6),
    ],
)
@pytest.mark.parametrize("ties", [False, True])
def test_a_seed_draws_the_same_token_on_both_paths_from_a_large_vocabulary(sampling, ties):
    vocab_size, logits = 9001, 3 * torch.randn(12, 9024, generator=torch.Generator().manual_seed(1))
    logits = logits.round() if ties else logits
    logits[:, vocab_size:] = 100
    batch, uniforms = draw_on_the_device(logits, vocab_size, sampling, stop_ids=range(0, vocab_size, 2))
    tokens, log_probs = draw_tokens(logits[:, :vocab_size].double(), uniforms, sampling)
    drawn = batch.drawn(len(logits))
    assert [own for (own,), _ in drawn] == tokens.tolist()
    assert [own for _, (own,) in drawn] == pytest.approx(log_probs.tolist(), abs=TOLERANCE)
    assert batch.left[: len(logits)].tolist() == (3 * (tokens % 2)).tolist()


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize("damage", [math.nan, math.inf])
def test_logits_that_are_not_finite_stop_sampling(damage):
    batch, _ = draw_on_the_device(torch.tensor([[0.0, 1.0, 2.0], [0.0, damage, 1.0]]), 3, Sampling())
    with pytest.raises(FloatingPointError):
        batch.drawn(2)


def test_few_batch_sizes_need_a_graph_and_little_of_each_is_idle():
    assert len({padded_rows(count) for count in range(1, 513)}) <= 20
    assert all(count <= padded_rows(count) <= max(count + 7, 1.25 * count) for count in range(1, 2049))


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", [FP32, BF16], ids=["fp32", "bf16"])
def test_hundreds_of_long_responses_match_while_they_join_leave_and_are_preempted(
    tiny, hardware, monkeypatch
):
    monkeypatch.setattr("tersely.inference.builtin.sampler.Scheduler", partial(Scheduler, expected=0))
    asked = [replace(r, max_tokens=200 + 37 * r.seed) for r in requests(24, lengths=range(1, 200, 17))]
    block_gb = load_sampler(tiny("qwen3"), hardware).runner.block_bytes / 1e9
    sampler = load_sampler(tiny("qwen3"), hardware, stops=False, rows=200, cache_gb=500 * block_gb)
    groups = sampler.generate(asked, Sampling())
    assert sampler.preemptions
    assert tokens_of(sampler.generate(asked, Sampling())) == tokens_of(groups)
    assert_log_probs_match(tiny("qwen3"), groups, tolerance=TOLERANCE if hardware is FP32 else 0.15)
