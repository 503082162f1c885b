import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import TEMPLATE, build_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tersely
from tersely import InputError
from tersely.algorithms.merging import merge
from tersely.algorithms.merging.merge import Cutoff
from tersely.models.saved import entries


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(entries, "_PIECE_ENTRIES", 500)
    monkeypatch.setattr(merge, "_SHARD_BYTES", 20_000)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def perturbed(base, folder):
    model = load(base)
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            weight += 1e-2 * (1 + index % 3) * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="30KB")
    return folder


def assert_merged(out, base, trained, keep=0.25, scale=0.7, per_tensor=False):
    def largest(update):
        kept = torch.zeros_like(update)
        where = update.abs().topk(round(keep * len(update))).indices
        kept[where] = update[where]
        return kept

    start, end, found = ([w.detach().flatten() for w in m.parameters()] for m in (base, trained, load(out)))
    updates = [after - before for before, after in zip(start, end, strict=True)]
    kept = torch.cat([largest(update) for update in (updates if per_tensor else [torch.cat(updates)])])
    torch.testing.assert_close(torch.cat(found), torch.cat(start) + scale * kept, atol=1e-6, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"per_tensor": True}, {"keep": 1, "scale": 0.5}])
def test_merging_equals_the_direct_computation(tiny, tmp_path, architecture, options):
    base = tiny(architecture)
    result = tersely.merge(base, perturbed(base, tmp_path / "trained"), tmp_path / "out", **options)
    assert_merged(result.model, load(base), load(tmp_path / "trained"), **options)
    assert result.entries == load(base).num_parameters()
    assert result.changed == pytest.approx(options.get("keep", 0.25) * result.entries, abs=10)
    assert len(list(result.model.glob("*.safetensors"))) > 1
    assert AutoTokenizer.from_pretrained(result.model).chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("keep", "kept"), [(0.01, []), (0.25, [1, 4]), (0.5, [0, 1, 3, 4]), (0.99, list(range(8)))]
)
def test_ties_do_not_stretch_the_share(keep, kept):
    pieces = torch.tensor([[1.0, -3, 0, -1], [2, 1, 1, 0]])
    cutoff = Cutoff(lambda: pieces, keep)
    assert torch.cat([cutoff.mask(piece) for piece in pieces]).nonzero()[:, 0].tolist() == kept


def test_a_bf16_base_with_a_stored_tied_head_loses_no_update(tiny, tmp_path):
    base = tmp_path / "base"
    load(tiny()).bfloat16().save_pretrained(base)
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, base / "model.safetensors"
    )
    out = tersely.merge(base, perturbed(base, tmp_path / "trained"), tmp_path / "out", dtype="fp32").model
    assert_merged(out, load(base), load(tmp_path / "trained"))
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"


def test_a_lora_run_merges_by_its_folder(train, tiny, tmp_path):
    run = train(settings={"learner.lora_rank": 2})
    out = tersely.merge(tiny(), run.folder, tmp_path / "out").model
    assert_merged(out, load(tiny()), load(run.model))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (
            "qwen2",
            {"alpha_pattern": {"q_proj": 3}, "rank_pattern": {"v_proj": 4}, "modules_to_save": ["lm_head"]},
        ),
        ("llama", {"use_rslora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_a_peft_adapter_merges_as_peft_reads_it(tiny, tmp_path, architecture, options):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    adapted = get_peft_model(load(tiny(architecture)), config)
    adapted.save_pretrained(tmp_path / "adapter")
    out = tersely.merge(tiny(architecture), tmp_path / "adapter", tmp_path / "out").model
    assert_merged(out, load(tiny(architecture)), adapted.merge_and_unload())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"intermediate_size": 40}, r"'model.layers.0.mlp.down_proj.weight' is \[32, 48\] in the base"),
        ({"num_hidden_layers": 1}, "'model.layers.1.input_layernorm.weight' is in the base model but not"),
    ],
)
def test_mismatched_models_are_refused_by_tensor(tiny, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        tersely.merge(tiny(), build_model(tmp_path / "other", **overrides), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_input_loses_nothing(tiny, tmp_path):
    trained = perturbed(tiny(), tmp_path / "trained")
    with pytest.raises(InputError, match="'keep'"):
        tersely.merge(tiny(), trained, tmp_path / "out", keep=25)
    with pytest.raises(InputError, match="not empty"):
        tersely.merge(tiny(), trained, trained)
    next(trained.glob("*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="Save the model again"):
        tersely.merge(tiny(), trained, tmp_path / "out")
