"""Reading the tool calls in a reply, in the forms that models' chat templates give them."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from tersely.core.rows import parse_literal
from tersely.verifiers.structured import json_values

_NAME = r"(?P<name>[\w.-]++)"
# The name stands before the arguments' JSON.
_NAMED_JSON = re.compile(
    r"(?:\[TOOL_CALLS\]|\bto=(?:functions\.)?|<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?)"
    rf"{_NAME}[^{{]{{0,80}}+(?=\{{)"
)
_GEMMA_CALL = re.compile(rf"<\|tool_call>call:{_NAME}(?=\{{)")
_GEMMA_TOKEN = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[\w.-]++)(?=:)', re.DOTALL)
# Each argument stands in a tag of its own.
_TAGGED_CALL = re.compile(rf'(?:<function=|invoke name="|<tool_call>\s*+(?=[\w.-]++\s*+<)){_NAME}')
_TAGGED_ARGUMENT = re.compile(
    r"""(?:<parameter=|parameter\ name="|<arg_key>)(?P<key>[^<>"]++)(?:</arg_key>\s*+<arg_value|[^<>]*+)>
        \n?(?P<value>.*?)\n?</(?:[^<>]{0,16}parameter|arg_value)>""",
    re.DOTALL | re.VERBOSE,
)
_PYTHON_CALLS = re.compile(
    r"(?:<\|tool_call_start\|>|<function_calls>|\A\s*+)(\[?[\w.]++\(.*\)\]?)", re.DOTALL
)
_MARKER = re.compile(r"tool.calls?\W?[>\]｜]|<function|<\|python_tag\|>", re.IGNORECASE)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


class Call(TypedDict):
    """One call of a function."""

    name: str
    arguments: dict[str, Any]


def calls_in(reply: str, tools: Sequence[Mapping[str, Any]] = ()) -> list[Call]:
    """List a reply's calls. Raise ValueError if it tries to make one that cannot be read."""
    calls = [*_tagged(reply, tools)] or [*_named(reply)] or [*_as_json(reply)] or [*_as_python(reply)]
    if len(calls) < max(reply.count("<tool_call>"), bool(_MARKER.search(reply))):
        raise ValueError("it is not in a known form, or its JSON is not valid")
    return calls


def read_calls(value: Any) -> list[Call]:
    """Read the calls in a message, a list or one call's object. Raise `ValueError` for bad arguments."""
    if isinstance(value, list):
        return [call for item in value for call in read_calls(item)]
    if not isinstance(value, Mapping):
        return []
    for key in ("tool_calls", "function_call", "function"):
        if isinstance(value.get(key), list | Mapping):
            return read_calls(value[key])
    given = [value[key] for key in _ARGUMENT_KEYS if key in value]
    if not isinstance(value.get("name"), str) or not (given or len(value) == 1):
        return []
    arguments = (given and given[0]) or {}
    return [_call(value["name"], json_values.parse(arguments) if isinstance(arguments, str) else arguments)]


def _call(name: str, arguments: Any) -> Call:
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {name} are not an object")
    exact = json_values.parse(json_values.dump(arguments))  # which turns floats into decimals
    return Call(name=name, arguments=json_values.without_nulls(exact))


def _as_json(reply: str) -> Iterator[Call]:
    for span in json_values.bracketed(reply):
        try:
            value = json_values.parse(span)
        except ValueError:
            if '"name"' in span:
                raise
        else:
            yield from read_calls(value)


def _named(reply: str) -> Iterator[Call]:
    """Read calls that give the name and then the arguments, as Mistral, gpt-oss, DeepSeek and Gemma do."""
    for found in _NAMED_JSON.finditer(reply):
        yield _call(found["name"], json_values.parse(next(json_values.bracketed(reply, found.end()))))
    for found in _GEMMA_CALL.finditer(reply):
        body = reply[found.end() :].partition("<tool_call|>")[0]
        quoted = _GEMMA_TOKEN.sub(lambda token: json.dumps(token["key"] or token["text"]), body)
        yield _call(found["name"], json_values.parse(quoted))


def _tagged(reply: str, tools: Sequence[Mapping[str, Any]]) -> Iterator[Call]:
    """Read calls with a tag for each argument. A value is parsed, unless the tool's schema says "string"."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    _, *pieces = _TAGGED_CALL.split(reply)
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        declared = schemas.get(name, {}).get("properties", {})
        texts = {key for key, schema in declared.items() if "string" in schema.get("type", ())}
        found = _TAGGED_ARGUMENT.findall(body)
        if not found and body.lstrip(">\n").startswith("{"):
            yield _call(name, json_values.parse(next(json_values.bracketed(body))))
        else:
            yield _call(name, {key: text if key in texts else parse_literal(text) for key, text in found})


def _as_python(reply: str) -> Iterator[Call]:
    try:
        statements = ast.parse(found[1]).body if (found := _PYTHON_CALLS.search(reply)) else []
    except (SyntaxError, RecursionError, MemoryError):
        return
    for node in (getattr(statement, "value", None) for statement in statements):
        for call in getattr(node, "elts", [node]):
            if isinstance(call, ast.Call) and not call.args:
                values = {str(named.arg): parse_literal(ast.unparse(named.value)) for named in call.keywords}
                yield _call(ast.unparse(call.func), values)
