"""Loading a function or a class from a user's own file."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tersely.errors import InputError, first_line, suggest

_MODULE_PREFIX = "_tersely_user_"


def load_object(reference: str) -> Any:
    """Load the object that `FILE.py:NAME` refers to."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(
            f"'{reference}' does not name a function or class. Write it as FILE.py:NAME. If a program passed "
            "it in as an object, a resume must pass it again."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file '{file}'. Check the path in '{reference}'.")
    module = _import(path)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"'{file}' defines no '{name}'. {suggest(name, defined)}")
    return getattr(module, name)


def reference_to(thing: Any) -> str:
    """Name an object as `load_object` takes it. Code that a program passed in is named by its module."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    module = named.__module__
    where = sys.modules[module].__file__ if module.startswith(_MODULE_PREFIX) else module
    return f"{where}:{named.__qualname__}"


def _import(path: Path) -> ModuleType:
    """Import a user's file. It runs once for each content that it has, however many parts come from it."""
    name = _MODULE_PREFIX + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
            sys.path.append(str(path.parent))
        try:
            exec(compile(importlib.util.decode_source(path.read_bytes()), path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise InputError(
                f"'{path}' fails to import ({type(error).__name__}: {first_line(error)}). "
                "Run it with python to see where."
            ) from error
    return sys.modules[name]
