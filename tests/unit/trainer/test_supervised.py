import pytest
from support import END, TEMPLATE, build_literate_model, load_problems, write_jsonl

import tersely
from tersely.config.schema import SftConfig
from tersely.data.columns import Columns
from tersely.models.chat_format import ChatFormat
from tersely.trainer.supervised import worked_examples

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
