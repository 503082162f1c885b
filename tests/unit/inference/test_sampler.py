import itertools
import math
import shutil
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from families import FAMILIES, load_plainly
from support import (
    ARCHITECTURES,
    BOS,
    CPU,
    END,
    EOS,
    assert_log_probs_match,
    build_model,
    export,
    load_learner,
    load_sampler,
    tokens_of,
    uneven_examples,
)
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tersely import InputError
from tersely.algorithms.losses import Clipped
from tersely.hardware.device import Hardware
from tersely.inference.build import build_sampler
from tersely.inference.builtin.block_manager import CachedPrompt, Running
from tersely.inference.builtin.cpu.attention import KernelAttention, PlainAttention, load_kernel
from tersely.inference.builtin.cpu.decoder import Decoder
from tersely.inference.builtin.cpu.kv_cache import BLOCK, KVCache, Row
from tersely.inference.builtin.cpu.runner import PlainRunner, draft_tokens
from tersely.inference.builtin.sampler import BuiltinSampler
from tersely.inference.drawing import draw_tokens
from tersely.inference.sampler import Completion, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.inference.transformers_sampler import TransformersSampler
from tersely.models.chat_format import ChatFormat

FAST = ["llama", "qwen2", "qwen3", "smollm3"]


def requests(samples=3, max_tokens=12):
    lengths = [3, 70, 9, 3, 130]
    prompts = [(BOS, *(6 + (i * j + i) % 9 for j in range(length))) for i, length in enumerate(lengths)]
    return [Request(prompt, samples, max_tokens, seed) for seed, prompt in enumerate(prompts)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probs_match_transformers(tiny, architecture):
    sampler = load_sampler(tiny(architecture))
    assert isinstance(sampler, BuiltinSampler if architecture in FAST else TransformersSampler)
    assert_log_probs_match(tiny(architecture), sampler.generate(requests(), Sampling(temperature=0.6)), 0.6)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in FAST])
def test_prompts_of_all_lengths_are_decoded_together_off_the_fast_path(family, name):
    sampler, shapes = load_sampler(family(name)), []
    sampler.generate(requests(1, 1), Sampling())
    sampler._model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: shapes.append(ids[0].shape)
    )
    groups = sampler.generate(requests(), Sampling())
    assert shapes[0] == (5, 131)  # each prompt is read once
    assert sum(rows for rows, _ in shapes[1:]) == sum(
        len(row.token_ids) - 1 for rows in groups for row in rows
    )
    assert len(shapes) <= 12
    assert_log_probs_match(family(name), groups, model=load_plainly(family(name)))


def test_the_last_rows_of_a_batch_join_a_later_one_and_draw_the_same(tiny):
    asked = requests(samples=8, max_tokens=40)
    whole, in_turns = (
        load_sampler(tiny("gemma2"), rows=rows).generate(asked, Sampling()) for rows in (40, 16)
    )
    assert tokens_of(whole) == tokens_of(in_turns)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("architecture", FAST)
def test_long_responses_match_while_rows_join_and_leave(tiny, architecture, compiled):
    sampler = load_sampler(tiny(architecture), stops=False, rows=5, compiled_attention=compiled)
    asked = [Request(r.prompt_ids, 3, 20 + 23 * (r.seed % 4), r.seed) for r in requests()]
    groups = sampler.generate(asked, Sampling())
    assert [{len(row.token_ids) for row in rows} for rows in groups] == [{r.max_tokens} for r in asked]
    assert_log_probs_match(tiny(architecture), groups)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"rope_type": "linear", "factor": 2.0},
    ],
)
def test_scaled_rotary_embeddings_and_biases_match(tmp_path, rope):
    options = {"rope_parameters": rope | {"rope_theta": 1e4}, "attention_bias": True, "mlp_bias": True}
    folder = build_model(tmp_path, num_key_value_heads=4, **options)
    assert_log_probs_match(folder, load_sampler(folder).generate(requests(), Sampling()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", [*FAST, "gpt2"])
def test_bf16_stays_close_to_fp32(tiny, architecture, device):
    sampler = load_sampler(tiny(architecture), Hardware(torch.device(device), torch.bfloat16))
    assert_log_probs_match(tiny(architecture), sampler.generate(requests(), Sampling()), tolerance=0.1)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_response_depends_on_its_seed_and_not_on_the_batch(tiny, architecture):
    together = tokens_of(load_sampler(tiny(architecture)).generate(requests(), Sampling()))
    narrow = load_sampler(tiny(architecture), rows=2)
    assert tokens_of(narrow.generate(requests()[::-1], Sampling()))[::-1] == together
    assert len({tuple(row) for rows in together for row in rows}) > 10


def test_a_prompt_and_each_distinct_start_of_a_response_are_computed_once(tiny, monkeypatch):
    computed = []
    hidden = Decoder.hidden
    monkeypatch.setattr(Decoder, "hidden", lambda s, t, *rest: computed.append(len(t)) or hidden(s, t, *rest))
    request = requests(samples=16, max_tokens=30)[1]
    sampler = load_sampler(tiny())
    sampler.runner.decode_steps = 1  # drafts fill the rows that are free anyway
    (rows,) = sampler.generate([request], Sampling())
    assert len({len(row.token_ids) for row in rows}) > 3
    starts = [tuple(row.token_ids[:end]) for row in rows for end in range(1, len(row.token_ids))]
    assert sum(computed) - len(request.prompt_ids) == len(set(starts)) < len(starts)


@pytest.mark.parametrize("compiled", [True, False])
def test_responses_that_part_after_a_common_start_keep_their_own_log_probs(tiny, compiled):
    sampler = load_sampler(tiny(), stops=False, rows=11, compiled_attention=compiled)
    asked = [Request(r.prompt_ids, 8, 40 - 9 * r.seed, r.seed) for r in requests()]
    groups = sampler.generate(asked, Sampling(temperature=0.05))
    assert any(
        a[:3] == b[:3] and a != b for rows in tokens_of(groups) for a, b in itertools.combinations(rows, 2)
    )
    assert_log_probs_match(tiny(), groups, temperature=0.05, tolerance=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_every_declared_stop_id_ends_a_response_and_spare_rows_are_never_drawn(tiny, architecture):
    groups = load_sampler(tiny(architecture)).generate(requests(samples=20), Sampling(temperature=2))
    rows = [row for rows in groups for row in rows]
    assert {row.token_ids[-1] for row in rows if row.stopped} == {EOS, END}
    assert all(len(row.token_ids) == 12 for row in rows if not row.stopped)
    assert not any({EOS, END} & set(row.token_ids[:-1]) for row in rows)
    assert max(max(row.token_ids) for row in rows) == ChatFormat.load(tiny(architecture)).vocab_size - 1


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_models_generation_config_changes_nothing(tiny, tmp_path, architecture):
    folder = build_model(tmp_path, architecture)
    pushy = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "min_new_tokens": 9, "num_beams": 2}
    GenerationConfig(**pushy).save_pretrained(folder)
    ours, theirs = (load_sampler(f).generate(requests(), Sampling()) for f in (tiny(architecture), folder))
    assert tokens_of(ours) == tokens_of(theirs)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_after_a_sync_the_sampler_has_the_learners_weights(tiny, tmp_path, lora_rank):
    learner = load_learner(tiny(), lora_rank=lora_rank)
    sampler = build_sampler(learner.model, ChatFormat.load(tiny()), SamplerSettings(), CPU)
    before = sampler.generate(requests(), Sampling())
    learner.update(uneven_examples(), Clipped(), lr=0.02)
    assert tokens_of(sampler.generate(requests(), Sampling())) == tokens_of(before)
    sampler.load_weights(learner.weights())
    after = sampler.generate(requests(), Sampling())
    assert tokens_of(after) != tokens_of(before)
    export(learner, tmp_path)
    assert_log_probs_match(str(tmp_path), after)


@pytest.mark.parametrize("cache_gb", [1.2e-4, 1e-5])
def test_a_small_cache_changes_no_response_even_where_one_needs_more(tiny, monkeypatch, cache_gb):
    sizes, allocate = [], PlainRunner.kv_cache
    monkeypatch.setattr(PlainRunner, "kv_cache", lambda own, size: sizes.append(size) or allocate(own, size))
    expected = tokens_of(load_sampler(tiny()).generate(requests(), Sampling()))
    assert tokens_of(load_sampler(tiny(), cache_gb=cache_gb).generate(requests(), Sampling())) == expected
    usual, small = sizes
    assert small < usual


def test_a_response_that_the_free_memory_cannot_hold_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("tersely.inference.builtin.sampler.room_for_cache", lambda _: 1e4)
    with pytest.raises(InputError, match="Lower --max-tokens"):
        load_sampler(tiny()).generate(requests(), Sampling())


def alike_prompts(count=6, shared=200):
    """Prompts with a long common beginning, of which one is all beginning and one is part of it."""
    start = (BOS, *(6 + j * j % 9 for j in range(shared - 1)))
    tails = [(6 + i, *[7 + i] * 9 * i) for i in range(count)]
    return [*(start + tail for tail in tails), start, start[: 2 * BLOCK]]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(("rows", "prefill_tokens"), [(16, 1024), (16, 40), (3, 1024)])
def test_a_common_beginning_is_computed_and_stored_once(tiny, monkeypatch, rows, prefill_tokens, compiled):
    sampler = load_sampler(tiny("smollm3"), stops=False, rows=rows, compiled_attention=compiled)
    runner, prompts, computed, written = sampler.runner, alike_prompts(), [], set()
    prefill, runner.prefill_tokens = runner.prefill, prefill_tokens

    def counted(tree, reads, writes):
        computed.append(len(tree.tokens))
        written.update(writes.blocks.tolist())
        return prefill(tree, reads, writes)

    monkeypatch.setattr(runner, "prefill", counted)
    groups = sampler.generate([Request(ids, 2, 5 + 4 * i, i) for i, ids in enumerate(prompts)], Sampling())
    assert_log_probs_match(tiny("smollm3"), groups)
    own = [max(len(ids) - 6 * BLOCK, BLOCK) for ids in prompts]  # what lies beyond the common full blocks
    assert sum(computed) <= 6 * BLOCK + sum(own) < sum(map(len, prompts)) / 3
    assert len(written) <= 6 + sum(math.ceil(tokens / BLOCK) for tokens in own) * (1 + (rows < 16))


@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs gcc")
@pytest.mark.parametrize(("temperature", "most_steps"), [(0, 0.4), (0.3, 0.95)])
def test_drafts_save_steps_and_change_no_response(tiny, monkeypatch, temperature, most_steps):
    def sample(drafts):
        sampler, steps = load_sampler(tiny("smollm3"), stops=False), []
        decode = sampler.runner.decode
        monkeypatch.setattr(sampler.runner, "decode", lambda *given: steps.append(1) or decode(*given))
        if not drafts:
            sampler.runner.decode_steps = 1
        return sampler.generate(requests(1, 100)[1:3], Sampling(temperature=temperature)), len(steps)

    (drafted, few), (plain, many) = sample(True), sample(False)
    assert tokens_of(drafted) == tokens_of(plain)
    assert few < most_steps * many
    assert_log_probs_match(tiny("smollm3"), drafted, temperature or 1, tolerance=1e-3)


def test_a_draft_ends_before_a_stop_token_and_at_the_limit():
    def draft(prompt, response, limit=100, most=20):
        return draft_tokens([Completion(Request(prompt, 1, limit, 0), None, response)], most, {END})[0]

    assert draft((6, 7, 8, 9, 10, 11, END, 12), [6, 7, 8, 9]) == [10, 11]
    assert draft((6,), [7, 8] * 9) == [7, 8] * 8
    assert (draft((6,), [7, 8] * 9, limit=22), draft((6,), [7, 8] * 9, most=2)) == ([7, 8, 7], [7, 8])
    assert draft((6,), [7, 8]) == []


@pytest.mark.parametrize("top_p", [1, 0.3, 0.99])
def test_a_large_vocabulary_is_drawn_from_as_by_one_running_sum(top_p):
    logits = 3 * torch.randn(40, 3001, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits[:, 2900:], uniforms = -math.inf, [index / 40 for index in range(39)] + [1 - 1e-12]
    running = TopPLogitsWarper(top_p)(None, logits).softmax(-1).cumsum(-1)
    expected = torch.searchsorted(running, (1 - logits.new_tensor(uniforms))[:, None] * running[:, -1:])
    assert draw_tokens(logits, uniforms, Sampling(top_p=top_p))[0].tolist() == expected[:, 0].tolist()


@pytest.mark.parametrize(
    ("sampling", "warper"),
    [
        (Sampling(), lambda _, logits: logits),
        (Sampling(top_k=3), TopKLogitsWarper(3)),
        (Sampling(top_p=0.8), TopPLogitsWarper(0.8)),
        (Sampling(min_p=0.3), MinPLogitsWarper(0.3)),
    ],
)
def test_tokens_are_drawn_in_proportion(sampling, warper):
    logits = torch.tensor([[-math.inf, 1.0, 0.2, 2.0, -1.0, 1.5, -math.inf]])
    tokens, _ = draw_tokens(logits.expand(1000, -1), [i / 1000 for i in range(1000)], sampling)
    counts, expected = Counter(tokens.tolist()), warper(None, logits).softmax(-1)[0].tolist()
    assert [counts[token] / 1000 for token in range(7)] == pytest.approx(expected, abs=0.002)
    assert set(counts) == {token for token, share in enumerate(expected) if share}


def test_temperature_zero_is_greedy():
    logits = torch.tensor([[0.0, 0.1, -1.0], [0.1, 0.0, -1.0], [0.0, -1.0, 0.1]])
    assert draw_tokens(logits, [0.99, 0.01, 0.99], Sampling(temperature=0))[0].tolist() == [1, 0, 2]


def test_logits_that_are_not_finite_stop_sampling():
    with pytest.raises(FloatingPointError):
        draw_tokens(torch.tensor([[0.0, math.nan]]), [0.5], Sampling())


@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs gcc")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(9, 3, 64), (8, 2, 32), (12, 2, 128), (7, 1, 12)]
)
def test_the_kernel_equals_plain_attention(heads, kv_heads, head_size, dtype):
    shape = SimpleNamespace(layers=2, heads=heads, kv_heads=kv_heads, head_size=head_size)
    long, short = CachedPrompt((6,) * (2 * BLOCK + 6), [0, 5, 2]), CachedPrompt((6,), [7])
    own = [
        (long, [1], 2),
        (long, [3], BLOCK),
        (short, [4, 6], BLOCK + 1),
        (short, [8, 11, 9, 10], 3 * BLOCK + 6),
    ]
    rows = [Row(Running(None, prompt, blocks), 6, length) for prompt, blocks, length in own]
    filled = [BLOCK, 1, 6, BLOCK - 1, BLOCK, BLOCK, 0, 1, BLOCK, BLOCK, 5, BLOCK]

    def attend(attention, cache_dtype):
        torch.manual_seed(0)

        def draw(count, heads):
            return (3 * torch.randn(count, heads, head_size)).to(dtype).float()

        cache = KVCache(shape, 12, torch.device("cpu"), cache_dtype)
        cache._memory.fill_(math.nan)
        places = torch.tensor([(block, at) for block, count in enumerate(filled) for at in range(count)]).T
        cache.reserve(*places)
        cache.write(1, *places, draw(sum(filled), kv_heads), draw(sum(filled), kv_heads))
        return attention(cache, rows)(1, draw(4, heads), draw(4, kv_heads), draw(4, kv_heads))

    compiled = attend(partial(KernelAttention, load_kernel(shape, dtype)), dtype)
    torch.testing.assert_close(
        compiled, attend(partial(PlainAttention, heads=heads), torch.float32), atol=1e-4, rtol=0
    )


def test_with_no_compiler_the_plain_path_gives_the_same(tiny, no_compiler):
    fast = tokens_of(load_sampler(tiny()).generate(requests(), Sampling()))
    no_compiler()
    plain = load_sampler(tiny())
    assert plain.runner._attention.func is PlainAttention
    assert tokens_of(plain.generate(requests(), Sampling())) == fast
