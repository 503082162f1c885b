"""The shipped recipes, hardware profiles, presets and papers' figures, and users' recipe files."""

from dataclasses import dataclass
from pathlib import Path

from tersely.config.layers import Layer, merge, read_layer
from tersely.config.schema import SftConfig, TrainConfig
from tersely.core.errors import InputError, suggest
from tersely.storage.migrations import forget_removed_settings

DEFAULT_RECIPE = "dler"
SHORTEN_RECIPE = "lead"  # of `shorten` and `demo`: it keeps the most accuracy in docs/results.md
THINKERS_FIRST_RECIPE = "trim"  # before that, for a model that thinks; docs/guides/methods.md says why

_RECIPES = Path(__file__).parent / "recipes"
_PROFILES = Path(__file__).parent / "profiles"
_PRESETS = Path(__file__).parent / "presets.toml"
_PAPERS = Path(__file__).parent / "papers.toml"


@dataclass(frozen=True)
class Recipe:
    """A recipe's settings: `shipped` ones, which a profile may scale, and the user's `own`, which it may not.

    `base` names the shipped recipe that this one is or extends, and is empty if there is none.
    """

    name: str
    base: str
    description: str
    shipped: Layer
    own: Layer

    @property
    def schema(self) -> type[SftConfig] | type[TrainConfig]:
        return SftConfig if (self.shipped | self.own).get("method") == "sft" else TrainConfig


def shipped_recipes() -> dict[str, Path]:
    paths = sorted(_RECIPES.rglob("*.toml"), key=lambda path: (path.stem.startswith("paper-"), path.stem))
    return {path.stem: path for path in paths}


def load_recipe(name: str, *, beside: Path = Path(), seen: tuple[Path, ...] = ()) -> Recipe:
    """Load a shipped recipe by its name, or a TOML file. `extends` in a file names the recipe below it."""
    known = shipped_recipes()
    path = known.get(name, beside / Path(name).expanduser())
    if name not in known and path.suffix != ".toml" and not path.is_file():
        raise InputError(f"There is no recipe '{name}'. {suggest(name, known)} A .toml file works too.")
    if path.resolve() in seen:
        raise InputError(f"The recipe '{name}' extends itself. Change its `extends` line.")
    forget_removed_settings(layer := read_layer(path))
    description = str(layer.pop("description", ""))
    base = Recipe("", "", "", {}, {})
    if "extends" in layer:
        base = load_recipe(str(layer.pop("extends")), beside=path.parent, seen=(*seen, path.resolve()))
    if name in known:
        return Recipe(name, name, description, merge(base.shipped, layer), base.own)
    # A run's config.toml has every setting, and says which recipe they came from.
    named, origin = layer.pop("recipe", path.name.removesuffix(".toml")), layer.pop("base_recipe", base.base)
    return Recipe(str(named), str(origin), description, base.shipped, merge(base.own, layer))


def load_profile(name: str) -> Layer:
    known = {path.stem: path for path in _PROFILES.glob("*.toml")}
    if name not in known:
        raise InputError(f"There is no profile '{name}'. {suggest(name, known)}")
    return read_layer(known[name])


def load_preset(name: str) -> Layer:
    return _entry(_PRESETS, name, "preset")


def load_paper(name: str) -> Layer:
    return _entry(_PAPERS, name, "published run")


def _entry(file: Path, name: str, noun: str) -> Layer:
    entries = read_layer(file)
    if name not in entries:
        raise InputError(f"There is no {noun} '{name}'. {suggest(name, entries)}")
    return dict(entries[name])
