"""The verifier for JSON."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, JsonValue, field_validator

from tersely.core.options import Names
from tersely.core.rows import UnusableRowError, encodable, unpack
from tersely.core.values import Grade, Problem
from tersely.verifiers.replies import code_blocks
from tersely.verifiers.structured import json_values
from tersely.verifiers.verifier import Isolation, Verifier


class JsonVerifier(Verifier):
    """The reply's JSON must equal the gold by value: 1 is 1.0 and is not `true`, and keys have no order.

    Attributes:
        fields: Compare only these fields. A dot reaches into an object.
        json_schema: A JSON Schema that the reply must meet: a file, JSON text or a table. Rows then need no
            gold.
        ignore_nulls: Count a null as a missing key. Use it for objects from Parquet or a `Dataset`, which are
            padded with nulls.
    """

    model_config = ConfigDict(serialize_by_alias=True)

    kind: ClassVar[str] = "json"
    gold_columns: ClassVar[tuple[str, ...]] = ("gold", "expectedjson", "json")
    fields: Names = ()
    json_schema: dict[str, JsonValue] | None = Field(None, alias="schema")
    ignore_nulls: bool = False
    isolation: Isolation = "none"

    @field_validator("json_schema", mode="before")
    @classmethod
    def _load_schema(cls, schema: Any) -> Any:
        """Keep a file's contents, so that a stored run does not depend on the file."""
        if schema is None:
            return None
        import jsonschema

        try:
            if isinstance(schema, str | Path):
                inline = str(schema).lstrip().startswith("{")
                schema = json.loads(str(schema) if inline else Path(schema).expanduser().read_bytes())
            jsonschema.validators.validator_for(schema).check_schema(schema)
        except OSError as error:
            raise ValueError(f"cannot read '{schema}': {error.strerror}. Check the path.") from None
        except (ValueError, TypeError, jsonschema.SchemaError) as error:
            raise ValueError(f"it is no JSON Schema: {getattr(error, 'message', error)}. Fix it.") from None
        return schema

    def verify(self, reply: str, problem: Problem) -> Grade:
        gold = json_values.parse(problem.gold) if problem.gold else {}
        try:
            text = _json_in(reply, like=gold)
            value = json_values.parse(text)
        except ValueError as error:
            tried = "{" in reply or "[" in reply
            return Grade("no_answer", reason=f"The reply holds no valid JSON{f': {error}' * tried}.")
        try:
            compared = self._compared(value)
        except KeyError as missing:
            return Grade("wrong", text, f"The JSON lacks the field {missing}.")
        fault = self._schema_fault(text)
        if problem.gold and not fault:
            fault = json_values.difference(compared, self._compared(gold))
        reason = f"{fault[0].upper()}{fault[1:]}." if fault else ""
        return Grade("wrong" if fault else "correct", json_values.dump(compared), reason)

    def same_answer(self, first: str, second: str) -> bool:
        return json_values.same_json(first, second)

    def answer_in(self, reply: str, problem: Problem) -> str | None:
        return self.verify(reply, replace(problem, gold="")).answer

    def read_gold(self, value: Any) -> str:
        text = super().read_gold(value)
        if not _is_json(text):  # pandas writes a dict with Python's quotes, and a logged reply has a fence
            text = super().read_gold(unpack((code_blocks(text, ["json"]) or [text])[-1].strip()))
        try:
            gold = json_values.parse(text)
            encodable(json_values.dump(self._compared(gold)))
        except ValueError as error:
            raise UnusableRowError(f"its gold {text!r:.40} is not valid JSON ({error})") from None
        except KeyError as missing:
            raise UnusableRowError(f"its gold lacks the field {missing}") from None
        return text

    def reference_reply(self, problem: Problem) -> str | None:
        return problem.gold if self.json_schema and problem.gold else None

    @property
    def requires_gold(self) -> bool:
        return self.json_schema is None or bool(self.fields)

    @property
    def one_right_answer(self) -> bool:
        return self.requires_gold

    def _compared(self, value: Any) -> Any:
        """Keep the parts of a value that are compared. A missing one of the `fields` raises `KeyError`."""
        chosen = {field: self._field(value, field) for field in self.fields} if self.fields else value
        return json_values.without_nulls(chosen) if self.ignore_nulls else chosen

    def _field(self, value: Any, field: str) -> Any:
        for key in [field] if isinstance(value, Mapping) and field in value else field.split("."):
            if not isinstance(value, Mapping) or (key not in value and not self.ignore_nulls):
                raise KeyError(field)
            value = value.get(key)
        return value

    def _schema_fault(self, text: str) -> str | None:
        if self.json_schema is None:
            return None
        import jsonschema
        from referencing import Registry

        # With a registry of its own, a $ref is never fetched from the network.
        draft = jsonschema.validators.validator_for(self.json_schema)
        validator = draft(self.json_schema, registry=Registry())
        error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(text)))
        return f"the JSON breaks the schema at {error.json_path}: {error.message}" if error else None


def _json_in(reply: str, *, like: Any) -> str:
    """Find the JSON that a reply gives as its answer.

    That is the whole reply, or its last block, or its last span in brackets, preferably of the gold's kind.
    """
    text = reply.strip()
    if not _is_json(text):
        blocks = [block.strip() for block in code_blocks(reply, ["json"])]
        text = next((block for block in reversed(blocks) if _is_json(block) or block[0] in "[{"), text)
    if _is_json(text) or not (spans := list(json_values.bracketed(text))):
        return text
    alike = [span for span in spans if span[0] == ("[" if isinstance(like, list) else "{")] or spans
    return next((span for span in reversed(alike) if '"' in span or _is_json(span)), alike[-1])


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        json_values.parse(text)
        return True
    return False
