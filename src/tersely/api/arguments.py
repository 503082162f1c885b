"""Turning the arguments of a public function into settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.config.layers import Layer, given


def as_settings(settings: Mapping[str, Any] | None = None, **arguments: Any) -> Layer:
    """Keep the arguments that were given, with local paths made absolute, and put `settings` over them."""
    paths = {name: locate(path) for name in ("model", "data", "eval_data") if (path := arguments.get(name))}
    return given(**arguments | paths) | dict(settings or {})


def locate(source: str | Path) -> str:
    """Make a local path absolute, so that a record means the same from any folder. Leave a hub name."""
    path = Path(source).expanduser()
    return str(path.resolve() if str(source) and path.exists() else source)


def detect_profile(settings: Mapping[str, Any]) -> str:
    """Choose the profile for this machine, and only now load torch."""
    from tersely.hardware import device

    return device.detect_profile(settings)
