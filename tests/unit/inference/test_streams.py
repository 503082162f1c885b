"""Streams, errors inside a 200, rate limits, switches that a server ignores, and where a key may go."""

import json

import pytest
from chat_server import completion
from support import ROOT, read_jsonl

import tersely
from tersely import InputError, ServiceError
from tersely.chat.models import Endpoint
from tersely.storage.files import read_record
from tersely.storage.records import RunRecord

KEY = "sk-made-up-0123456789"
END = [
    {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"completion_tokens": 9}},
]


@pytest.fixture
def evaluate(server, sums, tmp_path):
    def run(out="eval", data=sums, control=None, **settings):
        settings = {"endpoint.concurrency": 1, "extract": "last-number"} | settings
        return tersely.evaluate(
            "m", data, tmp_path / out, url=server.url, samples=1, control=control, settings=settings
        )

    return run


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def stream(*chunks, done=True):
    events = [
        ": keep-alive",
        *(f"data: {json.dumps(c, ensure_ascii=False)}" for c in chunks),
        *["data: [DONE]"] * done,
    ]
    return (
        200,
        "".join(f"{event}\r\n\r\n" for event in events).encode(),
        {"Content-Type": "text/event-stream"},
    )


def test_a_gateway_that_ends_silent_requests_gets_a_stream(server, evaluate, waits, tmp_path):
    pieces = (
        delta(reasoning="One\u2028"),
        delta(reasoning="and one."),
        delta(content="It is "),
        delta(content="2"),
    )
    server.respond = lambda body: stream(*pieces, *END) if body.get("stream") else (504, b"<html>", {})
    result = evaluate()
    assert (result.pass_at_1, result.mean_tokens) == (1, 9)
    assert (
        read_jsonl(tmp_path / "eval/samples.jsonl")[0]["response"]
        == "<think>\nOne\u2028and one.\n</think>\n\nIt is 2"
    )


@pytest.mark.parametrize("second_index", [1, 0])
def test_streamed_calls_are_put_together(server, evaluate, second_index):
    def piece(index, arguments, name=None):
        return delta(
            tool_calls=[{"index": index, "id": name, "function": {"name": name, "arguments": arguments}}]
        )

    server.respond = lambda _: stream(
        piece(0, '{"x"', "f"), piece(0, ": 1}"), piece(second_index, "{}", "g"), *END
    )
    gold = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
    rows = [{"question": "Call.", "answer": gold, "tools": [{"name": "f"}, {"name": "g"}]}]
    assert evaluate(data=rows, verifier="tool-call").pass_at_1 == 1


@pytest.mark.parametrize(
    "failure",
    [
        (200, {"error": {"code": 502, "message": "The provider is down."}}, {}),
        stream(delta(content="3"), {"error": {"code": "server_error", "message": "Lost."}}),
        stream(delta(content="3"), done=False),
    ],
)
def test_a_failure_with_status_200_is_tried_again(server, evaluate, waits, failure):
    server.script, server.respond = [failure], lambda _: completion("2")
    assert (evaluate().pass_at_1, len(server.requests)) == (1, 11)


@pytest.mark.parametrize(
    "words", ["Unknown field stream_options.", "You may not stream this model.", "No.", None]
)
def test_a_server_that_cannot_stream_or_count_a_stream_is_asked_for_whole_answers(server, evaluate, words):
    def respond(body):
        if "stream_options" in body and words:
            return 400, {"error": words}, {}
        return stream(delta(content="2"), END[0]) if body.get("stream") else completion("2")

    server.respond = respond
    assert evaluate().mean_tokens == 5
    assert server.requests[0]["stream"]
    assert len(server.requests) <= 12


def test_a_rate_limit_is_waited_out_for_minutes(server, evaluate, waits):
    server.respond = lambda _: completion("2") if sum(waits) > 200 else (429, {}, {"Retry-After": 1})
    assert evaluate().pass_at_1 == 1
    server.respond = lambda _: (429, {}, {})
    with pytest.raises(ServiceError, match="429"):
        evaluate("other")


def test_a_full_context_is_named_without_advice_about_retries(server, evaluate):
    words = "This model's maximum context length is 16 tokens. However, your messages resulted in 40 tokens."
    server.respond = lambda _: (400, {"error": {"message": words}}, {})
    with pytest.raises(InputError, match="fills the server's context") as refusal:
        evaluate()
    assert "retries" not in str(refusal.value)


@pytest.mark.parametrize("setting", ["eval.top_k", "eval.min_p", "prompt.template_kwargs.style"])
def test_what_ollama_ignores_is_refused(server, evaluate, setting):
    status, answer, headers = completion("2")
    server.respond = lambda _: (status, answer | {"system_fingerprint": "fp_ollama"}, headers)
    assert evaluate("plain").pass_at_1 == 1
    with pytest.raises(InputError, match=f"Ollama, which ignores {setting}"):
        evaluate(**{setting: 0.1 if "min_p" in setting else 20})


@pytest.mark.parametrize("how", [{"control": "off"}, {"prompt.template_kwargs.enable_thinking": False}])
def test_a_switch_is_judged_by_what_comes_back(server, evaluate, how):
    server.script = [completion("2"), completion("2", reasoning="One and one.")] * 5
    with pytest.raises(InputError, match="still thinks"):
        evaluate(**how)


def test_a_server_gets_one_system_message_and_earlier_thinking_apart(server, evaluate):
    turns = [
        ("developer", "Rule."),
        ("system", "Other."),
        ("user", "?"),
        ("assistant", "!"),
        ("user", "1+1?"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    messages[3]["reasoning_content"] = "Hm."
    server.script = [(400, {"error": "property 'reasoning_content' is unsupported"}, {})]
    evaluate(data=[{"messages": messages, "answer": 2}], **{"prompt.system": "Flag."})
    first, second = (request["messages"] for request in server.requests)
    assert first == [{"role": "system", "content": "Flag.\n\nRule.\n\nOther."}, *messages[2:]]
    assert second[2] == {"role": "assistant", "content": "!"}


def test_openais_key_goes_to_another_server_only_by_name(server, evaluate, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.respond = lambda _: completion("2") if server.keys[-1] else (401, {}, {})
    with pytest.raises(InputError, match=r"--set endpoint\.key_variable=NAME"):
        evaluate()
    assert set(server.keys) == {None}
    assert evaluate("named", **{"endpoint.key_variable": "OPENAI_API_KEY"}).pass_at_1 == 1
    assert server.keys[-1] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://myapi.openai.com/v1", False),
    ],
)
def test_only_openais_own_host_gets_its_key_unasked(url, gets_it):
    assert Endpoint(url=url).key_source == ("OPENAI_API_KEY" if gets_it else None)  # nothing is sent


def test_a_stored_run_does_not_pass_for_having_named_the_key(tmp_path):
    stored = json.loads((ROOT / "tests/compat/v3/train/run.json").read_text())
    stored["config"]["verifier"]["key_variable"] = "OPENAI_API_KEY"
    stored["config"]["endpoint"]["key_variable"] = "MINE"
    (tmp_path / "run.json").write_text(json.dumps(stored))
    config = read_record(tmp_path / "run.json", RunRecord).config
    assert [config[table]["key_variable"] for table in ("verifier", "endpoint")] == [None, "MINE"]
