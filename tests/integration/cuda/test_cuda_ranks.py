import json
import shutil

import pytest
import torch
from card import FAST, ON_CARD, TOLERANCE
from cuda_on_two_ranks import LEARNERS
from support import (
    assert_log_probs_match,
    plain_gradients,
    plain_log_probs,
    read_jsonl,
    run_on_two_ranks,
    store_in_bf16,
    uneven_examples,
)

from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model
from tersely.models.lora import add_adapters

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(ON_CARD and torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]


def test_two_ranks_match_transformers_and_train_lora_in_bf16(tiny, sums, tmp_path):
    for name in FAST:
        shutil.copytree(tiny(name), tmp_path / name)
    store_in_bf16(tiny("qwen3"), tmp_path / "bf16")
    run_on_two_ranks("cuda_on_two_ranks.py", tmp_path, sums)
    for name, found in torch.load(tmp_path / "results.pt", weights_only=False).items():
        assert_matches_transformers(str(tmp_path / name), found, LEARNERS[name].get("lora_rank"))
    engine = json.loads((tmp_path / "run/run.json").read_text())["engine"]
    assert (engine["sampler"], engine["learner"], engine["precision"]) == ("cuda", "cuda", "bf16")
    first, second = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert first["kl"] == 0 < second["kl"]
    assert second["sampler_gap"] < 0.02


def assert_matches_transformers(folder, found, lora_rank):
    model, examples = load_model(folder, torch.float32), uneven_examples()
    if lora_rank:
        add_adapters(model, lora_rank, alpha=32, seed=0)
        adapters = {
            f"{layer}.lora_{side}.default.weight": matrix
            for layer, adapter in found["adapters"].items()
            for side, matrix in (("A", adapter.down), ("B", adapter.up))
        }
        assert not model.load_state_dict(adapters, strict=False).unexpected_keys
    else:
        model.load_state_dict(found["weights"])
    expected = plain_gradients(folder, examples, model=model)
    torch.testing.assert_close(found["gradients"], expected, atol=TOLERANCE, rtol=0)
    size = ChatFormat.load(folder).vocab_size
    expected = [plain_log_probs(model, e.prompt_ids, e.token_ids, size) for e in examples]
    torch.testing.assert_close(found["log_probs"], expected, atol=TOLERANCE, rtol=0)
    assert_log_probs_match(folder, found["groups"], tolerance=TOLERANCE, model=model)
