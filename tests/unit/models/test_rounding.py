import itertools

import pytest
import torch
from safetensors.torch import load_file
from support import BOS, CPU, export, load_learner, store_in_bf16, uneven_examples

from tersely.algorithms.losses import Clipped
from tersely.core.values import Example
from tersely.hardware.device import Hardware
from tersely.inference.build import build_sampler
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.rounding import round_matrix

BF16 = Hardware(CPU.device, torch.bfloat16)


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return lambda architecture: store_in_bf16(tiny(architecture), tmp_path / architecture)


def test_a_bf16_value_stays_and_fp32_is_never_touched():
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(round_matrix("w", weight.float(), torch.bfloat16), weight)
    assert round_matrix("w", wide := weight.float(), torch.float32) is wide


@pytest.mark.parametrize("share", [0.01, -0.01, 0.3])
def test_an_update_within_an_interval_tips_that_share_of_the_weights(share):
    weight = torch.full((1024, 1024), 1.5) * torch.tensor([1, -1]).repeat(512)
    interval = 2**-7
    rounded = round_matrix("w", weight + share * interval, torch.bfloat16).float()
    assert (rounded - weight).abs().max() == interval
    assert float((rounded - weight).mean()) == pytest.approx(share * interval, rel=0.05)
    assert not torch.equal(round_matrix("other", weight + share * interval, torch.bfloat16).float(), rounded)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
def test_small_updates_move_a_bf16_sampler_as_they_move_an_fp32_one(checkpoint, architecture, lora_rank):
    """An update is a small part of a rounding interval. Only what matmuls read may move."""
    folder = checkpoint(architecture)
    requests = [Request((BOS, *ids), 1, 1, seed=0) for ids in itertools.product(range(6, 15), repeat=3)]

    def movement(hardware):
        learner = load_learner(folder, hardware, lora_rank=lora_rank)
        for name, weight in learner.model.named_parameters():
            weight.requires_grad &= weight.ndim == 2 and not any(
                word in name for word in ("wpe", "embed", "wte")
            )
        sampler = build_sampler(learner.model, ChatFormat.load(folder), SamplerSettings(), hardware)

        def sampled():
            sampler.load_weights(learner.weights())
            return [group[0] for group in sampler.generate(requests, Sampling(temperature=0))]

        before = sampled()
        examples = [Example(own.request.prompt_ids, tuple(own.token_ids)) for own in before]
        learnt = torch.cat(learner.log_probs(examples))
        learner.update(examples, Clipped(), lr=3e-5)
        pairs = [
            (old, new) for old, new in zip(before, sampled(), strict=True) if old.token_ids == new.token_ids
        ]
        in_sampler = sum(new.log_probs[0] - old.log_probs[0] for old, new in pairs) / len(pairs)
        return in_sampler, float((torch.cat(learner.log_probs(examples)) - learnt).mean())

    assert movement(BF16) == pytest.approx(movement(CPU), rel=0.4)


def test_the_offsets_stay_out_of_the_weights_and_the_export(checkpoint, tmp_path):
    folder = checkpoint("qwen2")
    learner = load_learner(folder, BF16)
    learner.update(uneven_examples(), Clipped(), lr=0)
    export(learner, tmp_path / "export")
    original = {name: weight.float() for name, weight in load_file(f"{folder}/model.safetensors").items()}
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), original, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
def test_lora_in_bf16_exports_an_fp32_model_unrounded(tiny, tmp_path, architecture):
    export(load_learner(tiny(architecture), BF16, lora_rank=2), tmp_path)
    weights = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path, tiny(architecture)))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
