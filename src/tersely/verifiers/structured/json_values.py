"""Finding JSON in text, and comparing it by value."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal, DecimalException
from typing import Any

_STRUCTURE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|[\[\]{}]')
_OPENING = re.compile(r"[\[{]")


def parse(text: str) -> Any:
    """Parse strict JSON with exact numbers, or raise `ValueError`.

    A key that occurs twice is refused, since it would let a reply give two answers.
    """
    try:
        return json.loads(text, parse_float=Decimal, parse_constant=_refuse, object_pairs_hook=_unique_keys)
    except (RecursionError, DecimalException):
        raise ValueError("it is nested too deeply, or has a number out of range") from None


def dump(value: Any) -> str:
    """Write a value as JSON with sorted keys."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=_number)


def bracketed(text: str, start: int = 0) -> Iterator[str]:
    """Yield each outermost span in brackets or braces, valid or not. One left open runs to the end."""
    while opening := _OPENING.search(text, start):
        depth, start = 0, len(text)
        for token in _STRUCTURE.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                start = token.end()
                break
        yield text[opening.start() : start]


def difference(found: Any, wanted: Any, where: str = "") -> str | None:
    """Say where a value first differs from the wanted one, without revealing that. Return None if equal."""
    name = f"`{where}`" if where else "the JSON"
    if (kind := _kind_of(wanted)) != _kind_of(found):
        return f"{name} is {_kind_of(found)}, and should be {kind}"
    if isinstance(wanted, dict):
        if missing := [key for key in wanted if key not in found]:
            return f"{name} lacks the key {dump(missing[0])}"
        if extra := [key for key in found if key not in wanted]:
            return f"{name} should not have the key {dump(extra[0])}"
        inner = [(found[key], value, f"{where}.{key}" if where else key) for key, value in wanted.items()]
    elif isinstance(wanted, list):
        if len(found) != len(wanted):
            return f"{name} has too {'many' if len(found) > len(wanted) else 'few'} items"
        inner = [(found[index], value, f"{where}[{index}]") for index, value in enumerate(wanted)]
    else:
        return None if found == wanted else f"{name} is {dump(found):.80}, which is wrong"
    return next(filter(None, (difference(*case) for case in inner)), None)


def same_json(first: str, second: str) -> bool:
    try:
        return first == second or difference(parse(first), parse(second)) is None
    except ValueError:
        return False


def _kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
    return kinds.get(type(value), "a number")


def without_nulls(value: Any) -> Any:
    """Drop the keys whose value is null. Parquet and datasets pad each object with the other rows' keys."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else str(value)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON value")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found
