"""The model card of a model that was made from another."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from tersely.core.text import code
from tersely.models.saved.folders import CARD
from tersely.storage.files import whole_file

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write_card(
    folder: Path, original: str, original_folder: Path, relation: str, sections: Mapping[str, str]
) -> None:
    """Write the README.md in `folder`, with the original's licence and the `sections` under their titles.

    `relation` is the hub's word for how the model was made from the original: finetune, adapter or merge. A
    local original is named without its path, since a card gets published.
    """
    local = Path(original).is_absolute() or Path(original).exists()
    name = Path(original).name if local else original
    inherited: dict[str, Any] = {}
    with suppress(OSError, ValueError, yaml.YAMLError):  # the original need not have a card
        inherited = metadata_load(original_folder / CARD) or {}
    header = {key: inherited[key] for key in _INHERITED if key in inherited}
    header |= {} if local else {"base_model": original, "base_model_relation": relation}
    header |= {"library_name": "peft" if relation == "adapter" else "transformers", "tags": ["tersely"]}
    blocks = [
        f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---",
        f"# {code(name)}, trained with Tersely",
        f"This model was made from {code(name)}, whose licence and terms of use apply to it.",
        *(f"## {title}\n\n{text}" for title, text in sections.items()),
    ]
    with whole_file(folder / CARD) as file:
        file.write("\n\n".join(blocks) + "\n")
