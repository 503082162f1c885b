from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tersely.inference.memory_plan import Device, MemoryPlan, Workload, cannot_fit, plan_memory, remedies
from tersely.inference.settings import SamplerSettings
from tersely.learner.settings import LearnerSettings
from tersely.models.shape import ModelShape

QWEN_1_5B = ModelShape(1_543_714_304, 28, 1536, 12, 2, 128, 8960, 151_936, True, 1_154_048, True, True)
QWEN3_4B = ModelShape(4_022_468_096, 36, 2560, 32, 8, 128, 9728, 151_936, True, 2_064_384, True, True)
QWEN3_8B = ModelShape(8_190_735_360, 36, 4096, 32, 8, 128, 12288, 151_936, False, 2_727_936, True, True)


def work(model, longest=4500, **learner):
    return Workload(model, LearnerSettings(**learner), SamplerSettings(rows=512), 512, longest)


def card(gb, ranks=1):
    return Device("cuda", gb, 2, ranks, cuda_sampler=True, cuda_learner=True)


@pytest.mark.parametrize(("model", "gb"), [(QWEN3_8B, 40), (QWEN3_4B, 24)])
def test_lora_holds_the_frozen_weights_once_in_bf16_and_fits(model, gb):
    memory = plan_memory(work(model, longest=8700, lora_rank=16), card(gb))
    assert memory.fits
    assert memory.weights + memory.sampler == pytest.approx(2 * model.weights / 1e9, rel=0.02)
    assert memory.cache > gb / 3


def test_a_large_card_runs_hundreds_of_responses_and_needs_no_checkpointing():
    memory = plan_memory(work(QWEN_1_5B), card(80))
    assert not memory.plan.gradient_checkpointing
    assert memory.plan.micro_batch_tokens >= 8192
    assert memory.plan.cache_gb * 1e9 / (4500 * 28 * 2 * 2 * 128 * 2) > 300


def test_where_the_longest_response_decides_the_peak_micro_batches_stay_large():
    memory = plan_memory(work(QWEN_1_5B, longest=9216), card(40))
    assert memory.fits
    assert memory.plan.micro_batch_tokens >= 2048


def test_the_cache_and_the_learner_take_turns_unless_they_overlap():
    turns, overlapping = (plan_memory(replace(work(QWEN_1_5B), overlap=on), card(80)) for on in (False, True))
    assert turns.weights + turns.optimiser + turns.cache + turns.activations > 80 > turns.total
    assert overlapping.weights + overlapping.optimiser + overlapping.cache + overlapping.activations < 80


@given(
    st.sampled_from([QWEN_1_5B, QWEN3_4B, QWEN3_8B]),
    st.integers(8, 200),
    st.sampled_from([0, 16]),
    st.integers(1, 8),
)
def test_more_memory_never_gives_a_slower_plan_or_a_refusal(model, gb, lora_rank, ranks):
    small, large = (
        plan_memory(work(model, lora_rank=lora_rank), card(size, ranks)) for size in (gb, gb + 10)
    )
    speeds = [(not own.plan.gradient_checkpointing, own.plan.micro_batch_tokens) for own in (small, large)]
    assert speeds[0] <= speeds[1]
    assert small.fits <= large.fits
    assert small.fits == (small.total <= gb)


def test_the_users_settings_outrank_the_plan_and_an_earlier_one():
    given = work(QWEN_1_5B, micro_batch_tokens=777, gradient_checkpointing=True)
    given = replace(given, sampler=SamplerSettings(cache_gb=3))
    for earlier in (None, MemoryPlan(4096, False, 20)):
        assert plan_memory(given, card(80), earlier).plan == MemoryPlan(777, True, 3)


def test_an_earlier_plan_is_kept_where_it_fits():
    small, large = (plan_memory(work(QWEN_1_5B), card(gb)).plan for gb in (40, 141))
    assert plan_memory(work(QWEN_1_5B), card(141), small).plan == small != large
    assert plan_memory(work(QWEN_1_5B), card(40), large).plan == small


def test_a_refusal_names_only_changes_that_fit():
    full = work(QWEN3_8B)
    assert cannot_fit(full, card(80), plan_memory(full, card(80)))
    assert list(remedies(full, card(80), 4000)) == ["--set learner.lora_rank=16", "4 GPUs of this size"]
    assert [plan_memory(full, card(80, ranks)).fits for ranks in (2, 4)] == [False, True]
    long = work(QWEN3_8B, longest=32_500, lora_rank=16)
    limit = int(next(remedies(long, card(24), 32_000)).removeprefix("--max-tokens "))
    fitting = [
        plan_memory(replace(long, longest=500 + tokens), card(24)).fits for tokens in (limit, 2 * limit)
    ]
    assert fitting == [True, False]


def test_a_refusal_for_very_long_prompts_names_their_limit():
    wordy = work(QWEN3_8B, longest=65_000, lora_rank=16)
    most = int(next(remedies(wordy, card(24), 1000)).removeprefix("--set max_prompt_tokens="))
    assert [plan_memory(replace(wordy, longest=n + 1000), card(24)).fits for n in (most, 2 * most)] == [
        True,
        False,
    ]
