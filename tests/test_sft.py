import pytest
import torch
from support import END, TEMPLATE, build_literate_model, plain_log_probs, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

import tersely
from tersely import InputError
from tersely.config.schema import SftConfig
from tersely.engines.chat_format import ChatFormat
from tersely.problems.columns import Columns
from tersely.problems.loading import load_problems
from tersely.training.supervised import worked_examples

FP32 = {"hardware.precision": "fp32"}
THOUGHT = "<think>\nadd\n</think>\n\n#### 2"


def examples_of(folder, rows, *, opens=False, **options):
    template = TEMPLATE.replace("a:", "a:<think>\n") if opens else TEMPLATE
    chat = ChatFormat.load(build_literate_model(folder / "model", template=template))
    problems = load_problems(
        str(write_jsonl(folder / "d.jsonl", rows)), Columns(), purpose="train", graded=False
    )
    config = SftConfig(model="", data="d", profile="cpu", recipe="sft", **options)
    return chat, worked_examples(problems, chat, config)


def conversation(**reply):
    return {"messages": [{"role": "user", "content": "1+1?"}, {"role": "assistant", **reply}]}


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "1+1?", "solution": THOUGHT},
        {"question": "1+1?", "final_answer": 2, "r1_solution_1": THOUGHT.removeprefix("<think>\n")},
        {"instruction": "1+1?", "input": "", "output": THOUGHT},
        {"question": "1+1?", "reasoning": "add", "response": "#### 2"},
        conversation(content=THOUGHT),
        conversation(content="#### 2", reasoning_content="add"),
    ],
)
def test_thinking_reaches_the_labels_though_the_template_strips_it(tmp_path, row, opens):
    chat, (example,) = examples_of(tmp_path, [row], opens=opens)
    assert chat.decode(example.prompt_ids + example.token_ids) == f"<s>u:1+1?<end>a:{THOUGHT}"
    assert "add" in chat.decode(example.token_ids)
    assert example.token_ids[-1] == END


def test_thinking_that_the_prompt_opens_is_closed(tmp_path):
    chat, (example,) = examples_of(tmp_path, [{"question": "1+1?", "answer": "add\n#### 2"}], opens=True)
    assert tersely.grade(chat.decode(example.token_ids), "2", opens_thinking=True).correct


def test_a_solution_needs_no_gold(tmp_path):
    proof = "since both are even their sum is even " * 5
    chat, (example,) = examples_of(tmp_path, [{"question": "Prove it.", "solution": proof}])
    assert chat.decode(example.token_ids) == proof.strip()


def test_overlong_solutions_are_listed_and_left_out(tmp_path, caplog):
    rows = [{"question": "?", "answer": 2, "solution": text} for text in ("2", "2" * 50, None)]
    assert len(examples_of(tmp_path, rows, max_length=20)[1]) == 1
    assert "over 20 tokens (1): 2." in caplog.text
    assert "1 problems that have no worked solution" in caplog.text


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
