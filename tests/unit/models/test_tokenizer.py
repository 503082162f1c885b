import json

import pytest
from support import build_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tersely import InputError
from tersely.models.chat_format import ChatFormat


def byte_level(folder, label, normalizer=None):
    build_model(folder, vocab_size=300)
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.normalizer = normalizer
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": label}))
    return backend


def test_a_byte_level_tokenizer_that_is_labelled_llama_keeps_its_spaces(tmp_path):
    backend, text = byte_level(tmp_path, "LlamaTokenizerFast"), "Two lines,\nand a naïve  gap."
    chat = ChatFormat.load(str(tmp_path))
    assert list(chat.encode(text)) == backend.encode(text).ids
    assert chat.decode(chat.encode(text)) == text


def test_a_tokenizer_that_garbles_text_is_refused(tmp_path):
    byte_level(tmp_path, "PreTrainedTokenizerFast", normalizers.Replace(" ", ""))
    with pytest.raises(InputError, match=r"into 'So12\+30is42"):
        ChatFormat.load(str(tmp_path))
