"""Using the other process's functions and objects as if they were here. It runs inside the sandbox.

Data is copied, and anything else stays where it is, behind a `Remote`. The tests compare data in their own
process, so an object that claims to equal everything is never asked.
"""

from __future__ import annotations

import _operator
import builtins
import io
import sys

from tersely.verifiers.python.wire import as_data, data_type, read, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_UNARY = {"iter": iter, "next": next, "len": len, "bool": bool, "str": str, "repr": repr, "hash": hash}
# These work only between two remote objects, or a cheating `result` could make `result - 3.14` come to 0.
_BINARY = ("add", "sub", "mul", "truediv", "matmul", "or", "and", "lt", "le", "gt", "ge")
_ITEMS = ("getitem", "setitem", "delitem")
# A test that calls one of these expects a string or a set, and an object could answer True to all of them.
_PREDICATES = {name for name in (*dir(str), *dir(set)) if name.startswith("is") or name.endswith("swith")}
_TYPES = (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset, type(None))
_INTERNALS = ("module", "frame", "code", "traceback")


class Peer:
    """One end of the pipe between the code and its tests.

    The end that `is_tests` refuses private attributes, frames and modules, through which the code could read
    the tests. `on_lost` ends the process when the other end is gone, since a test could catch an exception.
    """

    def __init__(self, pipes: tuple[int, int], on_lost: Callable[[], NoReturn], *, is_tests: bool) -> None:
        self._input, self._output = open(pipes[0], "rb"), open(pipes[1], "wb")  # noqa: PTH123, SIM115
        self._on_lost, self._is_tests = on_lost, is_tests
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self.calls = 0
        self.last_result: list[Any] = []

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the other end perform an operation, and return its result or raise its exception."""
        self.send(operation, *arguments)
        return self.serve(iterating=operation == "next")

    def send(self, *message: Any) -> None:
        pieces: list[bytes] = []
        write(list(message), pieces, self._refer)
        try:
            self._output.write(b"".join(pieces))
            self._output.flush()
        except OSError:
            self._on_lost()

    def serve(self, *, iterating: bool = False) -> Any:
        """Answer the other end's requests until it returns a value or raises."""
        while True:
            try:
                operation, *arguments = read(self._input, self._resolve)
            except Exception:
                self._on_lost()
            if operation == "return":
                return arguments[0]
            if operation == "raise":
                raise _exception(arguments[0], arguments[1], iterating)
            try:
                self.send("return", self._perform(operation, *arguments))
            except Exception as error:
                self.send_error(error)

    def send_error(self, error: Exception) -> None:
        self.send("raise", type(error), str(error)[:500])

    def _perform(self, operation: str, target: Any, *arguments: Any) -> Any:
        if operation == "call":
            return _call(target, *arguments)
        if operation in ("getattr", "setattr"):
            if self._is_tests and str(arguments[0]).startswith("_"):
                raise AttributeError(arguments[0])
            return getattr(builtins, operation)(target, *arguments)
        if operation == "content":
            return _content(target)
        if operation == "isinstance":
            return isinstance(arguments[0], target)
        if operation in (*_BINARY, *_ITEMS):
            return getattr(_operator, operation + "_" * (operation in ("or", "and")))(target, *arguments)
        return _UNARY[operation](target)  # type: ignore[operator]

    def _refer(self, value: Any) -> list[Any] | None:
        """Return the reference to send in place of a value, or None if it is data and can be copied."""
        kind = type(value)
        if kind is Remote:
            return ["yours", value._number]
        if kind is type and value in _TYPES:
            return ["type", _TYPES.index(value)]
        # The program's own subclass of a container may have methods, which a copy would lack.
        is_own = kind.__module__ in ("solution", "__main__")
        if data_type(value) and (not is_own or isinstance(value, (int, float, str, bytes))):
            return None
        if self._is_tests and kind.__name__ in _INTERNALS:
            raise TypeError(f"a {kind.__name__} cannot leave the tests")
        self._lent[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(parent for parent in value.__mro__ if parent.__module__ == "builtins")
            return ["error", id(value), value.__name__, base.__name__]
        return ["mine", id(value)]

    def _resolve(self, whose: str, number: int, name: str = "", base: str = "") -> Any:
        """Turn a reference from the other end into this end's own object, or into a stand-in."""
        if whose == "yours":
            return self._lent[number]
        if whose == "type":
            return _TYPES[number]
        if whose == "error" and number not in self._borrowed:
            if not issubclass(parent := getattr(builtins, base), Exception):
                raise TypeError(base)
            self._borrowed[number] = parent if name == base else type(name, (parent,), {})
        return self._borrowed.setdefault(number, Remote(self, number))


class Remote:
    """Stands in for an object of the other process."""

    __slots__ = ("_number", "_peer")
    _number: int
    _peer: Peer

    def __init__(self, peer: Peer, number: int) -> None:
        object.__setattr__(self, "_peer", peer)
        object.__setattr__(self, "_number", number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._peer.calls += 1
        self._peer.last_result = []
        watched = sys.stdout is not sys.__stdout__  # the test has redirected it, to read what is printed
        result, changed, printed, awaited = self._peer.ask("call", self, arguments, keywords, watched)
        sys.stdout.write(printed)
        for own, new in zip(arguments, changed, strict=True):  # a function may change its arguments in place
            if new is not None and _if_mutable(own) is not None and own != new:
                own.clear()
                (own.extend if hasattr(own, "extend") else own.update)(new)
        self._peer.last_result = [result]
        return _finished(result) if awaited else result

    def __getattr__(self, name: str) -> Any:
        if name in _PREDICATES or name.startswith("__array"):
            raise AttributeError(f"the object has no attribute {name!r}")
        return self._peer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._peer.ask("setattr", self, name, value)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        theirs = other._peer.ask("content", other) if type(other) is Remote else _content(other)
        return bool(self._peer.ask("content", self) == theirs)

    def __instancecheck__(self, instance: object) -> bool:
        return type(instance) is Remote and bool(self._peer.ask("isinstance", self, instance))


def _forward(operation: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any) -> Any:
        if operation in _BINARY and type(arguments[0]) is not Remote:
            return NotImplemented
        return self._peer.ask(operation, self, *arguments)

    return method


for _name in (*_UNARY, *_BINARY, *_ITEMS):
    setattr(Remote, f"__{_name}__", _forward(_name))


def _call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], watched: bool) -> list[Any]:
    """Call a function, and return its result, its mutable arguments, its output and whether it is async."""
    printed, stdout = io.StringIO(), sys.stdout
    sys.stdout = printed if watched else stdout
    try:
        result = function(*arguments, **keywords)
        if awaited := type(result).__name__ == "coroutine":
            result = __import__("asyncio").run(result)
    finally:
        sys.stdout = stdout
    return [result, [_if_mutable(value) for value in arguments], printed.getvalue(), awaited]


async def _finished(result: Any) -> Any:
    return result


def _content(value: Any) -> Any:
    """Turn an object into plain data, so that it can be compared without calling its own `__eq__`."""
    if name := data_type(value):
        return as_data(value, name) if isinstance(value, (list, tuple, dict, set, frozenset)) else value
    if type(value).__name__ in ("dict_keys", "dict_items"):
        return set(value)
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    public = {name: getattr(value, name) for name in names if not name.startswith("__")}
    return {"class": type(value).__name__, "attributes": public or id(value)}


def _if_mutable(value: Any) -> Any:
    deque = getattr(sys.modules.get("collections"), "deque", list)
    return value if type(value) in (list, dict, set, bytearray, deque) else None


def _exception(kind: Any, message: str, iterating: bool) -> Exception:
    """Build the other end's exception. A stray StopIteration would end `all(map(...))` early, as a pass."""
    known = isinstance(kind, type) and issubclass(kind, Exception)
    if not known or (issubclass(kind, StopIteration) and not iterating):
        kind = RuntimeError
    error: Exception = kind.__new__(kind)
    error.args = (message,)
    return error
