import pytest
import torch
from families import FAMILIES, load_plainly
from safetensors.torch import load_file, save_file
from support import BOS, CPU, assert_log_probs_match, gradients, store_in_bf16, uneven_examples

from tersely.algorithms.losses import Clipped
from tersely.hardware import matmul
from tersely.hardware.device import Hardware
from tersely.inference.build import build_sampler
from tersely.inference.paths import open_saved_model
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.learner.learner import Learner
from tersely.learner.settings import LearnerSettings
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model
from tersely.models.saved.original import load_frozen

REQUESTS = [Request((BOS, 6, 7, 8 + seed), 2, 9, seed) for seed in range(2)]


def addresses(tensors):
    return {tensor.data_ptr() for tensor in tensors if tensor.ndim == 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sampler_and_a_lora_learner_read_the_weights_where_they_were_loaded(family, dtype):
    model, chat, hardware = (
        load_frozen(family("smollm3")),
        ChatFormat.load(family("smollm3")),
        Hardware(CPU.device, dtype),
    )
    loaded = addresses(model.parameters())
    learner = Learner(model, chat, LearnerSettings(lora_rank=2), hardware)
    weights = build_sampler(learner.model, chat, SamplerSettings(), hardware).runner.weights
    linears = [getattr(one, name) for one in weights.layers for name in ("qkv", "output", "gate_up", "down")]
    read = [weights.embedding, weights.head, *(own.weight for one in linears for own in one.matmuls)]
    assert addresses(stacked.tensor for stacked in read) == loaded
    assert addresses(weight for weight in model.parameters() if not weight.requires_grad) == loaded
    assert {stacked.tensor.dtype for stacked in read} == {torch.bfloat16}


@pytest.mark.parametrize("name", [*FAMILIES, "mamba"])
def test_weights_that_stay_in_bf16_give_the_log_probs_of_fp32(family, tiny, tmp_path, monkeypatch, name):
    folder = store_in_bf16(tiny(name), tmp_path / name) if name == "mamba" else family(name)
    read, choose = [], matmul.multiply_few
    monkeypatch.setattr(
        matmul, "multiply_few", lambda x, weight: read.append(weight.dtype) or choose(x, weight)
    )
    groups = open_saved_model(folder, ChatFormat.load(folder), SamplerSettings(), CPU).generate(
        REQUESTS, Sampling()
    )
    assert (torch.bfloat16 in read) == (name != "mamba")
    assert_log_probs_match(folder, groups, model=load_plainly(folder))


@pytest.mark.parametrize("name", ["smollm3", "qwen2", "gemma3"])
def test_lora_on_bf16_weights_has_the_gradients_of_lora_on_their_fp32_copy(family, name):
    def run(model):
        learner = Learner(model, ChatFormat.load(family(name)), LearnerSettings(lora_rank=2), CPU)
        learner.update(uneven_examples(), Clipped(), lr=0.01)
        learner.backward(uneven_examples(), Clipped())
        return gradients(model)

    narrow, wide = run(load_frozen(family(name))), run(load_model(family(name), torch.float32))
    torch.testing.assert_close(narrow, wide, atol=1e-4, rtol=1e-3)


def test_a_tensor_that_the_files_keep_in_fp32_is_not_rounded(tiny, tmp_path):
    folder, name = store_in_bf16(tiny("qwen2"), tmp_path / "model"), "model.norm.weight"
    exact = load_file(f"{tiny('qwen2')}/model.safetensors")[name]
    assert not torch.equal(exact.bfloat16().float(), exact)
    tensors = {key: tensor.clone() for key, tensor in load_file(f"{folder}/model.safetensors").items()}
    save_file(tensors | {name: exact}, f"{folder}/model.safetensors", {"format": "pt"})
    assert torch.equal(load_frozen(folder).get_parameter(name), exact)
