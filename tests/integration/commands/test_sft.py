import pytest
import torch
from support import END, plain_log_probs, read_jsonl
from transformers import AutoModelForCausalLM

import tersely
from tersely import InputError
from tersely.models.chat_format import ChatFormat

FP32 = {"hardware.precision": "fp32"}


def test_bare_answers_are_refused(tiny, sums, tmp_path):
    with pytest.raises(InputError, match=r"columns\.solution=NAME"):
        tersely.sft(tiny(), sums, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_loss_is_the_mean_over_solution_tokens(tiny, worked, tmp_path):
    run = tersely.sft(tiny(), worked, tmp_path / "run", settings=FP32)
    model, chat = AutoModelForCausalLM.from_pretrained(tiny()), ChatFormat.load(tiny())
    prompts = [chat.prompt([{"role": "user", "content": r["question"]}]) for r in read_jsonl(worked)]
    found = [plain_log_probs(model, p.token_ids, (*chat.encode("=2"), END), chat.vocab_size) for p in prompts]
    assert [row["loss"] for row in run.metrics] == [pytest.approx(-torch.cat(found).mean().item(), abs=1e-5)]


def test_the_model_learns_the_solutions_and_resumes_exactly(tiny, worked, tmp_path):
    def run(out, **options):
        options |= {"batch_size": 4, "epochs": 12, "lr": 5e-3, "extract": "last-number", "eval_data": worked}
        return tersely.sft(tiny(), worked, tmp_path / out, settings=FP32 | {"eval.max_tokens": 8}, **options)

    whole = run("whole")
    assert len(whole.metrics) == 30
    assert whole.metrics[-1]["eval_pass_at_1"] > 0.9
    run("broken", steps=4)
    weights = [(r.model / "model.safetensors").read_bytes() for r in (whole, run("broken", resume=True))]
    assert weights[0] == weights[1]
