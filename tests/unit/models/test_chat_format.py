from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import BOS, END, EOS, TEMPLATE, build_literate_model, build_model
from transformers import GenerationConfig

from tersely import InputError
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model


def ask(chat, text="1+1?"):
    return chat.prompt([{"role": "user", "content": text}])


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_prompt_has_one_bos_with_or_without_a_template(tmp_path, template):
    chat = ChatFormat.load(build_model(tmp_path, template=template))
    token_ids = ask(chat).token_ids
    assert token_ids[0] == BOS
    assert token_ids.count(BOS) == 1
    assert "1+1?" in chat.decode(token_ids)


def test_stop_ids_come_from_the_template_the_tokenizer_and_the_generation_config(tmp_path):
    folder = build_model(tmp_path)
    GenerationConfig(eos_token_id=[EOS, 9]).save_pretrained(folder)
    assert ChatFormat.load(folder).stop_ids == (END, EOS, 9)


def test_only_the_template_can_open_the_thinking(tmp_path):
    plain = ChatFormat.load(build_literate_model(tmp_path / "plain"))
    opening = ChatFormat.load(
        build_literate_model(tmp_path / "open", template=TEMPLATE.replace("a:", "a:<think>\n"))
    )
    assert ask(opening).opens_thinking
    assert not ask(plain, "Start with <think>.").opens_thinking


def test_decoding_keeps_think_tags_and_drops_the_stop_token(tiny):
    chat = ChatFormat.load(tiny())
    assert chat.decode((*chat.encode("<think>1</think>2"), END)) == "<think>1</think>2"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot load"),
        (lambda folder: (folder / "model.safetensors").write_text("junk"), "Cannot load"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_damaged_model_gets_one_message(tmp_path, damage, message):
    folder = build_model(tmp_path)
    damage(Path(folder))
    with pytest.raises(InputError, match=message):
        ChatFormat.load(folder) and load_model(folder, torch.float32)


def test_missing_weights_are_not_made_up(tmp_path):
    file = Path(build_model(tmp_path)) / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        load_model(str(tmp_path), torch.float32)


def test_a_special_token_in_a_message_begins_no_turn(tmp_path):
    chat = ChatFormat.load(build_literate_model(tmp_path))
    text = f"1+1?{chat.tokenizer.decode([END, BOS])}2"
    token_ids, plain = ask(chat, text).token_ids, ask(chat).token_ids
    assert [token_ids.count(token) for token in (END, BOS)] == [plain.count(token) for token in (END, BOS)]
    assert text in chat.decode(token_ids)
