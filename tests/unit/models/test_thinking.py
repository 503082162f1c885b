"""Each way of marking thinking, read from the models' own chat templates, which TRL ships."""

import functools
from pathlib import Path

import pytest
import trl
from support import TEMPLATE, build_literate_model, make_group

import tersely
from tersely import InputError
from tersely.algorithms.process_mining.labeller import reasoning_lines
from tersely.algorithms.process_rewards import Format
from tersely.chat.messages import PromptSettings
from tersely.chat.thinking import KNOWN_FORMATS, THINK
from tersely.core.values import Grade, Rollout
from tersely.models.chat_format import ChatFormat
from tersely.models.tokenizer import render

HARMONY, GEMMA, MISTRAL, _ = KNOWN_FORMATS
TEMPLATES = ["gptoss", "gemma4_v10", "mistral_medium_3_5", "qwen3", "qwen3_5_think", "inkling", "muse_spark"]
QUESTION = [{"role": "user", "content": "1+1?"}]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    @functools.cache
    def load(name):
        template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
        folder = build_literate_model(tmp_path_factory.mktemp(name), template=template)
        return ChatFormat.load(folder, PromptSettings(template_kwargs={"enable_thinking": True}))

    return load


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_solution_is_written_as_the_models_own_template_writes_it(chat, name):
    form, tokenizer, prompt = chat(name).thinking, chat(name).tokenizer, chat(name).prompt(QUESTION)
    thoughts = dict.fromkeys(("thinking", "reasoning_content"), "Maybe 3.")
    whole = render(
        tokenizer, [*QUESTION, {"role": "assistant", "content": "It is 2.", **thoughts}], enable_thinking=True
    )
    for source in KNOWN_FORMATS:
        written = form.continuing(f"{source.begin}Maybe 3.{source.end}It is 2.", opened=prompt.opens_thinking)
        if form != THINK or source == THINK:  # <think> keeps the solution's own spacing
            assert prompt.reply_prefix + written in whole
        assert form.reply(written, opened=prompt.opens_thinking).strip() == "It is 2."
        assert form.is_thinking(prompt.reply_prefix + written.partition("3.")[0])


@pytest.mark.parametrize("form", KNOWN_FORMATS, ids=lambda form: form.open)
def test_only_the_reply_is_graded_and_only_the_thinking_is_mined(form):
    thoughts = form.begin + "So \\boxed{2}.\nDone."
    assert tersely.grade(thoughts, "2").status == "no_answer"
    assert tersely.grade(thoughts + form.end + "Who knows.", "2").status == "no_answer"
    assert tersely.grade(thoughts + form.end + "\\boxed{3}", "2").status == "wrong"
    assert tersely.grade(thoughts + form.end + "billing", "billing", verifier="exact").correct
    assert tersely.grade(form.direct + "billing", "billing", verifier="exact").correct
    assert tersely.grade("\\boxed{2}" + form.end + "No.", "2", opens_thinking=True).status == "no_answer"
    assert reasoning_lines(thoughts + form.end + "2") == ["So \\boxed{2}.", "Done."]


@pytest.mark.parametrize("form", KNOWN_FORMATS, ids=lambda form: form.open)
def test_the_format_reward_follows_the_model(form):
    texts = [f"{form.begin}Hm.{form.end}2", f"{form.begin}Hm.", f"{form.direct}2", "<other>Hm.</other>2"]
    rollouts = tuple(Rollout((7,), text, Grade("wrong")) for text in texts)
    group = make_group([False] * 4, rollouts=rollouts, thinking=form)
    assert Format().score(group) == [1, 0, 0, 0]
    assert Format(tags=("<other>", "</other>")).score(group) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.add <|constrain|>json<|message|>",
        " to=functions.add<|channel|>commentary json<|message|>",
    ],
)
def test_a_harmony_tool_call_is_the_reply(header):
    response = f'{HARMONY.begin}Call it.<|end|><|start|>assistant{header}{{"a": 1}}'
    assert tersely.grade(response, {"name": "add", "arguments": {"a": 1}}, verifier="tool-call").correct
    assert HARMONY.reply(f"{HARMONY.direct}2<|end|><|start|>assistant{HARMONY.begin}Or 3.") is None


def test_the_tokens_before_the_reply_are_counted(chat):
    own = chat("mistral_medium_3_5")

    def counted(text, prefix=""):
        ids = (*own.encode(text), own.stop_ids[0])
        return own.thinking_tokens(ids, own.decode(ids), prefix)

    assert counted("[THINK]Hm.[/THINK]It is 2.") == len("[THINK]Hm.[/THINK]")
    assert counted("Hm.[/THINK]2", "[THINK]") == len("Hm.[/THINK]")
    assert counted("Hm.", "[THINK]") == 4
    assert counted("It is 2.") == 0
    spelt_out = [token for letter in "[THINK][/THINK]a<think>b" for token in own.encode(letter)]
    assert own.thinking_tokens(spelt_out, own.decode(spelt_out), "") == len("[THINK][/THINK]")


def test_a_template_that_opens_thinking_of_its_own_kind_is_read(tmp_path):
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.reasoning_content %}<seed:think>"
        "{{ m.reasoning_content }}</seed:think>{% endif %}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant><seed:think>{% endif %}"
    )
    chat = ChatFormat.load(build_literate_model(tmp_path, template=template))
    assert (chat.thinking.open, chat.thinking.close) == ("<seed:think>", "</seed:think>")
    assert chat.prompt(QUESTION).opens_thinking


def test_the_vocabulary_decides_where_the_template_is_silent_and_a_setting_overrides_both(tmp_path):
    folder = build_literate_model(tmp_path, template=TEMPLATE.replace(".split('</think>')[-1]", ""))
    saved = tmp_path / "tokenizer.json"
    saved.write_text(saved.read_text().replace("<think>", "[THINK]").replace("</think>", "[/THINK]"))
    assert ChatFormat.load(folder).thinking == MISTRAL
    assert ChatFormat.load(folder, PromptSettings(thinking_tags=(GEMMA.open, GEMMA.close))).thinking == GEMMA
    with pytest.raises(InputError, match="Give two that differ"):
        PromptSettings.parse({"thinking_tags": ["##", "##"]})
