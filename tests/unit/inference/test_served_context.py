import json

import pytest
from chat_server import completion
from support import read_jsonl

import tersely
from tersely.inference.served_context import named_bound, refuses_the_length


@pytest.mark.parametrize(
    ("refusal", "bound"),
    [
        ("This model's maximum context length is 4096 tokens. However, you requested 32800 tokens", 4096),
        (
            "'max_completion_tokens' is too large: 32768. This model's maximum context length is 8192",
            8192,
        ),
        ("max_tokens=32768 cannot be greater than max_model_len=max_total_tokens=1024.", 1024),
        ("Requested token count exceeds the model's maximum context length of 128,000 tokens.", 128000),
        ("max_tokens is too large: 32768. This model supports at most 16384 completion tokens", 16384),
        ("max_tokens: 32768 > 8192, which is the maximum allowed number of output tokens", 8192),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("`max_completion_tokens` is above its maximum, expected a value <= 12288, but got 32768", 12288),
        ("The request exceeds the available context size.", None),
    ],
)
def test_the_bound_is_read_from_a_refusal(refusal, bound):
    assert (refuses_the_length(refusal), named_bound(refusal)) == (True, bound)


@pytest.mark.parametrize(
    "refusal", ["top_k must be <= 100", "'max_tokens' is not supported. Use 'max_completion_tokens' instead."]
)
def test_other_refusals_are_not_about_the_length(refusal):
    assert not refuses_the_length(refusal)


@pytest.fixture
def evaluate(server, sums, tmp_path):
    def run(out="eval", **options):
        return tersely.evaluate("m", sums, tmp_path / out, url=server.url, samples=1, **options)

    return run


def with_context(context):
    def respond(body):
        prompt = len(body["messages"][0]["content"])
        if prompt + body["max_tokens"] > context:
            words = f"This model's maximum context length is {context} tokens. However, you requested more."
            return 400, {"error": {"message": words, "code": 400}}, {}
        status, answer, headers = completion("\\boxed{2}")
        return status, answer | {"usage": {"completion_tokens": 1, "prompt_tokens": prompt}}, headers

    return respond


@pytest.mark.parametrize(("context", "listed"), [(4096, True), (4096, False), (32768, False), (40000, False)])
def test_each_prompt_gets_the_rest_of_the_servers_context(server, evaluate, context, listed):
    server.respond, server.models = with_context(context), [{"id": "m", "max_model_len": context}] * listed
    result = evaluate()
    assert (result.pass_at_1, result.max_tokens) == (1, min(context, 32768))
    asked = [(len(body["messages"][0]["content"]), body["max_tokens"]) for body in server.requests]
    accepted = {(prompt, limit) for prompt, limit in asked if 1 < limit <= context - prompt}
    assert accepted == {(prompt, min(32768, context - prompt)) for prompt, _ in asked}
    assert (max(limit for _, limit in asked) > context) == (context < 32768 and not listed)


def test_a_listed_context_holds_for_a_server_that_refuses_nothing(server, evaluate):
    server.models = [{"id": "other", "context_length": 9}, {"id": "m", "meta": {"n_ctx_train": 2048}}]
    assert evaluate().max_tokens == 2048
    assert {body["max_tokens"] for body in server.requests} == {2048}


def test_a_prompt_that_overfills_the_context_ends_the_evaluation(server, evaluate):
    server.respond = with_context(3)
    with pytest.raises(tersely.InputError, match="context length is 3"):
        evaluate()


def test_content_that_comes_as_a_list_is_read_with_its_thinking(server, evaluate, tmp_path):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "\\boxed{3}?"}]}
    server.respond = lambda _: completion([thinking, {"type": "text", "text": "\\boxed{2}"}])
    assert evaluate().pass_at_1 == 1
    assert (
        read_jsonl(tmp_path / "eval/samples.jsonl")[0]["response"]
        == "<think>\n\\boxed{3}?\n</think>\n\n\\boxed{2}"
    )


SERVERS = {
    "vLLM": (lambda body: body["chat_template_kwargs"]["enable_thinking"] is False, "reasoning_effort"),
    "Ollama": (lambda body: body["reasoning_effort"] == "none", None),
    "OpenAI": (lambda body: body["reasoning_effort"] == "none", "chat_template_kwargs"),
}


@pytest.mark.parametrize("kind", SERVERS)
def test_the_control_off_finds_each_servers_switch(server, evaluate, tmp_path, kind):
    is_off, refused = SERVERS[kind]

    def respond(body):
        if refused in body:
            return 400, {"error": f"Bad value of {refused}."}, {}
        return completion("\\boxed{2}", **{} if is_off(body) else {"reasoning": "Hm."})

    server.respond = respond
    assert evaluate(control="off").pass_at_1 == 1
    assert json.loads((tmp_path / "eval/summary.json").read_text())["config"]["eval"]["control"] == "off"


def test_a_server_that_goes_on_thinking_is_no_control(server, evaluate):
    server.respond = lambda _: completion("\\boxed{2}", reasoning="Hm.")
    with pytest.raises(tersely.InputError, match="still thinks"):
        evaluate(control="off")
