"""The model sees the prompt that the user wrote, under the real chat templates that TRL ships."""

import functools
import json
from pathlib import Path

import pytest
import trl
from support import ROOT, build_literate_model, read_jsonl, write_jsonl

import tersely
from tersely import InputError
from tersely.chat.messages import PromptSettings
from tersely.data.columns import Columns
from tersely.data.loading import read_problems
from tersely.models.chat_format import ChatFormat

CASES = ROOT / "tests/cases/prompts"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
# SmolLM3's own template is not among TRL's. This has what it does with roles, calls and earlier turns.
LIKE_SMOLLM3 = (
    "{% if messages[0].role == 'system' %}[{{ messages[0].content }}]{% endif %}{{ tools or '' }}"
    "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}{{ m.role }}:{{ m.content }}<end>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
FAMILIES = [
    *("smollm3", "smollm2", "llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_thinking_2507"),
    *(
        "qwen3_5_think",
        "qwen3_5_nothink",
        "deepseek_r1_distill",
        "deepseekv3",
        "gemma3",
        "gemma4",
        "gemma4_v10",
    ),
    *("gptoss", "mistral_medium_3_5", "glm4moe"),
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Zdescribed", "parameters": PARAMETERS},
    }
]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, text):
    return turn("tool", text, tool_call_id=f"call0000{number}", name="weather")


ASKED = turn("user", "Zasked")
PARALLEL = turn(
    "assistant", "Zlooking", tool_calls=[call(1, "Zoslo"), call(2, "Zrome")], reasoning_content="Hm."
)
CONVERSATIONS = {
    "developer": [turn("developer", "Zrule"), ASKED],
    "two system messages": [turn("system", "Zfirst"), turn("system", "Zsecond"), ASKED],
    "system and developer": [turn("system", "Zfirst"), turn("developer", "Zrule"), ASKED],
    "a later system message": [
        turn("system", "Zfirst"),
        ASKED,
        turn("assistant", "Zsaid"),
        turn("system", "Zlate"),
        turn("user", "Zagain"),
    ],
    "earlier turns": [ASKED, turn("assistant", "Zsaid", reasoning_content="Hm."), turn("user", "Zagain")],
    "parallel calls": [turn("developer", "Zrule"), ASKED, PARALLEL, result(1, "Zcold"), result(2, "Zwarm")],
    "calls and a reply": [
        ASKED,
        PARALLEL,
        result(1, "Zcold"),
        result(2, "Zwarm"),
        turn("assistant", "Zsaid"),
        turn("user", "Zagain"),
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def folder(name):
        template = LIKE_SMOLLM3 if name == "smollm3" else (TEMPLATES / f"{name}.jinja").read_text()
        return build_literate_model(
            tmp_path_factory.mktemp(name), template=template, max_position_embeddings=8192
        )

    return folder


def shown(folder, messages, tools=(), **settings):
    chat = ChatFormat.load(folder, PromptSettings(**settings))
    return chat.tokenizer.decode(chat.prompt(messages, tools).token_ids)


def read(path, **columns):
    return read_problems(str(path), Columns(**columns), purpose="train").problems


@pytest.mark.parametrize("family", FAMILIES)
def test_every_message_is_in_the_prompt_once(model, family):
    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if "calls" in name else ()
        text = shown(model(family), messages, tools, system="Zflag")
        written = json.dumps([messages, tools, "Zflag"]).split('"')
        assert {
            mark: text.count(mark) for mark in written if mark.startswith("Z") and text.count(mark) != 1
        } == {}, name


def test_a_role_that_the_template_skips_is_refused_with_its_line(model, tmp_path):
    rows = [{"messages": [turn("narrator", "Long ago."), ASKED], "answer": 1}]
    with pytest.raises(InputError, match=r"line 1 .*leaves out a message with the role 'narrator'"):
        tersely.evaluate(
            model("qwen3"), write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", max_tokens=2
        )


def test_a_conversation_that_the_template_shows_whole_is_left_as_it_is(model):
    chat, messages = ChatFormat.load(model("qwen3")), CONVERSATIONS["a later system message"]
    plain = chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert shown(model("qwen3"), messages) == plain


def test_parallel_calls_keep_their_own_results_where_a_turn_takes_one_call(model):
    text = shown(model("gptoss"), [ASKED, PARALLEL, result(2, "Zwarm"), result(1, "Zcold")], TOOLS)
    assert sorted(["Zoslo", "Zcold", "Zrome", "Zwarm"], key=text.find) == ["Zoslo", "Zcold", "Zrome", "Zwarm"]
    assert text.count("to=functions.weather") == 2


@pytest.mark.parametrize("family", ["smollm3", "gemma3", "gptoss", "qwen3"])
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_an_earlier_turns_thinking_is_the_templates_to_show(model, tmp_path, family, field):
    messages = [ASKED, turn("assistant", "Zsaid", **{field: "Zthought"}), turn("user", "Zagain")]
    (problem,) = read(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "answer": 1}]))
    assert "Zthought" not in shown(model(family), problem.messages)
    calling = turn("assistant", "", tool_calls=[call(1, "Zoslo")], **{field: "Zthought"})
    (problem,) = read(
        write_jsonl(tmp_path / "b.jsonl", [{"messages": [ASKED, calling, result(1, "Zcold")], "answer": 1}])
    )
    assert ("Zthought" in shown(model(family), problem.messages, TOOLS)) == (family in ("gptoss", "qwen3"))


def test_the_columns_system_and_history_are_part_of_the_prompt(tmp_path):
    expected = (
        turn("system", "Give prices in cents."),
        turn("user", "A pencil costs 15 cents. What do two cost?"),
        turn("assistant", "30 cents."),
        turn("user", "And for four of them?"),
    )
    assert read(CASES / "system_history.jsonl")[0].messages == expected
    history = json.dumps([[expected[1]["content"], "30 cents."]]).replace('"', '""')
    rows = f'Give prices in cents.,"{history}",And for four of them?,60\n,,Why?,1'
    (tmp_path / "a.csv").write_text(f"System Prompt,history,question,answer\n{rows}")
    assert [problem.messages for problem in read(tmp_path / "a.csv")] == [expected, (turn("user", "Why?"),)]
    assert read(tmp_path / "a.csv", system=False, history=False)[0].messages == expected[3:]


@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill"])
def test_a_response_goes_on_from_an_assistants_opening_words(model, family):
    problem = read(CASES / "prefill.jsonl")[0]
    assert problem.solution is None
    assert shown(model(family), problem.messages).endswith("Let me work it out.\n<think>")
    assert ChatFormat.load(model(family)).prompt(problem.messages).opens_thinking
    assert shown(model(family), [ASKED, turn("assistant", "<think>\nSo")]).count("<think>") == 1


def test_opening_words_are_graded_with_the_response(tiny, tmp_path):
    seen = []
    rows = [{"prompt": [turn("user", "1+1?"), turn("assistant", "1+1=")], "answer": "2"}]
    options = {
        "verifier": lambda reply, row: seen.append(reply) or True,
        "settings": {"verifier.isolation": "none"},
    }
    tersely.evaluate(tiny(), rows, tmp_path / "out", samples=16, max_tokens=64, **options)
    plain = [
        r for r in read_jsonl(tmp_path / "out/samples.jsonl") if r["correct"] and "think" not in r["response"]
    ]
    assert plain
    assert all(f"1+1={row['response']}".strip() in seen for row in plain)


def test_a_whole_reply_at_the_end_is_still_no_opening(tmp_path):
    rows = [{"prompt": [ASKED, turn("assistant", "So \\boxed{4}.")]}]
    (problem,) = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (problem.messages, problem.gold) == ((ASKED,), "4")


def test_a_server_is_not_asked_to_go_on_from_opening_words(server, tmp_path):
    with pytest.raises(InputError, match="opening words"):
        tersely.evaluate("m", CASES / "prefill.jsonl", tmp_path / "out", url=server.url)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_prompt_that_is_already_rendered_is_refused(model, tmp_path, family):
    text = ChatFormat.load(model(family)).tokenizer.apply_chat_template(
        [ASKED], tokenize=False, add_generation_prompt=True
    )
    path = write_jsonl(
        tmp_path / "a.jsonl", [*read_jsonl(CASES / "templated.jsonl"), {"prompt": text, "answer": 1}]
    )
    with pytest.raises(InputError, match="has a chat template written into it"):
        read(path)


@pytest.mark.parametrize("family", ["qwen3_5_nothink", "gemma4", "gemma4_v10", "mistral_medium_3_5"])
def test_a_model_that_thinks_only_when_asked_is_shortened_only_in_a_named_mode(model, sums, tmp_path, family):
    with pytest.raises(InputError, match=r"off by default.*prompt\.template_kwargs\.\w+=") as refusal:
        tersely.shorten(
            model(family), sums, tmp_path / "run", max_tokens=4, steps=1, settings={"eval.max_tokens": 4}
        )
    assert ("enable_thinking=true" in str(refusal.value)) == ("mistral" not in family)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "variables"),
    [
        ("qwen3", {}),
        ("qwen3_5_think", {}),
        ("gptoss", {}),
        ("llama3", {}),
        ("gemma4", {"enable_thinking": False}),
    ],
)
def test_other_models_need_no_mode(model, family, variables):
    from tersely.models.template import check_mode_is_chosen

    assert (
        check_mode_is_chosen(
            ChatFormat.load(model(family), PromptSettings(template_kwargs=variables)), [ASKED]
        )
        is None
    )
