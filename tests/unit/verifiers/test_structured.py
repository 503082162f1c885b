"""The verifiers exact, json and tool-call."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tersely
from tersely import InputError


def grade(verifier, reply, gold=None, row=None, **options):
    return tersely.grade(reply, gold, row=row, verifier=verifier, settings={"verifier": options})


@pytest.mark.parametrize(
    ("reply", "gold", "status"),
    [
        *(
            (reply, "billing", "correct")
            for reply in (
                " Billing\n",
                '"billing"',
                "“billing”",
                "`billing`",
                "```text\nbilling\n```",
                "<label> 'BILLING' </label>",
                "<think>refund?</think>billing",
            )
        ),
        *(
            (reply, "billing", "wrong")
            for reply in (
                "not billing",
                "billing or refund",
                "<a>refund</a><a>billing</a>",
                '"refund" "billing"',
                "billing.",
            )
        ),
        ("<think>billing", "billing", "no_answer"),
        ("<think>billing</think>", "billing", "no_answer"),
        ("STRASSE", "Straße", "correct"),
        ("cafe\u0301", "café", "correct"),
        ('"hi"', '"hi"', "correct"),
        ("3", 3.0, "correct"),
        ("0.5", "1/2", "wrong"),
        ("True", True, "correct"),
        ("N/A", "n/a", "correct"),
    ],
)
def test_exact(reply, gold, status):
    assert grade("exact", reply, gold).status == status


GOLD = {"n": 1, "tags": ["a", None], "to": {"ok": True}}
TEXT = json.dumps(GOLD)


@pytest.mark.parametrize("gold", [GOLD, TEXT, str(GOLD), f"```json\n{TEXT}\n```"])
def test_json_is_compared_by_value_however_the_gold_is_stored(gold):
    for reply in (
        '{"to": {"ok": true}, "tags": ["a", null], "n": 1.0}',
        f'```json\n{{"n": 2}}\n```\nNo:\n```json\n{TEXT}\n```',
        f"It is {TEXT}, see [1] and {{note}}.",
    ):
        assert grade("json", reply, gold).correct


@pytest.mark.parametrize(
    ("reply", "status", "reason"),
    [
        (TEXT.replace("1", "true"), "wrong", "`n` is a boolean, and should be a number."),
        (TEXT.replace("true", "1"), "wrong", "`to.ok` is a number"),
        (TEXT.replace("1", '"1"'), "wrong", "`n` is a string"),
        (TEXT.replace("1", "1.00000000000000000001"), "wrong", "which is wrong"),
        (TEXT.replace('"a", null', 'null, "a"'), "wrong", "`tags[0]` is null"),
        (TEXT.replace('"n"', '"m"'), "wrong", 'lacks the key "n"'),
        (TEXT.replace('"n"', '"m": 0, "n"'), "wrong", 'should not have the key "m"'),
        (f"[{TEXT}]", "wrong", "is a list"),
        (f'{TEXT} or {{"n": 2}}', "wrong", "lacks"),
        (TEXT.replace('"n"', '"n": 2, "n"'), "no_answer", "same key twice"),
        (f'{{"broken": oops, "inner": {TEXT}}}', "no_answer", "no valid JSON"),
        (str(GOLD), "no_answer", "double quotes"),
        ("[" * 100_000, "no_answer", "too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_other_json_is_told_why_it_fails(reply, status, reason):
    found = grade("json", reply, GOLD)
    assert found.status == status
    assert reason in found.reason


@given(
    st.dictionaries(
        st.text(),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text('a{}[]"\\`\n'),
            lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner),
            max_leaves=6,
        ),
        max_size=3,
    )
)
def test_any_object_equals_itself_in_prose(value):
    assert grade("json", f"Here it is:\n{json.dumps(value, indent=1)}\nDone.", value).correct


def test_json_fields_schema_and_nulls(tmp_path):
    reply = '{"n": 1, "to": {"ok": true, "more": 0}}'
    assert grade("json", reply, GOLD, fields="n,to.ok").correct
    assert "lacks the field 'tags'" in grade("json", reply, GOLD, fields=["tags"]).reason
    with pytest.raises(InputError, match="gold lacks the field 'm'"):
        grade("json", reply, GOLD, fields="m")

    schema = {"required": ["n"], "patternProperties": {"^n.*$": {"type": "integer"}}}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    for form in (schema, json.dumps(schema), str(tmp_path / "schema.json")):
        assert grade("json", reply, schema=form).correct
        assert "$.n: 'x' is not of type 'integer'" in grade("json", '{"n": "x"}', schema=form).reason
    assert not grade("json", reply, GOLD, schema=schema).correct
    with pytest.raises(InputError, match="no JSON Schema"):
        grade("json", reply, schema={"type": "whole"})

    assert [grade("json", "{}", {"a": None}, ignore_nulls=flag).correct for flag in (False, True)] == [
        False,
        True,
    ]


def test_a_schema_fetches_nothing(server, monkeypatch):
    fetched = []
    monkeypatch.setattr("urllib.request.urlopen", fetched.append)
    assert grade("json", "{}", schema={"$ref": server.url}).status == "error"
    assert not fetched


ARGUMENTS = '{"city": "Oslo", "zip": "150", "days": [1, 2.0]}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"properties": {"zip": {"type": "string"}}}},
    }
]


def calling(*calls, content=None):
    made = [
        {"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls
    ]
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": content, "tool_calls": made}]
    return {"messages": turns, "tools": TOOLS}


FORMS = {
    "Qwen3": f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>",
    "Llama 3": "<|python_tag|>" + CALL.replace("arguments", "parameters"),
    "Mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    "older Mistral": f"[TOOL_CALLS] [{CALL}]",
    "gpt-oss": f"to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
    "DeepSeek": f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n"
    f"```<｜tool▁call▁end｜>",
    "Gemma 4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2],zip:<|"|>150<|"|>}<tool_call|>',
    "Qwen3.5": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=zip>\n150\n"
    "</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
    "GLM": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value><arg_key>zip</arg_key>"
    "<arg_value>150</arg_value><arg_key>days</arg_key><arg_value>[1, 2]</arg_value></tool_call>",
    "invoke": '<invoke name="weather">\n<parameter name="city" string="true">Oslo</parameter>'
    '<parameter name="zip">150</parameter><parameter name="days">[1,2]</parameter></invoke>',
    "Python": "<|tool_call_start|>[weather(city='Oslo', zip='150', days=[1, 2])]<|tool_call_end|>",
    "OpenAI": json.dumps({"tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_call_is_read_in_each_familys_form(form):
    row = calling(("weather", ARGUMENTS))
    assert grade("tool-call", FORMS[form], row=row).correct
    found = grade("tool-call", FORMS[form].replace("Oslo", "Rome"), row=row)
    assert found.reason == 'In the call to weather, `arguments.city` is "Rome", which is wrong.'


def test_the_calls_must_be_the_golds_in_any_order():
    row, other = (
        calling(("time", {"zone": None}), ("weather", ARGUMENTS)),
        '{"name": "time", "arguments": {}}',
    )
    assert grade("tool-call", f"{CALL}\n{other}", row=row).correct
    assert grade("tool-call", CALL, row=row).reason == "The reply leaves out a call."
    assert grade("tool-call", f"[{CALL}, {other}, {CALL}]", row=row).status == "wrong"
    assert grade("tool-call", f"<think>{CALL}{other}</think>Sunny.", row=row).status == "no_answer"
    assert grade("tool-call", CALL, f"[{CALL}]", row={"tools": TOOLS}).correct


def test_where_the_gold_makes_no_call_the_reply_must_make_none():
    row = calling(content="Hello!")
    statuses = [grade("tool-call", reply, row=row).status for reply in ("Hi.", CALL, "", '<tool_call>{"na')]
    assert statuses == ["correct", "wrong", "no_answer", "no_answer"]
