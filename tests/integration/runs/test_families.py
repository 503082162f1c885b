"""Each family goes in, trains, and comes out as a model that loads wherever its original does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from families import FAMILIES, ONE_STEP, SIDE_FILES, build_family, load_plainly
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support import plain_log_probs, uneven_examples
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

import tersely
from tersely import InputError
from tersely.learner.learner import Learner
from tersely.models.chat_format import ChatFormat


def scored(model, folder):
    size = ChatFormat.load(str(folder)).vocab_size
    with torch.no_grad():
        return torch.cat([plain_log_probs(model, e.prompt_ids, e.token_ids, size) for e in uneven_examples()])


def tensors_of(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def layout(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors_of(folder).items()}


@pytest.fixture
def learnt(monkeypatch):
    """The learner's own log-probs after each update."""
    found, update = [], Learner.update

    def watched(learner, *arguments):
        result = update(learner, *arguments)
        found.append(torch.cat(learner.log_probs(uneven_examples())))
        return result

    monkeypatch.setattr(Learner, "update", watched)
    return found


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_and_reloads_with_the_learners_log_probs(
    family, train, learnt, tmp_path, name, lora_rank
):
    original = Path(family(name))
    run = train(model=original, **ONE_STEP, settings={"learner.lora_rank": lora_rank})
    moved = (learnt[-1] - scored(load_plainly(original), original)).abs().mean()
    assert moved > 0.02
    torch.testing.assert_close(
        scored(load_plainly(run.folder / "master"), original), learnt[-1], atol=1e-4, rtol=0
    )
    assert (scored(load_plainly(run.model), original) - learnt[-1]).abs().mean() < moved / 4

    assert layout(run.model) == layout(original)
    before, after = tensors_of(original), tensors_of(run.model)
    towers = [key for key in before if any(part in key for part in ("vision", "visual", "projector", "mtp"))]
    assert bool(towers) == bool(FAMILIES[name][1])
    assert all(torch.equal(before[key], after[key]) for key in towers)
    kept = {"config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", *SIDE_FILES}
    assert all((run.model / file).read_bytes() == (original / file).read_bytes() for file in kept)

    assert len({file.stat().st_mode for file in run.model.iterdir()}) == 1  # a server's user reads them all

    if lora_rank:
        adapter = tersely.export(run.folder, tmp_path / "adapter", adapter=True).model
        adapted = PeftModel.from_pretrained(load_plainly(original), adapter)
        torch.testing.assert_close(scored(adapted, original), learnt[-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5", "gemma3"])
def test_a_merge_finds_the_weights_under_any_names(family, train, tmp_path, name):
    run = train(model=family(name), **ONE_STEP)
    start, end = load_plainly(family(name)), load_plainly(run.folder / "master")
    end.generation_config.top_k = None  # transformers 5.17 would refuse to save it
    end.save_pretrained(tmp_path / "elsewhere", save_original_format=False)
    for out, trained in (("a", run.folder), ("b", tmp_path / "elsewhere")):
        merged = tersely.merge(family(name), trained, tmp_path / out, keep=1, scale=0.5, dtype="fp32").model
        for found, *ends in zip(*(m.parameters() for m in (load_plainly(merged), start, end)), strict=True):
            torch.testing.assert_close(found, sum(ends) / 2)
    assert layout(tersely.merge(family(name), run.model, tmp_path / "c").model) == layout(family(name))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mixtral", {"num_local_experts": 11, "num_experts_per_tok": 2}),
        ("qwen2_moe", {"num_experts": 3, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 8}),
    ],
)
def test_other_experts_are_written_back_under_their_own_names(train, learnt, tmp_path, name, sizes):
    original = build_family(tmp_path / name, name, (sizes, None))
    run = train(model=original, **ONE_STEP, settings={"learner.lora_rank": 2})
    before, after = tensors_of(original), tensors_of(run.model)
    assert all(torch.equal(before[key], after[key]) for key in before if ".experts." in key)
    torch.testing.assert_close(
        scored(load_plainly(run.folder / "master"), original), learnt[-1], atol=1e-4, rtol=0
    )


def test_a_model_in_torchs_old_format_trains(family, train, tmp_path):
    original = shutil.copytree(family("qwen2"), tmp_path / "old")
    torch.save(tensors_of(original), original / "pytorch_model.bin")
    (original / "model.safetensors").unlink()
    run = train(model=original, steps=1)
    assert layout(run.model) == layout(family("qwen2"))
    assert not list(run.model.glob("*.bin"))
    assert "license_name: tiny" in (run.model / "README.md").read_text()


def test_gpt_oss_in_mxfp4_trains_and_comes_out_in_bf16(train, tmp_path):
    text, _ = FAMILIES["gpt_oss"]
    original = Path(build_family(tmp_path / "packed", "gpt_oss", (text | {"intermediate_size": 32}, None)))
    plain, tensors = layout(original), {key: t.clone() for key, t in tensors_of(original).items()}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    quantise(original, "mxfp4")
    run = train(model=original, **ONE_STEP, lr=1e-9)
    assert layout(run.model) == plain
    assert "quantization_config" not in (run.model / "config.json").read_text()
    unpacked = AutoModelForCausalLM.from_pretrained(
        original, quantization_config=Mxfp4Config(dequantize=True)
    )
    torch.testing.assert_close(
        scored(load_plainly(run.folder / "master"), original),
        scored(unpacked.float(), original),
        atol=1e-3,
        rtol=0,
    )


def quantise(folder, method):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": method}})
    )


def test_what_cannot_work_is_refused_by_name_before_training(family, train, tmp_path):
    original = shutil.copytree(family("qwen2"), tmp_path / "original")
    quantise(original, "gptq")
    with pytest.raises(InputError, match="quantised with gptq"):
        train(model=original)
    AutoConfig.for_model("t5", vocab_size=20).save_pretrained(original)
    with pytest.raises(InputError, match="family t5, which is not a causal language model"):
        train(model=original)
    assert not (tmp_path / "run").exists()
