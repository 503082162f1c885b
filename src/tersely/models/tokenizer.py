"""Loading a tokenizer, and finding out from its chat template how a turn ends and how thinking is marked."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, cast

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast, ProcessorMixin

from tersely.chat.messages import THINKING_FIELDS
from tersely.chat.thinking import KNOWN_FORMATS, THINK, ThinkingFormat
from tersely.core.errors import InputError, first_line

log = logging.getLogger(__name__)

# Where mistral_common is installed, transformers would take Mistral's own tokenizer, which has no template.
_OPTIONS: dict[str, Any] = {
    "trust_remote_code": False,
    "mistral_format": False,
    "clean_up_tokenization_spaces": False,
}
_ROUND_TRIP = "So 12 + 30 is 42,\n\n    and that is all."
_QUESTION = [{"role": "user", "content": "?"}]
_THOUGHT, _REPLY = "\u241fthought\u241f", "\u241freply\u241f"
_TURN = {"role": "assistant", "content": _REPLY}


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Load the tokenizer. A model that also takes images may keep its chat template with its processor."""
    tokenizer = _faithful_tokenizer(name)
    if not tokenizer.chat_template:
        tokenizer.chat_template = ProcessorMixin.get_processor_dict(name)[0].get("chat_template") or None
    return tokenizer


def _faithful_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Load a tokenizer from which text comes back as it went in.

    Some byte-level tokenizers, such as those of DeepSeek's distilled Llamas, are labelled LlamaTokenizer.
    Some releases of transformers then build a SentencePiece one from their vocabulary, which loses spaces.
    """
    labelled: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name, **_OPTIONS)
    if (back := _round_trip(labelled)) == _ROUND_TRIP:
        return labelled
    with suppress(OSError, ValueError):  # it has no tokenizer.json
        as_saved: PreTrainedTokenizerBase = PreTrainedTokenizerFast.from_pretrained(
            name, clean_up_tokenization_spaces=False
        )
        if _round_trip(as_saved) == _ROUND_TRIP:
            log.info(
                f"{type(labelled).__name__} garbles this model's text, so tokenizer.json is used as it is."
            )
            return as_saved
    # A tokenizer that knows every letter and still loses the spaces is broken. A small one may lack letters.
    has_letters = labelled.unk_token_id not in labelled.encode(_ROUND_TRIP, add_special_tokens=False)
    has_words = all(word in back for word in re.findall(r"\w+", _ROUND_TRIP))
    if has_letters and has_words and "and that" not in back:
        raise InputError(
            f"The tokenizer of '{name}' turns {_ROUND_TRIP!r} into {back!r}, so it would garble every "
            "prompt. Check its tokenizer files, or try another release of transformers."
        )
    return labelled


def render(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
    """Return the text that the chat template makes of these messages. `options` go to the template.

    Raises:
        InputError: The template refuses the messages.
    """
    try:
        conversation = cast(list[dict[str, str]], list(messages))
        return cast(str, tokenizer.apply_chat_template(conversation, tokenize=False, **options))
    except (TemplateError, TypeError) as error:
        raise InputError(
            f"The model's chat template refuses these messages: {first_line(error)}. "
            "Change their roles to ones that it takes."
        ) from error


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the special token that ends a reply in the chat template, or None if there is none.

    Base models often do not declare it as a stop token.
    """
    if not tokenizer.chat_template:
        return None
    _, found, closing = render(tokenizer, [*_QUESTION, _TURN]).rpartition(_REPLY)
    token_ids = tokenizer.encode(closing.strip(), add_special_tokens=False) if found else []
    added = tokenizer.added_tokens_decoder.get(token_ids[0]) if token_ids else None
    return token_ids[0] if added and added.special else None


def thinking_format(tokenizer: PreTrainedTokenizerBase) -> ThinkingFormat:
    """Find out how the model marks its thinking.

    The first choice is a known format that the template names. The second is whatever the template writes
    around thinking, the third a known format whose marker is in the vocabulary, and the last `<think>`.
    """
    template, added = str(tokenizer.chat_template or ""), tokenizer.get_added_vocab()
    named = (one for one in KNOWN_FORMATS if one.close in template)
    spelt = (one for one in reversed(KNOWN_FORMATS) if one.open.partition("analysis")[0] in added)
    return next(named, None) or (_written_format(tokenizer) if template else None) or next(spelt, THINK)


def _written_format(tokenizer: PreTrainedTokenizerBase) -> ThinkingFormat | None:
    """Have the template write a turn with thinking, and see what it puts around that."""
    fields = dict.fromkeys(THINKING_FIELDS, _THOUGHT)
    try:
        prompt = render(tokenizer, _QUESTION, add_generation_prompt=True)
        plain, thoughtful = (render(tokenizer, [*_QUESTION, one]) for one in (_TURN, _TURN | fields))
    except InputError:
        return None
    before, _, rest = thoughtful.partition(_THOUGHT)
    end, replied, _ = rest.partition(_REPLY)
    direct = plain.partition(_REPLY)[0]
    # Where the prompt itself opens the thinking, only a turn without any shows where the marker starts.
    opens = len(prompt.rstrip()) >= len(before.rstrip())
    shared = commonprefix([before, direct]) if opens else prompt  # noqa: RUF071 - these are no paths
    begin = before[len(re.sub(r"[<\[][^>\]]*$", "", shared)) :]  # not from within a tag
    if not (replied and before.startswith(shared) and begin.strip() and end.strip()):
        return None
    direct = direct.removeprefix(prompt) if direct.startswith(prompt) else ""
    return ThinkingFormat(begin.strip(), end.strip(), begin, end, direct)


def _round_trip(tokenizer: PreTrainedTokenizerBase) -> str:
    token_ids = tokenizer.encode(_ROUND_TRIP, add_special_tokens=False)
    return cast(str, tokenizer.decode(token_ids)).strip()
