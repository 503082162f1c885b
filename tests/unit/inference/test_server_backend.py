"""What hosted models refuse, and how they count their thinking."""

import json

import pytest
from chat_server import completion
from support import read_jsonl

import tersely


@pytest.fixture
def evaluate(server, sums, tmp_path):
    def run(out="eval", **settings):
        settings = {"endpoint.concurrency": 1, "extract": "last-number"} | settings
        return tersely.evaluate("m", sums, tmp_path / out, url=server.url, samples=1, settings=settings)

    return run


def refusing(*names, status=400, words="Unsupported parameter: '{}' is not supported with this model."):
    def respond(body):
        refused = [name for name in body if name in names]
        return (status, {"error": {"message": words.format(refused[0])}}, {}) if refused else completion("2")

    return respond


def test_off_is_said_so_that_the_models_own_defaults_do_not_apply(server, evaluate):
    evaluate()
    assert (
        server.requests[0].items() >= {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "top_p": 1}.items()
    )


@pytest.mark.parametrize("status", [400, 422])
def test_refused_settings_are_dropped_once_and_recorded(server, evaluate, tmp_path, caplog, status):
    server.respond = refusing()
    evaluate("before")
    names = "seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    server.requests, server.respond = [], refusing(*names, status=status, words="x" * 300 + " {}")
    assert evaluate().pass_at_1 == 1
    assert len(server.requests) == 10 + len(names)
    assert caplog.text.count("The server refuses") == 2
    assert json.loads((tmp_path / "eval/summary.json").read_text())["refused"] == ["seed", "temperature"]
    assert "differ in temperature" in tersely.compare(tmp_path / "before", tmp_path / "eval").doubts[0]


def test_a_server_that_names_no_field_still_gets_the_standard_ones(server, evaluate, caplog):
    server.respond = refusing("top_k", words="Bad request.")
    assert evaluate().pass_at_1 == 1
    assert {"seed", "temperature", "top_p"} <= server.requests[-1].keys()
    assert "refuses" not in caplog.text


def test_an_error_that_no_omission_cures_is_reported(server, evaluate):
    server.respond = lambda body: (400, {"error": "Too long.", "input": body}, {})
    with pytest.raises(tersely.ServiceError, match="Too long"):
        evaluate()


@pytest.mark.parametrize(
    ("usage", "fields", "expected"),
    [
        ({"completion_tokens": 50, "total_tokens": 60, "reasoning": 40}, {}, (50, 40, 10)),  # OpenAI
        ({"completion_tokens": 50, "total_tokens": 100, "reasoning": 40}, {}, (90, 40, 50)),  # xAI
        ({"completion_tokens": 5, "total_tokens": 55}, {}, (45, 40, 5)),  # Gemini
        ({"completion_tokens": 5, "reasoning": 40}, {}, (45, 40, 5)),
        ({"completion_tokens": 5, "total_tokens": 15}, {}, (5, 0, 5)),
        ({"completion_tokens": 50, "total_tokens": 60}, {"reasoning_content": "Hm."}, (50, None, None)),
    ],
)
def test_thinking_is_counted_wherever_the_server_reports_it(
    server, evaluate, tmp_path, usage, fields, expected
):
    status, answer, headers = completion("2", **fields)
    details = {"completion_tokens_details": {"reasoning_tokens": usage.get("reasoning")}}
    server.respond = lambda _: (status, answer | {"usage": {"prompt_tokens": 10} | usage | details}, headers)
    result = evaluate()
    assert (result.mean_tokens, result.mean_thinking_tokens, result.mean_reply_tokens) == expected
    assert read_jsonl(tmp_path / "eval/samples.jsonl")[0]["thinking_tokens"] == expected[1]
    same = tersely.compare(tmp_path / "eval", tmp_path / "eval")
    assert (same.tokens_after, same.thinking_tokens_after, same.reply_tokens_before) == expected


def test_tags_of_ones_own_hide_the_thinking_from_the_verifier(server, evaluate):
    server.respond = lambda _: completion("<a>It is 2.</a>No idea.")
    assert evaluate("plain").pass_at_1 == 1
    assert evaluate(**{"prompt.thinking_tags": ["<a>", "</a>"]}).pass_at_1 == 0
