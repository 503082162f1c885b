import datetime
import functools
from pathlib import Path

import pytest
import trl
from support import build_literate_model

from tersely.chat.messages import PromptSettings
from tersely.models.chat_format import ChatFormat
from tersely.models.template import replaced_instructions, without_thinking

QUESTION = [{"role": "user", "content": "1+1?"}]
OWN_INSTRUCTIONS = (
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}"
    "{% else %}Think it through step by step before you answer.{% endif %}{{ messages[-1].content }}"
)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    @functools.cache
    def folder(name):
        file = Path(trl.__file__).parent / f"chat_templates/{name}.jinja"
        template = OWN_INSTRUCTIONS if name == "own" else file.read_text()
        return build_literate_model(tmp_path_factory.mktemp(name), template=template)

    return lambda name, **settings: ChatFormat.load(folder(name), PromptSettings(**settings))


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("glm4moe", {"enable_thinking": False}),
        ("gemma4_v10", {"enable_thinking": False}),
        ("mistral_medium_3_5", {"reasoning_effort": "none"}),
        ("deepseekv4_1_flash", None),
        ("gptoss", {}),
        ("deepseek_r1_distill", {}),
        ("qwen3_thinking_2507", {}),
    ],
)
def test_a_templates_switch_is_found_only_where_it_has_one(chat, name, switch):
    direct = without_thinking(chat(name), QUESTION)
    if switch == {}:
        assert direct is None
    else:
        assert not direct.prompt(QUESTION).opens_thinking
        assert direct.settings.template_kwargs == (switch or direct.settings.template_kwargs)


@pytest.mark.parametrize("name", ["gptoss", "llama3_2"])
def test_a_template_writes_the_date_of_the_settings(chat, name):
    own = chat(name, date=datetime.date(2031, 3, 9))
    assert "2031" in own.decode(own.prompt(QUESTION).token_ids)
    today = chat(name)
    assert str(today.loaded_on.year) in today.decode(today.prompt(QUESTION).token_ids)


@pytest.mark.parametrize("name", ["own", "qwen3", "gptoss", "smollm2", "qwen2_5", "gemma"])
def test_only_instructions_to_think_count_as_replaced(chat, name):
    lost = replaced_instructions(chat(name, system="Be kind."))
    assert lost == ("Think it through step by step before you answer." if name == "own" else None)
