"""Loading and naming a user's own function or class, and calling it under a time limit."""

import asyncio
import hashlib
import importlib.util
import inspect
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from tersely.core.errors import InputError, first_line, suggest

_MODULE_PREFIX = "_tersely_user_"

_sources: dict[str, tuple[Path, bytes]] = {}  # of each module, as it was when it was imported

T = TypeVar("T")


def load_object(reference: str) -> Any:
    """Load the object that `FILE.py:NAME` refers to, or raise `InputError`."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(
            f"'{reference}' does not name a function or class. Write it as FILE.py:NAME. If a program passed "
            "it in as an object, a resume must pass it again."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file '{file}'. Check the path in '{reference}'.")
    module = import_source(path, path.read_bytes())
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"'{file}' defines no '{name}'. {suggest(name, defined)}")
    return getattr(module, name)


def reference_to(thing: Any) -> str:
    """Name an object as `load_object` takes it. Code that a program passed in is named by its module."""
    named = _named(thing)
    where = _sources[named.__module__][0] if named.__module__ in _sources else named.__module__
    return f"{where}:{named.__qualname__}"


def short_name(thing: Any) -> str:
    """Name an object in the same way wherever its file lies, and however it was passed in."""
    where, _, name = reference_to(thing).rpartition(":")
    return f"{Path(where).stem if where.endswith('.py') else where.rpartition('.')[2]}:{name}"


def source_digest(thing: Any) -> str:
    """Hash the file that an object was loaded from, or else its own code and bound arguments."""
    named = _named(thing)
    content = named.__code__.co_code if hasattr(named, "__code__") else b""
    with suppress(OSError, TypeError):
        loaded = _sources.get(named.__module__)
        content = loaded[1] if loaded else inspect.getsource(named).encode()
    bound = repr((thing.args, thing.keywords)) if isinstance(thing, partial) else ""
    return hashlib.sha256(content + bound.encode()).hexdigest()[:12]


def files_behind(thing: Any) -> dict[Path, bytes]:
    """Return the file that another process must import before it can unpickle the object, if there is one."""
    module = _named(thing).__module__
    return dict([_sources[module]]) if module in _sources else {}


def await_result(returned: Any) -> Any:
    """Run a coroutine to its end and return its result. Any other value is returned as it is."""
    if not inspect.iscoroutine(returned):
        return returned
    value, error = asyncio.run_coroutine_threadsafe(_caught(returned), _event_loop()).result()
    if error:
        raise error
    return value


async def _caught(coroutine: Any) -> tuple[Any, BaseException | None]:
    try:
        return await coroutine, None
    except BaseException as error:  # SystemExit would stop the loop for every other call
        return None, error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start the loop for all async calls. A client that the user keeps between calls is bound to one loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def import_source(path: Path, content: bytes) -> ModuleType:
    """Import a user's file from its content, or raise `InputError`. The same content runs only once."""
    name = _MODULE_PREFIX + hashlib.sha256(bytes(path) + content).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
            sys.path.append(str(path.parent))
        try:
            exec(compile(importlib.util.decode_source(content), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(
                f"'{path}' fails to import ({type(error).__name__}: {first_line(error)}). "
                "Run it with python to see where."
            ) from error
        _sources[name] = path, content
    return sys.modules[name]


def _named(thing: Any) -> Any:
    """Find the function or class that gives its name to a partial or a callable object."""
    if isinstance(thing, partial):
        return _named(thing.func)
    return thing if hasattr(thing, "__qualname__") else type(thing)


class Overdue(BaseException):
    """The time is up. This is not an `Exception`, so that a retry loop in the function cannot swallow it."""


class InterruptedInUserCode(KeyboardInterrupt):
    """Ctrl-C arrived during a user's function, so no update was under way and the weights can be saved."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Return what the function returns, or raise `Overdue` after the seconds.

    Ctrl-C during the call raises `InterruptedInUserCode`.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    call = _with_a_signal if on_main_thread and hasattr(signal, "pthread_kill") else _on_another_thread
    try:
        return call(seconds, function)
    except KeyboardInterrupt:
        raise InterruptedInUserCode from None


def _with_a_signal(seconds: float, function: Callable[[], T]) -> T:
    """Call the function on the main thread and leave SIGALRM free, since math-verify and others need both."""

    def give_up(*_: object) -> None:
        raise Overdue

    previous = signal.signal(signal.SIGVTALRM, give_up)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    try:
        timer.start()
        return function()
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, previous)


def _on_another_thread(seconds: float, function: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if wait([outcome], seconds).not_done:
        raise Overdue
    return outcome.result()
